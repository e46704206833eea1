"""Sending a value through the codec, and a strict check that it arrived unchanged."""

import dataclasses
import math

import msgspec
import numpy as np
import torch
from PIL import Image

from orchestrator.wire.codec import decode, encode


def carry(value):
    header, buffers = encode(value)
    assert all(b.format == "B" and b.ndim == 1 and b.c_contiguous for b in buffers)
    return decode(memoryview(header), [memoryview(bytearray(b)) for b in buffers])


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray | np.generic):
        assert (got.dtype, got.dtype.type, got.shape) == (sent.dtype, sent.dtype.type, sent.shape)
        if sent.dtype.names:  # The padding between fields holds anything.
            for name in sent.dtype.names:
                assert_same(got[name], sent[name])
        else:
            assert got.tobytes() == sent.tobytes()
    elif isinstance(sent, torch.Tensor):
        assert (got.dtype, got.shape, got.layout) == (sent.dtype, sent.shape, sent.layout)
        assert _bits(got) == _bits(sent)
    elif isinstance(sent, Image.Image):
        assert (got.mode, got.size, got.info) == (sent.mode, sent.size, sent.info)
        assert (got.tobytes(), got.getpalette(None)) == (sent.tobytes(), sent.getpalette(None))
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif dataclasses.is_dataclass(sent):
        for field in dataclasses.fields(sent):
            assert_same(getattr(got, field.name), getattr(sent, field.name))
    elif isinstance(sent, msgspec.Struct):
        assert_same(msgspec.structs.astuple(got), msgspec.structs.astuple(sent))
    elif isinstance(sent, float):
        assert repr(got) == repr(sent) or (math.isnan(got) and math.isnan(sent))
    else:
        assert got == sent


def _bits(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return (
        torch.empty(dense.shape, dtype=dense.dtype)
        .copy_(dense)
        .flatten()
        .view(torch.uint8)
        .tolist()
    )
