"""What has been done to the workers that a new one must catch up on, before it takes work."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field

from orchestrator.connectors.reader import read
from orchestrator.runtime.calls import Outcome, Procedure

TAGS = frozenset({"weights", "kv_cache"})
STATIC_ID = 0  # Of the adapter that a constructor loads from `lora_path`.
_NUMBER_BYTES = 16


@dataclass
class Entry:
    procedure: Procedure
    positions: Collection[int]
    passing: bool = False  # Kept only until the weights wake.
    versions: dict[int, int] = field(default_factory=dict)  # That it gave the weights, by position.

    def again(self, position: int) -> Iterator[Procedure]:
        if position in self.positions:
            yield self.procedure
        if position in self.versions:  # Or the stage would count the same weights as new ones.
            yield Procedure.of("set_weights_version", self.versions[position])


class Journal:
    def __init__(self, sleepers: Collection[int]) -> None:
        self._sleepers = sleepers  # The positions with a `sleep` hook. The others lose nothing.
        self.calls: dict[Hashable, Entry] = {}  # By `replay` key, oldest first.
        self.adapters: dict[int, Entry] = {}  # By id.
        self.stacks: dict[int, Procedure] = {}  # By position.
        self.level = 0
        self.asleep: frozenset[str] = frozenset()

    @property
    def dropped(self) -> bool:
        return self.level == 2 and "weights" in self.asleep

    def record(self, key: Hashable | None, entry: Entry, outcomes: list[Outcome]) -> None:
        if key is None and self._would_be_undone(entry):
            key, entry.passing = object(), True
        if key is not None:
            self.calls.pop(key, None)
            self.calls[key] = entry
            if entry.procedure.method == "update_weights":
                entry.versions = dict(_versions(outcomes))

    def _would_be_undone(self, entry: Entry) -> bool:
        """Whether waking would repeat an earlier call of the same method after this one."""
        call = entry.procedure
        dropped = self.dropped and not call.builtin
        return dropped and any(each.procedure.method == call.method for each in self.calls.values())

    def catching_up(self, position: int, stripped: bool) -> Iterator[Procedure]:
        if stripped:
            yield Procedure.of("remove_lora", STATIC_ID)
        yield from (e.procedure for e in self.adapters.values() if position in e.positions)
        if position in self.stacks:
            yield self.stacks[position]
        yield from self._calls_at(position)
        if self.asleep:
            yield sleep_call(self.level)
        if self.asleep and (awake := TAGS - self.asleep):
            yield wake_call(awake)
            if "weights" in awake:
                yield from self.after_reloading_weights(position)

    def after_reloading_weights(self, position: int) -> list[Procedure]:
        """Level 2 drops what these calls did to the weights."""
        return self._calls_at(position) if self.level == 2 and position in self._sleepers else []

    def _calls_at(self, position: int) -> list[Procedure]:
        return [call for entry in self.calls.values() for call in entry.again(position)]

    def forget(self) -> None:
        """Let go of the arguments, which may hold shared memory."""
        self.calls.clear()

    def fall_asleep(self, level: int) -> None:
        if "weights" not in self.asleep:
            self.level = 0
        self.level, self.asleep = max(level, self.level), TAGS

    def wake(self, tags: frozenset[str]) -> None:
        self.asleep -= tags
        if "weights" in tags:
            self.calls = {key: entry for key, entry in self.calls.items() if not entry.passing}


def _versions(outcomes: list[Outcome]) -> Iterator[tuple[int, int]]:
    """The answers that are whole numbers. Anything larger stays unopened on the loop."""
    for outcome in outcomes:
        values, ranks = outcome.values, outcome.replica.spec.runtime.group_size
        if values is None or values.leases or values.size > _NUMBER_BYTES * ranks:
            continue
        if type(version := read(values.value, {}).value[0]) is int:
            yield outcome.replica.position, version


def sleep_call(level: int) -> Procedure:
    return Procedure.of("sleep", level, builtin=True)


def wake_call(tags: Collection[str]) -> Procedure:
    return Procedure.of("wake_up", sorted(tags, reverse=True))  # Weights first.
