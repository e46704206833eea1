"""`/v1/pipeline/generate`, the JSON form of values, and what a client may point at."""

import base64
import dataclasses
import io
import json
import os
import threading
import wave
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from orchestrator import Audio, Video
from orchestrator.server.http.responses import encode
from orchestrator.server.payloads.sources import SourceLoader
from orchestrator.server.payloads.values import ValueReader, to_json
from orchestrator.server.settings import Settings
from support.server import b64, events, picture, pipeline, png, refusal, serving, stage, wav

INLINE = {"runtime": {"process": False}}


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("location", "/a.png")
        self.end_headers()
        self.wfile.write(bytes(2**20 + 1) if self.path == "/large" else png())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def sites():
    """Two of our own, on loopback. The server is allowed the first."""
    found = [ThreadingHTTPServer(("127.0.0.1", 0), Site) for _ in range(2)]
    for site in found:
        site.asked, site.name = [], f"127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
    yield found
    for site in found:
        site.shutdown()
        site.server_close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    for name in ("open", "open-not", "adapters/cat"):
        (folder / name).mkdir(parents=True)
        (folder / name / "a.png").write_bytes(png())
    (folder / "open/link.png").symlink_to(folder / "open-not/a.png")
    (folder / "adapters/link").symlink_to(folder / "open-not")
    os.mkfifo(folder / "open/pipe")
    return folder


@pytest.fixture(scope="module")
def server(folder, sites):
    finals = [stage("Writer", final_output=True), stage("Speaker", final_output=True)]
    words = [pipeline(folder, "same", "same"), pipeline(folder, "see", "Inspector")]
    words += [pipeline(folder, "voice", *finals), "--max-body", "1MiB"]
    inline = ("Listener", "Translator", "hum")
    words += [pipeline(folder, kind.lower(), stage(kind, **INLINE)) for kind in inline]
    words += ["--allowed-local-media-path", "open", "--allowed-lora-path", "adapters"]
    with serving(folder, *words, "--allowed-media-domains", sites[0].name) as server:
        yield server
        server.until_idle()


def value(server, prompt, model="same", **fields):
    answer = server.generate(prompt, model=model, **fields)
    assert answer.status_code == 200, answer.text
    return answer.json()["outputs"][0]["value"]


@pytest.mark.parametrize(
    "given",
    [
        "é\n",
        None,
        [1, 2.5, {"a": [True]}, 2**63],
        {"$type": "float", "value": "nan"},
        {"$type": "bytes", "data": "AP8="},
        {"$type": "dict", "items": [[1, "a"], ["$type", "b"]]},
        {"$type": "array", "dtype": "float16", "shape": [200, 200], "data": b64(os.urandom(80000))},
        {"$type": "array", "dtype": "bool", "shape": [0, 3], "data": ""},
    ],
    ids=lambda given: str(given)[:30],
)
def test_a_value_comes_back_as_it_went(server, given):
    assert value(server, given) == given


def test_values_arrive_as_their_types(server):
    array = {"$type": "array", "dtype": "int8", "values": [[1, 2]]}
    audio, image = {"$type": "audio", "data": b64(wav())}, {"$type": "image", "data": b64(png())}
    seen = value(server, [array, audio, image], "see")["input"]
    assert all(each in seen for each in ("[[1, 2]], dtype=int8", "Audio(", "size=4x3"))
    back = value(server, [audio, image])
    assert base64.b64decode(back[0]["data"]) == wav()
    assert picture(back[1]["data"]).getpixel((0, 0)) == (255, 0, 0)


def there_and_back(given):
    return ValueReader(SourceLoader(Settings()), [].append).value(
        json.loads(encode(to_json(given))), "v"
    )


def test_torch_tensors_keep_their_dtype_and_shape():
    import torch

    square = torch.arange(6.0).reshape(2, 3)
    for tensor in (square.bfloat16().T, square[0, 0], square[:0], square > 2, square.to_sparse()):
        back = there_and_back(tensor)
        assert back.dtype == tensor.dtype and torch.equal(back, tensor.to_dense())
    assert there_and_back(square.to(torch.float8_e4m3fn)).float().tolist() == square.tolist()
    assert there_and_back([square.dtype, square.shape]) == ["torch.float32", [2, 3]]


