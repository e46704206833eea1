"""A pipeline's outputs as the parts of a response, the same whether or not a stage streams."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from orchestrator.api.async_omni import OutputStream
from orchestrator.engine.status import StartedStage
from orchestrator.server.errors import ApiError
from orchestrator.server.payloads.values import DeltaTracker
from orchestrator.wire.merge import merge, type_of

Targets = dict[str, list[StartedStage]]
"""For each output type, the stage that declares it, or else the stages that declare no type."""


@dataclass
class OutputPart:
    index: int  # Of the result, counting the copies of each prompt in order.
    kind: str | None  # The output type, or None for a progress report.
    values: list[Any]  # The new texts, sounds, images or videos. There may be none.
    meta: dict[str, Any]
    last: bool = False
    over_merge_limit: bool = False  # Together with the earlier parts, it is too large to hold.


Parts = AsyncGenerator[OutputPart, None]


@dataclass
class CollectedOutput:
    """All the parts of one index and output type."""

    values: list[Any] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)

    def add(self, part: OutputPart) -> None:
        if part.over_merge_limit:
            message = "The answer is larger than runtime.merge_limit. Ask for it as a stream."
            raise ApiError(500, "stage_error", message)
        self.values += part.values
        self.meta = part.meta

    def joined(self, default: Any) -> Any:
        return merge(self.values) if self.values else default


def cannot_serve(model: str, reason: str) -> ApiError:
    message = f"The model {model!r} can't serve this: {reason}. See /v1/pipeline/generate."
    return ApiError(400, "unsupported_route", message, "model")


async def parts_of(outputs: OutputStream, targets: Targets, index: int, model: str) -> Parts:
    """Ends as soon as every target type is complete, which aborts any later stages.

    OpenAI's responses have no place for a drop, so it is raised, nor for kept outputs.
    """
    stage_ids = {kind: [each.spec.stage_id for each in stages] for kind, stages in targets.items()}
    answering: dict[int | None, str] = {}  # The type that each stage id answers with.
    deltas, complete, untyped = DeltaTracker(), set[str](), set[str]()
    async for output in outputs.deltas_only():
        if output.dropped is not None:
            which = f" (result {index})" if index else ""
            message = f"Stage {output.stage_id} dropped the request{which}: {output.dropped}"
            raise ApiError(422, "dropped", message)
        if output.kept:
            continue
        if not output.finished and output.delta is None:
            yield OutputPart(index, None, [], output.meta)
            continue
        value = deltas.new_value(output)
        value = None if isinstance(value, list) and not value else value
        own = [kind for kind, ids in stage_ids.items() if output.stage_id in ids]
        if own and value is not None:
            stage, kind = targets[own[0]][0], type_of(value)
            if stage.output_type is None:
                untyped.add(kind)
            elif kind != own[0]:
                problem = f"is declared to give {own[0]}, and gave a {type(value).__name__}"
                raise ApiError(500, "stage_error", f"{stage.spec.name} {problem}.")
            if kind in own and kind not in answering.values():
                answering.setdefault(output.stage_id, kind)
        elif own and output.finished and targets[own[0]][0].output_type:
            answering.setdefault(output.stage_id, own[0])  # Its meta may hold tool calls.
        if (given := answering.get(output.stage_id)) is None:
            continue
        if value is not None and type_of(value) != given:
            raise ApiError(500, "stage_error", f"Stage {output.stage_id} gave chunks of two types.")
        values = value if isinstance(value, list) else [] if value is None else [value]
        yield OutputPart(
            index, given, values, output.meta, output.finished, outputs.over_merge_limit
        )
        if output.finished:
            complete.add(given)
            if len(complete) == len(targets):
                return
    for kind in targets.keys() - complete:
        if untyped and targets[kind][0].output_type is None:
            raise cannot_serve(model, f"it gave {' and '.join(sorted(untyped))}, not {kind}")


async def collect(parts: Parts) -> dict[tuple[int, str | None], CollectedOutput]:
    """All parts by index and output type. A key that had none gives an empty output."""
    found = defaultdict[tuple[int, str | None], CollectedOutput](CollectedOutput)
    async with aclosing(parts):
        async for part in parts:
            found[part.index, part.kind].add(part)
    return found


async def interleave(streams: Sequence[Parts]) -> Parts:
    """Merges streams in the order that their parts arrive. A failure cancels them all."""
    queue = asyncio.Queue[OutputPart | Exception | None](1)

    async def pump(stream: Parts) -> None:
        try:
            async with aclosing(stream):
                async for part in stream:
                    await queue.put(part)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in tasks:
            while (part := await queue.get()) is not None:
                if isinstance(part, Exception):
                    raise part
                yield part
    finally:
        for task in tasks:
            task.cancel()
