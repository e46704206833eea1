"""Stops all workers when the engine closes: with `Stop`, then SIGTERM, then SIGKILL."""

from __future__ import annotations

from time import monotonic

from orchestrator.engine.workers import reaper
from orchestrator.engine.workers.process import ProcessGroup
from orchestrator.engine.workers.replicas import Replica, WorkerHandle

_FINISH_S = 1.0  # How long a request in progress has to end before SIGTERM.
_CLOSE_S = 5.0  # How long a stage's `close`, which SIGTERM does not interrupt, has before SIGKILL.


def stop_workers(replicas: list[Replica], process_group: ProcessGroup) -> None:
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
