"""`omni-run check` and `omni-run list`."""

from __future__ import annotations

from collections.abc import Sequence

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


def check(call: Call, console: Console) -> str:
    from orchestrator.api.options import Options
    from orchestrator.api.options import check as check_options

    checked = check_options(Options.parse(call.model, call.keywords))
    for warning in checked.warnings:
        console.say(f"warning: {warning}")
    pipeline = checked.pipeline
    graph = [["stage", "type", "model", "reads", "final output"]]
    graph += [_stage_row(stage, pipeline) for stage in pipeline.stages]
    places = [["stage", "replica", "runs", "threads", "devices"]]
    places += [_worker_row(worker, pipeline) for worker in checked.placement.workers]
    return f"Graph of {pipeline.name}\n{table(graph)}\n\nPlacement\n{table(places)}"


def _name(pipeline: Pipeline, stage_id: int) -> str:
    return next(stage.name for stage in pipeline.stages if stage.stage_id == stage_id)


def _stage_row(stage: StageSpec, pipeline: Pipeline) -> list[str]:
    reads = " + ".join(_name(pipeline, source) for source in stage.engine_input_source)
    manners = {
        "streamed": stage.async_chunk,
        "for each item": stage.for_each,
        f"when {stage.when.name if stage.when else ''}": stage.when,
        "with companions": stage.prompt_expand_func,
    }
    return [
        f"{stage.stage_id} {stage.name}",
        stage.stage_type.text,
        str(stage.engine_args.get("model") or "-"),
        ", ".join([reads or "the prompt", *filter(manners.get, manners)]),
        (stage.final_output_type or "by its value") if stage.final_output else "-",
    ]


def _worker_row(worker: WorkerPlace, pipeline: Pipeline) -> list[str]:
    return [
        f"{worker.stage_id} {_name(pipeline, worker.stage_id)}",
        str(worker.replica),
        "inline" if worker.inline else "in a process",
        str(worker.threads),
        "all" if worker.devices is None else ",".join(worker.devices) or "cpu",
    ]
