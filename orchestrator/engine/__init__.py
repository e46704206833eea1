"""The orchestrator's event loop, and the client through which other threads use it."""
