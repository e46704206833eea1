"""The core's own tests, again without what macOS and Windows lack."""

import os
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.first

CORE = (
    "tests/wire/test_values_in_transit.py",
    "tests/connectors/test_isolation.py",
    "tests/engine/workers/test_orphans.py::test_kill_9_takes_the_workers_and_their_children_along",
    "tests/worker/test_steps.py",
    "tests/engine/control/test_rpc.py",
)


def in_a_bare_system(*arguments):
    path = [
        str(ROOT / "tests" / "support" / "bare_system"),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, check=False)


def test_the_bare_system_really_lacks_them():
    code = "__name__ = 'orchestrator.probe'; import os; os.memfd_create"
    assert "not on every system" in in_a_bare_system("-c", code).stderr


@pytest.mark.slow
def test_the_core_works_there():
    done = in_a_bare_system(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not models", *CORE
    )
    assert done.returncode == 0, done.stdout[-4000:]
