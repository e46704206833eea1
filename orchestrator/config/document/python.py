"""A pipeline that a caller wrote as Python lists and dicts, as a document like a file's.

The rest of the loader reads text where a file has text. So each function or class is replaced by a
`NamedObject`, a string that also holds it, and `builder.objects` takes it out again at the end.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from orchestrator.config import limits
from orchestrator.config.graph import HOOKS
from orchestrator.errors import ConfigError

_CODE_KEYS = ("stage_type", *HOOKS)
_ARGUMENT_KEYS = ("engine_args", "default_sampling_params")


class NamedObject(str):
    """The text "module:name" for a callable, which is kept as `target`."""

    target: Any

    def __new__(cls, target: Any) -> NamedObject:
        named = target
        while isinstance(named, partial):
            named = named.func
        named = named if isinstance(getattr(named, "__name__", None), str) else type(named)
        module = getattr(named, "__module__", None) or "builtins"
        text = super().__new__(cls, f"{module}:{named.__name__.strip('<>')}")
        text.target = target
        return text


def read_objects(given: Mapping[Any, Any] | Sequence[Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """A copy of the caller's pipeline, and for each key a label such as "stage_args[1].runtime"."""
    origins = {"": "The pipeline"}

    def copy(value: Any, keys: tuple[Any, ...], label: str) -> Any:
        if keys:
            origins[".".join(map(str, keys))] = label
        _check_depth(len(keys), label)
        is_entry = len(keys) == 2 and keys[0] == "stage_args"
        if keys[-2:-1] and keys[-2] in _ARGUMENT_KEYS:
            return _copy_argument(value, len(keys), label)
        if isinstance(value, Mapping):
            prefix = f"{label}." if keys else ""
            return {key: copy(value[key], (*keys, key), f"{prefix}{key}") for key in value}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [copy(item, (*keys, at), f"{label}[{at}]") for at, item in enumerate(value)]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if (is_entry or keys[-1] in _CODE_KEYS) and not isinstance(value, str | None):
            return _name(value, label)
        return value

    return copy(given if isinstance(given, Mapping) else {"stage_args": given}, (), ""), origins


def program_folder() -> str:
    """What stands for the pipeline file's folder: the running script's, or else the current one."""
    main = vars(sys.modules["__main__"])
    script = str(main.get("__file__"))
    is_script = main.get("__spec__") is None and script.endswith(".py")
    return os.path.dirname(os.path.realpath(script)) if is_script else os.getcwd()


def _name(value: Any, label: str) -> NamedObject:
    if callable(value):
        return NamedObject(value)
    kind = type(value).__name__
    hint = "Give a function, a class, or text such as 'llm' or 'file.py:name'."
    if hasattr(value, "process"):
        hint = f"Give the class {kind} itself, and its constructor's arguments as engine_args."
    raise ConfigError(f"{label}: this {kind} can't be called. {hint}")


def _copy_argument(value: Any, depth: int, label: str) -> Any:
    """Copy the plain dicts and lists, which an override may change. Other types stay as given."""
    _check_depth(depth, label)
    if type(value) is dict:
        return {key: _copy_argument(item, depth + 1, label) for key, item in value.items()}
    if type(value) is list:
        return [_copy_argument(item, depth + 1, label) for item in value]
    return value


def _check_depth(depth: int, label: str) -> None:
    if depth > limits.DEPTH:
        message = f"nested over {limits.DEPTH} levels deep. Does it contain itself?"
        raise ConfigError(f"{label[:100]}: {message}")
