"""Compiles a stage's `input_template`. This imports Jinja, so import it only for a template."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from orchestrator.errors import ConfigError

FUNCTIONS: Mapping[str, Any] = ImmutableSandboxedEnvironment().globals  # Such as `range`.
_CHECK = "_check"
_TEXT_FILTERS = (
    *("capitalize", "center", "format", "join", "lower", "pprint", "replace", "string", "title"),
    *("trim", "upper"),
)


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A dict's keys come before its methods, so that `answer.items` is what the JSON holds."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def compile_template(
    source: str, check: Callable[[Any], Any] = lambda value: value
) -> tuple[Template, frozenset[str]]:
    """The template, and the names that it reads. Its caller provides `FUNCTIONS` among them.

    Each value that the template turns into text first goes through `check`.
    """
    environment = _Environment(undefined=StrictUndefined, finalize=check)
    environment.globals.clear()  # Or a column called `range` would not count as a name.
    environment.filters |= {"tojson": _to_json, _CHECK: check}
    try:
        tree = environment.parse(source)
        names = frozenset(meta.find_undeclared_variables(tree))
        _check_conversions(tree)
        tree.set_environment(environment)
        return environment.from_string(tree), names
    except TemplateSyntaxError as error:
        line = "".join(source.splitlines()[error.lineno - 1 : error.lineno]).strip()
        reason = str(error.message).rstrip(".")
        raise ConfigError(
            f"input_template, line {error.lineno} ({line[:80]!r}): {reason}."
        ) from None
    except (RecursionError, SyntaxError):  # Python's compiler has limits too.
        raise ConfigError("input_template is nested too deeply. Simplify it.") from None


def _check_conversions(tree: nodes.Template) -> None:
    """Jinja finalizes only what it prints, and by then `~` or a filter may have made text of it."""

    def checked(node: nodes.Expr) -> nodes.Expr:
        return nodes.Filter(node, _CHECK, [], [], None, None, lineno=node.lineno)

    for concat in list(tree.find_all(nodes.Concat)):
        concat.nodes = [*map(checked, concat.nodes)]
    for each in list(tree.find_all(nodes.Filter)):
        if each.node is None or each.name not in _TEXT_FILTERS:
            continue
        if each.name == "join":
            each.node = nodes.Filter(each.node, "list", [], [], None, None, lineno=each.lineno)
        # With `attribute`, a join prints only a part of each item.
        if all(keyword.key != "attribute" for keyword in each.kwargs):
            each.node = checked(each.node)


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own `tojson` is for HTML: it escapes `<`, `'` and accents, and sorts the keys."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_refuse)


def _refuse(value: Any) -> None:
    str(value)  # Raises the proper error if it is a name that is missing.
    raise TypeError(f"tojson cannot write a value of type {type(value).__name__}")
