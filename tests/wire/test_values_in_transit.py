"""Awkward values are equal on arrival, below the shared-memory threshold and above it."""

import io
from functools import partial

import chain_stages
import numpy as np
import pytest
from PIL import Image

from orchestrator import Audio, Video
from support import run, stage

chain = partial(stage, file=chain_stages.__file__)
pytestmark = pytest.mark.parametrize("side", [4, 400], ids=["small", "large"])


@pytest.fixture(scope="module", params=["linux", "portable", "tcp"])
def echo(request, start_shared):
    """Inline stages use the same codec and connectors, so one worker that loads torch will do."""
    source = chain("same", runtime={"process": request.param == "linux"})
    reader, top_level = chain("same", runtime={"process": False}), {}
    if request.param == "tcp":
        reader["input_connectors"] = {"from_stage_0": {"name": "MooncakeConnector"}}
    if request.param == "portable":
        top_level["env"] = {"OMNI_RUN_PORTABLE": "1"}
    omni = start_shared(source, reader, **top_level)
    yield lambda value: run(omni, {"prompt": value})[0].value
    omni.close()


def noise(*shape):
    return np.random.default_rng(0).integers(0, 200, shape, np.uint8)


def test_tensors(echo, side):
    import torch

    base = torch.from_numpy(noise(side, side)).float()
    sent = {
        "bfloat16": base.bfloat16(),
        "float8": base.to(torch.float8_e4m3fn),
        "bool": base > 100,
        "conjugate": torch.complex(base, base.T).conj(),
        "transposed": base.T,
        "strided": base[1::2, ::3],
        "expanded": base[0].expand(side, side),
        "0-d": base[1, 1],
        "empty": base[:0],
        "gradient": base.clone().requires_grad_() * 2,
        "sparse": base.to_sparse(),
    }
    for name, tensor in sent.items():
        got = echo(tensor)
        assert (type(got), got.dtype, got.layout) == (torch.Tensor, tensor.dtype, tensor.layout)
        wide = torch.complex128
        assert torch.equal(got.to_dense().to(wide), tensor.to_dense().to(wide)), name


def test_arrays(echo, side):
    base = noise(side, side)
    frozen = base.copy()
    frozen.flags.writeable = False
    sent = [base.T, base[::-1], base.astype(">f8"), base.astype("datetime64[s]"), base[:0], frozen]
    sent += [base.astype("U3"), base.astype([("a", "u1"), ("b", "f4")]), np.array(3.0), base[0, 0]]
    for array, got in zip(sent, echo(sent), strict=True):
        assert (type(got), got.dtype, got.shape) == (type(array), array.dtype, array.shape)
        assert np.array_equal(got, array)


def test_images(echo, side):
    rgb = Image.fromarray(noise(side, side, 3))
    rgb.save(file := io.BytesIO(), "JPEG")
    sent = [
        Image.fromarray(noise(side, side, 4)),
        rgb.quantize(),
        Image.open(file),
        rgb.convert("1"),
    ]
    for image, got in zip(sent, echo(sent), strict=True):
        assert isinstance(got, Image.Image)
        assert (got.mode, got.size) == (image.mode, image.size)
        assert got.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


def test_media(echo, side):
    sound = Audio(noise(side * side, 2) / 200, 22050)
    got = echo(Video(noise(2, side, side, 3), 12.5, sound))
    assert (got.fps, got.audio.sample_rate) == (12.5, 22050)
    assert np.array_equal(got.frames, noise(2, side, side, 3))
    assert np.array_equal(got.audio.samples, sound.samples)


def test_plain_values(echo, side):
    count = side * side
    sent = {"text": "é🙂" * count, b"bytes": bytes(count), (1, 2): [(n, None) for n in range(side)]}
    sent[3] = [2**70, -0.0, float("inf"), True, (), [], {}]
    assert repr(echo(sent)) == repr(sent)
