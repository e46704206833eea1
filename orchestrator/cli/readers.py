"""A reader for each kind of prompt file. To add a format, add its suffix to `_FORMATS`."""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, BinaryIO

from orchestrator.cli.prompt_objects import BadRow, Prompt, RowReader
from orchestrator.cli.text_files import read_lines
from orchestrator.errors import ConfigError

_MEDIA = {
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aiff"), "audio"),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"), "image"),
}
_NOT_YET = (".json", ".csv", ".tsv", ".xlsx")
_MAX_DEPTH = 64
_LIKE_JSON = re.compile(r'\s*(\[?\s*\{\s*"|[\[{]\s*$)')

Found = Iterator[Prompt | str]  # Each prompt, or in its place what is wrong with it.


@dataclass
class Source:
    name: str
    folder: str  # Where its media paths start from.
    column: str | None
    has_columns: bool = False


def open_source(name: str, column: str | None) -> tuple[Source, Found]:
    if name == "-":
        source = Source("standard input", os.getcwd(), column)
    else:
        source = Source(name, os.path.dirname(os.path.abspath(name)), column)
    return source, _read(name, source)


def _read(name: str, source: Source) -> Found:
    suffix = os.path.splitext(name)[1].lower()
    try:
        if name != "-" and os.path.isdir(name):
            yield from _read_folder(name)
            return
        with ExitStack() as stack:
            file = _stdin() if name == "-" else stack.enter_context(open(name, "rb"))
            if suffix in _MEDIA:
                yield _media_prompt(name)
                return
            reader = _reader(name, suffix)
            if name == "-" or not file.seekable():  # Telling the encoding takes a pass of its own.
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            yield from reader(file, source)
    except FileNotFoundError:
        hint = " To give a prompt as text, put -p before it." if " " in name or not suffix else ""
        raise ConfigError(f"There is no prompt file {name!r}.{hint}") from None
    except OSError as error:
        raise ConfigError(f"{source.name} cannot be read: {error.strerror}.") from None


def _stdin() -> BinaryIO:
    if sys.stdin is None:
        raise ConfigError("Standard input is closed. Give a FILE or -p TEXT.")
    return sys.stdin.buffer


def _reader(name: str, suffix: str) -> Callable[[BinaryIO, Source], Found]:
    if suffix in _FORMATS:
        return _FORMATS[suffix]
    problem = "are not supported yet" if suffix in _NOT_YET else "are not prompt files"
    raise ConfigError(
        f"{name}: {suffix} files {problem}. Give .txt (a prompt on each line), "
        '.jsonl (an object such as {"prompt": "Hi"} on each line), audio or images.'
    )


def _read_text(file: BinaryIO, source: Source) -> Found:
    return (Prompt(line) for _, line in read_lines(file, source.name))


def _read_json_lines(file: BinaryIO, source: Source) -> Found:
    return _json_rows(read_lines(file, source.name), source)


def _read_either(file: BinaryIO, source: Source) -> Found:
    """With no suffix to go by, the first lines tell JSON Lines from text."""
    lines = read_lines(file, source.name)
    head = list(islice(lines, 5))
    if any(_LIKE_JSON.match(line) for _, line in head):
        return _json_rows(chain(head, lines), source)
    return (Prompt(line) for _, line in chain(head, lines))


def _json_rows(lines: Iterator[tuple[int, str]], source: Source) -> Found:
    source.has_columns = True
    rows = RowReader(source.name, source.folder, source.column)
    for number, line in lines:
        if number == 1 and line.strip() in ("[", "{"):
            raise ConfigError(
                f"{source.name} is one JSON document, which is not supported yet. "
                "Save it as JSON Lines: one whole object on each line."
            )
        try:
            yield rows.read(_parse(line))
        except BadRow as problem:
            yield f"{source.name}:{number}: {problem}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise BadRow(f"{key!r} is given twice. Remove one")
            seen.add(key)
    return found


_decode = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False).decode


def _parse(line: str) -> Any:
    try:
        row = _decode(line)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise BadRow(f"not JSON ({reason}). Put one whole object on each line") from None
    except (ValueError, RecursionError):
        raise BadRow("a number is too long, or the nesting too deep") from None
    if line.count("[") + line.count("{") > _MAX_DEPTH and _deeper_than(_MAX_DEPTH, row):
        raise BadRow(f"it is nested more than {_MAX_DEPTH} levels deep. Flatten it")
    return row


def _deeper_than(depth: int, value: Any) -> bool:
    if not isinstance(value, list | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_deeper_than(depth - 1, item) for item in items)


def _read_folder(folder: str) -> Found:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    skipped = []
    for name in names:
        path = os.path.join(folder, name)
        if os.path.splitext(name)[1].lower() in _MEDIA and os.path.isfile(path):
            yield _media_prompt(path)
        else:
            skipped.append(name)
    if len(skipped) == len(names):
        raise ConfigError(f"The folder {folder} holds no audio or image files. Name a prompt file.")
    if skipped:
        notice = "%s: skipped %d that are not audio or image files, such as %r."
        logging.getLogger("omni_run").warning(notice, folder, len(skipped), skipped[0])


def _media_prompt(path: str) -> Prompt:
    kind = _MEDIA[os.path.splitext(path)[1].lower()]
    return Prompt({"multi_modal_data": {kind: os.path.abspath(path)}})


_FORMATS: dict[str, Callable[[BinaryIO, Source], Found]] = {
    ".txt": _read_text,
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    "": _read_either,
}
