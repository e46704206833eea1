"""From parallel arguments to `group_size`."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from orchestrator import ConfigError
from orchestrator.config.arguments import bind, check_stage_arguments
from orchestrator.config.graph import StageTraits

TEXT = """
    stage_args:
      - {name: writer, stage_type: llm}
      - {name: painter, stage_type: diffusion}
      - {name: mine, stage_type: "mine.py:Mine"}
"""
OWN = "stage_args: [{stage_type: 'mine.py:A'}, {stage_type: 'mine.py:B'}]"
PLAIN = StageTraits(arguments=("model",))
SPLITS = StageTraits(arguments=("model", "parallel_config"))
CFG = {"cfg_parallel_size": 2}


@dataclass
class Theirs:
    tensor_parallel_size: int = 1
    cfg_parallel_size: int = 1
    sequence_parallel_size: int | None = None
    hsdp_shard_size: int = -1
    added_later: str = "tile"


def sizes(pipeline):
    return [stage.runtime.group_size for stage in pipeline.stages]


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ("runtime.group_size=3", 3),
        ("engine_args.tensor_parallel_size='2'", 2),
        ("engine_args.parallel_config={ulysses_degree: 2, ring_degree: 3}", 6),
        ("engine_args.parallel_config={ulysses_degree: 2, sequence_parallel_size: 2}", 2),
        ("engine_args={tensor_parallel_size: 2, parallel_config: {cfg_parallel_size: 2}}", 4),
        ("engine_args={tensor_parallel_size: 2, parallel_config: {tensor_parallel_size: 2}}", 2),
        ("""engine_args.parallel_config='{"cfg_parallel_size": 2}'""", 2),
    ],
)
def test_degrees_multiply(load, keys, size):
    assert sizes(load(TEXT, f"mine.{keys}")) == [1, 1, size]


@pytest.mark.parametrize(
    "config",
    [
        CFG,
        '{"cfg_parallel_size": 2}',
        Theirs(cfg_parallel_size=2),
        SimpleNamespace(cfg_parallel_size=2, ring_degree=1, world_size=2),
    ],
)
def test_a_keyword_in_any_form_splits_the_parallel_stage_alone(load, config):
    pipeline = load(TEXT, keywords={"parallel_config": config})
    assert sizes(pipeline) == [1, 2, 1]
    bound = bind(pipeline, {0: PLAIN, 1: SPLITS, 2: StageTraits(any_argument=True)})
    assert [stage.engine_args for stage in bound.stages] == [{}, {"parallel_config": CFG}, {}]


def test_a_keyword_splits_the_only_stage_of_ones_own(load):
    assert sizes(load(TEXT, "painter.stage_type=tts", keywords={"parallel_config": CFG})) == [
        1,
        1,
        2,
    ]


def test_among_several_of_ones_own_the_refusal_has_a_cure_that_works(load):
    traits, keywords = {0: PLAIN, 1: SPLITS}, {"parallel_config": CFG}
    with pytest.raises(ConfigError, match=r"Use --set B\.runtime\.group_size=2\."):
        bind(load(OWN, keywords=keywords), traits)
    assert sizes(bind(load(OWN, "B.runtime.group_size=2", keywords=keywords), traits)) == [1, 2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("writer.runtime.group_size=2", "but stage 0 (writer) cannot be split"),
        ("writer.engine_args.tensor_parallel_size=2", "tensor_parallel_size asks for a group of 2"),
        ("writer.engine_args.pipeline_parallel_size=2", "cannot be split"),
        ("mine.runtime={group_size: 2, process: false}", "runs inline"),
        ("mine.runtime.group_size=5000", "may have 1024 at most"),
        ("mine.engine_args.tensor_parallel_size=0", "a whole number of at least 1"),
        ("mine.engine_args.parallel_config=2", "parallel_config must be a mapping"),
        ("mine.engine_args.parallel_config=cfg", "parallel_config must be a mapping"),
        ("mine.engine_args.parallel_config.cfg_size=2", "Did you mean 'cfg_parallel_size'?"),
        (
            "mine.engine_args.parallel_config={ring_degree: 2, sequence_parallel_size: 4}",
            "must be ulysses_degree times ring_degree, 2",
        ),
        (
            "2.engine_args={tensor_parallel_size: 2, parallel_config: {tensor_parallel_size: 4}}",
            "is 4 here and 2 beside it",
        ),
    ],
)
def test_refusals(refusal, override, message):
    text = refusal(TEXT, override)
    assert text.startswith(f"--set {override}: ") and message in text


def test_a_group_size_that_disagrees_is_refused(refusal):
    message = refusal(TEXT, "painter.runtime.group_size=1", keywords={"parallel_config": CFG})
    assert "group_size is 1, but the parallel_config of stage 1 (painter) asks for 2" in message


def test_the_inline_backend_refuses_a_group(refusal):
    assert "runs inline" in refusal(TEXT, inline=True, keywords={"parallel_config": CFG})


def test_a_degree_that_no_constructor_takes_is_refused_and_one_of_1_is_listed(load):
    traits = {0: PLAIN, 1: SPLITS, 2: PLAIN}
    with pytest.raises(ConfigError, match=r"\(mine\) cannot be split by tensor_parallel_size"):
        bind(load(TEXT, "mine.engine_args.tensor_parallel_size=2"), traits)
    with pytest.raises(ConfigError, match="No stage of p can be split by tensor_parallel_size"):
        bind(load(TEXT, keywords={"tensor_parallel_size": 2}), traits)
    (notice,) = bind(load(TEXT, "*.engine_args.tensor_parallel_size=1"), traits).notices
    assert notice.endswith("no effect here: tensor_parallel_size.")


def test_arguments_for_a_reload(load, tmp_path):
    pipeline = load(TEXT, "painter.engine_args.parallel_config.cfg_parallel_size=2")
    (tmp_path / "tuned").mkdir()

    def check(**arguments):
        return check_stage_arguments(pipeline, 1, SPLITS, arguments)

    assert check(model="tuned") == check(model=tmp_path / "tuned") == {"model": f"{tmp_path}/tuned"}
    assert check(model="org/name") == {"model": "org/name"}
    with pytest.raises(ConfigError, match=r"\(painter\) takes no 'modle'\. Did you mean 'model'"):
        check(modle="x")
    with pytest.raises(ConfigError, match="A reload keeps its group"):
        check(parallel_config={"ring_degree": 4})
