"""Tells what a file holds from its content. A name or a media type may be missing or wrong."""

from __future__ import annotations

from contextlib import suppress
from typing import BinaryIO

from orchestrator.errors import InvalidRequest
from orchestrator.media.containers import main_track, open_container
from orchestrator.media.heic import is_heic
from orchestrator.media.images import is_image


def kinds_in(file: BinaryIO) -> list[str]:
    """The kinds of media in the file: none, an image, or video and audio in that order."""
    if is_image(file) or is_heic(file):  # FFmpeg would show a photo's tiles as video tracks.
        return ["image"]
    with suppress(InvalidRequest), open_container(file, "") as container:
        tracks = {kind: main_track(container, kind) for kind in ("video", "audio")}
        # FFmpeg guesses at a format for almost any bytes, but then finds no pixel or sample format.
        return [
            kind for kind, track in tracks.items() if track and track.codec_context and track.format
        ]
    return []
