"""Image and video models from diffusers."""

import logging

# Importing diffusers warns every worker of torchao checkpoints and torchvision. Neither is needed.
logging.getLogger("diffusers.quantizers.torchao.torchao_quantizer").addFilter(
    lambda record: "Unable to import" not in record.getMessage()
)
logging.getLogger("transformers.utils.import_utils").addFilter(
    lambda record: "requires torchvision (not installed); falling back" not in record.getMessage()
)
