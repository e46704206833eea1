"""Sound is read as a player plays it."""

import io

import av
import numpy as np
import pytest
import torch
from av.stream import Disposition

from orchestrator import Audio, InvalidRequest, Request, decode_media
from orchestrator.media.audio_formats import encode_audio
from support.media import (
    add_sound,
    flush,
    pitch_of,
    quarters,
    sound_file,
    tone,
    video_file,
    with_cover_art,
)


def heard(source):
    return decode_media("audio", source)


def seconds(audio):
    return len(audio.samples) / audio.sample_rate


STEREO = np.stack([1.5 * tone(8000), 0.5 * tone(8000)], axis=1)


@pytest.mark.parametrize(
    "source",
    [
        Audio(STEREO, 8000),
        (STEREO.T, 8000),
        (torch.from_numpy(STEREO.T), 8000.0),
        ((STEREO * 32767).astype(np.int16), np.int64(8000)),
        [STEREO.tolist(), 8000],
        *(sound_file("wav", f"pcm_{form}", STEREO, 8000) for form in ("u8", "s24le", "f64le")),
        sound_file("aiff", "pcm_s16be", STEREO, 8000),
        sound_file("ipod", "alac", STEREO, 8000),  # Planar integers.
        sound_file("flac", "flac", STEREO, 8000),
    ],
    ids=lambda source: type(source).__name__,
)
def test_every_form_gives_the_same_sound(source):
    (audio,) = Request(prompt={"multi_modal_data": {"audio": source}}).media("audio")
    assert audio.sample_rate == 8000 and audio.samples.dtype == np.float32
    np.testing.assert_allclose(audio.samples, STEREO, atol=0.01)
    np.testing.assert_allclose(audio.mono().samples, tone(8000), atol=0.01)


def test_a_files_name_is_only_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pipe:take 1.mp3").write_bytes(sound_file("wav", "pcm_s16le", STEREO, 8000))
    assert seconds(heard("pipe:take 1.mp3")) == seconds(heard(tmp_path / "pipe:take 1.mp3")) == 1


def mp3(rate=44100, channels=1, pitch=440, **options):
    samples = tone(rate, pitch=pitch)[:, None].repeat(channels, 1)
    return sound_file("mp3", "mp3", samples, rate, **options)


def damaged(data):
    middle = len(data) // 2
    return data[:middle] + b"\xff" * 300 + data[middle + 300 :]


BARE = {"id3v2_version": "0", "write_xing": "0"}
TAGGED = sound_file("wav", "pcm_s16le", tone(16000), 16000, title="RXunion")
PLAYABLE = {
    "ogg": (sound_file("ogg", "libopus", tone(48000), 48000), 1),
    "m4a": (sound_file("ipod", "aac", tone(48000), 48000), 1),
    "live-webm": (sound_file("webm", "libopus", tone(48000), 48000, live="1"), 1),
    "latin-1-wav": (TAGGED.replace(b"RXunion", b"R\xe9union"), 1),
    "latin-1-mp3": (mp3(id3v2_version="0") + b"TAGR\xe9union".ljust(127, b"\0") + b"\xff", 1),
    "joined-mp3": (mp3(title="part") * 2, 2),
    "padded-mp3": (mp3(**BARE) + bytes(2000), 1),
    "damaged-mp3": (damaged(mp3()), 1),
    "damaged-m4a": (damaged(sound_file("ipod", "aac", tone(48000), 48000)), 1),
    "chained-ogg": (b"".join(sound_file("ogg", "libopus", tone(48000), 48000) for _ in "ab"), 2),
    "cut-wav": (TAGGED[:-16001], 0.5),
    "streamed-wav": (TAGGED[:4] + b"\xff" * 4 + TAGGED[8:], 1),
    "cover-art": (with_cover_art(tone(44100), 44100), 1),
    "video": (video_file([quarters()] * 10, sound=("aac", tone(16000), 16000)), 1),
}


@pytest.mark.parametrize("name", PLAYABLE)
def test_what_a_player_plays_is_decoded(name):
    data, length = PLAYABLE[name]
    audio = heard(data)
    assert seconds(audio) == pytest.approx(length, abs=0.13)
    assert pitch_of(audio.samples, audio.sample_rate) == pytest.approx(440, abs=2)


def test_the_rate_and_channels_may_change_within_a_file():
    audio = heard(mp3(44100, 1, 440, **BARE) + mp3(22050, 2, 880, **BARE)).mono()
    rate = audio.sample_rate
    assert seconds(audio) == pytest.approx(2, abs=0.15)
    assert (pitch_of(audio.samples[:rate], rate), pitch_of(audio.samples[-rate:], rate)) == (
        440,
        880,
    )


def test_the_default_track_is_the_one_heard():
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        tracks = [add_sound(container, "flac", tone(8000, 1, pitch), 8000) for pitch in (300, 500)]
        tracks[1][0].disposition = Disposition.default
        for track in tracks:
            flush(container, *track)
    assert pitch_of(heard(file.getvalue()).samples, 8000) == 500


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.8), (1, 1, -1, -1), (1, -1, 1)])
def test_channels_in_opposite_phase_do_not_cancel(gains):
    audio = Audio(np.outer(tone(24000), gains), 24000)
    expected = tone(24000) * np.abs(gains).mean()
    np.testing.assert_allclose(audio.mono().samples, expected, atol=1e-5)
    np.testing.assert_allclose(
        np.frombuffer(encode_audio(audio, "pcm"), "<i2") / 2**15, expected, atol=1e-3
    )


@pytest.mark.parametrize(("form", "codec", "channels"), [("ac3", "ac3", 6), ("ipod", "aac", 8)])
def test_surround_sound_keeps_its_dialogue_and_loses_its_rumble(form, codec, channels):
    samples = np.zeros((48000, channels))
    samples[:, 2], samples[:, 3] = tone(48000) / 4, tone(48000, pitch=60)
    audio = heard(sound_file(form, codec, samples, 48000))
    assert audio.samples.shape[1] == channels
    assert pitch_of(audio.mono().samples, 48000) == 440


def test_no_samples_are_no_error():
    assert heard(Audio(np.zeros((0, 2), np.float32), 44100)).mono().samples.shape == (0,)
    assert heard(encode_audio(Audio([], 8000), "wav")).samples.shape == (0,)


def mostly_noise():
    data = sound_file("ipod", "aac", tone(48000), 48000)
    end = data.index(b"moov") - 4
    return data[:1500] + b"\xff" * (end - 1500) + data[end:]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (tone(16000), "not ndarray"),
        ("What is the time?", "no file 'What is the time"),
        (b"not sound", "cannot be decoded"),
        (b"", "cannot be decoded"),
        (mostly_noise(), "cannot be decoded"),
        (video_file([quarters()]), "holds no sound"),
        ((tone(16000), 10), "sample rate"),
        ((np.full(9, np.nan), 16000), "NaN"),
        ((np.zeros((2, 3, 4)), 16000), "shaped"),
        ((["a"], 16000), "array of numbers"),
        (([[0.0], []], 16000), "differ in size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_sound_is_an_invalid_request(source, words):
    with pytest.raises(InvalidRequest, match=words):
        heard(source)


def test_a_playlist_does_not_open_the_files_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(TAGGED)
    with pytest.raises(InvalidRequest, match="cannot be decoded"):
        heard(b"ffconcat version 1.0\nfile other.wav\n")
