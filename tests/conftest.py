import gc
import os
import signal

import pytest
import yaml

from orchestrator import AsyncOmni, Omni, redaction
from support import STAGES, assert_sound
from support.fixtures import life, script, start_shared  # noqa: F401

# A shell's background job ignores Ctrl-C, and so would every program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports the model libraries. Each later `gc.collect` would walk their objects."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    # A file stays in one process, so a long one that began late would leave the others idle.
    items.sort(key=lambda item: item.get_closest_marker("first") is None)
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing:
        import torch

        if not torch.cuda.is_available():
            for item in needing:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has all that the tests need but a GPU, so there any other skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="module", autouse=True)
def forget_secrets():
    """A process hides every secret that it has met, so one file's would garble another's errors."""
    yield
    redaction._known, redaction._searched_environment = {}, {}


@pytest.fixture
def write_pipeline(tmp_path):
    """Writes a pipeline file. A stage is a dict, or just its type; see `support.stage`."""
    count = 0

    def write(*stages, **top_level):
        nonlocal count
        count += 1
        entries = [{"stage_type": f"{STAGES}:{s}"} if isinstance(s, str) else s for s in stages]
        path = tmp_path / f"pipeline{count}.yaml"
        path.write_text(yaml.safe_dump({"stage_args": entries, **top_level}))
        return str(path)

    return write


def _starter(front, write_pipeline):
    started = []

    def start(*stages, keywords=None, **top_level):
        started.append(front(write_pipeline(*stages, **top_level), **(keywords or {})))
        return started[-1]

    yield start
    try:
        for omni in started:
            assert_sound(omni)
    finally:
        for omni in started:
            omni.close()


@pytest.fixture
def start(write_pipeline):
    """Starts an `Omni` on these stages. Afterwards, checks the scheduler's invariants."""
    yield from _starter(Omni, write_pipeline)


@pytest.fixture
def start_async(write_pipeline):
    yield from _starter(AsyncOmni, write_pipeline)
