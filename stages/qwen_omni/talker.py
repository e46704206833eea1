"""The second stage: from the thinker's hidden states to speech codes, 50 for each second."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen2_5OmniTalkerForConditionalGeneration

from orchestrator import ConfigError, InvalidRequest, Output, Request, SamplingParams

from ..llm.sampler import Sampler
from ..torch_setup import pick_device, pick_dtype
from .checkpoint import DEFAULT_MODEL, DEFAULT_SPEAKER, Checkpoint
from .decoding import (
    SPEAKER,
    THOUGHTS,
    Decoder,
    ThinkerStates,
    context_length,
    embed,
    refuse_fields,
    text_positions,
    token_limit,
)
from .stage import QwenStage

_MAX_CODES = 4096


class Talker(QwenStage):
    """Reads the thinker's `meta`, and returns a list of speech codes."""

    params_type = SamplingParams
    output_type = "data"

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        speaker: str = DEFAULT_SPEAKER,
        max_model_len: int | None = None,
        dtype: str | torch.dtype | None = None,
        quantization_config: Any = None,
        revision: str | None = None,
        model_source: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        checkpoint = Checkpoint(model, revision, model_source, trust_remote_code)
        speakers = checkpoint.speakers(required=True)
        if not isinstance(speaker, str) or speaker not in speakers:
            raise ConfigError(f"speaker must be one of {', '.join(speakers)}, not {speaker!r}")
        self._speaker = speaker
        self._speaker_token = speakers[speaker].bos_token
        self._config = config = checkpoint.config.talker_config
        self._context = context_length(max_model_len, config.max_position_embeddings)
        self._last_code = checkpoint.config.token2wav_config.dit_config.num_embeds
        self._model = self._load(
            checkpoint,
            "talker",
            Qwen2_5OmniTalkerForConditionalGeneration,
            config,
            pick_dtype(dtype, pick_device()),
            quantization_config,
        )

    @torch.no_grad()
    def process(self, request: Request) -> Output | None:
        params: SamplingParams = request.params
        refuse_fields(
            params,
            "talker",
            "stop",
            "n",
            "guidance_scale",
            "output_hidden_states",
            "prompt_logprobs",
        )
        if THOUGHTS not in request.meta:
            raise InvalidRequest(
                "The talker got no hidden states. Its engine_input_source must be a "
                "qwen2_5_thinker stage."
            )
        thoughts: ThinkerStates = request.meta[THOUGHTS]
        config = self._config
        ends = [config.tts_codec_pad_token_id, config.tts_codec_end_token_id]
        opening = [config.tts_codec_pad_token_id, config.tts_codec_start_token_id]
        length = len(thoughts["prompt"]) + len(opening)
        sampler = Sampler(
            params,
            vocab_size=config.vocab_size,
            eos_token_ids=ends,
            prompt_token_ids=[config.tts_codec_mask_token_id, *opening],
            max_tokens=token_limit(params, _MAX_CODES, length, self._context),
        )
        if len(thoughts["reply"]):
            mask = self._mask(
                [*(params.stop_token_ids or ()), *([] if params.ignore_eos else ends)]
            )
            self._speak(request, thoughts, opening, sampler, mask)
        return None if request.cancelled else self._result(sampler, params, length)

    def _speak(
        self,
        request: Request,
        thoughts: ThinkerStates,
        opening: list[int],
        sampler: Sampler,
        mask: Tensor,
    ) -> None:
        """Each step's input is the last code's embedding plus the next row of the script."""
        model = self._model
        script = self._script(thoughts)
        prompt = thoughts["prompt"].to(script)
        heard = torch.cat([prompt, script[: len(opening)] + embed(model, opening)])
        after = text_positions(int(thoughts["positions"].max()) + 1, len(opening))
        positions: Tensor | None = torch.cat([thoughts["positions"], after], dim=1)
        decoder = Decoder(model.model)
        row = len(opening)
        while sampler.finish_reason is None and not request.cancelled:
            hidden = decoder.read(model.thinker_to_talker_proj(heard), positions)
            code = sampler.sample(model.codec_head(hidden[-1]).float() + mask)
            heard, positions = embed(model, [code]) + script[row], None
            row = min(row + 1, len(script) - 1)

    def _script(self, thoughts: ThinkerStates) -> Tensor:
        """The speaker's cue, the reply, its end, and the padding that repeats from there on."""
        start, end, pad = (
            thoughts["cues"][token][None]
            for token in (
                self._speaker_token,
                self._config.tts_text_end_token_id,
                self._config.tts_text_pad_token_id,
            )
        )
        script = torch.cat([start, thoughts["reply"], end, pad])
        return script.to(self._model.device, self._model.dtype)

    def _mask(self, stops: list[int]) -> Tensor:
        """Rules out the codes that code2wav has no sound for. One would poison its GPU."""
        mask = torch.zeros(self._config.vocab_size)
        mask[self._last_code + 1 :] = -math.inf
        mask[stops] = 0
        return mask.to(self._model.device)

    def _result(self, sampler: Sampler, params: SamplingParams, prompt_tokens: int) -> Output:
        tokens, reason = sampler.token_ids, sampler.finish_reason or "stop"
        meta = {
            "token_ids": tokens,
            "finish_reason": reason,
            "prompt_tokens": prompt_tokens,
            SPEAKER: self._speaker,
        }
        if params.logprobs is not None:
            meta["logprobs"] = sampler.logprobs
        return Output(tokens[:-1] if reason == "stop" else tokens, meta=meta)
