"""Built-in stages, installed as `omni_run_stages`. They use the public API alone."""

import logging

# transformers and diffusers import torchao, which warns of CUDA kernels that no stage uses. Only
# this file runs before those imports.
logging.getLogger("torchao").addFilter(lambda record: "Failed to load" not in record.getMessage())
logging.getLogger("torch.utils._pytree").addFilter(
    lambda record: "register_constant() on Enum" not in record.getMessage()
)
