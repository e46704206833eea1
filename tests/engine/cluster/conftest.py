from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from orchestrator import Omni
from support import assert_sound, until
from support.cluster import NEAR, TOKEN, Headless, announced_port, make_host


@pytest.fixture(autouse=True)
def secret(monkeypatch, tmp_path):
    monkeypatch.setenv("OMNI_RUN_TOKEN", TOKEN)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def headless(tmp_path):
    """Starts `omni-run PIPELINE --headless`."""
    with ExitStack() as started:
        yield lambda *args, **kwargs: started.enter_context(
            closing(Headless(tmp_path, *args, **kwargs))
        )


@pytest.fixture
def master(caplog):
    """Starts a master that waits for some stage. Returns its port, and a future of its `Omni`."""
    futures = []

    def start(pipeline, **keywords):
        caplog.clear()
        keywords = {"omni_master_port": 0, "stage_id": 0, "init_timeout": 30, **keywords}
        futures.append(threads.submit(Omni, pipeline, **keywords))
        until(lambda: "--headless" in caplog.text or (futures[-1].done() and futures[-1].result()))
        return announced_port(caplog), futures[-1]

    with ThreadPoolExecutor() as threads:
        yield start
    for future in futures:
        if future.exception() is None:
            with future.result() as omni:
                assert_sound(omni)


@pytest.fixture
def hosts():
    """Two hosts joined by veth, which share no memory. The test is on the first's network."""
    with (
        closing(make_host("master", NEAR, "nft")) as near,
        closing(make_host("worker", "10.77.0.2")) as far,
    ):
        near.link(far)
        with near.visited():
            yield near, far
