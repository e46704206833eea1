"""What the tests of the runtime share."""

import time
from pathlib import Path

import psutil
import pytest

from orchestrator.connectors.pool import portable

ROOT = Path(__file__).parents[2]
STAGE_FOLDER = Path(__file__).with_name("stages")
STAGES = STAGE_FOLDER / "toy_stages.py"
PATIENCE_S = 60  # Only a failing test waits this long.
linux_only = pytest.mark.skipif(portable(), reason="the portable path does this another way")


def ref(name, file=STAGES):
    return f"{file}:{name}"


def stage(kind, file=STAGES, **keys):
    return {"stage_type": ref(kind, file), **keys}


def scripted(kind, folder, tag="do", **keys):
    """A stage that does what each prompt says under `tag`; see `toy_stages.Scripted`."""
    return stage(kind, engine_args={"folder": str(folder), "tag": tag}, **keys)


def log(folder):
    return (folder / "log").read_text().splitlines() if (folder / "log").exists() else []


def until(condition, what="the condition"):
    """Wait until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return result


def run(omni, prompts, *args, **kwargs):
    return omni.generate(prompts, *args, use_tqdm=False, **kwargs)


def values(outputs):
    """Each output's value, or its error's code."""
    return [out.value if out.error is None else out.error.code for out in outputs]


def workers(omni, position):
    return omni.status()["stages"][position]["workers"]


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def until_idle(omni):
    def idle():
        status = omni.status()
        return status["in_flight"] == status["shared_bytes"] == 0

    until(idle, "every request and shared byte to be released")


def assert_sound(omni):
    engine = omni._engine
    assert engine.ended in (None, "the engine has been closed")

    def check():
        try:
            if engine.ended is None:
                engine.scheduler.check_invariants()
        except AssertionError as error:
            return error

    if error := engine.call(check):
        raise error


def kill_worker(omni, position=0, replica=0):
    """Kill a worker, and wait until the next has taken its place."""
    pid = workers(omni, position)[replica]["pid"]
    psutil.Process(pid).kill()

    def replaced():
        worker = workers(omni, position)[replica]
        return worker["pid"] != pid and worker["state"] in ("ready", "sleeping")

    until(replaced, "the worker's restart")
