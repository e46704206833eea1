"""Stages that run inside the orchestrator's process."""

import os
import sys
import threading
import time

import psutil
import pytest

from orchestrator import ConfigError, StartupError
from orchestrator.transport.inproc import InprocChannel
from support import run, stage, until, values, workers

INLINE = {"worker_backend": "inline"}


def test_an_inline_pipeline_starts_no_process(start):
    before = psutil.Process().children()
    omni = start("pid", keywords=INLINE)
    assert values(run(omni, "x")) == [os.getpid()] == [workers(omni, 0)[0]["pid"]]
    assert psutil.Process().children() == before


def test_inline_and_process_stages_mix(start):
    omni = start("block", stage("same", runtime={"process": False}), "checksum")
    assert values(run(omni, [2**22, 10])) == [14 + 2**22, 24]


def test_errors_are_the_same_inline(start, tmp_path):
    scripted = stage("Scripted", engine_args={"folder": str(tmp_path)})
    prompts = [{"prompt": "p", "do": action} for action in ("raise", "refuse")]
    apart, inline = (
        [vars(out.error) for out in run(start(scripted, keywords=keywords), prompts)]
        for keywords in ({}, INLINE)
    )
    assert inline == apart and "as asked" in inline[0]["traceback"]


def test_an_inline_stage_that_exits_is_restarted(start, tmp_path):
    omni = start(stage("Scripted", engine_args={"folder": str(tmp_path)}), keywords=INLINE)
    assert values(run(omni, [{"prompt": "p", "do": "sys.exit"}, "q"])) == ["worker_died", "q"]


def test_an_inline_constructor_that_raises_is_a_startup_error(start, tmp_path):
    (tmp_path / "broken-do").touch()
    with pytest.raises(StartupError, match="the weights are gone"):
        start(stage("Scripted", engine_args={"folder": str(tmp_path)}), keywords=INLINE)


@pytest.mark.parametrize("late_s", [0, 0.3])
def test_closing_frees_the_model_and_the_threads(start, monkeypatch, late_s):
    def on_a_busy_machine(link, receive=InprocChannel.receive_control):
        messages = receive(link)
        time.sleep(late_s)
        return messages

    monkeypatch.setattr(InprocChannel, "receive_control", on_a_busy_machine)
    threads = set(threading.enumerate())
    omni = start("Heavy", keywords=INLINE)
    alive = sys.modules[run(omni, "x")[0].value].Heavy.alive
    assert len(alive) == 1
    omni.close()
    assert len(alive) == 0
    until(lambda: set(threading.enumerate()) <= threads, "the engine's threads to end")


@pytest.mark.parametrize("key", [{"timeout_s": 1}, {"group_size": 2}])
def test_what_cannot_work_inline_is_refused_by_name(start, key):
    with pytest.raises(ConfigError, match=next(iter(key))):
        start(stage("same", runtime=key), keywords=INLINE)
