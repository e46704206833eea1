"""Torch tensors, dtypes and sizes, taken apart for the codec and put together again."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from orchestrator.wire.errors import CodecError, Unencodable, subclass_error

_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_BY_COLUMN = (torch.sparse_csc, torch.sparse_bsc)


def flatten(value: Any) -> dict[str, Any]:
    kind = type(value)
    if kind is torch.dtype:
        return {"form": "dtype", "dtype": _name(value)}
    if kind is torch.Size:
        return {"form": "size", "shape": list(value)}
    if kind is torch.nn.Parameter:
        return {"form": "parameter", "data": value.data, "requires_grad": value.requires_grad}
    if kind is not torch.Tensor and value.layout is not torch.jagged:
        raise subclass_error(kind, "make it a plain torch.Tensor")
    if value.is_meta:
        raise Unencodable("is a tensor on the meta device, which has no data")
    parts = _flatten_tensor(value.detach().cpu())
    if value.is_cuda:
        parts["cuda"] = True
    return parts


def rebuild(parts: dict[str, Any]) -> Any:
    form = parts["form"]
    if form == "dtype":
        return _named(parts["dtype"])
    if form == "size":
        return torch.Size(parts["shape"])
    if form == "parameter":
        return torch.nn.Parameter(parts["data"], parts["requires_grad"])
    # An inference tensor could not be written to once the mode has ended.
    with torch.inference_mode(False):
        tensor = _rebuild_dense(parts) if form == "dense" else _rebuild_special(parts)
        # Device numbers differ between processes, so it goes to the reader's current device.
        return tensor.cuda() if "cuda" in parts and torch.cuda.is_available() else tensor


def _name(constant: torch.dtype | torch.layout) -> str:
    return str(constant).removeprefix("torch.")


def _named(name: str) -> Any:
    constant = vars(torch).get(name)
    if not isinstance(constant, torch.dtype | torch.layout):
        raise CodecError(f"torch {torch.__version__} has no torch.{name}; upgrade it")
    return constant


def _flatten_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    layout = tensor.layout
    if tensor.is_nested:
        return {"form": "nested", "layout": _name(layout), "items": list(tensor.unbind())}
    if tensor.is_quantized:
        return _flatten_quantized(tensor)
    if layout is torch.strided:
        return _flatten_dense(tensor.resolve_conj().resolve_neg())
    if tensor.is_mkldnn:
        return {"form": "mkldnn", "values": tensor.to_dense()}
    parts: dict[str, Any] = {"form": "sparse", "layout": _name(layout), "shape": list(tensor.shape)}
    if layout in _BY_ROW:
        indices = [tensor.crow_indices(), tensor.col_indices()]
    elif layout in _BY_COLUMN:
        indices = [tensor.ccol_indices(), tensor.row_indices()]
    else:  # Only the underscored accessors work before coalescing.
        parts["coalesced"] = tensor.is_coalesced()
        return parts | {"indices": tensor._indices(), "values": tensor._values()}
    return parts | {"indices": indices, "values": tensor.values()}


def _flatten_dense(tensor: torch.Tensor) -> dict[str, Any]:
    if not tensor.is_contiguous():
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        if not tensor.permute(order).is_contiguous():
            tensor = tensor.contiguous()
    count = tensor.numel()
    # Tensor.numpy() would forbid the sender to resize its tensor from then on; DLPack does not.
    data = np.from_dlpack(tensor.as_strided([count], [1]).view(torch.uint8)).data if count else b""
    return {
        "form": "dense",
        "dtype": _name(tensor.dtype),
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
        "buffer": memoryview(data),
    }


def _rebuild_dense(parts: dict[str, Any]) -> torch.Tensor:
    dtype = _named(parts["dtype"])
    if 0 in parts["shape"]:
        return torch.empty(parts["shape"], dtype=dtype, device="cpu")
    flat = torch.frombuffer(parts["buffer"], dtype=dtype)
    return flat.as_strided(parts["shape"], parts["strides"]).detach()


def _flatten_quantized(tensor: torch.Tensor) -> dict[str, Any]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise Unencodable(f"is a packed {tensor.dtype} tensor; convert it with .dequantize()")
    if tensor.qscheme() == torch.per_tensor_affine:
        scheme: list[Any] = [tensor.q_scale(), tensor.q_zero_point()]
    else:
        scheme = [
            tensor.q_per_channel_scales(),
            tensor.q_per_channel_zero_points(),
            tensor.q_per_channel_axis(),
        ]
    return {"form": "quantized", "values": tensor.int_repr(), "scheme": scheme}


def _rebuild_special(parts: dict[str, Any]) -> torch.Tensor:
    form = parts["form"]
    if form == "nested":
        return torch.nested.nested_tensor(parts["items"], layout=_named(parts["layout"]))
    values: torch.Tensor = parts["values"]
    if form == "mkldnn":
        return values.to_mkldnn()
    if form == "quantized":
        if len(parts["scheme"]) == 2:
            return torch._make_per_tensor_quantized_tensor(values, *parts["scheme"])
        return torch._make_per_channel_quantized_tensor(values, *parts["scheme"])
    layout, indices, shape = _named(parts["layout"]), parts["indices"], parts["shape"]
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=parts["coalesced"], check_invariants=False
        )
    return torch.sparse_compressed_tensor(
        indices[0], indices[1], values, shape, layout=layout, check_invariants=False
    )
