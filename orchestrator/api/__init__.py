"""The fronts that users call, with their parameters and outputs."""
