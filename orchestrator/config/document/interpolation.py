"""Resolves OmegaConf's `${...}` and refuses `???`. OmegaConf is imported only if there is a `${`.

OmegaConf sets no limit on what interpolations expand to, and ten lines can ask for gigabytes. So
in the document that OmegaConf sees, each interpolated value is replaced by a stand-in: a call of
our own resolver. That resolver evaluates the value once, detects loops, and counts every use.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from orchestrator.config import limits
from orchestrator.config.section import Section
from orchestrator.errors import ConfigError

_Path = tuple[Any, ...]
_STAND_IN = "omni_run_value"
_DOLLAR_BEFORE_JINJA = re.compile(r"(?<!\\)\$(?=\{[{%#])")  # As in "${{ price }}": plain text.
_LOOP = "this interpolation leads back to itself. Write a value somewhere in the loop."
_TOO_DEEP = "this interpolation nests too deeply. Does it lead back to what holds it?"
_current: ContextVar[_Resolver] = ContextVar("resolver")


def resolve(root: Section) -> Section:
    """A copy of the document with every interpolation replaced by its value."""
    texts = {path: item for path, item in _walk(root.data, ()) if isinstance(item, str)}
    for path, text in texts.items():
        if text == "???":
            fix = f"Give one with --set {_dotted(path)}=VALUE."
            raise root.error(_dotted(path), f"{path[-1]} needs a value. {fix}")
    interpolated = {
        path: _DOLLAR_BEFORE_JINJA.sub(r"\\$", text) if path[-1] == "input_template" else text
        for path, text in texts.items()
        if "${" in text
    }
    values = _Resolver(root, interpolated).values() if interpolated else {}
    return Section(_copy(root.data, (), values), "", root.origins)


class _Resolver:
    def __init__(self, root: Section, texts: dict[_Path, str]) -> None:
        from omegaconf import OmegaConf

        self._root = root
        self._texts = texts
        self._paths = list(texts)
        self._stand_ins = {path: f"${{{_STAND_IN}:{number}}}" for number, path in enumerate(texts)}
        self._evaluating: list[_Path] = []
        self._done: dict[_Path, Any] = {}
        self._failure: ConfigError | None = None
        self._uses = self._values = self._characters = 0
        self._count(self._paths[0], root.data)
        self._written = self._values + self._characters
        if sum(text.count("${") for text in texts.values()) > limits.INTERPOLATIONS:
            self._too_many(self._paths[-1])
        if sum(map(len, texts.values())) > limits.INTERPOLATED:
            message = f"over {limits.INTERPOLATED:,} characters in values with an interpolation."
            longest = max(texts, key=lambda path: len(texts[path]))
            self._fail(longest, f"{message} Keep long text in a file, and give the stage its path.")
        OmegaConf.register_resolver(_STAND_IN, _use_stand_in, replace=True)
        with self._errors_at(()):  # It has no type for some keys, such as null.
            document = _copy(root.data, (), self._stand_ins)
            self._config = OmegaConf.create(document, flags={"allow_objects": True})

    def values(self) -> dict[_Path, Any]:
        token = _current.set(self)
        try:
            numbered = enumerate(self._paths)
            return {path: self._to_plain(self.use(at), path, len(path)) for at, path in numbered}
        finally:
            _current.reset(token)

    def use(self, number: int) -> Any:
        """The value as OmegaConf has it: a list or mapping may still hold stand-ins."""
        path = self._paths[number]
        if path not in self._done:
            self._done[path] = self._evaluate(path)
        self._uses += 1
        if self._uses > limits.INTERPOLATIONS:
            self._too_many(path)
        self._count(path, _unresolved(self._done[path]))
        return self._done[path]

    def _to_plain(self, value: Any, path: _Path, depth: int) -> Any:
        """As `to_container`, whose cache would bypass the stand-ins and so the counting of uses."""
        from omegaconf import DictConfig, ListConfig

        if depth > limits.DEPTH:
            self._fail(path, _TOO_DEEP)
        with self._errors_at(path):
            if isinstance(value, DictConfig):
                return {key: self._to_plain(value[key], path, depth + 1) for key in value}
            if isinstance(value, ListConfig):
                return [self._to_plain(value[at], path, depth + 1) for at in range(len(value))]
        return value

    def _evaluate(self, path: _Path) -> Any:
        text = self._texts[path]
        if path in self._evaluating:
            self._fail(path, _LOOP)
        if len(self._evaluating) >= limits.CHAIN:
            self._fail(path, f"over {limits.CHAIN} interpolations in a chain. Refer to its end.")
        if _nesting(text) > limits.CHAIN:  # OmegaConf's parser would take minutes.
            self._fail(path, f"over {limits.CHAIN} brackets inside each other. Simplify it.")
        # Plain values have no stand-in to count their uses, so allow for the largest there can be.
        if text.count("${") * self._written > 4 * limits.CHARACTERS:
            self._fail(path, "too many interpolations in one value, for a file of this size.")
        holder: Any = self._config
        for key in path[:-1]:
            holder = holder[key]
        self._evaluating.append(path)
        with self._errors_at(path):
            holder[path[-1]] = text  # In its own place, which relative keys start from.
            value = holder[path[-1]]
            holder[path[-1]] = self._stand_ins[path]
        self._evaluating.pop()
        return value

    def _count(self, path: _Path, value: Any) -> None:
        for _, item in _walk(value, ()):
            self._values += 1
            self._characters += len(item) if isinstance(item, str) else 0
        if self._values > limits.VALUES or self._characters > limits.CHARACTERS:
            most = f"{limits.VALUES:,} values or {limits.CHARACTERS >> 20} MiB"
            self._fail(path, f"interpolations expand the file to over {most}. Use fewer.")

    @contextmanager
    def _errors_at(self, path: _Path) -> Iterator[None]:
        from omegaconf.errors import OmegaConfBaseException

        try:
            yield
        except (OmegaConfBaseException, RecursionError) as error:
            self._fail(path, _explain(error))

    def _too_many(self, path: _Path) -> NoReturn:
        self._fail(path, f"over {limits.INTERPOLATIONS:,} interpolations to follow. Use fewer.")

    def _fail(self, path: _Path, message: str) -> NoReturn:
        """OmegaConf wraps what a stand-in raises, so the first failure is kept to raise again."""
        self._failure = self._failure or self._root.error(_dotted(path), message)
        raise self._failure from None


def _use_stand_in(number: int) -> Any:
    return _current.get().use(number)


def _nesting(text: str) -> int:
    depth = deepest = 0
    for sign in re.findall(r"\$\{|[][{}]", text):
        if depth or sign == "${":
            depth += -1 if sign in "]}" else 1
            deepest = max(deepest, depth)
    return deepest


def _unresolved(value: Any) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value


def _explain(error: Exception) -> str:
    from omegaconf.errors import GrammarParseError

    reason = str(error).partition("\n")[0].rstrip(".")[:200]
    if unset := re.search(r"Environment variable '(.*?)' not found", reason):
        return (
            f"the environment variable {unset[1]} is not set. "
            f"Set it, or give a default: ${{oc.env:{unset[1]},DEFAULT}}."
        )
    if isinstance(error, GrammarParseError):
        return "a malformed interpolation. Write ${...}, or \\${ for the plain text."
    if "Recursive interpolation" in reason or "to parent node" in reason:
        return _LOOP
    if isinstance(error, RecursionError) or "RecursionError" in reason:
        return _TOO_DEEP
    return f"cannot interpolate: {reason}. For plain text, write \\${{."


def _dotted(path: _Path) -> str:
    return ".".join(map(str, path))


def _walk(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*path, key))


def _copy(value: Any, path: _Path, replaced: dict[_Path, Any]) -> Any:
    """Copies the containers alone: a default pipeline may hold a caller's objects."""
    if isinstance(value, dict):
        return {key: _copy(item, (*path, key), replaced) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy(item, (*path, index), replaced) for index, item in enumerate(value)]
    return replaced.get(path, value)
