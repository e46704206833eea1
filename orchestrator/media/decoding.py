"""Turns media, in any of the forms that a prompt can hold, into PIL images, `Audio` and `Video`."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, overload

from orchestrator.errors import InvalidRequest, suggest
from orchestrator.media.files import (
    WHOLE,
    DecodeBudget,
    TimeRange,
    is_file,
    open_file,
    split_time_range,
)
from orchestrator.wire.merge import type_of
from orchestrator.wire.values import Audio, Video

if TYPE_CHECKING:
    from PIL.Image import Image

KINDS = ("audio", "image", "video")
MEDIA = "multi_modal_data"


@overload
def decode_media(
    kind: Literal["image"], source: Any, name: str = ..., *, keep_alpha: bool = ...
) -> Image: ...
@overload
def decode_media(kind: Literal["audio"], source: Any, name: str = ...) -> Audio: ...
@overload
def decode_media(kind: Literal["video"], source: Any, name: str = ...) -> Video: ...
@overload
def decode_media(kind: str, source: Any, name: str = ..., *, keep_alpha: bool = ...) -> Any: ...
def decode_media(kind: str, source: Any, name: str = "", *, keep_alpha: bool = False) -> Any:
    """One image, sound or video as a viewer or player presents it, whatever form it is in.

    An image is upright, 8-bit sRGB, with what is transparent laid over white; with `keep_alpha`,
    one that has transparency is RGBA instead. Raises `InvalidRequest`, which calls it `name`.
    """
    _check_kind(kind)
    name = name or f"The {kind}"
    if is_file(source):
        times = WHOLE
        if kind == "audio" and isinstance(source, str):
            source, times = split_time_range(source)
        source = decode_file(kind, source, name, DecodeBudget.from_host_memory(name), times=times)
    if kind == "image":
        from orchestrator.media import images

        return images.as_displayed(images.from_value(source, name), name, keep_alpha)
    if kind == "audio":
        from orchestrator.media import audio

        return audio.from_value(source, name)
    from orchestrator.media import video

    return video.from_value(source, name)


def decode_file(
    kind: str,
    source: Any,
    name: str,
    budget: DecodeBudget,
    *,
    mono: bool = False,
    times: TimeRange = WHOLE,
) -> Any:
    """What a file holds, from its path, bytes or data: URL. An image keeps its stored mode."""
    with open_file(source, name) as (file, name):
        if kind == "image":
            from orchestrator.media import images

            return images.read(file, name, budget)
        if kind == "audio":
            from orchestrator.media import audio

            return audio.read(file, name, budget, mono, times)
        from orchestrator.media import video

        return video.read(file, name, budget)


def media_items(prompt: Mapping[str, Any], kind: str) -> list[Any]:
    """The items of one kind in a prompt's `multi_modal_data`, in order and not decoded."""
    return [item for _, item in _attached(prompt, kind)]


def items_of(prompt: Mapping[str, Any], kind: str) -> list[tuple[str, Any]]:
    """A prompt's media of one kind, in order and not yet decoded, each with its name for errors."""
    found = _attached(prompt, kind)
    if type_of(own := prompt.get("prompt")) == kind:
        found += _named(own, "prompt")
    return found


def _attached(prompt: Mapping[str, Any], kind: str) -> list[tuple[str, Any]]:
    _check_kind(kind)
    attached = prompt.get(MEDIA)
    if not isinstance(attached, Mapping | None):
        raise InvalidRequest(
            f"{MEDIA} must be a dict such as {{'{kind}': ...}}, not {type(attached).__name__}"
        )
    return _named(attached.get(kind) if attached else None, f"{MEDIA}.{kind}")


def _named(items: Any, name: str) -> list[tuple[str, Any]]:
    if items is None:
        return []
    is_list = isinstance(items, list | tuple)
    if not is_list or (len(items) == 2 and isinstance(items[1], Real | Mapping)):
        return [(name, items)]  # One item, which may be a pair such as (samples, sample_rate).
    return [(f"{name}[{index}]", item) for index, item in enumerate(items)]


def _check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise ValueError(f"there is no kind of media {kind!r}. {suggest(kind, KINDS)}")
