"""What workers print reaches standard error whole, and in time."""

import io
import os
import sys
from contextlib import ExitStack

import pytest

from orchestrator.engine.workers import relay
from orchestrator.engine.workers.process import start_thread
from support import linux_only, until

pytestmark = linux_only


@pytest.fixture
def printer():
    """Makes a pipe with a relay. `say` returns once the relay has read the words."""
    with ExitStack() as stack:

        def make():
            reading, writing = os.pipe()
            one = relay.OutputRelay(io.FileIO(reading))
            stack.callback(start_thread(one.run, "relay").join)
            pipe = stack.enter_context(io.FileIO(writing, "w"))

            def say(words):
                pipe.write(words.encode())
                until(lambda: "".join(one.last_lines()).endswith(words.strip()))

            return say, pipe

        yield make


def watch(monkeypatch, wait_s):
    monkeypatch.setattr(relay, "_LINE_END_WAIT_S", wait_s)
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    return shown.getvalue


def test_other_output_never_lands_inside_a_line(printer, monkeypatch):
    shown = watch(monkeypatch, 600)
    (first, pipe), (second, _) = printer(), printer()
    first("one")
    first(" whole")
    second("someone else\n")
    until(lambda: "else" in shown())
    first(" line\n")
    first("and no end")
    pipe.close()
    until(lambda: "end" in shown())
    assert shown() == "someone else\none whole line\nand no end"


@pytest.mark.parametrize(("words", "wait_s"), [("Loading... ", 0.05), ("\r10%", 600)])
def test_a_line_that_is_still_being_written_is_shown(printer, monkeypatch, words, wait_s):
    shown = watch(monkeypatch, wait_s)
    printer()[0](words)
    until(shown)
    assert shown() == words
