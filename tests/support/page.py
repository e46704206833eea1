"""What a person does on the server's page."""

from pathlib import Path

from support import until
from support.browser import expect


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


def attach(page, name, media_type, content):
    with page.expect_file_chooser() as chooser:
        press(page, "Attach")
    chooser.value.set_files({"name": name, "mimeType": media_type, "buffer": content})


def ask(page, prompt, wait=True):
    turns = page.locator(".turn")
    turn = turns.nth(turns.count())
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    page.keyboard.press("Enter")
    if wait:
        expect(turn).to_have_attribute("aria-busy", "false")
    return turn


def play_to_the_end(player, speed=1):
    """Play a media element from start to end, and return its duration."""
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
    """Wait for the last video to be this long. Polls, as the page's CSP forbids `eval`."""
    length = lambda: page.locator("video").last.evaluate("video => video.duration")  # noqa: E731
    until(lambda: abs(length() - seconds) < 0.001, f"a video of {seconds} s")


def saved(page, address):
    with page.expect_download() as download:
        script = "href => Object.assign(document.createElement('a'), {href, download: 'x'}).click()"
        page.evaluate(script, address)
    return Path(download.value.path()).read_bytes()
