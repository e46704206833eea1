"""Reading sound, and cutting it into windows."""

import io
import wave

import av
import numpy as np
import pytest

from omni_run_stages.speech.audio_input import read_audio
from omni_run_stages.speech.windows import Windows
from orchestrator import Audio, InvalidRequest


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate).astype(np.float32)


def stereo(rate):
    """Two channels whose mean is the tone."""
    return np.stack([1.5 * tone(rate), 0.5 * tone(rate)], axis=1)


def pcm(samples):
    return (samples * 32767).astype(np.int16)


def wav(rate):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((2, 2, rate, 0, "NONE", ""))
        writer.writeframes(pcm(stereo(rate)).tobytes())
    return file.getvalue()


def encoded(container_format, codec):
    file = io.BytesIO()
    with av.open(file, "w", format=container_format) as container:
        stream = container.add_stream(codec, rate=48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(48000)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = 48000, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def assert_is_the_tone(samples):
    assert samples.dtype == np.float32 and samples.shape == (16000,)
    np.testing.assert_allclose(samples[200:-200], tone(16000)[200:-200], atol=2e-3)


@pytest.mark.parametrize(
    "source",
    [
        Audio(tone(16000), 16000),
        Audio(stereo(44100), 44100),
        (stereo(8000).T, 8000),
        (pcm(tone(22050)), np.int64(22050)),
        [tone(48000).tolist(), 48000],
        wav(44100),
    ],
    ids=["mono", "stereo", "channels-first", "int16", "lists", "wav"],
)
def test_every_form_gives_the_same_sound(source):
    assert_is_the_tone(read_audio(source, 16000))


def test_a_files_name_is_only_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pipe:take 1.wav").write_bytes(wav(8000))
    assert_is_the_tone(read_audio("pipe:take 1.wav", 16000))
    assert_is_the_tone(read_audio(tmp_path / "pipe:take 1.wav", 16000))


@pytest.mark.parametrize(
    ("container", "codec"),
    [("flac", "flac"), ("mp3", "mp3"), ("ogg", "libopus"), ("ipod", "aac"), ("webm", "libopus")],
)
def test_compressed_files_are_decoded(container, codec):
    samples = read_audio(encoded(container, codec), 16000)
    assert len(samples) == pytest.approx(16000, rel=0.05)
    assert np.abs(np.fft.rfft(samples, 16000)).argmax() == 440


def test_no_samples_are_no_error():
    assert read_audio(Audio(np.zeros((0, 2), np.float32), 44100), 16000).shape == (0,)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (tone(16000), "not ndarray"),
        ("What is the time?", "no audio file 'What is the time"),
        (b"not sound", "cannot be decoded"),
        (b"", "cannot be decoded"),
        ((tone(16000), 0), "sample rate"),
        ((np.full(9, np.nan), 16000), "NaN"),
        ((np.zeros((2, 3, 4)), 16000), "shaped"),
        ((["a"], 16000), "must be floats"),
        (([[0.0], []], 16000), "not an array of numbers"),
    ],
)
def test_what_is_not_sound_is_an_invalid_request(source, words):
    with pytest.raises(InvalidRequest, match=words):
        read_audio(source, 16000)


def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(wav(8000))
    with pytest.raises(InvalidRequest, match="cannot be decoded"):
        read_audio(b"ffconcat version 1.0\nfile other.wav\n", 16000)


def cut(parts, rate):
    windows = Windows(16000, 30 * 16000)
    return [each for part in parts for each in windows.feed(part, rate)] + windows.flush()


def test_windows_end_in_pauses_and_do_not_depend_on_how_the_sound_arrives():
    sound = np.tile(np.concatenate([tone(44100, 6.5), np.zeros(22050, np.float32)]), 10)
    whole = cut([sound], 44100)
    assert len(whole) > 2 and sum(map(len, whole)) == 70 * 16000
    assert all(len(each) <= 30 * 16000 and np.abs(each[-800:]).max() < 0.01 for each in whole)
    for streamed, expected in zip(cut(np.array_split(sound, 333), 44100), whole, strict=True):
        np.testing.assert_array_equal(streamed, expected)


def test_silence_hiss_and_hum_give_no_window():
    hiss = np.random.default_rng(0).normal(0, 0.05, 16000 * 45).astype(np.float32)
    for sound in (hiss, hiss * 0, hiss * 0 + 0.1, hiss[:0], tone(16000, 5)):
        assert cut([sound], 16000) == []


def test_a_stream_keeps_one_sample_rate():
    windows = Windows(16000, 16000)
    windows.feed(tone(8000, 0.1), 8000)
    with pytest.raises(InvalidRequest, match="from 8000 to 16000 Hz"):
        windows.feed(tone(16000), 16000)
