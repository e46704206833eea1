"""What a worker or a rank does because it is a process of its own. None of this needs torch."""

import gc
import platform
import signal

import pytest

from orchestrator.config.graph import CodeRef
from orchestrator.wire.messages import Assign
from orchestrator.worker.group import protocol
from orchestrator.worker.group.rank_process import RankProcess
from support import PATIENCE_S, stage, until

MODEL_AT_IMPORT = """
import weakref
from orchestrator import Stage

class Model:
    def __init__(self):
        self.itself = self

models = [Model()]
seen = weakref.ref(models[0])

class Sleeper(Stage):
    def process(self, request): ...
    def sleep(self, level): models.clear()
    def has_model(self): return seen() is not None
"""


@pytest.mark.parametrize("busy", [False, True])
def test_a_rank_ends_by_itself_when_rank_0_has_gone(tmp_path, busy):
    (file := tmp_path / "slow.py").write_text(
        "import pathlib, time\npathlib.Path(__file__).with_name('busy').touch()\ntime.sleep(600)"
    )
    child = RankProcess(1, 2, {}, {"label": "orphan"})
    with child.process as process:
        try:
            assert process.stdout.readline() == protocol.GREETING
            if busy:
                code = CodeRef(text="x", name="x", file=str(file))
                protocol.write([child.commands], Assign(code, {}, None))
                until((tmp_path / "busy").exists)
            child.commands.close()
            assert process.wait(PATIENCE_S) == -signal.SIGTERM
        finally:
            process.kill()


def test_imports_are_kept_from_the_collector_but_sleep_still_frees_them(start, tmp_path):
    (file := tmp_path / "at_import.py").write_text(MODEL_AT_IMPORT)
    frozen_here = gc.get_freeze_count()
    omni = start(stage("Sleeper", file), stage("Sleeper", file, runtime={"process": False}))
    state = omni.collective_rpc(lambda _: (gc.isenabled(), gc.get_freeze_count()))
    assert state[0][0][0] and state[0][0][1] > 1000
    assert state[1][0][0] and state[1][0][1] <= frozen_here  # Frozen objects can still be freed.
    omni.sleep(2)
    assert omni.collective_rpc("has_model") == [[False], [False]]


LITTERING = """
import sys, types
import psutil
from orchestrator import Stage

sys.modules["torch"] = torch = types.ModuleType("torch")  # Cheaper than the real one.
torch.cuda = types.SimpleNamespace(is_initialized=bool)

class Litterer(Stage):
    def __init__(self):
        self.kept = []
        self.wake_up([])

    def wake_up(self, tags):
        blocks = [b"x" * 50_000 for _ in range(2000)]
        self.kept.append(blocks[::100] + blocks[-1:])  # So the heap can't simply shrink.
        self.peak = psutil.Process().memory_info().rss

    def process(self, request): ...
    def given_back(self): return self.peak - psutil.Process().memory_info().rss
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has malloc_trim")
def test_what_loading_and_waking_leave_behind_is_given_back(start, tmp_path):
    (file := tmp_path / "littering.py").write_text(LITTERING)
    omni = start(stage("Litterer", file))
    assert omni.collective_rpc("given_back")[0][0] > 70e6
    omni.sleep()
    omni.wake_up()
    assert omni.collective_rpc("given_back")[0][0] > 70e6
