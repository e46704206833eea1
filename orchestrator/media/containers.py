"""Reads the tracks of sound and video files with FFmpeg, as leniently as a player does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import av
from av.stream import Disposition

from orchestrator.errors import InvalidRequest

_OPTIONS = {
    # Playlists and the like are left out: they make FFmpeg open whatever they name.
    "format_whitelist": "wav,w64,aiff,au,caf,flac,mp3,ogg,aac,ac3,eac3,amr,wv,nistsphere,"
    "mov,matroska,asf,avi,flv,mpeg,mpegts,mpegvideo",
    "protocol_whitelist": "none",
    # FFmpeg decodes a frame of every track as it opens a file, cover art included.
    "max_pixels": str(8192 * 4352),
}


class _UnnamedFile:
    """A file without its name, whose suffix would sway FFmpeg's guess at the format."""

    def __init__(self, file: BinaryIO) -> None:
        self.read, self.tell, self._seek = file.read, file.tell, file.seek

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._seek(offset, whence)
        except (OSError, ValueError):  # FFmpeg looks for tags before the start of a short file.
            return -1


@contextmanager
def open_container(file: BinaryIO, error_text: str) -> Iterator[Any]:
    """The file from its start. If FFmpeg fails on it, `InvalidRequest(error_text)` is raised."""
    file.seek(0)
    unnamed: Any = _UnnamedFile(file)
    try:
        with av.open(unnamed, "r", options=dict(_OPTIONS), metadata_errors="ignore") as container:
            yield container
    except av.FFmpegError:
        raise InvalidRequest(error_text) from None


def main_track(container: Any, kind: str) -> Any:
    """The "audio" or "video" track that a player would choose, or None. Cover art is no video."""
    tracks = [
        track
        for track in container.streams
        if track.type == kind and not track.disposition & Disposition.attached_pic
    ]
    return min(
        tracks,
        key=lambda track: (not track.codec_context, not track.disposition & Disposition.default),
        default=None,
    )


def frames_of(container: Any, track: Any, error_text: str) -> Iterator[Any]:
    """A track's frames. Damaged packets are skipped, unless they are most of the track."""
    if not track.codec_context:
        raise InvalidRequest(error_text)
    track.codec_context.options = {"max_pixels": _OPTIONS["max_pixels"]}
    good = damaged = 0
    for packet in container.demux(track):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            damaged += 1
        else:
            good += len(frames)
            yield from frames
    if damaged > good:
        raise InvalidRequest(error_text)
