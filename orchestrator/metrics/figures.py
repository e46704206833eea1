"""One request's figures, worked out only when somebody reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from orchestrator.config.graph import StageSpec
from orchestrator.wire.messages import Usage


def request_metrics(
    latency: float, usage: Sequence[Usage], stages: Sequence[StageSpec]
) -> dict[str, Any]:
    return {"latency_ms": round(latency * 1000, 3)}
