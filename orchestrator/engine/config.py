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

# Gets other hosts' agents to join the master's port, and keeps them for as long as its context
# lasts. Its second argument fails the start with an error, and may be called from any thread.
Recruiter = Callable[[int, Callable[[OmniError], object]], AbstractContextManager[object]]
# Takes a stage's id, the digests of modules that it has imported, and files that it has written.
OnFiles = Callable[[int, dict[str, str], list[str]], object]


@dataclass(frozen=True)
class StartTimeouts:
    whole: float = 300.0  # `init_timeout`
    stage: float = inf  # `stage_init_timeout`


@dataclass(frozen=True)
class ClusterConfig:
    """Makes the engine a master, which agents on other hosts join."""

    keys: Keys
    address: str
    port: int
    awaited: tuple[WorkerPlace, ...]  # The replicas that the start waits for.
    recruiter: Recruiter


@dataclass(frozen=True)
class EngineConfig:
    pipeline: Pipeline
    placement: Placement  # Of this machine's workers.
    timeouts: StartTimeouts
    files: MetricsFiles = field(default_factory=MetricsFiles)
    cluster: ClusterConfig | None = None
    check_only: bool = False  # Only import the stages and check their arguments.
    on_files: OnFiles | None = None  # Called on the loop.
    profile_dir: str = "profiles"
