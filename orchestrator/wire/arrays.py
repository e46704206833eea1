"""NumPy arrays and scalars, taken apart for the codec and put together again."""

from __future__ import annotations

from typing import Any

import numpy as np

from orchestrator.wire.errors import Unencodable, subclass_error


def flatten(value: Any) -> dict[str, Any]:
    kind = type(value)
    if kind is np.ndarray:
        return _flatten_array(value)
    if kind is not value.dtype.type or kind is np.record:
        raise subclass_error(kind, "convert it with numpy.asarray")
    # An array's item would lose the trailing NULs of these two.
    if kind is np.str_:
        return {"str": "".join(value)}
    if kind is np.bytes_:
        return {"bytes": b"".join([value])}
    return {"dtype": _describe(value.dtype), "scalar": value.tobytes()}


def rebuild(parts: dict[str, Any]) -> Any:
    if "str" in parts:
        return np.str_(parts["str"])
    if "bytes" in parts:
        return np.bytes_(parts["bytes"])
    dtype = np.dtype(parts["dtype"])
    if "scalar" in parts:
        return _view(bytearray(parts["scalar"]), dtype, [])[()]
    array = _view(parts["buffer"], dtype, parts["shape"])
    return array.transpose(parts["axes"]) if "axes" in parts else array


def _flatten_array(array: np.ndarray[Any, Any]) -> dict[str, Any]:
    parts: dict[str, Any] = {"dtype": _describe(array.dtype)}
    if not array.flags.c_contiguous:
        order = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
        if (stored := array.transpose(order)).flags.c_contiguous:
            array = stored
            parts["axes"] = [order.index(axis) for axis in range(array.ndim)]
        else:
            array = array.copy(order="C")
    parts["shape"] = list(array.shape)
    parts["buffer"] = array.reshape(-1).view(np.uint8).data if array.nbytes else memoryview(b"")
    return parts


def _view(buffer: Any, dtype: np.dtype[Any], shape: list[int]) -> np.ndarray[Any, Any]:
    if dtype.itemsize == 0 or 0 in shape:
        return np.empty(shape, dtype)
    return np.frombuffer(buffer, dtype).reshape(shape)


def _describe(dtype: np.dtype[Any]) -> Any:
    """What `np.dtype` takes to make this dtype again."""
    if dtype.hasobject:
        raise Unencodable(
            f"has the dtype {dtype}, whose items are pointers; "
            "convert it with .tolist(), or .astype() to a dtype of fixed size"
        )
    if dtype.subdtype is not None:
        return _describe(dtype.subdtype[0]), dtype.subdtype[1]
    if dtype.names is not None and dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        return {
            "names": list(dtype.names),
            "formats": [_describe(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if dtype.char in "qQ" and dtype.isnative:
        return dtype.char  # "<i8" would come back as C's long, which is another scalar type.
    if dtype.isbuiltin == 2:
        raise Unencodable(
            f"has the dtype {dtype}, which is not NumPy's own; convert it with .astype()"
        )
    return dtype.str
