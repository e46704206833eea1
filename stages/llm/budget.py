"""How many tokens the KV caches may hold."""

from __future__ import annotations

import os
import re

import torch

from orchestrator import ConfigError, host_memory

from .packed import KVLayout

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", re.IGNORECASE)


def parse_size(name: str, value: object) -> int | None:
    """Bytes from a number or from text such as `2GiB`. None stays None."""
    if value is None:
        return None
    if not (match := _SIZE.fullmatch(str(value))):
        raise ConfigError(f"{name} must be a size such as 2GiB, not {value!r}")
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def tokens_within(kv_bytes: int | None, layout: KVLayout) -> int:
    tokens = (_spare_memory(layout.device) if kv_bytes is None else kv_bytes) // layout.token_bytes
    if tokens < 2:
        raise ConfigError(
            f"kv_cache_memory_bytes is too small for any request: one token takes "
            f"{layout.token_bytes} bytes. Give a size such as 1GiB."
        )
    return tokens


def _spare_memory(device: torch.device) -> int:
    """A share of what is free now, which leaves room for activations and for other stages."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 2
    # Caches grow only later, so workers that start together all see the same memory as free.
    workers = int(os.environ.get("OMNI_RUN_HOST_WORKERS", 1))
    return host_memory().free // max(4, workers + 1)
