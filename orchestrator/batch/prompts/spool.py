"""All the prompts of a call: checked whole, and then read back one at a time.

Checked prompts wait in a nameless temporary file. That keeps them out of memory, lets a pipe be
checked like a file, and makes the run immune to a prompt file that is edited meanwhile.
"""

from __future__ import annotations

import hashlib
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import BinaryIO, NamedTuple

import msgspec

from orchestrator.batch.prompts.base import BadLine, Prompt, ReadOptions
from orchestrator.errors import ConfigError, OmniError

_FILES_SHOWN = 2
_REASONS_SHOWN = 3  # For each file.
_RUNS_SHOWN = 3  # For each reason.
_NEEDS = {
    "prompt_column": "a table or JSON: nothing else given has columns",
    "no_header": "a table, such as a .csv file",
    "separator": "a .csv or .tsv file",
    "no_quoting": "a .csv or .tsv file",
    "sheet": "an .xlsx file",
    "encoding": "a text file",
}
_encode = json.JSONEncoder().encode  # A folder's identity is a digest of exactly this spelling.


class PromptSpool:
    def __init__(self, spool: BinaryIO) -> None:
        self._spool = spool
        self.count = 0
        self.skipped = 0  # Bad lines.

    def add(self, prompt: Prompt) -> None:
        """Bare text is stored as itself, so that it is the same prompt in any kind of file."""
        stored = prompt.value
        if type(stored) is not str:
            if len(stored) == 1 and type(stored.get("prompt")) is str and prompt == Prompt(stored):
                stored = stored["prompt"]
            else:
                stored = [stored, prompt.id, prompt.extra, prompt.params]
                stored += [prompt.follow_ups] if prompt.follow_ups else []
        self._spool.write(f"{_encode(stored)}\n".encode())
        self.count += 1

    def first(
        self, count: int, skip: Callable[[int], bool] = lambda index: False
    ) -> Iterator[tuple[int, Prompt]]:
        """PromptSpool with their indices. Those that are skipped are not even decoded."""
        self._spool.seek(0)
        for index, line in enumerate(islice(self._spool, count)):
            if not skip(index):
                try:
                    stored = msgspec.json.decode(line)
                except msgspec.DecodeError:  # NaN, or a lone surrogate.
                    stored = json.loads(line)
                yield index, Prompt(stored) if type(stored) is str else Prompt(*stored)

    def digest(self, count: int, rewrite: Callable[[bytes], bytes] = bytes) -> str:
        """Stands for the first `count` prompts, however their files were encoded."""
        self._spool.seek(0)
        digest = hashlib.sha256()
        for line in islice(self._spool, count):
            digest.update(rewrite(line))
        return digest.hexdigest()


@contextmanager
def read_prompts(
    files: Sequence[str],
    texts: Sequence[str] = (),
    options: ReadOptions | None = None,
    *,
    text_files: Sequence[str] = (),
    skip_invalid: bool = False,
) -> Iterator[PromptSpool]:
    """The files' prompts and then the texts. Raises `ConfigError` with the bad lines."""
    options = options or ReadOptions()
    if [*files, *text_files].count("-") > 1:
        raise ConfigError("Standard input can be read only once. Give - once.")
    spool = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        prompts = PromptSpool(spool)
        try:
            named = [(name, False) for name in files] + [(name, True) for name in text_files]
            _add_files(prompts, named, options, skip_invalid)
            for text in texts:
                prompts.add(Prompt(text))
            spool.flush()
        except OSError as error:
            raise OmniError(
                f"The prompts cannot be kept in {tempfile.gettempdir()}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder."
            ) from None
        yield prompts
    finally:
        with suppress(OSError):  # It still holds what a full disk refused.
            spool.close()


def _add_files(
    prompts: PromptSpool, files: list[tuple[str, bool]], options: ReadOptions, skip: bool
) -> None:
    options_used: set[str] = set()
    reports: list[_Report] = []
    for name, as_text in files:
        from orchestrator.batch.prompts.sources import open_source  # `-p` needs no reader.

        source, found = open_source(name, options, as_text=as_text)
        before, faults = prompts.count, _Faults(source.name)
        refusal = []
        try:
            for item in found:
                if isinstance(item, Prompt):
                    prompts.add(item)
                else:
                    faults.add(item)
            if prompts.count == before and not faults.count:
                refusal = [f"{source.name} holds no prompts."]
        except ConfigError as error:
            refusal = [str(error)]
        if lines := faults.lines() + refusal:
            reports.append(_Report(not refusal and prompts.count > before, source.name, lines))
        prompts.skipped += faults.count
        options_used |= source.options_used
    count = "bad line" if prompts.skipped == 1 else f"{prompts.skipped} bad lines"
    problems = _summary(reports)
    if not all(report.skippable for report in reports):
        raise ConfigError("\n".join(problems))
    if problems and not skip:
        raise ConfigError("\n".join([*problems, f"Mend the {count}, or give --skip-invalid."]))
    for name, value in msgspec.structs.asdict(options).items():
        if value and name not in options_used:
            raise ConfigError(f"--{name.replace('_', '-')} needs {_NEEDS[name]}.")
    if problems:
        logging.getLogger("omni_run").warning("%s\nSkipped the %s.", "\n".join(problems), count)


class _Report(NamedTuple):
    skippable: bool  # Whether --skip-invalid lets the rest of the file run.
    name: str
    lines: list[str]


def _summary(reports: list[_Report]) -> list[str]:
    """The problems of a few files, starting with those that cannot be skipped."""
    reports = sorted(reports, key=lambda report: report.skippable)
    lines = [line for report in reports[:_FILES_SHOWN] for line in report.lines]
    if rest := reports[_FILES_SHOWN:]:
        lines.append(f"... and {len(rest):,} more with problems, such as {rest[0].name}.")
    return lines


class _Faults:
    """A file's bad lines, by reason. The first few of each are named, and the rest are counted."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._runs: dict[str | None, list[list[int]]] = {}  # Each run's first and last line.
        self._unnamed = Counter[str | None]()
        self.count = 0

    def add(self, fault: BadLine) -> None:
        self.count += 1
        shown = fault.reason in self._runs or len(self._runs) < _REASONS_SHOWN
        reason = fault.reason if shown else None
        runs = self._runs.setdefault(reason, [])
        if runs and fault.line - runs[-1][1] <= 1:
            runs[-1][1] = fault.line
        elif len(runs) < _RUNS_SHOWN:
            runs.append([fault.line, fault.line])
        else:
            self._unnamed[reason] += 1

    def lines(self) -> list[str]:
        found = []
        for reason, runs in self._runs.items():
            spans = [f"{first}-{last}" if last > first else str(first) for first, last in runs]
            if more := self._unnamed[reason]:
                spans.append(f"and {more:,} more")
            if reason is None:
                found.append(f"{self._name}: other bad lines: {', '.join(spans)}.")
                continue
            also = f" Also on line {', '.join(spans[1:])}." if spans[1:] else ""
            found.append(f"{self._name}:{spans[0]}: {reason}{'.' * (reason[-1] not in '.?')}{also}")
        return found
