"""Stops the workers: by asking, then with SIGTERM, then with SIGKILL."""

from __future__ import annotations

from time import monotonic

from orchestrator.engine.workers import reaper
from orchestrator.engine.workers.handles import WorkerHandle, ask_to_stop
from orchestrator.engine.workers.process import ProcessGroup
from orchestrator.engine.workers.replicas import Replica

_ASK_S = 1.0  # For a call in progress to end.
_CLOSE_S = 5.0  # For the stage's `close`, which SIGTERM does not interrupt.


def stop_workers(replicas: list[Replica], process_group: ProcessGroup) -> None:
    process_group.ending = True
    handles = [replica.handle for replica in replicas if replica.handle is not None]
    pids = [handle.pid for handle in handles if handle.is_process and handle.pid]
    everyone = reaper.process_trees(pids) if pids else []
    awaited = []
    for replica in replicas:
        if (handle := replica.handle) is not None:
            ask_to_stop(handle)
            loaded = replica.phase in ("loaded", "replaying", "serving", "stopping")
            if not loaded:
                handle.terminate()  # It has nothing to finish.
            if handle.is_process or loaded:
                awaited.append(handle)
        replica.phase, replica.handle, replica.given_up = "down", None, True
    for handle in (awaited := _survivors(awaited, _ASK_S)):
        handle.terminate()
    _survivors(awaited, _CLOSE_S)
    if pids:
        reaper.kill_all([*everyone, *reaper.marked(process_group.mark)])
    for handle in handles:
        if handle.is_process:
            handle.join(_CLOSE_S)
        handle.close()


def _survivors(handles: list[WorkerHandle], seconds: float) -> list[WorkerHandle]:
    deadline = monotonic() + seconds
    return [handle for handle in handles if not handle.join(max(deadline - monotonic(), 0))]
