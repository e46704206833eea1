from concurrent.futures import ThreadPoolExecutor

import pytest

from support import STAGE_FOLDER, log, run, stage, until, values
from support.cluster import APART

STAGES = STAGE_FOLDER / "cluster_stages.py"


def loader(name, devices, folder):
    arguments = {"folder": str(folder), "name": name}
    return stage("Loader", STAGES, name=name, engine_args=arguments, runtime={"devices": devices})


def test_stages_that_share_a_gpu_load_in_turn_and_never_wait_for_each_other(
    start, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,4")
    devices = {"one": "0,1", "two": "1,0", "three": "1", "alone": "2"}
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(start, *(loader(*each, tmp_path) for each in devices.items()))
        try:
            until(lambda: "begins alone" in log(tmp_path) and len(log(tmp_path)) >= 2)
        finally:
            (tmp_path / "open").touch()
        omni = starting.result()
    events = [line.split() for line in log(tmp_path) if "alone" not in line]
    assert [what for what, _ in events] == ["begins", "ends"] * 3
    assert values(run(omni, {"prompt": []})) == [["2,3", "3,2", "3", "4"]]


def test_a_headless_worker_uses_its_own_hosts_devices(write_pipeline, master, headless, tmp_path):
    (tmp_path / "open").touch()
    pipeline = write_pipeline("same", loader("far", "7", tmp_path))
    port, starting = master(pipeline)
    headless(pipeline, 1, port, "--devices", "1", env={"CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"})
    assert values(run(starting.result(), {"prompt": []})) == [["GPU-bb"]]


@pytest.mark.gpu
@pytest.mark.parametrize("env", [{}, APART], ids=["shared memory", "tcp"])
def test_a_cuda_tensor_arrives_on_its_readers_device(write_pipeline, master, headless, env):
    import torch

    last = torch.cuda.device_count() - 1
    readers = [
        stage("where", STAGES, name=name, engine_input_source=[0], final_output=True, runtime=own)
        for name, own in (("gpu", {"devices": str(last)}), ("cpu", {"devices": "cpu"}))
    ]
    pipeline = write_pipeline(stage("on_cuda", STAGES, runtime={"devices": "0"}), *readers)
    port, starting = master(pipeline, stage_id=[0, 2], init_timeout=120)
    headless(pipeline, 1, port, env=env)
    uuid, total = str(torch.cuda.get_device_properties(last).uuid), 2**20 * (2**20 - 1) // 2
    assert values(run(starting.result(), 2**20)) == [(uuid, total), ("cpu", total)]
