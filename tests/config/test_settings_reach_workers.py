"""From the file to real worker processes."""

import pytest

from orchestrator import ConfigError, Omni

# A user's own `stages.py` must not be mistaken for the built-in stages.
CODE = """
import os

def describe(text, greeting, mark="."):
    names = ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "MINE")
    return {"text": f"{greeting} {text}{mark}", "env": [os.environ.get(name) for name in names]}
"""
TEXT = """
stage_args:
  - stage_type: stages:describe
    engine_args:
      greeting: ${oc.env:GREETING}
    runtime: {threads: 3, devices: "2", env: {MINE: 1}}
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("GREETING", "Hello")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,4,5")
    (tmp_path / "stages.py").write_text(CODE)
    (tmp_path / "p.yaml").write_text(TEXT)
    return tmp_path / "p.yaml"


def test_arguments_threads_devices_and_environment_arrive(file):
    with Omni(file, overrides=["describe.runtime.env.MINE=2"], mark="!") as omni:
        (out,) = omni.generate("${oc.env:HOME}", use_tqdm=False)
    assert out.value == {"text": "Hello ${oc.env:HOME}!", "env": ["3", "4", "2"]}


@pytest.mark.parametrize(
    ("edit", "keywords", "message"),
    [
        (("greeting:", "greting:"), {}, r"p\.yaml:5: .* 'greting'\. Did you mean 'greeting'\?"),
        (("threads", "thread"), {}, r"p\.yaml:6: unknown key 'thread'"),
        (("", ""), {"marc": "!"}, r"takes 'marc'\. Did you mean 'mark'\?"),
    ],
)
def test_a_typo_is_refused_by_name(file, edit, keywords, message):
    file.write_text(TEXT.replace(*edit))
    with pytest.raises(ConfigError, match=message):
        Omni(file, **keywords)


def test_the_device_is_set_before_anything_is_imported(file):
    """The module reads the variable as it is imported, as CUDA would."""
    (file.parent / "early.py").write_text(
        "import os\nSEEN = os.environ['CUDA_VISIBLE_DEVICES']\ndef seen(text): return SEEN"
    )
    file.write_text(
        "stage_args:\n"
        + "".join(
            f"  - {{stage_type: 'early.py:seen', final_output: true, runtime: {{devices: {d}}}}}\n"
            for d in ("1", "GPU-8f6e2c1a-77", "auto")
        )
    )
    with Omni(file) as omni:
        seen = [out.value for out in omni.generate("x", use_tqdm=False)]
    assert seen == ["3", "GPU-8f6e2c1a-77", "2"]
    with pytest.raises(ConfigError, match="asks for device 4, but the last visible one is 3"):
        Omni(file, overrides=["0.runtime.devices=4"])
