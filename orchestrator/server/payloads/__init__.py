"""Converts between a client's JSON and the values that a pipeline takes and gives."""
