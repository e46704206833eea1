"""Sessions over a WebSocket. docs/guides/sessions.md describes the protocol."""
