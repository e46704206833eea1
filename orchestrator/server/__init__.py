"""`omni-run serve`: pipelines behind OpenAI's HTTP API. It knows no model."""
