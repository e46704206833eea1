"""The page at `/`, in Chromium, against a real server."""

import io
import json
import re
import signal
import struct

import psutil
import pytest

from support import browser as chromium
from support.browser import browser, expect, page  # noqa: F401
from support.live import opened, stage, until_empty
from support.page import ask, attach, play_to_the_end, press, saved, tune, until_length, visit
from support.server import pipeline, png, serving, wav

# ruff: noqa: F811

KEY = "s3cret/+?~"
MAX_BODY = 2**20
HTML = "<img src=x onerror=alert(1)> <script>alert(2)</script> <b>bold</b> &amp;"
FAKE_MICROPHONE = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
PLAY_ON = "player => { player.loop = true; return player.play() }"
# Counts the chunks of sound that the page plays, and lets a test hold back what the page sends.
WATCH = """
    window.chunksPlayed = 0;
    const { start } = AudioBufferSourceNode.prototype, { send } = WebSocket.prototype;
    AudioBufferSourceNode.prototype.start = function (at) { chunksPlayed++; start.call(this, at); };
    WebSocket.prototype.send = function (data) { window.isSlow || send.call(this, data); };
"""


@pytest.fixture(scope="module", autouse=True)
def fake_microphone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chromium, "FLAGS", [*chromium.FLAGS, *FAKE_MICROPHONE])
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    words = stage("Words", name="words", final_output=True, runtime={"max_sessions": 1})
    beeps = stage("Beeps", name="beeps", async_chunk=True, final_output=True)
    pipelines = [pipeline(folder, "speaker", words, beeps)]
    pipelines += [
        pipeline(folder, kind.lower(), stage(kind))
        for kind in ("Ear", "Picture", "Clips", "Sample", "Media", "Listener")
    ]
    reader = {**beeps, "engine_input_source": ["words"], "async_chunk": False}
    readers = [{**reader, "name": name} for name in ("alto", "tenor", "bass")]
    pipelines.append(pipeline(folder, "choir", stage("Words", name="words"), *readers))
    with serving(folder, *pipelines, "--max-body", MAX_BODY, key=KEY) as server:
        yield server


def audio_only_webm():
    import av
    import numpy as np

    file = io.BytesIO()
    with av.open(file, "w", "webm") as container:
        stream = container.add_stream("libopus", rate=48000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 9600), np.int16), "s16", "mono")
        frame.sample_rate = 48000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def test_the_key_is_asked_for_and_stays_out_of_addresses(page, server):
    sockets = []
    page.on("websocket", lambda socket: sockets.append(socket.url))
    policy = page.goto(server.url).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    page.get_by_label("API key").fill("wrong")
    press(page, "Use key")
    expect(page.locator("#refusal")).to_have_text("That key is wrong.")
    page.get_by_label("API key").fill(KEY)
    press(page, "Use key")
    expect(ask(page, "hello there").locator(".text")).to_have_text("hello there")
    assert sockets == [f"ws{server.url.removeprefix('http')}/v1/sessions"]
    assert all(url.removeprefix("blob:").startswith(server.url) for url in page.requested)
    assert not any("?" in url for url in [page.url, *page.requested])
    assert server.http.get("/page/__init__.py").status_code == 404


def test_html_in_a_prompt_an_output_or_an_error_stays_text(page, server):
    visit(page, server)
    turn = ask(page, HTML)
    expect(turn.locator(".asked")).to_have_text(HTML)
    expect(turn.locator(".text")).to_have_text(HTML)
    expect(ask(page, f"fail {HTML}").locator(".error")).to_contain_text(HTML)
    assert page.locator("#log :is(img, script, b)").count() == 0
    expect(page.get_by_role("textbox", name="Prompt")).to_have_value(f"fail {HTML}")


def test_output_shows_as_it_streams_and_can_be_stopped(page, server):
    visit(page, server)
    tune(page, '[{"gate": "never"}, {}]')
    turn = ask(page, "one two", wait=False)
    expect(turn.locator(".text")).to_have_text("one")
    expect(turn).to_contain_text("Playing as it comes: 0.1 s")
    words = page.locator(".stage").first
    expect(words.locator(".badge")).to_have_text("working")
    expect(words.locator(".load")).to_have_text(re.compile(r"^[1-9]"))
    press(page, "Stop")
    expect(turn).to_contain_text("Stopped.")
    assert play_to_the_end(turn.locator("audio")) == pytest.approx(0.1, abs=0.001)


