"""Segments as one fragmented MP4, read back by FFmpeg."""

import numpy as np
import pytest
from live_stages import segment

from orchestrator import Audio, Video
from orchestrator.server.sessions.video_stream import RATE, VideoStreamEncoder
from support.live import decode


@pytest.mark.parametrize("fps", [16, 30000 / 1001])
def test_sound_keeps_to_its_frames_over_many_steps_and_through_silent_ones(fps):
    rates = [44100, None, 22050, 48000, 16000]
    movie, made, beeps = VideoStreamEncoder(segment(0, 9, fps)), 0, []
    data = movie.header
    for step in range(100):
        overlap, rate = 5 if step else 0, rates[step % len(rates)]
        data += movie.add(segment(made - overlap, 9, fps, rate, beep_at=overlap + 2), overlap)
        beeps += [(made + 2) / fps] if rate else []
        made += 9 - overlap
    frames, sound = decode(data + movie.finish())

    times, shades = zip(*frames, strict=True)
    assert times == pytest.approx([at / fps for at in range(made)])
    assert shades == pytest.approx([at * 8 % 256 for at in range(made)], abs=3)
    assert movie.seconds == pytest.approx(made / fps)
    assert 0 <= len(sound) - round(movie.seconds * RATE) < 1024
    loud = np.flatnonzero(abs(sound) > 0.4)
    onsets = loud[np.diff(loud, prepend=-RATE) > RATE // 50] / RATE
    assert list(onsets) == pytest.approx(beeps, abs=0.001)


def test_a_steps_frames_do_not_wait_for_the_next_and_the_overlaps_sound_is_cut():
    movie = VideoStreamEncoder(segment(0, 40, 16))
    data = movie.header + movie.add(segment(0, 40, 16))
    frames, sound = decode(data)
    assert len(frames) == 40 and 2.5 - len(sound) / RATE < 0.07
    frames, sound = decode(data + movie.add(segment(35, 9, 16, 24000, beep_at=4), 5))
    assert len(frames) == 44 and abs(sound).max() < 0.01


@pytest.mark.parametrize("shape", [(3,), (100_000,), (8000, 2), (8000, 6), (0,)])
def test_odd_sizes_and_any_sound_fit_the_frames(shape):
    samples = np.full(shape, np.nan, np.float32)
    video = Video(segment(0, 4, 8, size=(17, 33)).frames, 8, Audio(samples, 8000))
    movie = VideoStreamEncoder(video)
    frames, sound = decode(movie.header + movie.add(video) + movie.add(video) + movie.finish())
    assert len(frames) == 8 and 0 <= len(sound) - RATE < 1024
