"""Opens what a `FILE` argument names, and picks its reader by content, flags and name."""

from __future__ import annotations

import io
import os
import re
import shutil
import sys
import tempfile
from contextlib import ExitStack
from typing import BinaryIO

from orchestrator.batch.prompts.base import (
    Prompt,
    PromptSource,
    ReadItems,
    catch_bad_row,
    check_length,
)
from orchestrator.batch.prompts.delimited import looks_like_table, read_delimited
from orchestrator.batch.prompts.encoding import BYTE_ORDER_MARKS, check_decoded
from orchestrator.batch.prompts.json_files import looks_like_json, read_json
from orchestrator.batch.prompts.text import TextFile
from orchestrator.batch.prompts.workbooks import read_workbook
from orchestrator.errors import ConfigError

# For a file whose content is not recognized. It is still a prompt, which a stage may refuse.
_MEDIA = {
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aiff"), "audio"),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"), "image"),
    **dict.fromkeys((".mp4", ".mov", ".mkv", ".webm", ".avi"), "video"),
}
# A file like these was most likely given by mistake.
_SOURCE_CODE = (".yaml", ".yml", ".toml", ".py", ".md", ".html", ".xml")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08]")
_JSON, _TABLES, _WORKBOOKS = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".xlsx", ".xlsm")
_ZIP = b"PK\x03\x04"
# FFmpeg would take the byte-order mark of UTF-16 for the start of an MP3 frame.
_NOT_MEDIA = (_ZIP, *BYTE_ORDER_MARKS)
_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an old Excel file, or one with a password. Save it as a plain .xlsx",
    b"{\\rtf": "rich text. Save it as plain text",
    b"%PDF-": "a PDF. Save the prompts as plain text",
    b"\x1f\x8b": "packed with gzip. Unpack it, or pipe it in: zcat FILE | omni-run PIPELINE -",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file with: git lfs pull",
}


def read_source(name: str, source: PromptSource, *, as_text: bool) -> ReadItems:
    """With `as_text`, each line is a prompt, whatever the file looks like."""
    suffix = os.path.splitext(name)[1].lower()
    if name == "-" and sys.stdin is None:
        raise ConfigError("Standard input is closed. Give a FILE or -p TEXT.")
    try:
        if name != "-" and os.path.isdir(name) and not as_text:
            yield from _read_folder(source)
            return
        with ExitStack() as stack:
            file = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
            is_pipe = name == "-" or not file.seekable()
            if is_pipe:  # Readers go through a file more than once.
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            if not as_text and (kind := _media_kind(file, name)):
                if is_pipe:
                    raise ConfigError(f"{source.name} holds {kind}. Save it, and name the file.")
                yield 1, _media_prompt(kind, name)
                return
            yield from (
                _read_text(TextFile(file, source)) if as_text else _read_file(file, source, suffix)
            )
    except FileNotFoundError:
        hint = " To give a prompt as text, put -p before it." if " " in name or not suffix else ""
        raise ConfigError(f"There is no prompt file {name!r}.{hint}") from None
    except OSError as error:
        raise ConfigError(f"{source.name} cannot be read: {error.strerror or error}.") from None


def _read_file(file: BinaryIO, source: PromptSource, suffix: str) -> ReadItems:
    start = file.read(32)
    for mark, problem in _UNSUPPORTED.items():
        if start.startswith(mark):
            raise ConfigError(f"{source.name} is {problem}.")
    if start.startswith(_ZIP):
        return read_workbook(file, source)
    options = source.options
    if options.separator is not None:
        suffix = ".csv"
    elif suffix in _WORKBOOKS:
        return read_workbook(file, source)
    elif suffix in _SOURCE_CODE and options.prompt_column is None:
        raise ConfigError(
            f"{source.name}: {suffix} files are not prompt files. Give text, JSON, a table or "
            "media; or --txt-prompts FILE to read each line as a prompt."
        )
    elif suffix not in (".txt", *_JSON, *_TABLES):
        suffix = ""
    text = TextFile(file, source)
    if suffix in _JSON or (not suffix and looks_like_json(text)):
        return read_json(text)
    if suffix in _TABLES or looks_like_table(text, called_text=bool(suffix)):
        return read_delimited(text, tabs_first=suffix in (".tsv", ".txt"))
    return _read_text(text)


def _read_text(file: TextFile) -> ReadItems:
    def read_line(line: str) -> Prompt:
        check_decoded(line)
        check_length(line)
        return Prompt(line)

    return ((number, catch_bad_row(read_line, line)) for number, line in file.filled_lines())


def _read_folder(source: PromptSource) -> ReadItems:
    names = sorted(name for name in os.listdir(source.name) if not name.startswith("."))
    skipped = []
    for name in names:
        path = os.path.join(source.name, name)
        kind = None
        if os.path.isfile(path):
            with open(path, "rb") if os.access(path, os.R_OK) else io.BytesIO() as file:
                kind = _media_kind(file, name)
        if kind:
            yield 1, _media_prompt(kind, path)
        else:
            skipped.append(name)
    if len(skipped) == len(names):
        raise ConfigError(
            f"The folder {source.name} holds no audio, image or video files. Name a prompt file."
        )
    if skipped:
        source.notice(
            f"skipped {len(skipped)} that are not audio, image or video, such as {skipped[0]!r}."
        )


def _media_kind(file: BinaryIO, name: str) -> str | None:
    """The kind of media in the file, if any. The file is left at its start."""
    by_name = _MEDIA.get(os.path.splitext(name)[1].lower())
    head, held = file.read(4096), []
    if _CONTROL_BYTE.search(head) and not head.startswith(_NOT_MEDIA):
        from orchestrator.media.probe import kinds_in  # Text needs neither FFmpeg nor Pillow.

        held = kinds_in(file)
    file.seek(0)
    return held[0] if held else by_name


def _media_prompt(kind: str, path: str) -> Prompt:
    return Prompt({"multi_modal_data": {kind: os.path.abspath(path)}})
