"""Imports users' Python files, once each, under names that shadow no other module."""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import ModuleType

SHIPPED = "omni-run-shipped"  # The folder in which a host keeps the files that it was sent.

_NOT_MODULES_OF_THE_USER = ("orchestrator", "omni_run_stages", "__main__", "__mp_main__")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)

_lock = threading.RLock()  # A file may load another while it is being imported.
_folder_map: list[tuple[str, str]] = []  # The pipeline's folder here, and on the master.


def map_folder(local: str, on_master: str) -> None:
    """Note where this host keeps the pipeline's folder. Messages name files as the master does."""
    _folder_map[:] = [(os.path.realpath(local), on_master)]


def to_master_path(file: str) -> str:
    for local, on_master in _folder_map:
        file = _rebase(file, local, on_master)
    return file


def to_local_path(file: str) -> str:
    for local, on_master in _folder_map:
        if os.path.exists(copy := _rebase(file, on_master, local)):
            return copy
    return file


def _rebase(file: str, source: str, target: str) -> str:
    inner = file.removeprefix(os.path.join(source, ""))
    return file if inner == file or is_installed(file) else os.path.join(target, inner)


def module_from_file(path: str) -> ModuleType:
    """The module that this file defines. While it loads, it can import the files beside it."""
    path = os.path.abspath(path)
    with _lock:
        return loaded_from(path) or _load(path)


def loaded_from(path: str) -> ModuleType | None:
    """The module that was already loaded from this file, under whatever name."""
    real = os.path.realpath(path)
    endings = (os.path.basename(path), os.path.basename(real))
    with _lock:
        for name, module in sys.modules.copy().items():
            file = file_of(module)
            if file and file.endswith(endings) and os.path.realpath(file) == real:
                return import_module(name)  # Waits, if another thread is still importing it.
    return None


def find_module(name: str, file: str | None) -> ModuleType | None:
    """This process's version of a module that another one knows by this name and file."""
    if file is None:
        return import_module(name) if name in sys.modules or _origin(name) else None
    shipped = file.partition(f"{os.sep}{SHIPPED}{os.sep}")[2]
    if shipped and not os.path.exists(file):  # Another host's copy of a file of the master's.
        file = os.sep + shipped
    if (module := loaded_from(file)) is not None:
        return module
    if (origin := _origin(name)) is not None:
        # Another interpreter or host keeps the same package in another place.
        elsewhere = is_installed(file) or not os.path.exists(file)
        if elsewhere or os.path.realpath(origin) == file:
            return import_module(name)
    return _from_package(name, file) or module_from_file(file)


def file_of(module: object) -> str | None:
    # Not getattr, which would make a lazy module import everything that it offers.
    if not issubclass(type(module), ModuleType):
        return None
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) else None


def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def is_runtime(package: str, file: str) -> bool:
    """Whether a module is part of Python or of omni-run, or is the program that is running."""
    is_standard = package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY + os.sep)
    is_standard = is_standard or os.path.dirname(file) == _STANDARD_LIBRARY
    return is_standard or package in _NOT_MODULES_OF_THE_USER


def users_file(module: object) -> str | None:
    """The file of a module that the user wrote, and so that no other host has installed."""
    if (file := file_of(module)) is None or is_installed(file) or not os.path.isabs(file):
        return None
    name = str(object.__getattribute__(module, "__dict__").get("__name__"))
    return None if is_runtime(name.partition(".")[0], file) else file


def _origin(name: str) -> str | None:
    """Where `import name` would lead: a file, or a word for what has none."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return None if spec is None else spec.origin or "namespace"


def _from_package(name: str, file: str) -> ModuleType | None:
    """Load a package's module through the package, so that its relative imports work."""
    _, *inner = name.split(".")
    root = os.path.dirname(file) if os.path.basename(file) == "__init__.py" else file
    for _ in inner:
        root = os.path.dirname(root)
    if not inner or not os.path.isfile(init := os.path.join(root, "__init__.py")):
        return None
    return import_module(".".join([module_from_file(init).__name__, *inner]))


def _load(path: str) -> ModuleType:
    os.stat(path)  # Says which file is missing, before anything changes.
    location = os.path.dirname(path) if os.path.basename(path) == "__init__.py" else path
    folder, base = os.path.split(location)
    name = _free_name(os.path.splitext(base)[0], path)
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, path))
    assert spec is not None and spec.loader is not None
    if location != path:
        spec.submodule_search_locations = [location]
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    added = folder not in sys.path
    if added:
        sys.path.insert(0, folder)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        for loaded in sys.modules.copy():
            if loaded == name or loaded.startswith(f"{name}."):
                del sys.modules[loaded]
        raise
    finally:
        if added and folder in sys.path:
            sys.path.remove(folder)
    return module


def _free_name(stem: str, path: str) -> str:
    if stem.isidentifier() and stem not in sys.modules:
        origin = _origin(stem)
        if origin is None or os.path.realpath(origin) == os.path.realpath(path):
            return stem
    from hashlib import sha256

    digest = sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:12]
    return f"{''.join(c if c.isalnum() else '_' for c in stem)}_{digest}"
