"""The `openai` stage, a client of any server that speaks OpenAI's API. It imports no torch."""
