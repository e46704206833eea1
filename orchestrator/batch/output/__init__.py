"""The output folder, and resuming a run from it."""
