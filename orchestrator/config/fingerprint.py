"""Digests of what a stage's results depend on. They hold no secret, so they can be saved and sent.

Resuming a run compares `StageFingerprint`s: a stage's settings, its `runtime.env`, its code and the
user's modules that this imports, the files that its arguments name, and its models' commits. What
only decides where or how fast it runs is left out, and so are credentials. `Dependencies` starts
from the pipeline file. Only a running worker knows what the stage imports and which files it writes
(and so are not inputs); its reports (`worker/file_tracker.py`) add that. Output folders store these
digests, so a change to how one is computed stops old runs from resuming. `Pipeline.objects` is
not covered: a pipeline in Python has no output folder.

A headless worker is compared with its master by less, since hosts differ in their environment and
paths: by `fingerprint` (the settings as written), `shared_files`, and the reported modules.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from orchestrator.config.contents import (
    counterpart_path,
    digest_bytes,
    digest_file,
    digest_path,
    file_version,
    is_hidden,
    is_inside,
    named_paths,
    project_name,
)
from orchestrator.config.graph import HOOK_KEYS, HOOKS, CodeRef, Pipeline, Repeat, StageSpec
from orchestrator.config.hub_cache import cached_commits
from orchestrator.config.naming import DEFAULT_TYPE
from orchestrator.redaction import HIDDEN, redact_settings, secrecy, without_credentials

# These change where and how fast a stage runs, and not what it answers.
PLACEMENT_ARGUMENTS = (
    *("parallel_config", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    *("device", "gpu_memory_utilization", "max_num_seqs", "max_num_batched_tokens"),
)
_NOT_SETTINGS = ("runtime", "connector", "path", "keep", "input_template")
_PATH_WORD = "(_?(path|file|dir|directory|folder|root))?"
_SCRATCH_KEY = rf"(?i)(.*[._])?(cache|te?mp|scratch|downloads?|offload){_PATH_WORD}"
_OUTPUT_KEY = (
    rf"{_SCRATCH_KEY}|(.*[._])?"
    rf"(logs?|logging|out|outputs?|save|results?|report|stats|metrics|trace|db){_PATH_WORD}"
)
# In `StageFingerprint.written`, "/" stands for every new file, and "/.npy" for each new .npy file.
_ANY_NEW = "/"
_EDITED = "edited during the run"  # Stored in place of a digest, so that no content matches it.
_SLOW = "scrypt:"  # Starts the digests made by `_slow_digest`.
_SECTIONS = ("engine_args", "default_sampling_params")
_STAGES = "stage_args"
_MOST_NAMED = 5


class StageFingerprint(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Keys are such as "engine_args.model", or "--dtype" for a keyword of the whole pipeline."""

    settings: dict[str, str] = {}  # By key.
    environment: dict[str, str] = {}  # By key: `runtime.env`, and what may be a secret.
    code: dict[str, str] = {}  # By the file's `project_name`.
    files: dict[str, dict[str, str]] = {}  # By key, the `digest_path` of what it names.
    written: dict[str, set[str]] = {}  # By key, the names that the stage writes: no inputs.
    commits: dict[str, str] = {}  # By the name of a repository on the hub.


