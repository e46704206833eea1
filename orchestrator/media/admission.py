"""Works out which kinds of media a pipeline reads, and refuses a prompt that holds another.

Otherwise a model that never received an image would still answer a question about it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from orchestrator.config.catalog import builtin_of, is_builtin
from orchestrator.config.graph import StageSpec
from orchestrator.errors import InvalidRequest
from orchestrator.media.decoding import KINDS, MEDIA
from orchestrator.wire.merge import type_of

InputMedia = frozenset[str] | None
"""The kinds that are read. None stands for any: a user's code need not say what it reads."""


def stage_input_media(spec: StageSpec, declared: Iterable[str] | None = None) -> InputMedia:
    """`declared` is the stage's own `input_media`, which is known only once it has loaded."""
    hooks = (
        spec.when,
        spec.custom_process_input_func,
        spec.prompt_expand_func,
        spec.cfg_kv_collect_func,
    )
    if not all(hook is None or is_builtin(hook) for hook in hooks):
        return None  # A hook is given the prompt too.
    if declared is None and (builtin := builtin_of(spec.stage_type)) is not None:
        declared = builtin.input_media
    return None if declared is None else frozenset(declared)


def read_by_any(stages: Iterable[InputMedia]) -> InputMedia:
    kinds: frozenset[str] = frozenset()
    for each in stages:
        if each is None:
            return None
        kinds |= each
    return kinds


def media_in(prompt: Any) -> list[str]:
    """The kinds of media in a prompt, with any other key that `multi_modal_data` has filled."""
    if not isinstance(prompt, dict):
        return [kind] if (kind := type_of(prompt)) in KINDS else []
    kinds = [kind] if (kind := type_of(prompt.get("prompt"))) in KINDS else []
    if (attached := prompt.get(MEDIA)) is None:
        return kinds
    if not isinstance(attached, Mapping):
        return [*kinds, MEDIA]
    return kinds + [key for key, items in attached.items() if not _is_empty(items)]


def check_media(kinds: Iterable[str], read: InputMedia, stages: str = "this pipeline") -> None:
    """Raises `InvalidRequest` for the first of `kinds` that is not `read` by these `stages`."""
    for kind in kinds:
        if read is None or kind in read:
            continue
        if kind == MEDIA:
            raise InvalidRequest(f"{MEDIA} must be a dict, whose keys are {', '.join(KINDS)}.")
        what = kind if kind in KINDS else f"{MEDIA}[{kind!r:.40}]"
        takes = (
            f"The media that it takes: {', '.join(sorted(read))}" if read else "It takes only text"
        )
        raise InvalidRequest(
            f"The prompt holds {what} input, which no stage of {stages} reads. {takes}. "
            "Leave it out, or use another pipeline."
        )


def is_for_listening(read: InputMedia) -> bool:
    """Whether a file with both pictures and sound should be given to the pipeline as audio."""
    return read == frozenset({"audio"})


def _is_empty(items: Any) -> bool:
    return items is None or (isinstance(items, list | tuple) and not items)
