"""Whatever comes to a master's port, it goes on. FUZZ_SEED and FUZZ_ROUNDS try more."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from random import Random
from typing import get_args

import msgspec
import pytest
import zmq
from msgspec.structs import replace

from orchestrator.config.load import load_pipeline
from orchestrator.transport import curve, sockets
from orchestrator.transport.fragments import FRAGMENT
from orchestrator.wire import cluster as c
from orchestrator.wire import messages as m
from support import (
    assert_sound,
    ref,
    run,
    scripted,
    stage,
    until,
    until_idle,
    values,
    workers,
)
from support.cluster import APART, TOKEN
from support.cluster_fuzz import STRANGE, Impostor, Inventor, application, encode

SEED = int(os.environ.get("FUZZ_SEED", "6"))
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "120"))
KEYS = curve.derive(TOKEN)
FROM_AGENT, FROM_WORKER = get_args(c.ToMaster), get_args(m.FromWorker)
AT_WORK = [each for each in FROM_WORKER if each not in get_args(m.Handshake)]
# These say "my stage can't start", and it is right that they end a start.
FAILURES = (c.WorkerEnded, m.StartFailed, m.WorkerFault, m.Hello)
PROMPTS = [{"prompt": "a b", "negative_prompt": "c"}] * 40


@pytest.fixture
def path(write_pipeline, tmp_path):
    """Every way to task a stage: with companions, whole, streamed, and item by item."""
    return write_pipeline(
        stage("same", prompt_expand_func=ref("negative")),
        "words",
        scripted("Echo", tmp_path, async_chunk=True),
        "split",
        stage("upper", for_each=True),
        runtime={"shm_limit": "8MiB"},
    )


@pytest.fixture
def context():
    with zmq.Context() as context:
        yield context


def strangers(context, port, inventor):
    """Returns how many came. None holds the secret."""
    random, greeting = inventor.random, b"\xff" + bytes(8) + b"\x7f\x03\x01"
    openings = [b"", b"GET / HTTP/1.1\r\n\r\n", greeting]
    openings += [greeting + name.ljust(52, b"\0") for name in (b"NULL", b"PLAIN", b"CURVE")]
    for opening in openings * 5:
        with socket.create_connection(("127.0.0.1", port)) as raw, suppress(OSError):
            raw.sendall(opening + random.randbytes(random.choice([0, 9, 200, 100_000])))
            raw.shutdown(socket.SHUT_WR)
            while raw.recv(4096):
                pass
    wrong = curve.random_keys()
    for keys in (wrong, replace(wrong, server_public=KEYS.server_public)):
        where = curve.endpoint("127.0.0.1", port)
        with curve.client_socket(context, where, keys, curve.AGENT + b"stranger") as client:
            with client.get_monitor_socket(
                zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            ) as events:
                client.connect(where)
                with suppress(zmq.Again):  # It has been refused already, and has no queue left.
                    client.send(encode(c.Connect(m.PROTOCOL)))
                assert sockets.next_event(events)[0] == zmq.EVENT_DISCONNECTED
                client.disable_monitor()
            assert not client.poll(0)
    return len(openings) * 5 + 2


def as_an_agent(peer, inventor, honest, allowed):
    random = inventor.random
    kinds = [each for each in FROM_AGENT if allowed(each)]
    senseless = inventor.message([c.Register])
    for _ in range(10):
        message = random.choice([honest, c.Connect(m.PROTOCOL), inventor.message(kinds)])
        peer.agent.send(inventor.mutated(encode(message)))
        peer.say(inventor.message(kinds))
    peer.agent.send_multipart([b"", b"more"])
    peer.agent.send(bytes(8 * FRAGMENT + 1))
    peer.say(replace(honest, engine_args={"tag": random.choice(STRANGE)}, host=senseless.host))
    peer.say(c.Deregister())
    peer.say(c.Connect(-1))
    peer.hear(c.Disconnect)


def as_a_worker(peer, inventor, kinds):
    random = inventor.random
    for _ in range(random.randint(1, 12)):
        messages = [inventor.message(kinds) for _ in range(random.randint(1, 3))]
        report = inventor.message([m.Report]) if random.random() < 0.2 else m.Report(0, [])
        report.worker_id, report.messages = peer.worker_id, messages
        frames = peer.frames(report, bytes(random.choice([0, 0, 0, FRAGMENT + 9])))
        if random.random() < 0.1:
            at = random.randrange(len(frames))
            frames[at] = inventor.mutated(frames[at])
        channel = peer.reports if random.random() < 0.98 else peer.inbox
        for frame in frames:
            channel.send(frame)
    peer.end()


@pytest.mark.slow
def test_a_master_outlasts_all_that_is_sent_to_it(path, master, headless, context):
    inventor, pipeline = Inventor(random := Random(SEED)), load_pipeline(path)
    port, starting = master(path, stage_id=[0, 1, 2, 3], init_timeout=60 + ROUNDS / 10)
    impostor = partial(Impostor, context, port, KEYS)
    starting.add_done_callback(lambda future: print("the start ended with", future.exception()))
    came = strangers(context, port, inventor)

    harmless = [each for each in FROM_WORKER if each not in (*FAILURES, m.Described)]
    for _ in range(ROUNDS // 6):
        honest = application(pipeline, random.randrange(5))
        with impostor() as peer:
            as_an_agent(peer, inventor, honest, lambda kind: kind not in FAILURES)
        with impostor() as peer:
            assert peer.join(honest)
            peer.start(random.randrange(2))
            as_a_worker(peer, inventor, harmless)
        assert not starting.done(), starting.exception()
    headless(path, 4, port, env=APART)
    omni = starting.result()
    at_start = omni.status()["master"]
    assert at_start["refused"] >= came and at_start["dropped"] >= ROUNDS

    strangers(context, port, inventor)
    for turn in range(ROUNDS):
        arena = random.choice([m.NO_ARENA, m.ArenaSpec(3, 2**23, views=True)])
        honest = application(pipeline, position := random.randrange(5), arena)
        with impostor() as peer:
            if turn % 8 == 0:
                as_an_agent(peer, inventor, honest, lambda kind: True)
            elif turn % 8 == 1:
                assert peer.join(honest)
                peer.start(random.randrange(3))
                as_a_worker(peer, inventor, FROM_WORKER)
            else:
                with_real_requests(omni, peer, inventor, honest, position)
        assert_sound(omni)

    until(lambda: all(len(ready(omni, position)) == 1 for position in range(5)))
    assert values(run(omni, PROMPTS)) == [["A", "B"]] * len(PROMPTS)
    until_idle(omni)
    counts = omni.status()["master"]
    assert counts["refused"] >= 2 * came and counts["dropped"] >= at_start["dropped"] + ROUNDS
    assert [workers(omni, position)[0]["restarts"] for position in range(4)] == [0] * 4
    assert omni.metrics()["requests"]["in_flight"] == 0


def ready(omni, position):
    return [each for each in workers(omni, position) if each["state"] == "ready"]


def with_real_requests(omni, peer, inventor, honest, position):
    """It may spoil the requests that it is given, but each must end."""
    assert peer.join(honest)
    peer.start(3, inventor.random.choice([1, 8, 2**63 - 1]))
    until(lambda: len(ready(omni, position)) == 2)
    with ThreadPoolExecutor() as threads:
        outputs = threads.submit(run, omni, PROMPTS)
        streamed = threads.submit(list, omni.stream(PROMPTS[0]))
        until(lambda: peer.inbox.poll(0) or outputs.done())
        if not outputs.done():
            inventor.attempt_ids = [each.attempt_id for each in peer.until(m.Run)]
        as_a_worker(peer, inventor, inventor.random.sample(AT_WORK, 3))
        assert len(outputs.result()) == len(PROMPTS) and streamed.result()[-1].finished


def test_another_protocol_is_refused_with_the_reason_on_both_sides(
    start, write_pipeline, headless, tmp_path, caplog
):
    omni = start("same", keywords={"omni_master_port": 0})
    (tmp_path / "sitecustomize.py").write_text(
        "from orchestrator.wire import messages; messages.PROTOCOL += 1"
    )
    port = omni.status()["master"]["port"]
    worker = headless(write_pipeline("same"), 0, port, env={"PYTHONPATH": str(tmp_path)})
    reason = f"it speaks protocol {m.PROTOCOL + 1}, and the master {m.PROTOCOL}. Install the same"
    assert worker.status() == 2 and reason in worker.said and reason in caplog.text
    assert len(workers(omni, 0)) == 1


def test_an_agent_of_an_older_release_can_read_why_it_is_refused(start, context):
    omni = start("same", keywords={"omni_master_port": 0})
    with Impostor(context, omni.status()["master"]["port"], KEYS) as peer:
        peer.say({"type": "Knock", "protocol": 2})
        reply = msgspec.msgpack.decode(peer.agent.recv())
    assert "it speaks protocol 2" in reply.pop("reason")
    assert reply == {"type": "Dismiss", "failed": True, "wrong": True, "again": False}


def test_a_report_under_another_workers_id_is_dropped(start, write_pipeline, context):
    omni = start("same", keywords={"omni_master_port": 0})
    with Impostor(context, omni.status()["master"]["port"], KEYS) as peer:
        assert peer.join(application(load_pipeline(write_pipeline("same")), 0))
        peer.start(3)
        until(lambda: len(ready(omni, 0)) == 2)
        peer.worker_id += 1000
        peer.report()
        assert type(peer.hear(c.KillWorker, c.Disconnect)) is c.KillWorker
    assert omni.status()["master"]["dropped"] == 1 and values(run(omni, "a")) == ["a"]


def test_a_peer_cannot_have_another_process_killed(start, write_pipeline, context):
    omni = start("same", keywords={"omni_master_port": 0})
    [victim] = workers(omni, 0)
    sharing = application(load_pipeline(write_pipeline("same")), 0, m.ArenaSpec(3, 1, views=True))
    with Impostor(context, omni.status()["master"]["port"], KEYS) as peer:
        assert peer.join(sharing)
        peer.report(m.Hello(m.PROTOCOL, victim["pid"]))
        peer.end()
    assert values(run(omni, "a")) == ["a"] and workers(omni, 0)[0] == victim
