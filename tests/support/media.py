"""Makes small media files, as cameras, browsers and encoders write them."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

RED, GREEN, BLUE, WHITE = (200, 30, 30), (30, 200, 30), (30, 30, 200), (255, 255, 255)


def tone(rate, seconds=1.0, pitch=440):
    times = np.arange(round(rate * seconds)) / rate
    return (0.5 * np.sin(2 * np.pi * pitch * times)).astype(np.float32)


def pitch_of(samples, rate):
    return int(np.abs(np.fft.rfft(samples, rate)).argmax())


def quarters(height=32, width=64):
    """A colour in each corner, so that every turn and mirror image differs."""
    corners = np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8)
    return corners.repeat(height // 2, 0).repeat(width // 2, 1)


def assert_looks_like(found, expected, within=6):
    """Compare images, ignoring the worst fifth of the pixels, since lossy codecs blur edges."""
    found, expected = np.asarray(found, int), np.asarray(expected, int)
    assert found.shape == expected.shape
    assert np.percentile(np.abs(found - expected).max(-1), 80) <= within


def image_file(image, form="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, form, **options
    )
    return file.getvalue()


def add_sound(container, codec, samples, rate, start=0, **options):
    """Adds a track, and returns it with the frame for `flush`."""
    samples = np.asarray(samples, np.float32).reshape(len(samples), -1)
    layout = f"{samples.shape[1]}c"
    track = container.add_stream(codec, rate=rate, layout=layout, **options)
    frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="flt", layout=layout)
    frame.sample_rate, frame.pts, frame.time_base = rate, start, Fraction(1, rate)
    return track, frame


def flush(container, track, frame):
    container.mux(track.encode(frame) + track.encode(None))


def sound_file(form, codec, samples, rate, title=None, **options):
    file = io.BytesIO()
    with av.open(file, "w", form, options=options) as container:
        if title:
            container.metadata["title"] = title
        flush(container, *add_sound(container, codec, samples, rate))
    return file.getvalue()


def video_file(frames, *, form="mp4", codec="libx264", times=None, sound=None, adjust=None):
    """10 frames a second, or at `times` in milliseconds. `adjust` gets the track to change it."""
    file = io.BytesIO()
    with av.open(file, "w", form) as container:
        track = container.add_stream(codec, rate=10)
        track.height, track.width, _ = frames[0].shape
        track.pix_fmt, track.codec_context.time_base = "yuv420p", Fraction(1, 1000)
        if adjust:
            adjust(track)
        sound = sound and add_sound(container, *sound)
        context = track.codec_context
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
                format=track.pix_fmt,
                dst_colorspace="ITU709" if context.colorspace == 1 or track.width >= 1280 else None,
                dst_color_range=context.color_range,
            )
            frame.pts, frame.time_base = times[index] if times else 100 * index, Fraction(1, 1000)
            container.mux(track.encode(frame))
        container.mux(track.encode(None))
        if sound:
            flush(container, *sound)
    return file.getvalue()


def with_cover_art(samples, rate):
    """An MP3 whose ID3 tag holds a picture, which FFmpeg lists as a video track."""
    body = b"\0image/png\0\3\0" + image_file(quarters())
    tag = b"APIC" + len(body).to_bytes(4, "big") + b"\0\0" + body
    size = bytes(len(tag) >> shift & 127 for shift in (21, 14, 7, 0))
    return b"ID3\3\0\0" + size + tag + sound_file("mp3", "mp3", samples, rate, id3v2_version="0")
