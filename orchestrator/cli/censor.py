"""Settings as JSON without their secrets, since people share output folders."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "<hidden>"
_SECRET_KEY = re.compile(
    r"(api|access|secret|private|admin|subscription)[_-]?key$"
    r"|(^|[_-])(secret|password|passwd|authorization|credentials?|cookie|token)$",
    re.IGNORECASE,
)
_MODEL_TOKEN = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|start|end|image|audio)_token$")
_REFERENCE = re.compile(r"(Bearer )?\$\{[^,{}]*\}")  # With no default, it gives nothing away.
_IN_URL = re.compile(
    r"(?<=://)[^/@\s]+(?=@)|(?<=[?&]key=)[^&\s]+|(?<=[?&_]token=)[^&\s]+|(?<=api[_-]key=)[^&\s]+"
)
_SHORTEST = 6  # A shorter secret could be part of anything.


class Censor:
    """Hides the values of secret keys, and those same values wherever else they stand."""

    def __init__(self, resolved: Any) -> None:
        found = {*_secrets_in(resolved), *_secrets_in(dict(os.environ))}
        self._known = sorted((each for each in found if len(each) >= _SHORTEST), key=len)[::-1]

    def public(self, value: Any) -> Any:
        return _public(value, self._known)


def without_secret_keys(value: Any) -> Any:
    """The same whatever the environment holds, and after a key has been replaced."""
    return _public(value, [])


def _public(value: Any, known: list[str]) -> Any:
    if isinstance(value, dict):
        return {
            str(key): HIDDEN if _is_secret(key, item) else _public(item, known)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_public(item, known) for item in value]
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    text = str(value)
    for secret in known:
        text = text.replace(secret, HIDDEN)
    return _IN_URL.sub(HIDDEN, text)


def _is_secret(key: object, value: object) -> bool:
    if type(value) not in (str, int, float) or _REFERENCE.fullmatch(str(value)):
        return False
    return bool(_SECRET_KEY.search(str(key))) and not _MODEL_TOKEN.search(str(key))


def _secrets_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if _is_secret(key, item):
                yield str(item).removeprefix("Bearer ")
            yield from _secrets_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item)
