"""A stopped orchestrator, as after Ctrl-Z, reads what has arrived before it judges a deadline."""

import time

import psutil
import pytest

from support import log, scripted, until

LIMIT_S = 3
PROGRAM = """
    from orchestrator import Omni
    with Omni(sys.argv[1]) as omni:
        prompt, timeout = {"prompt": "a", "do": "gate open"}, float(sys.argv[2])
        (output,) = omni.generate(prompt, use_tqdm=False, timeout=timeout)
        print(output.value, output.error, omni.status()["stages"][0]["workers"][0]["restarts"])
"""


@pytest.mark.parametrize("whose", ["stage", "request"])
def test_an_answer_that_came_in_time_is_no_timeout(script, write_pipeline, tmp_path, whose):
    runtime = {"timeout_s": LIMIT_S} if whose == "stage" else {}
    pipeline = write_pipeline(scripted("Scripted", tmp_path, runtime=runtime))
    program = script(PROGRAM, arguments=[pipeline, LIMIT_S if whose == "request" else 1000])
    until(lambda: log(tmp_path), "the stage to begin")
    deadline = time.monotonic() + LIMIT_S
    orchestrator = psutil.Process(program.process.pid)
    orchestrator.suspend()
    until(lambda: orchestrator.status() == psutil.STATUS_STOPPED, "the orchestrator to stop")
    (tmp_path / "open").touch()
    until(lambda: time.monotonic() > deadline + 1, "the deadline to lie well behind")
    orchestrator.resume()
    assert program.finish().split() == ["a", "None", "0"]
