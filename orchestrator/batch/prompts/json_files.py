"""Reads JSON Lines and JSON documents. The content says which a file is, not its suffix."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from orchestrator.batch.prompts.base import (
    INPUT_KEYS,
    BadRow,
    PromptSource,
    ReadItems,
    catch_bad_row,
)
from orchestrator.batch.prompts.encoding import check_decoded
from orchestrator.batch.prompts.json_scanner import JsonScanner
from orchestrator.batch.prompts.rows import KNOWN_KEYS, USUAL_COLUMNS, RowReader, canonical
from orchestrator.batch.prompts.text import TextFile
from orchestrator.batch.prompts.values import json_reason, parse_json
from orchestrator.errors import ConfigError

_LIKE_JSON = re.compile(r'\s*(\[?\s*\{\s*"|\[\s*".*["\],]\s*$|[\[{]\s*$)')
_LIST_KEYS = ("prompts", "data", "items", "rows", "records", "examples", "instances", "requests")

_Rows = Iterator[tuple[int, Any]]  # A line's number, and its value or a `BadRow`.


def looks_like_json(file: TextFile) -> bool:
    return any(_LIKE_JSON.match(line[:4096] + line[4096:][-1:]) for line in file.head(5))


def read_json(file: TextFile) -> ReadItems:
    rows = RowReader(file.source, file.source.options.prompt_column)
    lines = ((number, _parsed(line)) for number, line in file.filled_lines())
    for number, row in _document(file) if _is_document(file) else lines:
        yield number, row if isinstance(row, BadRow) else catch_bad_row(rows.read, row)


def _is_document(file: TextFile) -> bool:
    starts = (line.strip() for line in file.head(9))
    lines = [line for line in starts if not line.startswith(("```", "//", "#"))]
    opens_list = bool(lines) and lines[0].startswith("[")
    if len(lines) < 2:
        return opens_list or not file.source.name.lower().endswith((".jsonl", ".ndjson"))
    if not lines[0].startswith(("[", "{")) or not isinstance(_parsed(lines[0]), BadRow):
        return False
    # A broken first line among whole ones is still JSON Lines.
    return opens_list or not all(line.startswith('{"') for line in lines[:2])


def _parsed(text: str, *, alone: bool = True) -> Any:
    """The value, or a `BadRow`. `alone` says that the text is one line of JSON Lines."""
    try:
        check_decoded(text)
        return parse_json(text)
    except json.JSONDecodeError as error:
        if alone:
            return BadRow(f"not JSON ({json_reason(error)}). Put one whole object on each line")
        where = f", {error.lineno - 1} lines further down" if error.lineno > 1 else ""
        return BadRow(f"not JSON ({json_reason(error)}{where})")
    except BadRow as problem:
        return problem


def _document(file: TextFile) -> _Rows:
    with file.opened() as text:
        scanner = JsonScanner(text, file.source.name)
        while start := scanner.peek():
            if start == "[":
                yield from _items(scanner)
            elif start == "{":
                yield from _members(scanner, file.source)
            elif start == "`":  # A Markdown fence.
                scanner.value()
            elif not scanner.take(","):  # A list may have lost its brackets.
                yield scanner.line, _value(scanner)


def _value(scanner: JsonScanner) -> Any:
    return _parsed(scanner.value(), alone=False)


def _items(scanner: JsonScanner) -> _Rows:
    scanner.take("[")
    while not scanner.take("]"):
        yield scanner.line, _value(scanner)
        if not scanner.take(",") and scanner.peek() != "]":
            scanner.fail("a comma or ]")


def _members(scanner: JsonScanner, source: PromptSource) -> _Rows:
    """The rows of a top-level object. A list under a key such as "prompts" is streamed."""
    line, wrapped = scanner.line, False
    members: dict[str, Any] = {}
    scanner.take("{")
    while not scanner.take("}"):
        if scanner.peek() != '"' or not isinstance(key := _value(scanner), str):
            scanner.fail('a key between two "')
        if not scanner.take(":"):
            scanner.fail("a colon")
        if scanner.peek() == "[" and canonical(key) in _LIST_KEYS and not _is_row(members, source):
            wrapped = True
            yield from _items(scanner)
        elif key in members:
            raise ConfigError(f"{source.name}:{scanner.line}: {key[:40]!r} is given twice.")
        else:
            members[key] = _value(scanner)
        if not scanner.take(",") and scanner.peek() != "}":
            scanner.fail("a comma or }")
    if problem := next((each for each in members.values() if isinstance(each, BadRow)), None):
        yield line, problem
    elif not wrapped:
        yield from ((line, row) for row in _object_rows(members, source))
    elif members:
        source.notice(f"only its list is read, and not {', '.join(members):.200}.")


def _is_row(members: dict[str, Any], source: PromptSource) -> bool:
    if source.options.templates.count_in(members):
        return True
    wanted = canonical(source.options.prompt_column or "prompt")
    return not {*INPUT_KEYS, *USUAL_COLUMNS, wanted, "body"}.isdisjoint(map(canonical, members))


def _object_rows(members: dict[str, Any], source: PromptSource) -> list[Any]:
    """An object may hold one list of rows, rows by id, or pandas' columns; or else be one row."""
    if "turns" in members:  # One conversation, and not a column of prompts.
        return [members]
    values = list(members.values())
    if not _is_row(members, source):
        lists = [value for value in values if isinstance(value, list)]
        if len(lists) == 1 and KNOWN_KEYS.isdisjoint(map(canonical, members)):
            return lists[0]
        if values and all(isinstance(row, dict) and _is_row(row, source) for row in values):
            return [{"id": key} | row for key, row in members.items()]
        return [members]
    columns = {
        key: dict(enumerate(value)) if isinstance(value, list) else value
        for key, value in members.items()
    }
    first = next(columns[key] for key in columns if _is_row({key: None}, source))
    if not isinstance(first, dict) or not all(isinstance(cell, str) for cell in first.values()):
        return [members]
    aligned = all(isinstance(it, dict) and it.keys() == first.keys() for it in columns.values())
    if not aligned or not all(str(key).isdecimal() for key in first):
        return [members]
    return [{key: column[row] for key, column in columns.items()} for row in first]
