"""How much memory there is, how much a pipeline will need, and how much its processes use."""
