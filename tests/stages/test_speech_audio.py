"""Cutting sound into windows."""

import numpy as np
import pytest

from omni_run_stages.speech.windows import Windows
from orchestrator import InvalidRequest


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate).astype(np.float32)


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
