"""The ZeroMQ queues between the orchestrator and this machine's workers."""

import os
import shutil
import stat
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import zmq

from support import STAGE_FOLDER, kill_worker, linux_only, log, run, stage, until, values, workers

pytestmark = linux_only
FUNCTIONS = STAGE_FOLDER / "function_stages.py"


def test_messages_far_larger_than_a_socket_holds_cross_both_ways_at_once(start):
    omni = start("same", "same", runtime={"shm_limit": "4KiB"})
    prompts = [bytes([n]) * 3_000_000 for n in range(12)]
    assert values(run(omni, prompts)) == prompts


@pytest.mark.parametrize("whim", ["scribble", "misprint a line of a log"])
def test_a_stage_that_writes_to_our_sockets_costs_only_its_worker(start, tmp_path, caplog, whim):
    omni = start(stage("whim", FUNCTIONS, engine_args={"folder": str(tmp_path)}))
    assert values(run(omni, ["a", whim, "b"])) == ["a", "worker_died", "b"]
    until(lambda: "has written to a descriptor" in caplog.text, "the cause to be logged")


def test_a_message_for_a_worker_whose_connections_broke_does_not_block_the_loop(start, tmp_path):
    omni = start(stage("misprint_and_linger", FUNCTIONS, engine_args={"folder": str(tmp_path)}))
    with ThreadPoolExecutor() as threads:
        outputs = threads.submit(run, omni, "misprint")
        until(lambda: log(tmp_path), "the worker to notice")
        outputs.add_done_callback(lambda _: (tmp_path / "gate").touch())
        omni.close()  # It sends the worker a `Stop`.
        assert values(outputs.result()) == ["aborted"]


def test_an_interpreter_may_take_longer_to_start_than_a_handshake_may(start, tmp_path, monkeypatch):
    def impatient(context, kind, real=zmq.Context.socket):
        made = real(context, kind)
        made.handshake_ivl = 10  # Stands for ZeroMQ's default of 30 seconds.
        return made

    monkeypatch.setattr(zmq.Context, "socket", impatient)
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nsleep 0.5\nexec {sys.executable} "$@"')
    python.chmod(0o755)
    assert values(run(start(stage("upper", runtime={"python": str(python)})), "a")) == ["A"]


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Makes a folder of this name the system's temporary one."""

    def make(name):
        (folder := tmp_path / name).mkdir(parents=True)
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        return folder

    return make


def test_a_request_crosses_push_and_pull_sockets_on_ipc(start, monkeypatch):
    used = set()

    def spy(real):
        def method(socket, *arguments):
            used.add((socket.type, socket.last_endpoint.partition(b"://")[0]))
            return real(socket, *arguments)

        return method

    omni = start("upper")
    for name in ("send", "recv"):
        monkeypatch.setattr(zmq.Socket, name, spy(getattr(zmq.Socket, name)))
    assert values(run(omni, "a")) == ["A"]
    assert used == {(zmq.PUSH, b"ipc"), (zmq.PULL, b"ipc")}
    assert psutil.Process(workers(omni, 0)[0]["pid"]).net_connections("inet") == []


def test_nobody_else_can_connect(start, temporary):
    folder = temporary("tmp")
    start("same", "same")
    (own,) = folder.iterdir()
    assert stat.S_IMODE(own.stat().st_mode) == 0o700
    assert list(own.iterdir()) == []


@pytest.mark.parametrize("name", ["deep/" * 40, "tëmp *", os.fsdecode(b"\xff")], ids=ascii)
def test_the_temporary_folder_may_have_any_name(start, temporary, name):
    folder = temporary(name)
    omni = start("upper")
    kill_worker(omni)
    assert values(run(omni, "a")) == ["A"]
    omni.close()
    assert list(folder.iterdir()) == []


def test_a_worker_is_replaced_after_the_temporary_files_were_cleared(start, temporary):
    folder = temporary("tmp")
    omni = start("upper")
    shutil.rmtree(*folder.iterdir())
    kill_worker(omni)
    assert values(run(omni, "a")) == ["A"]
    omni.close()
    assert list(folder.iterdir()) == []


def test_a_program_that_a_stage_runs_inherits_no_socket(start):
    omni = start(stage("sockets_of_a_child", FUNCTIONS))
    assert values(run(omni, "a")) == [0]