class Dependencies:
    """Computes one stage's `fingerprint`, and adds to it what workers report during a run."""

    def __init__(
        self,
        pipeline: Pipeline,
        stage: StageSpec,
        salt: str,
        *,
        earlier: StageFingerprint | None,
        earlier_folder: str,
        is_output: Callable[[str], bool],
    ) -> None:
        """`earlier` is the stored fingerprint of a run whose project was at `earlier_folder`.

        Only fingerprints of one `salt` can be compared. `is_output` is true of the run's results.
        """
        self._name, self._folder = stage.name, project_folder(pipeline)
        self._earlier = earlier = earlier or StageFingerprint()
        self._arguments = pipeline.keywords | stage.engine_args
        self._is_output = is_output
        self._salt = salt
        settings = without_credentials(_settings(pipeline, stage))
        self._paths = {
            key: path
            for key, path in named_paths(settings)
            if key.startswith(("--", *_SECTIONS))
            and secrecy(re.sub(f"{_PATH_WORD}$", "", key)) != "credential"
        }
        self.fingerprint = found = StageFingerprint(
            written={key: set(names) for key, names in earlier.written.items()},
            commits=earlier.commits | cached_commits(self._arguments),
        )
        written = _arguments_as_written(pipeline, stage)
        for key, value in settings.items():
            self._add_setting(key, value, written.get(key))
        if stage.input_template is not None:  # A model reads all of it, even a password.
            found.settings["input_template"] = _slow_digest(stage.input_template, salt)
        for name, value in without_credentials(stage.runtime.env).items():
            found.environment[f"runtime.env.{name}"] = _slow_digest(f"{name}={value}", salt)
        found.files = {key: files for key in self._paths if (files := self._inputs(key))}
        self._versions = {
            (key, name): file_version(self._file(key, name))
            for key, files in found.files.items()
            for name in files
        }

        self._changed_code = []
        for name, digest in earlier.code.items():
            path = counterpart_path(name, earlier_folder or self._folder, self._folder)
            now = self._add_code(path)
            # A module that is gone from outside the project may have been a temporary one.
            if now != digest and (now is not None or not os.path.isabs(name)):
                self._changed_code.append(project_name(path, self._folder))
        for ref in (stage.stage_type, *(getattr(stage, hook) for hook in HOOKS)):
            if ref is not None and ref.file is not None:
                self._add_code(ref.file)

    def changed_settings(self) -> list[str]:
        """The keys that differ from the earlier fingerprint's."""
        return [*map(self._label, _differing(self._earlier.settings, self.fingerprint.settings))]

    def changed_sources(self) -> list[str]:
        """The code, files, variables and commits that differ from the earlier fingerprint's."""
        old, new = self._earlier, self.fingerprint
        found = [
            *self._changed_code,
            *map(self._label, _differing(old.environment, new.environment)),
        ]
        for key in self._paths:
            for name in _differing(old.files.get(key, {}), new.files.get(key, {})):
                file = self._file(key, name)
                found.append(project_name(file, self._folder) or file)
        return found + [f"the commit of {name}" for name in _conflicts(old.commits, new.commits)]

    def add_writes(self, written: Sequence[str]) -> None:
        """Add the files that a worker has written."""
        for path in written:
            for key, named in self._paths.items():
                name = project_name(path, named)
                if is_inside(path, named) and not is_hidden(name) and not self._is_output(path):
                    self._note_written(key, name)

    def add_edits(self) -> bool:
        """Mark the input files edited during this run: a result may come from either content.

        Returns whether any was newly marked.
        """
        found_new = False
        for (key, name), version in self._versions.items():
            files = self.fingerprint.files.get(key, {})
            if (
                files.get(name, _EDITED) != _EDITED
                and file_version(self._file(key, name)) != version
            ):
                files[name], found_new = _EDITED, True
        return found_new

    def add_modules(self, modules: Mapping[str, str], *, accept: bool) -> list[str]:
        """Add the files that a worker has imported, with their digests.

        Returns those that have changed since they were read. Only with `accept` do their new
        digests replace the old ones.
        """
        # A module that is not on this host could never be compared.
        found = {project_name(p, self._folder): modules[p] for p in modules if os.path.exists(p)}
        return _merge(self.fingerprint.code, found, accept)

    def add_download(self, *, accept: bool) -> list[str]:
        """As `add_modules`, for the commits in the hub's cache once the stage has loaded."""
        changed = _merge(self.fingerprint.commits, cached_commits(self._arguments), accept)
        return [f"the commit of {name}" for name in changed]

    def add_unreported_writes(self) -> None:
        """After a run, find the writes that no worker reports: by C code, a child or `close`.

        These count: a path that did not exist before; a changed path whose key names an output,
        such as `log_dir`; and a new file in a folder that the stage is known to write to.
        """
        for key in self._paths:
            before = dict(self.fingerprint.files.get(key, {}))
            is_output = not before or re.fullmatch(_OUTPUT_KEY, key)
            if is_output or key in self.fingerprint.written:
                for name in _differing(before, self._inputs(key)):
                    if is_output or name not in before:
                        self._note_written(key, name)

    def _add_setting(self, key: str, value: Any, written: Any) -> None:
        """`written` is the value as in the file. One from elsewhere may be a secret."""
        is_literal = written is not None and "${" not in str(written)
        if isinstance(value, str) and os.path.isabs(value):
            if is_literal and not os.path.isabs(str(written)):
                value = str(written)  # It was made absolute only because the file exists.
            elif key.endswith((".model", "--model")):
                value = os.path.basename(value)  # What the folder holds is compared.
            else:
                value = project_name(value, self._folder)
        text, earlier = ascii(_sorted_keys(value)), self._earlier
        if key in earlier.settings or key in earlier.environment:  # Digest it in the same way.
            is_secret = key in earlier.environment
            is_private = earlier.settings.get(key, _SLOW).startswith(_SLOW)
        else:
            shown = redact_settings({key.rpartition(".")[2]: value})
            is_secret = ascii(shown).count(HIDDEN) > text.count(HIDDEN)
            is_private = is_secret or (key.startswith(_SECTIONS) and not is_literal)
        digests = self.fingerprint.environment if is_secret else self.fingerprint.settings
        digests[key] = _slow_digest(text, self._salt) if is_private else digest_bytes(text.encode())

    def _note_written(self, key: str, name: str) -> None:
        """Stop treating the file `name`, below the path that `key` names, as an input."""
        files = self.fingerprint.files.get(key, {})
        names = self.fingerprint.written.setdefault(key, set())
        name = "" if "" in files else name  # A folder that has one digest for all its files.
        if files.pop(name, None) is not None:
            names.add(name)
            if not files:
                del self.fingerprint.files[key]
        elif name not in names:
            # If a stage writes an index beside its documents, a new document is still an input.
            has_inputs = files and not re.fullmatch(_OUTPUT_KEY, key)
            names.add(_new_files_like(name) if has_inputs else _ANY_NEW)

    def _file(self, key: str, name: str) -> str:
        return os.path.join(self._paths[key], name) if name else self._paths[key]

    def _inputs(self, key: str) -> dict[str, str]:
        """The digests of the files that `key` names, less those that the stage or run writes."""
        path, written = self._paths[key], self.fingerprint.written.get(key, ())
        if re.fullmatch(_SCRATCH_KEY, key) and os.path.isdir(path):
            return {}  # Such as a cache_dir, which may be huge.
        known = (self.fingerprint.files or self._earlier.files).get(key, {})

        def skip(name: str) -> bool:
            is_added = _ANY_NEW in written or _new_files_like(name) in written
            if name in written or (is_added and name not in known):
                return True
            return self._is_output(self._file(key, name))

        return digest_path(path, skip)

    def _add_code(self, path: str) -> str | None:
        if (digest := digest_file(path)) is not None:
            self.fingerprint.code[project_name(path, self._folder)] = digest
        return digest

    def _label(self, key: str) -> str:
        return key if key.startswith("--") else f"{self._name}.{key}"


