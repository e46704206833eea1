"""Decodes video into the frames that a player shows, at a constant frame rate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image, ImageOps, ImageSequence

from orchestrator.errors import InvalidRequest
from orchestrator.media import audio, images
from orchestrator.media.containers import frames_of, main_track, open_container
from orchestrator.media.files import DecodeBudget
from orchestrator.wire.values import Video

_MAX_FRAMES = 100_000  # Tiny frames take little memory, but each takes time.
_USUAL_FPS = 25.0  # FFmpeg's, for a file that gives no timing.
_UNSPECIFIED = 2  # FFmpeg's AVCOL_SPC_UNSPECIFIED.
_ANIMATION_WORKING_BYTES = 24  # For each pixel, while Pillow lays one frame over the last.
_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


def from_value(source: Any, name: str) -> Video:
    """A video from a `Video`, `(frames, fps)` or vLLM's `(frames, {"fps": fps})`."""
    if isinstance(source, tuple | list) and len(source) == 2:
        frames, fps = source
        try:
            source = Video(frames, fps.get("fps", 0) if isinstance(fps, Mapping) else fps)
        except ValueError as error:
            raise InvalidRequest(f"{name}: {error}") from None
    if not isinstance(source, Video):
        raise InvalidRequest(
            f"{name} must be a Video, (frames, fps), or a file's path, bytes or data: URL, "
            f"not {type(source).__name__}"
        )
    return source


def read(file: BinaryIO, name: str, budget: DecodeBudget) -> Video:
    if images.is_image(file):
        return _read_animation(file, name, budget)
    error_text = f"{name} cannot be decoded as video. Give MP4, MOV or WebM, up to 8K."
    with open_container(file, error_text) as container:
        if (track := main_track(container, "video")) is None:
            raise InvalidRequest(f"{name} holds no video.")
        if not track.codec_context:
            raise InvalidRequest(error_text)
        times: list[float | None] = []
        for packet in container.demux(track):  # Far quicker than decoding, so it can refuse early.
            if packet.size and not packet.is_discard:
                times.append(None if packet.pts is None else float(packet.pts * track.time_base))
                _reserve(budget, len(times), track.width * track.height, name)
        stated = float(track.average_rate or track.guessed_rate or _USUAL_FPS)
        known = sorted({time for time in times if time is not None})
        is_timed = len(known) == len(times)  # Timestamps may be missing, or repeat after a join.
        fps, is_constant = _frame_rate(known if is_timed else [], stated)
    start_s = known[0] if known else 0.0
    with open_container(file, error_text) as container:
        track, scaler = main_track(container, "video"), VideoReformatter()
        timed = (
            (
                None if is_constant or frame.time is None else frame.time - start_s,
                _as_displayed(frame, float(track.sample_aspect_ratio or 1), scaler, budget),
            )
            for frame in frames_of(container, track, error_text)
        )
        frames = _stack(timed, fps, budget, name)
    return Video(frames, fps, audio.read_track(file, name, budget, start_s=start_s))


def _read_animation(file: BinaryIO, name: str, budget: DecodeBudget) -> Video:
    """A GIF, or an animated PNG or WebP. A still image gives one frame."""
    with images.open_image(file, name) as image:
        budget.charge(image.width * image.height * _ANIMATION_WORKING_BYTES)
        times = [0.0]
        for frame in ImageSequence.Iterator(image):
            _reserve(budget, len(times), frame.width * frame.height, name)
            frame.load()  # WebP tells a frame's duration only then.
            milliseconds = frame.info.get("duration", 0)
            times.append(times[-1] + (milliseconds if milliseconds > 10 else 100) / 1000)
        fps, is_constant = _frame_rate(times, 1 / times[1])

        def timed() -> Iterator[tuple[float | None, Any]]:
            for time, frame in zip(times, ImageSequence.Iterator(image), strict=False):
                pixels = np.asarray(images.as_displayed(frame, name))
                yield None if is_constant else time, pixels
            if round(times[-1] * fps) - 1 > round(times[-2] * fps) and not is_constant:
                yield times[-1] - 1 / fps, pixels  # The last frame lingers.

        return Video(_stack(timed(), fps, budget, name), fps)


def _reserve(budget: DecodeBudget, frames: int, pixels_each: int, name: str) -> None:
    if frames > _MAX_FRAMES:
        raise InvalidRequest(f"{name} has over {_MAX_FRAMES:,} frames. Cut it into parts.")
    budget.reserve(frames * pixels_each * 3)


def _frame_rate(times: list[float], stated: float) -> tuple[float, bool]:
    """The rate at which to show frames with these timestamps, and whether they keep to it.

    A screen recording or a GIF holds some frames for longer. It gets its usual rate.
    """
    if len(times) < 2:
        return stated, True
    offsets = np.subtract(times, times[0])
    for fps in (stated, (len(times) - 1) / offsets[-1]):
        if np.abs(offsets * fps - np.arange(len(times))).max() < 0.75:
            return float(fps), True
    return round(float(1 / np.median(np.diff(offsets))), 3) or stated, False


def _stack(
    timed: Iterable[tuple[float | None, Any]], fps: float, budget: DecodeBudget, name: str
) -> Any:
    """One array of frames. A frame with a time is put there, and the one before it is repeated."""
    data = bytearray()  # It grows in place, where stacking a list of arrays would take twice this.
    shape, last, count = None, b"", 0
    for time, pixels in timed:
        shape = shape or pixels.shape
        if pixels.shape != shape:  # The size changed midway, as in the recording of a call.
            pixels = np.asarray(ImageOps.pad(Image.fromarray(pixels), (shape[1], shape[0])))
        index = count if time is None or not count else max(round(time * fps), count - 1)
        _reserve(budget, index + 1, shape[0] * shape[1], name)
        for _ in range(index - count):
            data += last
        last, count = pixels.tobytes(), index + 1
        data[index * len(last) :] = last
    if shape is None:
        raise InvalidRequest(f"{name} has no frames.")
    return np.frombuffer(data, np.uint8).reshape(count, *shape)


def _as_displayed(frame: Any, pixel_aspect: float, scaler: Any, budget: DecodeBudget) -> Any:
    """The frame as RGB with square pixels, rotated and mirrored as its display matrix says."""
    width = max(round(frame.width * pixel_aspect), 1)
    budget.reserve(width * frame.height * 3)
    colour: dict[str, Any] = {}
    if frame.colorspace == _UNSPECIFIED and (frame.width >= 1280 or frame.height > 576):
        colour["src_colorspace"] = "ITU709"  # Players assume it for HD, and FFmpeg does not.
    if frame.color_trc in _HDR:
        colour |= {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
    rgb = scaler.reformat(frame, width, format="rgb24", src_color_range=frame.color_range, **colour)
    pixels = rgb.to_ndarray()
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # The matrix moves the pixel at (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
