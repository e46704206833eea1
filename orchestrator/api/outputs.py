"""What a caller gets back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsIndex

from orchestrator.config.graph import StageSpec
from orchestrator.errors import RequestFailed
from orchestrator.metrics.figures import request_metrics
from orchestrator.redaction import redact
from orchestrator.scheduler.interface import RequestEvent
from orchestrator.wire.completion import Completion, completions
from orchestrator.wire.merge import merge, type_of
from orchestrator.wire.values import Video


class OmniRequestOutput:
    """One final stage's result for one prompt; or, in a stream, its progress so far."""

    __slots__ = (
        *("_at", "_submitted_at", "_chunks", "_count", "_position", "_stages", "_stats", "_value"),
        *("_meta", "_order", "delta", "error", "final_output_type", "finished", "index"),
        *("dropped", "kept", "prompt", "request_id", "stage_id"),
    )

    def __init__(
        self,
        event: RequestEvent,
        stages: Sequence[StageSpec],
        position: int,
        final_output_type: str | None,
        value: Any,
        meta: dict[str, Any] | None,
    ) -> None:
        request = event.request
        self.request_id = request.id
        self.index = request.index
        self.prompt = request.text
        self.stage_id: int | None = stages[position].stage_id
        self.final_output_type = final_output_type
        self._meta = meta
        self.delta: Any = None
        self.finished = True
        self.error: RequestFailed | None = None
        self.dropped: str | None = None  # The reason, if a stage has dropped the request.
        self.kept = event.kept  # True if it is no part of the answer, and only `keep` delivers it.
        self._value = value
        self._submitted_at = request.submitted_at
        self._at = event.at
        self._stats = event.stats
        self._order = event.order
        self._stages = stages
        self._position = position
        self._chunks: list[Any] | None = None  # The stream's. The first `_count` make `value`.
        self._count = 0

    @property
    def value(self) -> Any:
        """Everything so far. Raises the request's error, if it failed."""
        if self.error is not None:
            raise self.error.with_traceback(None)
        if self._chunks is not None:
            self._value, self._chunks = merge(self._chunks[: self._count]), None
        return self._value

    @property
    def meta(self) -> dict[str, Any]:
        """What the stage attached with `Output`."""
        if self._meta is None:  # Made late: a dict for each output would cost time in the GC.
            self._meta = {}
        return self._meta

    @meta.setter
    def meta(self, meta: dict[str, Any]) -> None:
        self._meta = meta

    @property
    def metrics(self) -> dict[str, Any]:
        """The latency, and what each stage that had ended by then took."""
        tasks = [stats.row(self._order) for stats in self._stats]
        return request_metrics(self._submitted_at, self._at, self._position, tasks, self._stages)

    @property
    def dropped_items(self) -> list[dict[str, Any]]:
        """The `stage_id`, `item` and `reason` of each item that a `for_each` has left out."""
        found = [(each.position, *each.dropped_item) for each in self._stats if each.dropped_item]
        return [
            {"stage_id": self._stages[position].stage_id, "item": item, "reason": redact(reason)}
            for position, item, reason in sorted(found)
        ]

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        self._stats = [stats.only(self._order) for stats in self._stats]  # Not others' figures.
        return super().__reduce_ex__(protocol)

    # The attributes that vLLM-Omni's outputs have.

    is_pipeline_output = True

    @property
    def prompt_token_ids(self) -> list[int] | None:
        return self.meta.get("prompt_token_ids")

    @property
    def outputs(self) -> list[Completion]:
        return completions(self.value, self.meta)

    @property
    def images(self) -> list[Any]:
        if isinstance(value := self.value, Video):
            return [value.frames.astype("float32") / 255]
        if type_of(value) != "image":
            return []
        return value if isinstance(value, list) else [value]

    @property
    def multimodal_output(self) -> dict[str, Any]:
        return self.outputs[0].multimodal_output

    @property
    def request_output(self) -> _OneOrList:
        return _OneOrList([self])

    def __repr__(self) -> str:
        if self.error is not None:
            body = f"error={self.error!r}"
        elif self.dropped is not None:
            body = f"dropped={self.dropped!r}"
        else:
            body = f"value={self.value!r:.200}" if self.finished else f"delta={self.delta!r:.200}"
        return f"OmniRequestOutput(index={self.index}, stage_id={self.stage_id}, {body})"


def metrics_of(outputs: Sequence[OmniRequestOutput]) -> dict[str, Any]:
    """The metrics of a whole request, which are those of its last output."""
    return (outputs[0] if len(outputs) == 1 else max(outputs, key=lambda out: out._at)).metrics


def dropped_items_of(outputs: Sequence[OmniRequestOutput]) -> list[dict[str, Any]]:
    """The dropped items of the requests that these outputs belong to, each listed once."""
    by_request = {out._order: out for out in outputs}
    return [item for out in by_request.values() for item in out.dropped_items]


class _OneOrList(list[OmniRequestOutput]):
    """vLLM-Omni's `request_output` is a list in some releases, and the output itself in others."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self[0], name)

    @property
    def index(self) -> int:  # type: ignore[override]
        return self[0].index
