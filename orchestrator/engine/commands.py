"""What other threads can ask of the engine's loop, besides running a request.

A `Command` is done at once, in one turn of the loop. A `ControlCommand` starts an operation that
waits for workers (see `control/operations.py`). The loop takes both in the order of their posting,
and their results refer to none of its state.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from itertools import takewhile
from math import inf
from queue import SimpleQueue
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from orchestrator.config.contents import existing_paths
from orchestrator.connectors.arena import Lease
from orchestrator.engine.control.collective import UserCall
from orchestrator.engine.control.controller import Controller
from orchestrator.engine.control.operations import Operation
from orchestrator.engine.control.rpc import RpcCall, RpcResult, failure
from orchestrator.engine.control.sleep import TAGS
from orchestrator.engine.control.source_files import SourceFiles
from orchestrator.engine.parts import EngineParts
from orchestrator.engine.status import EngineStatus, WorkerReply
from orchestrator.errors import EngineDeadError
from orchestrator.scheduler.interface import EncodedValue, SessionHandle, Submission

T = TypeVar("T")


class Command(Struct, Generic[T], frozen=True):
    def run(self, engine: EngineParts) -> T:
        raise NotImplementedError

    def cancel(self, reason: str) -> None:
        """Called in place of `run` if the engine ends first."""


class ControlCommand(Struct, frozen=True):
    def start(self, controller: Controller) -> Operation[Any]:
        raise NotImplementedError


class WithReply(Command[None], frozen=True):
    """Run a command for a thread that waits for its result."""

    command: Command[Any]
    reply: SimpleQueue[Any]  # Not a `Future`, whose lock Ctrl-C could leave held.

    def run(self, engine: EngineParts) -> None:
        result = None
        try:
            result = self.command.run(engine)
        finally:  # An exception ends the engine, and must not leave the thread waiting.
            self.reply.put(result)

    def cancel(self, reason: str) -> None:
        self.reply.put(None)


class StartOperation(Command[None], frozen=True):
    command: ControlCommand
    future: Future[Any]

    def run(self, engine: EngineParts) -> None:
        engine.controller.operations.start(self._operation(engine), self.future)

    def cancel(self, reason: str) -> None:
        self.future.set_exception(EngineDeadError(reason))

    def _operation(self, engine: EngineParts) -> Operation[Any]:
        try:
            return (yield from self.command.start(engine.controller))
        finally:
            engine.publish()  # The caller must see the change as soon as it has the result.


# Requests and sessions.


class AbortRequests(Command[None], frozen=True):
    requests: list[Submission]
    code: str = "aborted"
    reason: str = "the request was aborted"

    def run(self, engine: EngineParts) -> None:
        for request in self.requests:
            engine.scheduler.abort(request, self.code, self.reason)


class AbortIds(Command[None], frozen=True):
    ids: list[str]

    def run(self, engine: EngineParts) -> None:
        for request_id in self.ids:
            engine.scheduler.abort_id(request_id)


class PromptChunk(Command[None], frozen=True):
    request: Submission
    chunk: EncodedValue | None  # None ends the streamed prompt.

    def run(self, engine: EngineParts) -> None:
        engine.scheduler.on_prompt_chunk(self.request, self.chunk)


class ChunksRead(Command[None], frozen=True):
    request: Submission
    units: int

    def run(self, engine: EngineParts) -> None:
        engine.scheduler.on_chunks_read(self.request, self.units)


class CountInvalid(Command[None], frozen=True):
    """Count, in the metrics, a prompt that was refused before it became a request."""

    def run(self, engine: EngineParts) -> None:
        engine.recorder.count_invalid()


class ChangeSession(Command[None], frozen=True):
    change: Literal["open", "interrupt", "reset", "close"]
    session: SessionHandle

    def run(self, engine: EngineParts) -> None:
        methods: dict[str, Callable[[SessionHandle], None]] = {
            "open": engine.scheduler.open_session,
            "interrupt": engine.scheduler.interrupt_session,
            "reset": engine.scheduler.reset_session,
            "close": engine.scheduler.close_session,
        }
        methods[self.change](self.session)


class LeaseMemory(Command[Lease | None], frozen=True):
    size: int

    def run(self, engine: EngineParts) -> Lease | None:
        return engine.lease_memory(self.size)


class GetStatus(Command[EngineStatus], frozen=True):
    with_totals: bool

    def run(self, engine: EngineParts) -> EngineStatus:
        return engine.status(self.with_totals)


# Control operations. Those that change the pipeline run `in_turn`, one at a time.


class CallWorkers(ControlCommand, frozen=True):
    """A `collective_rpc`. Make it on the caller's thread, since that looks at files."""

    label: str
    call: UserCall
    replay: Hashable = None
    deadline: float = inf

    @classmethod
    def of(
        cls,
        method: str | Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        encoded: EncodedValue,
        positions: list[int],
        replay: Hashable,
        deadline: float,
    ) -> CallWorkers:
        if isinstance(method, str):
            label, rpc = repr(method), RpcCall(method, encoded)
        else:
            label = getattr(method, "__name__", "the callable")
            rpc = RpcCall("callable", encoded, builtin=True)
        values = [*args, *kwargs.values()]
        files = SourceFiles(existing_paths(values), read_only=method == "update_weights")
        names = frozenset(kwargs).union(*map(_names_in, values))
        return cls(label, UserCall(rpc, positions, files, names), replay, deadline)

    @classmethod
    def builtin(cls, method: str, positions: list[int]) -> CallWorkers:
        return cls(method, UserCall(RpcCall.of(method, builtin=True), positions))

    def start(self, controller: Controller) -> Operation[list[WorkerReply]]:
        call = controller.collective.call(self.label, self.call, self.replay, self.deadline)
        return _replies((yield from call))


