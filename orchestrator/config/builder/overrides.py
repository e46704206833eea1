"""`--set PATH=VALUE`, applied to a document before its interpolations are resolved."""

from __future__ import annotations

import copy
import re
import reprlib
from collections.abc import Sequence
from typing import Any

from orchestrator.config import limits
from orchestrator.config.document.reader import read_value
from orchestrator.config.naming import find_stage, name_stages, no_such_stage
from orchestrator.config.section import Section
from orchestrator.config.values import as_whole
from orchestrator.errors import ConfigError, suggest
from orchestrator.redaction import redact_override, redact_settings

_EXAMPLE = "such as writer.engine_args.dtype=bfloat16"


def apply_overrides(root: Section, overrides: Sequence[str], top_keys: Sequence[str]) -> None:
    """Change `root` and its origins in place. Stages go by the names that the file gives them."""
    if not overrides:
        return
    names = name_stages(root.sections("stage_args"))
    for override in overrides:
        path, equals, text = override.partition("=")
        shown = redact_override(override)
        label = f"--set {shown if shown.isprintable() else repr(shown)}"
        path = re.sub(r"\[([0-9]+)\]", r".\1", path.strip())
        if not equals or "" in path.split("."):
            raise ConfigError(f"{label}: write PATH=VALUE, {_EXAMPLE}.")
        if path.count(".") > limits.DEPTH:
            raise ConfigError(f"{label[:100]}...: nested over {limits.DEPTH} levels deep.")
        value = read_value(text, label)
        for keys in _targets(path, names, top_keys, label):
            _assign(root, keys, copy.deepcopy(value), label)


def _targets(
    path: str, names: dict[int, str], top_keys: Sequence[str], label: str
) -> list[list[str]]:
    """The keys from the top of the document to each place that `path` names: `*` gives several."""
    # A stage's name may itself hold dots.
    heads = [name for name in names.values() if path.startswith(f"{name}.")]
    head = max(heads, key=len, default=path.partition(".")[0])
    rest = path[len(head) :].split(".")[1:]
    if head in top_keys and not heads:
        return [[head, *rest]]
    chosen = find_stage(head, names)
    if chosen is None and head != "*":
        if as_whole(head) is not None:
            raise ConfigError(f"{label}: {no_such_stage(head, names)}")
        hint = suggest(head, [*names.values(), "*", "runtime", "async_chunk"])
        raise ConfigError(f"{label}: {head!r} is no stage and no top-level key. {hint}")
    if not rest:
        raise ConfigError(f"{label}: name a key of the stage, {_EXAMPLE}.")
    return [
        ["stage_args", str(position), *rest]
        for position, stage_id in enumerate(names)
        if head == "*" or stage_id == chosen
    ]


def _assign(root: Section, keys: list[str], value: Any, label: str) -> None:
    """A mapping merges into the mapping that is there; anything else replaces it."""
    parent: Any = root.data
    for depth in range(len(keys)):
        key = _key_in(parent, keys[: depth + 1], label)
        old = parent[key] if isinstance(parent, list) else parent.get(key)
        last = depth == len(keys) - 1
        if last and value and isinstance(value, dict) and isinstance(old, dict):
            for name, item in value.items():
                _assign(root, [*keys, str(name)], item, label)
        elif last or old is None:
            parent[key] = value if last else {}
            path = ".".join(keys[: depth + 1])
            for stale in [each for each in root.origins if each.startswith(f"{path}.")]:
                del root.origins[stale]
            root.origins[path] = label
        parent = parent[key]


def _key_in(parent: object, keys: list[str], label: str) -> Any:
    key, index = keys[-1], as_whole(keys[-1])
    if isinstance(parent, dict):
        # A key may be a number, as in a `logit_bias`.
        return key if index is None or key in parent else index
    if not isinstance(parent, list):
        shown = reprlib.repr(redact_settings({keys[-2]: parent})[keys[-2]])
        found = f"{keys[-2]} is {shown}, which has no {key!r}"
        raise ConfigError(f"{label}: {found}. Set {keys[-2]} as a whole.")
    if index is None or not 0 <= index < len(parent):
        found = f"{keys[-2]} is a list of {len(parent)}, with no item {key!r}"
        raise ConfigError(f"{label}: {found}. Items count from 0.")
    return index
