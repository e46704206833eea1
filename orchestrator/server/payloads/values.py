"""The JSON form of values: a value that JSON lacks is an object with a `$type`.

docs/guides/server.md lists the types. Converting can be slow in either direction, so it runs off
the event loop unless the value `is_cheap`. In this package, `where` is a value's path in the
request, such as `prompt.messages[0]`, which errors give as their `param`.
"""

from __future__ import annotations

import asyncio
import math
import sys
from collections.abc import Callable, Set
from typing import Any

import msgspec
import numpy as np

from orchestrator.api.outputs import OmniRequestOutput
from orchestrator.media.decoding import KINDS, decode_file
from orchestrator.media.encoding import FORMATS
from orchestrator.media.files import Charge, DecodeBudget, from_base64
from orchestrator.server.errors import client_error, invalid
from orchestrator.server.payloads.sources import SourceLoader
from orchestrator.wire import records
from orchestrator.wire.merge import type_of

TYPE = "$type"
_PLAIN = frozenset((str, int, bool, type(None)))  # These are their own JSON form.
_NESTED = frozenset((list, dict))
_TORCH_NUMBERS = ("float", "bfloat", "int", "uint", "bool", "complex")
_MAX_CHEAP_VALUES = 128  # Converting these takes less time than a hop to a thread.
_MAX_DEPTH = 64
_MEMBERS = {
    **{kind: {"data", "url", "format"} for kind in (*KINDS, "bytes")},
    **{kind: {"dtype", "shape", "data", "values"} for kind in ("tensor", "array")},
    "float": {"value"},
    "dict": {"items"},
}


class DeltaTracker:
    """Finds what is new in each of a request's outputs, so that chunks are not sent twice."""

    def __init__(self) -> None:
        self._streamed = set[int | None]()

    def new_value(self, output: OmniRequestOutput) -> Any:
        """None if the output adds nothing. Raises if it failed."""
        if output.delta is not None:
            self._streamed.add(output.stage_id)
        if not output.finished:
            return output.delta
        return None if output.error is None and output.stage_id in self._streamed else output.value


def is_cheap(value: Any, costly_keys: Set[str] = frozenset()) -> bool:
    """Whether the value is only a few strings and numbers, with no costly key at any depth."""
    found = [value]
    for each in found:
        if (kind := type(each)) in _NESTED:
            if len(found) + len(each) > _MAX_CHEAP_VALUES or (
                kind is dict and not costly_keys.isdisjoint(each)
            ):
                return False
            found += each.values() if kind is dict else each
        elif kind not in _PLAIN and kind is not float:
            return False
    return True


