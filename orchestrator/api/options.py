"""`Omni`'s keywords: checked, and sorted into the engine's own and those for the stages."""

from __future__ import annotations

import os
from collections.abc import Mapping
from math import inf
from typing import Any

import msgspec

from orchestrator.api import cluster
from orchestrator.config.arguments import bind
from orchestrator.config.graph import Pipeline, StageTraits
from orchestrator.config.load import load_pipeline
from orchestrator.config.resources.placement import Placement, place
from orchestrator.engine.loop import Engine
from orchestrator.engine.setup import OnFiles, Setup, StartTimeouts
from orchestrator.errors import ConfigError, suggest
from orchestrator.metrics.recorder import MetricsFiles

_BACKENDS = ("multi_process", "inline", "ray")
# These go to the stages that take them, and None is the same as leaving them out.
_FOR_STAGES = (
    *("dtype", "lora_path", "lora_scale", "quantization_config"),
    *("cache_backend", "cache_config", "parallel_config"),
)


class Options(msgspec.Struct, frozen=True):
    pipeline: Pipeline
    timeouts: StartTimeouts
    wishes: MetricsFiles
    profile_dir: str
    master: cluster.Master | cluster.OnRay | None
    on_files: OnFiles | None = None

    @classmethod
    def parse(cls, model: str | os.PathLike[str] | None, keywords: Mapping[str, Any]) -> Options:
        """Load and check the pipeline, and start nothing."""
        rest = {k: v for k, v in keywords.items() if v is not None or k not in _FOR_STAGES}
        backend = rest.pop("worker_backend", None) or "multi_process"
        if backend not in _BACKENDS:
            hint = suggest(str(backend), _BACKENDS)
            raise ConfigError(f"there is no worker_backend {backend!r}. {hint}")
        if (ray_address := rest.pop("ray_address", None)) is not None and backend != "ray":
            raise ConfigError("ray_address needs worker_backend 'ray' (--worker-backend ray).")
        timeouts = StartTimeouts(
            _seconds(rest, "init_timeout") or StartTimeouts.whole,
            _seconds(rest, "stage_init_timeout") or inf,
        )
        overrides = rest.pop("overrides", None) or ()
        if not isinstance(overrides, list | tuple) or not all(type(o) is str for o in overrides):
            raise ConfigError("overrides must be a list such as ['writer.runtime.threads=2']")
        if isinstance(rest.get("log_stats"), bool):
            rest["log_stats"] = "omni-stats" if rest["log_stats"] else None
        wishes = MetricsFiles(_path(rest, "log_stats"), _path(rest, "trace"))
        profile_dir = _path(rest, "profile_dir") or os.environ.get("VLLM_TORCH_PROFILER_DIR")
        joining = {name: rest.pop(name, None) for name in cluster.KEYWORDS}
        file = rest.pop("stage_configs_path", None)
        pipeline = load_pipeline(
            model,
            stage_configs_path=file,
            overrides=overrides,
            shm_threshold_bytes=rest.pop("shm_threshold_bytes", None),
            batch_timeout=rest.pop("batch_timeout", None),
            inline=backend == "inline",
            keywords=rest,
        )
        master = (
            cluster.OnRay.parse(joining, pipeline, ray_address)
            if backend == "ray"
            else cluster.Master.parse(joining, pipeline, cluster.naming(model, file, overrides))
        )
        return cls(pipeline, timeouts, wishes, os.path.abspath(profile_dir or "profiles"), master)

    def place(self, lenient: bool = False) -> Placement:
        """The workers of this machine. A `lenient` check also tries here what Ray would place."""
        master = None if lenient and isinstance(self.master, cluster.OnRay) else self.master
        return place(self.pipeline, lenient=lenient, only=master.stage_ids if master else None)

    def setup(self, placement: Placement) -> Setup:
        joined = self.master.cluster(self.pipeline, self.timeouts.whole) if self.master else None
        setup = self.pipeline, placement, self.timeouts, self.wishes, joined
        return Setup(*setup, on_files=self.on_files)


class Checked(msgspec.Struct, frozen=True):
    pipeline: Pipeline
    placement: Placement
    warnings: tuple[str, ...]
    traits: dict[int, StageTraits] = {}  # By stage id, of those that could be imported.


def check(options: Options) -> Checked:
    """Import each stage in a worker and check its arguments, but load no model."""
    placement = options.place(lenient=True)
    firsts = Placement(workers=tuple(each for each in placement.workers if each.replica == 0))
    if not firsts.workers:  # We have an engine for none of its stages.
        pipeline = bind(options.pipeline, {})
        return Checked(pipeline, placement, (*pipeline.notices, *placement.warnings))
    engine = Engine(Setup(options.pipeline, firsts, options.timeouts, check_only=True))
    engine.start()
    engine.close()
    startup = engine.startup
    warnings = (*startup.pipeline.notices, *placement.warnings, *startup.warnings)
    return Checked(startup.pipeline, placement, warnings, startup.loader.traits)


def _seconds(keywords: dict[str, Any], name: str) -> float | None:
    value = keywords.pop(name, None)
    if value is not None and (type(value) not in (int, float) or not value > 0):
        raise ConfigError(f"{name} must be a number of seconds above 0, not {value!r}")
    return None if value is None else float(value)


def _path(keywords: dict[str, Any], name: str) -> str | None:
    value = keywords.pop(name, None)
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if text is not None and (not isinstance(text, str) or not text or "\0" in text):
        raise ConfigError(f"{name} must be a path, not {value!r}")
    return text and os.path.abspath(os.path.expanduser(text))
