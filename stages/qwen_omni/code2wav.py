"""The last stage: from speech codes to sound, by flow matching and a vocoder."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields

import numpy as np
import torch
from transformers import Qwen2_5OmniToken2WavModel

from orchestrator import Audio, InvalidRequest, Request, SamplingParams

from ..checks import refuse_adapters
from ..llm.sampler import check_tokens
from .checkpoint import DEFAULT_MODEL, DEFAULT_SPEAKER, Checkpoint
from .decoding import SPEAKER, changed_fields
from .stage import QwenStage

_SAMPLE_RATE = 24_000
_GUIDANCE_SCALE = 0.5


class _Cancelled(Exception):
    """Breaks out of the model's own loop."""


class Code2Wav(QwenStage):
    """Takes a list of speech codes, and returns `Audio`. It works in float32 only."""

    params_type = SamplingParams
    output_type = "audio"

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        revision: str | None = None,
        model_source: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        checkpoint = Checkpoint(model, revision, model_source, trust_remote_code)
        config = checkpoint.config.token2wav_config
        self._speakers = checkpoint.speakers(required=True)
        self._model = self._load(
            checkpoint, "token2wav", Qwen2_5OmniToken2WavModel, config, torch.float32
        )
        self._unmentioned = {each.name for each in fields(SamplingParams)}
        self._unmentioned -= {"seed", "guidance_scale"}

    @torch.no_grad()
    def process(self, request: Request) -> Audio | None:
        params: SamplingParams = request.params
        refuse_adapters(params, "Qwen2.5-Omni's code2wav")
        self._mention_unused(params)
        codes = self._check_codes(request.input)
        if not codes:
            return Audio(np.zeros(0, np.float32), _SAMPLE_RATE)
        speaker = self._speakers[request.meta.get(SPEAKER, DEFAULT_SPEAKER)]
        device = self._model.device
        guidance = _GUIDANCE_SCALE if params.guidance_scale is None else params.guidance_scale
        try:
            with _seeded(params.seed, device), self._watching(request):
                waveform = self._model(
                    torch.tensor([codes], device=device),
                    conditioning=speaker.conditioning.to(device),
                    reference_mel=speaker.reference_mel.to(device),
                    guidance_scale=guidance,
                )
        except _Cancelled:
            return None
        return Audio(waveform.reshape(-1).numpy(force=True), _SAMPLE_RATE)

    def _check_codes(self, codes: object) -> list[int]:
        config = self._model.config.dit_config
        if not isinstance(codes, list | tuple):
            raise InvalidRequest(
                f"code2wav takes a qwen2_5_talker's list of codes, not {type(codes).__name__}"
            )
        if len(codes) > (most := config.max_position_embeddings // config.repeats):
            raise InvalidRequest(
                f"code2wav takes at most {most} codes, not {len(codes)}. "
                "Lower the talker's max_tokens."
            )
        return check_tokens("The list of speech codes", codes, config.num_embeds + 1)

    def _mention_unused(self, params: SamplingParams) -> None:
        # vLLM-Omni's files and scripts give this stage a language model's parameters.
        if unused := changed_fields(params, sorted(self._unmentioned)):
            self._unmentioned -= set(unused)
            logging.getLogger("omni_run").warning(
                "code2wav picks no tokens, so these have no effect on it: %s", ", ".join(unused)
            )

    @contextmanager
    def _watching(self, request: Request) -> Iterator[None]:
        """Ends the work at the next step of the solver, once the request is cancelled."""

        def check(*_: object) -> None:
            if request.cancelled:
                raise _Cancelled

        with ExitStack() as hooks:
            for half in (self._model.code2wav_dit_model, self._model.code2wav_bigvgan_model):
                hooks.enter_context(half.register_forward_pre_hook(check))
            yield


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """The model draws its noise from torch's global generator, and takes no other."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(secrets.randbits(63) if seed is None else seed)
        yield
