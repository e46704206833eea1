"""Fetches a model with Hugging Face's client, which alone reads and writes its cache's layout."""

from __future__ import annotations

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import huggingface_hub as hub
from httpx2 import HTTPError
from huggingface_hub import constants, errors

from orchestrator import ConfigError

from .files import LocalRepository, MissingFiles, Selector, explain_failure
from .progress import Progress

_PARALLEL_FILES = 8
_FAILURES = (MissingFiles, OSError, HTTPError, errors.HFValidationError, errors.XetDownloadError)


def fetch(model: str, revision: str | None, select: Selector) -> str:
    cached = None
    try:
        if cached := _cached_snapshot(model, revision):
            with suppress(MissingFiles):
                select(_CachedCommit(model, cached))
                return str(cached)
        with closing(Progress(model, shown=not constants.HF_HUB_DISABLE_PROGRESS_BARS)) as progress:
            remote = _HuggingFaceRepository(model, revision, progress)
            if cached:  # Stay at the cached commit, as long as the hub has the rest of it.
                with suppress(MissingFiles, errors.RevisionNotFoundError):
                    return remote.download(select, cached)
            return remote.download(select, None)
    except _FAILURES as error:
        if cached:
            with suppress(MissingFiles):
                select(LocalRepository(cached))
                return str(cached)
        raise ConfigError(_explain(model, revision, error)) from None


def _cached_snapshot(model: str, revision: str | None) -> Path | None:
    """The cache's folder for the commit that `revision` last named. It may lack any file."""
    try:
        return Path(
            hub.snapshot_download(
                model, revision=revision, local_files_only=True, allow_patterns=[]
            )
        )
    except errors.LocalEntryNotFoundError:
        return None


class _CachedCommit(LocalRepository):
    """A cached commit, and what finished downloads have learnt of the files that it lacks.

    A cache alone can't tell a model with no chat template from one whose template was never
    fetched. So `get` raises MissingFiles for any absent file that the hub is not known to lack.
    """

    def __init__(self, model: str, snapshot: Path) -> None:
        super().__init__(snapshot)
        self._file = Path(constants.HF_ASSETS_CACHE, "omni-run", model, f"{snapshot.name}.json")
        try:
            self._on_hub: dict[str, bool] = json.loads(self._file.read_bytes())
        except (OSError, ValueError):
            self._on_hub = {}

    def list_files(self) -> list[str]:
        return super().list_files() + [name for name, there in self._on_hub.items() if there]

    def get(self, names: Iterable[str]) -> dict[str, Path]:
        found = super().get(names := list(names))
        for name in names:
            if name not in found and self._on_hub.get(name, True):
                raise MissingFiles(name)
        return found

    def learn(self, on_hub: dict[str, bool]) -> None:
        with suppress(OSError):  # A cache that may only be read.
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(json.dumps(self._on_hub | on_hub))


class _HuggingFaceRepository:
    """A repository on the hub, whose files are downloaded as a selector asks for them."""

    def __init__(self, model: str, revision: str | None, progress: Progress) -> None:
        self._model = model
        self._revision = revision
        self._progress = progress
        self._listed: list[str] | None = None
        self._listing_error: errors.HfHubHTTPError | None = None
        self._pinned: Path | None = None
        self._snapshots: set[Path] = set()  # The folders that the files have arrived in.
        self._on_hub: dict[str, bool] = {}  # For each name that the selector has asked for.

    def download(self, select: Selector, snapshot: Path | None) -> str:
        """Completes `snapshot`, or with None takes whichever commit the revision names."""
        self._pinned, self._snapshots, self._on_hub = snapshot, set(), {}
        try:
            select(self)
        except MissingFiles:
            # Where no file at all is served, the listing's error says why: no such model, say.
            if self._listing_error and not (snapshot or self._snapshots):
                raise self._listing_error from None
            raise
        if len(self._snapshots) > 1:  # The branch moved meanwhile.
            return self.download(select, _cached_snapshot(self._model, self._revision))
        snapshot = self._snapshots.pop()
        _CachedCommit(self._model, snapshot).learn(self._on_hub)
        return str(snapshot)

    def list_files(self) -> list[str]:
        cached = LocalRepository(self._pinned).list_files() if self._pinned else []
        return self._ask_for_listing() + cached

    def get(self, names: Iterable[str]) -> dict[str, Path]:
        names = list(names)
        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            found = LocalRepository(self._pinned).get(names) if self._pinned else {}
            if wanted := [name for name in names if name not in found]:
                self._check_reachable(wanted[0])
                paths = zip(wanted, pool.map(self._download_file, wanted), strict=True)
                found |= {name: path for name, path in paths if path}
        self._snapshots.update(path.parents[name.count("/")] for name, path in found.items())
        # A file that is listed but was not served is asked for again at the next start.
        self._on_hub |= {name: name in found or name in (self._listed or ()) for name in names}
        return found

    def _check_reachable(self, name: str) -> None:
        """Fails at once if the hub is out of reach or down. A download would retry for long."""
        self._ask_for_listing()
        if self._pinned and self._listing_error and _is_outage(self._listing_error):
            url = hub.hf_hub_url(self._model, name, revision=self._pinned.name)
            try:  # A mirror may fail to list, and still serve.
                hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            except errors.HfHubHTTPError as error:
                if _is_outage(error):
                    raise

    def _ask_for_listing(self) -> list[str]:
        if self._listed is None:
            self._listed = []
            try:
                timeout = constants.HF_HUB_ETAG_TIMEOUT
                info = hub.model_info(self._model, revision=self._revision, timeout=timeout)
                self._listed = [file.rfilename for file in info.siblings or ()]
            except errors.HfHubHTTPError as error:
                self._listing_error = error
        return self._listed

    def _download_file(self, name: str) -> Path | None:
        at = self._pinned.name if self._pinned else self._revision
        if (
            self._pinned
            and hub.try_to_load_from_cache(self._model, name, revision=at) is hub._CACHED_NO_EXIST
        ):
            return None
        try:
            bar = self._progress.bar_class(name)
            return Path(hub.hf_hub_download(self._model, name, revision=at, tqdm_class=bar))
        except errors.EntryNotFoundError as error:
            # A mirror answers with a bare status, which the client reports as a failed connection.
            if _cause(error)[1] in (403, 404):
                return None
            raise


def _is_outage(error: errors.HfHubHTTPError) -> bool:
    return error.response.is_server_error or error.response.status_code == 429


def _cause(error: Exception) -> tuple[Exception, int | None]:
    """What the client's "not in the cache" came from, and its HTTP status if it has one."""
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error, error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _explain(model: str, revision: str | None, error: Exception) -> str:
    if isinstance(error, MissingFiles):
        return f"Model {model!r} has no {error} on Hugging Face. Check the name."
    error, status = _cause(error)
    if isinstance(error, errors.GatedRepoError):
        return (
            f"Model {model!r} is gated. Accept its terms at {constants.ENDPOINT}/{model}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"Model {model!r} has no revision {revision!r}. Give a branch, a tag or a commit."
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return (
            f"Model {model!r} is not a folder, and Hugging Face does not have it or does not "
            "allow it. Check the name; for a private model, run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"Model {model!r} is not wholly in the cache, and HF_HUB_OFFLINE is set. "
            "Unset it for one run, or give the model's folder."
        )
    return explain_failure(model, "Hugging Face", f"HTTP {status}" if status else error, "HF_HOME")
