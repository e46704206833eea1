"""Each key's default, its accepted spellings and its refusal."""

import os
import sys
from pathlib import Path

import msgspec
import pytest

from orchestrator import ConfigError
from orchestrator.config.builder import pipeline as builder
from orchestrator.config.graph import CodeRef, Pipeline, StageRuntime
from orchestrator.config.load import load_pipeline

ONE = "stage_args:\n  - name: a\n"


def test_defaults(load):
    pipeline = load("stage_args: [{}, {stage_type: tts}, {stage_type: 'mine.py:Loud'}]")
    assert [
        (s.stage_id, s.name, s.stage_type.text, s.engine_input_source, s.final_output)
        for s in pipeline.stages
    ] == [
        (0, "llm", "llm", (), False),
        (1, "tts", "tts", (0,), False),
        (2, "Loud", "mine.py:Loud", (1,), True),
    ]
    assert {repr(stage.runtime) for stage in pipeline.stages} == {repr(StageRuntime())}
    assert (pipeline.name, pipeline.folder, pipeline.notices) == ("p", os.getcwd(), ())
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(pipeline), type=Pipeline) == pipeline


def test_a_document_that_came_from_no_file_is_built_and_checked_alike():
    def build(**stage):
        document = {"stage_args": [stage]}
        source = Pipeline(name="p", stages=(), document=document, origins={"": "The pipeline"})
        return builder.build_pipeline(source, (), inline=False, shm_threshold_bytes=None)

    assert build(runtime={"memory": "2kB"}).stages[0].runtime.memory == 2000
    with pytest.raises(ConfigError, match=r"^The pipeline: for_each must be true or false"):
        build(for_each="often")


def test_every_runtime_key(load):
    pipeline = load(f"""
        stage_args:
          - runtime:
              num_replicas: 2
              group_size: 1
              devices: 0, 1
              threads: "3"
              env: {{A: 1, B: true, C: text, D: null}}
              max_batch_size: 8
              batch_wait_ms: 2.5
              timeout_s: 30
              max_retries: 0
              max_restarts: 0
              python: {sys.executable}
        runtime:
          shm_threshold_bytes: 0
          shm_limit: 1.5 GiB
          merge_limit: 64MB
          max_queued: 1e3
          companion_timeout_s: 0.5
    """)
    assert pipeline.stages[0].runtime == StageRuntime(
        num_replicas=2,
        devices="0,1",
        threads=3,
        env={"A": "1", "B": "true", "C": "text"},
        max_batch_size=8,
        batch_wait_ms=2.5,
        timeout_s=30,
        max_retries=0,
        max_restarts=0,
        python=sys.executable,
    )
    assert pipeline.shm_threshold_bytes == pipeline.stages[0].connector.threshold == 0
    assert (pipeline.shm_limit, pipeline.merge_limit) == (3 * 2**29, 64_000_000)
    assert (pipeline.max_queued, pipeline.companion_timeout_s) == (1000, 0.5)


@pytest.mark.parametrize(
    ("written", "devices"),
    [("0", "0"), ("[1, 0]", "1,0"), ("cpu", "cpu"), ("all", None), ("GPU-8f2a-11", "GPU-8f2a-11")],
)
def test_spellings_of_devices(load, written, devices):
    assert load(f"{ONE}    runtime: {{devices: {written}}}").stages[0].runtime.devices == devices


def test_default_names_that_clash_are_made_unique(load):
    pipeline = load("stage_args: [{}, {}, {name: llm_1}, {stage_type: tts}, {name: tts}]")
    assert [s.name for s in pipeline.stages] == ["llm_0", "llm_1_1", "llm_1", "tts_3", "tts"]


