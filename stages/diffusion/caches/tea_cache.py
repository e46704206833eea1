"""TeaCache (Liu et al., 2024): skip a transformer's blocks while their input barely changes.

The signal is the input of the first block's attention, which the timestep has modulated. Its
relative change from step to step is scaled to an estimate of the change in what the blocks add,
and summed. While the sum stays under the threshold, what the blocks last added is added again.

No model's `forward` is copied. A pass runs as far as that attention; to skip, it is abandoned
there and run again with no blocks, and the kept residual is added before the output norm.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from orchestrator import ConfigError

from ..loading import modules_of
from ..step_tracker import StepTracker

# For each transformer: its first block's self-attention, and its lists of blocks. Nothing but the
# blocks may lie between the first block's input and `norm_out`.
_LAYOUTS = {
    "FluxTransformer2DModel": ("attn", ("transformer_blocks", "single_transformer_blocks")),
    "QwenImageTransformer2DModel": ("attn", ("transformer_blocks",)),
    "SD3Transformer2DModel": ("attn", ("transformer_blocks",)),
    "WanTransformer3DModel": ("attn1", ("blocks",)),
}


def attach_tea_cache(
    pipe: Any, tracker: StepTracker, threshold: float, coefficients: list[float] | None
) -> list[TeaCache]:
    transformers = [each for each in modules_of(pipe).values() if type(each).__name__ in _LAYOUTS]
    if not transformers:
        raise ConfigError(
            f"tea_cache cannot act on {type(pipe).__name__}: it knows the transformers of Flux, "
            "Qwen-Image, Stable Diffusion 3 and Wan. Leave cache_backend out."
        )
    return [TeaCache(each, tracker, threshold, coefficients) for each in transformers]


class _Skip(Exception):
    """Abandons a pass whose blocks need not run."""


@dataclass
class _History:
    """What the first pass of each step has shown. The step's other passes follow its decision:
    guidance magnifies their difference, so one must not be stale while another is fresh."""

    signal: torch.Tensor | None = None
    # Since the blocks last ran: the signal's summed change, and the estimate that it gives.
    moved: float = 0.0
    drift: float = 0.0
    gain: float | None = None  # The residual's change for a unit of the signal's, as last seen.
    skipping: bool = False
    residuals: dict[int, torch.Tensor] = field(default_factory=dict)  # By pass of the step.


class TeaCache:
    def __init__(
        self,
        transformer: Any,
        tracker: StepTracker,
        threshold: float,
        coefficients: list[float] | None,
    ) -> None:
        self._transformer = transformer
        self._tracker = tracker
        self._threshold = threshold
        self._coefficients = coefficients
        self._history = _History()
        self._entering: torch.Tensor | None = None  # The first block's input, in a pass that runs.
        attention, self._lists = _LAYOUTS[type(transformer).__name__]
        first = transformer.get_submodule(self._lists[0])[0]
        first.register_forward_pre_hook(self._before_blocks, with_kwargs=True)
        first.get_submodule(attention).register_forward_pre_hook(self._decide, with_kwargs=True)
        transformer.norm_out.register_forward_pre_hook(self._after_blocks)
        self._forward = transformer.forward
        transformer.forward = functools.wraps(self._forward)(lambda *a, **k: self._run(a, k))

    def clear(self) -> None:
        self._history = _History()
        self._entering = None

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._forward(*args, **kwargs)
        except _Skip:
            self._entering = None
        lists = {name: self._transformer.get_submodule(name) for name in self._lists}
        try:
            for name in lists:
                self._transformer.register_module(name, torch.nn.ModuleList())
            return self._forward(*args, **kwargs)
        finally:
            for name, blocks in lists.items():
                self._transformer.register_module(name, blocks)

    def _before_blocks(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._entering = args[0] if args else kwargs["hidden_states"]

    def _decide(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signal = args[0] if args else kwargs["hidden_states"]
        if self._tracker.passes == 1:
            self._observe(signal)
        kept = self._history.residuals.get(self._tracker.passes)
        if self._history.skipping and kept is not None and kept.shape == signal.shape:
            raise _Skip

    def _observe(self, signal: torch.Tensor) -> None:
        history, tracker = self._history, self._tracker
        if tracker.step == 0 or history.signal is None or history.signal.shape != signal.shape:
            self._history = _History(signal)
            return
        change = _relative_change(signal, history.signal)
        history.signal = signal
        history.moved += change
        if self._coefficients is not None:
            history.drift += abs(float(np.polyval(self._coefficients, change)))
        else:
            history.drift += np.inf if history.gain is None else history.gain * change
        history.skipping = history.drift < self._threshold and tracker.step < tracker.steps - 1

    def _after_blocks(self, _: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        history, index = self._history, self._tracker.passes
        entering, self._entering = self._entering, None
        if entering is None:
            return (args[0] + history.residuals[index], *args[1:])
        residual = args[0] - entering
        if index == 1:
            if history.moved > 0:
                history.gain = _relative_change(residual, history.residuals[1]) / history.moved
            history.moved = history.drift = 0.0
        history.residuals[index] = residual
        return args


def _relative_change(now: torch.Tensor, before: torch.Tensor) -> float:
    size = before.abs().mean(dtype=torch.float32).clamp(min=1e-12)
    return float((now - before).abs().mean(dtype=torch.float32) / size)
