"""A handle on one worker: a process of this machine, or a thread."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Protocol

from orchestrator.engine.workers.failures import log
from orchestrator.engine.workers.process import OnExit, WorkerProcess, start_thread
from orchestrator.transport.channel import Channel
from orchestrator.transport.inproc import InprocChannel
from orchestrator.wire.messages import Report, Stop, ToWorker


class WorkerHandle(Protocol):
    is_process: bool  # Of this machine.

    @property
    def pid(self) -> int | None: ...

    def send(self, inbox: list[ToWorker], control: list[ToWorker]) -> None: ...

    def terminate(self) -> None:
        """Interrupt the stage's code, and let it close."""

    def kill(self) -> None: ...

    def join(self, seconds: float | None) -> bool:
        """Wait for its end, and say whether it came."""

    def close(self) -> None:
        """Free the channels."""


def ask_to_stop(handle: WorkerHandle) -> None:
    handle.send([Stop()], [Stop()])


class ProcessHandle:
    is_process = True

    def __init__(self, channel: Channel, process: WorkerProcess) -> None:
        self.pid = process.pid
        self._channel = channel
        self._process = process

    def send(self, inbox: list[ToWorker], control: list[ToWorker]) -> None:
        self._channel.send(inbox, control)

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    def join(self, seconds: float | None) -> bool:
        return self._process.join(seconds)

    def close(self) -> None:
        self._channel.close()


class ThreadHandle:
    """An inline stage. A thread can't be killed, only asked."""

    is_process = False

    def __init__(
        self,
        worker_id: int,
        on_report: Callable[[Report], object],
        on_exit: OnExit,
        turn: threading.Lock,
    ) -> None:
        self.pid = os.getpid()
        self._channel = InprocChannel(on_report)
        self._thread = start_thread(lambda: on_exit(self._live(worker_id, turn)), "omni-inline")

    def _live(self, worker_id: int, turn: threading.Lock) -> str:
        from orchestrator.worker.accelerator import free_memory
        from orchestrator.worker.main import Life

        life = Life(self._channel, worker_id, turn)
        try:
            life.run()
        except BaseException as error:
            log.warning("an inline stage ended with %r", error)  # Its text may quote a prompt.
            return f"ended with {type(error).__name__}"
        finally:
            ask_to_stop(self)
            if life.listener is not None:
                life.listener.join()
            self._channel.close()
            free_memory()
        return "stopped"

    def send(self, inbox: list[ToWorker], control: list[ToWorker]) -> None:
        self._channel.deliver(inbox, control)

    def terminate(self) -> None:
        ask_to_stop(self)

    kill = terminate

    def join(self, seconds: float | None) -> bool:
        if self._thread is not threading.current_thread():
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def close(self) -> None:
        pass
