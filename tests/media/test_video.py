"""Video is read as a player shows it."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from orchestrator import InvalidRequest, Video, decode_media, encode_media
from support.media import assert_looks_like, image_file, quarters, tone, video_file, with_cover_art


def watched(source):
    return decode_media("video", source)


def greys(*levels):
    return [np.full((16, 16, 3), level, np.uint8) for level in levels]


def levels_of(video):
    return [round(frame.mean() / 50) * 50 for frame in video.frames]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_it_is_turned_and_mirrored_as_the_file_says(turns, mirrored):
    data = video_file(
        [quarters()] * 2,
        adjust=lambda track: track.set_display_rotation(90 * turns, hflip=mirrored),
    )
    shown = np.rot90(quarters(), turns)
    assert_looks_like(watched(data).frames[1], shown[:, ::-1] if mirrored else shown)


def tagged(**tags):
    def adjust(track):
        for name, value in tags.items():
            setattr(track.codec_context, name, value)

    return adjust


def test_anamorphic_pixels_become_square():
    data = video_file([quarters(64, 64)], adjust=tagged(sample_aspect_ratio=Fraction(2)))
    assert_looks_like(watched(data).frames[0], quarters(64, 128))


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (quarters(), {"adjust": tagged(color_range=2, colorspace=1)}),
        (quarters(), {"adjust": tagged(color_range=2), "codec": "libvpx-vp9", "form": "webm"}),
        (quarters(), {"adjust": tagged(colorspace=1, pix_fmt="yuv420p10le")}),
        (quarters(720, 1280), {}),
    ],
    ids=["full-range", "full-range-vp9", "10-bit", "untagged-hd"],
)
def test_colours_are_read_by_the_files_range_and_matrix(pixels, options):
    assert_looks_like(watched(video_file([pixels], **options)).frames[0], pixels)


def test_hd_that_we_save_keeps_its_colours():
    pixels = quarters(720, 1280)
    assert_looks_like(watched(encode_media(Video([pixels], 1))).frames[0], pixels)


def test_hdr_is_not_washed_out():
    """In PQ, white paper is 58% of the signal's range, which reads as grey unless it is mapped."""
    hdr = tagged(color_trc=16, color_primaries=9, colorspace=9, pix_fmt="yuv420p10le")
    black, paper = watched(video_file(greys(0, 148), adjust=hdr)).frames
    assert black.mean() < 10 and paper.mean() > 170


@pytest.mark.parametrize(
    ("form", "codec"), [("mp4", "libx264"), ("webm", "libvpx"), ("mpegts", "libx264")]
)
def test_a_steady_video_keeps_each_frame_and_a_varying_one_keeps_time(form, codec):
    frames = greys(0, 50, 100, 150, 200)
    steady = watched(video_file(frames, form=form, codec=codec))
    assert (levels_of(steady), steady.fps) == ([0, 50, 100, 150, 200], 10)
    varying = watched(video_file(frames, form=form, codec=codec, times=[0, 100, 200, 600, 700]))
    assert (levels_of(varying), varying.fps) == ([0, 50, 100, 100, 100, 100, 150, 200], 10)


@pytest.mark.parametrize("form", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_a_video_or_its_first_picture(form):
    first, *rest = map(Image.fromarray, greys(50, 100, 150, 200, 250))
    data = image_file(
        first, form, save_all=True, append_images=rest, duration=[50, 50, 50, 150, 100]
    )
    video = watched(data)
    assert (levels_of(video), video.fps) == ([50, 100, 150, 200, 200, 200, 250, 250], 20)
    assert_looks_like(decode_media("image", data), first)


def test_sound_that_starts_late_stays_in_step():
    sound = ("flac", tone(8000, 0.5), 8000, 4000)
    audio = watched(video_file(greys(0) * 10, form="matroska", sound=sound)).audio
    np.testing.assert_allclose(audio.samples, [*np.zeros(4000), *tone(8000, 0.5)], atol=1e-3)


def test_the_size_may_change_within_a_file():
    parts = [(quarters(), [0, 100]), (quarters(64, 128), [200, 300])]
    video = watched(b"".join(video_file([each] * 2, form="mpegts", times=at) for each, at in parts))
    assert len(video.frames) == 4
    assert_looks_like(video.frames[3], quarters())


def test_frames_with_their_rate_are_a_video():
    frames = np.stack(greys(0, 50))
    assert watched((frames, 8)) == watched((frames, {"fps": 8})) == Video(frames, 8)
    with pytest.raises(InvalidRequest, match=r"\(frames, fps\)"):
        watched(frames)


def test_cover_art_is_no_video():
    with pytest.raises(InvalidRequest, match="holds no video"):
        watched(with_cover_art(tone(44100), 44100))
