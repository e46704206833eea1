"""A session's video segments as one fragmented MP4. Encoding blocks.

The frames are the clock. After each segment the sound is as long as all the frames so far, to the
sample, so no error adds up. One AAC encoder runs through all segments: its priming comes once,
before time zero, and is left out.
"""

from __future__ import annotations

import io
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from numpy.typing import NDArray

from orchestrator.media import encoding
from orchestrator.server.sessions.fragments import Sample, fragment, length_prefixed
from orchestrator.wire.values import Audio, Video

RATE = 48000
_VIDEO, _SOUND = 1, 2  # The tracks.
_MUXER = {"movflags": "empty_moov+default_base_moof+frag_custom+skip_trailer", "flush_packets": "1"}
# With no lookahead and no B-frames, each frame gives its packet at once.
_H264 = {"tune": "zerolatency", "preset": "veryfast", "forced-idr": "1"}
_H264["x264-params"] = "colormatrix=smpte170m"  # What the conversion from RGB uses.
_SECONDS_IN_FRAGMENT = 1


class VideoStreamEncoder:
    """The stream always has a sound track, since a player can't be given one midway."""

    def __init__(self, first: Video) -> None:
        self._geometry = _geometry(first)
        self._fps = encoding.frame_rate(first)
        self._frames = self._samples = self._fragments = 0
        file = io.BytesIO()
        with av.open(file, "w", "mp4", options=_MUXER) as container:
            pictures = encoding.add_h264(container, first, _H264)
            pictures.codec_context.thread_count = 2
            sound = container.add_stream("aac", rate=RATE, layout="stereo")
            container.start_encoding()
            self._ticks = int(1 / (self._fps * pictures.time_base))  # In a frame.
            self._h264, self._aac = pictures.codec_context, sound.codec_context
            self.header = file.getvalue()
        profile = self.header.partition(b"avcC")[2][1:4].hex()
        self.media_type = f'video/mp4; codecs="avc1.{profile}, mp4a.40.2"'

    @property
    def seconds(self) -> float:
        return float(self._frames / self._fps)

    def fits(self, video: Video) -> bool:
        return _geometry(video) == self._geometry

    def add(self, video: Video, overlap: int = 0) -> bytes:
        """The fragments for all but the first `overlap` frames. The sound is cut or padded."""
        frames, parts = video.frames[overlap:], []
        sound = _stereo(video.audio)[:, self._sample_at(overlap) :]
        step = max(1, round(self._fps * _SECONDS_IN_FRAGMENT))
        for at in range(0, len(frames), step):
            parts.append(self._pictures(frames[at : at + step]))
            count = self._sample_at(self._frames) - self._samples
            piece, sound = sound[:, :count], sound[:, count:]
            if count:
                parts.append(self._sound(np.pad(piece, ((0, 0), (0, count - piece.shape[1])))))
        return b"".join(parts)

    def finish(self) -> bytes:
        """The last few hundredths of a second of sound, which the encoder holds back."""
        return self._sound_fragment(self._aac.encode(None))

    def _sample_at(self, frame: int) -> int:
        return round(frame * RATE / self._fps)

    def _pictures(self, frames: NDArray[np.uint8]) -> bytes:
        start, samples = self._frames * self._ticks, list[Sample]()
        for pixels in frames:
            frame = encoding.picture_frame(pixels)
            frame.pts, frame.time_base = self._frames, 1 / self._fps
            frame.pict_type = PictureType.NONE if samples else PictureType.I
            self._frames += 1
            (packet,) = self._h264.encode(frame)
            samples.append(Sample(length_prefixed(bytes(packet)), self._ticks, packet.is_keyframe))
        return self._fragment(_VIDEO, start, samples)

    def _sound(self, planes: NDArray[np.float32]) -> bytes:
        frame = encoding.sound_frame(planes, RATE, self._samples)
        self._samples += frame.samples
        return self._sound_fragment(self._aac.encode(frame))

    def _sound_fragment(self, packets: list[Any]) -> bytes:
        packets = [each for each in packets if 0 <= each.pts < self._samples]
        if not packets:
            return b""
        whole = self._aac.frame_size
        samples = [Sample(bytes(each), min(whole, self._samples - each.pts)) for each in packets]
        return self._fragment(_SOUND, packets[0].pts, samples)

    def _fragment(self, track: int, start: int, samples: list[Sample]) -> bytes:
        self._fragments += 1
        return fragment(self._fragments, track, start, samples)


def _geometry(video: Video) -> tuple[int, int, Fraction]:
    _, height, width, _ = video.frames.shape
    return height, width, encoding.frame_rate(video)


def _stereo(audio: Audio | None) -> NDArray[np.float32]:
    """Two planes at `RATE`."""
    if audio is None or not audio.samples.size:
        return np.zeros((2, 0), np.float32)
    is_stereo = encoding.channels_of(audio) == 2
    planes = (
        encoding.planes_of(audio)
        if is_stereo
        else encoding.planes_of(audio.mono()).repeat(2, axis=0)
    )
    frame = encoding.sound_frame(planes, audio.sample_rate)
    resampler = av.AudioResampler("fltp", "stereo", RATE)
    parts = [each.to_ndarray() for each in (*resampler.resample(frame), *resampler.resample(None))]
    return np.concatenate([planes[:, :0], *parts], axis=1, dtype=np.float32)
