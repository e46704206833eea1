"""The examples of the README and the manual work, and their links lead somewhere.

Each page runs in a scratch folder that has the checkout's `stage_configs/`:
- A block whose first line is a comment that holds only a file name is written to that file. Each
  such YAML file must pass `omni-run check`.
- The other `python` blocks run as one script.
- Then the lines of `sh` blocks that start with `omni-run` run, and must exit with 0.
"""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import pytest
import yaml

from orchestrator.config.catalog import stage_types
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# ([\w./-]+\.\w+) *\n")
COMMAND = re.compile(r"^(?:\.venv/bin/)?(omni-run(?: .*)?)$", re.MULTILINE)
PIPELINE = re.compile(r"""Omni\(\s*(?:model=)?["']([^"']+)|^omni-run (?:check )?(\w\S*)""", re.M)
LINK = re.compile(r"\]\(([^)\s]+)")


@dataclass
class Examples:
    files: dict[str, str] = field(default_factory=dict)
    script: str = ""
    commands: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, text):
        found = cls()
        for block in FENCE.finditer(text):
            language, body = block[2], textwrap.dedent(block[3])
            if name := FILE_NAME.match(body):
                assert name[1] not in found.files, f"{name[1]} is written twice"
                found.files[name[1]] = body
            elif language == "python":
                # Padded, so that a traceback's line numbers are the page's.
                padding = text.count("\n", 0, block.start(3)) - found.script.count("\n")
                found.script += "\n" * padding + body
            elif language == "sh":
                found.commands += COMMAND.findall(body.replace("\\\n", ""))
        return found

    @property
    def pipelines(self):
        return [name for name in self.files if name.endswith((".yaml", ".yml"))]

    @property
    def needs_models(self):
        code = "\n".join([self.script, *self.commands, *self.files.values()])
        named = {in_python or in_shell for in_python, in_shell in PIPELINE.findall(code)}
        return bool(named - {"list", *self.pipelines}) or any(
            entry.get("stage_type", "llm") in stage_types()
            for name in self.pipelines
            for entry in yaml.safe_load(self.files[name])["stage_args"]
        )

    def run(self, folder):
        shutil.copytree(ROOT / "stage_configs", folder / "stage_configs")
        for name, text in {**self.files, "the_page.py": self.script}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        checks = [f"omni-run check {name}" for name in self.pipelines]
        checks = [check for check in checks if check not in self.commands]
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        for command in [*checks, "python the_page.py", *self.commands]:
            done = subprocess.run(
                ["bash", "-o", "pipefail", "-c", command],
                cwd=folder,
                env={**os.environ, "PATH": path},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"


def pages_with_examples():
    for page in PAGES:
        if (examples := Examples.of(page.read_text(encoding="utf-8"))) != Examples():
            marks = [pytest.mark.models] if examples.needs_models else []
            yield pytest.param(examples, id=page.name, marks=marks)


@pytest.mark.parametrize("examples", list(pages_with_examples()))
def test_the_examples_run(examples, tmp_path):
    examples.run(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        "```python\nsize = 1\n```\n- In a list:\n  ```python\n  assert size == 2\n  ```\n",
        "```sh\nexit 0\n.venv/bin/omni-run list \\\n  --no-such-flag\n```\n",
        "```yaml\n# wrong.yaml\nstage_arg: []\n```\n",
    ],
    ids=["python", "sh", "yaml"],
)
def test_a_broken_example_is_noticed(page, tmp_path):
    with pytest.raises(AssertionError, match=r"line 6|no-such-flag|stage_arg"):
        Examples.of(page).run(tmp_path)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.strip().lower()).replace(" ", "-") for each in headings}


def resolves(page, link):
    path, _, anchor = unquote(link).partition("#")
    target = Path(page.parent, path) if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [x for x in links if not re.match(r"\w+:", x) and not resolves(page, x)] == []
