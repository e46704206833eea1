"""The stage that a worker hosts: importing its code, constructing it, and closing it."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

from orchestrator.config.graph import StageTraits
from orchestrator.config.values import OUTPUT_TYPES
from orchestrator.connectors import stores
from orchestrator.connectors.reader import unpack
from orchestrator.errors import ConfigError, InvalidRequest
from orchestrator.media.decoding import KINDS
from orchestrator.redaction import remember_secrets
from orchestrator.wire import messages as m
from orchestrator.wire import modules
from orchestrator.worker import accelerator, loading
from orchestrator.worker.blame import log
from orchestrator.worker.collector import importing
from orchestrator.worker.runners.intake import Hooks, make_params
from orchestrator.worker.stage import Stage


class Tenant:
    target: Any  # These three are known once its code has been imported.
    hooks: Hooks
    traits: StageTraits
    followers: tuple[int, ...] = ()  # In a group, the process ids of ranks 1 and up.

    def __init__(self, inline: bool = False) -> None:
        self._inline = inline
        self._stage: Stage | None = None

    def import_code(self, assign: m.Assign) -> None:
        remember_secrets()  # Of this host's environment, which the master may not know.
        if assign.folder and assign.masters_folder:
            modules.map_folder(assign.folder, assign.masters_folder)
        resolve = partial(loading.resolve, beside=assign.folder)
        with nullcontext() if self._inline else importing():
            self.target = resolve(assign.stage)
            self.hooks = {name: resolve(ref) for name, ref in assign.hooks.items()}
        stores.open_connectors(assign.stores, resolve)
        self.traits = loading.describe(self.target, assign.stage.text)

    def load(self, load: m.Load) -> Stage:
        engine_args, default_params = unpack(load.engine_args), unpack(load.default_params)
        remember_secrets(engine_args, default_params)
        try:
            if self.traits.params_type is not None:
                make_params(self.target.params_type, default_params)
        except InvalidRequest as error:
            raise ConfigError(f"default_sampling_params: {error}") from None
        stage = self._stage = loading.construct(self.target, engine_args)
        if load.max_batch_size is not None:
            stage.max_batch_size = load.max_batch_size
        if not isinstance(stage.max_batch_size, int) or stage.max_batch_size < 1:
            raise ConfigError(f"max_batch_size must be 1 or more, not {stage.max_batch_size!r}")
        if stage.output_type not in (None, *OUTPUT_TYPES):
            raise ConfigError(f"output_type must be one of {', '.join(OUTPUT_TYPES)}")
        if not set(stage.input_media or ()) <= set(KINDS):
            raise ConfigError(f"input_media must be a list of some of {', '.join(KINDS)}")
        stage.warmup()
        if not self._inline:
            accelerator.tidy_after_loading()
        return stage

    def close(self) -> None:
        stage, self._stage = self._stage, None
        if stage is not None:
            try:
                stage.close()
            except Exception:
                log.exception("close() raised")
