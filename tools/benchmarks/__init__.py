"""What `tools/bench` measures. Each module has a `run` that returns rows."""
