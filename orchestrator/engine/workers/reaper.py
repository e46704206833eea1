"""A small process that clears up after an orchestrator that could not, as after `kill -9`.

It reads `+PID` and `-PID` lines from a pipe. When the pipe closes, it ends the workers that are
left, with all their children, and removes the socket folder. A thread in each worker could not be
trusted with that: code that holds the GIL would silence it.

This file is also that process's script, so it imports nothing of omni-run.
"""

from __future__ import annotations

import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    import psutil

MARKS = "OMNI_RUN_FAMILY"  # A worker's mark, after those of any engines that it runs inside.
_GRACE_S = 2.0


def process_trees(pids: Iterable[int]) -> list[psutil.Process]:
    """These processes and all below them. Look before they end: orphans can't be traced."""
    import psutil

    found = []
    for pid in pids:
        try:
            process = psutil.Process(pid)
            found += [process, *process.children(recursive=True)]
        except psutil.Error:
            continue
    return found


def marked(mark: str) -> list[psutil.Process]:
    """The processes that have inherited this mark, wherever they have gone since."""
    import psutil

    everyone = psutil.process_iter(["environ"])
    return [each for each in everyone if mark in (each.info["environ"] or {}).get(MARKS, "")]


def workers_among(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Those that some engine has started, or their children."""
    import psutil

    found = []
    for process in processes:
        try:
            found += [process] if MARKS in process.environ() else []
        except psutil.Error:
            continue
    return found


def kill_all(processes: Iterable[psutil.Process]) -> None:
    import psutil

    for process in processes:
        try:
            process.kill()
        except psutil.Error:
            continue


def signal_group(pid: int, name: str) -> bool:
    """False on a system with no process groups."""
    if not hasattr(os, "killpg"):
        return False
    try:  # noqa: SIM105 - contextlib would double this process's start-up time.
        os.killpg(pid, getattr(signal, name))
    except (ProcessLookupError, PermissionError):
        pass
    return True


def _terminate(pid: int) -> None:
    if not signal_group(pid, "SIGTERM"):
        try:  # noqa: SIM105
            os.kill(pid, signal.SIGTERM)
        except OSError:
            pass


def _sweep(folder: str) -> None:
    workers = set()
    for line in sys.stdin.buffer:
        if (pid := int(line)) > 0:
            workers.add(pid)
        else:
            workers.discard(-pid)
    if workers:
        import psutil

        everyone = process_trees(workers)
        for pid in workers:
            _terminate(pid)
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
    _sweep(sys.argv[1])
