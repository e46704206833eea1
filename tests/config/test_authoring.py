"""`omni-run new`, `omni-run schema` and `check --mermaid`."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml
from jsonschema import Draft7Validator

from orchestrator import ConfigError
from orchestrator.cli.describe import schema
from orchestrator.cli.mermaid import flowchart
from orchestrator.cli.new import new
from orchestrator.config.builder.pipeline import RUNTIME_KEYS, STAGE_KEYS, TOP_RUNTIME_KEYS
from orchestrator.config.catalog import bundled_files
from support import ROOT


def shell(script, folder):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def validator():
    document = json.loads(schema())
    Draft7Validator.check_schema(document)
    return Draft7Validator(document)


def test_a_new_folder_works_by_the_commands_that_are_printed(tmp_path):
    said = shell("omni-run new './-my first/$(pipe)'", tmp_path)
    printed = shell(said.partition("Try\n")[2] + "omni-run check pipeline.yaml --mermaid", tmp_path)
    assert "HELLO WORLD!\nWHY IS THE SKY BLUE!\n" in printed and "2 passed" in printed
    assert printed.endswith('  s0 --> s1\n  s1 --> out1(["text"])\n')

    folder = tmp_path / "-my first/$(pipe)"
    text = (folder / "pipeline.yaml").read_text()
    named = re.match(r"# yaml-language-server: \$schema=(.*)", text)[1]
    Draft7Validator(json.loads((folder / named).read_text())).validate(yaml.safe_load(text))


def test_new_replaces_nothing_and_leaves_nothing_half_made(tmp_path):
    (tmp_path / "steps.py").write_text("mine")
    with pytest.raises(ConfigError, match=r"already has steps\.py\. Nothing was written"):
        new(tmp_path)
    with pytest.raises(ConfigError, match="It is a file"):
        new(tmp_path / "steps.py")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("steps.py", "mine")]


def test_the_flowchart_shows_joins_manners_and_sizes(load):
    text = """
        stage_args:
          - {name: split, stage_type: "mine.py:split"}
          - {name: each, stage_type: "mine.py:A", for_each: true, when: "mine.py:wanted",
             runtime: {num_replicas: 3, group_size: 2}}
          - {name: end, stage_type: tts, engine_input_source: [0, each], final_output_type: audio}
    """
    assert flowchart(load(text, "0.async_chunk=false")).splitlines() == [
        "flowchart LR",
        '  prompt(["prompt"])',
        '  s0["0 split<br>mine.py:split"]',
        '  s1["1 each<br>mine.py:A<br>3 replicas, 2 ranks"]',
        '  s2["2 end<br>tts"]',
        "  prompt --> s0",
        '  s0 -.->|"for each item, when wanted"| s1',
        "  s0 --> s2",
        "  s1 --> s2",
        '  s2 --> out2(["audio"])',
    ]


def test_a_name_stays_text_in_the_flowchart(load):
    name = '"] click s0 <b>`*x*`</b> _y_ #35; %%{init}%% é'
    (line,) = re.findall(r'^  s0\["0 (.*)<br>llm"\]$', flowchart(load(named(name))), re.MULTILINE)
    assert re.fullmatch(r"(#\d+;|[^\W_]|[ /])*", line)
    assert re.sub(r"#(\d+);", lambda found: chr(int(found[1])), line) == name


def named(name):
    return yaml.safe_dump({"stage_args": [{"name": name}]})


def test_the_schema_accepts_the_bundled_pipelines_and_those_of_the_manual(validator):
    texts = [path.read_text(encoding="utf-8") for path in bundled_files().values()]
    for page in (ROOT / "docs").rglob("*.md"):
        blocks = re.findall(r"```yaml\n(# \S+\.yaml\n.*?)```", page.read_text("utf-8"), re.DOTALL)
        texts += blocks
    assert len(texts) > len(bundled_files())
    for text in texts:
        validator.validate(yaml.safe_load(text))


VALUES = (None, True, -1, 0, 2, 2.5, "2", "2GiB", "text", "mine.py:f", [], [0], {}, {"a": 1})
# Whether these are right depends on the rest of the graph, or on what files there are.
JUDGED_BY_THE_LOADER = {
    "stage_id": [0],
    "name": ["2"],
    "final_output": [False, 0],
    "engine_input_source": [-1, 2, "2", "2GiB", "text", "mine.py:f"],
    "prompt_expand_func": ["mine.py:f"],
    "cfg_kv_collect_func": ["mine.py:f"],
    "python": ["2", "2GiB", "text", "mine.py:f"],
}


@pytest.mark.parametrize(
    ("home", "key"),
    [
        *(("stage", key) for key in STAGE_KEYS),
        *(("runtime", key) for key in RUNTIME_KEYS),
        *(("top", key) for key in TOP_RUNTIME_KEYS),
    ],
)
def test_the_schema_and_the_loader_agree_on_each_key(validator, load, home, key):
    for value in VALUES:
        if repr(value) in map(repr, JUDGED_BY_THE_LOADER.get(key, ())):
            continue
        stage = {"stage_type": "mine.py:A", "runtime": {}}
        document = {"stage_args": [{}, stage], "runtime": {}}
        {"stage": stage, "runtime": stage["runtime"], "top": document["runtime"]}[home][key] = value
        try:
            loads = bool(load(json.dumps(document)))
        except ConfigError:
            loads = False
        # The loader also reads 0 as false, which an editor need not encourage.
        assert validator.is_valid(document) == loads or (value == 0 and loads), value


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("stage_args: [{runtime: {threads: '${oc.env:N}', devices: 'GPU-a, 1'}}]", True),
        ("stage_args: [{engine_args: '${stage_args[1].engine_args}', name: '???'}]", True),
        ("{stage_args: [{is_comprehension: true}], modes: [], runtime: {enabled: true}}", True),
        ("stage_args: [{output_connectors: {to_stage_1: mine}}]", True),
        ("{stage_args: [{}], connectors: {a: {name: 'x.py:A', extra: {b: 1}}}}", True),
        ("{stage_args: [{}], connectors: [{name: YuanrongConnector}]}", True),
        ("{stage_args: [{}], edges: [{from: 0, to: 1, window_size: -1}]}", True),
        ("stages: []", False),
        ("stage_args: []", False),
        ("stage_args: [{stage_typ: llm}]", False),
        ("stage_args: [{stage_type: lmm}]", False),
        ("stage_args: [asr, 'mine.py:A']", True),
        ("stage_args: [lmm]", False),
        ("stage_args: [{runtime: {replicas: 2}}]", False),
        ("stage_args: [{runtime: {devices: 'cuda:0'}}]", False),
        ("stage_args: [{output_connectors: {from_stage_1: mine}}]", False),
        ("{stage_args: [{}], connectors: {a: {name: Shared}}}", False),
        ("{stage_args: [{}], edges: [{from: 0}]}", False),
    ],
)
def test_the_schema_on_other_forms(validator, text, valid):
    assert validator.is_valid(yaml.safe_load(text)) == valid
