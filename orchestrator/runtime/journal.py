"""What has been done to the workers that a new one must catch up on, before it takes work."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

from orchestrator.runtime.calls import Procedure

TAGS = frozenset({"weights", "kv_cache"})


@dataclass
class Entry:
    procedure: Procedure
    positions: Collection[int]
    passing: bool = False  # Kept only until the weights wake.


class Journal:
    def __init__(self) -> None:
        self.calls: dict[Hashable, Entry] = {}  # By `replay` key, oldest first.
        self.adapters: dict[int, Entry] = {}  # By id.
        self.stacks: dict[int, Procedure] = {}  # By position.
        self.level = 0
        self.asleep: frozenset[str] = frozenset()

    def record(self, key: Hashable | None, entry: Entry) -> None:
        if key is None and self._would_be_undone(entry):
            key, entry.passing = object(), True
        if key is not None:
            self.calls.pop(key, None)
            self.calls[key] = entry

    def _would_be_undone(self, entry: Entry) -> bool:
        """Whether waking would repeat an earlier call of the same method after this one."""
        call = entry.procedure
        dropped = self.level == 2 and "weights" in self.asleep and not call.builtin
        return dropped and any(each.procedure.method == call.method for each in self.calls.values())

    def catching_up(self, position: int) -> Iterator[Procedure]:
        calls = [e.procedure for e in self.calls.values() if position in e.positions]
        yield from (e.procedure for e in self.adapters.values() if position in e.positions)
        if position in self.stacks:
            yield self.stacks[position]
        yield from calls
        if self.asleep:
            yield sleep_call(self.level)
        if self.asleep and (awake := TAGS - self.asleep):
            yield wake_call(awake)
            if "weights" in awake and self.level == 2:
                yield from calls

    def after_reloading_weights(self, position: int) -> list[Procedure]:
        """Level 2 drops what these calls did to the weights."""
        entries = self.calls.values() if self.level == 2 else ()
        return [e.procedure for e in entries if position in e.positions]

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


def sleep_call(level: int) -> Procedure:
    return Procedure.of("sleep", level, builtin=True)


def wake_call(tags: Collection[str]) -> Procedure:
    return Procedure.of("wake_up", sorted(tags, reverse=True))  # Weights first.
