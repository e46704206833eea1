"""Starts `caller` in a fresh interpreter, and watches it and its workers from outside."""

from __future__ import annotations

import re
import select
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import psutil

Side = Literal["ours", "chain"]
MIB = 2**20
PASS_THROUGH = ("same", "same", "same")
_PATIENCE_S = 600


class Program:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    def ask(self, trial: str, *numbers: int) -> float:
        """The seconds that a request takes in one of `caller`'s trials."""
        commands, answers = self._process.stdin, self._process.stdout
        assert commands is not None and answers is not None
        commands.write(f"{trial} {' '.join(map(str, numbers))}\n".encode())
        if not select.select([answers], [], [], _PATIENCE_S)[0]:
            raise RuntimeError(f"the {trial} trial gave no answer in {_PATIENCE_S} s")
        if not (answer := answers.readline()):
            raise RuntimeError(f"the {trial} trial failed: see the error above")
        return float(answer)

    def family(self) -> list[psutil.Process]:
        head = psutil.Process(self._process.pid)
        return [head, *head.children(recursive=True)]

    def pss_bytes(self) -> int:
        return sum(each.memory_full_info().pss for each in self.family())

    def cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:4]) for each in self.family())

    def peak_bytes(self) -> int:
        """The most that the calling process alone has had resident."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024

    def has_torch(self) -> bool:
        return any("libtorch" in area.path for each in self.family() for area in each.memory_maps())


@contextmanager
def start(side: Side, stages: Sequence[str] = PASS_THROUGH) -> Iterator[Program]:
    with (
        TemporaryDirectory() as folder,
        subprocess.Popen(
            [sys.executable, "-m", "tools.benchmarks.caller", side, folder, *stages],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        ) as process,
    ):
        try:
            yield Program(process)
        except BaseException:
            with suppress(psutil.NoSuchProcess):
                for each in Program(process).family():
                    each.kill()
            raise
