"""The secret that a master and its headless workers share."""

from __future__ import annotations

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import ConfigError

VARIABLE = "OMNI_RUN_TOKEN"


def token_file() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.environ.get("APPDATA") or "~/.config"
    return Path(os.path.expanduser(folder), "omni-run", "token")


def describe_source() -> str:
    """What a worker needs in order to have this process's secret, as words for a message."""
    return f"the same {VARIABLE}" if VARIABLE in os.environ else f"a copy of {token_file()}"


def read_secret(create: bool) -> str:
    if (secret := os.environ.get(VARIABLE)) is not None:
        if not secret.strip():
            raise ConfigError(f"{VARIABLE} is empty. Set it to a long random text, or unset it.")
        return secret.strip()
    path = token_file()
    try:
        if create and not path.exists():
            _create(path)
        if os.name == "posix" and path.stat().st_mode & 0o077:
            raise ConfigError(f"others can read the secret in {path}. Run: chmod 600 on it.")
        secret = path.read_text("utf-8-sig", "surrogateescape").strip()
    except OSError as error:
        raise ConfigError(
            f"there is no secret: {path}: {error.strerror}. Set {VARIABLE} to the same text on "
            "both sides, or copy the master's token file there."
        ) from None
    if not secret:
        raise ConfigError(f"{path} is empty. Remove it, or copy the master's token file there.")
    return secret


def _create(path: Path) -> None:
    """Write a new secret atomically. If two processes race, both end up reading the first one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    fd, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(fd, "w") as file:
            file.write(f"{secrets.token_urlsafe(32)}\n")
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)
