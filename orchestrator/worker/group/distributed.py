"""Sets a rank up for `torch.distributed`. Nothing here listens beyond loopback."""

from __future__ import annotations

import os
import socket
import sys
from contextlib import suppress
from datetime import timedelta

from orchestrator.worker.errors import MissingPackage
from orchestrator.worker.resources import importing

_LOOPBACK = "127.0.0.1"
_INTERFACES = {"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}
_STORE_TIMEOUT = timedelta(days=1)  # The orchestrator's start-up timeouts are the ones that count.


def set_environment(rank: int, size: int) -> None:
    """Set the variables that libraries read, before the stage imports any."""
    gpus = _gpu_count()
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_RANK=str(rank % gpus if gpus else rank),  # Libraries take it for a device's index.
        OMNI_RUN_GROUP_SIZE=str(size),
    )
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, _INTERFACES.get(sys.platform, "lo"))


def listen() -> socket.socket:
    """A socket for the `TCPStore`, which by itself would listen on every interface."""
    return socket.create_server((_LOOPBACK, 0))


def join(rank: int, size: int, port: int, listener: socket.socket | None = None) -> None:
    try:
        with importing():
            import torch
            import torch.distributed as dist
    except ModuleNotFoundError as error:
        raise MissingPackage(
            f"a group_size above 1 needs the package {error.name!r}. Install it."
        ) from None
    backend = "nccl" if _gpu_count() and torch.cuda.is_available() else "gloo"
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store = dist.TCPStore(  # type: ignore[attr-defined]
        _LOOPBACK,
        port,
        size,
        is_master=listener is not None,
        timeout=_STORE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=None if listener is None else listener.detach(),
        use_libuv=sys.platform != "win32",  # Its builds have none.
    )
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def leave() -> None:
    """Close this rank's connections, which frees the others from any collective with it."""
    if (dist := sys.modules.get("torch.distributed")) is not None:
        with suppress(Exception):  # It had not joined, or the stage has left already.
            dist.destroy_process_group()


def _gpu_count() -> int:
    return len([each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each])
