"""Denoising step by step, so that requests join, leave and share a batch at different timesteps.

Each request has a scheduler and a generator of its own. Only the model's forward pass is shared,
and its rows do not affect each other, so a result does not depend on the company it had.
In a group of two, each rank passes one half of every guided job's rows through the model.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from orchestrator import InvalidRequest, Output, Request, StepEvent

from ..lora import applied
from .arguments import Terms
from .ranks import GroupBroken, Ranks


@dataclass(eq=False)
class Job:
    """One request, part of the way from noise to its result."""

    terms: Terms
    scheduler: Any
    sample: torch.Tensor
    step_options: dict[str, Any]
    conditions: dict[str, torch.Tensor] = field(default_factory=dict)  # A row for each input row.
    guidance_scale: float | None = None  # If set, unguided rows come before the guided ones.
    guidance_rescale: float = 0.0
    done: int = 0

    @property
    def total(self) -> int:
        return len(self.scheduler.timesteps)

    @property
    def timestep(self) -> torch.Tensor:
        timestep: torch.Tensor = self.scheduler.timesteps[self.done]
        return timestep


class Family(Protocol):
    """A kind of pipeline, taken apart into its steps."""

    unet: Any
    has_halves: bool  # Whether guidance doubles a job's rows.

    def start(self, request: Request, terms: Terms) -> Job: ...

    def model_input(self, job: Job) -> torch.Tensor: ...

    def guide(self, job: Job, prediction: torch.Tensor) -> torch.Tensor: ...

    def finish(self, job: Job) -> Output: ...


class StepRunner:
    """Moves every request on by one timestep at a time."""

    def __init__(self, family: Family, ranks: Ranks) -> None:
        self._family = family
        self._ranks = ranks
        self._jobs: dict[Request, Job] = {}

    @property
    def requests(self) -> list[Request]:
        return list(self._jobs)

    @torch.no_grad()
    def add(self, request: Request, terms: Terms) -> None:
        with applied([(terms.mix, 1)]):
            job = self._jobs[request] = self._family.start(request, terms)
        request.progress(0, job.total)

    def abort(self, request: Request) -> None:
        self._jobs.pop(request, None)

    @torch.no_grad()
    def step(self, moving: list[Request]) -> list[StepEvent]:
        batches: dict[tuple[torch.Size, ...], list[Request]] = defaultdict(list)
        for request in moving:
            job = self._jobs[request]
            inputs = (job.sample, *job.conditions.values())
            batches[tuple(each.shape[1:] for each in inputs)].append(request)
        events = []
        for requests in batches.values():
            with self._ranks.together():
                predictions = self._predict([self._jobs[request] for request in requests])
            for request, prediction in zip(requests, predictions, strict=True):
                try:
                    with self._ranks.together():
                        event = self._advance(request, prediction)
                except GroupBroken:
                    raise
                except Exception as error:  # One request's scheduler or decoding, not the batch's.
                    event = request.fail(error)
                if event is not None:
                    del self._jobs[request]
                    events.append(event)
        return events

    def _predict(self, jobs: list[Job]) -> Sequence[torch.Tensor]:
        inputs = [self._own_rows(job, self._family.model_input(job)) for job in jobs]
        rows = [len(each) for each in inputs]
        sample = torch.cat(inputs)
        timesteps = torch.cat([job.timestep.expand(n) for job, n in zip(jobs, rows, strict=True)])
        conditions = {
            name: torch.cat([self._own_rows(job, job.conditions[name]) for job in jobs])
            for name in jobs[0].conditions
        }
        with applied([(job.terms.mix, n) for job, n in zip(jobs, rows, strict=True)]):
            output = self._family.unet(sample, timesteps.to(sample.device), **conditions).sample
        if not self._ranks.paired:
            return list(output.split(rows))
        firsts, seconds = (each.split(rows) for each in self._ranks.swap(output))
        return [
            first if job.guidance_scale is None else torch.cat([first, second])
            for job, first, second in zip(jobs, firsts, seconds, strict=True)
        ]

    def _own_rows(self, job: Job, rows: torch.Tensor) -> torch.Tensor:
        return rows if job.guidance_scale is None else self._ranks.own_half(rows)

    def _advance(self, request: Request, prediction: torch.Tensor) -> StepEvent | None:
        job = self._jobs[request]
        prediction = self._family.guide(job, prediction)
        job.sample = job.scheduler.step(
            prediction, job.timestep, job.sample, **job.step_options, return_dict=False
        )[0]
        job.done += 1
        request.progress(job.done, job.total)
        if job.done < job.total:
            return None
        return request.done(self._family.finish(job) if self._ranks.leads else None)


def own_scheduler(pipe: Any, steps: int | None, **options: Any) -> Any:
    """A scheduler for one request. The pipeline's own is never stepped, so its copies are new."""
    scheduler = copy.deepcopy(pipe.scheduler)
    most = scheduler.config.num_train_timesteps
    if steps is not None and steps > most:
        raise InvalidRequest(f"num_inference_steps must be at most {most}, not {steps}")
    named = next((f"extra_args.{name}" for name in options if name != "device"), None)
    with _blaming(named or "num_inference_steps"):
        scheduler.set_timesteps(steps, **options)
        if not len(scheduler.timesteps):
            raise ValueError("it leaves no step to take")
    return scheduler


@contextmanager
def _blaming(parameter: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError) as error:
        raise InvalidRequest(f"This model's scheduler cannot use {parameter}: {error}") from None


def fraction(arguments: dict[str, Any], name: str) -> float:
    """An entry of `extra_args` that runs from 0, its default, to 1."""
    value = arguments.get(name, 0.0)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InvalidRequest(f"extra_args.{name} must be a number from 0 to 1, not {value!r}")
    return value
