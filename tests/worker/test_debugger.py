"""`breakpoint()` in a stage: inline on a real terminal, and in a worker process."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import PATIENCE_S, linux_only, run, stage, values
from support.cli import COMMAND

pytestmark = linux_only

STAGES = """
from orchestrator import Stage

def plain(text):
    breakpoint()
    return text.upper()

async def awaited(text):
    breakpoint()
    return text.upper()

class Loads(Stage):
    def __init__(self):
        breakpoint()

    def process(self, request):
        breakpoint()
        return request.input.upper()
"""


class Terminal:
    def __init__(self, command, stack):
        import fcntl
        import termios

        self._fd, theirs = os.openpty()
        stack.callback(os.close, self._fd)
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, bytes([24, 0, 80, 0, 0, 0, 0, 0]))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = stack.enter_context(subprocess.Popen(command, **streams))
        stack.callback(self.process.kill)
        os.close(theirs)
        self._unread = b""

    def expect(self, text):
        """Returns what was shown before `text`."""
        while text.encode() not in self._unread:
            assert select.select([self._fd], [], [], PATIENCE_S)[0], self._unread
            try:
                self._unread += os.read(self._fd, 4096)
            except OSError:
                raise AssertionError(self._unread.decode()) from None
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def answer(self, line):
        shown = self.expect("(Pdb) ")
        os.write(self._fd, f"{line}\n".encode())
        return shown


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    Path("mine.py").write_text(STAGES)
    with ExitStack() as stack:

        def start(name, *command):
            stages = [{"stage_type": f"mine.py:{name}"}]
            Path("my.yaml").write_text(json.dumps({"stage_args": stages}))
            return Terminal(command, stack)

        yield start


def command_line(terminal, name):
    Path("prompts.txt").write_text("one\ntwo")
    words = ("my.yaml", "prompts.txt", "-o", "out", "--worker-backend", "inline")
    return terminal(name, *COMMAND, *words)


@pytest.mark.parametrize("name", ["plain", "awaited"])
def test_the_command_shows_the_prompt_in_place_of_its_bar(terminal, name):
    shown = command_line(terminal, name)
    shown.expect("mine.py(")
    assert "prompt/s" not in shown.answer("p text * 2")
    assert shown.answer("c").split() == ["p", "text", "*", "2", "'oneone'"]
    shown.answer("q")
    shown.expect("Report: ")
    assert shown.process.wait(PATIENCE_S) == 1
    first, second = map(json.loads, Path("out/results.jsonl").read_text().splitlines())
    assert "ONE" in str(first) and "BdbQuit" in second["error"]["message"]


@pytest.mark.slow
def test_ctrl_c_at_the_prompt_ends_the_command(terminal):
    shown = command_line(terminal, "plain")
    shown.expect("(Pdb) ")
    shown.process.send_signal(signal.SIGINT)
    shown.expect("To resume")
    assert shown.process.wait(PATIENCE_S) == 130


PROGRAM = """
import pdb, orchestrator.worker.main  # So that imports use none of init_timeout.
from orchestrator import Omni
from orchestrator.scheduler import hangs

hangs.ABANDONED_S = hangs.GRACE_S = 0.1
with Omni("my.yaml", worker_backend="inline", init_timeout=2) as omni:
    first, second = omni.generate("one") + omni.generate("two")
    print(first.error.code, second.value, omni.status()["stages"][0]["workers"])
"""


@pytest.mark.slow
def test_no_time_limit_gives_up_a_stage_at_the_prompt(terminal):
    shown = terminal("Loads", sys.executable, "-c", PROGRAM)
    shown.answer("import time; time.sleep(2.1)")
    shown.answer("c")
    shown.answer("import __main__; __main__.omni.abort(request.id)")
    # The limit on abandoned work is the load time, which the first pause has set.
    shown.answer("import time; time.sleep(3)")
    shown.answer("c")
    shown.answer("c")
    shown.expect("aborted TWO")
    shown.expect("'restarts': 0")
    assert shown.process.wait(PATIENCE_S) == 0


def test_a_worker_process_says_how_to_go_inline_and_goes_on(terminal, start, tmp_path, capfd):
    omni = start(stage("plain", tmp_path / "mine.py"))
    assert values(run(omni, ["a", "b"])) == ["A", "B"]
    omni.close()
    printed = capfd.readouterr().err
    assert printed.count("mine.py:5 is skipped") == 1 and "--worker-backend inline" in printed
