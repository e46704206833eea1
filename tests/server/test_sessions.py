"""Sessions over the WebSocket of a real server."""

import base64
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from live_stages import RATE
from websockets.exceptions import InvalidStatus

from support import until
from support.live import data_of, decode, of_type, opened, stage, until_empty
from support.server import pipeline, serving

KEY = "s3cret/+?"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    two_slots = {"num_replicas": 2, "max_sessions": 1}
    speaker = [
        stage("Words", final_output=True),
        stage("Beeps", async_chunk=True, final_output=True),
    ]
    pipelines = [
        pipeline(folder, "memory", stage("Memory", runtime=two_slots)),
        pipeline(folder, "speaker", *speaker),
        *(pipeline(folder, kind.lower(), stage(kind)) for kind in ("Ear", "Whole", "Clips")),
    ]
    with serving(folder, *pipelines, "--max-waiting", 8, key=KEY) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    until_empty(shared)


def test_steps_share_state_until_a_reset_and_an_interrupt_keeps_it(server):
    with opened(server, "memory") as client, opened(server, "memory") as other:
        kinds = [message["type"] for message in client.step("a")]
        assert kinds == ["started", "progress", "value", "finished", "done"]
        client.send("step", prompt={"prompt": "b", "gate": "never"})
        progress = {"type": "progress", "step": 2, "stage_id": 0, "done": 1, "total": 2}
        assert client.until("progress")[-1] == progress
        client.send("step", prompt="too soon")
        assert client.refusal()["code"] == "conflict"
        assert other.value("x")["heard"] == ["x"]

        client.send("interrupt")
        client.send("step", prompt="c", sampling_params_list=[{"k": 1}])
        assert client.until("done")[-1]["error"]["code"] == "aborted"
        (value,) = of_type(client.until("done"), "value", "value")
        assert value["heard"] == ["a", "b", "c"] and value["params"] == {"k": 1}

        client.send("reset")
        assert client.next() == {"type": "reset"}
        assert client.value("d")["heard"] == ["d"]
        client.send("leave")
        assert client.farewell() == (None, 1000)


def test_an_interrupt_right_behind_its_step_is_not_missed(server):
    with opened(server, "memory") as client:
        for _ in range(20):
            client.send("step", prompt={"prompt": "a", "gate": "never"})
            client.send("interrupt")
            assert client.until("done")[-1]["error"]["code"] == "aborted"


def test_ten_clients_on_two_slots_are_served_in_order_and_know_their_place(server):
    with ExitStack() as stack:
        seated = [stack.enter_context(opened(server, "memory")) for _ in range(2)]
        waiting = []
        for place in range(1, 9):
            waiting.append(stack.enter_context(opened(server, "memory", wait=False)))
            assert waiting[-1].next() == {"type": "queued", "position": place}
        with opened(server, "memory", wait=False) as eleventh:
            assert eleventh.farewell() == ("overloaded", 1013)

        def moved_up(start=0):
            for place, client in list(enumerate(waiting, 1))[start:]:
                assert client.next() == {"type": "queued", "position": place}

        waiting.pop(2).socket.close_socket()  # With no farewell.
        moved_up(2)
        waiting.pop(4).send("leave")
        moved_up(4)
        while waiting:
            assert server.status("memory")["sessions"] == {"open": 2, "waiting": len(waiting)}
            seated.pop(0).socket.close()
            seated.append(waiting.pop(0))
            assert seated[-1].next()["type"] == "joined"
            moved_up()
            assert seated[-1].value("mine")["heard"] == ["mine"]


@pytest.mark.parametrize("in_a_step", [True, False])
def test_a_killed_worker_ends_its_session_and_no_other(server, in_a_step):
    with opened(server, "memory") as doomed, opened(server, "memory") as safe:
        pid, _ = doomed.value("a")["pid"], safe.value("b")
        with opened(server, "memory", wait=False) as waiting:
            if in_a_step:
                doomed.send("step", prompt={"prompt": "c", "gate": "never"})
                doomed.until("progress")
            psutil.Process(pid).kill()
            if in_a_step:
                assert doomed.next()["error"]["code"] == "session_lost"
            assert doomed.farewell() == ("session_lost", 1011)
            assert safe.value("d")["heard"] == ["b", "d"]
            waiting.until("joined")
            assert waiting.value("e")["heard"] == ["e"]


