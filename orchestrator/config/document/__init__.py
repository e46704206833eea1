"""Reads YAML into a document of plain dicts and lists, and resolves its interpolations."""
