"""A stage's time counts whether or not it gave a result."""

import pytest

from support import STAGE_FOLDER, engine_parts, run, stage, until, values

STAGES = STAGE_FOLDER / "hang_stages.py"
FAILING = "went to requests that failed"


def figures_of(omni):
    metrics = omni.metrics()
    assert metrics["bottleneck"]["stage_id"] == 1, metrics["bottleneck"]
    return metrics["stages"][1], metrics["bottleneck"]["text"]


@pytest.mark.parametrize(
    ("kind", "how", "runtime", "code"),
    [
        ("SlowToFail", "raise", {}, "stage_error"),
        ("SlowToFailInStep", "raise", {}, "stage_error"),
        ("SlowToFail", "hang", {"timeout_s": 0.3}, "timeout"),
        ("SlowToFailInStep", "exit", {"max_retries": 0}, "worker_died"),
        ("slow_to_fail", "exit", {"max_retries": 0}, "worker_died"),
    ],
)
def test_a_stage_that_spends_its_time_failing_is_the_bottleneck(start, kind, how, runtime, code):
    omni = start("same", stage(kind, STAGES, runtime=runtime))
    assert values(run(omni, [how] * 3)) == [code] * 3
    figures, text = figures_of(omni)
    assert figures["visits"] == 3 and figures["compute_ms"]["mean"] > 150
    assert figures["busy_s"] > 0.45 and figures["failed_s"] > 0.45 and FAILING in text


def test_work_on_an_aborted_request_counts_while_it_runs_and_after(start, tmp_path):
    hangs = stage("Hangs", STAGES, engine_args={"folder": str(tmp_path)})
    omni = start("same", hangs, keywords={"trace": tmp_path / "trace.json"})
    (tmp_path / "hang-a").touch()
    assert values(run(omni, "a", timeout=1)) == ["timeout"]
    figures, text = figures_of(omni)
    assert figures["busy_s"] > 0.5 and "has given no result" in text
    (tmp_path / "release").touch()
    until(lambda: omni.metrics()["stages"][1]["visits"])
    figures, text = figures_of(omni)
    assert figures["compute_ms"]["max"] > 500 and FAILING in text
    assert not engine_parts(omni).recorder._timeline._stops, "the timeline would keep it for ever"
