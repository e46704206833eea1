"""What `load_pipeline` makes of its first argument, and of its other arguments."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from orchestrator import ConfigError
from orchestrator.config import catalog
from orchestrator.config.load import load_pipeline

pytestmark = pytest.mark.usefixtures("load")


@pytest.mark.parametrize("name", catalog.bundled_files())
def test_every_bundled_pipeline_loads_and_has_a_summary(name):
    pipeline = load_pipeline(name)
    assert (pipeline.name, pipeline.notices) == (name, ())
    assert len(catalog.bundled_pipelines()[name].split()) > 3


def test_the_catalog_describes_each_stage_type():
    assert "Piper" in catalog.stage_types()["tts"]
    assert all(catalog.stage_types().values())


def test_a_bundled_name_wins_over_an_output_folder_of_that_name():
    Path("voice").mkdir()
    assert [stage.name for stage in load_pipeline("voice").stages] == ["writer", "tts"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vioce", "There is no pipeline 'vioce'. Did you mean the bundled pipeline 'voice'?"),
        ("Voice", "Did you mean the bundled pipeline 'voice'?"),
        ("voice.yaml", "no pipeline file 'voice.yaml'. Did you mean the bundled pipeline 'voice'?"),
        ("stories.yaml", "There is no pipeline file 'stories.yaml'. Did you mean 'stories.yml'?"),
        ("./stories", "There is no file or folder './stories'. Did you mean 'stories.yml'?"),
        ("a/b/c", "There is no file or folder 'a/b/c'."),
        (Path("voice"), "There is no file or folder 'voice'."),
        (None, "Name a pipeline file, a model, or one of: "),
        ("", "model must be a name or a path, not ''."),
        (3, "model must be a name or a path"),
        (len, "write Omni([stage])"),
    ],
)
def test_a_name_that_is_nothing(name, message):
    Path("stories.yml").touch()
    with pytest.raises(ConfigError) as caught:
        load_pipeline(name)
    assert message in str(caught.value)


def test_an_unreadable_file():
    with pytest.raises(ConfigError, match=r"^Cannot read \.: Is a directory"):
        load_pipeline(stage_configs_path=".")


def test_a_model_beside_a_file_becomes_a_keyword():
    Path("weights").mkdir()
    keywords = {"dtype": object()}
    pipeline = load_pipeline("org/name", stage_configs_path="voice", keywords=keywords)
    assert pipeline.keywords == {"model": "org/name", "dtype": keywords["dtype"]}
    assert list(keywords) == ["dtype"]
    local = load_pipeline(Path("weights"), stage_configs_path="voice")
    assert local.keywords == {"model": os.path.abspath("weights")}
    with pytest.raises(ConfigError, match="are both pipelines"):
        load_pipeline("other.yaml", stage_configs_path="voice")


def test_arguments_cap_the_wait_and_replace_the_threshold(load, refusal):
    text = """
        stage_args: [{runtime: {batch_wait_ms: 500}}, {runtime: {batch_wait_ms: 5}}, {}]
        runtime: {shm_threshold_bytes: 1KiB}
    """
    pipeline = load(text, batch_timeout=0.1, shm_threshold_bytes=0)
    assert [stage.runtime.batch_wait_ms for stage in pipeline.stages] == [100, 5, 0]
    assert [stage.connector.threshold for stage in pipeline.stages] == [0, 0, 0]
    assert "batch_timeout must be a number of seconds" in refusal(text, batch_timeout=-1)
    assert "shm_threshold_bytes must be a size" in refusal(text, shm_threshold_bytes=-1)


@pytest.mark.models
def test_a_model_folder_gets_a_default_pipeline_that_takes_overrides():
    Path("weights").mkdir()
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    Path("weights/config.json").write_text(json.dumps(config))
    (stage,) = load_pipeline("weights", overrides=["*.runtime.num_replicas=2"]).stages
    assert (stage.stage_type.text, stage.runtime.num_replicas) == ("llm", 2)
    assert stage.engine_args["model"] == os.path.abspath("weights")


def run_without_the_models_extra(name):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["huggingface_hub", "transformers", "diffusers"]))
from orchestrator.config.load import ConfigError, load_pipeline
try:
    load_pipeline({name!r})
except ConfigError as error:
    print(error)
"""
    return subprocess.check_output([sys.executable, "-c", script], text=True)


def test_a_bare_model_without_the_extra_gives_the_install_command():
    assert "pip install 'omni-run[models]'" in run_without_the_models_extra("org/name")


def test_a_forgotten_suffix_is_pointed_out():
    Path("stories.yaml").touch()
    assert "Did you mean 'stories.yaml'?" in run_without_the_models_extra("stories")
