"""The reaper: a small process that cleans up if the orchestrator can't, as after `kill -9`.

It reads a `+PID` line from a pipe when a worker starts, and a `-PID` line when one exits. When the
pipe closes, it kills the remaining workers with their descendants, and removes the socket folder.
A watchdog thread in each worker would not do: stage code that holds the GIL would block it.

This file is that process's script, so it imports nothing of omni-run, and psutil lazily.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    import psutil

# This variable holds a worker's unique mark, after those of any workers that its engine runs in.
# Descendants inherit it, so they can be found even after they have daemonized.
MARKS = "OMNI_RUN_WORKER_MARKS"
_GRACE_S = 2.0


def process_trees(pids: Iterable[int]) -> list[psutil.Process]:
    """These processes and their descendants. Call it before they exit, which orphans children."""
    import psutil

    found = []
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            found += [process, *process.children(recursive=True)]
    return found


def marked(mark: str, among: Iterable[psutil.Process] | None = None) -> list[psutil.Process]:
    """The processes whose environment has this mark, whoever their parent is now."""
    import psutil

    found = []
    for process in psutil.process_iter() if among is None else among:
        with suppress(psutil.Error):
            found += [process] if mark in process.environ().get(MARKS, "") else []
    return found


def kill_all(processes: Iterable[psutil.Process]) -> None:
    import psutil

    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def signal_group(pid: int, name: str) -> bool:
    """Signal a worker's POSIX process group. False on a system that has none."""
    if not hasattr(os, "killpg"):
        return False
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, getattr(signal, name))
    return True


def _main(folder: str) -> None:
    workers = set()
    for line in sys.stdin.buffer:
        if (pid := int(line)) > 0:
            workers.add(pid)
        else:
            workers.discard(-pid)
    if workers:
        import psutil

        everyone = process_trees(workers)
        signalled = [signal_group(pid, "SIGTERM") for pid in workers]
        if all(signalled):  # Otherwise this is Windows, where to terminate is to kill.
            psutil.wait_procs(everyone, timeout=_GRACE_S)
        kill_all([*everyone, *marked(f"{folder}:")])
        for pid in workers:
            signal_group(pid, "SIGKILL")
    if os.path.isdir(folder):
        import shutil

        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager signals everyone at once.
    sys.path[:] = sys.argv[2:]
    _main(sys.argv[1])
