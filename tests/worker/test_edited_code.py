"""After an edit, a new pipeline runs the new code, and a running one never mixes old and new."""

import os
import signal
import sys

import pytest

from support import run, stage, until, values, workers

INLINE = {"worker_backend": "inline"}


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(folder, own, helper, lazy):
    folder.mkdir(exist_ok=True)
    (folder / "edited_helper.py").write_text(f"WORD = {helper!r}")
    (folder / "edited_lazy.py").write_text(f"WORD = {lazy!r}")
    (folder / "edited_stage.py").write_text(
        "from edited_helper import WORD\n"
        f"def say(_):\n    import edited_lazy\n    return {own!r} + WORD + edited_lazy.WORD"
    )
    return stage("say", folder / "edited_stage.py")


def test_each_new_inline_pipeline_runs_the_files_as_they_are(start, tmp_path):
    for words in ("aaa", "baa", "bba", "bbb"):
        assert values(run(start(write(tmp_path, *words), keywords=INLINE), "x")) == [words]
    module = sys.modules["edited_stage"]
    start(write(tmp_path, *"bbb"), keywords=INLINE)
    assert sys.modules["edited_stage"] is module, "unchanged code was imported again"


def test_an_inline_pipeline_does_not_get_another_projects_helper(start, tmp_path):
    for words in ("ccc", "ddd"):
        assert values(run(start(write(tmp_path / words, *words), keywords=INLINE), "x")) == [words]


@pytest.mark.parametrize(
    ("words", "file"), [("aba", "edited_helper.py"), ("aab", "edited_lazy.py")]
)
def test_a_worker_that_restarts_after_an_edit_is_refused_until_a_reload(
    start, tmp_path, words, file
):
    omni = start(write(tmp_path, *"aaa") | {"runtime": {"max_restarts": 1}})
    assert values(run(omni, "x")) == ["aaa"]
    write(tmp_path, *words)
    failures = []
    omni.on_failure(failures.append)
    os.kill(workers(omni, 0)[0]["pid"], signal.SIGKILL)
    until(lambda: failures)
    [out] = run(omni, "x")
    assert f"{file} has changed since the stage started" in out.error.message
    omni.reload(0)
    assert values(run(omni, "x")) == [words]
