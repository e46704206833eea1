"""A pipeline's outputs as the parts of an answer: each piece once, whether it streamed or not."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from orchestrator.api.async_omni import OutputStream
from orchestrator.api.outputs import OmniRequestOutput
from orchestrator.server.errors import ApiError
from orchestrator.server.pipeline_info import StageInfo
from orchestrator.wire.merge import merge, type_of

Targets = dict[str, list[StageInfo]]
"""For each type, the stage that gives it; or the stages that declare none, and may."""


@dataclass
class Part:
    index: int  # Of its prompt and copy.
    kind: str | None  # None for news of progress.
    values: list[Any]  # What is new: no, one or several texts, sounds, pictures or clips.
    meta: dict[str, Any]
    last: bool = False
    over_merge_limit: bool = False  # With the parts before it, too large to be held.


@dataclass
class Whole:
    """All the parts of one type and index."""

    values: list[Any] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)

    def add(self, part: Part) -> None:
        if part.over_merge_limit:
            message = "The answer is larger than runtime.merge_limit. Ask for it as a stream."
            raise ApiError(500, "stage_error", message)
        self.values += part.values
        self.meta = part.meta

    def joined(self, default: Any) -> Any:
        return merge(self.values) if self.values else default


class News:
    """What each of a request's outputs adds: what came in chunks is not given again at its end."""

    def __init__(self) -> None:
        self._streamed = set[int | None]()

    def of(self, output: OmniRequestOutput) -> Any:
        """None if it adds nothing. A failed one raises."""
        if output.delta is not None:
            self._streamed.add(output.stage_id)
        if not output.finished:
            return output.delta
        return None if output.error is None and output.stage_id in self._streamed else output.value


def cannot_serve(model: str, reason: str) -> ApiError:
    message = f"The model {model!r} can't serve this: {reason}. See /v1/pipeline/generate."
    return ApiError(400, "unsupported_route", message, "model")


async def parts_of(
    outputs: OutputStream, targets: Targets, index: int, model: str
) -> AsyncGenerator[Part, None]:
    """It ends once each type is complete, and so aborts any stages that come after."""
    answering: dict[int | None, str] = {}  # By stage id.
    news, complete, untyped = News(), set[str](), set[str]()
    async for output in outputs.deltas_only():
        if not output.finished and output.delta is None:
            yield Part(index, None, [], output.meta)
            continue
        value = news.of(output)
        value = None if isinstance(value, list) and not value else value
        own = [k for k, stages in targets.items() for s in stages if s.stage_id == output.stage_id]
        if own and value is not None:
            if targets[own[0]][0].kind is None:
                untyped.add(kind := type_of(value))
            else:
                kind = _checked(value, targets[own[0]][0], own[0])
            if kind in own and kind not in answering.values():
                answering.setdefault(output.stage_id, kind)
        if (given := answering.get(output.stage_id)) is None:
            continue
        if value is not None and type_of(value) != given:
            raise ApiError(500, "stage_error", f"Stage {output.stage_id} gave chunks of two types.")
        values = value if isinstance(value, list) else [] if value is None else [value]
        yield Part(index, given, values, output.meta, output.finished, outputs.over_merge_limit)
        if output.finished:
            complete.add(given)
            if len(complete) == len(targets):
                return
    for kind in targets.keys() - complete:
        if untyped and targets[kind][0].kind is None:
            raise cannot_serve(model, f"it gave {' and '.join(sorted(untyped))}, not {kind}")


def _checked(value: Any, stage: StageInfo, kind: str) -> str:
    if type_of(value) != kind:
        message = f"{stage.name} is declared to give {kind}, and gave a {type(value).__name__}."
        raise ApiError(500, "stage_error", message)
    return kind


async def collect(parts: AsyncGenerator[Part, None]) -> dict[tuple[int, str | None], Whole]:
    """Everything, by index and type. What did not come is an empty `Whole`."""
    found = defaultdict[tuple[int, str | None], Whole](Whole)
    async with aclosing(parts):
        async for part in parts:
            found[part.index, part.kind].add(part)
    return found


async def interleave(streams: Sequence[AsyncGenerator[Part, None]]) -> AsyncGenerator[Part, None]:
    """The parts of all as they come. The first failure ends them all."""
    news = asyncio.Queue[Part | Exception | None](1)

    async def pump(stream: AsyncGenerator[Part, None]) -> None:
        try:
            async with aclosing(stream):
                async for part in stream:
                    await news.put(part)
        except Exception as error:
            await news.put(error)
        else:
            await news.put(None)

    tasks = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in tasks:
            while (part := await news.get()) is not None:
                if isinstance(part, Exception):
                    raise part
                yield part
    finally:
        for task in tasks:
            task.cancel()
