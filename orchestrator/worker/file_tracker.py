"""Tracks the user's modules that a stage imports, and the files and variables that it writes.

All go to the orchestrator with the worker's next report, and so no later than any result that
depends on them. The files complete the stage's fingerprint (`config/fingerprint.py`), and the
environment variables may hold secrets that must not be saved.
"""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakSet

from orchestrator.config.contents import digest_file, existing_paths, is_inside, named_paths
from orchestrator.wire import messages as m
from orchestrator.wire.modules import file_of, is_installed, is_runtime

# Libraries copy a checkpoint's own code into these packages, in their caches.
_GENERATED = ("transformers_modules", "diffusers_modules")
_WRITING = os.O_WRONLY | os.O_RDWR


class _ImportedModule(NamedTuple):
    module: ModuleType
    file: str
    digest: str


# What the stages of this process have imported: by their pipeline's folder, and then by name.
_projects: dict[str, dict[str, _ImportedModule]] = {}
_lock = threading.Lock()


class FileTracker:
    """Create it before the stage's code is imported."""

    def __init__(self, assign: m.Assign) -> None:
        code = (assign.stage, *assign.hooks.values())
        refs = [ref for ref in code if ref.extra is None and ref.object_key is None]
        self._folder = assign.folder or ""
        self._roots = {os.path.dirname(ref.file) for ref in refs if ref.file}
        self._roots.update([assign.folder] if assign.folder and refs else [])
        self._packages = {ref.module.partition(".")[0] for ref in refs if ref.module}
        self._watched = frozenset[str]()
        self._written: set[str] = set()
        self._inherited = dict(os.environ)
        self.variables: list[tuple[Any, ...]] = []  # (name, value), as str or bytes.
        self._module_count = 0
        with _lock:
            _forget_edited_modules(self._roots)
            self._project = _projects.setdefault(self._folder, {})
        # An inline stage shares its process with a program, whose other modules are not its own.
        self._examined = {name for name in sys.modules.copy() if not self._may_be_users(name)}
        _instances.add(self)

    def watch_writes(self, settings: Any) -> None:
        """Report writes to the files and folders that are named anywhere in `settings`."""
        self._watched |= {path for _, path in named_paths(settings)}
        self.variables += os.environ.items() - self._inherited.items()
        _start_auditing()
        _watchers.add(self)

    def take(self) -> m.FilesUsed | None:
        """What the stage has imported and written since the last call, if anything."""
        modules = self._new_modules() if len(sys.modules) != self._module_count else {}
        if not modules and not self._written and not self.variables:
            return None
        digests = {os.fsencode(file): digest for file, digest in modules.items()}
        # Taken one at a time, since other threads may be adding to them.
        written = [os.fsencode(self._written.pop()) for _ in range(len(self._written))]
        assigned = [self.variables.pop(0) for _ in range(len(self.variables))]
        variables = {os.fsencode(name): os.fsencode(value) for name, value in assigned}
        return m.FilesUsed(os.fsencode(self._folder), digests, written, variables)

    def on_write(self, path: str) -> None:
        if any(is_inside(path, watched) for watched in self._watched):
            self._written.add(path)

    def _may_be_users(self, name: str) -> bool:
        file = file_of(sys.modules.get(name)) or ""
        is_near = any(is_inside(file, root) for root in self._roots)
        return is_near or name in self._project or name.partition(".")[0] in self._packages

    def _new_modules(self) -> dict[str, str]:
        loaded, found = sys.modules.copy(), {}
        self._module_count = len(loaded)
        for name in loaded.keys() - self._examined:
            self._examined.add(name)
            if (file := self._users_file(name, loaded)) is None:
                continue
            with _lock:
                known = self._project.get(name)
                if known is None or known.module is not loaded[name]:
                    if (digest := digest_file(file)) is None:
                        continue
                    known = self._project[name] = _ImportedModule(loaded[name], file, digest)
                    _drop_ambiguous_bytecode(known)
            found[file] = known.digest
        return found

    def _users_file(self, name: str, loaded: dict[str, ModuleType]) -> str | None:
        package, file = name.partition(".")[0], file_of(loaded[name])
        if file is None or package in _GENERATED or is_runtime(package, file):
            return None
        # An installed library may also generate modules elsewhere, as torch's compiler does.
        installed = is_installed(file) or is_installed(file_of(loaded.get(package)) or "")
        if installed and package not in self._packages:
            return None
        return os.path.abspath(file)


def _forget_edited_modules(roots: set[str]) -> None:
    """Have an inline stage import its files as they are now, and not as an earlier one found them.

    All of a project's modules go together, since one may hold values that it took from another.
    """
    for project in _projects.values():
        loaded = {n: each for n, each in project.items() if sys.modules.get(n) is each.module}
        shadowing = {
            root for n, each in loaded.items() for root in _shadowing_roots(n, each.file, roots)
        }
        if shadowing or any(digest_file(each.file) != each.digest for each in loaded.values()):
            sys.path[:0] = shadowing
            for name in (n for n, each in loaded.items() if not is_installed(each.file)):
                del sys.modules[name]
            project.clear()


def _shadowing_roots(name: str, file: str, roots: set[str]) -> set[str]:
    """The starting stage's folders that have a module of this name, if `file` is none of theirs."""
    places = {
        os.path.join(root, *name.split(".")) + ending: root
        for root in roots
        for ending in (".py", f"{os.sep}__init__.py")
    }
    return set() if file in places else {places[at] for at in places if os.path.isfile(at)}


def _drop_ambiguous_bytecode(imported: _ImportedModule) -> None:
    """Python takes a .pyc for current after an edit that keeps the size, within the same second."""
    cached = vars(imported.module).get("__cached__")
    if isinstance(cached, str) and cached != imported.file:
        with suppress(OSError):
            if 0 <= os.path.getmtime(cached) - os.path.getmtime(imported.file) < 1:
                os.unlink(cached)


_instances = WeakSet[FileTracker]()
_watchers = WeakSet[FileTracker]()  # Those that have been asked to watch.


def watch_arguments(arguments: list[Any]) -> None:
    """Report the writes to the files that a call names, so that a replay expects them to change."""
    if paths := existing_paths(arguments):
        for each in list(_instances):
            each.watch_writes(paths)


@cache  # Once, since an audit hook cannot be removed.
def _start_auditing() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        paths = arguments[:1] if arguments[2] & _WRITING else ()
    elif event == "os.rename" and arguments[2:] == (-1, -1):  # Not from a folder's descriptor.
        paths = arguments[:2]
    elif event == "os.remove" and arguments[1] == -1:
        paths = arguments[:1]
    else:
        if event == "os.putenv":
            with suppress(RuntimeError):  # Another stage is starting.
                for watcher in _watchers:
                    watcher.variables.append(arguments)
        return
    for path in paths:
        with suppress(TypeError, OSError, RuntimeError):  # A descriptor has no path.
            for watcher in _watchers:
                watcher.on_write(os.path.abspath(os.fsdecode(path)))
