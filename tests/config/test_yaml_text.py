"""A pipeline file as editors save it and as people mistype it."""

import codecs
import contextlib
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from orchestrator import ConfigError

TEXT = "stage_args:\n  - name: écrivain\n    engine_args:\n      prompt: |\n        a\n        b\n"


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        codecs.BOM_UTF8 * 2 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        f"---\n{TEXT}...\n".encode(),
    ],
    ids=["bom", "two-boms", "crlf", "cr", "utf-16", "utf-16-be", "utf-32", "markers"],
)
def test_encodings_and_line_ends_read_alike(load, data):
    (stage,) = load(data).stages
    assert (stage.name, stage.engine_args) == ("écrivain", {"prompt": "a\nb\n"})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "p.yaml is empty"),
        (b"# only a comment\n", "p.yaml is empty"),
        (b"Why is the sky blue?\n", "p.yaml is not a pipeline file"),
        (b"- stage_type: llm\n", "p.yaml is not a pipeline file"),
        (TEXT.encode("cp1252"), "p.yaml:2: not UTF-8 text"),
        (b"a: 1\nb: \x1b[0m\n", "p.yaml:2: holds the control character '\\x1b'"),
        ("a: éééééééé\nb: 1\nc: \x07".encode(), "p.yaml:3: holds the control character"),
        (TEXT.encode("utf-32")[:-1], "p.yaml is damaged UTF-32 text"),
        (b"stage_args:\n\t- name: a\n", "p.yaml:2: indented with a tab"),
        (b"stage_args:\n  - name: a\n\tfor_each: true\n", "p.yaml:3: indented with a tab"),
        (b"stage_args:\n-\tname: a\n", "p.yaml:2: a tab where YAML takes none"),
        ("stage_args:\n  - name:\xa0a\n    when: b\n".encode(), "p.yaml:2: holds '\\xa0'"),
        (b"```yaml\nstage_args: []\n```\n", "p.yaml:1: a Markdown fence"),
        (b"stage_args:\n  - name: a\n   when: b\n", "p.yaml:3: not valid YAML"),
        (b"stage_args:\n  - name: 'a\n\n\n", "from line 2"),
        (b"stage_args: []\n---\nstage_args: []\n", "p.yaml:2: a second document"),
        (b"stage_args:\n  - {name: ${oc.env:A}}\n", "quote an interpolation"),
        (
            b"stage_args:\n  - name: a\n    name: b\n",
            "p.yaml:3: 'name' is set twice, first at p.yaml:2",
        ),
        (b"stage_args:\n  - name: *nowhere\n", "p.yaml:2: not valid YAML: found undefined alias"),
        (b"stage_args: &loop\n  - *loop\n", "Does an alias refer to itself?"),
        (b"runtime: &loop\n  <<: *loop\n", "Does an alias refer to itself?"),
        (b"runtime:\n  <<: 3\n", "p.yaml:2: `<<` takes a mapping"),
        (b"runtime: !!python/tuple [1]\n", "p.yaml:1: the tag"),
        (b"runtime: !include other.yaml\n", "p.yaml:1: the tag '!include' is not supported"),
        (b"runtime: !!int many\n", "p.yaml:1: 'many' is no int"),
        (b"runtime: {{ x }}\n", "p.yaml:1: a key must be a name"),
        pytest.param(b"#" * 2**21, "too large to be a pipeline file", id="huge"),
    ],
)
def test_broken_text_is_refused_with_its_line(refusal, data, message):
    assert message in refusal(data)


def test_scalars_read_as_omegaconf_reads_them(load):
    values = "[1e-4, 1.5E3, '1e3', 1_000, 0x10, .inf, yes, 'no', ~, 2024-01-02, 0.10, '0,1']"
    (stage,) = load(f"stage_args: [{{engine_args: {{values: {values}}}}}]").stages
    assert repr(stage.engine_args["values"]) == repr(list(OmegaConf.create(values)))


