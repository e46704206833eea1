"""A worker's side of `pickling`: it loads a stage's objects, and the functions that pickles name.

This module needs only the standard library, so a function from a module runs on an interpreter
that has no cloudpickle.
"""

from __future__ import annotations

import linecache
import pickle
import sys
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple
from weakref import WeakSet

from orchestrator.config.graph import StageObjects
from orchestrator.errors import ConfigError
from orchestrator.redaction import remember_secrets
from orchestrator.wire import modules, records

PYTHON = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"

_filled = WeakSet[type]()


class Context(NamedTuple):
    """What a worker needs beside a stage's objects."""

    python: str  # Bytecode runs only on the version that compiled it.
    has_bytecode: bool
    sources: dict[str, list[str]]  # The lines of each script or notebook cell, by its file name.
    settings: list[Any]  # The captured values that may be secrets, with their names.
    classes: dict[bytes, bytes]  # Pickled record classes that values may have, by reference.


def load_objects(objects: StageObjects, folder: str | None) -> dict[str, Any]:
    """The stage's objects by key. `folder` holds the modules that lie beside the caller's code."""
    if not objects.pickled:
        return objects.values
    context: Context = pickle.loads(objects.context)
    if context.python == PYTHON:
        for reference, pickled in context.classes.items():
            records.offer(reference, partial(pickle.loads, pickled))
    elif context.has_bytecode:
        raise ConfigError(
            f"its code was compiled by {context.python}, and its worker runs {PYTHON}. Give it a "
            "runtime.python of the same version, or move the code to a module and import it."
        )
    remember_secrets(context.settings)
    for file, lines in context.sources.items():
        linecache.cache[file] = sum(map(len, lines)), None, lines, file
    if folder is not None and folder not in sys.path:
        sys.path.append(folder)
    values: dict[str, Any] = pickle.loads(objects.pickled)
    return values


def import_object(module: str, file: str, qualname: str) -> Any:
    """One of the user's modules, or a name in it, whether or not the module is on this path."""
    try:
        found = modules.find_module(module, modules.to_local_path(file))
    except FileNotFoundError as error:
        if error.filename != file:
            raise
        raise ModuleNotFoundError(f"No module named {module!r}", name=module) from None
    return reduce(getattr, filter(None, qualname.split(".")), found)


def fill_class(fill: Callable[..., Any], reference: bytes | None, cls: type, state: Any) -> None:
    """Give a class its attributes, unless an earlier pickle has: they may have changed since."""
    if cls not in _filled:
        _filled.add(cls)
        fill(cls, state)
        if reference is not None:
            records.adopt(cls, reference)


def cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)
