"""The loops that run a stage on requests: one for calls, and one for steps."""
