"""Turns a pipeline document (plain dicts and lists) into a checked `Pipeline`. See `pipeline`."""
