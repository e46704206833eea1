"""Our own denoising loop, which batches requests that are at different timesteps."""
