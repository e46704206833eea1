"""What one request can make the server hold: its JSON, and its answer's chunks."""

import json

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.server.payloads import json_limits
from orchestrator.server.payloads.json_limits import MAX_CONTAINERS_AND_KEYS, MAX_VALUES
from support.live import opened
from support.server import pipeline, refusal, serving, stage

MIB = 2**20
GENERATE = "/v1/pipeline/generate"
TALK = "def talk(count):\n    for _ in range(int(count)):\n        yield 'x' * 500_000\n"
TOO_MUCH = {
    "lists": "[" + "[1,2]," * MAX_CONTAINERS_AND_KEYS + "1]",
    "keys": json.dumps(dict.fromkeys(map(str, range(MAX_CONTAINERS_AND_KEYS)), 1)),
    "values": "[" + "1," * MAX_VALUES + "1]",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bounds")
    (folder / "talk.py").write_text(TALK)
    talker = stage("talk", folder / "talk.py", final_output_type="text")
    talk = pipeline(folder, "talk", talker, runtime={"merge_limit": "10MiB"})
    with serving(folder, talk, pipeline(folder, "same", "same")) as server:
        yield server
        server.until_idle()


@pytest.mark.parametrize("what", TOO_MUCH)
def test_too_much_json_is_refused_however_it_comes(server, what):
    body = f'{{"model": "same", "prompt": {TOO_MUCH[what]}}}'
    assert what in refusal(server.http.post(GENERATE, content=body), 413)["message"]
    form = {"file": ("a.wav", b""), "extra": (None, TOO_MUCH[what])}
    assert what in refusal(server.http.post("/v1/audio/transcriptions", files=form), 413)["message"]
    with opened(server, "same") as client:
        client.socket.send(f'{{"type": "step", "prompt": {TOO_MUCH[what]}}}')
        assert what in client.refusal()["message"]
        assert client.value([1]) == [1]


def test_the_fields_of_a_form_count_together(server):
    half = "[" + "[]," * (MAX_CONTAINERS_AND_KEYS // 2) + "1]"
    form = {"a": (None, half), "b[]": (None, half)}
    refusal(server.http.post("/v1/audio/transcriptions", files=form), 413)


def test_json_inside_a_string_is_only_text(server):
    text = '\\"' + TOO_MUCH["keys"] + TOO_MUCH["lists"]
    assert server.generate(text, model="same").json()["outputs"][0]["value"] == text


@given(st.lists(st.text('\\",[{:a')), st.integers(1, 9))
def test_only_punctuation_outside_strings_counts_wherever_a_block_ends(texts, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_BLOCK", block)
        marks = b"".join(json_limits._punctuation(json.dumps(texts).encode()))
    assert marks == b"[" + b"," * (len(texts) - 1)


def http_stream(server, path, body):
    with server.http.stream("POST", path, json={"model": "talk", "stream": True, **body}) as answer:
        yield from answer.iter_raw()


def session_stream(server, count):
    with opened(server, "talk") as client:
        client.send("step", prompt=count)
        while (message := client.next())["type"] != "done":
            yield message.get("text", "")


@pytest.mark.parametrize(
    "stream",
    [
        lambda server, count: http_stream(server, "/v1/completions", {"prompt": count}),
        lambda server, count: http_stream(server, GENERATE, {"prompt": count}),
        session_stream,
    ],
    ids=["openai", "pipeline", "session"],
)
def test_chunks_are_dropped_once_they_are_sent(server, stream):
    def private_bytes():
        memory = psutil.Process(server.process.pid).memory_info()
        return memory.rss - memory.shared

    before, received, grown = private_bytes(), 0, []
    for piece in stream(server, "300"):
        received += len(piece)
        if received // (10 * MIB) > len(grown):
            grown.append(private_bytes() - before)
    assert received >= 150_000_000 and max(grown) < 60 * MIB


@pytest.mark.parametrize("path", [GENERATE, "/v1/completions"])
def test_merge_limit_bounds_an_answer_that_is_not_streamed(server, path):
    answer = server.http.post(path, json={"model": "talk", "prompt": "1000000"})
    assert "merge_limit" in refusal(answer, 500)["message"]
    assert len(server.http.post(path, json={"model": "talk", "prompt": "4"}).text) > 2 * 10**6