def test_sound_that_outlasts_its_step_can_be_stopped(page, server):
    visit(page, server)
    ask(page, "la " * 1000)  # It would take 100 s.
    press(page, "Stop")
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


@pytest.mark.parametrize("action", ["stop", "play another"])
def test_chunks_that_come_after_a_stop_are_kept_but_not_played(page, server, tmp_path, action):
    page.add_init_script(WATCH)
    visit(page, server)
    earlier = ask(page, "before").locator("audio")
    tune(page, json.dumps([{"gate": str(tmp_path / "gate")}, {}]))
    turn = ask(page, "one two three", wait=False)
    expect(turn).to_contain_text("Playing as it comes: 0.1 s")
    if action == "stop":
        page.evaluate("window.isSlow = true")  # The interrupt is still on its way.
        press(page, "Stop")
    else:
        earlier.evaluate(PLAY_ON)
    (tmp_path / "gate").touch()
    expect(turn.locator("audio")).to_have_js_property("duration", 0.3)
    assert page.evaluate("chunksPlayed") == 2


def test_one_output_is_heard_at_a_time(page, server):
    page.add_init_script(WATCH)
    visit(page, server, "choir")
    players = ask(page, "la").locator("audio")
    assert (players.count(), page.evaluate("chunksPlayed")) == (3, 1)
    for player in players.all():
        player.evaluate(PLAY_ON)
    assert players.evaluate_all("all => all.map(each => each.paused)") == [True, True, False]
    ask(page, "la")
    expect(players.last).to_have_js_property("paused", True)


def test_the_focus_goes_to_the_prompt_when_its_button_is_disabled(page, server):
    visit(page, server)
    prompt = page.get_by_role("textbox", name="Prompt")
    tune(page, '[{"gate": "never"}, {}]')
    prompt.fill("one two")
    press(page, "Send")
    expect(prompt).to_be_focused()
    expect(page.locator(".text")).to_have_text("one")
    for button in ("Stop", "Leave"):
        press(page, button)
        expect(prompt).to_be_focused()


def test_numbers_go_in_and_come_out_with_every_digit(page, server):
    page.add_init_script("delete JSON.rawJSON")  # Many browsers in use lack it.
    visit(page, server, "sample")
    params = {"seed": 2**53 + 1, "ids": [2**64 - 1, -(2**70) - 1], "scale": 1.0, "steps": 1}
    params |= {"rate": 1e-20, "text 1": '2 "3" $1 \\', "digits": "4", "on": True}
    tune(page, json.dumps(params))
    assert ask(page, "params").locator("pre").inner_text() == json.dumps(params, indent=2)


def test_an_empty_output_says_so_and_starting_over_clears_the_turns(page, server):
    visit(page, server, "sample")
    for prompt in ("empty", "blank", "none", "silence"):
        expect(ask(page, prompt).locator(".part > :not(h3)")).to_have_text(["No output."])
    expect(ask(page, "zero").locator(".part > :not(h3)")).to_have_text(["0"])
    press(page, "Start over")
    expect(page.locator("#log > :visible")).to_have_text(["Started over"])


def test_media_inside_a_value_is_shown_as_media(page, server):
    visit(page, server, "sample")
    turn = ask(page, "nested")
    assert json.loads(turn.locator("pre").inner_text()) == {
        "found": [{"crop": "[image 1]", "label": "sea"}],
        "sound": "[audio 2]",
        "scores": {"$type": "array", "dtype": "float32", "shape": [3], "data": "[array 3]"},
    }
    expect(turn.locator("figcaption")).to_have_text(["[image 1]", "[audio 2]", "[array 3]"])
    expect(turn.locator("img")).to_have_js_property("naturalWidth", 40)
    expect(turn.locator("audio")).to_have_js_property("duration", 1)
    link = turn.get_by_role("link", name="Download 12 bytes")
    assert saved(page, link.get_attribute("href")) == struct.pack("<3f", 1, 1, 1)


