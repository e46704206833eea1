"""Sessions over a WebSocket. docs/sessions.md describes the protocol."""
