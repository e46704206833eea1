"""Built-in stages, installed as `omni_run_stages`. They use the public API alone."""
