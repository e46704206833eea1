"""Takes away what macOS or Windows lacks, in every process that has this folder on its path."""

import os
import signal
import subprocess  # On POSIX it needs some of these, and binds them now.
import sys

import psutil  # noqa: F401 - as above; it has its own way on each system.
import zmq


class _Without:
    """A missing feature. Only omni-run's code is refused, as libraries need it on Linux."""

    def __init__(self, module, names):
        hidden = {name: vars(module).pop(name) for name in names if name in vars(module)}

        def look_up(name):
            if name in hidden and not _is_ours(sys._getframe(1)):
                return hidden[name]
            raise AttributeError(f"{module.__name__}.{name} is not on every system")

        module.__getattr__ = look_up


def _is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("orchestrator") or (
        f"{os.sep}orchestrator{os.sep}" in frame.f_code.co_filename
    )


def _import(name, globals=None, *args, real=__import__, **kwargs):
    if name in ("fcntl", "resource", "pwd", "termios") and _is_ours(sys._getframe(1)):
        raise ModuleNotFoundError(f"{name} is not on every system", name=name)
    return real(name, globals, *args, **kwargs)


def _without_ipc(method):
    def checked(self, address):
        assert not address.startswith("ipc://"), "ipc:// is not on every system"
        return method(self, address)

    return checked


def _popen(self, *args, real=subprocess.Popen.__init__, **kwargs):
    assert not kwargs.get("pass_fds"), "pass_fds is not on every system"
    real(self, *args, **kwargs)


_CALLS = "memfd_create posix_fallocate pread preadv pwrite killpg sysconf register_at_fork fork"
_Without(os, [*_CALLS.split(), "sched_getaffinity", "geteuid", "getuid", "O_DIRECTORY"])
_Without(
    signal, ["SIGKILL", "SIGHUP", "SIGALRM", "SIGPIPE", "SIGUSR1", "SIGCHLD", "pthread_sigmask"]
)
sys.modules["builtins"].__import__ = _import
zmq.Socket.bind = _without_ipc(zmq.Socket.bind)
zmq.Socket.connect = _without_ipc(zmq.Socket.connect)
subprocess.Popen.__init__ = _popen
os.environ["OMNI_RUN_PORTABLE"] = "1"
