"""`omni-run check`, `list` and `schema`."""

from __future__ import annotations

import json
from collections.abc import Sequence

from orchestrator.cli import mermaid
from orchestrator.cli.arguments import Call
from orchestrator.cli.console import Console
from orchestrator.config import catalog
from orchestrator.config.graph import Pipeline, StageSpec
from orchestrator.config.placement import WorkerPlace


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in rows)
    return "\n".join(f"  {line}".rstrip() for line in lines)


def bundled() -> str:
    pipelines, stages = catalog.bundled_pipelines(), catalog.stage_types()
    return f"Pipelines\n{table([*pipelines.items()])}\n\nStage types\n{table([*stages.items()])}"


def schema() -> str:
    from orchestrator.config.json_schema import json_schema

    return json.dumps(json_schema(), indent=2)


def check(call: Call, console: Console) -> str:
    from orchestrator.api.options import Options
    from orchestrator.api.options import check as check_options
    from orchestrator.metrics.record import plan_rows

    checked = check_options(Options.parse(call.model, call.keywords))
    memory, shortages = plan_rows(checked.pipeline, checked.placement)
    for warning in (*checked.warnings, *shortages):
        console.say(f"warning: {warning}")
    pipeline = checked.pipeline
    if call.mermaid:
        return mermaid.flowchart(pipeline)
    graph = [["stage", "type", "model", "reads", "final output"]]
    graph += [_stage_row(stage, pipeline) for stage in pipeline.stages]
    parts = [f"Graph of {pipeline.name}\n{table(graph)}"]
    if workers := checked.placement.workers:
        places = [["stage", "replica", "runs", "threads", "devices"]]
        places += [row for worker in workers for row in _worker_rows(worker, pipeline)]
        parts.append(f"Placement\n{table(places)}")
    if memory:
        parts.append(f"Memory\n{table(memory)}")
    return "\n\n".join(parts)


def _name(pipeline: Pipeline, stage_id: int) -> str:
    return next(stage.name for stage in pipeline.stages if stage.stage_id == stage_id)


def _stage_row(stage: StageSpec, pipeline: Pipeline) -> list[str]:
    reads = " + ".join(_name(pipeline, source) for source in stage.engine_input_source)
    return [
        f"{stage.stage_id} {stage.name}",
        mermaid.kind(stage),
        str(stage.engine_args.get("model") or "-"),
        ", ".join([reads or "the prompt", *mermaid.manners(stage)]),
        (stage.final_output_type or "by its value") if stage.final_output else "-",
    ]


def _worker_rows(worker: WorkerPlace, pipeline: Pipeline) -> list[list[str]]:
    ranks = (worker, *worker.followers)
    alone = "inline" if worker.inline else "in a process"
    return [
        [
            f"{worker.stage_id} {_name(pipeline, worker.stage_id)}",
            str(worker.replica),
            f"as rank {rank} of {len(ranks)}" if worker.followers else alone,
            str(each.threads),
            "all" if each.devices is None else ",".join(each.devices) or "cpu",
        ]
        for rank, each in enumerate(ranks)
    ]