def test_merged_and_aliased_mappings_are_separate_copies(load):
    text = """
        stage_args:
          - engine_args: &shared {model: m, extra: {a: 1}}
          - engine_args:
              model: own
              <<: [*shared, {model: last, more: 2}]
          - engine_args: *shared
    """
    stages = load(text, "0.engine_args.extra.a=5").stages
    assert [stage.engine_args for stage in stages] == [
        {"model": "m", "extra": {"a": 5}},
        {"model": "own", "extra": {"a": 1}, "more": 2},
        {"model": "m", "extra": {"a": 1}},
    ]


def test_interpolations_resolve_but_stay_out_of_the_document(load, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    monkeypatch.setenv("COPIES", "3")
    text = r"""
        stage_args:
          - engine_args:
              api_key: ${oc.env:KEY}
              count: ${oc.decode:${oc.env:COPIES}}
              template: \${name}
              bias: {7: 1.5}
            runtime:
              num_replicas: ${oc.env:COPIES}
          - engine_args: ${stage_args[0].engine_args}
    """
    pipeline = load(text, "0.default_sampling_params.stop=${oc.env:KEY}!")
    first, second = pipeline.stages
    expected = {"api_key": "hunter2", "count": 3, "template": "${name}", "bias": {7: 1.5}}
    assert first.engine_args == second.engine_args == expected
    assert first.runtime.num_replicas == 3
    assert first.default_sampling_params == {"stop": "hunter2!"}
    assert "hunter2" not in repr((pipeline.document, pipeline.origins))
    assert pipeline.document["stage_args"][0]["engine_args"]["api_key"] == "${oc.env:KEY}"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("${oc.env:NEVER_SET_ANYWHERE}", "the environment variable NEVER_SET_ANYWHERE is not set"),
        ("${nowhere}", "cannot interpolate: Interpolation key 'nowhere' not found"),
        ("${env:HOME}", "cannot interpolate"),
        ("${.model}", "this interpolation leads back to itself"),
        ("${oc.env:A", "a malformed interpolation"),
        ("???", "model needs a value. Give one with --set stage_args.1.engine_args.model=VALUE"),
    ],
)
def test_bad_interpolations_name_their_line(refusal, value, message):
    text = f"stage_args:\n  - name: a\n  - engine_args:\n      model: {value}\n"
    assert refusal(text).startswith(f"p.yaml:4: {message}")


def test_a_missing_value_is_filled_by_the_override_that_its_message_gives(load):
    pipeline = load("stage_args:\n  - engine_args:\n      a: ???", "stage_args.0.engine_args.a=1")
    assert pipeline.stages[0].engine_args == {"a": 1}


def test_a_plain_file_loads_without_heavy_imports():
    script = (
        "import sys; from orchestrator.config import arguments, load;"
        "from orchestrator.config.resources import placement;"
        "placement.place(load.load_pipeline('voice', overrides=['writer.runtime.threads=1']));"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "yaml" in modules
    assert not {"omegaconf", "numpy", "torch", "omni_run_stages"} & set(modules)


SAMPLE = """\
async_chunk: true
stage_args:
  - &first
    name: a
    engine_args: {model: "${oc.env:HOME}", max_num_seqs: 2}
    output_connectors: {to_stage_1: fast}
  - <<: *first
    name: b
    output_connectors: ~
    engine_input_source: [a]
    runtime: {devices: "0,1", env: {A: 1}, timeout_s: 1.5}
runtime:
  shm_limit: 2GiB
  connectors: {fast: {name: SharedMemoryConnector}}
"""
EDITS = st.tuples(
    st.integers(0, len(SAMPLE)),
    st.integers(0, 12),
    st.text(":-[]{}&*!$'\"#,.?~|> \n\t0a", max_size=3),
)


@settings(
    max_examples=400,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_no_slip_of_the_keyboard_gives_anything_but_a_config_error(load, edits):
    text = SAMPLE
    for start, length, typed in edits:
        text = text[:start] + typed + text[start + length :]
    with contextlib.suppress(ConfigError):
        assert load(text.encode()).stages


def test_the_sample_for_those_slips_is_valid(load):
    assert [stage.name for stage in load(SAMPLE).stages] == ["a", "b"]
