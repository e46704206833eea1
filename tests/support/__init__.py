"""What the tests of the runtime share."""

import time
from pathlib import Path

import psutil
import pytest

from orchestrator.connectors.pool import portable
from orchestrator.engine.commands import Command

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


def on_loop(omni, function):
    """The result of `function(parts)`, or None if the engine has ended."""

    def attempt(parts):
        try:
            return function(parts), None
        except Exception as error:
            return None, error

    result, error = omni._engine.call(Command(attempt)) or (None, None)
    if error is not None:
        raise error
    return result


def engine_parts(omni):
    """For watching the engine's private state from a test's own thread."""
    return omni._engine._loop.parts


def assert_sound(omni):
    assert omni._engine.ended in (None, "the engine has been closed")
    on_loop(omni, lambda parts: parts.scheduler.check_invariants())


def kill_worker(omni, position=0, replica=0):
    """Kill a worker, and wait until the next has taken its place."""
    pid = workers(omni, position)[replica]["pid"]
    psutil.Process(pid).kill()

    def replaced():
        worker = workers(omni, position)[replica]
        return worker["pid"] != pid and worker["state"] in ("ready", "sleeping")

    until(replaced, "the worker's restart")
