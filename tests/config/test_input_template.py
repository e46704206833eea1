import subprocess
import sys

import pytest


def template_of(load, written, *overrides):
    return load(f"stage_args:\n- input_template: {written}", *overrides).stages[0].input_template


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("It costs ${{ price }}", "It costs ${{ price }}"),
        (r"It costs \${{ price }}", "It costs ${{ price }}"),
        ("${oc.env:NO_SUCH,Pay} ${% if a %}1{% endif %}", "Pay ${% if a %}1{% endif %}"),
    ],
)
def test_a_dollar_sign_before_jinjas_braces_is_text(load, written, read):
    assert template_of(load, written) == read


def test_an_override_may_start_with_jinjas_braces(load):
    assert template_of(load, "old", "0.input_template={{ a }}: {{ b }}") == "{{ a }}: {{ b }}"


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("|\n    Fine.\n    {{ input }\n", "p.yaml:2: input_template, line 2 ('{{ input }'): "),
        ("A {{ input | nofilter }}", "No filter named 'nofilter'"),
        ("A {{ " + "(" * 500 + ")" * 500 + " }}", "nested too deeply"),
        ("{{ input }}", "Quote text that starts with {"),
        ("[a]", "input_template must be text"),
        ("''", "input_template must be text"),
        ("a\n  async_chunk: true", "has an input_template"),
    ],
)
def test_a_bad_template_is_refused_at_load(refusal, written, message):
    assert message in refusal(f"stage_args:\n- input_template: {written}")


def test_jinja_is_not_imported_without_a_template():
    modules = "orchestrator.cli.run, orchestrator.worker.main, orchestrator.worker.runners.call"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'jinja2' not in sys.modules"],
        check=True,
    )
