"""Putting a stream's chunks together, and naming the type of a value."""

from __future__ import annotations

from typing import Any

from orchestrator.wire.values import Audio, Video, is_a


def merge(chunks: list[Any]) -> Any:
    """Text and bytes joined, Audio and Video concatenated, anything else as a list."""
    if chunks:
        for kind, join in _JOINS:
            if all(isinstance(chunk, kind) for chunk in chunks):
                return join(chunks)
    return list(chunks)


def check_joinable(first: Any, chunk: Any) -> None:
    """Raise now what `merge` would raise later, at the cost of one sample or frame."""
    if isinstance(first, Audio) and isinstance(chunk, Audio):
        _join_audio([Audio(each.samples[:1], each.sample_rate) for each in (first, chunk)])
    elif isinstance(first, Video) and isinstance(chunk, Video):
        _join_video([Video(each.frames[:1], each.fps) for each in (first, chunk)])
        check_joinable(first.audio, chunk.audio)


def type_of(value: Any) -> str:
    """The `final_output_type` that a value has when its stage names none."""
    if isinstance(value, str):
        return "text"
    if isinstance(value, list):
        kinds = set(map(_media_type, value)) if value and _media_type(value[0]) else set()
        return (kinds.pop() if len(kinds) == 1 else None) or "data"
    if is_a(value, "numpy", "ndarray") or is_a(value, "torch", "Tensor"):
        return "tensor"
    return _media_type(value) or "data"


def _media_type(value: Any) -> str | None:
    if isinstance(value, Audio):
        return "audio"
    if isinstance(value, Video):
        return "video"
    return "image" if is_a(value, "PIL.Image", "Image") else None


def _require_same(what: str, found: list[Any]) -> Any:
    for other in found:
        if other != found[0]:
            raise ValueError(f"cannot join chunks with different {what}: {found[0]} and {other}")
    return found[0]


def _join_audio(chunks: list[Audio]) -> Audio:
    import numpy as np

    rate = _require_same("sample rates", [chunk.sample_rate for chunk in chunks])
    parts = [chunk.samples for chunk in chunks if len(chunk.samples)] or [chunks[0].samples]
    _require_same("numbers of channels", [part.shape[1] if part.ndim == 2 else 1 for part in parts])
    shape = (-1, *parts[0].shape[1:])  # Mono may be (n,) in one chunk and (n, 1) in the next.
    return Audio(np.concatenate([part.reshape(shape) for part in parts]), rate)


def _join_video(chunks: list[Video]) -> Video:
    import numpy as np

    fps = _require_same("frame rates", [chunk.fps for chunk in chunks])
    parts = [chunk.frames for chunk in chunks if len(chunk.frames)] or [chunks[0].frames]
    _require_same("frame sizes", [f"{part.shape[2]}x{part.shape[1]}" for part in parts])
    sound = [chunk.audio for chunk in chunks if chunk.audio is not None]
    return Video(np.concatenate(parts), fps, _join_audio(sound) if sound else None)


_JOINS: tuple[tuple[type, Any], ...] = (
    (str, "".join),
    (bytes, b"".join),
    (Audio, _join_audio),
    (Video, _join_video),
)
