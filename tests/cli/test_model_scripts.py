"""Model code that was written as a script of its own runs as a stage."""

from pathlib import Path

import pytest

from support.cli import omni_run

MODEL = """
import argparse

parser = argparse.ArgumentParser()
parser.add_argument("--size", default="small")
parser.add_argument("files", nargs="*")
at_import = parser.parse_args()

def describe(text):
    return f"{at_import.size} {parser.parse_args().files}"
"""


@pytest.mark.parametrize("runtime", ["{}", "{process: false}"], ids=["worker", "inline"])
def test_argparse_sees_no_arguments(runtime):
    Path("model.py").write_text(MODEL)
    Path("my.yaml").write_text(
        f"stage_args: [{{stage_type: 'model.py:describe', runtime: {runtime}}}]"
    )
    assert omni_run("my.yaml", "-p", "a").stdout == "small []\n"
