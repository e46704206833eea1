"""Stages that tell which devices they have."""

import os
import time
from pathlib import Path

from orchestrator import Stage


class Loader(Stage):
    """Loads until the file `folder/open` exists."""

    def __init__(self, folder, name):
        with open(Path(folder, "log"), "a", buffering=1) as log:
            log.write(f"begins {name}\n")
            while not Path(folder, "open").exists():
                time.sleep(0.002)
            time.sleep(0.05)  # Long enough for loads that ran together to overlap.
            log.write(f"ends {name}\n")

    def process(self, request):
        return [*request.input, os.environ["CUDA_VISIBLE_DEVICES"]]


def on_cuda(count):
    import torch

    return torch.arange(count, device="cuda")


def where(tensor):
    import torch

    device = torch.cuda.get_device_properties(tensor.device).uuid if tensor.is_cuda else "cpu"
    return str(device), int(tensor.sum())
