import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator import Audio, Video
from orchestrator.wire.merge import merge, type_of


def clip(frames=1, width=2, fps=8, audio=None):
    return Video(np.zeros((frames, 2, width, 3), np.uint8), fps, audio)


@pytest.mark.parametrize(
    "samples",
    [
        [0.5, -1],
        np.array([0.5, -1]),
        np.array([16384, -32768], np.int16),
        np.array([192, 0], np.uint8),
        torch.tensor([0.5, -1], dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_samples_become_float32(samples):
    audio = Audio(samples, np.int64(8000))
    assert (audio.samples.dtype, audio.samples.tolist()) == (np.float32, [0.5, -1])
    assert type(audio.sample_rate) is int


def test_frames_become_uint8():
    white = Video([Image.new("RGB", (2, 1), "white")], 8)
    assert white == Video(torch.ones(1, 1, 2, 3), 8.0)
    assert white.frames.dtype == np.uint8 and white.frames.min() == 255


def test_what_is_already_right_is_not_copied():
    samples, frames = np.zeros(4, np.float32), np.zeros((1, 2, 2, 3), np.uint8)
    assert Audio(samples, 8000).samples is samples
    assert Video(frames, 8).frames is frames


@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (lambda: Audio(np.zeros((1, 8000)), 8000), "transpose"),
        (lambda: Audio(np.zeros((1, 1, 8)), 8000), "squeeze"),
        (lambda: Audio([1000, -1000], 8000), "int16"),
        (lambda: Audio(b"RIFF", 8000), "decode"),
        (lambda: Audio([0.0], 0), "positive"),
        (lambda: Audio([0.0], 0.5), "whole"),
        (lambda: Audio(8000, [0.0]), "shaped"),
        (lambda: Video(np.zeros((1, 3, 4, 4)), 8), "channels last"),
        (lambda: Video(np.full((1, 2, 2, 3), 200.0), 8), "from 0 to 1"),
        (lambda: Video([np.zeros((2, 2, 3)), np.zeros((4, 4, 3))], 8), "differ in size"),
        (lambda: clip(fps=float("nan")), "positive"),
        (lambda: clip(audio=np.zeros(3)), "wrap it"),
    ],
)
def test_wrong_media_is_refused_with_the_cure(make, cure):
    with pytest.raises(ValueError, match=cure):
        make()


def test_media_compares_by_value():
    assert Audio([0.5], 8) == Audio([0.5], 8) != Audio([0.5], 9) != Audio([0.25], 9) != "sound"
    assert clip() == clip() != clip(audio=Audio([0], 8)) and clip() != clip(2)


@pytest.mark.parametrize(
    ("chunks", "whole"),
    [
        ([], []),
        (["a", "b"], "ab"),
        ([b"a", b"b"], b"ab"),
        (["a", b"b"], ["a", b"b"]),
        ([[1], [2]], [[1], [2]]),
        ([Audio([0.5], 8), Audio([], 8), Audio([[1.0]], 8)], Audio([0.5, 1], 8)),
        ([Audio([], 8), Audio([[0, 1]], 8), Audio([[1, 0]], 8)], Audio([[0, 1], [1, 0]], 8)),
        ([Audio(np.zeros((0, 2)), 8)], Audio(np.zeros((0, 2)), 8)),
        (
            [clip(1, audio=Audio([0], 8)), clip(2, audio=Audio([1], 8))],
            clip(3, audio=Audio([0, 1], 8)),
        ),
    ],
)
def test_merge(chunks, whole):
    assert merge(chunks) == whole


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([Audio([0], 8), Audio([0], 9)], "sample rates: 8 and 9"),
        ([Audio([0], 8), Audio([[0, 0]], 8)], "channels: 1 and 2"),
        ([clip(width=2), clip(width=4)], "frame sizes: 2x2 and 4x2"),
        ([clip(fps=8), clip(fps=9)], "frame rates"),
    ],
)
def test_chunks_that_do_not_fit_together(chunks, message):
    with pytest.raises(ValueError, match=message):
        merge(chunks)


def test_type_of():
    image, audio = Image.new("L", (1, 1)), Audio([0], 8)
    for kind, values in {
        "text": ["", "a"],
        "audio": [audio, [audio, audio]],
        "image": [image, [image]],
        "video": [clip(), [clip()]],
        "tensor": [np.zeros(1), torch.zeros(1)],
        "data": [None, b"", [], ["a"], [image, audio], [image, 1], {"a": image}, np.float32(1)],
    }.items():
        assert [type_of(value) for value in values] == [kind] * len(values)
