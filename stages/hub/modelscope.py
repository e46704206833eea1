"""Fetches a model with ModelScope's client, which is an extra."""

from __future__ import annotations

import glob
import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator import ConfigError

from .files import LocalRepository, MissingFiles, Selector, explain_failure

_LISTING = ".omni-run-files.json"  # The client keeps no list of a model's files.


def fetch(model: str, revision: str | None, select: Selector) -> str:
    try:
        from modelscope_hub import HubApi, errors
    except ImportError:
        raise ConfigError(
            "ModelScope needs its client. Install it with: pip install 'omni-run[modelscope]'"
        ) from None

    try:
        remote = _ModelScopeRepository(HubApi(), model, revision)
        select(remote)
        remote.keep_listing()
    except MissingFiles as error:
        raise ConfigError(
            f"Model {model!r} has no {error} on ModelScope. Check the name."
        ) from None
    except (errors.NotExistError, errors.InvalidParameter):
        at = f" at revision {revision!r}" if revision else ""
        raise ConfigError(
            f"Model {model!r} is not a folder, and ModelScope does not have it{at}. Check the name."
        ) from None
    except (errors.AuthenticationError, errors.PermissionDeniedError):
        raise ConfigError(
            f"ModelScope does not allow you model {model!r}. "
            "Ask for access on its page, and set MODELSCOPE_API_TOKEN."
        ) from None
    except (errors.HubError, OSError) as error:
        message = explain_failure(model, "ModelScope", error, "MODELSCOPE_CACHE")
        raise ConfigError(message) from None
    return str(remote.folder)


class _ModelScopeRepository:
    """A repository on ModelScope, whose files are downloaded as a selector asks for them."""

    def __init__(self, api: Any, model: str, revision: str | None) -> None:
        from modelscope_hub.errors import CacheError

        self._download = partial(api.download_repo, model, "model", revision=revision)
        self.folder: Path | None = None
        try:
            self.folder = Path(self._download(local_files_only=True))
            self._files: list[str] = json.loads((self.folder / _LISTING).read_bytes())
            self._listing_kept = True
        except (CacheError, OSError, json.JSONDecodeError):
            listing = api.list_repo_files(model, "model", revision=revision)
            self._files = [file.path for file in listing if not file.is_dir]
            self._listing_kept = False

    def list_files(self) -> list[str]:
        return self._files

    def get(self, names: Iterable[str]) -> dict[str, Path]:
        wanted = set(names).intersection(self._files)
        found = LocalRepository(self.folder).get(wanted) if self.folder else {}
        if missing := [glob.escape(name) for name in wanted - found.keys()]:
            self.folder = Path(self._download(allow_patterns=missing))
            found = LocalRepository(self.folder).get(wanted)
        return found

    def keep_listing(self) -> None:
        """Saves the list of files, so that the next start needs no request."""
        if self.folder and not self._listing_kept:
            (self.folder / _LISTING).write_text(json.dumps(self._files))
