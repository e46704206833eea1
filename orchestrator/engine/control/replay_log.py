"""A stage's replay log: the RPCs that bring a new worker to the state of the stage's others.

A new worker has only run the constructor. Before it takes requests, it is sent the stage's LoRA
adapters, their stack, and then the logged calls, oldest first. The logged calls are also sent to
workers that wake from a level 2 sleep, which dropped their weights.

A `collective_rpc` is logged once it has succeeded on every worker, if it has a replay key: the one
that its caller gave, or the name of a method marked `@replayed`. It replaces the earlier calls
under that key, except those that set a *part* of the state which no later call has set.

A replay is not always faithful, and the log knows when. Calls that were not logged are named in the
message about a restart (`describe_drift`), and a new worker is refused if a file that a logged call
read has changed (`stale_file`).
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from itertools import chain, count, filterfalse
from pathlib import Path

from orchestrator.connectors.reader import read
from orchestrator.engine.control.rpc import RpcCall, RpcResult
from orchestrator.engine.control.source_files import SourceFiles
from orchestrator.engine.workers.failures import log
from orchestrator.engine.workers.replicas import LoadConfig
from orchestrator.wire.messages import PROFILER_CALLS

_MOST_VERSION_BYTES = 16


@dataclass(eq=False)
class LogEntry:
    """One call on one stage. The fields after `names` are set when it is logged."""

    rpc: RpcCall
    files: SourceFiles
    label: str = ""  # How messages name it.
    names: frozenset[str] = frozenset()  # Its keywords, and the keys of its dict arguments.
    index: int = 0  # Its place in the log.
    key: Hashable = None
    parts: frozenset[str] | None = None  # The parts of the state that it set. None means all.
    weights_version: int | None = None  # What it returned, if it is an `update_weights`.
    until_wake: bool = False  # It is dropped once the weights have woken.
    omitted: frozenset[str] = frozenset()  # The `names` that only the calls it replaced had.
    obsolete_in: LoadConfig | None = None  # A reload to another model, which must not get it.


class ReplayLog:
    def __init__(self, has_sleep_hook: bool) -> None:
        self.has_sleep_hook = has_sleep_hook  # A stage without one loses nothing by sleeping.
        self.adapters: dict[int, LogEntry] = {}  # The `add_lora` calls, by adapter id.
        self.lora_stack: RpcCall | None = None
        self.in_flight = OrderedDict[LogEntry, None]()  # Calls that have not ended, oldest first.
        self._by_key: dict[Hashable, list[LogEntry]] = {}
        self._indexes = count()
        self._unlogged: dict[str, None] = {}  # The names of the calls that won't be replayed.

    def record(self, entry: LogEntry, key: Hashable, result: RpcResult, dropped: bool) -> None:
        """Log a call that succeeded. `dropped`: a level 2 sleep has dropped the weights."""
        method = entry.rpc.method
        if key is None:
            if method not in PROFILER_CALLS:
                self.note_unlogged(entry.label)
            # Waking would undo this call if it replayed an earlier one of the same method last.
            logged = (each.rpc.method for each in self._entries()) if dropped else ()
            if entry.rpc.builtin or method not in logged:
                return
            key, entry.until_wake = object(), True
        entry.index, entry.key = next(self._indexes), key
        entry.files.note_returned()
        if method == "update_weights":
            entry.weights_version = _weights_version(result)
        earlier = self._by_key.get(key, [])
        if result.parts is None:
            names = frozenset[str]().union(*(each.names | each.omitted for each in earlier))
            entry.omitted, self._by_key[key] = names - entry.names, [entry]
        else:
            entry.parts = frozenset(result.parts)
            self._by_key[key] = [*_not_overwritten(earlier, entry.parts), entry]

    def note_unlogged(self, label: str) -> None:
        """A worker has run, or may yet run, a call that new workers will not get."""
        self._unlogged[label] = None

    def note_written(self, files: list[str]) -> None:
        """The stage's own code has written these files, so they are no call's input."""
        paths = set(map(Path, files))
        for entry in (*self.in_flight, *self._entries()):
            entry.files.note_written(paths)

    def forget(self, key: Hashable) -> bool:
        """Stop replaying the calls under a key. False if there were none."""
        entries = self._by_key.pop(key, [])
        for entry in entries:
            self.note_unlogged(entry.label)
        return bool(entries)

    def clear(self) -> None:
        """Release the calls' arguments, which may hold shared memory."""
        self._by_key.clear()

    def lora_calls(self) -> list[RpcCall]:
        added = [entry.rpc for entry in self.adapters.values()]
        return added if self.lora_stack is None else [*added, self.lora_stack]

    def calls(self, trial_config: LoadConfig | None = None) -> Iterator[RpcCall]:
        """The calls to replay. `trial_config` is the worker's, if a reload is under way."""
        for entry in self._entries():
            if trial_config is None or entry.obsolete_in is not trial_config:
                yield entry.rpc
                if entry.weights_version is not None:  # Or the stage would count a new version.
                    yield RpcCall.of("set_weights_version", entry.weights_version)

    def describe_drift(self) -> str:
        """Tell the user how a new worker will differ from the old one. Empty if it won't."""
        sentences = [
            f"The new worker may lack what earlier calls of {entry.rpc.method!r} set for "
            f"{_some_of(entry.omitted)}, as only the last call is replayed. Pass the whole state "
            "each time, or mark the method @replayed(parts=...)."
            for entry in self._entries()
            if entry.omitted
        ]
        if names := ", ".join(self._unlogged):
            sentences.append(
                f"The new worker lacks these calls, which are not replayed: {names}. If one "
                "changes the stage, make it again, and mark it @replayed or pass replay=KEY."
            )
        return " ".join(sentences)

    def stale_file(self, dropped: bool) -> str | None:
        """Say why a replay would give a new worker other weights than its peers have, if it would.

        Files that all workers are about to read again, on waking or in a call, don't count.
        """
        calls = [] if dropped and self.has_sleep_hook else self._entries()
        being_read = {path for entry in self.in_flight for path in entry.files.stamps}
        for entry in (*self.adapters.values(), *calls):
            for path in filterfalse(being_read.__contains__, entry.files.changed()):
                return (
                    f"{entry.rpc.method} read {path}, which has since been changed "
                    "or deleted. Reload the stage to take the files as they are, or first drop "
                    "that call with remove_lora or forget_replay"
                )
        return None

    def begin_model_change(self, config: LoadConfig) -> None:
        """Weights that were pushed to the old model must not overwrite those of the new one."""
        for entry in self._by_key.get("update_weights", ()):
            if entry.rpc.method == "update_weights":
                entry.obsolete_in = config

    def on_reloaded(self, config: LoadConfig) -> None:
        """Every worker of the stage is new, so none of them has drifted from the log."""
        self._drop(lambda entry: entry.obsolete_in is config)
        self._unlogged.clear()
        for entry in self._entries():
            entry.omitted = frozenset()
        _accept_changed_files([*self.adapters.values(), *self._entries()])

    def on_weights_woken(self, dropped: bool) -> None:
        self._drop(lambda entry: entry.until_wake)
        if dropped and self.has_sleep_hook:
            _accept_changed_files(self._entries())

    def _entries(self) -> list[LogEntry]:
        return sorted(chain(*self._by_key.values()), key=lambda entry: entry.index)

    def _drop(self, unwanted: Callable[[LogEntry], bool]) -> None:
        kept = {key: list(filterfalse(unwanted, each)) for key, each in self._by_key.items()}
        self._by_key = {key: entries for key, entries in kept.items() if entries}


def _accept_changed_files(entries: list[LogEntry]) -> None:
    """All workers have just replayed these calls, so the files as they are now are the standard."""
    for entry in entries:
        for path in entry.files.changed():
            log.warning("%s was replayed from %s, which has changed since", entry.rpc.method, path)
            entry.files.note_read_again(path)


def _not_overwritten(earlier: list[LogEntry], latest_parts: frozenset[str]) -> list[LogEntry]:
    """The earlier calls that set a part of the state which no later call has set."""
    kept, covered = [], set(latest_parts)
    for entry in reversed(earlier):
        if entry.parts is None or not entry.parts <= covered:
            kept.append(entry)
            covered.update(entry.parts or ())
    return kept[::-1]


def _some_of(names: Collection[str], most: int = 5) -> str:
    shown = ", ".join(map(repr, sorted(names)[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def _weights_version(result: RpcResult) -> int | None:
    """The call's result, if it is an integer. A larger result is never decoded on the loop."""
    values, ranks = result.values, result.replica.spec.runtime.group_size
    if values is None or values.leases or values.size > _MOST_VERSION_BYTES * ranks:
        return None
    return version if type(version := read(values.value, {}).value[0]) is int else None
