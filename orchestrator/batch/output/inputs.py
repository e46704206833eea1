"""The media files and the adapter that a prompt names. A resume compares them by content."""

from __future__ import annotations

import json
import os

from orchestrator.batch.output.results import strings_in
from orchestrator.batch.prompts import Prompt
from orchestrator.config.contents import digest_bytes, digest_path
from orchestrator.media.files import split_time_range
from orchestrator.wire.chat import media_source

_KEYS_WITH_PATHS = (b'"multi_modal_data"', b'"messages"', b'"lora_request"')


def digest_inputs(prompt: Prompt) -> str | None:
    """A digest of the contents of the prompt's files, or None if it names none."""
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
    if line.startswith(b"[") and any(key in line for key in _KEYS_WITH_PATHS):
        for path in _input_paths(Prompt(*json.loads(line))):
            whole, bare = json.dumps(path), json.dumps(os.path.basename(path))
            for end in ('"', "#t="):
                line = line.replace((whole[:-1] + end).encode(), (bare[:-1] + end).encode())
    return line


def _input_paths(prompt: Prompt) -> list[str]:
    """The paths of the prompt's files, which the readers of prompt files have made absolute."""
    if not isinstance(prompt.value, dict):
        return []
    named = [prompt.value.get("multi_modal_data"), prompt.params.get("lora_request")]
    for message in prompt.value.get("messages", ()):
        # Only media parts: a message's text, or a tool's argument, may happen to be a path.
        if isinstance(parts := message.get("content"), list):
            named += [found[1] for found in map(media_source, parts) if found]
    paths = [split_time_range(text)[0] for text in strings_in(named) if os.path.isabs(text)]
    return [path for path in paths if os.path.exists(path)]
