import contextlib

import pytest

from orchestrator import ConfigError, Omni
from orchestrator.config import vllm_omni
from orchestrator.config.builder import pipeline as builder

TEXT = """
    stage_args:
      - name: writer
        stage_id: 4
        engine_args: {model: m, extra: {a: 1, b: 2}}
        default_sampling_params: {stop: [x, y], logit_bias: {7: 1}}
      - stage_type: tts
        runtime:
      - name: v1.5
"""


def test_stages_go_by_name_by_id_or_all_at_once_and_the_last_word_wins(load):
    pipeline = load(
        TEXT,
        "*.runtime.threads=1",
        "tts.runtime.threads=2",
        "4.runtime.num_replicas=3",
        "v1.5.runtime.max_retries=0",
        "stage_args[1].runtime.max_restarts=9",
        "runtime.shm_limit=1GiB",
    )
    tts, dotted, writer = (stage.runtime for stage in pipeline.stages)
    assert (tts.threads, dotted.threads, writer.threads) == (2, 1, 1)
    assert (writer.num_replicas, dotted.max_retries, tts.max_restarts) == (3, 0, 9)
    assert pipeline.shm_limit == 2**30
    assert pipeline.document["runtime"] == {"shm_limit": "1GiB"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("1e-3", 0.001),
        ("false", False),
        ("null", None),
        ("'3'", "3"),
        ("''", ""),
        ("0,1", "0,1"),
        ("[a, 2]", ["a", 2]),
        ('{"a": {"b": true}}', {"a": {"b": True}}),
        ("a=b", "a=b"),
        ("Note: be brief, #1 rule", "Note: be brief, #1 rule"),
        ("*", "*"),
    ],
)
def test_values(load, text, value):
    given = load(TEXT, f"tts.engine_args.x={text}").stages[0].engine_args["x"]
    assert repr(given) == repr(value)


def test_mappings_merge_and_items_are_addressed(load):
    writer = load(
        TEXT,
        "writer.engine_args={extra: {b: 3}}",
        "writer.default_sampling_params.stop.1=z",
        "writer.default_sampling_params.logit_bias.7=-1",
        "writer.default_sampling_params.logit_bias={8: 2}",
    ).stages[2]
    assert writer.engine_args == {"model": "m", "extra": {"a": 1, "b": 3}}
    assert writer.default_sampling_params == {"stop": ["x", "z"], "logit_bias": {7: -1, 8: 2}}


def test_a_value_for_all_stages_is_not_shared_between_them(load):
    stages = load(TEXT, "*.engine_args.x={a: 1}", "tts.engine_args.x.a=2").stages
    assert [stage.engine_args["x"]["a"] for stage in stages] == [2, 1, 1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("writer.runtime.threads", "write PATH=VALUE"),
        ("writer..threads=1", "write PATH=VALUE"),
        (
            "writter.runtime.threads=1",
            "'writter' is no stage and no top-level key. Did you mean 'writer'?",
        ),
        ("0.runtime.threads=1", "no stage has the id '0'. The stages are 4 (writer), 1 (tts)"),
        ("writer=1", "name a key of the stage"),
        ("writer.runtme.threads=1", "unknown key 'runtme'. Did you mean 'runtime'?"),
        ("writer.dtype=half", "unknown key 'dtype'. It belongs under a stage's engine_args"),
        ("tts.runtime.threads=many", "threads must be a whole number"),
        ("tts.runtime={thread: 1}", "unknown key 'thread'"),
        ("writer.engine_args.model.x=1", "model is 'm', which has no 'x'"),
        ("writer.default_sampling_params.stop.2=z", "stop is a list of 2, with no item '2'"),
        ("writer.engine_args.x=[1,", "not valid YAML"),
        ("writer.engine_args.x=${nowhere}", "cannot interpolate"),
    ],
)
def test_errors_name_the_override(refusal, override, message):
    assert refusal(TEXT, override).startswith(f"--set {override}: {message}")


def test_a_mistake_in_the_file_is_still_blamed_on_the_file(refusal):
    text = "stage_args:\n  - runtime: {thread: 1}"
    assert refusal(text, "0.runtime={num_replicas: 2}").startswith("p.yaml:2:")


def test_one_text_is_not_taken_for_a_list_of_letters():
    with pytest.raises(ConfigError, match="overrides must be a list such as"):
        Omni("voice", overrides="writer.runtime.threads=1")


PATHS = [
    *builder.TOP_KEYS,
    *(f"runtime.{key}" for key in (*builder.TOP_RUNTIME_KEYS, *vllm_omni.TOP_RUNTIME_KEYS)),
    *(f"writer.{key}" for key in (*builder.STAGE_KEYS, *vllm_omni.STAGE_KEYS)),
    *(f"writer.runtime.{key}" for key in builder.RUNTIME_KEYS),
    *(
        f"tts.engine_args.{key}"
        for key in ("async_chunk", *sorted(vllm_omni.TRANSLATED_ENGINE_ARGS))
    ),
    "writer.output_connectors.to_stage_1",
]
VALUES = ["null", "true", "-1", "0.5", ".inf", "x", "''", "[]", "[[1]]", "[{1: 2}]", "{1: [2]}"]


@pytest.mark.parametrize("value", [*VALUES, "9" * 400, '"a\\0.py:b"'], ids=lambda text: text[:12])
def test_any_value_under_any_key_loads_or_is_a_config_error(load, value):
    for path in PATHS:
        with contextlib.suppress(ConfigError):
            assert len(load(TEXT, f"{path}={value}", "writer.engine_args.x=1").stages) == 3
