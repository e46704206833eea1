"""All that an engine is started with."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING

from orchestrator.config.graph import Pipeline
from orchestrator.config.resources.placement import Placement, WorkerPlace
from orchestrator.errors import OmniError
from orchestrator.metrics.recorder import MetricsFiles

if TYPE_CHECKING:
    from orchestrator.transport.curve import Keys

# Brings agents to the port that it is given, for as long as its context lasts. Any thread may call
# the function that it is also given, to end the start with an error.
Recruiter = Callable[[int, Callable[[OmniError], None]], AbstractContextManager[object]]
# Takes a stage's id, the digests of modules that it has imported, and files that it has written.
OnFiles = Callable[[int, dict[str, str], list[str]], object]


@dataclass(frozen=True)
class StartTimeouts:
    whole: float = 300.0  # `init_timeout`
    stage: float = inf  # `stage_init_timeout`


@dataclass(frozen=True)
class Cluster:
    """Makes the engine a master, which agents on other hosts join."""

    keys: Keys
    address: str
    port: int
    awaited: tuple[WorkerPlace, ...]  # The replicas that the start waits for.
    recruiter: Recruiter


@dataclass(frozen=True)
class Setup:
    pipeline: Pipeline
    placement: Placement  # Of this machine's workers.
    timeouts: StartTimeouts
    wishes: MetricsFiles = field(default_factory=MetricsFiles)
    cluster: Cluster | None = None
    check_only: bool = False
    on_files: OnFiles | None = None  # Called on the loop.
