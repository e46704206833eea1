"""What a session may hold, and for how long."""

import socket
from contextlib import ExitStack, suppress

import pytest
from websockets.exceptions import ConnectionClosed

from orchestrator.server.errors import ApiError
from orchestrator.server.sessions.uploads import DecodedUpload, UploadBudget, Uploads
from support import PATIENCE_S, until
from support.live import of_type, opened, stage, until_empty
from support.server import b64, pipeline, png, serving

MIB = 2**20


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    pipelines = [pipeline(folder, kind.lower(), stage(kind)) for kind in ("Memory", "Words")]
    limits = ["--max-upload-bytes", 1000, "--max-body", "2MiB", "--max-sockets", 8]
    with serving(folder, *pipelines, *limits) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    until_empty(shared)


def upload(client, name, width=10):
    """Decoded, it takes 40 bytes for each pixel of its width."""
    client.send("upload", name=name, kind="image", data=b64(png(size=(width, 10))))
    answer = client.next()
    return answer["evicted"] if answer["type"] == "uploaded" else answer["error"]["code"]


def deaf(server, model):
    """A client that stops reading once it has one unread message."""
    sock = server.connect()
    sock.settimeout(None)
    return opened(server, model, sock=sock, max_queue=1, close_timeout=0, ping_interval=None)


def test_uploads_are_evicted_oldest_first_but_not_while_a_step_uses_them(server, tmp_path):
    with opened(server, "memory") as client, opened(server, "memory") as other:
        assert [upload(client, name) for name in "abc"] == [[], [], ["a"]]
        assert upload(client, "huge", 26) == "too_large"
        other.send("step", prompt="x", uploads=["b"])
        assert "no upload 'b'" in other.refusal()["message"]

        client.send("step", prompt={"prompt": "x", "gate": str(tmp_path / "go")}, uploads=["b"])
        client.until("progress")
        assert [upload(client, name) for name in "de"] == [["c"], ["d"]]
        assert [upload(client, "b"), upload(client, "wide", 20)] == ["conflict", "overloaded"]
        (tmp_path / "go").touch()
        (value,) = of_type(client.until("done"), "value", "value")
        assert value["image"]["$type"] == "image"

        assert len(client.value("y", uploads=["e", "b"])["image"]) == 2
        assert upload(client, "wide", 20) == ["e", "b"]


def test_all_sessions_uploads_together_are_bounded_in_bytes_and_each_ones_in_number():
    budget = UploadBudget(each=100)
    sessions = [Uploads(budget) for _ in range(9)]
    for uploads in sessions[:8]:
        uploads.add("a", DecodedUpload("image", None, 100))
    with pytest.raises(ApiError, match="too many uploads"):
        sessions[8].add("a", DecodedUpload("image", None, 1))
    sessions[0].clear()
    evicted = [sessions[8].add(str(at), DecodedUpload("image", None, 1)) for at in range(65)]
    assert evicted == [[]] * 64 + [["0"]] and budget.used == 764


def test_a_session_that_ends_gives_back_its_uploads(server):
    for _ in range(10):
        with opened(server, "memory") as client:
            assert upload(client, "full", 25) == []
            client.send("leave")
            client.farewell()


def test_a_client_that_stops_reading_holds_up_nobody(server):
    def busy():
        return server.status("words")["stages"][0]["metrics"]["running"]

    with deaf(server, "words") as slow, opened(server, "words") as other:
        slow.send("step", prompt="flood")
        until(busy)
        for _ in range(20):
            assert of_type(other.step("a b"), "text", "text") == ["a ", "b "]
        assert server.status("words")["in_flight"] == 1
        slow.socket.socket.shutdown(socket.SHUT_RDWR)


def test_sockets_messages_and_a_microphones_sound_are_bounded(server):
    with ExitStack() as stack:
        clients = [stack.enter_context(opened(server, "memory")) for _ in range(8)]
        with opened(server) as ninth:
            assert ninth.farewell() == ("overloaded", 1013)

        clients[0].send("step", microphone={"sample_rate": 16000})
        for _ in range(9):
            clients[0].socket.send(bytes(MIB))
        assert clients[0].until("done")[-1]["error"]["code"] == "too_large"
        with pytest.raises(ConnectionClosed):
            clients[0].step("x" * 3 * MIB)

        for client in clients[1:7]:  # Each sends most of a large message, and never the rest.
            head = b"\x82\xff" + (2 * MIB).to_bytes(8, "big") + bytes(4)
            with suppress(OSError):
                client.socket.socket.sendall(head + bytes(2 * MIB - 1000))
        until(lambda: server.status("memory")["sessions"]["open"] <= 5)
        assert clients[7].value("small")["heard"] == ["small"]
        for client in clients[1:7]:
            client.socket.close_socket()


@pytest.mark.slow
def test_idle_and_stalled_clients_lose_their_place_but_busy_and_waiting_ones_do_not(
    serve, tmp_path
):
    memory = pipeline(tmp_path, "memory", stage("Memory", runtime={"max_sessions": 1}))
    words = pipeline(tmp_path, "words", stage("Words"))
    server = serve(memory, words, "--idle-timeout", 3, "--stall-timeout", 1.5)
    with opened(server, "memory") as busy:
        busy.send("step", prompt={"prompt": "a", "gate": str(tmp_path / "go")})
        with opened(server, "memory", wait=False) as waiting, opened(server) as silent:
            with deaf(server, "words") as slow:
                slow.send("step", prompt="flood")
                until(lambda: server.status("words")["sessions"]["open"] == 0)
            with opened(server, "words") as mute:
                mute.send("step", microphone={"sample_rate": 8000})
                assert mute.until("done")[-1]["error"]["code"] == "stalled"
            assert silent.farewell() == ("idle", 1000)
            assert server.status("memory")["sessions"] == {"open": 1, "waiting": 1}
            (tmp_path / "go").touch()
            assert busy.until("done")[-1]["error"] is None
            assert busy.farewell() == ("idle", 1000)
            assert [each["type"] for each in waiting.until("joined")] == ["queued", "joined"]
    until_empty(server)


def test_a_join_waits_for_the_start_and_sigterm_lets_a_step_finish(serve, tmp_path):
    slow = stage("Memory", engine_args={"gate": str(tmp_path / "load")})
    server = serve(pipeline(tmp_path, "memory", slow), wait=False)
    with opened(server, "memory", wait=False) as busy, opened(server) as idle:
        busy.send("step", prompt="early")
        assert "wait for joined" in busy.refusal()["message"]
        (tmp_path / "load").touch()
        busy.until("joined")
        busy.send("step", prompt={"prompt": "a", "gate": str(tmp_path / "go")})
        busy.until("progress")
        server.process.terminate()
        assert idle.farewell() == ("draining", 1001)
        (tmp_path / "go").touch()
        assert busy.until("done")[-1]["error"] is None
        assert busy.farewell() == ("draining", 1001)
    assert server.process.wait(PATIENCE_S) == 0
