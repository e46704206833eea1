"""What a started pipeline takes and gives, read from its graph and its stages' traits."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from orchestrator.api.params import SamplingParams
from orchestrator.engine.status import StartedPipeline
from orchestrator.errors import ConfigError


@dataclass(frozen=True, eq=False)
class StageInfo:
    position: int
    stage_id: int
    name: str
    sources: tuple[int, ...]  # Positions. Empty for a stage that reads the prompt.
    final: bool
    kind: str | None  # Its output type, if it declares one.
    params_type: str | None  # None for a user's stage that takes any parameter.
    param_names: frozenset[str]
    defaults: dict[str, Any]
    listens: bool  # Such a stage may take text for the path of a sound file.

    @property
    def is_language_model(self) -> bool:
        """Whether it is a language model, which reads `messages` and answers them."""
        return self.params_type == SamplingParams.__name__


class PipelineInfo:
    def __init__(self, started: StartedPipeline) -> None:
        self.started = started
        positions = {spec.stage_id: at for at, spec in enumerate(started.pipeline.stages)}
        self.stages = [
            StageInfo(
                at,
                stage.spec.stage_id,
                stage.spec.name,
                tuple(positions[source] for source in stage.spec.engine_input_source),
                stage.spec.final_output,
                stage.output_type,
                stage.traits.params_type,
                frozenset(stage.traits.param_names),
                stage.spec.default_sampling_params,
                stage.traits.listens,
            )
            for at, stage in enumerate(started.stages)
        ]
        finals = (stage for stage in self.stages if stage.final)
        self.finals = sorted(finals, key=lambda stage: len(self.upstream([stage])))
        self.input_media = started.input_media
        listeners = [stage for stage in self.stages if self._hears_client(stage)]
        self.needs_sound = bool(listeners)
        # A first stage that listens is never handed a chat's text, which is for the later ones.
        later = [stage for stage in self.stages if stage.sources]
        self.takes_typed_chats = bool(later) and not set(later).intersection(listeners)
        # A language model after it reads the text that comes beside the sound.
        self.takes_typed_steps = self.takes_typed_chats and any(
            each.is_language_model for each in later
        )

    def finals_giving(self, kind: str) -> list[StageInfo]:
        """The final stages of this type; or else those whose values will tell. Upstream first."""
        declared = [stage for stage in self.finals if stage.kind == kind]
        return declared or [stage for stage in self.finals if stage.kind is None]

    def upstream(self, stages: Iterable[StageInfo]) -> list[StageInfo]:
        """These stages and all that they read from, the nearest first."""
        found = list(stages)
        for stage in found:
            found += [self.stages[at] for at in stage.sources if self.stages[at] not in found]
        return found

    def _hears_client(self, stage: StageInfo) -> bool:
        """Whether a client's text could reach a stage that would open it as a file."""
        if not stage.listens:
            return False
        sources = [self.stages[at] for at in stage.sources]
        for source in sources:
            if source.kind == "text":
                raise ConfigError(
                    f"{stage.name} would take the text of {source.name} for a file's path, which "
                    "a client could choose. To serve this pipeline, hand it Audio."
                )
        return not sources or any(source.kind != "audio" for source in sources)
