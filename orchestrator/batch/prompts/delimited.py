"""CSV and TSV files: works out the separator and whether cells are quoted, and reads the rows.

The separator is the one that gives the best header. The `csv` module splits the rows, with two
guards. Alone, it would drop the marks of `"Go" she said`, so such a cell is first quoted properly.
And it would lose every line after a quotation mark that nothing closes, so those are read again.
"""

from __future__ import annotations

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from orchestrator.batch.prompts.base import MAX_LINE, MAX_PROMPT, BadRow, ReadItems, ReadOptions
from orchestrator.batch.prompts.encoding import check_decoded
from orchestrator.batch.prompts.rows import USUAL_COLUMNS, canonical
from orchestrator.batch.prompts.tables import HEADER_ROWS, TableRow, find_header, read_table
from orchestrator.batch.prompts.text import TextFile
from orchestrator.errors import ConfigError

_SEPARATORS = (",", ";", "\t", "|")
_NONE = "\ud800"  # The separator of a table with one column: no decoded text holds it.
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "none": _NONE}
_MAX_CELL_LINES = 100_000
_MAX_CELLS = 1_000_000
_MAX_NAME_WORDS = 5  # With this many words, a cell is a prompt and not a column's name.
_DECLARED = re.compile(r'"?sep=([^"])"?[,;\t]*', re.IGNORECASE)  # A first line that Excel obeys.
_RULE = re.compile(r"\s*\|( *:?-+:? *\|)+\s*")  # Below the header of a Markdown table.
_UNCLOSED = (
    "a quotation mark opens a cell, and none ends it. Double each one inside a quoted cell, or "
    "give --no-quoting if they are all part of the text"
)


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quoting: bool = True
    padded: bool = False  # A space follows each separator.
    first_line: int = 1
    markdown: bool = False


def looks_like_table(file: TextFile, *, called_text: bool) -> bool:
    """Whether a file that is not named as a table begins with a header.

    In one that is `called_text` (.txt), only tabs count, as that is how Excel saves text.
    """
    options = file.source.options
    doubtful = called_text and options.prompt_column is None
    wanted = canonical(options.prompt_column or "prompt")
    for position, line in enumerate(file.head(5)):
        for separator in "\t" if doubtful else _SEPARATORS:
            names = {canonical(cell.strip(' "')) for cell in line[:4096].split(separator)}
            if len(names) == 1 and (doubtful or position):
                continue
            named = wanted in names or ("id" in names and not names.isdisjoint(USUAL_COLUMNS))
            named |= bool(options.templates.count_in(names))
            if named and all(name.count("_") < _MAX_NAME_WORDS for name in names):
                return True
    return False


def read_delimited(file: TextFile, *, tabs_first: bool) -> ReadItems:
    file.source.options_used |= {"separator", "no_quoting"}
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    return read_table(_Splitter(file, _dialect(file, tabs_first)), file.source, separated=True)


def _dialect(file: TextFile, tabs_first: bool) -> _Dialect:
    options = file.source.options
    dialect = _Dialect(_NONE, quoting=not options.no_quoting)
    separators = sorted(_SEPARATORS, key=lambda each: tabs_first and each != "\t")
    if options.separator is None and _is_markdown(file):
        return _Dialect("|", markdown=True)
    if declared := _DECLARED.fullmatch("".join(file.head(1))):
        dialect, separators = replace(dialect, first_line=2), [declared[1]]
    if options.separator is not None:
        separators = [_SEPARATOR_NAMES.get(options.separator, options.separator)]
    heads = {
        each: list(islice(_Splitter(file, replace(dialect, separator=each)), HEADER_ROWS))
        for each in separators
    }
    separator, top = _choose_separator(heads, options)
    if options.separator is not None:
        separator = separators[0]
    elif len(top) < 2:
        separator = _NONE  # With one column, a comma in a line is part of its prompt.
    after = [cell for cell in top[1:] if cell]
    padded = separator != "\t" and bool(after) and all(cell[0] == " " for cell in after)
    dialect = replace(dialect, separator=separator, padded=padded)
    if dialect.quoting and (separator == "\t" or (tabs_first and separator == _NONE)):
        dialect = replace(dialect, quoting=_writer_quotes(file, dialect))
    return dialect


def _choose_separator(
    heads: dict[str, list[TableRow]], options: ReadOptions
) -> tuple[str, list[str]]:
    """The separator that gives the best header, or else the most regular rows; and such a row."""
    column, no_header = options.prompt_column, options.no_header
    found = {} if no_header else {each: find_header(heads[each], options) for each in heads}
    if headers := {each: header for each, header in found.items() if header}:
        best = max(headers, key=lambda each: (headers[each].weight, len(headers[each].row.cells)))
        return best, headers[best].row.cells
    choice: tuple[str, list[str]] = _NONE, []
    most = 0
    for separator, head in heads.items():
        for width, count in Counter(len(row.cells) for row in head).most_common(1):
            needed = len(head) if no_header and column is None else len(head) // 2 + 1
            if width > 1 and count >= needed and count > most:
                most = count
                choice = separator, next(row.cells for row in head if len(row.cells) == width)
    return choice


