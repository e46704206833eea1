"""`cache_backend` and `cache_config`: checked before any weights load, and attached afterwards."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Annotated, Any, Protocol

import msgspec

from orchestrator import ConfigError

from ...checks import read_dict
from ..step_tracker import StepTracker
from .tea_cache import attach_tea_cache

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Limit = Annotated[int, msgspec.Meta(ge=-1)]  # -1 is no limit.
_Threshold = Annotated[float, msgspec.Meta(ge=0)]


class CacheDitSettings(msgspec.Struct, frozen=True):
    Fn_compute_blocks: _Positive = 1
    Bn_compute_blocks: _Count = 0
    max_warmup_steps: _Count = 4
    residual_diff_threshold: _Threshold = 0.24
    max_continuous_cached_steps: _Limit = 3
    max_cached_steps: _Limit = -1
    enable_taylorseer: bool = False
    taylorseer_order: _Positive = 1


class TeaCacheSettings(msgspec.Struct, frozen=True):
    rel_l1_thresh: _Threshold = 0.2
    coefficients: Annotated[list[float], msgspec.Meta(min_length=1)] | None = None


CacheSettings = CacheDitSettings | TeaCacheSettings
_BACKENDS: dict[str, type[CacheSettings]] = {
    "cache_dit": CacheDitSettings,
    "tea_cache": TeaCacheSettings,
}


class Cache(Protocol):
    def clear(self) -> None:
        """Forget the request that has just ended."""


def read_cache_settings(backend: Any, config: Any) -> CacheSettings | None:
    if backend is None or backend == "none":
        if config:
            raise ConfigError("cache_config needs a cache_backend: cache_dit or tea_cache")
        return None
    kind = _BACKENDS.get(str(backend))
    if kind is None:
        raise ConfigError(f"cache_backend must be cache_dit, tea_cache or none, not {backend!r}")
    if kind is CacheDitSettings and find_spec("cache_dit") is None:
        raise ConfigError(
            "cache_backend cache_dit needs the cache-dit package. "
            "Install it with: pip install 'omni-run[cache]'"
        )
    config = read_dict("cache_config", config)
    for key in config:
        if key not in kind.__struct_fields__:
            choice = ", ".join(kind.__struct_fields__)
            raise ConfigError(f"cache_config has no {key!r} for {backend}. Choose from: {choice}.")
    try:
        return msgspec.convert(config, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"cache_config: {error}".replace("`$.", "`")) from None


def attach_cache(pipe: Any, settings: CacheSettings, tracker: StepTracker) -> list[Cache]:
    """A cache for each of the pipeline's transformers."""
    if isinstance(settings, TeaCacheSettings):
        return [*attach_tea_cache(pipe, tracker, settings.rel_l1_thresh, settings.coefficients)]
    from .cache_dit import attach_cache_dit

    return [*attach_cache_dit(pipe, tracker, msgspec.structs.asdict(settings))]
