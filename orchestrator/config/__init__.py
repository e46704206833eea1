"""From a pipeline file to a frozen, checked graph and its placement."""
