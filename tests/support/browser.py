"""Fixtures that drive a real Chromium. A test module imports both `browser` and `page`.

The browser is the one that `CHROMIUM` names, or else the first found on PATH.
"""

import os
import shutil

import pytest

from support import PATIENCE_S

NAMES = ("chromium", "chromium-browser", "google-chrome")
# Without these, Chromium contacts online services and waits for their answers.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
    "--autoplay-policy=no-user-gesture-required",
    "--mute-audio",
]


def expect(locator):
    """Playwright's assertions, which wait. Imported late, so that without it the tests skip."""
    from playwright.sync_api import expect

    return expect(locator)


# Not for the whole session: Playwright keeps an event loop on this thread, and `asyncio.run` fails
# there for as long as it does.
@pytest.fixture(scope="module")
def browser():
    names = [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else NAMES
    if (program := next(filter(None, map(shutil.which, names)), None)) is None:
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    api = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    api.expect.set_options(timeout=1000 * PATIENCE_S)
    with api.sync_playwright() as playwright:
        started = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield started
        started.close()


@pytest.fixture
def page(browser):
    """A new tab. The test fails if a script throws, opens a dialog or breaks the page's policy.

    `page.requested` lists the address of everything that it has asked for.
    """
    tab, problems = browser.new_page(viewport={"width": 1280, "height": 900}), []
    tab.set_default_timeout(1000 * PATIENCE_S)
    tab.requested = []

    def on_dialog(dialog):
        problems.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    def on_console(message):
        if "Content Security Policy" in message.text:
            problems.append(message.text)

    tab.on("request", lambda request: tab.requested.append(request.url))
    tab.on("pageerror", lambda error: problems.append(str(error)))
    tab.on("dialog", on_dialog)
    tab.on("console", on_console)
    yield tab
    tab.context.close()
    assert problems == []
