import sys

import pytest

from tools.benchmarks import batch


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")
def test_quick_form_runs_and_resumes():
    rows = batch.run(quick=True)
    assert [(row.unit, "resuming" in row.name) for row in rows] == [
        (unit, resuming) for resuming in (False, True) for unit in ("s", "MiB")
    ]
    assert all(row.ours > 0 for row in rows)
