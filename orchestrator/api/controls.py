"""The methods that steer a running pipeline. They check their arguments, and start an operation."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import takewhile
from math import inf, isfinite
from time import monotonic
from typing import Any, Literal

from orchestrator.api.call import check_timeout, is_number, read_result
from orchestrator.api.front import Front
from orchestrator.api.params import LoRARequest
from orchestrator.api.pending import Pending
from orchestrator.config.arguments import check_stage_arguments
from orchestrator.config.contents import existing_paths
from orchestrator.engine.control.collective import UserCall
from orchestrator.engine.control.operations import Operation
from orchestrator.engine.control.rpc import RpcCall, RpcResult, failure
from orchestrator.engine.control.sleep import TAGS
from orchestrator.engine.control.source_files import SourceFiles
from orchestrator.errors import InvalidRequest, RpcError, suggest
from orchestrator.metrics.memory.plan import check_memory
from orchestrator.scheduler.interface import (
    EncodedValue,
)
from orchestrator.wire.codec import CodecError

Mode = Literal["wait", "abort"]
Stages = Iterable[int | str] | int | str | None


def collective_rpc(
    self: Front,
    method: str | Callable[..., Any],
    timeout: float | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    stage_ids: Stages = None,
    replay: Hashable | None = None,
) -> Pending[list[list[Any]]]:
    """Call a stage's method on every worker, and return a list by stage of lists by worker.

    A callable is given the stage, and then `args`. The last call under each `replay` key, and of
    each method marked `@replayed`, is made again on any worker that starts later. `replay=False`
    keeps a marked method's call from that.
    """
    positions, deadline = positions_of(self, stage_ids), _deadline(timeout)
    if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping | None):
        raise InvalidRequest("args must be a tuple or a list, and kwargs a dict")
    _check_key(replay)
    if callable(method):
        what, name, args = (
            getattr(method, "__name__", "the callable"),
            "callable",
            (_pickled(method), *args),
        )
    elif isinstance(method, str) and not method.startswith("_"):
        what, name = repr(method), method
    else:
        raise RpcError(f"method must be the name of a public method, or a callable, not {method!r}")
    kwargs = dict(kwargs or {})
    try:
        payload, leases = self._connector.pack((tuple(args), kwargs), "(args, kwargs)")
    except CodecError as error:
        raise InvalidRequest(str(error)) from None
    values = [*args, *kwargs.values()]
    entry = UserCall(
        RpcCall(name, EncodedValue(payload, payload.size, leases), callable(method)),
        positions,
        SourceFiles(existing_paths(values), read_only=name == "update_weights"),
        frozenset(kwargs).union(*map(_names_in, values)),
    )
    engine = self._engine

    def give_up() -> None:
        entry.abandoned = True
        engine.post(_nothing)  # Wakes the loop.

    operation = engine.controller.collective.call(what, entry, replay, deadline)
    return Pending(engine.operate(operation), lambda found: by_stage(found, positions), give_up)


def _names_in(argument: Any) -> Iterable[str]:
    """The keys of a dict, or of a list of (name, value) pairs as from `named_parameters()`."""
    if isinstance(argument, list | tuple):
        pairs = takewhile(lambda item: type(item) is tuple and len(item) == 2, argument)
        return (name for name, _ in pairs if isinstance(name, str))
    return map(str, argument) if isinstance(argument, Mapping) else ()


def forget_replay(self: Front, key: Hashable) -> Pending[bool]:
    """Stop repeating the call under this `replay` key, or of the `@replayed` method of this name.

    False if there was none.
    """

    def forget() -> Operation[bool]:
        yield from ()
        return self._engine.controller.forget_replay(key)

    _check_key(key)
    return Pending(self._engine.operate(forget()), bool)


def sleep(
    self: Front, level: int = 1, mode: Mode = "wait", timeout: float | None = None
) -> Pending[list[list[dict[str, int] | None]]]:
    """Drain, then have the stages give up their memory: 1 offloads the weights, 2 drops them.

    `timeout` bounds the drain. Returns the bytes that each worker was measured to free.
    """
    if type(level) is not int or level not in (1, 2):
        raise InvalidRequest(f"level must be 1 or 2, not {level!r}")
    deadline, everywhere = _deadline(timeout), positions_of(self, None)
    operation = self._engine.controller.sleep.sleep(level, _aborts(mode), deadline)
    return _in_turn(self, operation, lambda found: by_stage(found, everywhere), deadline)


def wake_up(self: Front, tags: Iterable[str] | str | None = None) -> Pending[None]:
    """Wake "weights", "kv_cache" or both. Requests run again once both are awake."""
    wanted = list(TAGS) if tags is None else _listed(tags)
    for tag in (each for each in wanted if not isinstance(each, str) or each not in TAGS):
        raise InvalidRequest(f"there is no tag {tag!r}. {suggest(str(tag), TAGS)}")
    return _in_turn(self, self._engine.controller.sleep.wake_up(frozenset(wanted)), _nothing)


def pause_generation(
    self: Front, mode: Mode = "wait", timeout: float | None = None
) -> Pending[None]:
    """Drain, and hold new requests until `resume_generation`. Nothing is unloaded."""
    deadline = _deadline(timeout)
    return _in_turn(
        self, self._engine.controller.sleep.pause(_aborts(mode), deadline), _nothing, deadline
    )


def resume_generation(self: Front) -> Pending[None]:
    """Let the requests that were held run."""
    return _in_turn(self, self._engine.controller.sleep.resume(), _nothing)


def add_lora(self: Front, lora_request: LoRARequest, stage_ids: Stages = None) -> Pending[bool]:
    """Load an adapter on every worker that takes adapters, or on none."""
    if not isinstance(lora_request, LoRARequest):
        raise InvalidRequest(f"add_lora takes a LoRARequest, not {lora_request!r}")
    operation = self._engine.controller.lora.add(lora_request, positions_of(self, stage_ids))
    return _in_turn(self, operation, lambda _: True)


def remove_lora(self: Front, lora_int_id: int) -> Pending[bool]:
    """Unload an adapter, and take it off the stack. False if it had not been added."""
    if type(lora_int_id) is not int:
        raise InvalidRequest(f"remove_lora takes an adapter's lora_int_id, not {lora_int_id!r}")
    return _in_turn(self, self._engine.controller.lora.remove(lora_int_id), bool)


def list_loras(self: Front) -> Pending[list[int]]:
    """The ids of the adapters that are loaded."""
    controller, added = self._engine.controller, self._engine.controller.lora.added

    def ask() -> Operation[tuple[list[int], list[RpcResult]]]:
        outcomes = yield from controller.rpc.broadcast(RpcCall.of("list_loras"))
        if error := failure("list_loras", outcomes):
            raise error
        return list(added), outcomes

    def ids(found: tuple[list[int], list[RpcResult]]) -> list[int]:
        listed = (ids for outcome in found[1] for ids in rank_values(outcome))
        return sorted({*found[0], *(each for ids in listed for each in ids or ())})

    return Pending(self._engine.operate(ask()), ids)


def set_lora_stack(self: Front, stack: Iterable[tuple[str, float]] | None) -> Pending[None]:
    """Apply these added adapters, by name and scale, to each request that names none itself."""
    pairs = _listed(stack.items() if isinstance(stack, Mapping) else stack or ())
    for pair in pairs:
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)
        if not (is_pair and is_number(pair[1]) and isfinite(pair[1])):
            raise InvalidRequest(f"the stack is a list of (name, scale), and {pair!r} is not one")
    checked = [(name, float(scale)) for name, scale in pairs]
    return _in_turn(self, self._engine.controller.lora.set_stack(checked), _nothing)


def reload(self: Front, stage_id: int | str, **engine_args: Any) -> Pending[None]:
    """Restart a stage's replicas one by one, with these arguments laid over its own.

    Requests wait meanwhile. If the stage fails to load, it serves as before, and this raises.
    """
    [position] = positions_of(self, [stage_id])
    startup, number = self._engine.startup, self._stages[position].stage_id
    traits = startup.loader.traits[number]
    changes = check_stage_arguments(startup.pipeline, number, traits, engine_args)
    orders = startup.loader.configs
    arguments = {spec.stage_id: orders[at].engine_args for at, spec in enumerate(self._stages)}
    check_memory(
        startup.pipeline, self._placement, arguments | {number: arguments[number] | changes}
    )
    return _in_turn(self, self._engine.controller.reloader.reload(position, changes), _nothing)


def positions_of(front: Front, stages: Stages) -> list[int]:
    specs = front._stages
    if stages is None:
        return list(range(len(specs)))
    known = {key: at for at, spec in enumerate(specs) for key in (spec.stage_id, spec.name)}
    named = _listed(stages)
    for stage in named or ["in an empty list"]:
        if type(stage) not in (int, str) or stage not in known:
            choices = ", ".join(spec.label for spec in specs)
            raise InvalidRequest(f"there is no stage {stage!r}. The pipeline has {choices}.")
    return list(dict.fromkeys(known[stage] for stage in named))


def by_stage(outcomes: list[RpcResult], positions: Sequence[int]) -> list[list[Any]]:
    ordered = sorted(outcomes, key=lambda each: each.replica.place.replica)
    return [
        [value for each in ordered if each.replica.position == at for value in rank_values(each)]
        for at in positions
    ]


def rank_values(outcome: RpcResult) -> list[Any]:
    if outcome.values is None:
        return [None] * outcome.replica.spec.runtime.group_size
    try:
        return list(read_result(outcome.values).value)
    except (CodecError, ValueError) as error:
        raise RpcError(f"the answer of {outcome.replica.label} can't be read: {error}") from None


def _in_turn(
    front: Front, operation: Operation[Any], finish: Callable[[Any], Any], deadline: float = inf
) -> Pending[Any]:
    engine = front._engine
    return Pending(
        engine.operate(engine.controller.operations.in_turn(operation, deadline)), finish
    )


def _pickled(function: Callable[..., Any]) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:  # Pickling runs the user's code.
        raise InvalidRequest(f"the callable can't be sent to a worker: {error}") from None


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _check_key(key: Hashable) -> None:
    try:
        hash(key)
    except TypeError:
        raise InvalidRequest(f"replay must be a key such as 'weights', not {key!r}") from None


def _deadline(timeout: float | None) -> float:
    check_timeout(timeout)
    return inf if timeout is None else monotonic() + timeout


def _aborts(mode: Mode) -> bool:
    if mode not in ("wait", "abort"):
        raise InvalidRequest(f"mode must be 'wait' or 'abort', not {mode!r}")
    return mode == "abort"


def _nothing(result: object) -> None:
    pass
