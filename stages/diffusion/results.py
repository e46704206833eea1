"""Turns what a pipeline returns into omni-run's values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from orchestrator import Audio, Output, Video


def make_output(items: Sequence[Any], seed: int, flagged: Sequence[bool] | None = None) -> Output:
    """One item, or a list of several. `flagged` is the safety checker's verdict on each."""
    meta: dict[str, Any] = {"seed": seed}
    if flagged is not None:
        meta["nsfw_content_detected"] = [bool(flag) for flag in flagged]
    return Output(items[0] if len(items) == 1 else list(items), meta)


def images_of(pipe: Any, result: Mapping[str, Any]) -> list[Image.Image]:
    name, images = next(iter(result.items()))
    if not isinstance(images, list) or not all(isinstance(each, Image.Image) for each in images):
        raise TypeError(f"{type(pipe).__name__} makes {name}, which are neither images nor video")
    return images


def videos_of(pipe: Any, result: Mapping[str, Any], fps: float) -> list[Video]:
    clips = next(iter(result.values()))
    if np.ndim(clips[0]) == 3:  # Some pipelines return the frames of their one video.
        clips = [clips]
    videos = [Video(_as_bytes(clip), fps) for clip in clips]
    if (sounds := result.get("audio")) is not None:
        rate = pipe.vocoder.config.output_sampling_rate
        for video, sound in zip(videos, torch.as_tensor(sounds), strict=True):
            channels_last = sound.float().clamp(-1, 1).T.contiguous()
            video.audio = Audio(channels_last.cpu().numpy(), rate)
    return videos


def _as_bytes(clip: Any) -> Any:
    frames = np.asarray(clip)
    if frames.dtype == np.uint8:
        return frames
    converted = np.empty(frames.shape, np.uint8)
    for index, frame in enumerate(frames):  # One at a time: a clip in floats can be gigabytes.
        converted[index] = (frame * 255).round().clip(0, 255)
    return converted
