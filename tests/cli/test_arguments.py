import pytest

from orchestrator import ConfigError
from orchestrator.cli.arguments import parse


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
        ("voice --headless --stage-id 1", "--headless is not supported yet"),
        ("serve voice --port 1", "serve is not supported yet"),
        ("check voice -o out", "takes no '--output'"),
        ("list voice", "takes no arguments"),
    ],
)
def test_wrong_calls(line, message):
    with pytest.raises(ConfigError, match=message):
        parse(line.split())