def _writer_quotes(file: TextFile, dialect: _Dialect) -> bool:
    """Whether a TSV file uses quoting, which many do not.

    The file is read as if it did. Cells that needed their quotes are evidence for that, and cells
    that hold a quotation mark without being quoted are evidence against.
    """
    rows = bare = needed = needless = commas = bare_commas = 0
    doubtful: list[int] = []  # Lines that begin one quoted cell, or else several rows.
    for rows, row in enumerate(splitter := _Splitter(file, dialect), 1):
        raw = "\t" + "\n".join(line for _, line in splitter.row_lines) + "\t"
        quoted = [] if row.problem else [c for c in row.cells if f"\t{_quote(c)}\t" in raw]
        if rows == 1 and quoted == row.cells:
            return True  # Even its header is quoted.
        lines = [line.split("\t") for line in "\t".join(row.cells).split("\n")]
        could_be_rows = len(lines) > 1 and {*map(len, lines)} == {len(row.cells)} != {1}
        columns = zip(*lines, strict=True) if could_be_rows else ()
        if row.problem == _UNCLOSED or any(all(map(str.isdecimal, cells)) for cells in columns):
            bare += 1
        elif could_be_rows:
            doubtful.append(row.line)
        else:
            inside = sum('"' in cell for cell in quoted)
            bare += sum('"' in cell for cell in row.cells) - inside
            others = [cell for cell in quoted if not re.search('["\t\n]', cell)]
            needed += len(quoted) - len(others) + inside  # Doubled marks count twice.
            needless += len(others)
            commas += sum("," in cell for cell in others)
            bare_commas += sum("," in cell for cell in row.cells if cell not in quoted)
    if doubtful and not (bare or needed or needless):
        raise ConfigError(
            f"{file.source.name}:{doubtful[0]}: the lines between two quotation marks could be one "
            "cell or several rows. Give --no-quoting if they are rows; if they are a cell, put "
            "each name of the header in quotation marks."
        )
    if not bare_commas:  # Excel also quotes for a comma, but then for every one.
        needed, needless = needed + commas, needless - commas
    quotes_all_text = needless * 2 >= rows
    return needed + (needless if quotes_all_text else 0) > bare


class _Splitter:
    """Iterates over the rows that are not blank."""

    def __init__(self, file: TextFile, dialect: _Dialect) -> None:
        self.row_lines: list[tuple[int, str]] = []  # The numbered lines of the latest row.
        self._lines, self._dialect = file.lines(), dialect
        self._unread: deque[tuple[int, str]] = deque()  # Taken for a cell that never closed.
        separator, pad = re.escape(dialect.separator), " ?" * dialect.padded
        blanks = "" if dialect.separator in "\t " else " *"
        lead = "" if dialect.separator == _NONE else blanks
        self._cell_start = re.compile(
            f"(?:^|(?<={separator}){pad})"
            f'(?:{lead}(?P<quoted>"[^"]*(?:""[^"]*)*(?:$|"(?={blanks}(?:{separator}|$)))){blanks}'
            rf'|{lead}(?P<backslash>"[^"]*(?:""[^"]*)*\\"(?!"))'
            f'|(?P<stray>{lead}"[^{separator}]*))?'
        )

    def __iter__(self) -> Iterator[TableRow]:
        for number, line in iter(self._next_line, None):
            if number < self._dialect.first_line or not line:
                continue
            self.row_lines = [(number, line)]
            try:
                cells = self._split(line)
                for _, each in self.row_lines:
                    check_decoded(each)
            except BadRow as problem:
                yield TableRow(number, line.split(self._dialect.separator, 99), str(problem))
            else:
                if any(map(str.strip, cells)):
                    yield TableRow(number, cells)

    def _next_line(self) -> tuple[int, str] | None:
        return self._unread.popleft() if self._unread else next(self._lines, None)

    def _split(self, line: str) -> list[str]:
        separator, padded = self._dialect.separator, self._dialect.padded
        if len(line) > _MAX_CELLS and line.count(separator) > _MAX_CELLS:
            raise BadRow("it has too many cells. Put each prompt on a line of its own")
        if self._dialect.markdown:
            return _markdown_cells(line)
        if not self._dialect.quoting or '"' not in line:
            return (line.replace(f"{separator} ", separator) if padded else line).split(separator)
        try:
            return next(csv.reader(self._strict_lines(line), delimiter=separator, strict=True))
        except csv.Error:
            self._unread.extendleft(reversed(self.row_lines[1:]))
            raise BadRow(_UNCLOSED) from None

    def _strict_lines(self, line: str) -> Iterator[str]:
        """A row's first line as strict CSV, and more lines while `csv` is inside a quoted cell."""
        yield self._cell_start.sub(_strict_cell, line) + "\n"
        size = len(line)
        while size <= MAX_PROMPT and len(self.row_lines) <= _MAX_CELL_LINES:
            if (numbered := self._next_line()) is None:
                return
            self.row_lines.append(numbered)
            size += len(line := f'"{numbered[1]}')  # The mark stands in for the cell's start.
            if not (start := self._cell_start.match(line)) or not start["quoted"]:
                return
            yield self._cell_start.sub(_strict_cell, line)[1:] + "\n"


def _strict_cell(start: re.Match[str]) -> str:
    """A quoted cell without the spaces around it; or, in quotes, one that only starts with one."""
    if start["backslash"]:
        raise csv.Error  # Some writers escape a mark as \", and its row would be misread.
    return _quote(start["stray"]) if start["stray"] else start["quoted"] or ""


def _quote(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _is_markdown(file: TextFile) -> bool:
    """Looks only above the first quotation mark, since a quoted prompt may hold such a table."""
    return any(map(_RULE.fullmatch, takewhile(lambda line: '"' not in line, file.head(5))))


def _markdown_cells(line: str) -> list[str]:
    inner = "" if _RULE.fullmatch(line) else line.strip().removeprefix("|")
    return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]
