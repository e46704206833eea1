"""Normalizes a prompt's media: top-level `image`, `audio` and `video` keys, and `Path`s."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from orchestrator.media.decoding import KINDS, MEDIA
from orchestrator.wire.merge import type_of

MEDIA_KEYS = frozenset((*KINDS, MEDIA))


def top_level_media(prompt: Mapping[str, Any]) -> dict[str, Any]:
    """What the keys `image`, `audio` and `video` hold, for the kinds that `multi_modal_data` lacks.

    A value that cannot be media, such as `"audio": True`, is the user's own data.
    """
    attached = {} if prompt.get(MEDIA) is None else prompt[MEDIA]
    if not isinstance(attached, Mapping):
        return {}
    lacking = (kind for kind in KINDS if attached.get(kind) is None)
    return {kind: prompt[kind] for kind in lacking if _may_be_media(prompt.get(kind))}


def with_media(prompt: dict[str, Any], media: dict[str, Any]) -> dict[str, Any]:
    """The prompt with these in its `multi_modal_data`. Its other keys stay."""
    return {**prompt, MEDIA: {**(prompt.get(MEDIA) or {}), **media}} if media else prompt


def with_paths_as_text(prompt: dict[str, Any]) -> dict[str, Any]:
    """A `pathlib.Path` cannot be sent to a worker."""
    return {key: _as_text(item) if key in MEDIA_KEYS else item for key, item in prompt.items()}


def _as_text(value: Any) -> Any:
    if type(value) is dict:
        return {key: _as_text(item) for key, item in value.items()}
    if type(value) in (list, tuple) and value and _may_be_media(value[0]):
        return type(value)(map(_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _may_be_media(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and _may_be_media(value[0])
    if isinstance(value, str | bytes):
        return bool(value) and not value.isspace()
    return isinstance(value, os.PathLike) or type_of(value) != "data"
