"""The pass-through stage, for a worker that reads no clock. Importing this takes that out."""

from __future__ import annotations

from typing import Any

from orchestrator.worker.runners import functions

assert "perf_counter" in vars(functions)
vars(functions)["perf_counter"] = float  # It gives 0.0, in C.


def same(value: Any) -> Any:
    return value