def test_text_and_sound_come_before_the_step_ends_and_only_once(server, tmp_path):
    with opened(server, "speaker") as client:
        params = [{"gate": str(tmp_path / "gate")}, {}]
        client.send("step", prompt="one two three", sampling_params_list=params)
        messages = client.until("audio")
        assert of_type(messages, "text", "text") == ["one "]
        assert (messages[-1]["sample_rate"], messages[-1]["channels"]) == (RATE, 1)
        (tmp_path / "gate").touch()
        messages += client.until("done")
        assert "".join(of_type(messages, "text", "text")) == "one two three "
        samples = np.frombuffer(data_of(messages, "audio"), "<i2")
        assert list(samples) == [16384, -16384, 8192] * (RATE // 10)
        assert of_type(messages, "finished", "stage_id") == [0, 1]
        assert not data_of(client.step("quiet", modalities=["text"]), "audio")


def test_a_disconnect_aborts_the_step(server):
    with opened(server, "speaker") as client:
        client.send("step", prompt="a b", sampling_params_list=[{"gate": "never"}, {}])
        client.until("text")
        assert server.status("speaker")["in_flight"] == 1
    until(lambda: server.status("speaker")["in_flight"] == 0)


def test_a_microphone_streams_into_a_stage_that_takes_chunks(server):
    with opened(server, "ear") as client, opened(server, "ear") as other:
        for each in (client, other):
            each.send("step", microphone={"sample_rate": 16000})
        for each, count in ((client, 160), (other, 80), (client, 320)):
            each.socket.send(np.full(count, 16384, "<i2").tobytes())
            assert each.until("text")[-1]["text"] == f"{count} 16000 0.50\n"
        client.send("end_input")
        assert client.until("done")[-1]["error"] is None
        other.send("interrupt")
        assert other.until("done")[-1]["error"]["code"] == "aborted"
        other.socket.send(b"\0\0")  # Sound that was on its way is no fault.
        other.send("reset")
        assert other.next()["type"] == "reset"


def test_a_microphone_is_gathered_for_another_stage_or_beside_a_prompt(server):
    pcm = np.arange(-9000, 9000, dtype="<i2").tobytes()

    def speak(client, pieces, **members):
        client.send("step", microphone={"sample_rate": 8000}, **members)
        for piece in pieces:
            client.socket.send(piece)
        client.send("end_input")
        messages = client.until("done")
        assert messages[-1]["error"] is None
        return messages

    with opened(server, "whole") as client:
        assert data_of(speak(client, [pcm[:1], pcm[1:778], b"", pcm[778:]]), "audio") == pcm
        assert [each["type"] for each in speak(client, [])] == ["started", "finished", "done"]
    with opened(server, "memory") as client:
        (value,) = of_type(speak(client, [pcm], prompt="What is this?"), "value", "value")
        assert value["heard"] == ["What is this?"]
        assert base64.b64decode(value["audio"]["data"]).endswith(pcm)


def test_segments_are_one_video_until_a_reset_or_another_size(server):
    with opened(server, "clips") as client:
        messages = [*client.step("whole"), *client.step("in chunks"), *client.step("whole")]
        client.send("reset")
        messages += client.until("reset")
        assert len(of_type(messages, "video_start", "media_type")) == 1
        assert of_type(messages, "video_end", "seconds") == [2.4]
        times, shades = zip(*decode(data_of(messages, "video"))[0], strict=True)
        assert times == pytest.approx([at / 10 for at in range(24)])
        assert shades == pytest.approx([at * 8 for at in range(24)], abs=3)

        client.step("whole")
        messages = client.step("whole", sampling_params_list=[{"side": 16}])
        assert of_type(messages, "video_end", "seconds") == [1.0]
        assert of_type(messages, "video_start", "step") == [5]
        error = client.step("whole", sampling_params_list=[{"overlap": -1}])[-1]["error"]
        assert error["code"] == "stage_error" and "overlap_frames must be" in error["message"]
        client.send("leave")
        assert of_type(client.until("closed"), "video_end", "seconds") == [0.7]


def test_a_bad_message_is_refused_by_name_and_the_session_goes_on(server):
    with opened(server) as client:
        for message, words in [
            ("not json", "JSON object"),
            ('{"type": "jump"}', "join, step"),
            ('{"type": "step", "prompt": ' + "[" * 10**5, "JSON object"),
            ('{"type": "join", "modle": "ear"}', "modle"),
            ('{"type": "join"}', "Choose from: memory"),
            ('{"type": "join", "model": "memry"}', "memory"),
            ('{"type": "step", "prompt": "a"}', "Send join"),
            ('{"type": "reset"}', "Send join"),
            (b"\0\0", "No step is listening"),
        ]:
            client.socket.send(message)
            assert words in client.refusal()["message"]
        client.send("join", model="speaker")
        client.until("joined")
        for kind, members, words in [
            ("join", {}, "joined already"),
            ("step", {}, "needs a prompt"),
            ("step", {"microphone": {"sample_rate": 0}}, "sample_rate"),
            ("step", {"uploads": ["cat"]}, "no upload 'cat'"),
            ("upload", {"name": "a", "kind": "image", "data": "AAAA"}, "as an image"),
        ]:
            client.send(kind, **members)
            assert words in client.refusal()["message"]
        assert client.step("a", modalities=["smell"])[-1]["error"]["code"] == "invalid_request"
        error = client.step("fail now")[-1]["error"]
        assert error["code"] == "stage_error" and "Traceback" not in str(error)
        assert client.step("fine")[-1] == {"type": "done", "step": 3, "error": None}


def test_no_step_makes_the_server_read_a_path_or_url(server, tmp_path):
    path = str(tmp_path / "mine.png")
    attached = {"prompt": "a", "multi_modal_data": {"image": path}}
    with opened(server, "memory") as client:
        for members in [
            {"prompt": attached},
            {"prompt": {"$type": "image", "url": f"{server.url}/health"}},
            {"prompt": "a", "sampling_params_list": [{"lora_request": {"path": path}}]},
            {"prompt": attached, "microphone": {"sample_rate": 8000}},
            {"prompt": {"multi_modal_data": {"image": path}}, "microphone": {"sample_rate": 8000}},
        ]:
            client.send("step", **members)
            if "microphone" in members:
                client.send("end_input")
            assert client.until("done")[-1]["error"]["code"] == "source_not_allowed"


def test_the_key_and_the_origin_guard_the_socket(server):
    def offers(key):
        token = base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")
        return {"additional_headers": {}, "subprotocols": ["omni-run", f"bearer.{token}"]}

    foreign = {"origin": "http://other.example"}
    for options, status in [({"additional_headers": {}}, 401), (offers("no"), 401), (foreign, 403)]:
        with pytest.raises(InvalidStatus) as refusal, opened(server, **options):
            pass
        assert refusal.value.response.status_code == status
    with opened(server, "ear", origin=server.url, **offers(KEY)) as client:
        assert client.socket.subprotocol == "omni-run"
    assert KEY not in server.log()
