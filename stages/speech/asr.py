"""The `asr` stage: Whisper, over sound of any length, whole or streamed."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import (
    AutoConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperTokenizer,
)
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from orchestrator import Audio, ConfigError, InvalidRequest, Request, decode_media

from ..hub import HubStage
from ..torch_setup import pick_device, pick_dtype, quantize
from ..weights import Sleeper, Weights
from .windows import Samples, Windows

_NO_SPEECH = 0.6  # Whisper's own threshold on the chance that a window holds no speech.

# Whisper's `generate` makes a deprecated call to the general one, which no user can mend.
logging.getLogger("transformers.generation.utils").addFilter(
    lambda record: "begin_suppress_tokens" not in record.getMessage()
)


@dataclass(frozen=True, kw_only=True)
class ASRParams:
    """What Whisper listens for. Without a `language`, it finds out for itself."""

    language: str | None = None
    task: str = "transcribe"

    def __post_init__(self) -> None:
        if not isinstance(self.language, str | None):
            raise InvalidRequest(f"language must be text such as 'en', not {self.language!r}")
        if self.task not in ("transcribe", "translate"):
            raise InvalidRequest(f"task must be 'transcribe' or 'translate', not {self.task!r}")


class ASR(Sleeper, HubStage):
    """Writes down speech. A streamed input gives a chunk of text for every window of sound."""

    output_type = "text"
    listens = True  # It takes text for a path, so a server must hand it none.
    params_type = ASRParams
    max_batch_size = 8

    def __init__(
        self,
        model: str,
        revision: str | None = None,
        model_source: str | None = None,
        dtype: str | torch.dtype | None = None,
        quantization_config: Any = None,
    ) -> None:
        arguments = {"model": model, "revision": revision, "model_source": model_source}
        folder = self.fetch_models(arguments)["model"]
        self._device = pick_device()
        self._dtype = pick_dtype(dtype, self._device)
        self._model = _load_whisper(folder, self._dtype).to(self._device)
        quantize(self._model, quantization_config)
        self._weights = Weights(self._model, folder, partial(_load_whisper, dtype=self._dtype))
        self._features = WhisperFeatureExtractor.from_pretrained(folder)
        self._tokenizer = WhisperTokenizer.from_pretrained(folder)
        self._languages = self._model.generation_config.to_dict().get("lang_to_id") or {}

    def process_batch(self, requests: list[Request]) -> Sequence[str | Exception]:
        errors: dict[Request, Exception] = {}
        alike: dict[ASRParams, list[tuple[Request, Samples]]] = defaultdict(list)
        for request in requests:
            try:
                self._options(request.params)
                alike[request.params] += [(request, each) for each in self._read(request)]
            except InvalidRequest as error:
                errors[request] = error
        texts = dict.fromkeys(requests, "")
        for params, work in alike.items():
            for start in range(0, len(work), self.max_batch_size):
                batch = work[start : start + self.max_batch_size]
                batch = [(request, window) for request, window in batch if not request.cancelled]
                heard = self._transcribe([window for _, window in batch], params)
                for (request, _), text in zip(batch, heard, strict=True):
                    texts[request] += _continuation(texts[request], text)
        return [errors.get(request, texts[request]) for request in requests]

    def process_chunk(self, request: Request, chunk: Any) -> Iterator[str]:
        if "windows" not in request.state:
            self._options(request.params)
            request.state.update(windows=self._new_windows(), last="")
        audio = decode_media("audio", chunk).mono()
        windows = request.state["windows"].feed(audio.samples, audio.sample_rate)
        yield from self._stream(request, windows)

    def finish(self, request: Request) -> Iterator[str]:
        if "windows" in request.state:
            yield from self._stream(request, request.state["windows"].flush())
        if not request.state.get("last"):
            yield ""

    def _stream(self, request: Request, windows: list[Samples]) -> Iterator[str]:
        for window in windows:
            (text,) = self._transcribe([window], request.params)
            if text:
                before, request.state["last"] = request.state["last"], text
                yield _continuation(before, text)

    def _new_windows(self) -> Windows:
        return Windows(self._features.sampling_rate, self._features.n_samples)

    def _read(self, request: Request) -> list[Samples]:
        found = []
        for clip in _clips(request):
            windows = self._new_windows()
            found += windows.feed(clip.mono().samples, clip.sample_rate) + windows.flush()
        return found

    def _options(self, params: ASRParams) -> dict[str, Any]:
        """`generate`'s arguments for `params`, which are refused if this model lacks them."""
        name = params.language and params.language.lower()
        code = name and TO_LANGUAGE_CODE.get(name, name)
        if not self._languages:
            if code not in (None, "en") or params.task != "transcribe":
                raise InvalidRequest("This Whisper model only transcribes English")
            return {}
        if code is not None and f"<|{code}|>" not in self._languages:
            raise InvalidRequest(
                f"Whisper knows no language {params.language!r}. Give a code such as 'en' or 'de'."
            )
        return {"language": code, "task": params.task}

    @torch.inference_mode()
    def _transcribe(self, windows: list[Samples], params: ASRParams) -> list[str]:
        if not windows:
            return []
        rate = self._features.sampling_rate
        features = self._features(
            windows, sampling_rate=rate, return_attention_mask=True, return_tensors="pt"
        ).to(self._device)
        encoded = self._model.get_encoder()(features.input_features.to(self._dtype))
        spoken = (self._no_speech(encoded) <= _NO_SPEECH).nonzero().flatten().tolist()
        texts = [""] * len(windows)
        if spoken:
            encoded = BaseModelOutput(last_hidden_state=encoded.last_hidden_state[spoken])
            rows = self._model.generate(
                encoder_outputs=encoded,
                attention_mask=features.attention_mask[spoken],
                **self._options(params),
            )
            decoded = self._tokenizer.batch_decode(
                rows, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for index, text in zip(spoken, decoded, strict=True):
                texts[index] = text.strip()
        return texts

    def _no_speech(self, encoded: Any) -> torch.Tensor:
        """For each window, the chance that it holds no speech. In noise, Whisper makes words up."""
        config = self._model.generation_config
        shape = (len(encoded.last_hidden_state), 1)
        start = torch.full(shape, config.decoder_start_token_id, device=self._device)
        logits: torch.Tensor = self._model(encoder_outputs=encoded, decoder_input_ids=start).logits
        # The token's name differs between Whisper's releases, and its place does not.
        return logits[:, 0].float().softmax(-1)[:, config.no_timestamps_token_id - 1]


def heard_speech(transcript: str, prompt: dict[str, Any]) -> bool:
    """A `when` hook for a reader of `asr`, so that silence gets no answer."""
    return bool(transcript)


def _load_whisper(folder: str, dtype: torch.dtype) -> Any:
    try:
        kind = AutoConfig.from_pretrained(folder, trust_remote_code=False).model_type
    except (OSError, ValueError):
        kind = None
    if kind != "whisper":
        raise ConfigError(
            f"{folder!r} holds no Whisper model. Give one such as openai/whisper-small."
        )
    return WhisperForConditionalGeneration.from_pretrained(folder, dtype=dtype)


def _clips(request: Request) -> list[Audio]:
    """The sound in a request: its input, or else what its prompt has attached."""
    if not isinstance(request.input, str | Mapping | None):
        return [decode_media("audio", request.input)]
    if attached := request.media("audio"):
        return attached
    if isinstance(request.input, str):
        return [decode_media("audio", request.input)]
    raise InvalidRequest('asr needs sound: put it in the prompt\'s multi_modal_data["audio"]')


def _continuation(before: str, text: str) -> str:
    """`text`, with the space that joins it to `before` if it needs one."""
    unspaced = not before or not text or "\u3000" <= text[0] <= "\u9fff"  # Chinese or Japanese.
    return text if unspaced else f" {text}"
