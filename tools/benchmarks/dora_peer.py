"""A peer: a dora-rs dataflow with a node for each stage, in a ring with the caller."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from dora import Node

from .dora_node import from_arrow, to_arrow
from .line import Line

_WINDOW = 256  # Requests in flight.
_TENSOR_POOL = 200 * 2**20  # A tensor that does not fit a node's pool goes through the daemon.
_PATIENCE_S = 60


class Dora(Line):
    def __init__(self, stages: Sequence[str], folder: str, stack: ExitStack) -> None:
        # The caller is an ordinary node, like the stages: dora starts a shell in its place, which
        # hands its environment to this process.
        handover, script = Path(folder, "environment"), Path(folder, "caller.sh")
        os.mkfifo(handover)
        script.write_text(f"#!/bin/sh\nenv -0 > '{handover}'\nexec sleep infinity\n")
        script.chmod(0o700)
        programs = [{"path": str(script)}]
        programs += [
            {"path": sys.executable, "args": f"-m {__package__}.dora_node {stage}"}
            for stage in stages
        ]
        # By default dora drops messages under load. Back-pressure does not, at the same latency,
        # but it goes through the daemon, so tensors do without it.
        tensors = "make_tensor" in stages
        queue = {} if tensors else {"queue_size": _WINDOW, "queue_policy": "backpressure"}
        pool = {"shared_memory_pool_size": _TENSOR_POOL} if tensors else {}
        nodes = [
            {
                "id": f"node{at}",
                "inputs": {"in": {"source": f"node{(at - 1) % len(programs)}/out", **queue}},
                "outputs": ["out"],
                **pool,
                **program,
            }
            for at, program in enumerate(programs)
        ]
        (dataflow := Path(folder, "dataflow.yaml")).write_text(json.dumps({"nodes": nodes}))
        dora = str(Path(sys.executable).with_name("dora"))
        command = [dora, "run", str(dataflow), "--log-level", "error"]
        daemon = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": os.getcwd()})
        stack.callback(daemon.kill)
        settings = (each.partition("=") for each in handover.read_text().split("\0"))
        os.environ.update({name: value for name, _, value in settings if name.startswith("DORA_")})
        self._node = Node()

    def one(self, prompt: Any) -> Any:
        self._node.send_output("out", to_arrow(prompt))
        return self._receive()

    def lazily(self, prompts: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        unread, sent, done = iter(prompts), 0, 0
        while True:
            for prompt in islice(unread, _WINDOW - (sent - done)):
                self._node.send_output("out", to_arrow(prompt))
                sent += 1
            if done == sent:
                return
            for _ in range(min(sent - done, _WINDOW // 2)):
                yield done, self._receive()
                done += 1

    def _receive(self) -> Any:
        event = self._node.next(_PATIENCE_S)
        if event is None or event["type"] != "INPUT":
            raise RuntimeError(f"expected a result from dora, and got {event!r}")
        return from_arrow(event["value"])
