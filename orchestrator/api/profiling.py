"""Runs torch's profiler in chosen stages, and writes what it found on the caller's machine."""

from __future__ import annotations

import os
import re
import tempfile
import time
from pathlib import Path

from orchestrator.api.base import OmniBase
from orchestrator.api.controls import Control, Stages, positions_of
from orchestrator.engine.commands import UserCall, call_workers
from orchestrator.errors import InvalidRequest, OmniError


def start_profile(self: OmniBase, stages: Stages = None) -> Control[None]:
    """Start torch's profiler in every worker of these stages; by default, of all."""
    positions = positions_of(self, stages)
    runtimes = [self._engine.info.stages[position].spec.runtime for position in positions]
    if sum(each.num_replicas for each in runtimes if not each.process) > 1:
        raise InvalidRequest("torch runs one profiler in a process: choose one inline stage")
    _writable_folder(self)  # Fail before there is a profile to lose.
    yield call_workers(UserCall.builtin("start_profile"), positions)


def stop_profile(self: OmniBase, stages: Stages = None) -> Control[dict[str, list[str]]]:
    """Stop it, and return the paths of the Chrome `traces` and of the `tables` of operators."""
    positions, folder = positions_of(self, stages), _writable_folder(self)
    replies = yield call_workers(UserCall.builtin("stop_profile"), positions)
    saved: dict[str, list[str]] = {"traces": [], "tables": []}
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    for reply in replies:
        spec = self._engine.info.stages[reply.position].spec
        stage = f"stage{spec.stage_id}-{re.sub(r'[^A-Za-z0-9_]+', '_', spec.name)[:40]}"
        for rank, found in enumerate(reply.by_rank()):
            if found is not None:
                stem = folder / f"{stamp}-{stage}-worker{reply.replica}-rank{rank}"
                (trace := stem.with_suffix(".json")).write_bytes(found[0])
                (table := stem.with_suffix(".txt")).write_text(found[1], encoding="utf-8")
                saved["traces"].append(str(trace))
                saved["tables"].append(str(table))
    return saved


def _writable_folder(omni: OmniBase) -> Path:
    folder = Path(omni._engine.config.profile_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OmniError(
            f"profiles can't be written to {folder}: {error.strerror}. Set profile_dir."
        ) from None
    return folder
