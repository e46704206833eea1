"""Checks of arguments and parameters that several stages make. It imports no model library."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from orchestrator import ConfigError, InvalidRequest


def check_flag(name: str, value: object) -> None:
    """Text such as "false" would otherwise count as true."""
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be true or false, not {value!r}")


def from_json(value: Any) -> Any:
    """What JSON text holds, as a command line gives it. Anything else is returned as it is."""
    if isinstance(value, str):
        with suppress(json.JSONDecodeError):
            return json.loads(value)
    return value


def read_dict(name: str, value: Any) -> dict[str, Any]:
    """A dict from one, from JSON text, or from None."""
    if not isinstance(value := from_json(value), Mapping | None):
        raise ConfigError(f"{name} must be a dict, or one as JSON text, not {value!r}")
    return dict(value or {})


def refuse_adapters(params: Any, stage: str) -> None:
    """For a stage whose parameters have the LoRA fields, and which has no use for them."""
    for name, value in (("lora_request", params.lora_request), ("lora_scale", params.lora_scale)):
        if value is not None:
            raise InvalidRequest(f"{stage} takes no LoRA adapters. Leave out {name}.")
