"""Starts a worker as a process or as a thread, and says when and why it has ended."""

from __future__ import annotations

import codecs
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from orchestrator.config.graph import StageSpec
from orchestrator.config.placement import WorkerPlace
from orchestrator.runtime import janitor
from orchestrator.runtime.hub import Channel, Hub, search_path
from orchestrator.wire.messages import Report, Stop, ToWorker

_BOOT = str(Path(__file__).parent.parent / "worker" / "boot.py")
_TAIL_CHARACTERS = 2000
_TAIL_LINES = 10

OnExit = Callable[[str], None]  # Takes the cause, and is called on another thread.


class Handle(Protocol):
    pid: int
    is_process: bool
    stopping: bool

    def send(self, inbox: list[ToWorker], control: list[ToWorker]) -> None: ...

    def terminate(self) -> None:
        """Interrupt the stage's code, and let it close."""

    def kill(self) -> None: ...

    def join(self, seconds: float | None) -> bool:
        """Wait for its end, and say whether it came."""

    def close(self) -> None:
        """Free the channels."""


def ask_to_stop(handle: Handle) -> None:
    handle.stopping = True
    handle.send([Stop()], [Stop()])


class ProcessHandle:
    is_process = True

    def __init__(
        self, hub: Hub, spec: StageSpec, place: WorkerPlace, epoch: int, arena: int, on_exit: OnExit
    ) -> None:
        self._hub = hub
        self._inbox = Channel(hub, f"{epoch}i")
        self._control = Channel(hub, f"{epoch}c")
        settings = {
            "epoch": epoch,
            "label": spec.label,
            "link": {"addresses": [hub.address, self._inbox.address, self._control.address]},
            "janitor": hub.lifeline(),
            "arena": arena,
            "path": None if spec.runtime.python else _worker_path(place),
        }
        self._mark = f"{hub.mark}{epoch};"
        env = {**os.environ, **place.env, "OMNI_RUN_WORKER": json.dumps(settings)}
        env[janitor.MARKS] = env.get(janitor.MARKS, "") + self._mark
        self.stopping = False
        try:
            self._process = subprocess.Popen(
                [spec.runtime.python or sys.executable, "-uXfaulthandler", _BOOT, ascii(spec.label)[1:-1]],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=(hub.lifeline(), arena),
                start_new_session=True,  # Ctrl-C is for the orchestrator alone.
            )
        except OSError:
            self.close()
            raise
        self.pid = self._process.pid
        self._tail = ""
        self._oom_kills = _oom_kills()
        self._relay = _thread(self._relay_output, "omni-relay")
        self._waiter = _thread(lambda: self._attend(on_exit), "omni-waiter")

    def send(self, inbox: list[ToWorker], control: list[ToWorker]) -> None:
        if control:
            self._control.send(control)
        if inbox:
            self._inbox.send(inbox)

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        if self._process.returncode is None:
            janitor.kill_all(janitor.families([self.pid]))

    def join(self, seconds: float | None) -> bool:
        self._waiter.join(seconds)
        return not self._waiter.is_alive()

    def close(self) -> None:
        self._inbox.close()
        self._control.close()

    def _relay_output(self) -> None:
        """Whatever a stage prints goes to standard error, where results never do."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while data := output.read(65536):
                text = decoder.decode(data)
                self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]
                with suppress(OSError, ValueError, AttributeError):  # Closed, or there is none.
                    sys.stderr.write(text)
                    sys.stderr.flush()

    def _attend(self, on_exit: OnExit) -> None:
        on_exit(self._await_exit())
        if not self.stopping:  # Then one search serves all the workers.
            janitor.kill_all(janitor.marked(self._mark))

    def _await_exit(self) -> str:
        status = self._process.wait()
        janitor.signal_group(self.pid, signal.SIGKILL)
        self._hub.forget(self.pid)
        self._relay.join(0.2)  # A child that left the group may still hold the pipe.
        if status >= 0:
            cause = f"exited with code {status}"
        elif -status != signal.SIGKILL:
            names = {each.value: each.name for each in signal.Signals}
            cause = f"was killed by {names.get(-status, f'signal {-status}')}"
        elif _oom_kills() > self._oom_kills:
            cause = "was killed by SIGKILL, most likely because the machine ran out of memory"
        else:
            cause = "was killed by SIGKILL, sent by a user or for being out of memory"
        if lines := self._tail.strip().splitlines()[-_TAIL_LINES:]:
            cause += "\nThe last lines that it printed:\n" + "\n".join(f"  {x}" for x in lines)
        return cause


class ThreadHandle:
    """An inline stage. A thread can't be killed, only asked."""

    is_process = False
    stopping = False

    def __init__(
        self,
        epoch: int,
        on_report: Callable[[Report], object],
        on_exit: OnExit,
        turn: threading.Lock,
    ) -> None:
        from orchestrator.worker.link import ThreadLink

        self.pid = os.getpid()
        self._link = ThreadLink(on_report)
        self._thread = _thread(lambda: on_exit(self._live(epoch, turn)), "omni-inline")

    def _live(self, epoch: int, turn: threading.Lock) -> str:
        from orchestrator.worker.accelerator import free_memory
        from orchestrator.worker.life import Life

        try:
            Life(self._link, epoch, turn).run()
        except BaseException as error:
            return f"ended with {error!r}"
        finally:
            ask_to_stop(self)  # For its control thread.
            self._link.close()
            free_memory()
        return "stopped"

    def send(self, inbox: list[ToWorker], control: list[ToWorker]) -> None:
        if control:
            self._link.deliver(control, control=True)
        if inbox:
            self._link.deliver(inbox, control=False)

    def terminate(self) -> None:
        ask_to_stop(self)

    kill = terminate

    def join(self, seconds: float | None) -> bool:
        if self._thread is not threading.current_thread():
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def close(self) -> None:
        pass


def _thread(target: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread


def _worker_path(place: WorkerPlace) -> list[str]:
    own = place.env.get("PYTHONPATH", "").split(os.pathsep)
    return [*filter(None, own), *search_path()]


def _oom_kills() -> int:
    with suppress(OSError), open("/proc/vmstat") as counters:
        for line in counters:
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