def test_other_values_have_a_form():
    point = dataclasses.make_dataclass("Point", ["x"])
    assert there_and_back((point(np.float32(0.5)), np.int64(3))) == [{"x": 0.5}, 3]
    unset = dataclasses.make_dataclass("Unset", [("x", int, dataclasses.field(init=False))])
    assert there_and_back(unset()) == {}
    assert there_and_back(np.arange(3, dtype=">i4")).tolist() == [0, 1, 2]
    clip = there_and_back(Video(np.zeros((3, 4, 6, 3), np.uint8), 5, Audio(np.zeros(8000), 8000)))
    assert (clip.frames.shape, clip.fps, clip.audio.sample_rate) == ((3, 4, 6, 3), 5, 8000)


@pytest.mark.parametrize(
    "given",
    [
        {"$type": "pickle"},
        {"$type": []},
        {"$type": "array", "dtype": "object", "values": [1]},
        {"$type": "array", "dtype": "int8", "shape": [3], "data": "AA=="},
        {"$type": "array", "dtype": "int8", "values": [300]},
        {"$type": "array", "dtype": "int8", "values": [[1], 2]},
        {"$type": "array", "dtype": "int8"},
        {"$type": "bytes", "data": "*"},
        {"$type": "bytes", "data": "", "size": 1},
        {"$type": "image", "data": b64(png()[:50])},
        {"$type": "video", "data": b64(wav(0.01))},
        {"$type": "dict", "items": [[[], 1]]},
    ],
    ids=lambda given: str(given)[10:50],
)
def test_a_wrong_value_is_refused_by_its_path(server, given):
    assert "prompt.a[1]" in refusal(server.generate({"a": [0, given]}, model="same"))["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"prompt": 1, "x": 1}']
    + [b'{"model": "same", "prompt": %b}' % (b"[" * n + b"]" * n) for n in (80, 20000)]
    + [b'{"model": "same", "prompt": %b}' % number for number in (b"9" * 30, b"1e999")],
    ids=lambda body: str(body[:40]),
)
def test_a_wrong_body_is_the_client_s_fault(server, body):
    answer = server.http.post("/v1/pipeline/generate", content=body)
    assert answer.status_code == 400 or b"9" * 30 in answer.content


def test_a_small_request_may_not_unpack_to_a_large_one(server):
    bomb = {"$type": "image", "data": b64(png(size=(1500, 1500)))}
    assert "Decoded" in refusal(server.generate(bomb, model="same"), 413)["message"]
    refusal(server.generate([[]] * 200_000, model="same"), 413)
    copies = {"model": "same", "prompt": "a" * 200_000, "n": 64}
    refusal(server.http.post("/v1/completions", json=copies), 413)


def test_outputs_whole_chosen_and_streamed(server):
    fields = {"model": "voice", "sampling_params_list": {"Writer": {"max_tokens": 2}}}
    text, audio = server.generate("a b c", metrics=True, **fields).json()["outputs"]
    assert (text["value"], text["meta"]["finish_reason"]) == ("a b ", "length")
    assert (audio["type"], audio["value"]["format"]) == ("audio", "wav")
    assert audio["metrics"]["latency_ms"] > 0
    *sent, done = events(server.generate("a b c", modalities=["text"], stream=True, **fields))
    seen = [(each.get("delta"), each["finished"], "value" in each) for each in sent]
    assert (seen, done) == (
        [("a ", False, False), ("b ", False, False), (None, True, False)],
        "[DONE]",
    )
    assert "same, see, voice" in refusal(server.generate("a"))["message"]


def test_speech_that_is_made_whole_states_its_length(server):
    body = {"model": "hum", "input": "a", "response_format": "wav"}
    with wave.open(io.BytesIO(server.http.post("/v1/audio/speech", json=body).content)) as file:
        assert file.getnframes() == 4000


def test_a_timeout_is_a_504(server):
    assert refusal(server.generate("WAIT:never", model="voice", timeout=0.05), 504)


def places(address):
    """Each way to put an address where a built-in stage would open it."""
    media = {"multi_modal_data": {"image": address}}
    yield media
    yield {"multi_modal_data": {"audio": [[address, 16000]]}}
    yield {"prompt": {"prompt": media}}
    yield {"negative_prompt": media}
    yield {"$type": "dict", "items": [["multi_modal_data", {"video": address}]]}
    yield {"a": {"$type": "bytes", "url": address}}
    for part in ({"type": "image", "image": address}, {"type": "audio_url", "audio_url": address}):
        yield {"messages": [{"role": "user", "content": [part]}]}
    yield {"messages": [{"content": [{"type": "image_url", "image_url": {"url": address}}]}]}


