"""Who may call, and how much one caller can make the server hold."""

import base64
import select
from contextlib import ExitStack

import httpx
import openai
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from support.server import answer_on, pipeline, post, post_head, refusal, serving, stage, until

GENERATE = "/v1/pipeline/generate"
CAPACITY = 20
WHOLE = {"keep": 70000}  # The relay passes on all of each chunk.
FRIEND = "https://friend.example"


def fountain(folder):
    return pipeline(folder, "fountain", "Fountain", stage("Relay", async_chunk=True))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guards")
    words = [pipeline(folder, "writer", "Writer"), fountain(folder), "--max-body", "100kB"]
    words += [pipeline(folder, "short", "Writer", runtime={"max_queued": 1})]
    words += ["--max-requests", CAPACITY, "--allowed-origins", FRIEND, "--allowed-hosts", "box.lan"]
    with serving(folder, *words) as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_is_left(server):
    yield
    server.until_idle()


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keyed")
    words = [fountain(folder), "--stall-timeout", 1]
    with serving(folder, *words, env={"OMNI_RUN_API_KEY": "s3cret+/"}, wait=False) as server:
        server.http.headers["authorization"] = "Bearer s3cret+/"
        server.until_ready()
        yield server


def handshake(server, **options):
    """Why a WebSocket was refused. One that is authenticated finds no route, and has no code."""
    with pytest.raises(InvalidStatus) as caught:
        connect(f"ws{server.url[4:]}/nowhere", proxy=None, **options)
    response = caught.value.response
    codes = [code for code in (b"invalid_api_key", b"origin_not_allowed") if code in response.body]
    return (response.status_code, *codes) if codes else "passed"


def test_the_key_covers_all_but_health(keyed):
    assert keyed.openai(api_key="s3cret+/").models.list().data
    with pytest.raises(openai.AuthenticationError, match="wrong"):
        keyed.openai(api_key="s3cret").models.list()
    with httpx.Client(base_url=keyed.url, trust_env=False) as stranger:
        for path in ("/status", "/metrics", "/v1/videos", "/nowhere", "/health/../status"):
            assert refusal(stranger.get(path), 401)["type"] == "authentication_error"
        refusal(stranger.post(GENERATE, json={"prompt": "a"}), 401)
        refusal(stranger.get("/status", headers={"authorization": "Bearer é".encode()}), 401)
        assert stranger.get("/health").status_code == 200
        assert "pid" not in stranger.get("/health").text
    assert f'route="{GENERATE}",status="401"' in keyed.http.get("/metrics").text


def test_the_key_covers_websockets(keyed):
    def offer(key):
        return ["omni-run", f"bearer.{base64.urlsafe_b64encode(key).decode().rstrip('=')}"]

    assert handshake(keyed) == (401, b"invalid_api_key")
    assert handshake(keyed, subprotocols=offer(b"wrong")) == (401, b"invalid_api_key")
    assert handshake(keyed, subprotocols=offer(b"s3cret+/")) == "passed"
    assert handshake(keyed, additional_headers=keyed.http.headers) == "passed"


