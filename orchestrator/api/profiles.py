"""Runs torch's profiler in chosen stages, and writes what it found on the caller's machine."""

from __future__ import annotations

import os
import re
import tempfile
import time
from concurrent.futures import Future
from math import inf
from pathlib import Path

from orchestrator.api.controls import Stages, positions_of, rank_values
from orchestrator.api.front import Front
from orchestrator.api.pending import Pending
from orchestrator.engine.control.collective import UserCall
from orchestrator.engine.control.rpc import RpcCall, RpcResult
from orchestrator.errors import InvalidRequest, OmniError


def start_profile(self: Front, stages: Stages = None) -> Pending[None]:
    """Start torch's profiler in every worker of these stages; by default, of all."""
    positions = positions_of(self, stages)
    runtimes = [self._stages[position].runtime for position in positions]
    if sum(each.num_replicas for each in runtimes if not each.process) > 1:
        raise InvalidRequest("torch runs one profiler in a process: choose one inline stage")
    _folder(self)  # Before there is anything to lose.
    return Pending(_call(self, "start_profile", positions), lambda _: None)


def stop_profile(self: Front, stages: Stages = None) -> Pending[dict[str, list[str]]]:
    """Stop it, and return the paths of the Chrome `traces` and of the `tables` of operators."""
    positions, folder = positions_of(self, stages), _folder(self)
    return Pending(_call(self, "stop_profile", positions), lambda found: _save(found, folder))


def _call(front: Front, method: str, positions: list[int]) -> Future[list[RpcResult]]:
    entry = UserCall(RpcCall.of(method, builtin=True), positions)
    return front._engine.operate(front._engine.controller.collective.call(method, entry, None, inf))


def _folder(front: Front) -> Path:
    folder = Path(front._options.profile_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OmniError(
            f"profiles can't be written to {folder}: {error.strerror}. Set profile_dir."
        ) from None
    return folder


def _save(outcomes: list[RpcResult], folder: Path) -> dict[str, list[str]]:
    saved: dict[str, list[str]] = {"traces": [], "tables": []}
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    for outcome in outcomes:
        spec = outcome.replica.spec
        stage = f"stage{spec.stage_id}-{re.sub(r'[^A-Za-z0-9_]+', '_', spec.name)[:40]}"
        for rank, found in enumerate(rank_values(outcome)):
            if found is None:
                continue
            stem = folder / f"{stamp}-{stage}-worker{outcome.replica.place.replica}-rank{rank}"
            (trace := stem.with_suffix(".json")).write_bytes(found[0])
            (table := stem.with_suffix(".txt")).write_text(found[1], encoding="utf-8")
            saved["traces"].append(str(trace))
            saved["tables"].append(str(table))
    return saved
