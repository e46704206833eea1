"""What crossing to another host costs: there and back, beside bare sockets that do the same.

The far side is a host of namespaces behind veth, where this user may make one; or else a process on
loopback that shares no memory. The sides take turns, and each figure is a median of rounds.
"""

from __future__ import annotations

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

from orchestrator import Omni
from orchestrator.transport.fragments import FRAGMENT

from . import bare_sockets
from .client import free_port
from .namespaces import Host, obstacle
from .program import MIB, ROOT, toy, write_pipeline
from .report import Median, Row
from .turns import medians

_TARGET = 0.8
_CURVE, _PIECES, _TCP = "a ZeroMQ CURVE socket", "the same, in pieces as ours", "a plain TCP socket"

Trip = Callable[[Any], Any]


class _Far:
    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.address, self.where = "127.0.0.1", "loopback"
        self._prefix = ["env", "OMNI_RUN_PORTABLE=1"]
        if obstacle() is None:
            near = stack.enter_context(closing(Host("near", "10.77.0.1")))
            far = stack.enter_context(closing(Host("far", "10.77.0.2")))
            near.link(far)
            stack.enter_context(near.visited())
            self.address, self.where, self._prefix = near.address, "veth", far.prefix

    def start(self, *arguments: str) -> None:
        root = ["env", "-C", str(ROOT)]
        command = [*self._prefix, *root, sys.executable, "-m", *arguments]
        process = self.stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        self.stack.callback(process.kill)


def run(quick: bool = False) -> Iterator[Row]:
    with ExitStack() as stack:
        rows = list(_measure(far := _Far(stack), _trips(far), quick))
    yield from rows


def _measure(far: _Far, trips: dict[str, Trip], quick: bool) -> Iterator[Row]:
    rounds = 1 if quick else 7
    ours, peers = _race(trips, b"hello", rounds, 20 if quick else 500)
    for peer in (_CURVE, _TCP):
        name = f"latency to another host and back ({far.where})"
        yield Row(name, "µs", ours.times(1e6), peers[peer].times(1e6), peer)
    for mib in (1,) if quick else (1, 16, 64):
        tensor = np.random.default_rng(0).integers(0, 255, mib * MIB, np.uint8)
        ours, peers = _race(trips, tensor, rounds, 1 if quick else max(32 // mib, 1))
        for peer, seconds in peers.items():
            name = f"{mib} MiB tensor to another host and back ({far.where}), each hop"
            target = _TARGET if peer == _CURVE else None
            our_rate, rate = (each.inverse().times(2 * mib) for each in (ours, seconds))
            yield Row(name, "MiB/s", our_rate, rate, peer, at_least=target)


def _race(
    trips: dict[str, Trip], value: Any, rounds: int, count: int
) -> tuple[Median, dict[str, Median]]:
    """The median seconds of a round trip: omni-run's, and each peer's by name."""
    if not np.array_equal(trips["ours"](value), value):
        raise RuntimeError("what came back is not what was sent")

    def measure(name: str) -> float:
        began = time.perf_counter()
        for _ in range(count):
            trips[name](value)
        return (time.perf_counter() - began) / count

    medians(1, trips, measure)  # To warm up.
    times = medians(rounds, trips, measure)
    return times.pop("ours"), times


def _trips(far: _Far) -> dict[str, Trip]:
    curve = bare_sockets.Curve(far.stack, far.address)
    tcp = bare_sockets.Tcp(far.stack, far.address)
    for kind, port in (("curve", curve.port), ("tcp", tcp.port)):
        far.start(bare_sockets.__name__, kind, far.address, str(port))

    def bare(peer: bare_sockets.Curve | bare_sockets.Tcp, piece: int, value: Any) -> None:
        if peer.there_and_back(data := memoryview(value), piece) != len(data):
            raise RuntimeError("a bare socket has lost some bytes")

    return {
        "ours": _ours(far),
        _CURVE: partial(bare, curve, sys.maxsize),
        _PIECES: partial(bare, curve, FRAGMENT),
        _TCP: partial(bare, tcp, sys.maxsize),
    }


def _ours(far: _Far) -> Trip:
    path = write_pipeline(far.stack.enter_context(TemporaryDirectory()), [toy("same")])
    far.stack.enter_context(patch.dict(os.environ, OMNI_RUN_TOKEN=secrets.token_hex()))
    where = {"omni_master_address": far.address, "omni_master_port": free_port(far.address)}
    flags = ["-oma", far.address, "-omp", str(where["omni_master_port"])]
    far.start("orchestrator", str(path), "--headless", "--stage-id", "0", *flags)
    with patch("orchestrator.engine.cluster_options.log"):  # Hide the "start a worker" notice.
        omni = far.stack.enter_context(Omni(path, stage_id=[], init_timeout=60, **where))

    def trip(value: Any) -> Any:
        (output,) = omni.generate([{"prompt": value}], use_tqdm=False)
        return output.value

    return trip
