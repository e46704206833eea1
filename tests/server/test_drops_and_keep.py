"""Dropped requests, loops that give up, and kept outputs, on every route and on the page."""

import openai
import pytest

from support import STAGE_FOLDER
from support.browser import browser, expect, page  # noqa: F401
from support.live import opened
from support.page import ask, tune, visit
from support.server import events, pipeline, refusal, serving, stage, until, wav

# ruff: noqa: F811

LOOPS = STAGE_FOLDER / "loop_stages.py"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drops")
    same, picky, upper = (stage(name, LOOPS) for name in ("same", "picky", "upper"))
    repeat = {"from": 0, "until": f"{LOOPS}:long_enough", "max_rounds": 2}
    draft = stage("Grow", LOOPS, final_output=True, final_output_type="text")
    pipelines = [
        pipeline(folder, "filter", same, picky, upper),
        pipeline(folder, "midway", stage("drop_midway", LOOPS)),
        pipeline(folder, "never", stage("drop_all", LOOPS)),
        pipeline(folder, "loop", draft, same | {"repeat": repeat, "final_output": True}),
        pipeline(folder, "caller", "Caller"),
    ]
    with serving(folder, *pipelines, "--keep", "all", "--worker-backend", "inline") as server:
        yield server
        server.until_idle()


def chat(server, model, text, **fields):
    messages = [{"role": "user", "content": text}]
    return server.openai().chat.completions.create(model=model, messages=messages, **fields)


def without_meta(entries):
    return [{k: v for k, v in each.items() if k not in ("meta", "type")} for each in entries]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "route", ["chat/completions", "completions", "audio/speech", "images/generations"]
)
def test_a_drop_is_a_422_with_its_reason(server, route, stream):
    given = {
        "chat/completions": {"messages": [{"role": "user", "content": "a"}]},
        "audio/speech": {"input": "a"},
    }.get(route, {"prompt": "a"})
    response = server.http.post(f"/v1/{route}", json={"model": "never", "stream": stream, **given})
    error = refusal(response, 422)
    assert (error["code"], error["message"]) == (
        "dropped",
        "Stage 0 dropped the request: not today",
    )


def test_a_drop_ends_a_transcription_a_video_job_and_a_stream_that_has_begun(server):
    with pytest.raises(openai.UnprocessableEntityError, match="not today"):
        server.openai().audio.transcriptions.create(model="never", file=wav())
    job = server.http.post("/v1/videos", json={"model": "never", "prompt": "a"}).json()
    error = until(lambda: server.http.get(f"/v1/videos/{job['id']}").json()["error"])
    assert error["code"] == "dropped"
    with chat(server, "midway", "ax", stream=True) as stream:
        assert next(stream).choices[0].delta.content == "a"
        with pytest.raises(openai.APIError, match="saw x"):
            next(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_a_kept_output_is_never_the_answer(server, stream):
    answer = chat(server, "filter", "hi", stream=stream)
    messages = [each.choices[0].delta for each in answer] if stream else [answer.choices[0].message]
    assert "".join(each.content or "" for each in messages) == "HI"
    with pytest.raises(openai.UnprocessableEntityError) as caught:
        chat(server, "loop", "a", stream=stream)  # Its final stage's last draft is kept.
    assert caught.value.code == "loop_limit"


def test_the_pipeline_route_marks_kept_outputs_and_drops(server):
    expected = [
        {"stage_id": 0, "value": "x", "kept": True},
        {"stage_id": 1, "value": None, "dropped": "x is unwanted"},
    ]
    assert without_meta(server.generate("x", model="filter").json()["outputs"]) == expected
    *streamed, _ = events(server.generate("x", model="filter", stream=True))
    assert without_meta(streamed) == [each | {"finished": True} for each in expected]
    outputs = server.generate("a", model="filter").json()["outputs"]
    assert [(each["value"], "kept" in each) for each in outputs] == [
        ("a", True),
        ("a", True),
        ("A", False),
    ]


def test_kept_outputs_come_with_an_error(server):
    response = server.generate("a", model="loop")
    assert refusal(response, 422)["code"] == "loop_limit"
    assert [each["value"] for each in response.json()["outputs"]] == ["a01", "a01"]


def test_a_session_has_messages_of_their_own_for_both(server):
    with opened(server, "filter") as live:
        _, kept, dropped, done = live.step("x")
        assert (kept["type"], kept["value"], done["error"]) == ("kept", "x", None)
        assert (dropped["type"], dropped["reason"]) == ("dropped", "x is unwanted")
        assert [each["text"] for each in live.step("a") if "text" in each] == ["A"]
    with opened(server, "loop") as live:
        *messages, done = live.step("a")
        assert [each["type"] for each in messages] == ["started", "kept", "kept"]
        assert done["error"]["code"] == "loop_limit"


def test_drops_are_counted_apart_from_failures(server):
    def counts():
        lines = server.http.get("/metrics").text.splitlines()
        found = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        series = (
            'omni_requests_total{model="filter",outcome="dropped"}',
            'omni_stage_requests_total{model="filter",outcome="dropped",stage="picky"}',
            'omni_stage_requests_total{model="filter",outcome="failed",stage="picky"}',
            'omni_requests_total{model="loop",outcome="loop_limit"}',
        )
        return [float(found.get(name, 0)) for name in series]

    before = counts()
    server.generate("x", model="filter")
    server.generate("a", model="loop")
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 1, 0, 1]


def test_the_page_labels_kept_outputs_drops_and_tool_calls(page, server):
    visit(page, server, "filter")
    turn = ask(page, "x<b>")
    expect(turn.locator(".dropped")).to_have_text("Dropped: x<b> is unwanted")
    expect(turn.locator(".part").first).to_contain_text("not the answer.x<b>")
    expect(ask(page, "a").locator(".text")).to_have_text("A")
    visit(page, server, "caller")
    tune(page, '{"tools": [{"type": "function", "function": {"name": "search"}}]}')
    expect(ask(page, "a").locator("pre")).to_contain_text('"name": "search"')