def test_a_change_of_pipeline_changes_the_controls_and_drops_what_was_for_the_last(page, server):
    visit(page, server, "media")
    offered = page.locator(":is(#speak, #attach):visible")
    expect(offered).to_have_text(["Speak", "Attach"])
    tune(page, '{"seed": 7}')
    attach(page, "red.png", "image/png", png())
    page.get_by_role("combobox", name="Pipeline").select_option("sample")
    expect(offered).to_have_count(0)
    expect(ask(page, "params").locator("pre")).to_have_text("{}")


def test_a_pipeline_that_needs_sound_is_not_sent_text_alone(page, server):
    visit(page, server, "listener")
    expect(page.locator("#send")).to_be_disabled()
    turn = ask(page, "typed", wait=False)
    expect(page.locator("#problem")).to_contain_text("press Speak, or attach a sound file")
    expect(turn).to_have_count(0)
    attach(page, "memo.wav", "audio/wav", wav())
    press(page, "Send")
    expect(turn.locator(".asked, .text")).to_have_text(["typed [memo.wav]", "audio"])


def test_a_file_too_large_to_send_is_refused_and_the_session_goes_on(page, server):
    visit(page, server, "media")
    most = (MAX_BODY - 100) // 4 * 3
    attach(page, "fits.png", "image/png", png().ljust(most))
    attach(page, "over.png", "image/png", png().ljust(most + 1))
    expect(page.locator("#problem")).to_contain_text(re.compile(f"over.png.* {most:,} bytes"))
    turn = ask(page, "these")
    expect(turn.locator(".asked, .text")).to_have_text(["these [fits.png]", "image"])
    expect(page.locator("#state")).to_have_text("Joined")


def test_a_file_is_taken_for_what_it_holds(page, server):
    visit(page, server, "media")
    assert page.locator("#files").get_attribute("accept") is None
    for name, media_type, content, kind in (
        ("memo.webm", "video/webm", audio_only_webm(), "audio"),
        ("recording", "application/octet-stream", wav(), "audio"),
        ("photo.mp3", "audio/mpeg", png(), "image"),
    ):
        attach(page, name, media_type, content)
        expect(ask(page, "what is it?").locator(".text")).to_have_text(kind)
    attach(page, "notes.png", "image/png", b"Only words.")
    expect(ask(page, "and this?").locator(".error")).to_contain_text("notes.png: ")
    press(page, "Remove notes.png")
    expect(page.locator("#attach")).to_be_focused()


@pytest.mark.parametrize("width", [1280, 320])
def test_each_arrow_runs_from_a_source_to_its_reader_and_behind_no_card(page, server, width):
    page.set_viewport_size({"width": width, "height": 900})
    visit(page, server, "choir")
    expect(page.locator("#edges path")).to_have_count(3)
    touched = """paths => paths.map((path) => {
        const near = (card, { x, y }) =>
            Math.abs(x - card.offsetLeft - card.offsetWidth / 2) < card.offsetWidth / 2 + 3 &&
            Math.abs(y - card.offsetTop - card.offsetHeight / 2) < card.offsetHeight / 2 + 3;
        const length = path.getTotalLength();
        const points = Array.from({ length }, (_, at) => path.getPointAtLength(at));
        const cards = [...document.querySelectorAll(".stage")];
        return cards.filter((card) => points.some((point) => near(card, point)))
            .map((card) => card.querySelector("h3").textContent);
    })"""
    arrows = page.locator("#edges path").evaluate_all(touched)
    assert arrows == [["words", "alto"], ["words", "tenor"], ["words", "bass"]]


def test_nothing_covers_a_control_on_a_small_phone(page, server):
    page.set_viewport_size({"width": 320, "height": 568})
    visit(page, server)
    tune(page, "{not JSON")
    for name in ("a picture with a very long name, as cameras give.png", "another.png"):
        attach(page, name, "image/png", png())
    page.get_by_role("textbox", name="Prompt").press("Enter")
    expect(page.locator("#problem")).to_contain_text("not JSON")
    send, card = (page.locator(each).bounding_box() for each in ("#send", "#session"))
    assert send["y"] + send["height"] < card["y"] + card["height"]
    assert page.locator("#log").bounding_box()["height"] >= 160
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.locator("#send").click(trial=True)


