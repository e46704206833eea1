"""LoRA adapters: each change is made on every worker that takes adapters, or on none."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from orchestrator.config.contents import existing_paths
from orchestrator.engine.control.controller import Controller
from orchestrator.engine.control.replay_log import STATIC_ID, UserCall
from orchestrator.engine.control.rpc import Operation, RpcCall, RpcResult, failure
from orchestrator.engine.control.source_files import SourceFiles
from orchestrator.errors import InvalidRequest, RpcError, suggest

Stack = list[tuple[str, float]]


class LoraManager:
    def __init__(self, controller: Controller) -> None:
        self.added: dict[int, Any] = {}  # The `LoRARequest`s, by id.
        self._by_name: dict[str, Any] = {}
        self._stack: Stack = []
        self._controller = controller
        self._replay_log = controller.replay_log

    def add(self, lora: Any, positions: Collection[int]) -> Operation[None]:
        number = lora.lora_int_id
        for other in (self.added.get(number), self._by_name.get(lora.lora_name)):
            if other is not None and other != lora:
                raise InvalidRequest(
                    f"the adapter {other.lora_name!r} has the id {other.lora_int_id} already. "
                    "Give this one a name and an id of its own, or remove that one first."
                )
        had = self._replay_log.adapters[number].positions if number in self.added else ()
        if not (positions := [each for each in positions if each not in had]):
            return
        self._controller.need_workers("add_lora", positions)
        add, files = RpcCall.of("add_lora", lora), SourceFiles(existing_paths([lora.lora_path]))
        takers = yield from self._change(add, RpcCall.of("remove_lora", number), positions)
        if not takers and not had:
            raise RpcError("no stage takes adapters: none has an add_lora method")
        self.added[number] = self._by_name[lora.lora_name] = lora
        self._replay_log.adapters[number] = UserCall(add, {*had, *takers}, files)
        if any(name == lora.lora_name for name, _ in self._stack):
            yield from self.set_stack(self._stack)

    def remove(self, number: int) -> Operation[bool]:
        """One that a request has loaded is unknown here, and the workers still drop it."""
        lora, entry = self.added.get(number), self._replay_log.adapters.get(number)
        removal, stack = RpcCall.of("remove_lora", number), self._stack
        if lora is None or entry is None:
            takers = yield from self._change(removal, None, None)
            if number == STATIC_ID:
                self._controller.reloader.strip(takers)
            return False
        if (rest := [pair for pair in stack if pair[0] != lora.lora_name]) != stack:
            yield from self.set_stack(rest)
        try:
            takers = yield from self._change(removal, entry.procedure, entry.positions)
        except RpcError:
            if rest != stack:
                yield from self.set_stack(stack)
            raise
        del self.added[number], self._by_name[lora.lora_name], self._replay_log.adapters[number]
        keepers = self._controller.replicas(set(entry.positions) - takers)
        yield from self._controller.reloader.replace(keepers, "it has no remove_lora method")
        return True

    def set_stack(self, stack: Stack) -> Operation[None]:
        """Each stage gets the part of the stack that was added to it."""
        names = self._by_name
        for name, _ in stack:
            if name not in names:
                raise InvalidRequest(f"no adapter named {name!r} was added. {suggest(name, names)}")
        old, new = self._replay_log.stacks, {}
        try:
            for position in sorted({r.position for r in self._controller.replicas()}):
                part = [pair for pair in stack if position in self._positions_of(pair[0])]
                if not part and position not in old:
                    continue
                call = RpcCall.of("set_lora_stack", part)
                if not (yield from self._change(call, old.get(position, _CLEAR), [position])):
                    label = self._controller.replicas([position])[0].spec.label
                    raise RpcError(f"{label} has no set_lora_stack method")
                self._replay_log.stacks = {**self._replay_log.stacks, position: call}
                new[position] = call
        except RpcError:
            self._replay_log.stacks = old
            for position in new:
                yield from self._controller.everywhere(old.get(position, _CLEAR), [position])
            raise
        self._stack = stack

    def _positions_of(self, name: str) -> Collection[int]:
        return self._replay_log.adapters[self._by_name[name].lora_int_id].positions

    def _change(
        self, call: RpcCall, undo: RpcCall | None, positions: Collection[int] | None
    ) -> Operation[set[int]]:
        """Returns the positions of the stages that have the method."""
        outcomes: list[RpcResult] = yield from self._controller.everywhere(call, positions)
        if (error := failure(call.method, outcomes)) is None:
            return {each.replica.position for each in outcomes if each.values}
        changed = [e.replica for e in outcomes if e.values and e.worker is e.replica.worker]
        if undo is not None:
            undone = yield from self._controller.calls.ask(undo, changed)
            why = f"{undo.method} could not undo a {call.method} that failed elsewhere"
            stuck = [each.replica for each in undone if not each.values and not each.died]
            yield from self._controller.reloader.replace(stuck, why)
        raise error


_CLEAR = RpcCall.of("set_lora_stack", [])
