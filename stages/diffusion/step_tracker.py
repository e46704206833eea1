"""Follows any pipeline through its own denoising loop, to report progress and to stop it.

A third of diffusers' pipelines take no step callback, but nearly all count their steps on
`self.progress_bar`, so that is what is replaced. For the rest, a step ends when the denoiser is
called with a new timestep.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers.pipelines.pipeline_utils import DiffusionPipeline
from tqdm import tqdm

from orchestrator import Request

from .loading import is_denoiser, modules_of
from .ranks import Cancelled


class StepTracker:
    """The current step of the running call. Caches use it to tell steps and passes apart."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._request = Request()
        self._reset()
        inner = [part for part in vars(pipe).values() if isinstance(part, DiffusionPipeline)]
        for each in (pipe, *inner):
            each.progress_bar = self._open_bar
        for name, module in modules_of(pipe).items():
            if is_denoiser(name):
                module.register_forward_pre_hook(self._before_denoiser, with_kwargs=True)
            else:
                module.register_forward_pre_hook(lambda *_: self._stop_if_cancelled())

    def _reset(self) -> None:
        self.started = False  # Whether the pipeline has accepted its arguments.
        self.step = 0  # Steps finished in the current loop. A pipeline may have several loops.
        self.steps = 0
        self.passes = 0  # Calls of the denoiser begun in this step: with guidance, often two.
        self.passes_before = 0  # `passes` at the end of the previous step.
        self._earlier = 0  # Steps in the earlier loops.
        self._has_bar = False
        self._timestep: float | None = None

    @contextmanager
    def tracking(self, request: Request) -> Iterator[None]:
        self._reset()
        self._request = request
        try:
            yield
            if self.started and not self._has_bar:
                self.advance(1)
        finally:
            self._request = Request()  # So that the request's input can be freed.

    def advance(self, steps: int) -> None:
        self.step += steps
        self.passes_before, self.passes = self.passes, 0
        self._request.progress(
            self._earlier + self.step, self._earlier + max(self.steps, self.step)
        )
        self._stop_if_cancelled()

    def _stop_if_cancelled(self) -> None:
        if self._request.cancelling:
            raise Cancelled

    def _begin_loop(self, steps: int) -> None:
        self.started = True
        self._earlier += self.step
        self.step, self.steps, self.passes = 0, steps, 0
        self.advance(0)

    def _open_bar(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> _Bar:
        bar = _Bar(self, iterable, total)
        self._has_bar = True
        self._begin_loop(int(bar.total or 0))
        return bar

    def _before_denoiser(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._stop_if_cancelled()
        if not self._has_bar:
            given = kwargs.get("timestep", args[1] if len(args) > 1 else 0)
            timestep = float(torch.as_tensor(given).max())
            if not self.started:
                scheduler = vars(self._pipe).get("scheduler")
                self._begin_loop(len(scheduler.timesteps) if scheduler else 0)
            elif timestep != self._timestep:
                self.advance(1)
            self._timestep = timestep
        self.passes += 1


class _Bar(tqdm):  # type: ignore[type-arg]
    """A progress bar that draws nothing, and reports each update to the tracker."""

    monitor_interval = 0  # Or tqdm starts a thread.

    def __init__(
        self, tracker: StepTracker, iterable: Iterable[Any] | None, total: int | None
    ) -> None:
        super().__init__(iterable, total=total, disable=True)
        self._tracker = tracker

    def __iter__(self) -> Iterator[Any]:
        for item in super().__iter__():
            yield item
            self.update()

    def update(self, n: float | None = 1) -> None:
        self._tracker.advance(int(n or 0))
