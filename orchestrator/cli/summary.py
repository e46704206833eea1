"""What a run says of itself when it ends: in `run.json`, and on the screen."""

from __future__ import annotations

from typing import Any

from orchestrator.api.omni import Omni
from orchestrator.cli.describe import table
from orchestrator.errors import EngineDeadError


def measure(omni: Omni) -> tuple[dict[str, Any], dict[str, Any]]:
    """The stages' part of the summary, and what ran where."""
    try:
        return {"stages": list(omni.metrics()["stages"])}, {}
    except EngineDeadError:
        return {"stages": []}, {}


def summary_text(summary: dict[str, Any], *, with_stages: bool) -> str:
    words = {"ok": "succeeded", "failed": "failed", "not_run": "not run"}
    counts = [f"{summary[key]} {word}" for key, word in words.items() if summary[key]]
    text = f"Prompts: {', '.join(counts)}"
    if not with_stages or not summary["stages"]:
        return f"{text}."
    rows = [["stage", "replicas", "completed", "failed", "busy", "restarts"]]
    for stage in summary["stages"]:
        numbers = [str(stage[key]) for key in ("replicas", "completed", "failed")]
        name = f"{stage['stage_id']} {stage['name']}"
        rows.append([name, *numbers, f"{stage['busy_s']:.1f} s", str(stage["restarts"])])
    return f"{table(rows)}\n{text}, in {summary['elapsed_s']:.1f} s."
