"""CSV and TSV files: which separator they use, whether they quote, and their cells.

The `csv` module would drop the marks of `"Go" she said`, and lose every line after a quotation
mark that nothing closes. Here a cell is quoted only if it also ends as one, and a fault costs one
row.
"""

from __future__ import annotations

import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from orchestrator.batch.prompts.base import MAX_PROMPT, BadRow, ReadItems
from orchestrator.batch.prompts.rows import USUAL_COLUMNS, canonical
from orchestrator.batch.prompts.tables import HEADER_ROWS, TableRow, find_header, read_table
from orchestrator.batch.prompts.text import Lines, TextFile, check_decoded
from orchestrator.errors import ConfigError

_SEPARATORS = (",", ";", "\t", "|")
_NONE = "\n"  # As a separator, since no line holds it.
_WORDS = {"tab": "\t", "\\t": "\t", "none": _NONE}
_MAX_CELL_LINES = 100_000
_MAX_CELLS = 1_000_000
_MAX_WORDS = 5  # In a column's name, where only that tells a header from a prompt.
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)  # A first line that Excel obeys.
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
    """For a file whose name does not say so: whether it begins with a header.

    Excel saves a table as .txt too, but only with tabs.
    """
    options = file.source.options
    if options.separator is not None:
        return True
    doubtful = called_text and options.prompt_column is None
    wanted = canonical(options.prompt_column or "prompt")
    for position, line in enumerate(file.head(5)):
        for separator in "\t" if doubtful else _SEPARATORS:
            names = {canonical(cell.strip(' "')) for cell in line[:4096].split(separator)}
            if len(names) == 1 and (doubtful or position):
                continue
            named = wanted in names or ("id" in names and not names.isdisjoint(USUAL_COLUMNS))
            if named and all(name.count("_") < _MAX_WORDS for name in names):
                return True
    return False


def read_delimited(file: TextFile, *, tabs_first: bool = False) -> ReadItems:
    file.source.options_used |= {"separator", "no_quoting"}
    dialect = _dialect(file, tabs_first)
    head = list(islice(_Splitter(file, dialect), HEADER_ROWS))
    return read_table(head, _Splitter(file, dialect), file.source)


def _dialect(file: TextFile, tabs_first: bool) -> _Dialect:
    options = file.source.options
    dialect = _Dialect(_NONE, quoting=not options.no_quoting)
    separators = sorted(_SEPARATORS, key=lambda each: tabs_first and each != "\t")
    if options.separator is None and _is_markdown(file):
        return _Dialect("|", markdown=True)
    if declared := _DECLARED.fullmatch("".join(file.head(1))):
        dialect, separators = replace(dialect, first_line=2), [declared[1]]
    if options.separator is not None:
        separators = [_WORDS.get(options.separator, options.separator)]
    heads = {
        each: list(islice(_Splitter(file, replace(dialect, separator=each)), HEADER_ROWS))
        for each in separators
    }
    separator, top = _choose(heads, options.prompt_column, options.no_header)
    if options.separator is not None:
        separator = separators[0]
    elif len(top) < 2:
        separator = _NONE  # With one column, a comma in a line is part of its prompt.
    after = [cell for cell in top[1:] if cell]
    padded = separator != "\t" and bool(after) and all(cell[0] == " " for cell in after)
    dialect = replace(dialect, separator=separator, padded=padded)
    if dialect.quoting and (separator == "\t" or (tabs_first and separator == _NONE)):
        dialect = replace(dialect, quoting=_Splitter(file, dialect).writer_quotes())
    return dialect


def _choose(
    heads: dict[str, list[TableRow]], column: str | None, no_header: bool
) -> tuple[str, list[str]]:
    """The separator that gives the best header, or else the most regular rows; and such a row."""
    found = {} if no_header else {each: find_header(heads[each], column) for each in heads}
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


