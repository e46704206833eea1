"""Runs a diffusers pipeline through its own `__call__`, for those that `stepwise` lacks."""
