"""The process of one of ranks 1 and up, as rank 0 sees it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from orchestrator.connectors.arena import Lease
from orchestrator.wire.messages import SlotRelease
from orchestrator.worker.errors import describe_exit
from orchestrator.worker.group import protocol

_BOOT = str(Path(__file__).parent.parent / "boot.py")


class RankProcess:
    """It inherits rank 0's process group and environment, so whatever kills rank 0 kills it."""

    def __init__(self, rank: int, size: int, env: dict[str, str], settings: dict[str, Any]) -> None:
        self.rank = rank
        # The slots that the rank may be reading: by offset, a lease for each time that it was sent.
        self.lent = defaultdict[int, list[Lease]](list)
        label, arena = f"{settings['label']}, rank {rank}", settings.get("arena")
        own = {"label": label, "path": sys.path, "arena": arena, "rank": rank, "group_size": size}
        self.process = subprocess.Popen(
            [sys.executable, "-uXfaulthandler", _BOOT, ascii(label)[1:-1]],
            env={**os.environ, **env, "OMNI_RUN_WORKER": json.dumps(own)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=() if arena is None else (arena,),
        )
        assert self.process.stdin is not None
        self.commands = self.process.stdin

    def watch(
        self, on_reply: Callable[[int, protocol.RankReply], None], on_exit: Callable[[str], None]
    ) -> None:
        # Two threads, because a process that the stage has forked keeps the pipe open.
        for target in (lambda: self._listen(on_reply), lambda: on_exit(self._await_exit())):
            threading.Thread(target=target, name=f"omni-rank-{self.rank}", daemon=True).start()

    def _listen(self, on_reply: Callable[[int, protocol.RankReply], None]) -> None:
        pipe = self.process.stdout
        decoder = msgspec.msgpack.Decoder(protocol.RankReply | SlotRelease)
        assert pipe is not None
        for line in pipe:
            sys.stderr.write(line.removesuffix(protocol.GREETING).decode(errors="replace"))
            if line.endswith(protocol.GREETING):
                break
        while (message := protocol.read(pipe, decoder)) is not None:
            if isinstance(message, protocol.RankReply):
                on_reply(self.rank, message)
            else:
                self.lent[message.slot].pop()

    def _await_exit(self) -> str:
        how = describe_exit(self.process.wait())
        return f"lost rank {self.rank} (pid {self.process.pid}), which {how}"