def project_folder(pipeline: Pipeline) -> str:
    return pipeline.folder or os.getcwd()


def _settings(pipeline: Pipeline, stage: StageSpec) -> dict[str, Any]:
    """Keys at their defaults are left out, so that a release that adds one changes nothing."""
    found = {
        f"--{name.replace('_', '-')}": value
        for name, value in pipeline.keywords.items()
        if name not in (*PLACEMENT_ARGUMENTS, *stage.engine_args)
    }
    for field in msgspec.structs.fields(stage):
        value = getattr(stage, field.name)
        if field.name in _NOT_SETTINGS or value == field.default:
            continue
        if isinstance(value, Repeat):  # Like a timeout, `max_rounds` only decides what fails.
            found["repeat.from"] = value.first
        elif isinstance(value, dict):
            found |= {f"{field.name}.{k}": value[k] for k in value if k not in PLACEMENT_ARGUMENTS}
        else:
            found[field.name] = value.text if isinstance(value, CodeRef) else value
    return found


def _new_files_like(name: str) -> str:
    """The wildcard in `written` for new files with this suffix. Random suffixes share one."""
    suffix = os.path.splitext(name)[1]
    return _ANY_NEW + (suffix if re.fullmatch(r"\.[A-Za-z]{1,5}\d?", suffix) else ".")


