"""What a call from the orchestrator can run: the stage's methods, and the worker's builtins."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.connectors.reader import Leases, unpack
from orchestrator.wire.messages import Payload, RpcReply, RpcRequest
from orchestrator.worker import accelerator
from orchestrator.worker.file_use import watch_arguments
from orchestrator.worker.stage import Stage, replay_mark

_TABLE_ROWS = 100


class Procedures:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._profiler: Any = None
        self._builtins: dict[str, Callable[..., Any]] = {
            "callable": self._callable,
            "sleep": self._sleep,
            "start_profile": self._start_profile,
            "stop_profile": self._stop_profile,
        }

    def run_on_ranks(self, call: RpcRequest, leases: Leases) -> list[Any] | None:
        """Each rank's result; or None, if the stage has no such method."""
        method, (args, kwargs) = call.method, unpack(call.arguments, leases)
        target = self._builtins[method] if call.builtin else getattr(self._stage, method, None)
        if not callable(target):
            return None
        watch_arguments([*args, *kwargs.values()])
        value = target(*args, **kwargs)
        if method == "wake_up":
            accelerator.tidy_after_loading()
        return [value]

    def answer(self, call: RpcRequest, values: Payload | None) -> RpcReply:
        """The answer to a call that has just succeeded, with what replaying it takes."""
        if call.builtin or (mark := replay_mark(type(self._stage), call.method)) is None:
            return RpcReply(call.number, values)
        parts = None if mark.parts is None else list(map(str, mark.parts(self._stage)))
        return RpcReply(call.number, values, replayed=True, parts=parts)

    def _callable(self, pickled: bytes, /, *args: Any, **kwargs: Any) -> Any:
        import pickle

        return pickle.loads(pickled)(self._stage, *args, **kwargs)

    def _sleep(self, level: int) -> dict[str, int]:
        """Returns what was freed, as measured. Weights that leave a device take host memory."""
        before = accelerator.memory_in_use()
        self._stage.sleep(level)
        accelerator.free_memory()
        return {key: before[key] - now for key, now in accelerator.memory_in_use().items()}

    def _start_profile(self) -> None:
        if self._profiler is None:
            from torch import profiler

            started = profiler.profile(record_shapes=True)
            started.start()
            self._profiler = started

    def _stop_profile(self) -> tuple[bytes, str] | None:
        """The trace and the table themselves, since the caller may be on another host."""
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return None
        import tempfile

        import torch

        profiler.stop()
        key = "self_device_time_total" if torch.cuda.is_initialized() else "self_cpu_time_total"
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
            table = profiler.key_averages().table(sort_by=key, row_limit=_TABLE_ROWS)
            return path.read_bytes(), table or "No torch operator ran.\n"
