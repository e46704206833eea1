"""The columns that a pipeline's `input_template`s name, which affect how its prompts are read.

Such a column stays in the prompt under its own name, and marks a table's header. If every first
stage has a template, a row may need no prompt column.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

import msgspec

from orchestrator.config.graph import Pipeline
from orchestrator.config.naming import template_name

_column_name = lru_cache(4096)(template_name)  # Every row has the same columns.


class TemplateColumns(msgspec.Struct, frozen=True):
    """All names are as `template_name` spells them."""

    named: frozenset[str] = frozenset()  # By any stage's template, other than the prompt itself.
    first: frozenset[str] | None = None  # By the first stages'. None if one has no template.

    @classmethod
    def of(cls, pipeline: Pipeline) -> TemplateColumns:
        names = {
            s.stage_id: _names_in(s.input_template) for s in pipeline.stages if s.input_template
        }
        named = frozenset().union(*names.values()) - {"input", "prompt", "meta", "round", "row"}
        first = [stage.stage_id for stage in pipeline.stages if not stage.engine_input_source]
        if not names.keys() >= set(first):
            return cls(named)
        return cls(named, frozenset().union(*(names[stage_id] for stage_id in first)))

    @property
    def ignores_prompt(self) -> bool:
        """Whether the first stages get their text from other columns alone."""
        return self.first is not None and self.first.isdisjoint(("input", "prompt"))

    def names(self, column: str) -> bool:
        return bool(self.named) and _column_name(column) in self.named

    def count_in(self, columns: Iterable[str]) -> int:
        """How many of the named columns are among these."""
        return len(self.named.intersection(map(_column_name, columns))) if self.named else 0


def _names_in(source: str) -> set[str]:
    from orchestrator.config.template import compile_template

    return set(map(template_name, compile_template(source)[1]))
