"""The host's cores, memory and devices, and each worker's share of them."""
