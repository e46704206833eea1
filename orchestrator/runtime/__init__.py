"""The event loop, and the workers' start, supervision and end."""
