"""A headless worker must have the code and the input files that its master has."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import OmniError
from orchestrator.wire.modules import SHIPPED
from support import run, values

FILES = {
    "toys.py": "import helper\ndef say(_, **files):\n    import lazy\n    return helper.X + lazy.X",
    "helper.py": "X = 'a'",
    "lazy.py": "X = 'b'",
    "words.txt": "",
    "calls.txt": "",
    "p.yaml": "stage_args:\n- stage_type: toys.py:say\n"
    "  engine_args: {words_file: words.txt, log_file: calls.txt}",
}


def test_a_worker_with_another_file_is_refused_and_the_master_waits_for_a_right_one(
    master, headless, tmp_path, caplog
):
    def copy_with_another(file):
        folder = shutil.copytree(ours, tmp_path / f"other-{file}")
        (folder / file).write_text(FILES[file] + "\nX = 'stale'")
        return str(folder / "p.yaml")

    (ours := tmp_path / "ours").mkdir()
    for name, text in FILES.items():
        (ours / name).write_text(text)
    port, starting = master(str(ours / "p.yaml"), stage_id=[], init_timeout=120)
    for file in ("toys.py", "helper.py", "words.txt"):
        worker = headless(copy_with_another(file), 0, port)
        assert worker.status() == 2 and f"its {file} differs" in worker.said
        assert f"its {file} differs" in caplog.text

    # This one imports its odd file only during a request, whose answer must then not be used.
    late = headless(copy_with_another("lazy.py"), 0, port)
    omni = starting.result()
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(run, omni, "x")
        assert late.status() == 2 and "its lazy.py differs" in late.said
        headless(copy_with_another("calls.txt"), 0, port)
        assert values(answer.result()) == ["ab"]


def test_a_reload_that_shipped_code_cannot_follow_is_refused_before_anything_stops(
    master, headless, tmp_path
):
    (ours := tmp_path / "ours").mkdir()
    for name, text in FILES.items():
        (ours / name).write_text(text)
    shipped = shutil.copytree(ours, tmp_path / SHIPPED / "ours")  # As on a node of Ray's.
    port, starting = master(str(ours / "p.yaml"), stage_id=[], init_timeout=20)
    headless(str(shipped / "p.yaml"), 0, port)
    omni = starting.result()
    (ours / "helper.py").write_text("X = 'edited'")
    with pytest.raises(OmniError, match=r"helper\.py has changed since it was sent"):
        omni.reload(0)
    assert values(run(omni, "x")) == ["ab"]
    (ours / "helper.py").write_text(FILES["helper.py"])
    omni.reload(0)
    assert values(run(omni, "x")) == ["ab"]
