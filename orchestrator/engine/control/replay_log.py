"""What has been done to the workers that a new one must catch up on, before it takes work."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, filterfalse
from pathlib import Path

from orchestrator.connectors.reader import read
from orchestrator.engine.control.rpc import RpcCall, RpcResult
from orchestrator.engine.control.source_files import SourceFiles
from orchestrator.engine.workers.failures import log
from orchestrator.engine.workers.replicas import LoadConfig
from orchestrator.wire.messages import PROFILER_CALLS

TAGS = frozenset({"weights", "kv_cache"})
STATIC_ID = 0  # Of the adapter that a constructor loads from `lora_path`.
_NUMBER_BYTES = 16


@dataclass(eq=False)
class UserCall:
    procedure: RpcCall
    positions: Collection[int]
    files: SourceFiles = field(default_factory=SourceFiles)
    names: frozenset[str] = frozenset()  # Its keywords, and the keys of its dict arguments.
    abandoned: bool = False  # Its caller was interrupted. Any thread may set this.


@dataclass(eq=False)
class SavedCall:
    """A call that is made again on each new worker of one stage."""

    number: int  # Its place in the order of all calls.
    key: Hashable
    procedure: RpcCall
    files: SourceFiles
    names: frozenset[str]
    parts: frozenset[str] | None  # The parts of the state that it set. None means all of it.
    version: int | None  # That it gave the weights.
    passing: bool  # Kept only until the weights wake.
    omitted: frozenset[str] = frozenset()  # The names that only calls which it replaced had.
    obsolete_in: LoadConfig | None = (
        None  # A reload that replaces the weights which it had changed.
    )

    def again(self) -> Iterator[RpcCall]:
        yield self.procedure
        if self.version is not None:  # Or the stage would count the same weights as new ones.
            yield RpcCall.of("set_weights_version", self.version)


class ReplayLog:
    def __init__(self, sleepers: Collection[int]) -> None:
        self._sleepers = sleepers  # The positions with a `sleep` hook. The others lose nothing.
        # By position and key, oldest first.
        self._saved = defaultdict[int, dict[Hashable, list[SavedCall]]](dict)
        self._numbers = count()
        self._unsaved = defaultdict[int, dict[str, None]](dict)  # The other calls' names.
        self.adapters: dict[int, UserCall] = {}  # By id.
        self.stacks: dict[int, RpcCall] = {}  # By position.
        self.level = 0
        self.asleep: frozenset[str] = frozenset()

    @property
    def dropped(self) -> bool:
        return self.level == 2 and "weights" in self.asleep

    def record(self, name: str, entry: UserCall, replay: Hashable, outcome: RpcResult) -> None:
        """Note a call that has succeeded on every worker. `outcome` is one stage's."""
        procedure, position = entry.procedure, outcome.replica.position
        key, saved = replay_key(procedure, replay, outcome), self._saved[position]
        if key is None and procedure.method not in PROFILER_CALLS:
            self.note_unsaved(name, position)
        # Waking would repeat an earlier call of the same method after this one, and so undo it.
        passing = key is None and self.dropped and not procedure.builtin
        if passing and procedure.method in (c.procedure.method for c in self._in_order(position)):
            key = object()
        if key is not None:
            parts = None if outcome.parts is None else frozenset(outcome.parts)
            version = _version(outcome) if procedure.method == "update_weights" else None
            entry.files.note_returned(position)
            call = SavedCall(
                next(self._numbers),
                key,
                procedure,
                entry.files,
                entry.names,
                parts,
                version,
                passing,
            )
            earlier = saved.get(key, [])
            if parts is None:
                given = frozenset[str]().union(*(each.names | each.omitted for each in earlier))
                call.omitted = given - call.names
            saved[key] = [*_not_overwritten(earlier, call), call]

    def note_written(self, position: int, files: set[Path], under_way: Iterable[UserCall]) -> None:
        calls: list[UserCall | SavedCall] = [*under_way, *self._in_order(position)]
        for call in calls:
            call.files.note_written(position, files)

    def note_unsaved(self, name: str, position: int) -> None:
        """A worker of this stage has run, or may yet run, a call that will not be made again."""
        self._unsaved[position][name] = None

    def describe_drift(self, position: int) -> str:
        """How a new worker of this stage will differ from the old; or "", if it won't."""
        sentences = [
            f"The new worker may lack what earlier calls of {call.procedure.method!r} set for "
            f"{_some_of(call.omitted)}, as only the last call is replayed. Pass the whole state "
            "each time, or mark the method @replayed(parts=...)."
            for call in self._in_order(position)
            if call.omitted
        ]
        if names := ", ".join(self._unsaved[position]):
            sentences.append(
                f"The new worker lacks these calls, which are not replayed: {names}. If one "
                "changes the stage, make it again, and mark it @replayed or pass replay=KEY."
            )
        return " ".join(sentences)

    def overwritten(self, position: int, under_way: Iterable[UserCall]) -> str | None:
        """Why a new worker would get other weights than the stage's other workers have.

        Files that every worker is about to read again, on waking or in a call, don't count.
        """
        calls: list[UserCall | SavedCall] = [*self._adapters_at(position)]
        if not (self.dropped and position in self._sleepers):
            calls += self._in_order(position)
        coming = {path for entry in under_way for path in entry.files.paths}
        for call in calls:
            for path in filterfalse(coming.__contains__, call.files.changed(position)):
                return (
                    f"{call.procedure.method} read {path}, which has since been changed "
                    "or deleted. Reload the stage to take the files as they are, or first drop "
                    "that call with remove_lora or forget_replay"
                )
        return None

    def _note_read_again(self, position: int, calls: Iterable[UserCall | SavedCall]) -> None:
        for call in calls:
            for path in call.files.changed(position):
                method = call.procedure.method
                log.warning("%s was replayed from %s, which has changed since", method, path)
                call.files.note_read_again(position, path)

    def _adapters_at(self, position: int) -> list[UserCall]:
        return [entry for entry in self.adapters.values() if position in entry.positions]

    def forget_key(self, key: Hashable) -> bool:
        found = False
        for position, saved in self._saved.items():
            for call in saved.pop(key, ()):
                self.note_unsaved(repr(call.procedure.method), position)
                found = True
        return found

    def begin_reload(self, position: int, order: LoadConfig, new_model: bool) -> None:
        """Weights that were pushed to the old model must not overwrite those of a new one."""
        for call in self._in_order(position):
            if new_model and call.key == call.procedure.method == "update_weights":
                call.obsolete_in = order

    def end_reload(self, position: int, order: LoadConfig) -> None:
        """Every worker of the stage is new, so they all agree."""
        self._drop(position, lambda call: call.obsolete_in is order)
        self._unsaved[position].clear()
        for call in self._in_order(position):
            call.omitted = frozenset()
        self._note_read_again(position, [*self._adapters_at(position), *self._in_order(position)])

    def catching_up(
        self, position: int, order: LoadConfig | None, stripped: bool
    ) -> Iterator[RpcCall]:
        """`order` is what the worker has loaded, if that is a reload under way."""
        if stripped:
            yield RpcCall.of("remove_lora", STATIC_ID)
        yield from (entry.procedure for entry in self._adapters_at(position))
        if position in self.stacks:
            yield self.stacks[position]
        yield from self._calls_at(position, order)
        if self.asleep:
            yield sleep_call(self.level)
        if self.asleep and (awake := TAGS - self.asleep):
            yield wake_call(awake)
            if "weights" in awake:
                yield from self.after_reloading_weights(position, order)

    def after_reloading_weights(
        self, position: int, order: LoadConfig | None = None
    ) -> list[RpcCall]:
        """Level 2 drops what these calls did to the weights."""
        dropped = self.level == 2 and position in self._sleepers
        return self._calls_at(position, order) if dropped else []

    def _calls_at(self, position: int, order: LoadConfig | None) -> list[RpcCall]:
        saved = [c for c in self._in_order(position) if order is None or c.obsolete_in is not order]
        return [procedure for call in saved for procedure in call.again()]

    def _in_order(self, position: int) -> list[SavedCall]:
        return sorted(chain(*self._saved[position].values()), key=lambda call: call.number)

    def _drop(self, position: int, unwanted: Callable[[SavedCall], bool]) -> None:
        saved = self._saved[position].items()
        kept = {key: list(filterfalse(unwanted, calls)) for key, calls in saved}
        self._saved[position] = {key: calls for key, calls in kept.items() if calls}

    def forget(self) -> None:
        """Let go of the arguments, which may hold shared memory."""
        self._saved.clear()

    def fall_asleep(self, level: int) -> None:
        if "weights" not in self.asleep:
            self.level = 0
        self.level, self.asleep = max(level, self.level), TAGS

    def wake(self, tags: frozenset[str]) -> None:
        if "weights" in tags:
            for position in list(self._saved):
                self._drop(position, lambda call: call.passing)
                if self.dropped and position in self._sleepers:
                    self._note_read_again(position, self._in_order(position))
        self.asleep -= tags


