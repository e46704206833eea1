"""Placing workers on a Ray cluster."""
