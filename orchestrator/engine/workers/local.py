"""Launches workers on this machine: as processes, or for inline stages as threads."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from orchestrator.config.graph import Pipeline
from orchestrator.engine.workers.failures import log
from orchestrator.engine.workers.process import OnExit, ProcessGroup, WorkerProcess, start_thread
from orchestrator.engine.workers.replicas import Replica, WorkerHandle, assignment, host_name
from orchestrator.transport.channel import Channel
from orchestrator.transport.inproc import InprocChannel
from orchestrator.wire import messages as m


class LocalHost:
    def __init__(
        self,
        pipeline: Pipeline,
        process_group: ProcessGroup,
        open_channel: Callable[[Replica], Channel],
        arena: m.ArenaSpec,
        post: Callable[[Any], object],
    ) -> None:
        self.name = host_name()
        self.arena = arena
        self.engine_args: dict[str, Any] = {}
        self._pipeline = pipeline
        self._group = process_group
        self._open_channel = open_channel
        self._post = post
        self._inline_lock = threading.Lock()  # Inline stages import and load one at a time.

    def launch(self, replica: Replica, on_exit: OnExit) -> WorkerHandle:
        spec, place, worker_id = replica.spec, replica.place, replica.worker_id
        if place.inline:
            return self._launch_thread(worker_id, on_exit)
        channel = self._open_channel(replica)
        try:
            process = WorkerProcess(
                self._group, spec, place, worker_id, channel.settings, self.arena.fd, on_exit
            )
        except OSError:
            channel.close()
            raise
        channel.launched()
        return WorkerHandle(
            channel.send, process.kill, channel.close, process.terminate, process.join, process.pid
        )

    def _launch_thread(self, worker_id: int, on_exit: OnExit) -> WorkerHandle:
        channel, lock = InprocChannel(self._post), self._inline_lock

        def stop() -> None:  # A thread can't be killed, only asked.
            channel.deliver([m.Stop()], [m.Stop()])

        def run() -> str:
            from orchestrator.worker.main import StageWorker
            from orchestrator.worker.resources import free_memory

            worker = StageWorker(channel, worker_id, lock)
            try:
                worker.run()
            except BaseException as error:
                log.warning("an inline stage ended with %r", error)
                return f"ended with {type(error).__name__}"  # The error's text may quote a prompt.
            finally:
                stop()
                if worker.control_thread is not None:
                    worker.control_thread.join()
                channel.close()
                free_memory()
            return "stopped"

        def join(seconds: float) -> bool:
            if thread is not threading.current_thread():
                thread.join(seconds)
            return not thread.is_alive()

        thread = start_thread(lambda: on_exit(run()), "omni-inline")
        return WorkerHandle(channel.deliver, stop, terminate=stop, join=join, pid=os.getpid())

    def assignment(self, replica: Replica) -> m.Assign:
        return assignment(replica.spec, replica.place, self._pipeline)

    def dismiss(self, reason: str, failed: bool, misconfigured: bool = False) -> None:
        pass
