"""Image and video models from diffusers."""
