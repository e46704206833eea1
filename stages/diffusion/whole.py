"""Runs any diffusers pipeline through its own `__call__`, one request at a time."""

from __future__ import annotations

from typing import Any

import torch

from orchestrator import InvalidRequest, Output, Request, StepEvent, Video

from .arguments import Call, CallBuilder
from .caches import CacheSettings, attach_cache
from .results import images_of, make_output, videos_of
from .watch import Cancelled, Watch


class WholeRunner:
    """One `step` is one request from start to end; it stops early if that request is cancelled."""

    def __init__(self, pipe: Any, cache: CacheSettings | None) -> None:
        self._pipe = pipe
        self._calls = CallBuilder(pipe)
        self._watch = Watch(pipe)
        self._caches = attach_cache(pipe, cache, self._watch) if cache else []
        self._waiting: dict[Request, Call] = {}
        self.output_type = self._calls.output_type

    def add(self, request: Request) -> None:
        self._waiting[request] = self._calls.build(request)

    def abort(self, request: Request) -> None:
        self._waiting.pop(request, None)

    def step(self) -> list[StepEvent]:
        request = next(
            (each for each in self._waiting if not (each.paused or each.cancelled)), None
        )
        if request is None:
            return []
        call = self._waiting.pop(request)
        try:
            return [request.done(self._convert(self._run(request, call), call))]
        except Cancelled:
            return []
        except Exception as error:  # Nothing else was running, so there is no need for a rerun.
            return [request.fail(error)]

    @torch.no_grad()
    def _run(self, request: Request, call: Call) -> Any:
        ours = {
            "generator": call.generator(),
            "output_type": "np" if self.output_type == "video" else "pil",
        }
        taken = {name: value for name, value in ours.items() if name in self._calls.defaults}
        try:
            with self._watch.following(request):
                return self._pipe(**call.arguments, **taken)
        except (ValueError, TypeError) as error:
            if self._watch.started:
                raise
            raise InvalidRequest(f"{type(self._pipe).__name__} refused it: {error}") from error
        finally:
            for cache in self._caches:
                cache.clear()

    def _convert(self, result: Any, call: Call) -> Output:
        items: list[Any]
        if self.output_type == "video":
            items = videos_of(self._pipe, result, call.fps)
        else:
            items = images_of(self._pipe, result)
        _check_made(items[0], call.arguments)
        return make_output(items, call.seed, result.get("nsfw_content_detected"))


def _check_made(item: Any, arguments: dict[str, Any]) -> None:
    """Pipelines round sizes by rules of their own, which cannot all be known beforehand."""
    if isinstance(item, Video):
        made = dict(zip(("num_frames", "height", "width"), item.frames.shape, strict=False))
    else:
        made = {"height": item.height, "width": item.width}
    for name, size in made.items():
        if arguments.get(name, size) != size:
            both = "" if name == "num_frames" else ", and give both height and width"
            raise InvalidRequest(
                f"This model made {name}={size} when asked for {arguments[name]}. "
                f"Ask for a size that it can make{both}."
            )
