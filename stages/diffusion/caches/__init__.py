"""Caches that skip part of a diffusion transformer's work in some denoising steps."""
