"""The page at `/`, in Chromium, against a real server."""

import io
import os
import re
import wave
from pathlib import Path

import browser as chromium
import numpy as np
import psutil
import pytest
from browser import browser, expect, page  # noqa: F401
from live_support import decode, opened, png, stage, until_empty
from server_support import pipeline, serving

from support import until

# ruff: noqa: F811

KEY = "s3cret/+?~"
HTML = "<img src=x onerror=alert(1)> <script>alert(2)</script> <b>bold</b> &amp;"
FAKE_MICROPHONE = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]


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
        pipeline(folder, kind.lower(), stage(kind)) for kind in ("Ear", "Picture", "Clips")
    ]
    with serving(folder, *pipelines, key=KEY) as server:
        yield server


def visit(page, server, model=None):
    page.goto(server.url)
    if server.key:
        page.get_by_label("API key").fill(server.key)
        page.keyboard.press("Enter")
    if model:
        page.get_by_role("combobox", name="Pipeline").select_option(model)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def tune(page, parameters):
    press(page, "Parameters")
    page.get_by_label("Sampling parameters").fill(parameters)


def ask(page, prompt, wait=True):
    turns = page.locator(".turn")
    turn = turns.nth(turns.count())
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    page.keyboard.press("Enter")
    if wait:
        expect(turn).to_have_attribute("aria-busy", "false")
    return turn


def play_to_the_end(player, speed=1):
    """Its length, once it has played from its start to its end."""
    script = """(player, speed) => new Promise((resolve, reject) => {
        const check = () => player.error && reject(new Error(player.error.message));
        player.addEventListener("error", check);
        check();
        player.pause();
        player.playbackRate = speed;
        player.currentTime = 0;
        player.addEventListener("ended", () => player.ended && resolve(player.duration));
        player.play().catch(reject);
    })"""
    return player.evaluate(script, speed)


def until_length(page, seconds):
    """Read by polling, since the page's policy lets no text run as a script."""
    length = lambda: page.locator("video").last.evaluate("video => video.duration")  # noqa: E731
    until(lambda: abs(length() - seconds) < 0.001, f"a video of {seconds} s")


def saved(page, address):
    with page.expect_download() as download:
        script = "href => Object.assign(document.createElement('a'), {href, download: 'x'}).click()"
        page.evaluate(script, address)
    return Path(download.value.path()).read_bytes()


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
    press(page, "Finish")
    expect(page.locator(".turn")).to_have_attribute("aria-busy", "false")
    assert page.locator(".turn .error").count() == 0


def test_an_attached_image_goes_in_and_an_image_comes_out(page, server):
    visit(page, server, "picture")
    file = {"name": "<b>.png", "mimeType": "image/png", "buffer": png(50, 20)}
    page.locator("#files").set_input_files(file)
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
    assert video.count() == 2


@pytest.mark.models
def test_three_steps_of_wan_play_as_one_video(page, serve, tmp_path):
    import tiny_diffusion as tiny

    wan = {"stage_type": "diffusion", "engine_args": {"model": tiny.wan(tmp_path / "model")}}
    visit(page, serve(pipeline(tmp_path, "wan", {**wan, "default_sampling_params": tiny.WAN_CLIP})))
    for prompt in ("a fox", "it runs", "it sleeps"):
        assert ask(page, prompt).locator(".error").count() == 0
    frames = 9 + 4 + 4
    until_length(page, frames / 16)
    video = page.locator("video")
    assert play_to_the_end(video) == pytest.approx(frames / 16, abs=0.001)
    assert video.evaluate("video => [video.videoWidth, video.buffered.length]") == [16, 1]
    address = page.get_by_role("link", name="Download").get_attribute("href")
    assert len(decode(saved(page, address))[0]) == frames


@pytest.mark.models
def test_a_typed_question_gets_a_written_and_a_spoken_answer(page, serve):
    """With SCREENSHOT=docs/page.png, it also takes the README's picture."""
    page.set_viewport_size({"width": 1100, "height": 780})
    visit(page, serve("voice"))
    turn = ask(page, "What is the capital of France?")
    expect(turn.locator(".text")).to_contain_text("Paris")
    seconds = play_to_the_end(turn.locator("audio"), speed=4)
    with wave.open(io.BytesIO(saved(page, turn.locator("audio").get_attribute("src")))) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
        assert len(samples) / file.getframerate() == pytest.approx(seconds, abs=0.01)
    assert seconds > 1 and samples.std() > 0.02
    if path := os.environ.get("SCREENSHOT"):
        ask(page, "What is a comet?")
        expect(page.locator("#in-flight")).to_have_text("0")
        page.screenshot(path=path)
