"""The pass-through stage, for a worker that keeps no accounts. Importing this takes them out."""

from __future__ import annotations

from typing import Any

from orchestrator.wire import messages
from orchestrator.worker.meter import Meter

for _name in ("begin", "computed", "moved", "shared"):
    assert _name in vars(Meter)
    setattr(Meter, _name, "".format)  # It takes any arguments, and does nothing, in C.
vars(messages)["Usage"] = type(None)


def same(value: Any) -> Any:
    return value
