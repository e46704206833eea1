"""An engine ends cleanly on close, collection and exit, and Ctrl-C ends only a call."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import chain_stages
import psutil
import pytest

from orchestrator import EngineDeadError, Omni, StartupError
from support import ROOT, gone, run, stage, until, values, workers

chain = partial(stage, file=chain_stages.__file__)

STRICT = {"PYTHONDEVMODE": "1", "PYTHONWARNINGS": "error"}  # `-X dev -W error`, for workers too.
ENDINGS = {
    "falls off the end": "",
    "sys.exit": "sys.exit()",
    "a half-read generator": """
        outputs = omni.generate(iter(lambda: "x", None), py_generator=True, use_tqdm=False)
        next(outputs)
    """,
    "a call on a daemon thread": """
        import threading
        call = lambda: omni.generate("until cancelled", use_tqdm=False)
        threading.Thread(target=call, daemon=True).start()
        while not os.path.exists("busy"):
            time.sleep(0.002)
    """,
}


@pytest.fixture
def pipeline(write_pipeline, life):
    def write(**orders):
        return write_pipeline(chain("Lifelike", engine_args={"folder": life.folder, **orders}))

    return write


@pytest.mark.parametrize(
    ("ending", "backend"),
    [*((ending, "multi_process") for ending in ENDINGS), ("a half-read generator", "inline")],
)
def test_a_script_with_no_guard_and_no_close_exits_quietly(script, pipeline, life, ending, backend):
    program = script(
        """
        from orchestrator import Omni
        omni = Omni(sys.argv[1], worker_backend=sys.argv[2])
        print(omni.generate("done", use_tqdm=False)[0].value)
        sys.stdin.read()
        """,
        ENDINGS[ending],
        arguments=[pipeline(), backend],
        env=STRICT,
    )
    program.until_printed("done")
    family = program.descendants()
    assert program.finish() == "done\n"
    assert program.stderr == ""
    assert all(map(gone, family))
    assert list(program.temporary.iterdir()) == []
    assert life.steps().count("close") == 1


def test_an_uncaught_exception_shows_its_own_traceback_alone(script, pipeline, life):
    program = script(
        """
        from orchestrator import Omni
        for out in Omni(sys.argv[1]).generate(["a"] * 500, py_generator=True, use_tqdm=False):
            raise KeyError("the user's own")
        """,
        arguments=[pipeline()],
        env=STRICT,
    )
    program.finish(status=1)
    assert program.stderr.count("Traceback") == 1
    assert program.stderr.endswith('KeyError: "the user\'s own"\n')
    assert life.steps()[-1] == "close"


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_dropped_engine_stops_its_workers(pipeline, life, in_a_cycle):
    holder = [Omni(pipeline())]
    (out,) = run(holder[0], "kept")
    if in_a_cycle:
        holder.append(holder)
    del holder
    if in_a_cycle:
        gc.collect()
    until(lambda: all(map(gone, life.pids())), "the worker to end")
    assert life.steps() == ["init", "warmup", "process", "close"]
    assert out.value == "kept"


def test_a_generator_keeps_its_engine_alive(pipeline, life):
    outputs = run(Omni(pipeline()), ["a", "b"], py_generator=True)
    gc.collect()
    assert values(outputs) == ["a", "b"]
    until(lambda: all(map(gone, life.pids())), "the worker to end")


def test_an_engine_outlives_the_thread_that_made_it(pipeline):
    with ThreadPoolExecutor(1) as pool:
        omni = pool.submit(Omni, pipeline()).result()
    with omni:
        assert values(run(omni, "a")) == ["a"]
        assert workers(omni, 0)[0]["restarts"] == 0


def test_a_closed_engine_says_so_and_closes_once(pipeline, life):
    with Omni(pipeline()) as omni:
        unstarted = run(omni, "late", py_generator=True)
    assert all(map(gone, life.pids()))
    omni.close()
    assert life.steps() == ["init", "warmup", "close"]
    calls = [partial(run, omni, "a"), lambda: list(omni.stream("a")), partial(list, unstarted)]
    for call in (*calls, omni.check_health):
        with pytest.raises(EngineDeadError, match="closed"):
            call()
    assert workers(omni, 0)[0]["state"] == "dead"


@pytest.mark.parametrize("how", ["until cancelled", "children"])
def test_close_ends_a_call_on_another_thread(pipeline, life, how):
    with ThreadPoolExecutor(1) as pool, Omni(pipeline()) as omni:
        call = pool.submit(run, omni, [how, "waiting"])
        life.until_busy()
        worker = psutil.Process(workers(omni, 0)[0]["pid"])
        family = [worker, *worker.children(recursive=True)]
    assert values(call.result()) == ["aborted", "aborted"]
    until(lambda: all(gone(process.pid) for process in family), "the worker's family to end")
    assert life.steps()[-1] == "close"


@pytest.mark.slow
@pytest.mark.parametrize("orders", [{"close": "gil"}, {"close": "children"}], ids=str)
def test_a_stage_that_never_finishes_closing_is_killed_with_its_children(pipeline, life, orders):
    omni = Omni(pipeline(**orders))
    worker = psutil.Process(workers(omni, 0)[0]["pid"])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(omni.close)
        life.until_busy()
        family = [worker, *worker.children(recursive=True)]
    try:
        until(lambda: all(gone(process.pid) for process in family), "the worker's family to end")
    finally:
        for process in filter(psutil.Process.is_running, family):
            process.kill()


def test_a_close_that_raises_is_shown_and_a_thread_left_running_is_no_obstacle(
    pipeline, life, capfd
):
    Omni(pipeline(init="thread", close="raise")).close()
    assert "no luck in close" in capfd.readouterr().err
    assert all(map(gone, life.pids()))


@pytest.mark.parametrize("backend", ["multi_process", "inline"])
def test_many_engines_leave_no_descriptor_thread_mapping_or_child(pipeline, backend):
    me, good, bad = psutil.Process(), pipeline(), pipeline(init="raise")
    still_held = []

    def use_one():
        with Omni(good, worker_backend=backend) as omni:
            still_held.extend((omni, run(omni, [chain_stages.pattern(1_000_000, 0)])))
        with pytest.raises(StartupError) as caught:
            Omni(bad, worker_backend=backend)
        still_held.append(caught.value)

    def held():
        gc.collect()
        mappings = sum("omni-run" in each.path for each in me.memory_maps(grouped=False))
        return me.num_fds(), me.num_threads(), threading.active_count(), mappings, me.children()

    use_one()
    before = held()
    for _ in range(4):
        use_one()
    until(
        lambda: all(now <= then for now, then in zip(held(), before, strict=True)),
        f"{held()} to go back to {before}",
    )


def test_ctrl_c_in_the_constructor_stops_the_workers(script, pipeline, life):
    program = script(
        """
        import psutil
        from orchestrator import Omni
        try:
            Omni(sys.argv[1])
        except KeyboardInterrupt:
            print("interrupted", psutil.Process().children(), os.listdir(os.environ["TMPDIR"]))
        print(Omni(sys.argv[2]).generate("works", use_tqdm=False)[0].value)
        """,
        arguments=[pipeline(init="children"), pipeline()],
    )
    life.until_busy()
    family = program.descendants()
    os.killpg(program.process.pid, signal.SIGINT)
    assert program.finish() == "interrupted [] []\nworks\n"
    program.until_clean(family)
    assert program.stderr == ""


@pytest.mark.parametrize(
    "call",
    [
        'omni.generate(["until cancelled", "never run"], use_tqdm=False)',
        'list(omni.stream("until cancelled"))',
    ],
    ids=["generate", "stream"],
)
def test_ctrl_c_aborts_the_call_and_leaves_the_engine_working(script, pipeline, life, call):
    program = script(
        f"""
        from orchestrator import Omni
        omni = Omni(sys.argv[1])
        try:
            {call}
        except KeyboardInterrupt:
            print("interrupted")
        print(omni.generate("works", use_tqdm=False)[0].value, omni.status()["in_flight"])
        """,
        arguments=[pipeline()],
        env=STRICT,
    )
    life.until_busy()
    os.killpg(program.process.pid, signal.SIGINT)
    assert program.finish() == "interrupted\nworks 0\n"
    assert program.stderr == ""
    assert life.steps() == ["init", "warmup", "process", "process", "close"]


def test_ctrl_c_at_any_moment_loses_no_request_or_slot(script, write_pipeline):
    program = script(
        """
        import itertools, random
        import numpy
        from orchestrator import Omni
        from support import run, until_idle

        def interrupt(number, frame):
            raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        omni, moments, array = Omni(sys.argv[1]), random.Random(0), numpy.arange(20_000)
        run(omni, array)
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.0001, 0.004))
                run(omni, itertools.islice(itertools.cycle([array, "text"]), 200))
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
        print([(out.value == array).all() for out in run(omni, [array] * 50)] == [True] * 50)
        until_idle(omni)
        """,
        arguments=[write_pipeline(chain("same"), chain("same"))],
        env={"PYTHONPATH": str(ROOT / "tests")},
    )
    program.until_printed("True")
    assert program.stderr == ""
    program.finish()
