"""A user's own files and classes are found, and never collide with ours or with each other."""

from functools import partial

import chain_stages
import numpy as np
import pytest
import yaml

from orchestrator import Omni
from support import ROOT, run, stage, values

chain = partial(stage, file=chain_stages.__file__)
backends = pytest.mark.parametrize("backend", ["multi_process", "inline"])

RUN = """
    from orchestrator import Omni
    for path in sys.argv[2:]:
        with Omni(path, worker_backend=sys.argv[1]) as omni:
            print(omni.generate("hi", use_tqdm=False)[0].value)
"""


def write_project(folder, files, *stage_types):
    files = {
        **files,
        "my.yaml": yaml.dump({"stage_args": [{"stage_type": t} for t in stage_types]}),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "my.yaml"


def tagger(tag):
    """A stage that also looks our own stages up, to show that they are still to be had."""
    return f"import omni_run_stages\ndef tag(text):\n    return text + ' {tag}'\n"


@backends
def test_a_users_own_stages_module_is_not_ours(script, tmp_path, backend):
    path = write_project(tmp_path, {"stages.py": tagger("own")}, "stages.py:tag", "stages:tag")
    assert script(RUN, arguments=[backend, path]).finish() == "hi own own\n"


@pytest.mark.parametrize("init", [{"stages/__init__.py": ""}, {}], ids=["package", "namespace"])
def test_a_users_own_stages_package_is_not_ours(tmp_path, monkeypatch, init):
    monkeypatch.syspath_prepend(ROOT)  # As for a script in the checkout, which has a `stages/`.
    files = {"stages/llm.py": "from .words import tag", "stages/words.py": tagger("own"), **init}
    with Omni(write_project(tmp_path, files, "stages.llm:tag", "stages/words.py:tag")) as omni:
        assert values(run(omni, "hi")) == ["hi own own"]


@backends
def test_two_projects_with_files_of_one_name_stay_apart(script, tmp_path, backend):
    paths = [
        write_project(tmp_path / name, {"stages.py": tagger(name)}, "stages.py:tag")
        for name in ("one", "two")
    ]
    assert script(RUN, arguments=[backend, *paths]).finish() == "hi one\nhi two\n"


def test_a_stage_imports_its_neighbours_at_any_time_and_may_share_a_librarys_name(tmp_path):
    source = "import early\ndef tag(text):\n    import late\n    return early.A + text + late.B"
    files = {"my code/json.py": source, "my code/early.py": "A = '<'", "my code/late.py": "B = '>'"}
    with Omni(write_project(tmp_path, files, "my code/json.py:tag")) as omni:
        assert values(run(omni, "hi")) == ["<hi>"]


@backends
def test_a_dataclass_of_the_stage_file_arrives_as_itself(start, backend):
    omni = start(chain("relabel"), chain("relabel"), keywords={"worker_backend": backend})
    made, sent = values(run(omni, ["made", chain_stages.Reading("sent", [1])]))
    assert sent == chain_stages.Reading("SENT", [1])
    assert (type(made), made.label) == (chain_stages.Reading, "MADE")
    assert np.array_equal(made.samples, chain_stages.pattern(100_000, 0))


def test_a_dataclass_reaches_a_caller_that_never_imported_its_file(script, write_pipeline):
    program = script(RUN, arguments=["multi_process", write_pipeline(chain("relabel"))])
    assert program.finish().startswith("Reading(label='hi', samples=array([")


@backends
def test_a_dataclass_of_an_unguarded_script_goes_through_and_comes_back(
    script, write_pipeline, backend
):
    program = script(
        """
        from dataclasses import dataclass
        from orchestrator import Omni
        print("the script runs")

        @dataclass(frozen=True)
        class Note:
            label: str
            parts: tuple

        note = Note("outer", (Note("inner", ()), bytes(100_000)))
        with Omni(sys.argv[1], worker_backend=sys.argv[2]) as omni:
            print(omni.generate(note, use_tqdm=False)[0].value == note)
        """,
        arguments=[write_pipeline(chain("same"), chain("same")), backend],
    )
    assert (program.finish(), program.stderr) == ("the script runs\nTrue\n", "")


def test_a_guarded_script_can_be_its_own_stage_file(script, write_pipeline):
    program = script(
        """
        from dataclasses import dataclass
        from orchestrator import Omni

        @dataclass
        class Note:
            label: str

            def louder(self):
                return Note(self.label.upper())

        def shout(note):
            return note.louder()

        if __name__ == "__main__":
            with Omni(sys.argv[1]) as omni:
                print(omni.generate(Note("hi"), use_tqdm=False)[0].value == Note("HI"))
        """,
        arguments=[write_pipeline({"stage_type": "program.py:shout"})],
    )
    assert program.finish() == "True\n"
