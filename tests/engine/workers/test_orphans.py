"""However the orchestrator ends, its workers and their children follow, and leave no file."""

import os
import signal
from contextlib import suppress
from functools import partial

import chain_stages
import pytest

from support import gone, linux_only, stage

chain = partial(stage, file=chain_stages.__file__)

WORKING = """
    import numpy
    from orchestrator import Omni
    omni = Omni(sys.argv[1])
    omni.generate({"prompt": sys.argv[2], "ballast": numpy.ones(1_000_000)}, use_tqdm=False)
"""


@pytest.fixture
def pipeline(write_pipeline, life):
    def write(runtime=None, **orders):
        arguments = {"folder": life.folder, **orders}
        return write_pipeline(
            chain("same"), chain("Lifelike", engine_args=arguments, runtime=runtime)
        )

    return write


@pytest.mark.parametrize(
    ("when", "how"),
    [
        ("loading", "sleep"),
        ("loading", "gil"),
        ("working", "gil"),
        ("working", "deaf"),
        ("working", "children"),
    ],
)
def test_kill_9_takes_the_workers_and_their_children_along(script, pipeline, life, when, how):
    path = pipeline(init=how) if when == "loading" else pipeline()
    shared_before = set(os.listdir("/dev/shm"))
    program = script(WORKING, arguments=[path, how])
    life.until_busy()
    family = program.descendants()
    assert life.pids() <= family
    assert list(program.temporary.iterdir()), "the sockets are elsewhere, so this shows nothing"
    program.process.kill()
    program.until_clean(family)
    assert not [name for name in set(os.listdir("/dev/shm")) - shared_before if "omni" in name]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=["TERM", "HUP"])
def test_a_signal_to_the_whole_job_lets_the_stage_close(script, pipeline, life, number):
    default = "signal.signal(signal.SIGHUP, signal.SIG_DFL)"
    program = script(default, WORKING, arguments=[pipeline(), "sleep"])
    life.until_busy()
    family = program.descendants()
    os.killpg(program.process.pid, number)
    program.finish(status=-number)
    program.until_clean(family)
    assert life.steps()[-1] == "close"
    assert program.stderr == ""


def test_sigterm_to_every_process_at_once_as_a_service_manager_sends_it(script, pipeline, life):
    program = script(WORKING, arguments=[pipeline(), "children"])
    life.until_busy()
    family = program.descendants()
    program.process.terminate()
    for pid in family:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    program.until_clean(family)


def test_a_worker_that_is_killed_takes_its_children_along(script, pipeline, life):
    program = script(WORKING, arguments=[pipeline(runtime={"max_retries": 0}), "children"])
    life.until_busy()
    family = program.descendants()
    (worker,) = life.pids()
    os.kill(worker, signal.SIGKILL)
    program.finish()
    program.until_clean(family)


def test_kill_9_as_soon_as_a_worker_exists(script, pipeline):
    program = script(
        """
        import psutil, threading
        from orchestrator import Omni

        def watch():
            while len(children := psutil.Process().children()) < 3:  # With the reaper.
                time.sleep(0.001)
            print(*(child.pid for child in children))
            os.kill(os.getpid(), signal.SIGKILL)

        threading.Thread(target=watch).start()
        omni = Omni(sys.argv[1])
        """,
        arguments=[pipeline()],
    )
    pids = list(map(int, program.finish(status=-signal.SIGKILL).split()))
    assert len(pids) == 3
    program.until_clean(pids)


@linux_only
def test_a_fork_that_outlives_the_caller_does_not_keep_the_workers(script, pipeline):
    program = script(
        """
        from orchestrator import Omni
        omni = Omni(sys.argv[1])
        if fork := os.fork():
            print(fork, "forked")
        time.sleep(3600)
        """,
        arguments=[pipeline()],
    )
    program.until_printed("forked")
    fork = int(program.stdout.split()[0])
    family = program.descendants() - {fork}
    program.process.kill()
    program.until_clean(family)
    assert not gone(fork)


@linux_only
def test_a_fork_cannot_use_or_close_its_parents_engine(script, pipeline):
    program = script(
        """
        from orchestrator import EngineDeadError, Omni
        omni = Omni(sys.argv[1])
        if os.fork() == 0:
            try:
                omni.generate("from the fork", use_tqdm=False)
            except EngineDeadError as error:
                print(error)
            omni.close()
            with Omni(sys.argv[1]) as own:
                print(own.generate("its own", use_tqdm=False)[0].value)
            sys.exit()
        assert os.wait()[1] == 0
        print(omni.generate("the parent's", use_tqdm=False)[0].value)
        print([each["workers"][0]["restarts"] for each in omni.status()["stages"]])
        """,
        arguments=[pipeline()],
    )
    refusal, *rest = program.finish().splitlines()
    assert "fork" in refusal
    assert rest == ["its own", "the parent's", "[0, 0]"]
