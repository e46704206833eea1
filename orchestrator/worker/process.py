"""The entry point of a worker process: it opens the channel, handles SIGTERM, and exits."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
import traceback
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

from orchestrator.transport.channel import WorkerChannel
from orchestrator.worker import debugger, logs
from orchestrator.worker.errors import WorkerStopped
from orchestrator.worker.main import StageWorker

if TYPE_CHECKING:
    from orchestrator.worker.group.follower import FollowerRank


def main(settings: dict[str, Any]) -> None:
    logs.install(settings["label"])
    debugger.explain_in_worker()
    # Python 3.13's threshold. At the older 700, each frame of a few hundred tasks would start a
    # collection, which frees nothing and takes an eighth of a quick stage's time.
    gc.set_threshold(2000)
    worker = _make_worker(settings)
    terminated, pid = False, os.getpid()

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        nonlocal terminated
        if os.getpid() != pid:  # A child that the stage has forked.
            _die_of_sigterm()
        elif not worker.closing and not terminated:
            terminated = True
            raise WorkerStopped

    signal.signal(signal.SIGTERM, on_sigterm)
    status = 0
    try:
        worker.run()
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        if isinstance(leaving.code, str):
            print(leaving.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        status = 1
    # An ordinary exit would wait for any thread that the stage left, and unload torch for a second.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    if terminated:
        _die_of_sigterm()
    os._exit(status)


def _make_worker(settings: dict[str, Any]) -> StageWorker | FollowerRank:
    if "rank" in settings:
        from orchestrator.worker.group.follower import FollowerRank

        return FollowerRank(settings["rank"], settings["group_size"])
    os.environ.pop("OMNI_RUN_GROUP_SIZE", None)  # Inherited, if a rank has started a pipeline.
    return StageWorker(_open_channel(settings["channel"]), settings["worker_id"], settings=settings)


def _open_channel(settings: dict[str, Any]) -> WorkerChannel:
    """Imports late, as a group's other ranks need no ZeroMQ."""
    if "fds" in settings:
        from orchestrator.transport.zmq_ipc import IpcWorkerChannel

        return IpcWorkerChannel(**settings)
    from orchestrator.transport.zmq_tcp import TcpWorkerChannel

    return TcpWorkerChannel(**settings)


def _die_of_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)
