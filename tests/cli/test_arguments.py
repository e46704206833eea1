import os

import pytest

from orchestrator import ConfigError
from orchestrator.cli import flags
from orchestrator.cli.arguments import Parser, parse, take_pipeline


def test_only_the_flags_given_become_keywords():
    assert parse(["voice", "-p", "a"]).keywords == {}
    call = parse(
        [
            *("voice", "a.txt", "--set", "a=1", "b.txt", "-", "--set=b=2", "--init-timeout", "9"),
            *("--cache-config", '{"n": 1}', "--quantization-config", "int8", "--timeout", "2"),
            *("--batch-timeout", "0", "--modalities", "text,audio"),
        ]
    )
    assert (call.model, call.files) == ("voice", ["a.txt", "b.txt", "-"])
    assert (call.timeout, call.modalities) == (2, ["text", "audio"])
    assert call.keywords == {
        "overrides": ["a=1", "b=2"],
        "init_timeout": 9,
        "batch_timeout": 0,
        "cache_config": {"n": 1},
        "quantization_config": "int8",
    }


@pytest.mark.parametrize(
    ("line", "model", "file"),
    [
        ("my.yaml a.txt --model org/m", "org/m", "my.yaml"),
        ("org/m a.txt --stage-configs-path my.yaml", "org/m", "my.yaml"),
        ("a.txt --stage-configs-path my.yaml --model org/m", "org/m", "my.yaml"),
        ("a.txt --stage-configs-path my.yaml", None, "my.yaml"),
        ("a.txt --model org/m", "org/m", None),
    ],
)
def test_ways_to_name_a_pipeline_and_a_model(line, model, file):
    call = parse(line.split())
    assert (call.model, call.keywords.get("stage_configs_path")) == (model, file)
    assert call.files == ["a.txt"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Name a pipeline"),
        ("prompts.txt", "Name a pipeline"),
        ("voice", "no prompts"),
        ("voice -p", "expected one argument"),
        ("voice -p a --over", "no flag --over. Did you mean '--overwrite'"),
        ("voice -p a --dtpye=x", "no flag --dtpye. Did you mean '--dtype'"),
        ("voice -p a --timeout nan", "positive number of seconds"),
        ("voice -p a --cache-config {", "expected JSON"),
        ("voice -p a --overwrite", "needs a folder"),
        ("voice --headless --stage-id 1", "needs --stage-id N and --omni-master-port"),
        ("voice a.txt --headless --stage-id 1 -omp 5", "takes no 'a.txt'"),
        ("voice -p a --devices 0", "--devices needs --headless"),
        ("voice -p a --mermaid", "belongs to check"),
        ("voice -p a --limit 0", "1 or more"),
        ("voice -p a --limit 1 --num-prompts 2", "Give one of them"),
        ("voice -p a -omp 65536", "from 0 to 65535"),
        ("new", "one folder"),
        ("new a --overwrite", "no flags"),
        ("check voice -o out", "takes no '--output'"),
        ("list voice", "takes no arguments"),
    ],
)
def test_wrong_calls(line, message):
    with pytest.raises(ConfigError, match=message):
        parse(line.split())


def test_a_headless_stage_and_its_master():
    line = "voice --headless --stage-id 0 --stage-id 2 -oma 127.0.0.1 -omp 5 --devices 0,1"
    call = parse(line.split())
    assert (call.command, call.model, call.devices) == ("headless", "voice", "0,1")
    assert call.keywords == {
        "stage_id": [0, 2],
        "omni_master_address": "127.0.0.1",
        "omni_master_port": 5,
    }


def test_vllm_omnis_spellings():
    line = "voice --txt-prompts a --num-prompts 3 --output-dir o --log-stats --static-lora-scale .5"
    call = parse(line.split())
    assert (call.txt_prompts, call.limit, call.output) == (["a"], 3, "o")
    assert call.keywords == {"log_stats": os.path.join("o", "stats"), "lora_scale": 0.5}
    call = parse(["voice", "--log-stats", "-p", "a", "--num-prompts", "2"])
    assert (call.texts, call.keywords) == (["a", "a"], {"log_stats": True})


def test_a_command_takes_the_pipelines_flags_and_leaves_its_own():
    parser = Parser({"own": [("--port", "N", "a port", {})], **flags.PIPELINE}, "pipelines")
    given = parser.read(["a.yaml", "--dtype", "half", "b.yaml", "--port", "1"])
    words = given.pop("words")
    assert take_pipeline(words, given) == ("a.yaml", {"dtype": "half"})
    assert (words, given) == (["b.yaml"], {"port": "1"})
