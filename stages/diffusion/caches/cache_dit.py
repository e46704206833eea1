"""The cache-dit package's block cache, kept in step with each request's guidance.

cache-dit must be told whether a step is one pass of the transformer or two that alternate, and it
assumes that by model. Here it depends on the request, and a wrong guess would hand one branch the
other's blocks. So the passes are counted, and the cache starts afresh when their number changes.
"""

from __future__ import annotations

import os
from typing import Any

from orchestrator import ConfigError

from ..step_tracker import StepTracker

os.environ.setdefault("CACHE_DIT_LOG_LEVEL", "error")  # Read on import. Its notes go to stdout.

import cache_dit


def attach_cache_dit(pipe: Any, tracker: StepTracker, settings: dict[str, Any]) -> list[BlockCache]:
    name = type(pipe).__name__
    if not cache_dit.BlockAdapterRegister.is_supported(pipe):
        raise ConfigError(f"cache_dit cannot act on {name}. Leave cache_backend out.")
    adapter = cache_dit.BlockAdapter.normalize(cache_dit.get_adapter(pipe))
    shortest = min(len(blocks) for lists in adapter.blocks for blocks in lists)
    if settings["Fn_compute_blocks"] + settings["Bn_compute_blocks"] >= shortest:
        raise ConfigError(
            f"cache_dit would have nothing to skip in {name}: Fn_compute_blocks and "
            f"Bn_compute_blocks must add up to fewer than its {shortest} blocks."
        )
    taylorseer, order = settings.pop("enable_taylorseer"), settings.pop("taylorseer_order")
    if order != 1 and not taylorseer:
        raise ConfigError("cache_config: taylorseer_order needs enable_taylorseer to be true")
    # Given a pipeline, cache-dit would patch its class, and so every other instance of it.
    adapter.pipe = None
    adapter.maybe_fake_pipe()
    cache_dit.enable_cache(
        adapter,
        cache_config=cache_dit.DBCacheConfig(**settings),
        calibrator_config=(
            cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order) if taylorseer else None
        ),
    )
    return [BlockCache(transformer, tracker, settings) for transformer in adapter.transformer]


class BlockCache:
    def __init__(self, transformer: Any, tracker: StepTracker, settings: dict[str, Any]) -> None:
        self._transformer = transformer
        self._tracker = tracker
        self._settings = settings
        self._branches = 0  # The passes in a step that cache-dit now expects.
        transformer.register_forward_pre_hook(self._before_pass)

    def clear(self) -> None:
        self._restart(2, step=0)

    def _before_pass(self, *_: Any) -> None:
        tracker = self._tracker
        # Two is safe to assume of a first step: neither pass can then meet the other's blocks.
        branches = min(tracker.passes_before, 2) or 2
        changed = tracker.passes == 1 and (
            tracker.step == 0 or tracker.passes_before != self._branches
        )
        if changed or tracker.passes > self._branches:
            self._restart(branches, tracker.step)

    def _restart(self, branches: int, step: int) -> None:
        self._branches = branches
        warmup = max(0, self._settings["max_warmup_steps"] - step)
        settings = {**self._settings, "max_warmup_steps": warmup}
        config = cache_dit.DBCacheConfig(**settings, enable_separate_cfg=branches == 2)
        cache_dit.refresh_context(self._transformer, cache_config=config)
