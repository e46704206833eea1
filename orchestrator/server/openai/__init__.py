"""OpenAI's routes. Each is a struct of its fields, and a function."""
