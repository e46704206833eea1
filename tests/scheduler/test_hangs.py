"""When the scheduler gives up a worker that stays in its stage's code. No time really passes."""

from math import inf

import pytest

from orchestrator.config.graph import StageRuntime
from orchestrator.scheduler.interface import SessionHandle
from orchestrator.wire import messages as m
from support.scheduler import SMALL, Bench, attempts_of


class Rig(Bench):
    """A pipeline whose last stage has the worker under test."""

    def __init__(
        self, *, timeout_s=None, retries=1, stepped=False, batch=1, streamed=False, **limits
    ):
        runtime = StageRuntime(timeout_s=timeout_s, max_retries=retries)
        last = {"final_output": True, "runtime": runtime}
        stages = (
            [{}, last | {"engine_input_source": (0,), "async_chunk": True}] if streamed else [last]
        )
        super().__init__(*stages, stepped=[0] * stepped, workers=False)
        self.source = self.add_worker(0) if streamed else None
        self.worker = self.add_worker(int(streamed), batch, **limits)

    def wait(self, seconds):
        """As the loop does, wake only when the scheduler has asked for it."""
        end = self.state.now + seconds
        for _ in range(10):
            if (due := self.scheduler.next_deadline()) > end:
                self.scheduler.set_time(end)
                return
            self.scheduler.set_time(max(self.state.now, due))
            self.settle()
        raise AssertionError("the loop would spin")

    def submit(self, *names):
        for name in names:
            self.post(name)
        self.settle()

    def abort(self, name):
        self.scheduler.abort_id(name)
        self.settle()

    def attempt_ids(self, *names):
        return tuple(attempts_of(self.worker)[name] for name in names)

    def say(self, *messages, **fields):
        self.report(self.worker, *messages, **fields)
        self.settle()

    def replaced_after(self, seconds):
        """Whether it lasts for just that long."""
        self.wait(seconds - 0.25)
        early = bool(self.replaced)
        self.wait(0.25)
        return not early and self.replaced == [self.worker]

    def survives(self):
        self.wait(1e6)
        return not self.replaced


@pytest.mark.parametrize(("load_s", "limit"), [(2, 30), (100, 100)])
@pytest.mark.parametrize("kind", [{}, {"batch": 4}, {"batch": 4, "stepped": True}])
@pytest.mark.parametrize("silent", [False, True])
def test_an_aborted_request_may_block_others_for_30_s_or_the_load_time(kind, silent, load_s, limit):
    rig = Rig(load_s=load_s, **kind)
    rig.submit("hangs")
    if not silent:
        rig.say(running=rig.attempt_ids("hangs"))
    rig.wait(500)
    rig.abort("hangs")
    rig.submit("waits")
    assert rig.replaced_after(limit)
    assert rig.errors() == {"hangs": "aborted"} and rig.state.stages[0].queued == 1


def test_a_stuck_worker_is_left_until_something_waits_for_it():
    rig = Rig()
    rig.submit("hangs")
    rig.abort("hangs")
    assert rig.survives() and rig.worker.stuck
    rig.submit("waits")
    rig.wait(0)
    assert rig.replaced == [rig.worker]


def test_a_stuck_worker_that_returns_serves_again():
    rig = Rig()
    rig.submit("slow")
    rig.abort("slow")
    rig.wait(100)
    rig.say(m.Cancelled(*rig.attempt_ids("slow")))
    rig.submit("next")
    assert rig.attempt_ids("next") and rig.survives() and not rig.worker.stuck


@pytest.mark.parametrize("silent", [False, True])
def test_wanted_work_has_no_limit_though_an_aborted_request_lies_behind_it(silent):
    rig = Rig(retries=0 if silent else 1)
    rig.worker.credit = 3
    rig.submit("slow", "aborted", "sent ahead", "queued")
    if not silent:
        rig.say(running=rig.attempt_ids("slow"))
    rig.abort("aborted")
    assert rig.survives()
    rig.say(m.Done(*rig.attempt_ids("slow"), SMALL))
    assert rig.replaced_after(30), "its time counts from when the worker has come to it"


@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize("silent", [False, True])
def test_a_shared_call_is_wanted_until_its_last_request_is_aborted(stepped, silent):
    rig = Rig(batch=2, stepped=stepped, retries=0 if silent else 1)
    rig.submit("a", "b", "c")
    if not silent:
        rig.say(running=rig.attempt_ids("a", "b"))
    rig.abort("a")
    assert rig.survives()
    rig.abort("b")
    assert rig.replaced_after(30)


@pytest.mark.parametrize("kind", [{}, {"batch": 4}, {"batch": 4, "stepped": True}])
@pytest.mark.parametrize("hangs", ["a", "b"])
def test_a_silent_worker_that_may_be_in_an_aborted_request_is_replaced(kind, hangs):
    rig = Rig(**kind)
    rig.worker.credit = 4
    rig.submit("a", "b", "c")
    rig.abort(hangs)
    assert rig.replaced_after(30) and rig.errors() == {hangs: "aborted"}
    rig.worker, rig.replaced = rig.add_worker(0, 4), []
    rig.submit("impatient")
    rig.abort("impatient")
    assert rig.worker.task_count == 1 and rig.survives(), (
        "the others run alone, for as long as it takes"
    )


