"""The pass-through stage, for a worker that times no task. Importing this turns the meter off."""

from __future__ import annotations

from typing import Any

from orchestrator.worker.runners.meter import Meter

for _name in ("restart", "computed", "transferred"):
    assert _name in vars(Meter)
    setattr(Meter, _name, "".format)  # It takes any arguments and does nothing, in C.


def same(value: Any) -> Any:
    return value
