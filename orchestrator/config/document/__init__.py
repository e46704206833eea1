"""From a pipeline file's bytes to plain data, with overrides and interpolations applied."""