def test_a_session_is_not_lost_on_the_chance_that_a_silent_worker_is_in_an_aborted_request():
    rig = Rig()
    rig.worker.credit = 2
    rig.scheduler.open_session(SessionHandle(None))
    rig.submit("slow", "aborted")
    rig.abort("aborted")
    assert rig.survives()


@pytest.mark.parametrize(("retries", "limit"), [(1, 1), (0, 30)])
def test_a_reload_hurries_a_worker_only_if_its_other_requests_can_run_again(retries, limit):
    rig = Rig(retries=retries, batch=2)
    rig.submit("aborted", "wanted")
    rig.say(running=rig.attempt_ids("aborted"))
    rig.scheduler.drain_for_restart(rig.worker.worker_id)
    rig.abort("aborted")
    assert rig.replaced_after(limit)


def test_a_worker_that_is_heard_from_is_not_silent():
    rig = Rig()
    rig.worker.credit = 2
    rig.submit("streams", "aborted")
    rig.abort("aborted")
    for _ in range(5):
        rig.wait(20)
        rig.say()
    assert rig.replaced_after(30)


def test_timeout_s_does_not_cut_a_call_short_of_its_own_timeout():
    rig = Rig(timeout_s=5)
    rig.worker.rpcs[1] = "timed"
    rig.say(running=m.RunningHook("save", call=1), call=1)
    assert rig.survives()
    rig.worker.rpcs[1] = "abandoned"
    rig.wait(0)
    assert rig.replaced == [rig.worker]


def test_progress_does_not_excuse_staying_in_an_aborted_request():
    rig = Rig()
    rig.submit("deaf", "waits")
    running = rig.attempt_ids("deaf")
    rig.abort("deaf")
    for step in range(1, 30):
        rig.wait(1)
        rig.say(m.Progress(*running, step, 100), running=running, call=step)
    assert rig.replaced_after(1)


def test_new_work_goes_to_another_replica_and_so_does_not_wait():
    rig = Rig(batch=4, stepped=True)
    rig.submit("hangs")
    rig.abort("hangs")
    other = rig.add_worker(0, 4)
    rig.wait(2)
    rig.submit("a", "b", "c")
    rig.scheduler.open_session(SessionHandle(None))
    rig.settle()
    assert (other.task_count, len(other.sessions)) == (3, 1) and rig.survives()


def test_a_request_that_waits_at_the_source_of_a_stream_waits_for_its_reader():
    rig = Rig(streamed=True)
    rig.submit("hangs")
    [attempt_id] = attempts_of(rig.source).values()
    rig.abort("hangs")
    rig.report(rig.source, m.Cancelled(attempt_id))
    rig.wait(2)
    rig.submit("waits")
    assert rig.replaced_after(28)


def test_a_session_that_waits_for_a_slot_frees_a_stuck_worker():
    rig = Rig()
    rig.submit("hangs")
    rig.abort("hangs")
    rig.wait(2)
    rig.scheduler.open_session(SessionHandle(None))
    rig.settle()
    assert rig.replaced_after(28)


@pytest.mark.parametrize(
    ("timeout_s", "name", "state", "limit"),
    [
        (None, "sleep", "control", 300),
        (None, "train", "wanted", inf),
        (None, "train", "abandoned", 30),
        (None, "close_session", None, 30),
        (5, "close_session", None, 5),
        (5, "wake_up", "control", 5 + 8),
        (5, "train", "wanted", 5 + 8),
        (5, "stop_profile", "control", 300),
    ],
)
def test_the_limit_of_each_kind_of_hook(timeout_s, name, state, limit):
    rig = Rig(timeout_s=timeout_s, load_s=8, hook_s=300)
    if state:
        rig.worker.rpcs[1] = state
    rig.say(running=m.RunningHook(name, call=1 if state else 0), call=1)
    rig.submit("waits")
    assert rig.survives() if limit == inf else rig.replaced_after(limit)
    assert not rig.errors()


def test_a_request_keeps_its_own_error_when_the_probe_after_it_hangs():
    rig = Rig()
    rig.submit("raises")
    failure = m.Failed(*rig.attempt_ids("raises"), "stage_error", "boom")
    rig.say(running=m.RunningHook("probe_device", failures=[failure]))
    assert rig.replaced_after(30) and rig.errors() == {"raises": "stage_error"}


def test_a_batch_whose_probe_hangs_is_not_sent_as_a_batch_again():
    rig = Rig(batch=2)
    rig.submit("a", "b")
    rig.say(running=m.RunningHook("probe_device"))
    assert rig.replaced_after(30)
    successor = rig.add_worker(0, 2)
    rig.settle()
    assert successor.task_count == 1


@pytest.mark.parametrize("end", ["timeout", "death", "silent death"])
def test_the_time_that_is_lost_with_a_worker_is_counted(end):
    rig = Rig(timeout_s=8 if end == "timeout" else None)
    rig.wait(100)
    rig.submit("lost")
    if end != "silent death":
        rig.say(running=rig.attempt_ids("lost"))
    rig.wait(8)
    if end != "timeout":
        rig.kill(rig.worker)
    [stage], [stats] = rig.state.stages, rig.stats
    assert (stage.busy_s, stage.failed_s, *stats.compute) == (8, 8, 8)
