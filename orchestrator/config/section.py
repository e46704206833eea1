"""Reads one mapping of a pipeline document, with errors that name the file, the line and the key.

Values go through `msgspec.convert` one key at a time, so the key at fault is always known.
"""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Mapping
from typing import Any, get_args, get_origin

import msgspec

from orchestrator.config.graph import origin
from orchestrator.config.values import file_keys, format_of
from orchestrator.errors import ConfigError, suggest
from orchestrator.redaction import redact_settings


class Section(msgspec.Struct, frozen=True):
    data: dict[Any, Any]
    path: str  # Dotted, from the top of the document: "stage_args.0.runtime".
    origins: dict[str, str]  # As `Pipeline.origins`.

    @classmethod
    def of_call(cls, keywords: dict[str, Any]) -> Section:
        """A caller's arguments, which were written in no file."""
        return cls(keywords, "", {"": "Wrong argument"})

    def get(self, key: str, value_type: Any, default: Any = None) -> Any:
        """The key's value as one of the types in `values`, or `default` if it is absent or null."""
        if not self.has(key):
            return default
        written = format_of(value_type)
        try:
            return msgspec.convert(written.parse(self.data[key]), value_type)
        except ConfigError as error:
            raise self.error(key, str(error)) from None
        except msgspec.ValidationError:
            if get_origin(get_args(value_type)[0]) is dict:  # YAML reads the key `on` as True.
                name = next(name for name in self.section(key).data if not isinstance(name, str))
                message = f"the key {name!r} in {key} must be text. Quote it."
                raise self.section(key).error(name, message) from None
            raise self.wrong(key, written.expected) from None

    def read(self, struct: type[msgspec.Struct], **resolved: Any) -> dict[str, Any]:
        """Keywords for `struct`: each of its keys that is set here, unless it is in `resolved`."""
        keys = file_keys(struct)
        present = (name for name in keys if self.has(name) and name not in resolved)
        return {name: self.get(name, keys[name].type) for name in present} | resolved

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

    def _path_of(self, key: object) -> str:
        return f"{self.path}.{key}" if self.path else str(key)