def test_a_page_from_another_origin_cannot_drive_it(server):
    def code(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        answer = server.http.post(
            GENERATE, json={"prompt": "a", "model": "writer"}, headers=headers
        )
        return answer.json().get("error", {}).get("code")

    for origin in ("https://evil.example", "null", "http://127.0.0.1:1", f"{FRIEND}.evil.example"):
        assert code(origin=origin) == "origin_not_allowed"
    assert code(sec_fetch_site="cross-site") == "origin_not_allowed"
    assert code(host="evil.example", origin="http://evil.example") == "host_not_allowed"
    assert code(host="127.0.0.1.evil.example") == code(host="[") == "host_not_allowed"
    assert code(origin=server.url) is code(origin=FRIEND) is None
    assert code(host="box.lan:80") is code(host="localhost") is code(host="[::1]:8000") is None
    assert handshake(server, origin="https://evil.example") == (403, b"origin_not_allowed")
    assert handshake(server, origin=server.url) == "passed"


def test_only_an_allowed_origin_gets_cors_headers(server):
    def allowed(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        answer = server.http.options(GENERATE, headers=headers)
        return answer.headers.get("access-control-allow-origin")

    assert (allowed(FRIEND), allowed("https://evil.example")) == (FRIEND, None)


def test_by_default_no_path_or_url_is_read_and_there_is_no_admin(server, tmp_path):
    for address in (__file__, f"{server.url}/health"):
        answer = server.generate({"multi_modal_data": {"image": address}}, model="writer")
        assert refusal(answer)["code"] == "source_not_allowed"
    params = {"lora_request": {"path": str(tmp_path)}}
    answer = server.generate("a", model="writer", sampling_params_list=params)
    assert refusal(answer)["code"] == "source_not_allowed"
    for path in ("/sleep", "/reload", "/v1/load_lora_adapter", "/start_profile"):
        refusal(server.http.post(path), 404)
    refusal(server.http.get(GENERATE), 405)


def test_a_head_with_no_body_behind_it_is_sent(server):
    assert server.http.head("/health").status_code == 200
    assert server.http.head(GENERATE).headers["allow"] == "POST"
    assert server.http.put("/v1/videos").headers["allow"] == "GET, HEAD, POST"
    body = b'{"model": "writer", "prompt": "a"}'
    with server.connect() as connection:
        connection.sendall(post_head(GENERATE, len(body), expect="100-continue"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert answer_on(connection)[0] == 200


def test_a_large_upload_gets_413(server):
    with server.connect() as connection:
        connection.sendall(post_head(GENERATE, 100_001))
        assert answer_on(connection)[0] == 413
    refusal(server.http.post(GENERATE, content=iter([b" " * 60_000] * 2)), 413)
    refusal(server.http.post(GENERATE, content=b" " * 5_000_000), 413)
    assert server.generate("a" * 99_000, model="writer").status_code == 200


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (post_head(GENERATE, 100, authorization="Bearer s3cret+/") + b"{", 408),
        (b"POST /v1/completions HTTP/1.1\r\nhost: local", 408),
        (b"GET /health HTTP/1.1\r\nx: " + b"a" * 66_000, 431),
        (b"\x16\x03\x01 hello", 400),
        (post_head(GENERATE, 100) + b"{", 401),
    ],
    ids=["body", "headers", "long headers", "not HTTP", "refused, and then stalled"],
)
def test_a_request_that_never_ends_is_ended(keyed, sent, status):
    with keyed.connect() as connection:
        connection.sendall(sent)
        assert answer_on(connection)[0] == status
        if status == 401:
            connection.sendall(b" ")
        assert connection.recv(1) == b""
    keyed.until_idle()


def test_a_client_that_stops_reading_loses_its_place(keyed):
    request = post(GENERATE, "s3cret+/", prompt="a", stream=True, sampling_params_list=WHOLE)
    with keyed.connect() as connection:
        connection.sendall(request)
        assert connection.recv(12) == b"HTTP/1.1 200"
        keyed.until_idle()


@pytest.mark.parametrize("route", [GENERATE, "/v1/completions"])
@pytest.mark.parametrize("padding", [0, 90_000], ids=["small", "so large that reading pauses"])
def test_a_disconnect_aborts_the_work(server, route, padding):
    body = b'{"model": "writer", "prompt": "WAIT:never"}' + b" " * padding
    with server.connect() as connection:
        connection.sendall(post_head(route, len(body)) + body)
        until(lambda: server.status("writer")["in_flight"])
    server.until_idle()
    assert server.generate("a", model="writer").status_code == 200
    assert (
        f'omni_http_requests_total{{route="{route}",status="499"}}'
        in server.http.get("/metrics").text
    )


@pytest.mark.slow
def test_a_thousand_dropped_streams_leave_nothing_behind(server):
    def outcomes():
        return server.status("fountain")["requests"]["outcomes"]

    messages = [{"role": "user", "content": "a"}]
    endless = {"model": "fountain", "stream": True}
    requests = [
        post("/v1/chat/completions", messages=messages, **endless),
        post(GENERATE, prompt="a", **endless),
    ]
    flooding = post(GENERATE, prompt="a", sampling_params_list=WHOLE, **endless)
    for turn in range(1000 // CAPACITY):
        with ExitStack() as stack:
            connections = [stack.enter_context(server.connect()) for _ in range(CAPACITY)]
            for at, connection in enumerate(connections):
                connection.sendall(requests[at % 2] if turn else flooding)
            for connection in connections:
                seen = b""
                while b"xxxx" not in seen:
                    seen += connection.recv(4096)
                    assert seen.startswith(b"HTTP/1.1 200"[: len(seen)]), seen
            if not turn:
                until(lambda: server.status("fountain")["shared_bytes"], "shared memory in use")
        until(lambda: not server.status()["requests"])
    server.until_idle()
    assert outcomes()["aborted"] == 1000
    stages = server.status("fountain")["stages"]
    assert [(each["queued"], each["metrics"]["restarts"]) for each in stages] == [(0, 0)] * 2
    until(lambda: not any(s["metrics"]["running"] for s in server.status("fountain")["stages"]))


def flood(server, stack, count, **fields):
    connections = [stack.enter_context(server.connect()) for _ in range(count)]
    for connection in connections:
        connection.sendall(post(GENERATE, **fields))
    return connections


def test_at_ten_times_capacity_the_excess_gets_429(server, tmp_path):
    with ExitStack() as stack:
        waiting = flood(server, stack, 10 * CAPACITY, model="writer", prompt=f"WAIT:{tmp_path}/go")
        until(lambda: len(select.select(waiting, [], [], 0)[0]) == 9 * CAPACITY)
        assert server.status()["requests"] == CAPACITY
        refusal(server.generate("a" * 90_000, model="writer"), 429)
        assert server.http.get("/health").status_code == 200
        (tmp_path / "go").touch()
        answers = [answer_on(connection) for connection in waiting]
    assert sorted(status for status, _, _ in answers) == [200] * CAPACITY + [429] * 9 * CAPACITY
    assert {headers["retry-after"] for status, headers, _ in answers if status == 429} == {"1"}


def test_a_pipeline_s_own_full_queue_is_a_429_too(server):
    with ExitStack() as stack:
        waiting = flood(server, stack, CAPACITY, model="short", prompt="WAIT:never")
        refused = until(lambda: select.select(waiting, [], [], 0)[0])
        status, headers, body = answer_on(refused[0])
    assert (status, headers["retry-after"]) == (429, "1")
    assert "max_queued" in body["error"]["message"]
