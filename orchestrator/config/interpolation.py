"""OmegaConf's `${...}` and `???`. A document with neither never pays for importing it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from orchestrator.config.graph import origin
from orchestrator.config.section import Section
from orchestrator.errors import ConfigError


def resolve(root: Section) -> Section:
    """A copy of the document with every interpolation replaced by its value."""
    texts = dict(_texts(root.data, ""))
    for path, text in texts.items():
        if text == "???":
            raise ConfigError(
                f"{origin(root.origins, path)}: {path.rpartition('.')[2]} needs a value. "
                f"Give one with --set {path}=VALUE."
            )
    interpolated = any("${" in text for text in texts.values())
    return Section(_interpolate(root) if interpolated else _copy(root.data), "", root.origins)


def _interpolate(root: Section) -> Any:
    from omegaconf import OmegaConf
    from omegaconf.errors import GrammarParseError, OmegaConfBaseException

    try:
        config = OmegaConf.create(root.data, flags={"allow_objects": True})
        return OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException as error:
        path = re.sub(r"\[([0-9]+)\]", r".\1", str(error.full_key or ""))
        reason = str(error).partition("\n")[0].rstrip(".")
        if unset := re.search(r"Environment variable '(.*?)' not found", reason):
            message = (
                f"the environment variable {unset[1]} is not set. "
                f"Set it, or give a default: ${{oc.env:{unset[1]},DEFAULT}}."
            )
        elif isinstance(error, GrammarParseError):
            message = "a malformed interpolation. Write ${...}, or \\${ for the plain text."
        else:
            message = f"cannot interpolate: {reason}. For plain text, write \\${{."
        raise ConfigError(f"{origin(root.origins, path)}: {message}") from None


def _texts(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(item, f"{path}.{key}" if path else str(key))


def _copy(value: Any) -> Any:
    """Copies the containers alone: a default pipeline may hold a caller's objects."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return [_copy(item) for item in value] if isinstance(value, list) else value
