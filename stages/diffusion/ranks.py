"""Keeps the two ranks of a CFG-parallel group in step, even when one of them raises.

Both ranks run the same code on the same requests, and synchronize at fixed points. There each rank
sends either None or the error that it raised on the way, and the other then raises that error too.
So neither ever waits in a collective that the other will not enter.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from orchestrator import ConfigError, InvalidRequest

from ..checks import read_dict

_CFG = "cfg_parallel_size"
_OTHER_SIZES = (
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("sequence_parallel_size", "ulysses_degree", "ring_degree", "vae_patch_parallel_size"),
)
_ONLY_MODE = f"Its one parallel mode is parallel_config: {{{_CFG}: 2}}."


class Cancelled(Exception):
    """Raised inside a diffusers pipeline's call to end it, when its request is cancelled."""


class GroupBroken(RuntimeError):
    """The other rank has gone. No request is to blame."""


class _PeerError(BaseException):
    """Carries the other rank's error out to `synchronized`, past any handler of ordinary errors."""


class Ranks:
    """This process's rank and its collectives. Without a group, they send nothing."""

    def __init__(self, parallel_config: Any = None) -> None:
        asked = _read_size(parallel_config)
        size = group_size()
        if size > 2:
            raise ConfigError(f"A diffusion stage cannot use a group of {size}. {_ONLY_MODE}")
        if asked is not None and asked != size:
            raise ConfigError(
                f"parallel_config.{_CFG} is {asked}, and the stage runs as {size} process(es). "
                "Leave runtime.group_size out, and run the stage in processes of its own."
            )
        self.paired = size == 2
        self.is_leader = not self.paired or dist.get_rank() == 0
        self._broken: GroupBroken | None = None

    def broadcast(self, value: Any) -> Any:
        """Returns rank 0's `value`, which must be JSON-serializable."""
        return self._share(value)[0] if self.paired else value

    @contextmanager
    def synchronized(self) -> Iterator[None]:
        """If the block raises on either rank, it raises on both."""
        try:
            try:
                yield
            except Exception as error:
                if self.paired:
                    self._share(_describe(error))
                raise
            self.sync()
        except _PeerError as from_peer:
            raise from_peer.args[0] from None

    def sync(self) -> None:
        """Inside `synchronized`: wait for the other rank, and raise if it has raised."""
        for rank, error in enumerate(self._share(None) if self.paired else ()):
            if error is not None:
                raise _PeerError(_rebuild(rank, *error))

    def own_half(self, rows: torch.Tensor) -> torch.Tensor:
        """This rank's half of a batch's rows, or all of them if there is no group."""
        return rows.chunk(2)[0 if self.is_leader else 1] if self.paired else rows

    def all_gather(self, half: torch.Tensor) -> list[torch.Tensor]:
        """Inside `synchronized`: both ranks' tensors, which have one shape, in rank order."""
        self.sync()
        return self._gather(half)

    def check(self) -> None:
        if self._broken is not None:
            raise self._broken

    def _share(self, value: Any) -> list[Any]:
        text = bytearray(json.dumps(value).encode())
        longest = max(int(size) for size in self._gather(torch.tensor([len(text)])))
        texts = self._gather(torch.frombuffer(text.ljust(longest), dtype=torch.uint8))
        return [json.loads(each.numpy().tobytes()) for each in texts]

    def _gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        self.check()
        sent = tensor.to("cuda" if dist.get_backend() == "nccl" else "cpu").contiguous()
        both = [torch.empty_like(sent) for _ in range(2)]
        try:
            dist.all_gather(both, sent)
        except RuntimeError as error:
            self._broken = GroupBroken(f"the other rank of the group has gone: {error}")
            raise self._broken from None
        return [each.to(tensor.device) for each in both]


def group_size() -> int:
    """Not torch.distributed's own: an inline stage may sit in a trainer that has set it up."""
    return int(os.environ.get("OMNI_RUN_GROUP_SIZE", 1))


def _read_size(config: Any) -> int | None:
    given = {k: v for k, v in read_dict("parallel_config", config).items() if v is not None}
    size = given.pop(_CFG, None)
    for key, value in given.items():
        # vLLM-Omni's files spell out the modes that are off.
        if not (value is False or (key in _OTHER_SIZES and value == 1)):
            raise ConfigError(
                f"A diffusion stage cannot use parallel_config.{key}={value!r}. {_ONLY_MODE}"
            )
    if size is not None and (type(size) is not int or size not in (1, 2)):
        raise ConfigError(f"parallel_config.{_CFG} must be 1 or 2, not {size!r}")
    return size


def _describe(error: Exception) -> tuple[str, str]:
    kind = "InvalidRequest" if isinstance(error, InvalidRequest) else type(error).__name__
    return kind, str(error)


def _rebuild(rank: int, kind: str, message: str) -> Exception:
    if kind == Cancelled.__name__:
        return Cancelled()
    if kind == "InvalidRequest":
        return InvalidRequest(message)
    return RuntimeError(f"rank {rank} raised {kind}: {message}")
