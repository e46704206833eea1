"""The report as a reader sees it, in a real browser and from a file."""

# ruff: noqa: F811

import json
import re
import subprocess
import sys
from statistics import mean

import pytest
import yaml

from orchestrator.batch.report import write_report
from orchestrator.batch.report.scan import ReportLimits
from support import report as report_support
from support import stage
from support.browser import browser, expect, page  # noqa: F401
from support.report import failure, line, make_folder

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
PROMPTS = [
    {"id": "q1", "prompt": "sound", "category": "Science"},
    *({"prompt": text} for text in ("pictures", "film", "data", "raise it", "refuse it", "sound")),
    {"prompt": "long and winding\n"},
    {"messages": CHAT},
]
NOT_MARKUP = [
    "</script><script>alert(1)</script>",
    "<!--<script>",
    '"><img src=nothing.png onerror=alert(1)>',
    "<a href='javascript:alert(1)'>&amp;</a> http://127.0.0.1:9/a.png",
    "/* script */ <!-- data --> ${alert(1)} \\u003c %s \u2028 日本語 🙂",
    "audio/000000.wav",
    "../../outside.png",
    "__proto__",
]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The page that a real run leaves, in a folder whose name needs quoting in an address."""
    folder = tmp_path_factory.mktemp("report")
    stages = [stage(n, report_support.__file__, final_output=True) for n in ("writer", "artist")]
    (folder / "studio.yaml").write_text(yaml.safe_dump({"stage_args": stages}))
    (folder / "in.jsonl").write_text("".join(json.dumps(each) + "\n" for each in PROMPTS))
    command = [sys.executable, "-m", "orchestrator", "studio.yaml", "in.jsonl", "-o", "out #1 50%"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    return folder / "out #1 50%" / "report.html"


def ids(page):
    return page.locator("article h3")


def tiles(page):
    names, values = (page.locator(f"#tiles {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def test_dropped_prompts_and_kept_outputs(page, tmp_path):
    kept = {"stage_id": 0, "type": "text", "value": "draft", "kept": True}
    dropped = {"status": "dropped", "reason": NOT_MARKUP[2], "dropped_by": 1, "outputs": [kept]}
    lines = [line(0), line(1, **dropped), line(2, error=failure("loop_limit"))]
    page.goto(write_report(make_folder(tmp_path, lines)).as_uri())
    assert tiles(page) == {"Prompts": "3", "Succeeded": "1", "Dropped": "1", "Failed": "1"}
    page.locator("#tiles a").first.click()
    expect(ids(page)).to_have_text(["1"])
    assert page.locator(".outputs h4").all_inner_texts() == ["stage 0 (kept)"]
    assert page.locator(".dropped .cause").inner_text() == "Dropped in stage 1"
    assert page.locator(".dropped .text").inner_text() == NOT_MARKUP[2]
    assert page.locator("article img").count() == 0
    page.get_by_role("button", name="Succeeded").click()
    expect(ids(page)).to_have_text(["0"])
    page.get_by_role("button", name="All").click()
    page.locator("#search").fill("onerror")
    expect(ids(page)).to_have_text(["1"])


def test_an_answer_that_only_calls_a_tool_shows_the_call(page, tmp_path):
    called = [{"function": {"name": "look_up", "arguments": "{}"}}]
    only = line(0, outputs=[{"stage_id": 0, "type": "text", "value": "", "tool_calls": called}])
    page.goto(write_report(make_folder(tmp_path, [only])).as_uri())
    assert json.loads(page.locator(".outputs").inner_text()) == {"tool_calls": called}


def test_each_prompt_stands_beside_outputs_that_load_and_play(page, report):
    page.goto(report.as_uri())
    sound, pictures, film, data, _, _, again, long, chat = page.locator("article").all()
    assert sound.locator(".prompt .text").all_inner_texts() == ["sound", "Science"]
    assert sound.locator(".outputs h4").all_inner_texts() == ["writer", "artist"]
    prompt, answer = (
        sound.get_by_text(t, exact=True).bounding_box() for t in ("sound", "re: sound")
    )
    assert prompt["x"] + prompt["width"] <= answer["x"]
    expect(sound.locator("audio")).to_have_js_property("duration", 10)
    for each in (sound, again):
        each.locator("audio").evaluate("player => { player.loop = true; return player.play() }")
    expect(sound.locator("audio")).to_have_js_property("paused", True)
    expect(again.locator("audio")).to_have_js_property("paused", False)
    expect(film.locator("video")).to_have_js_property("videoWidth", 48)
    for image in [
        pictures.locator("img").nth(0),
        pictures.locator("img").nth(1),
        data.locator("img"),
    ]:
        image.scroll_into_view_if_needed()
        expect(image).to_have_js_property("naturalWidth", 48)
    expect(data.locator(".code")).to_contain_text('"seed": 9223372036854775807')
    expect(data.get_by_role("link", name="tensor/000003.safetensors")).to_be_visible()
    assert chat.locator(".prompt > *").all_inner_texts() == ["system", "Be brief.", "user", "Hello"]

    folded = long.bounding_box()["height"]
    long.get_by_role("button", name="Show all").click()
    assert long.bounding_box()["height"] > 4 * folded
    inside = (report.parent.as_uri(), "data:")  # A player draws its own icons.
    assert [url for url in page.requested if not url.startswith(inside)] == []


def test_failures_are_one_click_away_and_search_looks_in_every_part(page, report):
    page.goto(report.as_uri())
    assert tiles(page).items() >= {"Prompts": "9", "Succeeded": "7", "Failed": "2"}.items()
    expect(page.locator(".notice")).to_have_count(0)
    page.locator("#tiles a").click()
    expect(ids(page)).to_have_text(["4", "5"])
    page.get_by_role("button", name="invalid_request in writer 1").click()
    page.reload()
    expect(ids(page)).to_have_text(["5"])
    expect(page.locator(".error")).to_contain_text("stage 0 (writer): refuse it")

    page.get_by_role("button", name="All 9").click()
    searches = {
        "SCIENCE": ["q1"],
        "re: film": ["2"],
        "q1": ["q1"],
        ".*": [],
        "science ": ["q1"],
        "film": ["2"],
        "  winding   long": ["7"],
        "sound science": ["q1"],  # The prompt, and an extra column.
        "sound nowhere": [],
        '"winding long and"': ["7"],  # Across a line break.
        '"long winding"': [],
        '"(writer): R"': ["4", "5"],
    }
    for words, found in searches.items():
        page.get_by_label("Search").fill(words)
        expect(ids(page)).to_have_text(found)
    assert page.locator("mark").all_inner_texts() == ["(writer): R", "(writer): r"]
    page.get_by_label("Search").fill("hello brief")
    expect(ids(page)).to_have_text(["8"])
    expect(page.locator(".prompt mark")).to_have_text(["brief", "Hello"])


def test_search_finds_a_word_however_its_accents_and_case_are_written(page, tmp_path):
    lines = [line(0, "cafe\u0301"), line(1, "ΟΔΟΣΤΡΩΜΑ"), line(2, "cafeteria")]
    page.goto(write_report(make_folder(tmp_path, lines)).as_uri())
    for words, found in {"CAFÉ": ["0"], "ΟΔΟΣ": ["1"]}.items():
        page.get_by_label("Search").fill(words)
        expect(ids(page)).to_have_text(found)


def test_large_integers_are_shown_and_found_exactly(page, tmp_path):
    numbers = [2**53 + 1, -(2**63) - 1, 2**70 + 1]
    lines = [line(at, {"n": n}, n, extra={"key": n}) for at, n in enumerate(numbers)]
    page.goto(write_report(make_folder(tmp_path, lines, settings={"seeds": numbers})).as_uri())
    for n, row in zip(numbers, page.locator("article").all(), strict=True):
        assert row.locator(".text").all_inner_texts() == [f'{{"n": {n}}}', str(n), str(n)]
    assert json.loads(page.locator("#document").text_content())["settings"] == {"seeds": numbers}
    page.get_by_label("Search").fill(str(2**53 + 1))
    expect(ids(page)).to_have_text(["0"])


def test_the_focus_stays_on_a_pager_that_is_in_view(page, tmp_path):
    page.goto(write_report(make_folder(tmp_path, map(line, range(120)))).as_uri())
    focused = page.locator(":focus")
    page.get_by_role("button", name="Next").last.focus()
    for first, button in (("50", "Next"), ("100", "Previous"), ("50", "Previous"), ("0", "Next")):
        page.keyboard.press("Enter")
        expect(ids(page).first).to_have_text(first)
        expect(focused).to_have_text(button)
        expect(focused).to_be_enabled()
        expect(focused).to_be_in_viewport()


def test_the_chart_shows_where_the_time_went_also_on_a_phone_and_in_the_dark(page, report):
    page.goto(report.as_uri())
    writer, artist = page.locator("#stages tbody tr").all()
    expect(writer.locator("th")).to_contain_text("2 failed")
    expect(artist.locator("th")).to_contain_text("artist")
    lines = map(json.loads, report.with_name("results.jsonl").read_text().splitlines())
    times = [each["metrics"]["stages"] for each in lines if each["status"] == "ok"]
    means = [mean(stages[n]["compute_ms"] for stages in times) for n in (0, 1)]
    for row, ms in zip((writer, artist), means, strict=True):
        figure, unit = row.locator(".figure").first.inner_text().split()
        assert float(figure) * {"ms": 1, "s": 1000}[unit] == pytest.approx(ms, rel=0.01)
    widths = [row.locator(".computing").bounding_box()["width"] for row in (writer, artist)]
    assert widths[0] / sum(widths) == pytest.approx(means[0] / sum(means), abs=0.01)
    summary = json.loads(report.with_name("run.json").read_text())["summary"]
    expect(page.locator(".advice")).to_have_text(summary["bottleneck"]["text"])
    expect(page.locator("#latency .caption")).to_contain_text("Median")
    page.locator("article summary").first.click()
    expect(page.locator("article details[open]")).to_contain_text(re.compile("writer.*artist"))

    page.set_viewport_size({"width": 320, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    for scheme, light_page in {"light": True, "dark": False}.items():
        page.emulate_media(color_scheme=scheme)
        red = r"(body, key) => getComputedStyle(body)[key].match(/\d+/)[0]"
        ink, paper = (page.locator("body").evaluate(red, k) for k in ("color", "backgroundColor"))
        assert (int(paper) - int(ink)) * (1 if light_page else -1) > 150


def test_markup_and_escapes_in_any_text_stay_text(page, tmp_path):
    lines = [
        line(n, text, id=text, extra={text: text}, error=failure(text, 0, text), outputs=outputs)
        for n, text in enumerate(NOT_MARKUP)
        for outputs in [[{"stage_id": 0, "value": text}, {"stage_id": 0, "path": f"image/{text}"}]]
    ]
    name = " ".join(NOT_MARKUP[:3])
    summary = {"stages": [{"stage_id": 0, "name": name}]}
    folder = make_folder(tmp_path, lines, name=name, pipeline=NOT_MARKUP, summary=summary)
    page.goto(f"{write_report(folder).as_uri()}#show=failed")
    for text, row in zip(NOT_MARKUP, page.locator("article").all(), strict=True):
        shown = row.locator("h3, dt, strong, .text").all_text_contents()
        assert shown == [*[text] * 5, f"image/{text}", text, text]
    assert page.locator("h1").text_content() == name
    assert page.locator("#stages tbody th").text_content() == name
    assert json.loads(page.locator("#document").text_content())["pipeline"] == NOT_MARKUP
    page.get_by_label("Search").fill(NOT_MARKUP[0])
    expect(page.locator("mark").first).to_have_text(NOT_MARKUP[0])
    assert page.locator("img, audio, #results a").count() == 0
    assert len(page.requested) == 1

    folder = make_folder(
        tmp_path / "escapes", [line(0, "\x1b[2J\x00\x9b\r", "a\ud800b", id="\x07")]
    )
    page.goto(write_report(folder).as_uri())
    shown = page.locator("article h3, article .text").evaluate_all(
        "nodes => nodes.map(node => node.textContent.toWellFormed())"
    )
    assert shown == [r"\x07", r"\x1b[2J\x00\x9b\x0d", "a\ufffdb"]


def test_50000_rows_are_paged_searched_and_sorted(page, tmp_path):
    def lines():
        for n in range(50_500):
            sound = [{"stage_id": 0, "type": "audio", "path": f"audio/{n:06d}.wav"}]
            error = failure("timeout") if n in (31_337, 50_400) else None
            yield line(n, error=error, ms=1e4 if n == 777 else 10, outputs=sound)

    page.goto(write_report(make_folder(tmp_path, lines())).as_uri())
    expect(ids(page)).to_have_text([str(n) for n in range(50)])
    notice = "lists the first 50,000 of 50,500 results, and every failure"
    expect(page.locator(".notice")).to_contain_text(notice)
    expect(page.get_by_text("This file is missing").first).to_be_visible()
    assert page.evaluate("document.querySelectorAll('*').length") < 1000
    assert len({url for url in page.requested if url.endswith(".wav")}) <= 50

    page.get_by_role("button", name="Next").last.click()
    expect(ids(page).first).to_have_text("50")
    page.get_by_role("spinbutton").first.fill("1000")
    page.keyboard.press("Enter")
    expect(ids(page).last).to_have_text("49999")
    page.get_by_label("Order").select_option("slowest")
    expect(ids(page).first).to_have_text("777")
    page.get_by_role("button", name="Failed 2").click()
    expect(ids(page)).to_have_text(["31337", "50400"])
    page.get_by_role("button", name="All 50,500").click()
    page.get_by_label("Search").fill("question 49876?")
    expect(ids(page)).to_have_text(["49876"])


def test_the_page_says_what_it_leaves_out(page, tmp_path):
    lines = [line(0, answer="x" * 1500)] + [
        line(n, error=failure("aborted", None)) for n in (2, 3, 4)
    ]
    folder = make_folder(tmp_path, lines, summary={"prompts": 10, "skipped_lines": 1})
    page.goto(write_report(folder, ReportLimits(rows=1, failures=2, row_characters=511)).as_uri())
    assert tiles(page) == {"Prompts": "10", "Succeeded": "1", "Failed": "3", "Not run": "6"}
    notices = ["stopped early", "2 of the 3 failures", "left out 1 line of"]
    expect(page.locator(".notice")).to_contain_text(notices)
    expect(page.locator("article").first).to_contain_text("1,000 more characters in results.jsonl")
    page.get_by_role("button", name="aborted 3").click()
    expect(page.get_by_role("status")).to_have_text("2 results (1 more not listed)")

    empty = make_folder(tmp_path / "empty", [], summary=None)
    page.goto(f"{write_report(empty).as_uri()}#page=x&show=y")
    expect(page.locator("#rows")).to_have_text("No results to show.")
    expect(page.locator(".notice")).to_contain_text("stopped early")


def test_the_page_says_that_results_were_kept_in_spite_of_a_change(page, tmp_path):
    folder = make_folder(tmp_path, [line(0)], kept_despite=["<b>.py", "words.txt"])
    page.goto(write_report(folder).as_uri())
    expect(page.locator(".notice")).to_contain_text("before a change to <b>.py, words.txt, and")