def _conflicts(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """The keys that both have, with different values."""
    return [key for key in new if old.get(key, new[key]) != new[key]]


def _merge(known: dict[str, str], found: Mapping[str, str], accept: bool) -> list[str]:
    """Returns the conflicts. Adds `found` to `known` if there are none, or with `accept`."""
    if not (conflicts := _conflicts(known, found)) or accept:
        known.update(found)
    return conflicts


@lru_cache(maxsize=256)
def _slow_digest(text: str, salt: str) -> str:
    """A password hash, for a value that may be secret: guesses can't be tried cheaply."""
    data = text.encode(errors="backslashreplace")
    return _SLOW + hashlib.scrypt(data, salt=salt.encode(), n=2**14, r=8, p=1, dklen=16).hex()


def _differing(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted(key for key in {*old, *new} if old.get(key) != new.get(key))


def shared_files(pipeline: Pipeline, stage: StageSpec) -> dict[str, str]:
    """The digests of the input files that the stage's arguments name in the pipeline's folder."""
    found: dict[str, str] = {}
    if (folder := pipeline.folder) is None:
        return found
    written = _arguments_as_written(pipeline, stage)
    for name, value in stage.engine_args.items():
        if "${" in str(written.get(key := f"engine_args.{name}", "${")):
            continue  # An interpolation may give each host a file of its own.
        for inner, path in named_paths(value, key):
            if is_inside(path, folder) and path != folder and not re.fullmatch(_OUTPUT_KEY, inner):
                for file, digest in digest_path(path).items():
                    found[project_name(os.path.join(path, file).rstrip(os.sep), folder)] = digest
    return found


def fingerprint(pipeline: Pipeline) -> dict[str, str]:
    """From a key such as "writer.engine_args.model" to a digest of its value as it is written.

    Interpolations are unresolved, so hosts agree on it, and `arguments.bind` does not change it.
    """
    settings: dict[str, Any] = {
        _STAGES: [(stage.stage_id, stage.name) for stage in pipeline.stages]
    }
    if streams := pipeline.document.get("async_chunk"):
        settings["async_chunk"] = streams
    for stage in pipeline.stages:
        own = _shared_settings(stage, _stage_entry(pipeline.document, stage.path))
        settings |= {f"{stage.name}.{key}": value for key, value in own.items()}
    settings = without_credentials(settings)
    return {
        key: digest_bytes(ascii(_sorted_keys(value)).encode()) for key, value in settings.items()
    }


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """A sentence that names what differs, and reads the same on both sides; or None."""
    if not (keys := _differing(ours, theirs)):
        return None
    fix = "Give both sides the same file and the same --set."
    if _STAGES in keys:
        return f"The pipelines have different stages: their number, ids or names differ. {fix}"
    return f"The pipelines differ in {listed(keys)}. {fix}"


def listed(names: Sequence[str]) -> str:
    """The first few names, joined for a message."""
    names = list(dict.fromkeys(names))
    named = ", ".join(name if name.isprintable() else ascii(name) for name in names[:_MOST_NAMED])
    return named + (f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else "")


def _shared_settings(stage: StageSpec, written: Mapping[str, Any]) -> dict[str, Any]:
    settings = {
        "stage_type": written.get("stage_type") or DEFAULT_TYPE,
        "engine_input_source": stage.engine_input_source,
        "final_output": stage.final_output,
        "for_each": stage.for_each,
        "on_error": stage.on_error,
        **{
            key: written.get(key)
            for key in ("final_output_type", "async_chunk", "input_template", "repeat", *HOOK_KEYS)
        },
    }
    if stage.connector.code:  # Its readers must be able to read what it writes.
        settings["output_connectors"] = stage.connector.code.name
    settings = {key: value for key, value in settings.items() if value is not None}
    arguments = written.get("engine_args") or {}
    if not isinstance(arguments, dict):  # One interpolation gives them all.
        return settings | {"engine_args": arguments}
    return settings | {f"engine_args.{name}": value for name, value in arguments.items()}


def _arguments_as_written(pipeline: Pipeline, stage: StageSpec) -> dict[str, Any]:
    """The stage's arguments and sampling defaults by key, with interpolations unresolved."""
    entry = _stage_entry(pipeline.document, stage.path)
    return {
        f"{section}.{name}": value
        for section in _SECTIONS
        if isinstance(entry.get(section), dict)
        for name, value in entry[section].items()
    }


def _stage_entry(document: Mapping[str, Any], path: str) -> Mapping[str, Any]:
    stages = document[_STAGES]
    entry = stages[int(path.rpartition(".")[2])] if isinstance(stages, list) else stages
    return entry if isinstance(entry, dict) else {"stage_type": entry}


def _sorted_keys(value: Any) -> Any:
    """`value` with the keys of its mappings sorted, so that their order changes no digest."""
    if isinstance(value, dict):
        return {key: _sorted_keys(value[key]) for key in sorted(value, key=repr)}
    return [_sorted_keys(item) for item in value] if isinstance(value, list | tuple) else value
