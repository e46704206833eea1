"""Compiles a stage's `input_template`. This imports Jinja, so import it only for a template."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.filters import make_attrgetter
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from orchestrator.errors import ConfigError, nearest

FUNCTIONS: Mapping[str, Any] = ImmutableSandboxedEnvironment().globals  # Such as `range`.
_TEXT_FILTERS = (
    *("capitalize", "center", "e", "escape", "forceescape", "format", "indent", "lower", "pprint"),
    *("replace", "safe", "string", "striptags", "title", "trim", "truncate", "upper", "urlize"),
)


class _Undefined(StrictUndefined):
    """For a key that a dict lacks, its error also offers the nearest key."""

    __slots__ = ()

    @property
    def _undefined_message(self) -> str:
        message, name, owner = super()._undefined_message, self._undefined_name, self._undefined_obj
        if isinstance(owner, dict) and isinstance(name, str):
            meant = nearest(name, [key for key in owner if isinstance(key, str)])
            return f"{message}. Did you mean {meant!r}?" if meant else message
        return message


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja finalizes only what it prints, by when a filter or `%` may have made text of it.

    So those call `check` too, as `~` does through `_check_concatenations`.
    """

    intercepted_binops = frozenset({"%"})

    def __init__(self, check: Callable[[Any], Any]) -> None:
        super().__init__(undefined=_Undefined, finalize=check)
        self._check = check
        self.globals.clear()  # Or a column called `range` would not count as a name.
        self.filters |= {name: self._checking(self.filters[name]) for name in _TEXT_FILTERS}
        self.filters |= {"join": self._join, "tojson": _to_json, "default": _default, "d": _default}

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A dict's keys come before its methods, so that `answer.items` is what the JSON holds."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        found = super().getattr(obj, attribute)
        formats = isinstance(obj, str) and attribute in ("format", "format_map")
        return self._checking(found) if formats else found

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return left % (self._check(right) if isinstance(left, str) else right)

    def _checking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def checked(*args: Any, **keywords: Any) -> Any:
            keywords = {name: self._check(value) for name, value in keywords.items()}
            return function(*map(self._check, args), **keywords)

        return checked

    def _join(self, items: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
        """Its parameters are named as those of Jinja's own `join`."""
        parts = map(make_attrgetter(self, attribute), items)
        return str(self._check(d)).join(str(self._check(part)) for part in parts)


def compile_template(
    source: str, check: Callable[[Any], Any] = lambda value: value
) -> tuple[Template, frozenset[str]]:
    """The template, and the names that it reads. Its caller provides `FUNCTIONS` among them.

    Each value that the template turns into text first goes through `check`.
    """
    environment = _Environment(check)
    try:
        tree = environment.parse(source)
        names = frozenset(meta.find_undeclared_variables(tree))
        _check_concatenations(tree)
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


def _check_concatenations(tree: nodes.Template) -> None:
    """Rewrite `a ~ b` as `(a | string) ~ (b | string)`. The sandbox can't intercept `~`."""
    for concat in list(tree.find_all(nodes.Concat)):
        concat.nodes = [
            nodes.Filter(node, "string", [], [], None, None, lineno=node.lineno)
            for node in concat.nodes
        ]


def _default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    """Jinja's `default`, which here also replaces an empty cell and a null, but not 0 or false."""
    is_empty = value is None or (isinstance(value, str) and not value)
    is_missing = is_empty or isinstance(value, Undefined) or (boolean and not value)
    return default_value if is_missing else value


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own `tojson` is for HTML: it escapes `<`, `'` and accents, and sorts the keys."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_refuse)


def _refuse(value: Any) -> None:
    str(value)  # Raises the proper error if it is a name that is missing.
    raise TypeError(f"tojson cannot write a value of type {type(value).__name__}")
