"""What a worker must say in one report, because the scheduler acts on each as it comes."""

import numpy
import pytest

from orchestrator.scheduler.scheduler import Scheduler
from orchestrator.wire import messages as m
from orchestrator.worker.runners.outbox import Outbox
from support import STAGE_FOLDER, run, stage, until, values

FUNCTIONS = STAGE_FOLDER / "function_stages.py"
FOURS = stage("Fours", FUNCTIONS, runtime={"process": False})


@pytest.fixture
def reports(monkeypatch):
    """The kinds of message in each report of an inline stage, whose watchdog never wakes."""
    heard, report = [], Scheduler.on_report

    def listen(scheduler, said):
        if kinds := [type(each) for each in said.messages if type(each) is not m.SlotRelease]:
            heard.append(kinds)
        return report(scheduler, said)

    monkeypatch.setattr(Scheduler, "on_report", listen)
    monkeypatch.setattr(Outbox, "_wake_watchdog", lambda outbox: None)
    return heard


def test_a_batch_of_large_inputs_is_answered_as_one(reports, start):
    """Otherwise the next stage's batch is cut short, and this one seems to take no time."""
    omni = start(FOURS)
    assert values(run(omni, [numpy.zeros(2**21, numpy.uint8)] * 4)) == [4] * 4
    assert reports == [[m.Done] * 4]


def test_the_failure_of_a_large_input_comes_with_the_news_of_a_lost_device(reports, start):
    """Otherwise the next request is sent to a worker that is about to end."""
    omni = start(FOURS)
    assert values(run(omni, numpy.ones(2**21, numpy.uint8))) == ["stage_error"]
    assert reports == [[m.Failed, m.WorkerFault]]
    until(lambda: omni.metrics()["stages"][0]["restarts"])
