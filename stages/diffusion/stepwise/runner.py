"""Denoising step by step, so that requests join, leave and share a batch at different timesteps.

Each request has a scheduler and a generator of its own. Only the model's forward pass is shared,
and its rows do not affect each other, so a result does not depend on the rest of its batch.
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

from ...lora.layers import applied
from ..arguments import SeedAndAdapters
from ..ranks import GroupBroken, Ranks


@dataclass(eq=False)
class DenoisingJob:
    """One request, part of the way from noise to its result."""

    choices: SeedAndAdapters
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


class StepwisePipeline(Protocol):
    """A kind of diffusers pipeline, as the separate parts of its denoising loop."""

    unet: Any
    supports_guidance: bool  # Whether guidance doubles a job's rows.

    def start(self, request: Request, choices: SeedAndAdapters) -> DenoisingJob: ...

    def model_input(self, job: DenoisingJob) -> torch.Tensor: ...

    def guide(self, job: DenoisingJob, prediction: torch.Tensor) -> torch.Tensor: ...

    def finish(self, job: DenoisingJob) -> Output: ...


class StepRunner:
    """Advances every request by one timestep in each `step`, batching those of one shape."""

    def __init__(self, stepwise: StepwisePipeline, ranks: Ranks) -> None:
        self._stepwise = stepwise
        self._ranks = ranks
        self._jobs: dict[Request, DenoisingJob] = {}

    @property
    def requests(self) -> list[Request]:
        return list(self._jobs)

    @torch.no_grad()
    def add(self, request: Request, choices: SeedAndAdapters) -> None:
        with applied([(choices.mix, 1)]):
            job = self._jobs[request] = self._stepwise.start(request, choices)
        request.progress(0, job.total)

    def abort(self, request: Request) -> None:
        self._jobs.pop(request, None)

    @torch.no_grad()
    def step(self, requests_to_run: list[Request]) -> list[StepEvent]:
        batches: dict[tuple[torch.Size, ...], list[Request]] = defaultdict(list)
        for request in requests_to_run:
            job = self._jobs[request]
            inputs = (job.sample, *job.conditions.values())
            batches[tuple(each.shape[1:] for each in inputs)].append(request)
        events = []
        for requests in batches.values():
            with self._ranks.synchronized():
                predictions = self._predict([self._jobs[request] for request in requests])
            for request, prediction in zip(requests, predictions, strict=True):
                try:
                    with self._ranks.synchronized():
                        event = self._advance(request, prediction)
                except GroupBroken:
                    raise
                except Exception as error:  # Only this request failed, not the batch.
                    event = request.fail(error)
                if event is not None:
                    del self._jobs[request]
                    events.append(event)
        return events

    def _predict(self, jobs: list[DenoisingJob]) -> Sequence[torch.Tensor]:
        inputs = [self._own_rows(job, self._stepwise.model_input(job)) for job in jobs]
        rows = [len(each) for each in inputs]
        sample = torch.cat(inputs)
        timesteps = torch.cat([job.timestep.expand(n) for job, n in zip(jobs, rows, strict=True)])
        conditions = {
            name: torch.cat([self._own_rows(job, job.conditions[name]) for job in jobs])
            for name in jobs[0].conditions
        }
        with applied([(job.choices.mix, n) for job, n in zip(jobs, rows, strict=True)]):
            output = self._stepwise.unet(sample, timesteps.to(sample.device), **conditions).sample
        if not self._ranks.paired:
            return list(output.split(rows))
        firsts, seconds = (each.split(rows) for each in self._ranks.all_gather(output))
        return [
            first if job.guidance_scale is None else torch.cat([first, second])
            for job, first, second in zip(jobs, firsts, seconds, strict=True)
        ]

    def _own_rows(self, job: DenoisingJob, rows: torch.Tensor) -> torch.Tensor:
        return rows if job.guidance_scale is None else self._ranks.own_half(rows)

    def _advance(self, request: Request, prediction: torch.Tensor) -> StepEvent | None:
        job = self._jobs[request]
        prediction = self._stepwise.guide(job, prediction)
        job.sample = job.scheduler.step(
            prediction, job.timestep, job.sample, **job.step_options, return_dict=False
        )[0]
        job.done += 1
        request.progress(job.done, job.total)
        if job.done < job.total:
            return None
        return request.done(self._stepwise.finish(job) if self._ranks.is_leader else None)


def scheduler_copy(pipe: Any, steps: int | None, **options: Any) -> Any:
    """A noise scheduler for one request. The pipeline's own is never stepped, so it is clean."""
    scheduler = copy.deepcopy(pipe.scheduler)
    most = scheduler.config.num_train_timesteps
    if steps is not None and steps > most:
        raise InvalidRequest(f"num_inference_steps must be at most {most}, not {steps}")
    named = next((f"extra_args.{name}" for name in options if name != "device"), None)
    with _as_invalid_request(named or "num_inference_steps"):
        scheduler.set_timesteps(steps, **options)
        if not len(scheduler.timesteps):
            raise ValueError("it leaves no step to take")
    return scheduler


@contextmanager
def _as_invalid_request(parameter: str) -> Iterator[None]:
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
