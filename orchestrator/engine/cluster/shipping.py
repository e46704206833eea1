"""Ships the user's files to a host that lacks them: the pipeline's folder, and code outside it.

They are unpacked under their whole original paths, so relative ones between them still hold.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from orchestrator.config import limits
from orchestrator.config.contents import is_inside, project_files, project_name
from orchestrator.config.graph import HOOKS, CodeRef, Pipeline, StageSpec
from orchestrator.engine.workers.failures import log
from orchestrator.errors import ConfigError
from orchestrator.wire.modules import SHIPPED, users_file

LARGEST_FILE = 16 * 2**20
MAX_BYTES = 128 * 2**20
MAX_FILES = 10_000
_MAX_LISTED = 10 * MAX_FILES  # Stop listing a folder, such as a home, that is far too large.


@dataclass
class Shipment:
    files: dict[str, tuple[bytes, int]] = field(default_factory=dict)  # Contents and mode.
    skipped: list[str] = field(default_factory=list)  # Too large, or unreadable.

    def unpack(self, pipeline: Pipeline, folder: str) -> Pipeline:
        """The pipeline as this host must see it. Where it has the same files, they are used."""
        if all(_is_here(path, data) for path, (data, _) in self.files.items()):
            return pipeline

        def moved(path: str) -> str:
            return str(Path(folder, SHIPPED, *Path(path).parts[1:]))

        for path, (data, mode) in self.files.items():
            (copy := Path(moved(path))).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(data)
            copy.chmod(mode & 0o700 | 0o600)
        stages = tuple(self._relocate(stage, moved) for stage in pipeline.stages)
        return replace(pipeline, stages=stages, folder=pipeline.folder and moved(pipeline.folder))

    def _relocate(self, stage: StageSpec, moved: Callable[[str], str]) -> StageSpec:
        def code(ref: CodeRef | None) -> Any:
            return replace(ref, file=moved(ref.file)) if ref and ref.file else ref

        paths = {k: moved(v) for k, v in stage.engine_args.items() if self._is_shipped_path(v)}
        return replace(
            stage,
            **{name: code(getattr(stage, name)) for name in ("stage_type", *HOOKS)},
            connector=replace(stage.connector, code=code(stage.connector.code)),
            engine_args=stage.engine_args | paths,
        )

    def _is_shipped_path(self, value: Any) -> bool:
        """Whether an argument is a path that this host lacks, and that was shipped in full."""
        return (
            _is_path(value)
            and not os.path.exists(value)
            and any(is_inside(path, value) for path in self.files)
            and not any(is_inside(path, value) for path in self.skipped)
        )


def pack(pipeline: Pipeline) -> Shipment:
    refs = [ref for stage in pipeline.stages for ref in _code_of(stage)]
    sizes: dict[str, int] = {}
    if (folder := pipeline.folder) is not None:
        for path in _folder_files(folder, pipeline, refs):
            sizes[path] = os.path.getsize(path)
            if len(sizes) > _MAX_LISTED:
                raise _too_large_error(folder)
    for file in filter(None, (ref.file for ref in refs)):
        neighbours = map(str, Path(file).parent.glob("*.py"))  # It may import them.
        sizes |= {p: os.path.getsize(p) for p in (file, *neighbours) if os.path.isfile(p)}
    code = {path for path in sizes if path.endswith(".py")}
    chosen = code | {path for path, size in sizes.items() if size <= LARGEST_FILE}
    if not _fits(chosen, sizes):
        if not _fits(chosen := code, sizes):
            raise _too_large_error(folder or pipeline.name)
        log.warning("%s is too large to ship: other hosts get only its Python files.", folder)
    shipment = Shipment(skipped=sorted(sizes.keys() - chosen))
    for path in sorted(chosen):
        try:
            shipment.files[path] = Path(path).read_bytes(), os.stat(path).st_mode
        except OSError as error:
            if any(path == ref.file for ref in refs):
                raise ConfigError(f"cannot read {path}: {error.strerror}") from None
            shipment.skipped.append(path)
    return shipment


def for_agents(pipeline: Pipeline) -> Pipeline:
    """The pipeline without a caller's objects and data, which go from the master to each worker.

    An agent needs only the arguments that may be paths to relocate, or secrets to hide.
    """
    if not pipeline.in_python:
        return pipeline

    def texts(settings: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in settings.items() if type(v) is str and len(v) <= limits.NAME}

    stages = tuple(
        replace(stage, engine_args=texts(stage.engine_args), default_sampling_params={})
        for stage in pipeline.stages
    )
    return replace(pipeline, stages=stages, keywords=texts(pipeline.keywords), objects={})


def _folder_files(folder: str, pipeline: Pipeline, refs: list[CodeRef]) -> Iterator[str]:
    """The files to ship from the pipeline's folder. Never hidden ones, which often hold secrets."""
    if not pipeline.in_python:
        yield from project_files(folder) if _is_used(folder, pipeline, refs) else ()
        return
    # A notebook's folder may be a home, so take only code, and what the arguments name.
    if pipeline.objects:
        yield from (str(path) for path in Path(folder).glob("[!.]*.py") if path.is_file())
    imported = filter(None, map(users_file, sys.modules.copy().values()))
    inner = (project_name(os.path.realpath(file), folder) for file in imported)
    tops = {name.partition(os.sep)[0] for name in inner if not os.path.isabs(name)}
    for top in tops.union(ref.module.partition(".")[0] for ref in refs if ref.module):
        yield from (p for p in project_files(os.path.join(folder, top)) if p.endswith(".py"))
    for value in (value for stage in pipeline.stages for value in stage.engine_args.values()):
        if _is_path(value) and is_inside(value, folder):
            yield from [value] if os.path.isfile(value) else project_files(value)


def _code_of(stage: StageSpec) -> list[CodeRef]:
    refs = [stage.stage_type, stage.connector.code, *(getattr(stage, name) for name in HOOKS)]
    return [ref for ref in refs if ref is not None]


def _is_used(folder: str, pipeline: Pipeline, refs: list[CodeRef]) -> bool:
    tops = (ref.module.partition(".")[0] for ref in refs if ref.module)
    arguments = (value for stage in pipeline.stages for value in stage.engine_args.values())
    return (
        any(ref.file for ref in refs)
        or any(os.path.isdir(os.path.join(folder, top)) for top in tops)
        or any(_is_path(value) and is_inside(value, folder) for value in arguments)
    )


def _fits(paths: set[str], sizes: dict[str, int]) -> bool:
    return len(paths) <= MAX_FILES and sum(map(sizes.__getitem__, paths)) <= MAX_BYTES


def _too_large_error(folder: str) -> ConfigError:
    return ConfigError(
        f"{folder} holds too much to ship to other hosts (at most {MAX_FILES:,} files and "
        f"{MAX_BYTES >> 20} MiB). Move the pipeline file and its code to a folder of their own."
    )


def _is_here(path: str, data: bytes) -> bool:
    """Code must be the same. Other files, such as a run's results, may have changed since."""
    with suppress(OSError):
        return Path(path).read_bytes() == data if path.endswith(".py") else os.path.exists(path)
    return False


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and os.path.isabs(value)
