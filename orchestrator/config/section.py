"""Typed access to one mapping of a pipeline document, with errors that say where it was written.

Null means the default everywhere. Numbers and flags may be text, as `${oc.env:NAME}` always is.
"""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec

from orchestrator.config import limits
from orchestrator.config.graph import origin
from orchestrator.errors import ConfigError, suggest
from orchestrator.redaction import redact_settings

_T = TypeVar("_T")
_SIZE = r"(?i)([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?)b|b)?"
SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def as_whole(value: object) -> int | None:
    """The value as an integer, if it is one in any spelling."""
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"\s*[-+]?[0-9]{1,30}\s*", value) else None
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int) and not isinstance(value, bool) else None


def as_size(value: object) -> int | None:
    """The value as a number of bytes, if it is one, with or without a unit."""
    size = as_whole(value)
    found = re.fullmatch(_SIZE, str(value).strip()) if size is None else None
    if found and (found[2] or "." not in found[1]):
        power = " kmgt".index((found[2] or " ").lower())
        return round(min(float(found[1]) * (1024 if found[3] else 1000) ** power, 2**63))
    return size


class Section(msgspec.Struct, frozen=True):
    data: dict[Any, Any]
    path: str
    origins: dict[str, str]

    @classmethod
    def of_call(cls, keywords: dict[str, Any]) -> Section:
        """A caller's arguments, which were written in no file."""
        return cls(keywords, "", {"": "Wrong argument"})

    def has(self, key: str) -> bool:
        return self.data.get(key) is not None

    def where(self, key: object = None) -> str:
        return origin(self.origins, self.path if key is None else self._path_of(key))

    def error(self, key: object, message: str) -> ConfigError:
        return ConfigError(f"{self.where(key)}: {message}")

    def wrong(self, key: str, expected: str) -> ConfigError:
        value = self.data.get(key)
        if isinstance(value, str | list | dict):  # Once shortened, a secret would go unrecognized.
            value = redact_settings({key: value})[str(key)]
        return self.error(key, f"{key} must be {expected}, not {reprlib.repr(value)}.")

    def allow(self, valid: Collection[str], homes: Mapping[str, str] | None = None) -> None:
        """Refuse every other key. `homes` says where keys that are often misplaced belong."""
        for key in self.data:
            if key in valid:
                continue
            if homes and key in homes:
                hint = f"It belongs {homes[key]}."
            elif ":" in str(key):
                hint = "Put a space after the colon."
            else:
                hint = suggest(str(key), valid)
            raise self.error(key, f"unknown key {key!r}. {hint}")

    def section(self, key: Any) -> Section:
        value = self.data.get(key)
        if value is not None and not isinstance(value, dict):
            raise self.wrong(key, "a mapping of `key: value` pairs")
        return Section({} if value is None else value, self._path_of(key), self.origins)

    def sections(self, key: str) -> list[Section]:
        items = self.data.get(key)
        if items is not None and not isinstance(items, list):
            raise self.error(key, f"{key} must be a list: start each entry with `- `.")
        listed = Section(dict(enumerate(items or ())), self._path_of(key), self.origins)
        for index, item in listed.data.items():
            if not isinstance(item, dict):
                message = f"each entry of {key} must hold `key: value` pairs"
                raise listed.error(index, f"{message}, not {reprlib.repr(item)}.")
        return [listed.section(index) for index in listed.data]

    def arguments(self, key: str) -> dict[str, Any]:
        """A mapping whose keys are free, but must be names."""
        section = self.section(key)
        for name in section.data:
            if not isinstance(name, str):
                raise section.error(name, f"the key {name!r} in {key} must be text. Quote it.")
        return dict(section.data)

    def text(self, key: str) -> str | None:
        value = self.data.get(key)
        if value is not None and not (isinstance(value, str) and value.strip()):
            raise self.wrong(key, "text")
        if value is not None and len(value) > limits.NAME:
            raise self.wrong(key, f"at most {limits.NAME:,} characters")
        return value

    def flag(self, key: str, default: _T) -> bool | _T:
        if not self.has(key):
            return default
        value = SWITCHES.get(str(self.data[key]).lower())
        if value is None:
            raise self.wrong(key, "true or false")
        return value

    def whole(self, key: str, default: _T, *, least: int) -> int | _T:
        if not self.has(key):
            return default
        value = as_whole(self.data[key])
        if value is None or not least <= value < 2**63:
            raise self.wrong(key, f"a whole number of at least {least}")
        return value

    def duration(self, key: str, default: _T, *, zero: bool = False) -> float | _T:
        if not self.has(key):
            return default
        try:
            value = float(str(self.data[key]))
        except ValueError:
            value = math.nan
        if not (0 < value < math.inf or (zero and value == 0)):
            unit = "milliseconds" if key.endswith("_ms") else "seconds"
            raise self.wrong(key, f"a number of {unit}, {'0 or more' if zero else 'above 0'}")
        return value

    def size(self, key: str, default: _T, *, least: int = 1) -> int | _T:
        if not self.has(key):
            return default
        value = as_size(self.data[key])
        if value is None or not least <= value < 2**63:
            raise self.wrong(key, "a size such as 65536, 64MB or 2GiB")
        return value

    def _path_of(self, key: object) -> str:
        return f"{self.path}.{key}" if self.path else str(key)
