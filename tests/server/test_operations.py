"""Health, metrics, the admin routes, and a server's start and end."""

import re
import signal
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import PATIENCE_S, STAGE_FOLDER, gone, ref
from support.cluster import TOKEN, Headless
from support.server import answer_on, film, pipeline, post, refusal, serving, stage, until

GENERATE = "/v1/pipeline/generate"
ADMIN = {"authorization": "Bearer root"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("admin")
    path = pipeline(folder, "p", stage("same", name="first"), stage("Tunable", name="second"))
    with serving(folder, path, "--admin-key", "root", "--max-requests", 1, key="user") as server:
        yield server
        server.until_idle()


def admin(server, path, status=200, **fields):
    answer = server.http.post(path, json=fields, headers=ADMIN)
    assert answer.status_code == status, answer.text
    return answer.json()


def health(server, query=""):
    """The HTTP status, the server's state, and each stage's."""
    answer = server.http.get(f"/health{query}")
    stages = [
        each["status"] for model in answer.json()["models"].values() for each in model["stages"]
    ]
    return answer.status_code, answer.json()["status"], *stages


def said(server, prompt="a"):
    return server.generate(prompt).json()["outputs"][0]["value"]


def figures(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {
        (each.name, *(v for _, v in sorted(each.labels.items()))): each.value for each in samples
    }


def test_metrics_count_what_happened(server):
    before = figures(server)
    statuses = [server.generate(each).status_code for each in ("a", "b", "REFUSE", "EXIT")]
    assert statuses == [200, 200, 400, 503]
    server.until_ready()
    server.http.get("/a/path/of/its/own")
    after = figures(server)

    def rise(*key):
        return after[key] - before.get(key, 0)

    outcomes = ("ok", "invalid_request", "worker_died")
    assert [rise("omni_requests_total", "p", each) for each in outcomes] == [2, 1, 1]
    assert rise("omni_http_requests_total", GENERATE, "200") == 2
    assert rise("omni_stage_requests_total", "p", "ok", "first") == 4
    assert rise("omni_stage_restarts_total", "p", "second") == 2  # It had its rerun.
    assert rise("omni_stage_busy_seconds_total", "p", "first") > 0
    assert rise("omni_stage_compute_seconds_bucket", "+Inf", "p", "first") == 4
    assert rise("omni_stage_batch_size_sum", "p", "first") == 4
    assert 0 < rise("omni_request_duration_seconds_sum", "p") < PATIENCE_S
    assert after["omni_stage_workers", "p", "second", "ready"] == after["omni_ready", "p"] == 1
    assert after["omni_stage_queued", "p", "first"] == 0
    assert after["omni_stage_shared_bytes", "p", "first"] == 0
    assert not any("own" in str(key) for key in after)


def test_the_admin_routes_need_the_admin_key(server):
    assert refusal(server.http.post("/sleep"), 403)["code"] == "admin_key_needed"
    refusal(server.http.get("/v1/lora_adapters"), 403)
    assert health(server) == (200, "ready", "ready", "ready")
    assert server.http.get("/status", headers=ADMIN).status_code == 200


def test_sleep_and_wake(server):
    admin(server, "/sleep?level=3", 400)
    admin(server, "/sleep", 400, levle=1)
    assert admin(server, "/sleep?level=2")["is_sleeping"]
    assert health(server) == (503, "sleeping", "sleeping", "sleeping")
    assert refusal(server.generate("a"), 503)["code"] == "sleeping"
    assert admin(server, "/wake_up?tags=weights")["is_sleeping"]
    admin(server, "/wake_up")
    assert server.http.get("/is_sleeping", headers=ADMIN).json() == {"is_sleeping": False}
    assert said(server) == "hello [] []"


def test_a_pause_holds_requests_and_a_full_server_can_be_resumed(server):
    admin(server, "/pause")
    assert health(server)[:2] == (503, "paused")
    with server.connect() as connection:
        connection.sendall(post(GENERATE, prompt="a", key="user"))
        until(lambda: server.status("p")["in_flight"])
        refusal(server.generate("a"), 429)
        admin(server, "/resume")
        assert answer_on(connection)[0] == 200


def test_adapters(server):
    admin(server, "/v1/load_lora_adapter", 400, lora_name="cat", lora_path="missing")
    admin(server, "/v1/load_lora_adapter", 400, lora_name="cat", lora_path="a", stage_ids=[0])
    admin(server, "/v1/load_lora_adapter", 500, lora_name="cat", lora_path="cursed")
    added = admin(server, "/v1/load_lora_adapter", lora_name="cat", lora_path="/any/where")
    assert server.http.get("/v1/lora_adapters", headers=ADMIN).json() == added
    admin(server, "/v1/set_lora_stack", stack=[["cat", 0.5]])
    assert said(server) == "hello ['/any/where'] [('cat', 0.5)]"
    assert admin(server, "/v1/unload_lora_adapter", lora_name="cat") == {"adapters": []}
    admin(server, "/v1/unload_lora_adapter", 404, lora_name="cat")
    assert said(server) == "hello [] []"


def test_reload(server):
    admin(server, "/reload", 400, stage_id="second", engine_args={"greting": "hi"})
    failed = admin(server, "/reload", 500, stage_id=1, engine_args={"greeting": "fail"})
    assert "will not load" in failed["error"]["message"] and "Traceback" not in str(failed)
    for greeting in ("hi", "hello"):
        admin(server, "/reload", stage_id="second", engine_args={"greeting": greeting})
        assert said(server) == f"{greeting} [] []"


@pytest.mark.models
def test_profile(server):
    admin(server, "/start_profile", stages=["first"])
    said(server)
    [trace] = admin(server, "/stop_profile", stages=["first"])["traces"]
    assert "traceEvents" in Path(trace).read_text()


def test_health_follows_a_stage_from_loading_to_dead(serve, tmp_path):
    slow = stage(
        "Tunable", engine_args={"ready": "go"}, runtime={"max_restarts": 1, "num_replicas": 2}
    )
    server = serve(
        pipeline(tmp_path, "a", "same", slow), pipeline(tmp_path, "b", "same"), wait=False
    )
    until(lambda: health(server) == (503, "loading", "ready", "loading", "ready"))
    until(lambda: health(server, "?model=b") == (200, "ready", "ready"))
    assert refusal(server.generate("a", model="a"), 503)["code"] == "loading"
    assert server.generate("a", model="b").status_code == 200
    assert figures(server)["omni_ready", "a"] == 0
    (tmp_path / "go").touch()
    server.until_ready()
    (tmp_path / "broken").touch()
    first, second = server.status("a")["stages"][1]["workers"]
    psutil.Process(first["pid"]).kill()
    until(lambda: health(server, "?model=a") == (200, "degraded", "ready", "degraded"))
    psutil.Process(second["pid"]).kill()
    assert refusal(server.generate("a", model="a"), 503)["code"] == "worker_died"
    assert health(server) == (503, "dead", "ready", "dead", "ready")


def test_health_tells_of_a_hung_worker_and_the_next_request_frees_it(
    serve, write_pipeline, tmp_path
):
    file = STAGE_FOLDER / "hang_stages.py"
    first = {"stage_type": ref("shorten_the_limit", file), "runtime": {"process": False}}
    second = {"stage_type": ref("Hangs", file), "engine_args": {"folder": str(tmp_path)}}
    server = serve(write_pipeline(first, second))
    (order := tmp_path / "hang-forever").touch()
    while order.exists():
        assert server.generate("forever", timeout=0.3).status_code == 504
    until(lambda: health(server) == (200, "degraded", "ready", "degraded"))
    assert server.generate("next").status_code == 200
    assert health(server) == (200, "ready", "ready", "ready")


def test_health_does_not_say_ready_while_the_only_worker_is_in_a_request_that_timed_out(
    serve, write_pipeline, tmp_path
):
    hangs = ref("Hangs", STAGE_FOLDER / "hang_stages.py")
    server = serve(write_pipeline({"stage_type": hangs, "engine_args": {"folder": str(tmp_path)}}))
    (order := tmp_path / "hang-forever").touch()
    while order.exists():
        assert server.generate("forever", timeout=0.3).status_code == 504
    until(lambda: health(server) == (200, "degraded", "degraded"))
    [model] = server.status()["models"].values()
    [worker] = model["stages"][0]["workers"]
    assert worker["state"] == "ready", "health said so only once the worker counted as stuck"
    psutil.Process(worker["pid"]).kill()
    until(lambda: health(server) == (200, "ready", "ready"))


def test_a_master_says_which_stage_is_missing(serve, tmp_path):
    path, env = pipeline(tmp_path, "p", "same", "Tunable"), {"OMNI_RUN_TOKEN": TOKEN}
    server = serve(path, "--stage-id", 0, "--omni-master-port", 0, env=env, wait=False)
    until(lambda: health(server)[::3] == (503, "missing"))
    [port, *_] = until(lambda: re.findall(r"--omni-master-port (\d+)", server.log()))
    worker = Headless(tmp_path, str(path), 1, port, env=env)
    try:
        server.until_ready()
        assert said(server) == "hello [] []"
    finally:
        worker.close()
    until(lambda: health(server) == (503, "missing", "ready", "missing"))


def family(server):
    return [each.pid for each in psutil.Process(server.process.pid).children(recursive=True)]


def test_sigterm_drains_requests_and_jobs_and_then_exits(serve, tmp_path):
    server = serve(pipeline(tmp_path, "w", "Writer"), pipeline(tmp_path, "f", "Filmer"))
    workers = family(server)
    job = server.http.post("/v1/videos", json={"prompt": "WAIT:go"}).json()["id"]
    with server.connect() as connection:
        connection.sendall(post(GENERATE, model="w", prompt="WAIT:go"))
        until(lambda: server.status("w")["in_flight"])
        server.process.terminate()
        until(lambda: health(server)[:2] == (503, "draining"))
        assert refusal(server.generate("a", model="w"), 503)["code"] == "draining"
        (tmp_path / "go").touch()
        assert answer_on(connection)[0] == 200
    until(lambda: server.http.get(f"/v1/videos/{job}").json()["status"] == "completed")
    content = f"/v1/videos/{job}/content"
    assert server.http.get(content, headers={"range": "bytes=0-1"}).status_code == 206
    assert server.http.head(content).status_code == 200
    assert server.status()["requests"] == 1, "only a download of the last byte ends the drain"
    assert len(film(server.http.get(content).content)[0]) == 4
    assert server.process.wait(PATIENCE_S) == 0
    assert "Aborting" not in server.log() and all(map(gone, workers))


@pytest.mark.parametrize("limit", [0.1, 1000], ids=["its time is up", "a second signal"])
def test_a_drain_that_is_cut_short_still_answers(serve, tmp_path, limit):
    server = serve(pipeline(tmp_path, "w", "Writer"), "--drain-timeout", limit)
    with server.connect() as connection:
        connection.sendall(post(GENERATE, prompt="WAIT:never"))
        until(lambda: server.status("w")["in_flight"])
        server.process.send_signal(signal.SIGINT)
        if limit == 1000:
            until(lambda: "Draining" in server.log())
            server.process.send_signal(signal.SIGINT)
        status, _, body = answer_on(connection)
    assert (status, body["error"]["code"]) == (503, "aborted")
    assert server.process.wait(PATIENCE_S) == 0


def test_sigterm_ends_a_start(serve, tmp_path):
    stuck = stage("Tunable", engine_args={"ready": "never"})
    server = serve(pipeline(tmp_path, "p", "same", stuck), wait=False)
    until(lambda: health(server)[2:] == ("ready", "loading"))
    workers = family(server)
    server.process.terminate()
    assert server.process.wait(PATIENCE_S) == 0
    assert all(map(gone, workers)) and "Traceback" not in server.log()
