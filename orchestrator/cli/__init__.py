"""The `omni-run` command."""
