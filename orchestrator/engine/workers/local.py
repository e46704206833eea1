"""Launches workers on this machine, as processes or inline threads, and stops them at the end."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from orchestrator.config.graph import Pipeline
from orchestrator.engine.workers import reaper
from orchestrator.engine.workers.failures import log
from orchestrator.engine.workers.process import OnExit, ProcessGroup, WorkerProcess, start_thread
from orchestrator.engine.workers.replicas import AtBreakpoint, Replica, WorkerHandle, assignment
from orchestrator.transport.channel import Channel
from orchestrator.transport.inproc import InprocChannel
from orchestrator.wire import messages as m

_FINISH_S = 1.0  # How long a request in progress has to end before SIGTERM.
_CLOSE_S = 5.0  # How long a stage's `close`, which SIGTERM does not interrupt, has before SIGKILL.


class LocalHost:
    def __init__(
        self,
        pipeline: Pipeline,
        process_group: ProcessGroup,
        open_channel: Callable[[Replica], Channel],
        arena: m.ArenaSpec,
        post: Callable[[Any], object],
    ) -> None:
        self.name = socket.gethostname()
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
            from orchestrator.worker import debugger
            from orchestrator.worker.main import StageWorker
            from orchestrator.worker.resources import free_memory

            debugger.enable_inline(partial(self._post, AtBreakpoint()))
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


def stop_workers(replicas: list[Replica], process_group: ProcessGroup) -> None:
    """Stop all workers, as the engine closes: with `Stop`, then SIGTERM, then SIGKILL."""
    process_group.ending = True
    handles = {each: each.handle for each in replicas if each.handle is not None}
    processes = [h for r, h in handles.items() if not r.remote and not r.place.inline]
    everyone = reaper.process_trees(h.pid for h in processes if h.pid) if processes else []
    awaited = []
    for replica, handle in handles.items():
        handle.ask_to_stop()
        loaded = replica.phase in ("loaded", "replaying", "serving", "stopping")
        if not loaded:
            handle.terminate()  # It has nothing to finish.
        if loaded or not replica.place.inline:
            awaited.append(handle)
    for replica in replicas:
        replica.enter("down")
        replica.handle, replica.given_up = None, True
    for handle in (awaited := _survivors(awaited, _FINISH_S)):
        handle.terminate()
    _survivors(awaited, _CLOSE_S)
    if processes:
        reaper.kill_all([*everyone, *reaper.marked(process_group.mark)])
    _survivors(processes, _CLOSE_S)
    for handle in handles.values():
        handle.close()


def _survivors(handles: list[WorkerHandle], seconds: float) -> list[WorkerHandle]:
    deadline = monotonic() + seconds
    return [handle for handle in handles if not handle.join(max(deadline - monotonic(), 0))]
