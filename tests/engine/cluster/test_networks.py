"""A master and a worker on hosts of their own, and what the network between them can do."""

import logging
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from orchestrator import Omni
from orchestrator.wire.cluster import HEARTBEAT_INTERVAL_S, HEARTBEAT_TIMEOUT_S
from support import log, run, scripted, stage, until, until_idle, values, workers
from support.cluster import NEAR, impatient


@pytest.fixture
def apart(hosts, master, headless, caplog):
    """Starts a pipeline whose stage 1 is on the other host."""

    def start(pipeline, *flags, **keywords):
        caplog.set_level(logging.INFO, "omni_run")
        port, starting = master(pipeline, omni_master_address=NEAR, init_timeout=120, **keywords)
        headless(pipeline, 1, port, "-oma", NEAR, *flags, prefix=hosts[1].prefix)
        omni = starting.result()
        assert "on worker has joined; large payloads go by tcp" in caplog.text
        return omni

    return start


@pytest.fixture
def chain(apart, write_pipeline, tmp_path):
    stages = ["same", scripted("Scripted", tmp_path), scripted("Scripted", tmp_path, tag="after")]
    stages[2]["name"] = "last"
    return apart(write_pipeline(*stages), stage_id=[0, 2])


@contextmanager
def partition(host, ports=None):
    """Silently drops what comes and goes, or only on some of the host's ports."""
    rules = "add table inet cut\n"
    for hook, side in (("input", "dport"), ("output", "sport")):
        which = f"tcp {side} {{ {', '.join(map(str, ports))} }}" if ports else ""
        rules += f"add chain inet cut {hook} {{ type filter hook {hook} priority 0; }}\n"
        rules += f"add rule inet cut {hook} {which} counter drop\n"
    host.run(f"echo '{rules}' | nft -f -")
    try:
        yield
        assert host.run("nft list table inet cut").count("packets 0 ") < 2, "nothing was cut"
    finally:
        host.run("nft delete table inet cut")


def under_way(omni, threads, folder, count=60):
    """Returns once half of the requests have been through, and the next is in the far stage."""
    prompts = [{"prompt": np.full(20_000 * (n % 3), n), "name": n} for n in range(count)]
    prompts[count // 2]["do"] = "gate open"
    future = threads.submit(run, omni, prompts)
    until(lambda: f"do {count // 2}" in log(folder))

    def check():
        for out, prompt in zip(future.result(), prompts, strict=True):
            assert np.array_equal(out.value, prompt["prompt"])
        after = [line for line in log(folder) if line.startswith("after")]
        assert sorted(after) == sorted(f"after {n}" for n in range(count))
        until_idle(omni)
        assert omni.status()["master"]["dropped"] == 0

    return check


@pytest.mark.models
def test_voice_gives_what_it_gives_locally(local_voice, apart, monkeypatch):
    settings, prompt, (text, sound) = local_voice
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    omni = apart("voice", *(x for each in settings for x in ("--set", each)), overrides=settings)
    said, heard = values(run(omni, prompt))
    assert said == text and len(sound.samples) > sound.sample_rate / 2
    assert heard.sample_rate == sound.sample_rate and np.array_equal(heard.samples, sound.samples)


@pytest.fixture
def local_voice():
    """It also fetches the models, which the hosts can't."""
    settings = [
        f"tts.default_sampling_params.{name}=0" for name in ("noise_scale", "noise_w_scale")
    ]
    settings += ["writer.default_sampling_params.max_tokens=12", "*.runtime.threads=1"]
    with Omni("voice", overrides=settings) as omni:
        return settings, "Why is the sky blue?", values(run(omni, "Why is the sky blue?"))


def test_a_64_mib_tensor_arrives_equal(apart, write_pipeline):
    import torch

    omni = apart(write_pipeline("same", stage("same", name="far")))
    bits = torch.randint(0, 2**14, (2**12, 2**13), dtype=torch.int16)
    [out] = run(omni, {"prompt": (tensor := bits.view(torch.bfloat16))})
    assert tensor.nbytes == 2**26 and out.value.dtype == tensor.dtype
    assert torch.equal(out.value, tensor)


def test_a_partition_that_heals_loses_and_doubles_nothing(chain, hosts, tmp_path):
    with ThreadPoolExecutor() as threads:
        check = under_way(chain, threads, tmp_path)
        with partition(hosts[1]), impatient():
            (tmp_path / "open").touch()  # So its answers are on their way when the link heals.
            until(lambda: workers(chain, 1)[0]["state"] == "dead", "the master to notice")
        check()
    assert [each["restarts"] for each in workers(chain, 1)] == [1]


def test_a_short_partition_costs_only_time(chain, hosts, tmp_path):
    with ThreadPoolExecutor() as threads:
        check = under_way(chain, threads, tmp_path)
        with partition(hosts[1]):
            (tmp_path / "open").touch()
            time.sleep(2 * HEARTBEAT_INTERVAL_S)  # The length of the fault.
        check()
    assert [each["restarts"] for each in workers(chain, 1)] == [0]
    assert log(tmp_path).count("do 30") == 1


@pytest.mark.slow
def test_a_worker_whose_data_connections_alone_are_cut_is_replaced(chain, hosts, tmp_path):
    far, pid = hosts[1], workers(chain, 1)[0]["pid"]
    lines = far.run(f"ss -Htnp | grep pid={pid},").splitlines()
    ports = [line.split()[3].rpartition(":")[2] for line in lines]
    assert len(ports) == 3
    with ThreadPoolExecutor() as threads:
        check = under_way(chain, threads, tmp_path)
        with partition(far, ports):
            (tmp_path / "open").touch()
            check()
    assert [each["restarts"] for each in workers(chain, 1)] == [1]


@pytest.mark.slow
def test_a_large_transfer_on_a_slow_link_delays_neither_heartbeats_nor_an_abort(
    apart, hosts, write_pipeline, tmp_path
):
    steps = stage("Steps", engine_args={"folder": str(tmp_path)}, runtime={"max_batch_size": 4})
    omni = apart(write_pipeline("same", steps))
    near, far = hosts
    try:
        near.run(f"tc qdisc add dev {far.name} root tbf rate 8mbit burst 32k latency 50ms")
    except subprocess.CalledProcessError:
        pytest.skip("needs the kernel's tbf queue")

    def arrived():
        return int(far.run(f"grep {near.name}: /proc/net/dev").split()[1])

    size = 2**23  # Longer on its way than a host may be silent.
    assert size / 1e6 > 1.5 * HEARTBEAT_TIMEOUT_S
    with ThreadPoolExecutor() as threads:
        endless = omni.stream({"prompt": "x", "endless": True})
        first = next(endless)
        large = threads.submit(run, omni, {"prompt": "y", "load": np.ones(size, np.uint8)})
        until(lambda: arrived() > 2**19)
        omni.abort(first.request_id)
        until(lambda: "steps aborted" in log(tmp_path))
        assert arrived() < size / 2 and list(endless)[-1].error.code == "aborted"
        assert values(large.result()) == ["y"] and arrived() > size
    assert [each["restarts"] for each in workers(omni, 1)] == [0]
