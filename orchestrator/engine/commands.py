"""All that other threads can ask of the engine's loop, besides running a request.

Most lines here name a method of the scheduler or the controller, and turn it into a function that
takes the same arguments and returns a `Command`. So `engine.post(commands.chunks_read(request, 8))`
has the loop call `scheduler.on_chunks_read(request, 8)`, and mypy checks the arguments. The loop
runs commands in the order of their posting, and their results refer to none of its state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from typing import Any, Generic, ParamSpec, TypeVar

from orchestrator.engine.control.collective import UserCall as UserCall
from orchestrator.engine.control.controller import Controller
from orchestrator.engine.control.operations import Operation
from orchestrator.engine.control.sleep import TAGS as TAGS
from orchestrator.engine.parts import EngineParts
from orchestrator.errors import EngineDeadError
from orchestrator.scheduler.interface import Submission

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Command(Generic[T]):
    run: Callable[[EngineParts], T]
    cancel: Callable[[str], object] = lambda reason: None  # If the engine ends before `run` has.


# Its `run` returns an operation, which waits for workers: see `control/operations.py`.
ControlCommand = Command[Operation[T]]


def _command(method: Callable[[EngineParts], Callable[P, T]]) -> Callable[P, Command[T]]:
    def make(*args: P.args, **kwargs: P.kwargs) -> Command[T]:
        return Command(lambda engine: method(engine)(*args, **kwargs))

    return make


def _in_turn(
    method: Callable[[Controller], Callable[P, Operation[T]]],
) -> Callable[P, ControlCommand[T]]:
    """For operations that run one at a time. A `deadline` also bounds the wait for the others."""

    def make(*args: P.args, **kwargs: P.kwargs) -> ControlCommand[T]:
        def run(engine: EngineParts) -> Operation[T]:
            deadline: Any = kwargs.get("deadline", inf)
            operation = method(engine.controller)(*args, **kwargs)
            return engine.controller.operations.in_turn(operation, deadline)

        return Command(run)

    return make


prompt_chunk = _command(lambda engine: engine.scheduler.on_prompt_chunk)
chunks_read = _command(lambda engine: engine.scheduler.on_chunks_read)
open_session = _command(lambda engine: engine.scheduler.open_session)
interrupt_session = _command(lambda engine: engine.scheduler.interrupt_session)
reset_session = _command(lambda engine: engine.scheduler.reset_session)
close_session = _command(lambda engine: engine.scheduler.close_session)
count_invalid = _command(lambda engine: engine.recorder.count_invalid)
lease_memory = _command(lambda engine: engine.lease_memory)
status = _command(lambda engine: engine.status)

call_workers = _command(lambda engine: engine.controller.collective.call)
abandon_call = _command(lambda engine: engine.controller.collective.abandon)
forget_replay = _command(lambda engine: engine.controller.forget_replay)
list_loras = _command(lambda engine: engine.controller.lora.list_loaded)

sleep = _in_turn(lambda controller: controller.sleep.sleep)
wake_up = _in_turn(lambda controller: controller.sleep.wake_up)
pause = _in_turn(lambda controller: controller.sleep.pause)
resume = _in_turn(lambda controller: controller.sleep.resume)
add_lora = _in_turn(lambda controller: controller.lora.add)
remove_lora = _in_turn(lambda controller: controller.lora.remove)
set_lora_stack = _in_turn(lambda controller: controller.lora.set_stack)
reload = _in_turn(lambda controller: controller.reloader.reload)


def abort(requests: Sequence[Submission | str], *code_and_reason: str) -> Command[None]:
    """Abort requests, or those with these ids, all in the same turn."""

    def run(engine: EngineParts) -> None:
        for request in requests:
            if isinstance(request, str):
                engine.scheduler.abort_id(request)
            else:
                engine.scheduler.abort(request, *code_and_reason)

    return Command(run)


def start_operation(command: ControlCommand[T], future: Future[T]) -> Command[None]:
    def operation(engine: EngineParts) -> Operation[T]:
        try:
            return (yield from command.run(engine))
        finally:
            engine.publish()  # The caller must see the change as soon as it has the result.

    return Command(
        lambda engine: engine.controller.operations.start(operation(engine), future),
        cancel=lambda reason: future.set_exception(EngineDeadError(reason)),
    )