def test_a_frozen_or_dead_server_is_not_shown_as_ready_or_working(page, tmp_path):
    def expect_no_answer():
        expect(page.locator(".badge:visible")).to_have_text(["unreachable", "unknown"])
        expect(page.locator("#state")).to_have_text("The server does not answer")
        expect(page.locator("dd:visible")).to_have_text(["\N{EN DASH}"] * 7)

    with serving(tmp_path, pipeline(tmp_path, "words", stage("Words"))) as server:
        visit(page, server)
        tune(page, '{"gate": "never"}')
        turn = ask(page, "one two", wait=False)
        expect(page.locator(".badge:visible")).to_have_text(["ready", "working"])
        server.process.send_signal(signal.SIGSTOP)
        expect_no_answer()
        press(page, "Stop")
        expect(turn).to_contain_text("Stopped.")
        server.process.send_signal(signal.SIGCONT)
        expect(page.locator(".badge:visible")).to_have_text(["ready", "ready"])
        server.process.kill()
        server.process.wait()
        expect_no_answer()


def test_the_page_waits_its_turn_and_its_graph_shows_a_restart(page, server):
    until_empty(server)
    visit(page, server)
    with opened(server, "speaker"):
        turn = ask(page, "after you", wait=False)
        expect(page.locator("#state")).to_contain_text("number 1 in the queue")
        expect(page.locator("#tiles dd")).to_have_text(["0", "1", "1"])
    expect(turn).to_have_attribute("aria-busy", "false")
    expect(turn.locator(".text")).to_have_text("after you")

    beeps = page.locator(".stage").nth(1)
    expect(beeps.locator("h3, .reads, .restarts")).to_have_text(["beeps", "reads words", "0"])
    assert page.locator("#edges path").count() == 1
    psutil.Process(server.status("speaker")["stages"][1]["workers"][0]["pid"]).kill()
    expect(page.locator(".note")).to_contain_text("the session is lost")
    expect(beeps.locator(".queue, .replicas, .restarts")).to_have_text(["0", "1 of 1", "1"])
    expect(ask(page, "again").locator(".text")).to_have_text("again")
    press(page, "Leave")
    until_empty(server)


def test_speech_reaches_the_stage_while_it_is_spoken(page, server):
    visit(page, server, "ear")
    press(page, "Speak")
    loud = re.compile(r"\d+ (44100|48000) (0\.[1-9]|1\.0)")  # The fake microphone beeps.
    expect(page.locator(".text")).to_contain_text(loud)
    expect(page.get_by_role("button", name="Finish")).to_be_focused()
    press(page, "Finish")
    expect(page.locator(".turn")).to_have_attribute("aria-busy", "false")
    assert page.locator(".turn .error").count() == 0


def test_an_attached_image_goes_in_and_an_image_comes_out(page, server):
    visit(page, server, "picture")
    attach(page, "<b>.png", "image/png", png(size=(50, 20)))
    expect(ask(page, "turn it").locator("img")).to_have_js_property("naturalHeight", 50)
    expect(ask(page, "a new one").locator("img")).to_have_js_property("naturalHeight", 30)


def test_a_video_with_sound_plays_on_from_where_it_ended(page, server):
    visit(page, server, "clips")
    video = page.locator("video")
    for prompt, seconds in (("whole", 1.0), ("in chunks", 1.7)):
        ask(page, prompt)
        until_length(page, seconds)
        expect(video).to_have_js_property("ended", True)
    assert video.evaluate("video => [video.played.length, video.buffered.length]") == [1, 1]
    press(page, "Start over")
    expect(page.locator(".note")).to_have_text("Started over")
    ask(page, "whole")
    until_length(page, 1.0)
    assert video.count() == 1


def test_stop_pauses_a_video(page, server):
    visit(page, server, "clips")
    ask(page, "whole")
    video = page.locator("video")
    video.evaluate(PLAY_ON)
    press(page, "Stop")
    expect(video).to_have_js_property("paused", True)
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
