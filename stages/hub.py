"""Turns a model's name into a local folder, from Hugging Face, ModelScope or the disk.

A model that is wholly in the cache is used as it is, with no request to the hub. "Wholly" is
judged against the hub's list of files, kept from the first download, so that an interrupted
download is completed and never taken for a model.
"""

from __future__ import annotations

import glob
import json
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator import ConfigError, Stage

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LISTING_TIMEOUT_S = 20
_MODELSCOPE_LISTING = ".omni-run-files.json"

_WEIGHTS = (".safetensors", ".bin")  # The formats that the stages load, best first.
_VARIANT = re.compile(r"\.(fp16|bf16|fp32|fp8|ema|non_ema)[.-]|^consolidated|^training_args")
_UNUSED = re.compile(
    r"^\.|^(optimizer|scheduler)\.pt$|^events\.out|\.(onnx\w*|onnx\.data|gguf|ggml|ckpt|pth|h5"
    r"|msgpack|ot|pb|tflite|mlmodel|nemo|xml|md|pdf|ipynb|png|jpe?g|gif|webp|svg|mp4|wav|zip)$",
    re.IGNORECASE,
)


class HubStage(Stage):
    """A stage whose `model`, `revision` and `model_source` arguments name what to download."""

    def __init_subclass__(cls) -> None:
        # A stage's module imports its libraries before it defines its class, so this is the one
        # moment that comes after those imports and before any loading, in every replica.
        super().__init_subclass__()
        for library in ("transformers", "diffusers"):
            if logging := sys.modules.get(f"{library}.utils.logging"):
                logging.disable_progress_bar()

    @classmethod
    def fetch_models(cls, engine_args: dict[str, Any]) -> dict[str, Any]:
        lora = engine_args.get("lora_path")
        if isinstance(lora, str) and _NAME.fullmatch(lora) and not os.path.exists(lora):
            engine_args = {**engine_args, "lora_path": fetch_model(lora)}
        if "model" not in engine_args:
            return engine_args
        folder = fetch_model(
            engine_args["model"],
            revision=engine_args.get("revision"),
            source=engine_args.get("model_source"),
        )
        return {**engine_args, "model": folder}


def fetch_model(
    model: str,
    *,
    revision: str | None = None,
    source: str | None = None,
    patterns: Sequence[str] | None = None,
) -> str:
    """A local folder that holds `model`, which is a folder already or a name on a hub.

    `patterns` are globs for the files to take. Without them it takes the configs, the tokenizers
    and one format of weights.
    """
    if not isinstance(model, str | os.PathLike) or not model:
        raise ConfigError(f"model must be a name such as owner/model, or a folder, not {model!r}")
    if not isinstance(revision, str | None):
        raise ConfigError(f"revision must be text: put {revision!r} in quotes")
    fetch = _from_modelscope if _pick_source(source) == "modelscope" else _from_hugging_face
    model = os.fspath(model)
    path = os.path.abspath(os.path.expanduser(model))
    if os.path.isdir(path):
        return path
    if os.path.exists(path):
        raise ConfigError(f"Model {model!r} is a file. Give the folder that holds the model.")
    if not _NAME.fullmatch(model):
        raise ConfigError(
            f"Model {model!r} is not a folder (looked for {path!r}). "
            "Mend the path, or give a name on the hub, such as owner/model."
        )
    return fetch(model, revision, patterns)


def _pick_source(source: str | None) -> str:
    if source is None:
        asked = os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")
        return "modelscope" if asked else "huggingface"
    if source not in ("huggingface", "modelscope"):
        raise ConfigError(f"model_source must be 'huggingface' or 'modelscope', not {source!r}")
    return source


def choose_files(files: Iterable[str], patterns: Sequence[str] | None = None) -> list[str]:
    """Those of a repository's files that match `patterns`, or else those needed to load it."""
    if patterns is not None:
        return sorted(file for file in files if any(fnmatchcase(file, each) for each in patterns))
    folders: dict[PurePosixPath, list[str]] = defaultdict(list)
    for path in map(PurePosixPath, files):
        if not _UNUSED.search(path.name):
            folders[path.parent].append(path.name)
    root = folders.pop(PurePosixPath(), [])
    if "model_index.json" not in root:
        # transformers keeps everything at the top. Subfolders hold exports and checkpoints.
        folders = {at: names for at, names in folders.items() if "chat_template" in at.name}
    elif any(name.endswith(_WEIGHTS) for names in folders.values() for name in names):
        # Beside diffusers' component folders, weights at the top are single-file checkpoints.
        root = [name for name in root if not name.endswith((*_WEIGHTS, ".pt"))]
    folders[PurePosixPath()] = root
    return sorted(str(at / name) for at, names in folders.items() for name in _one_format(names))


def _one_format(names: list[str]) -> list[str]:
    """One folder's files, with only the best of its sets of weights."""
    weights = [name for name in names if name.endswith(_WEIGHTS)]
    rank = {name: (bool(_VARIANT.search(name)), name.endswith(".bin")) for name in weights}
    best = min(rank.values(), default=None)
    return [name for name in names if rank.get(name, best) == best]


def _holds(folder: str | Path, files: list[str]) -> bool:
    return bool(files) and all(Path(folder, file).is_file() for file in files)


