"""Reads an Excel workbook as the text that its cells show."""

from __future__ import annotations

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from typing import Any, BinaryIO

from orchestrator.batch.prompts.base import MAX_LINE, PromptSource, ReadItems, quoted_list
from orchestrator.batch.prompts.tables import (
    HEADER_ROWS,
    BrokenCell,
    TableRow,
    find_header,
    read_table,
)
from orchestrator.errors import ConfigError

_MAX_TEXTS = 2**30  # Unpacked bytes. A workbook keeps its texts in one table, which is read whole.
_MAX_PACKING = 200
_CONTROL = re.compile("_x(00[01][0-9A-Fa-f]|005F)_")
_MAIN_PART = "xl/workbook.xml"
_NEVER_COMPUTED = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")


def read_workbook(file: BinaryIO, source: PromptSource) -> ReadItems:
    source.options_used.add("sheet")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions.
            book = _Workbook(file, source)
            yield from read_table(book.rows(_choose_sheet(book, source)), source, separated=False)
    except (ConfigError, OSError, ImportError):
        raise
    except Exception as error:  # A damaged file fails anywhere in zipfile, XML or openpyxl.
        raise ConfigError(
            f"{source.name} is not a readable .xlsx workbook ({error!s:.100}). "
            "Save it again as .xlsx or .csv."
        ) from None


def _check_size(archive: zipfile.ZipFile, source: PromptSource) -> None:
    for part in archive.infolist():
        inflated = part.file_size > max(MAX_LINE // 4, _MAX_PACKING * part.compress_size)
        if inflated or ("worksheets/" not in part.filename and part.file_size > _MAX_TEXTS):
            raise ConfigError(
                f"{source.name} unpacks to over {part.file_size >> 20} MiB, which is too "
                "much for its size. Save it as .csv."
            )


def _choose_sheet(book: _Workbook, source: PromptSource) -> str:
    if (wanted := source.options.sheet) is not None:
        for name in sorted(book.names, key=lambda name: name != wanted):
            if name.strip().lower() == wanted.strip().lower():
                return name
        raise ConfigError(f"{source.name} has no sheet {wanted!r}, only {quoted_list(book.names)}.")
    heads = {name: list(islice(book.rows(name), HEADER_ROWS)) for name in book.visible}
    filled = [name for name in heads if heads[name]] or book.names[:1]
    names = [name for name in filled if find_header(heads.get(name, []), source.options)] or filled
    if len(names) > 1:
        raise ConfigError(
            f"{source.name} has several sheets that may hold the prompts: {quoted_list(names)}. "
            "Name one with --sheet."
        )
    if len(filled) > 1:
        source.notice(f"only the sheet {names[0]!r} is read. Name another with --sheet.")
    return names[0]


class _Workbook:
    """openpyxl gives either formulas or their results, so a file with formulas is opened twice."""

    def __init__(self, file: BinaryIO, source: PromptSource) -> None:
        from openpyxl import load_workbook

        with zipfile.ZipFile(file) as archive:
            _check_size(archive, source)
            # XlsxWriter, and so pandas, stores 0 for each formula, and asks to have it computed.
            main = archive.read(_MAIN_PART) if _MAIN_PART in archive.namelist() else b""
            self._placeholders = bool(_NEVER_COMPUTED.search(main))
        self._load = cache(partial(load_workbook, file, read_only=True, keep_links=False))
        sheets = self._load(data_only=False).worksheets
        self.names: list[str] = [sheet.title for sheet in sheets]
        self.visible: list[str] = [each.title for each in sheets if each.sheet_state == "visible"]

    def rows(self, name: str) -> Iterator[TableRow]:
        """The rows that are not blank. Formulas' results take a second pass, beside the first."""
        results = self._cells(name, computed=True)  # Opens nothing until a formula is met.
        for number, cells in self._cells(name, computed=False):
            if any(cell.data_type == "f" for cell in cells):
                computed = next(row for line, row in results if line == number)
                texts = list(map(self._result, cells, computed))
            else:
                texts = list(map(_text, cells))
            if any(map(str.strip, texts)):
                yield TableRow(number, texts)

    def _result(self, typed: Any, computed: Any) -> str:
        """Only a spreadsheet stores a formula's result; a script that wrote the file has not."""
        missing = computed.value is None and computed.data_type != "str"
        placeholder = self._placeholders and computed.data_type == "n" and computed.value == 0
        if typed.data_type == "f" and (missing or placeholder):
            return BrokenCell(typed.value if isinstance(typed.value, str) else "a formula")
        return _text(computed)

    def _cells(self, name: str, *, computed: bool) -> Iterator[tuple[int, Any]]:
        sheet = self._load(data_only=computed)[name]
        sheet.reset_dimensions()  # Some writers state a size that is too small.
        yield from enumerate(sheet.iter_rows(), 1)


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return BrokenCell(value)
    if isinstance(value, str):
        value = _CONTROL.sub(lambda found: chr(int(found[1], 16)), value)
        return str(value.replace("\r\n", "\n"))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    style = cell.number_format or ""
    if style.endswith("%"):
        return f"{value * 100:.15g}%"
    if isinstance(value, int):
        return str(value).zfill(len(style) if set(style) == {"0"} else 0)
    return f"{value:.15g}"
