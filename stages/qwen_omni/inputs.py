"""Makes the thinker's tensors from a prompt, as transformers' processor does.

That processor cannot be built without torchvision, which it needs for video, so its tokenizer,
feature extractor and image processor are used directly.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import soxr
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil, WhisperFeatureExtractor

from orchestrator import (
    Audio,
    ConfigError,
    InvalidRequest,
    Request,
    Video,
    decode_media,
    normalize_chat,
)

from ..chats import check_text, is_raw
from ..llm.sampler import check_tokens
from .chat import NO_VIDEO, Media, read_chat, read_media
from .checkpoint import Checkpoint

_CHAT_START = "<|im_start|>"
_FEWEST_FRAMES = 3  # The audio encoder makes no token from fewer.


@dataclass
class Inputs:
    token_ids: list[int]  # With one token for each vector of the audio and image encoders.
    is_chat: bool  # Otherwise it is raw text or token ids, whose answer is left raw.
    audio_features: Tensor | None = None
    audio_mask: Tensor | None = None
    pixels: Tensor | None = None
    image_grids: Tensor | None = None


class InputReader:
    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
        folder = checkpoint.folder
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(
                folder, config=checkpoint.config, trust_remote_code=trust_remote_code
            )
            self._feature_extractor = WhisperFeatureExtractor.from_pretrained(folder)
            self._image_processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"{folder} needs the model's tokenizer and preprocessor_config.json: {error}"
            ) from None
        if (folder / "chat_template.json").exists():  # Only a processor looks there.
            template = checkpoint.read_json("chat_template.json")["chat_template"]
            self.tokenizer.chat_template = template
        if not self.tokenizer.chat_template:
            raise ConfigError(f"{folder} has no chat template. Add the model's chat_template.json.")
        self._config = config = checkpoint.config.thinker_config
        self._places = {
            "audio": [
                config.audio_start_token_id,
                config.audio_token_id,
                config.audio_end_token_id,
            ],
            "image": [
                config.vision_start_token_id,
                config.image_token_id,
                config.vision_end_token_id,
            ],
        }

    def read(self, request: Request) -> Inputs:
        prompt = _as_prompt(request)
        if prompt.get("mm_processor_kwargs"):
            raise InvalidRequest("mm_processor_kwargs is not supported. Remove it.")
        media = read_media(prompt)
        is_chat = not is_raw(prompt) and prompt.get("prompt_token_ids") is None
        inputs = Inputs(self._tokenize(prompt, media), is_chat)
        if self._config.video_token_id in inputs.token_ids:
            raise InvalidRequest(NO_VIDEO)
        for kind, items in media.items():
            self._check_places(inputs.token_ids, kind, len(items))
        if media["audio"]:
            self._add_audio(inputs, media["audio"])
        if media["image"]:
            self._add_images(inputs, media["image"])
        return inputs

    def _tokenize(self, prompt: dict[str, Any], media: Media) -> list[int]:
        """The tokens, with one for each clip and image."""
        text, messages = prompt.get("prompt") or "", prompt.get("messages")
        if (ids := prompt.get("prompt_token_ids")) is not None:
            if messages is not None:
                raise InvalidRequest("Give messages or prompt_token_ids, not both")
            ids = ids.tolist() if isinstance(ids, np.ndarray | Tensor) else ids
            if not isinstance(ids, list | tuple) or not ids:
                raise InvalidRequest("prompt_token_ids must be a list of at least one token id")
            return check_tokens("prompt_token_ids", ids, self._config.text_config.vocab_size)
        if not messages and not text.strip() and not any(media.values()):
            raise InvalidRequest("The prompt is empty. Give text, messages or multi_modal_data.")
        is_formatted = messages is None and text.lstrip().startswith(_CHAT_START)
        if not is_raw(prompt) and not is_formatted:
            marks = {kind: self.tokenizer.decode(place[1]) for kind, place in self._places.items()}
            text = self.tokenizer.apply_chat_template(
                read_chat(prompt, media, marks), add_generation_prompt=True, tokenize=False
            )
        check_text(text)
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return tokens

    def _check_places(self, tokens: list[int], kind: str, count: int) -> None:
        """The model counts on these three tokens coming together, once for each item."""
        place = self._places[kind]
        whole = sum(tokens[at : at + len(place)] == place for at in range(len(tokens)))
        if whole != count or any(tokens.count(token) != count for token in place):
            raise InvalidRequest(
                f"The prompt has {count} {kind} item(s) and {whole} place(s) for them. It must "
                f"hold {self.tokenizer.decode(place)} once for each, and those tokens nowhere else."
            )

    def _add_audio(self, inputs: Inputs, sources: list[Any]) -> None:
        listener = self._feature_extractor
        rate, hop = listener.sampling_rate, listener.hop_length
        sounds = [decode_media("audio", source).mono() for source in sources]
        clips = [soxr.resample(sound.samples, sound.sample_rate, rate) for sound in sounds]
        for clip in clips:
            if not _FEWEST_FRAMES * hop <= len(clip) <= listener.n_samples:
                raise InvalidRequest(
                    f"Audio must last from {_FEWEST_FRAMES * hop / rate:g} to "
                    f"{listener.n_samples / rate:g} seconds, not {len(clip) / rate:g}"
                )
        # One window of silence gives the same features as padding to the full five minutes.
        padded = math.ceil((max(map(len, clips)) + listener.n_fft) / hop) * hop
        features = listener(
            clips,
            sampling_rate=rate,
            max_length=min(padded, listener.n_samples),
            return_attention_mask=True,
            return_tensors="pt",
        )
        inputs.audio_features = features["input_features"]
        inputs.audio_mask = features["attention_mask"]
        frames = features["attention_mask"].sum(-1)
        _expand_placeholders(inputs, self._config.audio_token_id, (frames + 1) // 2 // 2)

    def _add_images(self, inputs: Inputs, sources: list[Any]) -> None:
        images = [decode_media("image", source, "An image") for source in sources]
        try:
            features = self._image_processor(images=images, return_tensors="pt")
        except ValueError as error:
            raise InvalidRequest(f"An image cannot be used: {error}") from None
        inputs.pixels = features["pixel_values"]
        inputs.image_grids = grids = features["image_grid_thw"]
        _expand_placeholders(
            inputs,
            self._config.image_token_id,
            grids.prod(-1) // self._image_processor.merge_size**2,
        )


def _as_prompt(request: Request) -> dict[str, Any]:
    """The input as a prompt dict. It comes from the caller, or from a stage before this one."""
    value = request.rendered_prompt or request.input
    if isinstance(value, dict):
        prompt = value
    elif isinstance(value, Video):
        raise InvalidRequest(NO_VIDEO)
    elif isinstance(value, Audio | Image.Image):
        media = read_media(request.prompt)
        media["audio" if isinstance(value, Audio) else "image"].append(value)
        return {"multi_modal_data": media}
    elif value is request.prompt.get("prompt"):
        prompt = request.prompt
    else:
        prompt = {"prompt": value, "multi_modal_data": request.prompt.get("multi_modal_data")}
    if not isinstance(text := prompt.get("prompt"), str | None):
        raise InvalidRequest(f"The prompt must be text, not {type(text).__name__}")
    return normalize_chat(prompt)


def _expand_placeholders(inputs: Inputs, mark: int, widths: Tensor) -> None:
    """Repeat each item's token as often as its encoder gives vectors."""
    tokens = torch.tensor(inputs.token_ids)
    repeats = torch.ones_like(tokens).masked_scatter(tokens == mark, widths.long())
    inputs.token_ids = tokens.repeat_interleave(repeats).tolist()