class AbandonCall(Command[None], frozen=True):
    command: CallWorkers

    def run(self, engine: EngineParts) -> None:
        self.command.call.abandoned = True


class ForgetReplay(ControlCommand, frozen=True):
    key: Hashable

    def start(self, controller: Controller) -> Operation[bool]:
        yield from ()
        return controller.forget_replay(self.key)


class Sleep(ControlCommand, frozen=True):
    level: int
    abort: bool
    deadline: float

    def start(self, controller: Controller) -> Operation[list[WorkerReply]]:
        sleep = controller.sleep.sleep(self.level, self.abort, self.deadline)
        return _replies((yield from controller.operations.in_turn(sleep, self.deadline)))


class WakeUp(ControlCommand, frozen=True):
    tags: frozenset[str] = TAGS

    def start(self, controller: Controller) -> Operation[None]:
        return controller.operations.in_turn(controller.sleep.wake_up(self.tags))


class Pause(ControlCommand, frozen=True):
    abort: bool
    deadline: float

    def start(self, controller: Controller) -> Operation[None]:
        pause = controller.sleep.pause(self.abort, self.deadline)
        return controller.operations.in_turn(pause, self.deadline)


class Resume(ControlCommand, frozen=True):
    def start(self, controller: Controller) -> Operation[None]:
        return controller.operations.in_turn(controller.sleep.resume())


class AddLora(ControlCommand, frozen=True):
    lora_request: Any
    positions: list[int]

    def start(self, controller: Controller) -> Operation[None]:
        return controller.operations.in_turn(controller.lora.add(self.lora_request, self.positions))


class RemoveLora(ControlCommand, frozen=True):
    lora_int_id: int

    def start(self, controller: Controller) -> Operation[bool]:
        return controller.operations.in_turn(controller.lora.remove(self.lora_int_id))


class SetLoraStack(ControlCommand, frozen=True):
    stack: list[tuple[str, float]]

    def start(self, controller: Controller) -> Operation[None]:
        return controller.operations.in_turn(controller.lora.set_stack(self.stack))


class ListLoras(ControlCommand, frozen=True):
    """Gives the ids of the added adapters, and what each worker says that it has loaded."""

    def start(self, controller: Controller) -> Operation[tuple[list[int], list[WorkerReply]]]:
        results = yield from controller.rpc.broadcast(RpcCall.of("list_loras"))
        if error := failure("list_loras", results):
            raise error
        return list(controller.lora.added), _replies(results)


class Reload(ControlCommand, frozen=True):
    position: int
    changes: dict[str, Any]

    def start(self, controller: Controller) -> Operation[None]:
        reload = controller.reloader.reload(self.position, self.changes)
        return controller.operations.in_turn(reload)


def _replies(results: list[RpcResult]) -> list[WorkerReply]:
    replies = [
        WorkerReply(r.position, r.place.replica, r.label, r.spec.runtime.group_size, values)
        for r, values in ((result.replica, result.values) for result in results)
    ]
    return sorted(replies, key=lambda reply: (reply.position, reply.replica))


def _names_in(argument: Any) -> Iterable[str]:
    """The keys of a dict, or of a list of (name, value) pairs as from `named_parameters()`."""
    if isinstance(argument, list | tuple):
        pairs = takewhile(lambda item: type(item) is tuple and len(item) == 2, argument)
        return (name for name, _ in pairs if isinstance(name, str))
    return map(str, argument) if isinstance(argument, Mapping) else ()