class _Splitter:
    def __init__(self, file: TextFile, dialect: _Dialect) -> None:
        self._lines: Lines = file.lines()
        self._name = file.source.name
        self._dialect = dialect
        self._again: deque[tuple[int, str]] = deque()  # Read ahead for a cell that never ended.
        self._ahead: list[tuple[int, str]] = []
        self._quoted: list[str] = []  # The last row's quoted cells.
        self._opening = re.compile('"' if dialect.separator in "\t \n" else ' *"')
        blanks = "" if dialect.separator in "\t " else " *"
        self._closing = re.compile(f"{blanks}(?={re.escape(dialect.separator)}|$)")

    def __iter__(self) -> Iterator[TableRow]:
        """The rows that are not blank."""
        while (numbered := self._next_line()) is not None:
            number, line = numbered
            if number < self._dialect.first_line or not line:
                continue
            self._ahead, self._quoted = [], []
            try:
                cells = self._split(line)
                for _, each in (numbered, *self._ahead):
                    check_decoded(each)
            except BadRow as problem:
                yield TableRow(
                    number, line.split(self._dialect.separator, HEADER_ROWS), str(problem)
                )
            else:
                if any(map(str.strip, cells)):
                    yield TableRow(number, cells)

    def writer_quotes(self) -> bool:
        """Many TSV files know no quoting. Those that do quote every cell that has a mark."""
        rows = bare = needed = needless = commas = bare_commas = 0
        doubtful: list[int] = []  # Lines that begin one quoted cell, or else several rows.
        for row in self:
            rows += 1
            if rows == 1 and len(self._quoted) == len(row.cells):
                return True  # Even its header is quoted.
            lines = self._as_whole_rows(row)
            has_numbers = any(all(map(str.isdecimal, cells)) for cells in zip(*lines, strict=True))
            if row.problem == _UNCLOSED or has_numbers:
                bare += 1
            elif lines:
                doubtful.append(row.line)
            else:
                inside = sum('"' in cell for cell in self._quoted)
                bare += sum('"' in cell for cell in row.cells) - inside
                others = [cell for cell in self._quoted if not re.search('["\t\n]', cell)]
                # Doubled marks are hardly ever an accident.
                needed += len(self._quoted) - len(others) + inside
                needless += len(others)
                commas += sum("," in cell for cell in others)
                bare_commas += sum("," in cell for cell in row.cells if cell not in self._quoted)
        if doubtful and not (bare or needed or needless):
            raise ConfigError(
                f"{self._name}:{doubtful[0]}: the lines between two quotation marks could be one "
                "cell or several rows. Give --no-quoting if they are rows; if they are a cell, put "
                "each name of the header in quotation marks."
            )
        if not bare_commas:  # Excel quotes for a comma too, but then for every one.
            needed, needless = needed + commas, needless - commas
        if needless * 2 >= rows:  # It quotes all text.
            return needed + needless > bare
        return needed > bare

    def _as_whole_rows(self, row: TableRow) -> list[list[str]]:
        """The cells of each line of a row, if it has several that would each do as a row."""
        lines = [line.split("\t") for line in "\t".join(row.cells).split("\n")]
        is_regular = {len(cells) for cells in lines} == {len(row.cells)}
        return lines if len(row.cells) > 1 and self._ahead and is_regular else []

    def _next_line(self) -> tuple[int, str] | None:
        return self._again.popleft() if self._again else next(self._lines, None)

    def _split(self, line: str) -> list[str]:
        separator, padded = self._dialect.separator, self._dialect.padded
        if len(line) > _MAX_CELLS and line.count(separator) > _MAX_CELLS:
            raise BadRow("it has too many cells. Put each prompt on a line of its own")
        if self._dialect.markdown:
            return _markdown_cells(line)
        if not self._dialect.quoting or '"' not in line:
            return (line.replace(f"{separator} ", separator) if padded else line).split(separator)
        cells, at = [], 0
        while at <= len(line):
            opening = self._opening.match(line, at)
            if opening and (quoted := self._quoted_cell(line, opening.end())):
                cell, line, at = quoted
                self._quoted.append(cell)
            else:
                end = line.find(separator, at) % (len(line) + 1)
                cell = line[at:end].removeprefix(" ") if padded and at else line[at:end]
                at = end
            cells.append(cell)
            at += 1
        return cells

    def _quoted_cell(self, line: str, start: int) -> tuple[str, str, int] | None:
        """Its text, and the line and place where it ends. None if it only begins with a quote."""
        pieces: list[str] = []
        mark, size = len(self._ahead), 0
        while (end := _closing_quote(line, start)) < 0:
            pieces.append(line[start:])
            size += len(line)
            too_long = size > MAX_PROMPT or len(pieces) > _MAX_CELL_LINES
            if too_long or (numbered := self._next_line()) is None:
                break
            self._ahead.append(numbered)
            line, start = numbered[1], 0
        if end >= 0 and (closed := self._closing.match(line, end + 1)):
            return "\n".join([*pieces, line[start:end]]).replace('""', '"'), line, closed.end()
        if pieces or line[end - 1] == "\\":
            self._again.extendleft(reversed(self._ahead[mark:]))
            raise BadRow(_UNCLOSED)
        return None


def _is_markdown(file: TextFile) -> bool:
    """After a quotation mark, such a table may be inside a prompt."""
    return any(map(_RULE.fullmatch, takewhile(lambda line: '"' not in line, file.head(5))))


def _markdown_cells(line: str) -> list[str]:
    inner = "" if _RULE.fullmatch(line) else line.strip().removeprefix("|")
    return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]


def _closing_quote(line: str, start: int) -> int:
    while (found := line.find('"', start)) >= 0 and line.startswith('"', found + 1):
        start = found + 2
    return found
