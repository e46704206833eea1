"""All the prompts of a call: checked whole, and then read back one at a time.

Checked prompts wait in a nameless temporary file. That keeps them out of memory, lets a pipe be
checked like a file, and makes the run immune to a prompt file that is edited meanwhile.
"""

from __future__ import annotations

import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import BinaryIO

from orchestrator.cli.prompt_objects import Prompt
from orchestrator.cli.readers import open_source
from orchestrator.errors import ConfigError

_PROBLEMS_SHOWN = 10


class Prompts:
    def __init__(self, spool: BinaryIO) -> None:
        self._spool = spool
        self.count = 0

    def add(self, prompt: Prompt) -> None:
        self._spool.write(json.dumps([prompt.value, prompt.id, prompt.extra]).encode() + b"\n")
        self.count += 1

    def __iter__(self) -> Iterator[Prompt]:
        self._spool.seek(0)
        return (Prompt(*json.loads(line)) for line in self._spool)

    def digest(self, count: int) -> str:
        """Stands for the first `count` prompts, however their files were encoded."""
        self._spool.seek(0)
        digest = hashlib.sha256()
        for line in islice(self._spool, count):
            digest.update(line)
        return digest.hexdigest()


@contextmanager
def read_prompts(
    files: Sequence[str], texts: Sequence[str] = (), column: str | None = None
) -> Iterator[Prompts]:
    """The files' prompts and then the texts. Raises `ConfigError` with the bad lines."""
    if list(files).count("-") > 1:
        raise ConfigError("Standard input can be read only once. Give - once.")
    with tempfile.TemporaryFile() as spool:
        prompts = Prompts(spool)
        with_columns = [_add_file(prompts, name, column) for name in files]
        if column is not None and not any(with_columns):
            raise ConfigError("--prompt-column needs a .jsonl file: nothing else given has keys.")
        for text in texts:
            prompts.add(Prompt(text))
        yield prompts


def _add_file(prompts: Prompts, name: str, column: str | None) -> bool:
    """Returns whether the file has columns."""
    source, found = open_source(name, column)
    before, bad = prompts.count, 0
    problems = []
    for item in found:
        if isinstance(item, Prompt):
            prompts.add(item)
        elif (bad := bad + 1) <= _PROBLEMS_SHOWN:
            problems.append(item if item.endswith((".", "?")) else f"{item}.")
    if bad > _PROBLEMS_SHOWN:
        problems.append(f"... and {bad - _PROBLEMS_SHOWN} more bad lines.")
    if problems:
        raise ConfigError("\n".join(problems))
    if prompts.count == before:
        raise ConfigError(f"{source.name} holds no prompts. Put one on each line.")
    return source.has_columns
