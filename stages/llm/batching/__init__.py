"""Continuous batching: many requests share each forward pass and a budget of KV memory."""
