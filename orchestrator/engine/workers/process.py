"""Starts worker processes, explains their exits, and makes sure that none outlives the engine."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.config.graph import StageSpec
from orchestrator.config.resources.placement import WorkerPlace
from orchestrator.connectors.pool import portable
from orchestrator.engine.workers import reaper
from orchestrator.engine.workers.failures import log
from orchestrator.engine.workers.relay import OutputRelay
from orchestrator.worker.errors import describe_exit

_BOOT = str(Path(__file__).parents[2] / "worker" / "boot.py")
_SIGKILL = 9
# Arguments of `Popen` that keep the terminal's Ctrl-C from reaching the child.
_DETACHED: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}

OnExit = Callable[[str], None]  # Takes a cause such as "exited with code 1", on any thread.


class ProcessGroup:
    """What one engine's worker processes share: a private folder, an environment and a reaper."""

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="omni-run-")
        self.mark = f"{self.folder}:"  # The prefix of its workers' marks; see `reaper.MARKS`.
        self.ending = False  # At shutdown, one search finds the orphans of all workers.
        self.before_requests = False  # While true, workers' output can't contain a prompt.
        # Saved, so that a restarted worker starts as the first did, whatever has changed since.
        self.environment = dict(os.environ)
        self.search_path = [os.path.abspath(entry) for entry in sys.path]
        self.cwd = ""
        with suppress(FileNotFoundError):
            self.cwd = os.getcwd()
        self._reaper: subprocess.Popen[bytes] | None = None
        self._pipe = -1
        _GROUPS.add(self)

    def reaper_pipe(self) -> int:
        """Return the pipe to the reaper, which is started on first use."""
        if self._reaper is None:
            reading, self._pipe = os.pipe()
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", reaper.__file__, self.folder, *self.search_path],
                stdin=reading,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                **_DETACHED,
            )
            os.close(reading)
        return self._pipe

    def tell_reaper(self, pid: int) -> None:
        """Report a worker's start by its pid, or its exit by the negated pid."""
        with suppress(OSError):
            os.write(self._pipe, b"%+d\n" % pid)

    def close_reaper_pipe(self) -> None:
        if self._pipe >= 0:
            pipe, self._pipe = self._pipe, -1
            os.close(pipe)

    def close(self) -> None:
        self.close_reaper_pipe()
        if self._reaper is not None:
            self._reaper.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


class WorkerProcess:
    """One worker's process, with a thread that relays its output and one that awaits its exit."""

    def __init__(
        self,
        process_group: ProcessGroup,
        spec: StageSpec,
        place: WorkerPlace,
        worker_id: int,
        channel: dict[str, Any],
        arena: int,
        on_exit: OnExit,
    ) -> None:
        """`channel` tells the worker how to connect. `arena` is the shared memory's fd, or -1."""
        self._process_group = process_group
        self._label = spec.label
        self._mark = f"{process_group.mark}{worker_id};"
        pipe = process_group.reaper_pipe()
        # A worker that registers with the reaper itself is cleaned up even if we die right now.
        inherited = {} if portable() else {"reaper": pipe}
        inherited |= {"arena": arena} if arena >= 0 else {}
        own_path = filter(None, place.env.get("PYTHONPATH", "").split(os.pathsep))
        path = None if spec.runtime.python else [*own_path, *process_group.search_path]
        settings = {
            "worker_id": worker_id,
            "label": spec.label,
            "channel": channel,
            "path": path,
            **inherited,
        }
        env = {**process_group.environment, **place.env, "OMNI_RUN_WORKER": json.dumps(settings)}
        env.pop("OMNI_RUN_TOKEN", None)
        env[reaper.MARKS] = env.get(reaper.MARKS, "") + self._mark
        title = ascii(spec.label)[1:-1]  # For `ps`.
        self._process = subprocess.Popen(
            [spec.runtime.python or sys.executable, "-uXfaulthandler", _BOOT, title],
            env=env,
            cwd=process_group.cwd if os.path.isdir(process_group.cwd) else None,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            pass_fds=(*inherited.values(), *channel.get("fds", ())),
            **_DETACHED,
        )
        self.pid = self._process.pid
        if "reaper" not in inherited:
            process_group.tell_reaper(self.pid)
        assert self._process.stdout is not None
        self._output = OutputRelay(self._process.stdout)
        self._oom_kills = _oom_kills()
        self._relay = start_thread(self._output.run, "omni-relay")
        self._waiter = start_thread(lambda: self._watch(on_exit), "omni-waiter")

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        if self._process.returncode is None:
            reaper.kill_all(reaper.process_trees([self.pid]))

    def join(self, seconds: float | None) -> bool:
        self._waiter.join(seconds)
        return not self._waiter.is_alive()

    def _watch(self, on_exit: OnExit) -> None:
        on_exit(self._wait_for_exit())
        if not self._process_group.ending:
            reaper.kill_all(reaper.marked(self._mark))

    def _wait_for_exit(self) -> str:
        status = self._process.wait()
        reaper.signal_group(self.pid, "SIGKILL")
        self._process_group.tell_reaper(-self.pid)
        self._relay.join(0.2)  # A child that left the group may still hold the pipe.
        cause = describe_exit(status)
        if status == -_SIGKILL and _oom_kills() > self._oom_kills:
            cause = "was killed by SIGKILL, most likely because the machine ran out of memory"
        if lines := self._output.last_lines():
            quoted = "The last lines that it printed:\n" + "\n".join(f"  {x}" for x in lines)
            if self._process_group.before_requests:
                return f"{cause}\n{quoted}"
            # The cause goes to all callers, and the output may quote one's prompt: only log it.
            if status and not self._process_group.ending:
                log.warning("%s: a worker has ended. %s", self._label, quoted)
        return cause


def start_thread(target: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


def _oom_kills() -> int:
    with suppress(OSError), open("/proc/vmstat") as counters:
        for line in counters:
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def _after_fork() -> None:
    """If a forked child kept a reaper's pipe open, the workers would outlive this process."""
    for process_group in _GROUPS:
        process_group.close_reaper_pipe()


_GROUPS = weakref.WeakSet[ProcessGroup]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
