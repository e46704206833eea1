"""The files that a prompt names: its media and its adapter. What they hold counts, not where."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any

from orchestrator.batch.prompts import Prompt
from orchestrator.config.contents import digest_bytes, digest_path
from orchestrator.media.files import split_time_range
from orchestrator.wire.chat import media_source

_MARKS = (b'"multi_modal_data"', b'"messages"', b'"lora_request"')


def digest_inputs(prompt: Prompt) -> str | None:
    """None for a prompt that names no file."""
    if not (paths := _input_paths(prompt)):
        return None
    return digest_bytes(ascii([sorted(digest_path(path).items()) for path in paths]).encode())


def lone_media_file(prompt: Prompt) -> str | None:
    """The file's bare name, if the prompt is one media file and nothing else."""
    match prompt.value:
        case {"multi_modal_data": dict(media), **others} if prompt == Prompt(prompt.value):
            match [*media.values(), *others]:
                case [str(path)] if media and os.path.isabs(path):
                    return os.path.basename(path)
    return None


def without_folders(line: bytes) -> bytes:
    """A line of the prompts' spool with its files' bare names, so that they can be moved."""
    if line.startswith(b"[") and any(mark in line for mark in _MARKS):
        for path in _input_paths(Prompt(*json.loads(line))):
            whole, bare = json.dumps(path), json.dumps(os.path.basename(path))
            for end in ('"', "#t="):
                line = line.replace((whole[:-1] + end).encode(), (bare[:-1] + end).encode())
    return line


def _input_paths(prompt: Prompt) -> list[str]:
    """The readers of prompt files have made each such path absolute."""
    if not isinstance(prompt.value, dict):
        return []
    named = [prompt.value.get("multi_modal_data"), prompt.params.get("lora_request")]
    for message in prompt.value.get("messages", ()):
        # Only its media. What a user says, or a tool is called with, may be a mere "/".
        if isinstance(parts := message.get("content"), list):
            named += [found[1] for found in map(media_source, parts) if found]
    paths = [split_time_range(text)[0] for text in _texts(named) if os.path.isabs(text)]
    return [path for path in paths if os.path.exists(path)]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
