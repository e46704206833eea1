"""Structured output and tool calls: what the prompt says, what may be written, and reading it."""