async def to_json_async(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    return to_json(value) if is_cheap(value) else await asyncio.to_thread(to_json, value)


def to_json(value: Any) -> Any:
    """What `responses.encode` can write. Bytes are left as they are, and become base64 there."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufUS":
        value = value.item()
    if type(value) in _PLAIN:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {TYPE: "float", "value": repr(value)}
    if isinstance(value, bytes):
        return {TYPE: "bytes", "data": value}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        if TYPE not in value and all(type(key) is str for key in value):
            return {key: to_json(item) for key, item in value.items()}
        return {TYPE: "dict", "items": to_json(list(value.items()))}
    if (kind := type_of(value)) in KINDS:
        suffix, encode = FORMATS[kind]
        return {TYPE: kind, "format": suffix, "data": encode(value)}
    if kind == "tensor" or isinstance(value, np.generic):
        return _tensor_to_json(value)
    if (record := records.describe(type(value))) is None:
        return str(value)  # A dtype.
    return to_json(record.for_json(value))


def _tensor_to_json(value: Any) -> dict[str, Any]:
    shape = list(value.shape)
    if isinstance(value, np.ndarray | np.generic):
        dtype = value.dtype.newbyteorder("<")
        name = dtype.name if dtype.kind in "biufc" else dtype.str
        data = np.asarray(value, dtype).tobytes()
        return {TYPE: "array", "dtype": name, "shape": shape, "data": data}
    torch = sys.modules["torch"]
    flat = torch.empty(shape, dtype=value.dtype).copy_(value.detach().to_dense()).reshape(-1)
    data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    name = str(value.dtype).removeprefix("torch.")
    return {TYPE: "tensor", "dtype": name, "shape": shape, "data": data}


def child_path(where: str, key: object) -> str:
    """The path of a dict's member. A long key is cut, since every level copies the path."""
    return f"{where}.{key!s:.40}".lstrip(".")


class ValueReader:
    """Reads one request's values from their JSON form, and charges their size to it."""

    def __init__(self, sources: SourceLoader, charge: Charge) -> None:
        self._sources = sources
        self._charge = charge

    def value(self, given: Any, where: str, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise invalid(f"The request is nested over {_MAX_DEPTH} levels deep.")
        if isinstance(given, list):
            return [
                self.value(item, f"{where}[{at}]", depth + 1) if type(item) in _NESTED else item
                for at, item in enumerate(given)
            ]
        if not isinstance(given, dict):
            return given
        if TYPE in given:
            return self._typed_value(given, where, depth)
        return {
            key: self.value(item, child_path(where, key), depth + 1) for key, item in given.items()
        }

    def media(self, kind: str, source: str | bytes, where: str, *, mono: bool = False) -> Any:
        """An audio, image or video value, from a file's bytes or a URL or path that is allowed."""
        data = self._load(source, where) if isinstance(source, str) else source
        with client_error(where):
            budget = DecodeBudget(self._charge, copies=2)  # The second goes to the pipeline.
            return decode_file(kind, data, where, budget, mono=mono)

    def _load(self, address: str, where: str) -> bytes:
        data = self._sources.read(address, where)
        self._charge(len(data))
        return data

    def _typed_value(self, given: dict[str, Any], where: str, depth: int) -> Any:
        kind = given[TYPE]
        if not isinstance(kind, str) or kind not in _MEMBERS:
            raise invalid(f"{where}: {TYPE} must be one of {', '.join(_MEMBERS)}.", where)
        for key in given.keys() - _MEMBERS[kind] - {TYPE}:
            members = ", ".join(sorted(_MEMBERS[kind]))
            raise invalid(f"{where}: a {kind} has no {key!r}. It takes {members}.", where)
        try:
            if kind == "float":
                return float(given["value"])
            if kind == "dict":
                return dict(self.value(given["items"], f"{where}.items", depth + 1))
            if kind in ("tensor", "array"):
                return self._tensor(given, where, _torch if kind == "tensor" else _numpy)
            data = given.get("url")
            data = self._load(data, where) if isinstance(data, str) else self._data(given, where)
            return data if kind == "bytes" else self.media(kind, data, where)
        except KeyError as error:
            raise invalid(f"{where}: a {kind} needs {error}.", where) from None
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise invalid(f"{where} is not a {kind}: {error}", where) from None

    def _data(self, given: dict[str, Any], where: str) -> bytes:
        with client_error(f"{where}.data"):
            return from_base64(given["data"], f"{where}.data")

    def _tensor(self, given: dict[str, Any], where: str, make: Callable[[Any, str], Any]) -> Any:
        dtype = msgspec.convert(given["dtype"], str)
        if "values" not in given:
            tensor = make(bytearray(self._data(given, where)), dtype)
            return tensor.reshape(msgspec.convert(given["shape"], list[int]))
        if "data" in given:
            raise ValueError("give data or values, not both")
        tensor = make(given["values"], dtype)
        self._charge(tensor.nbytes)
        shape = msgspec.convert(given.get("shape"), list[int] | None)
        return tensor if shape is None else tensor.reshape(shape)


def _numpy(content: Any, name: str) -> Any:
    if not name.isalnum() or (dtype := np.dtype(name)).kind not in "biufc":
        raise ValueError(f"{name[:40]!r} is not a dtype of numbers, such as float32")
    if isinstance(content, bytearray):
        return np.frombuffer(content, dtype.newbyteorder("<"))
    return np.array(content, dtype)


def _torch(content: Any, name: str) -> Any:
    import torch

    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or not name.startswith(_TORCH_NUMBERS):
        raise ValueError(f"{name[:40]!r} is not a dtype of numbers, such as float32")
    if isinstance(content, bytearray) and content:
        return torch.frombuffer(content, dtype=dtype)
    return torch.tensor([] if isinstance(content, bytearray) else content, dtype=dtype)