def _wanted(model: str, files: Iterable[str], patterns: Sequence[str] | None) -> list[str]:
    """`choose_files` as patterns for a hub's client, which takes none to mean everything."""
    chosen = choose_files(files, patterns)
    if not chosen:
        what = " or ".join(patterns) if patterns else "config or weights"
        raise ConfigError(f"Model {model!r} has no {what}. Check the name.")
    return [glob.escape(file) for file in chosen]


def _from_hugging_face(model: str, revision: str | None, patterns: Sequence[str] | None) -> str:
    import huggingface_hub as hub
    from httpx2 import HTTPError
    from huggingface_hub import errors

    cached, listed = None, False
    try:
        with suppress(errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError):
            cached = hub.snapshot_download(
                model, revision=revision, local_files_only=True, allow_patterns=[]
            )
            files = [file.path for file in hub.get_cached_repo_tree(model, revision=revision)]
            listed = True
            if _holds(cached, choose_files(files, patterns)):
                return cached
        info = hub.model_info(model, revision=revision, timeout=_LISTING_TIMEOUT_S)
        wanted = _wanted(model, (file.rfilename for file in info.siblings or ()), patterns)
        with _progress(model) as relay:
            return hub.snapshot_download(
                model, revision=revision, allow_patterns=wanted, tqdm_class=relay
            )
    except (OSError, HTTPError, errors.HFValidationError, errors.XetDownloadError) as error:
        # Another program, such as transformers, fills the cache without keeping the list of files.
        if cached and not listed and _looks_whole(Path(cached), patterns):
            return cached
        raise ConfigError(_explain_hugging_face(model, revision, error)) from None


def _looks_whole(folder: Path, patterns: Sequence[str] | None) -> bool:
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    if patterns is not None:
        return bool(choose_files(files, patterns))
    for index in folder.rglob("*.safetensors.index.json"):
        if not _holds(index.parent, list(json.loads(index.read_bytes())["weight_map"].values())):
            return False
    return any(file.endswith(_WEIGHTS) for file in files)


def _explain_hugging_face(model: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__ if isinstance(error.__cause__, Exception) else error
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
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
    return _explain_failure(model, "Hugging Face", f"HTTP {status}" if status else error, "HF_HOME")


def _explain_failure(model: str, hub: str, cause: Exception | str, cache_variable: str) -> str:
    if isinstance(cause, OSError) and cause.strerror and not isinstance(cause, ConnectionError):
        return (
            f"Model {model!r} could not be saved: {cause.strerror}. "
            f"Set {cache_variable} to a folder that you can write to, with room for it."
        )
    reason = (str(cause).strip() or type(cause).__name__).splitlines()[0][:120]
    return (
        f"Model {model!r} is not wholly in the cache, and {hub} could not be reached ({reason}). "
        "Check the connection and run again, or give the model's folder."
    )


@contextmanager
def _progress(model: str) -> Iterator[Any]:
    """A tqdm class for the hub's client, which folds the client's bars into one line.

    The client hides its own when standard error is a pipe, as a worker's is.
    """
    from huggingface_hub.constants import HF_HUB_DISABLE_PROGRESS_BARS
    from tqdm import tqdm

    shown: list[tqdm[Any]] = []  # Opened at the first byte, so that a cached start is silent.
    lock = threading.Lock()

    class Relay(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})
            self.counts_bytes = kwargs.get("unit") == "B" and not HF_HUB_DISABLE_PROGRESS_BARS

        def update(self, n: float | None = 1) -> None:
            if not (self.counts_bytes and n):
                return
            with lock:
                self.n += n
                if not shown:
                    label = f"Fetching {model}"
                    shown.append(tqdm(desc=label, unit="B", unit_scale=True, mininterval=0.5))
                # The client counts the same bytes on two bars: as received, and as written.
                bar = shown[0]
                bar.total = max(bar.total or 0, self.total or 0, self.n)
                bar.update(max(0, self.n - bar.n))

    try:
        yield Relay
    finally:
        for bar in shown:
            bar.close()


def _from_modelscope(model: str, revision: str | None, patterns: Sequence[str] | None) -> str:
    try:
        from modelscope_hub import HubApi, errors
    except ImportError:
        raise ConfigError(
            "ModelScope needs its client. Install it with: pip install 'omni-run[modelscope]'"
        ) from None

    api = HubApi()
    try:
        with suppress(errors.CacheError, OSError, json.JSONDecodeError):
            folder = api.download_repo(model, "model", revision=revision, local_files_only=True)
            files = json.loads((folder / _MODELSCOPE_LISTING).read_bytes())
            if _holds(folder, choose_files(files, patterns)):
                return str(folder)
        listing = api.list_repo_files(model, "model", revision=revision)
        files = [file.path for file in listing if not file.is_dir]
        wanted = _wanted(model, files, patterns)
        folder = api.download_repo(model, "model", revision=revision, allow_patterns=wanted)
        (folder / _MODELSCOPE_LISTING).write_text(json.dumps(files))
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
        message = _explain_failure(model, "ModelScope", error, "MODELSCOPE_CACHE")
        raise ConfigError(message) from None
    return str(folder)
