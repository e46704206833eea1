"""Fixtures that tests in several folders use: shared engines, and users' programs."""

import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import yaml

from orchestrator import Omni
from support import PATIENCE_S, assert_sound, gone, until


@pytest.fixture(scope="module")
def start_shared(tmp_path_factory):
    """As `start`, for an engine that a module's tests share. `env` is set while it starts."""
    with ExitStack() as stack:

        def start(*stages, keywords=None, env=None, **top_level):
            path = tmp_path_factory.mktemp("shared") / "pipeline.yaml"
            path.write_text(yaml.safe_dump({"stage_args": list(stages), **top_level}))
            with pytest.MonkeyPatch.context() as patch:
                for name, value in (env or {}).items():
                    patch.setenv(name, value)
                omni = stack.enter_context(Omni(path, **(keywords or {})))
            stack.callback(assert_sound, omni)
            return omni

        yield start


class LifeLog:
    """What the `Lifelike` stages of one folder have logged."""

    def __init__(self, folder):
        self.folder = str(folder)

    def _lines(self):
        path = Path(self.folder, "log")
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def steps(self):
        return [step for step, _ in self._lines()]

    def pids(self):
        return {int(pid) for _, pid in self._lines()}

    def until_busy(self):
        until(Path(self.folder, "busy").exists, "the stage to be busy")


@pytest.fixture
def life(tmp_path):
    return LifeLog(tmp_path)


class Script:
    """A user's program, in a session of its own and with a temporary folder of its own."""

    def __init__(self, path, arguments, launcher, env):
        self.temporary = Path(tempfile.mkdtemp())
        self._out, self._err = path.with_suffix(".out"), path.with_suffix(".err")
        self._seen = set()
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-u", path, *map(str, arguments)],
                cwd=path.parent,
                env={**os.environ, "TMPDIR": str(self.temporary), **env},
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def until_printed(self, text):
        until(lambda: self.process.poll() is not None or text in self.stdout, repr(text))
        assert text in self.stdout, self.stderr

    def descendants(self):
        found = psutil.Process(self.process.pid).children(recursive=True)
        self._seen.update(found)
        return {process.pid for process in found}

    def finish(self, status=0):
        """Close its input, wait for its end, and return what it printed."""
        self.process.stdin.close()
        assert self.process.wait(PATIENCE_S) == status, self.stderr
        return self.stdout

    def until_clean(self, pids):
        until(lambda: all(map(gone, pids)), f"the processes {pids} to end")
        assert list(self.temporary.iterdir()) == []

    def discard(self):
        if self.process.poll() is None:
            self.descendants()
        self.process.kill()
        self.process.stdin.close()
        self.process.wait()
        for process in self._seen:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(self.temporary, ignore_errors=True)


_PRELUDE = """\
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job's is ignored.
"""


@pytest.fixture
def script(tmp_path):
    """Starts a program from pieces of text. It has `os`, `signal`, `sys` and `time` imported."""
    with ExitStack() as stack:

        def start(*pieces, arguments=(), launcher=(), env=None):
            path = tmp_path / "program.py"
            path.write_text(_PRELUDE + "\n".join(map(textwrap.dedent, pieces)))
            started = Script(path, arguments, launcher, env or {})
            stack.callback(started.discard)
            return started

        yield start
