from orchestrator.scheduler import hangs
from support import STAGE_FOLDER, gone, run, stage, values, workers
from support.cluster import APART


def test_a_worker_that_hangs_with_the_gil_on_another_host_is_replaced(
    write_pipeline, master, headless, tmp_path, monkeypatch
):
    monkeypatch.setattr(hangs, "ABANDONED_S", 0.3)
    arguments = {"folder": str(tmp_path), "gil": True}
    far = stage("Hangs", STAGE_FOLDER / "hang_stages.py", engine_args=arguments)
    pipeline = write_pipeline(stage("same", runtime={"process": False}), far)
    port, starting = master(pipeline)
    headless(pipeline, 1, port, env=APART)
    omni = starting.result()
    first = workers(omni, 1)[0]["pid"]

    (order := tmp_path / "hang-forever").touch()
    while order.exists():
        assert values(run(omni, "forever", timeout=0.3)) == ["timeout"]
    [second] = values(run(omni, "next"))
    assert gone(first)

    (tmp_path / "hang-probe_device").touch()
    assert values(run(omni, "raise")) == ["stage_error"]
    assert values(run(omni, "next")) == [workers(omni, 1)[0]["pid"]] and gone(second)
