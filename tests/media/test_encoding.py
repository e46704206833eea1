import io
import wave

import av
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from PIL import Image

from orchestrator import Audio, Video
from orchestrator.media.encoding import FORMATS


def saved(kind, value):
    return io.BytesIO(FORMATS[kind][1](value))


def test_wav_is_16_bit_and_clips_rather_than_wraps():
    with wave.open(saved("audio", Audio([[0.5, -1], [3, float("nan")]], 22050))) as file:
        assert file.getparams()[:4] == (2, 2, 22050, 2)
        assert np.frombuffer(file.readframes(2), "<i2").tolist() == [16384, -32768, 32767, 0]


@pytest.mark.parametrize(("mode", "kept"), [("RGBA", "RGBA"), ("I;16", "I;16"), ("CMYK", "RGB")])
def test_png(mode, kept):
    image = Image.linear_gradient("L").convert(mode)
    with Image.open(saved("image", image)) as found:
        assert (found.format, found.mode) == ("PNG", kept)
        assert found.tobytes() == image.convert(kept).tobytes()


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (10000, 2)])
def test_mp4_with_odd_sides_and_sound(rate, channels):
    frames = np.zeros((6, 17, 31, 3), np.uint8)
    frames[..., 0] = np.arange(6).reshape(6, 1, 1) * 40
    tone = np.sin(np.arange(rate // 2) / 5)[:, None].repeat(channels, 1) / 2
    file = saved("video", Video(frames, 12, Audio(tone, rate)))
    with av.open(file) as container:
        assert container.streams.video[0].average_rate == 12
        found = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert found.shape == (6, 18, 32, 3)
    assert np.abs(found[:, :17, :31].astype(int) - frames).max() < 8
    with av.open(io.BytesIO(file.getvalue())) as container:
        sound = np.hstack([frame.to_ndarray() for frame in container.decode(audio=0)])
        assert sound.shape[1] / container.streams.audio[0].rate == pytest.approx(0.5, abs=0.1)
    assert len(sound) == channels and sound.std() == pytest.approx(tone.std(), rel=0.2)


def test_safetensors_of_any_layout():
    for array in (np.arange(6, dtype=">i4").reshape(2, 3).T, np.array(1.5)):
        found = safetensors.numpy.load(saved("tensor", array).getvalue())["tensor"]
        assert found.tolist() == array.tolist()
    for tensor in (torch.rand(2, 3).bfloat16().T, torch.eye(2).to_sparse()):
        found = safetensors.torch.load(saved("tensor", tensor).getvalue())["tensor"]
        assert torch.equal(found, tensor.to_dense())
