"""Turns the input of a `for_each` stage into items, and decides what meta and params each sees."""

from __future__ import annotations

from operator import is_
from typing import Any

from orchestrator.connectors.reader import ListOutput
from orchestrator.errors import InvalidRequest
from orchestrator.wire.messages import Chunks
from orchestrator.wire.values import Output
from orchestrator.worker.runners.task import WorkerRequest


def split_input(request: WorkerRequest, sources: list[Any]) -> Output:
    """The items of `request.input`, with the meta and params that all of them share.

    What an earlier `for_each` attached to an item is never shared. It travels with that item, as
    an `Output`, provided that the list is still the one that the source made.
    """
    items, inputs = request.input, request._run.inputs
    if not isinstance(items, list | tuple):
        message = f"for_each needs a list as input, not a {type(items).__name__}"
        if any(isinstance(each, Chunks) for each in inputs):
            message += ". A generator's chunks are joined into one value: return a list instead."
        raise (TypeError if inputs else InvalidRequest)(message)
    shared = Output(items)
    for source in sources:
        if type(source) is Output:
            shared.meta.update(source.meta)
            shared.params.update(source.params)
        elif type(source) is ListOutput and len(sources) == 1 and _is_unchanged(items, source):
            shared.value = [
                each if each.meta or each.params else each.value for each in source.items
            ]
    return shared


def _is_unchanged(items: list[Any] | tuple[Any, ...], source: ListOutput) -> bool:
    """Whether an input hook has left the source's own objects, in their order."""
    originals = [each.value for each in source.items]
    return len(items) == len(originals) and all(map(is_, items, originals))