def replay_key(procedure: RpcCall, replay: Hashable, outcome: RpcResult) -> Hashable:
    """The key that a call is saved under, or None. `replay` is as given to `collective_rpc`."""
    if replay is None:
        return procedure.method if outcome.replayed else None
    return None if replay is False else replay


def _not_overwritten(saved: list[SavedCall], latest: SavedCall) -> list[SavedCall]:
    """The earlier calls under the same key that set a part which no later call has set."""
    kept, covered = [], set(latest.parts or ())
    for call in reversed(saved):
        if latest.parts is not None and (call.parts is None or not call.parts <= covered):
            kept.append(call)
            covered.update(call.parts or ())
    return kept[::-1]


def _some_of(names: Collection[str], most: int = 5) -> str:
    shown = ", ".join(map(repr, sorted(names)[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def _version(outcome: RpcResult) -> int | None:
    """The answer, if it is a whole number. Anything larger stays unopened on the loop."""
    values, ranks = outcome.values, outcome.replica.spec.runtime.group_size
    if values is None or values.leases or values.size > _NUMBER_BYTES * ranks:
        return None
    return version if type(version := read(values.value, {}).value[0]) is int else None


def sleep_call(level: int) -> RpcCall:
    return RpcCall.of("sleep", level, builtin=True)


def wake_call(tags: Collection[str]) -> RpcCall:
    return RpcCall.of("wake_up", sorted(tags, reverse=True))  # Weights first.
