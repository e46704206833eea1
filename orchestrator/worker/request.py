"""What a stage is handed for each request, and what it hands back from a step or a hook."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, overload

import msgspec

from orchestrator.media.decoding import decode_media, items_of

if TYPE_CHECKING:
    from PIL.Image import Image

    from orchestrator.wire.values import Audio, Video


class Request:
    """One request, as one stage sees it. Make one yourself to call a stage in a test."""

    id: str
    input: Any
    cancelled = False
    """Turns true on abort or timeout, even while the stage computes."""
    paused = False
    """True while this request's reader is behind. A `StepStage` should then skip it."""
    streaming = False
    """True if the input arrives in chunks; `input` is then None."""
    session: dict[str, Any] | None = None
    rendered_prompt: dict[str, Any] | None = None
    """`prompt` with the text of the stage's `input_template`, at a first stage or beside media."""
    round = 0
    """In a loop, how often the request has been sent back."""
    dropped_items: Sequence[dict[str, int]] = ()
    """The `stage_id` and the place, `item`, of each item that a `for_each` source has dropped."""

    prompt: dict[str, Any]
    params: Any
    meta: dict[str, Any]
    companions: dict[str, Any]

    def __init__(
        self,
        input: Any = None,
        *,
        id: str = "request",
        prompt: dict[str, Any] | None = None,
        params: Any = None,
        meta: dict[str, Any] | None = None,
        companions: dict[str, Any] | None = None,
        round: int = 0,
    ) -> None:
        self.id = id
        self.input = input
        self.prompt = {"prompt": input} if prompt is None else prompt
        self.params = {} if params is None else params
        self.meta = meta or {}
        self.companions = companions or {}
        self.round = round

    @cached_property
    def state(self) -> dict[str, Any]:
        """A dict for the stage's own use, kept for as long as the request lasts."""
        return {}

    @property
    def cancelling(self) -> bool:
        """`cancelled`, except that in a group it may turn true within a call, on rank 0 alone."""
        return self.cancelled

    @overload
    def media(self, kind: Literal["image"], *, keep_alpha: bool = ...) -> list[Image]: ...
    @overload
    def media(self, kind: Literal["audio"]) -> list[Audio]: ...
    @overload
    def media(self, kind: Literal["video"]) -> list[Video]: ...
    @overload
    def media(self, kind: str, *, keep_alpha: bool = ...) -> list[Any]: ...
    def media(self, kind: str, *, keep_alpha: bool = False) -> list[Any]:
        """The prompt's "image", "audio" or "video" items, in order, as `decode_media` gives them.

        Each call decodes them again. An item that cannot be read raises `InvalidRequest`.
        """
        items = items_of(self.prompt, kind)
        return [decode_media(kind, item, name, keep_alpha=keep_alpha) for name, item in items]

    def progress(self, done: int, total: int) -> None:
        """Tell a streaming caller how far the work is. It also restarts the `timeout_s` clock."""

    def chunk(self, value: Any) -> StepEvent:
        """For `StepStage.step`: the next part of this request's output."""
        return StepEvent("chunk", self, value)

    def done(self, value: Any = None) -> StepEvent:
        """For `StepStage.step`: the end. After chunks, a value other than None is the last one."""
        return StepEvent("done", self, value)

    def fail(self, exception: Exception) -> StepEvent:
        """For `StepStage.step`: this request fails, and the others go on."""
        return StepEvent("fail", self, exception)

    def __repr__(self) -> str:
        return f"<Request {self.id}>"


class StepEvent(msgspec.Struct, frozen=True):
    """What one step did for one request. Made by `Request.chunk`, `done` and `fail`."""

    kind: Literal["chunk", "done", "fail"]
    request: Request
    value: Any


@dataclass
class Companion:
    """A second prompt that runs stage 0 beside its parent, such as a negative prompt."""

    prompt: Any
    role: str
    request_id_suffix: str = ""

    def __post_init__(self) -> None:
        self.request_id_suffix = self.request_id_suffix or f"__{self.role}"
