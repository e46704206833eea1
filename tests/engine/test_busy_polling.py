"""The loop polls before it sleeps only where that takes no core from a stage."""

from types import SimpleNamespace

import pytest

from orchestrator.engine import busy_polling as spinning
from orchestrator.scheduler.scheduler import Scheduler


@pytest.mark.parametrize(
    ("in_flight", "seconds", "threads", "spins"),
    [
        (1, [0.0001, 0.001], 1, True),
        (0, [0.0001, 0.001], 1, False),
        (2, [0.0001, 0.001], 1, False),
        (1, [0.0001, 0.1], 1, False),
        (1, [0.0001, 0.0], 1, False),
        (1, [0.0001], 4, False),
    ],
    ids=["lone and quick", "idle", "two requests", "a slow stage", "unmeasured", "no spare core"],
)
def test_when_the_loop_spins(monkeypatch, in_flight, seconds, threads, spins):
    monkeypatch.setattr(spinning, "usable_cores", lambda: 4)
    stages = [SimpleNamespace(workers=[SimpleNamespace(task_s=each)]) for each in seconds]
    scheduler = Scheduler.__new__(Scheduler)
    scheduler._state = SimpleNamespace(requests=dict.fromkeys(range(in_flight)), stages=stages)
    scheduler._submitted = 9
    placement = SimpleNamespace(workers=[SimpleNamespace(threads=threads)])
    assert spinning.SpinPolicy(scheduler, placement).should_spin() is spins
