"""`omni-run new`: writes a small working pipeline, with its stages and tests, to start from."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from orchestrator.cli.console import table
from orchestrator.cli.describe import schema
from orchestrator.errors import ConfigError

_PIPELINE = """\
# yaml-language-server: $schema=./pipeline.schema.json
stage_args:
  - name: tidy
    stage_type: steps.py:tidy

  - name: shout                     # It reads the stage before it.
    stage_type: steps.py:Shout
    engine_args: {suffix: "!"}      # For its constructor.
    default_sampling_params: {times: 1}
    runtime: {num_replicas: 1}
    final_output: true
    final_output_type: text
"""

_STEPS = '''\
"""The stages of pipeline.yaml. Each runs in a process of its own."""

from orchestrator import InvalidRequest, Stage


def tidy(text):
    """The simplest stage is a function of its input. A generator streams."""
    return " ".join(text.split())


class Shout(Stage):
    def __init__(self, suffix="!"):
        """Runs once in each worker: load a model here."""
        self.suffix = suffix

    def process(self, request):
        if not request.input:
            raise InvalidRequest("there is nothing to shout")  # Fails this request alone.
        return request.input.upper() + self.suffix * request.params.get("times", 1)
'''

_TESTS = """\
from pathlib import Path

from orchestrator import Omni
from orchestrator.testing import run_stage
from steps import Shout


def test_a_stage_alone():
    good, bad = run_stage(Shout(suffix="?"), ["hello", ""], params={"times": 2})
    assert good.value == "HELLO??"
    assert bad.error.code == "invalid_request"


def test_the_whole_pipeline():
    with Omni(Path(__file__).with_name("pipeline.yaml")) as omni:
        (out,) = omni.generate("  hello   world ", use_tqdm=False)
    assert out.value == "HELLO WORLD!"
"""


def new(folder: str | os.PathLike[str]) -> str:
    """Write the files, and return what to tell the user. No file is ever replaced."""
    folder = Path(folder)
    files = {
        "pipeline.yaml": (_PIPELINE, "the graph"),
        "steps.py": (_STEPS, "its stages"),
        "test_steps.py": (_TESTS, "their tests"),
        "prompts.txt": ("hello world\nwhy is the sky blue\n", "one prompt a line"),
        "pipeline.schema.json": (schema() + "\n", "completion and checks in an editor"),
    }
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise ConfigError(
            f"{str(folder)!r} already has {', '.join(taken)}. Nothing was written. "
            "Name another folder."
        )
    _write(folder, {name: text for name, (text, _) in files.items()})
    place = os.path.join(os.curdir, folder) if str(folder).startswith("-") else str(folder)
    commands = ("omni-run check pipeline.yaml", "omni-run pipeline.yaml prompts.txt", "pytest")
    steps = "\n  ".join([f"cd {shlex.quote(place)}", *commands])
    listing = table([(name, purpose) for name, (_, purpose) in files.items()])
    return f"Wrote in {folder}\n{listing}\n\nTry\n  {steps}"


def _write(folder: Path, texts: dict[str, str]) -> None:
    """Write all the files or none, so that the same command can be given again."""
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            with (folder / name).open("x", encoding="utf-8") as file:
                written.append(folder / name)
                file.write(text)
    except OSError as error:
        for path in written:
            path.unlink()
        reason = "It is a file" if os.path.isfile(folder) else error.strerror
        raise ConfigError(f"Cannot write in {str(folder)!r}. {reason}.") from None