def test_stages_sort_by_id_and_follow_the_one_written_before(load):
    pipeline = load("stage_args: [{stage_id: 7}, {stage_id: 2}]")
    assert [(s.stage_id, s.engine_input_source) for s in pipeline.stages] == [(2, (7,)), (7, ())]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("    final_ouput: true", "unknown key 'final_ouput'. Did you mean 'final_output'?"),
        (
            "    runtime: {num_replica: 2}",
            "unknown key 'num_replica'. Did you mean 'num_replicas'?",
        ),
        ("runtime: {shm_limt: 1}", "unknown key 'shm_limt'. Did you mean 'shm_limit'?"),
        ("stages: []", "unknown key 'stages'. Did you mean 'stage_args'?"),
        ("    num_replicas: 2", "unknown key 'num_replicas'. It belongs under a stage's runtime"),
        ("    model: m", "unknown key 'model'. It belongs under a stage's engine_args"),
        ("    runtime: {threads:2}", "unknown key 'threads:2'. Put a space after the colon"),
        ("    connector: tcp", "unknown key 'connector'"),
        ("    final_output: maybe", "final_output must be true or false, not 'maybe'"),
        ("    final_output_type: audo", "'audo' is no output type. Did you mean 'audio'?"),
        ("    stage_id: -1", "stage_id must be a whole number of at least 0, not -1"),
        ("    stage_type: LLM", "'LLM' is not a built-in stage type. Did you mean 'llm'?"),
        ("    stage_type: mine.py", "stage_type must be file.py:Name or package.module:Name"),
        ("    stage_type: gone.py:X", "there is no file 'gone.py' in /"),
        ("    when: mine.py", "when must be file.py:Name"),
        ("    when: len(x) > 3", "when must be file.py:Name"),
        ("    engine_args: [a]", "engine_args must be a mapping"),
        ("    engine_args: {on: 1}", "the key True in engine_args must be text"),
        ("    engine_input_source: [[0]]", "engine_input_source must be a list of stage ids"),
        ("    runtime: {num_replicas: 0}", "num_replicas must be a whole number of at least 1"),
        ("    runtime: {num_replicas: true}", "num_replicas must be a whole number"),
        ("    runtime: {threads: 1.5}", "threads must be a whole number"),
        ("    runtime: {timeout_s: 0}", "timeout_s must be a number of seconds, above 0"),
        ("    runtime: {timeout_s: .nan}", "timeout_s must be a number of seconds"),
        ("    runtime: {batch_wait_ms: 5ms}", "batch_wait_ms must be a number of milliseconds"),
        ("    runtime: {devices: 'cuda:0'}", 'devices must be auto, cpu, or indices such as "0,1"'),
        ("    runtime: {devices: []}", "devices must be auto, cpu"),
        ("    runtime: {env: {A: [1]}}", "A must be text or a number"),
        ("    runtime: {env: {A=1}}", "'A=1' cannot name a variable"),
        ("    runtime: {python: no/such}", "there is no interpreter 'no/such'"),
        ("    runtime: {python: mine.py}", "'mine.py' is not executable"),
        ("runtime: {shm_limit: 2G}", "shm_limit must be a size such as 65536, 64MB or 2GiB"),
        ("runtime: {shm_limit: 1.5}", "shm_limit must be a size"),
        ("runtime: {merge_limit: 0}", "merge_limit must be a size"),
        ("  - 3", "each entry of stage_args must hold `key: value` pairs, not 3"),
        ("  - lm", "'lm' is not a built-in stage type"),
        ("  - name: a", "the name 'a' is taken by the stage at p.yaml:2"),
        ("  - stage_id: 0", "stage_id 0 is taken by the stage at p.yaml:2"),
        ("  - name: '7'", "name must be printable text that is not a number"),
        ('  - name: "a\\e[2J"', "name must be printable text"),
    ],
)
def test_a_wrong_key_or_value_names_its_line(refusal, line, message):
    assert refusal(ONE + line).startswith(f"p.yaml:3: {message}")


@pytest.mark.parametrize("text", ["stage_args: []", "stage_args:", "async_chunk: true"])
def test_no_stages(refusal, text):
    assert "there are no stages" in refusal(text)


def test_a_forgotten_dash(refusal):
    assert "p.yaml:1: stage_args must be a list" in refusal("stage_args:\n  stage_type: llm")


@pytest.mark.parametrize(
    "setting",
    ["timeout_s: 1", "threads: 1", "devices: 0", "env: {A: b}", f"python: {sys.executable}"],
)
def test_inline_stages_refuse_what_needs_a_process(load, refusal, setting):
    key = setting.partition(":")[0]
    text = f"{ONE}    runtime:\n      {setting}\n"
    expected = f"p.yaml:4: {key} needs a worker process, and a runs inline"
    assert refusal(text, inline=True).startswith(expected)
    assert refusal(text, "a.runtime.process=false").startswith(expected)
    assert not load(text, f"a.runtime.{key}=null", inline=True).stages[0].runtime.process


def test_code_and_files_are_found_beside_the_file_first(load, tmp_path):
    home = tmp_path / "elsewhere"
    (home / "weights").mkdir(parents=True)
    for path in (home / "both.py", tmp_path / "both.py", home / "stages.py", home / "notes.txt"):
        path.touch()
    (home / "python").symlink_to(sys.executable)
    (home / "p.yaml").write_text("""
        stage_args:
          - stage_type: both.py:A
            engine_args: {model: weights, vocab_file: notes.txt, cache_dir: absent, text: notes.txt}
            runtime: {python: ./python}
          - stage_type: mine.py:Outer.Inner
            when: stages.wanted
            custom_process_input_func: pkg.mod.reshape
          - stage_type: stages:B
          - stage_type: pkg.mod:C
          - stage_type: tts
    """)
    first, second, third, fourth, fifth = load_pipeline("elsewhere/p.yaml").stages
    assert first.stage_type == CodeRef(text="both.py:A", name="A", file=str(home / "both.py"))
    assert first.engine_args == {
        "model": str(home / "weights"),
        "vocab_file": str(home / "notes.txt"),
        "cache_dir": "absent",
        "text": "notes.txt",
    }
    assert first.runtime.python == str(home / "python")
    assert second.stage_type.file == str(tmp_path / "mine.py")
    assert second.when.file == third.stage_type.file == str(home / "stages.py")
    hook = second.custom_process_input_func
    assert (hook.module, hook.name, fourth.stage_type.module) == ("pkg.mod", "reshape", "pkg.mod")
    assert (fifth.stage_type.module, fifth.stage_type.extra) == (
        "omni_run_stages.speech.tts",
        "piper",
    )


def test_the_reference_page_lists_every_key():
    page = (Path(__file__).parents[2] / "docs/reference/pipeline-file.md").read_text()
    keys = (
        *builder.TOP_KEYS,
        *builder.TOP_RUNTIME_KEYS,
        *builder.STAGE_KEYS,
        *builder.RUNTIME_KEYS,
    )
    assert [key for key in keys if f"`{key}`" not in page] == []