def test_no_path_or_url_outside_what_is_allowed_is_read(server, folder, sites):
    closed = folder / "open-not/a.png"
    urls = [f"http://{sites[1].name}/a.png", f"http://{sites[0].name}@{sites[1].name}/a.png"]
    paths = [str(closed), f"file://{closed}", "../open-not/a.png", "link.png", "a\0.png"]
    for address in (*urls, *paths, f"file://{folder}/open/%2e%2e/open-not/a.png"):
        for prompt in places(address):
            assert refusal(server.generate(prompt, model="see"))["code"] == "source_not_allowed"
    assert sites[1].asked == []


def test_an_allowed_path_or_url_arrives_as_its_content(server, folder, sites):
    for address in ("a.png", f"file://{folder}/open/a.png", f"http://{sites[0].name}/a.png"):
        seen = value(server, {"multi_modal_data": {"image": address}}, "see")["input"]
        assert "size=4x3" in seen and "a.png" not in seen
    for address, status, words in [
        ("pipe", 400, "not an ordinary file"),
        ("b.png", 400, "No such file"),
        (f"http://{sites[0].name}/moved", 400, "answered 302"),
        (f"http://{sites[0].name}/large", 413, "--max-body"),
    ]:
        answer = server.generate({"$type": "image", "url": address}, model="see")
        assert words in refusal(answer, status)["message"]
    assert sites[0].asked == ["/a.png", "/moved", "/large"]


def test_parameters_name_no_path_that_is_not_allowed(server, folder):
    def forms(params):
        yield {"prompt": "a", "sampling_params_list": [params]}
        yield {"prompt": "a", "sampling_params_list": {"Inspector": params}}
        yield {"prompt": {"prompt": "a", "sampling_params": [params]}}

    for path in (str(folder / "open"), "link", "../open", "owner/name"):
        for fields in forms({"lora_request": {"lora_name": "a", "lora_path": path}}):
            assert "lora_request.path" in refusal(server.generate(model="see", **fields))["param"]
    for fields in forms({"extra_args": {"prompt_2": "a cat", "mask": [{"at": "a.png"}]}}):
        assert refusal(server.generate(model="see", **fields))["param"].endswith("extra_args.mask")
    for fields in forms({"lora_request": {"path": "cat", "scale": 2}}):
        seen = value(server, model="see", **fields)["params"]
        assert f"lora_path='{folder.resolve()}/adapters/cat'" in seen and "'lora_scale': 2" in seen


def test_only_a_stage_that_says_it_listens_is_kept_from_text(server, tmp_path):
    (file := tmp_path / "private").write_text("private")
    for prompt in (str(file), {"prompt": str(file)}, {"prompt": {"prompt": str(file)}}):
        assert "must hold audio" in refusal(server.generate(prompt, model="listener"))["message"]
    assert value(server, {"$type": "audio", "data": b64(wav())}, "listener") == "heard"
    french = {"sampling_params_list": [{"language": "fr"}]}
    assert value(server, "hello", "translator", **french) == "hello in fr"


def test_an_unknown_field_is_told_the_known_ones(server):
    answer = server.http.post("/v1/pipeline/generate", json={"model": "same", "input": "a"})
    assert "It takes prompt, model, sampling_params_list" in refusal(answer)["message"]


def test_the_openai_routes_have_the_same_guard(server, folder):
    path = str(folder / "open-not/a.png")
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": path}}]}
    for route, body in [
        ("chat/completions", {"messages": [image]}),
        ("completions", {"prompt": "a", "lora": {"path": path}}),
        ("images/generations", {"prompt": "a", "lora_request": {"path": path}}),
        (
            "audio/speech",
            {"input": "a", "sampling_params_list": [{"lora_request": {"path": path}}]},
        ),
        ("videos", {"prompt": "a", "input_reference": {"image_url": path}}),
    ]:
        answer = server.http.post(f"/v1/{route}", json={"model": "see", **body})
        assert refusal(answer)["code"] == "source_not_allowed"
