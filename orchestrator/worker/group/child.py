"""Rank 0's hold on one of the other ranks."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.connectors.arena import Lease
from orchestrator.connectors.reader import Leases
from orchestrator.worker.group import talk

_BOOT = str(Path(__file__).parent.parent / "boot.py")


class Child:
    """It inherits rank 0's output, process group and family mark: what ends one ends both."""

    def __init__(self, rank: int, size: int, env: dict[str, str], settings: dict[str, Any]) -> None:
        self.rank = rank
        self._lent: dict[int, list[Lease]] = {}  # By offset, once for each time that it was sent.
        self._lending = threading.Lock()
        label, arena = f"{settings['label']}, rank {rank}", settings.get("arena")
        own = {"label": label, "path": sys.path, "arena": arena, "place": [rank, size]}
        self.process = subprocess.Popen(
            [sys.executable, "-uXfaulthandler", _BOOT, ascii(label)[1:-1]],
            env={**os.environ, **env, "OMNI_RUN_WORKER": json.dumps(own)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=() if arena is None else (arena,),
        )
        assert self.process.stdin is not None
        self.orders = self.process.stdin

    def watch(
        self, on_reply: Callable[[int, talk.Reply], None], on_exit: Callable[[str], None]
    ) -> None:
        # Two threads, because a process that the stage has forked keeps the pipe open.
        for target in (lambda: self._listen(on_reply), lambda: on_exit(self._await_exit())):
            threading.Thread(target=target, name=f"omni-rank-{self.rank}", daemon=True).start()

    def lend(self, leases: Leases) -> None:
        """Keep these slots until the rank says that it has let go of them."""
        with self._lending:
            for offset, lease in leases.items():
                self._lent.setdefault(offset, []).append(lease)

    def _take_back(self, offsets: list[int]) -> None:
        with self._lending:
            for offset in offsets:
                self._lent[offset].pop()
                if not self._lent[offset]:
                    del self._lent[offset]

    def _listen(self, on_reply: Callable[[int, talk.Reply], None]) -> None:
        pipe, decoder = self.process.stdout, msgspec.msgpack.Decoder(talk.Reply | talk.Freed)
        assert pipe is not None
        for line in pipe:
            sys.stderr.write(line.removesuffix(talk.GREETING).decode(errors="replace"))
            if line.endswith(talk.GREETING):
                break
        while (message := talk.read(pipe, decoder)) is not None:
            if isinstance(message, talk.Reply):
                on_reply(self.rank, message)
            else:
                self._take_back(message.slots)

    def _await_exit(self) -> str:
        status = self.process.wait()
        name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
        if status >= 0:
            how = f"exited with code {status}"
        elif name == "SIGKILL":
            how = "was killed by SIGKILL, sent by a user or for being out of memory"
        else:
            how = f"was killed by {name}"
        return f"lost rank {self.rank} (pid {self.process.pid}), which {how}"
