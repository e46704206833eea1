"""What the tests of groups share."""

from contextlib import contextmanager

import yaml

from orchestrator import Omni
from support import STAGE_FOLDER, assert_sound, stage, workers

GROUP_STAGES = STAGE_FOLDER / "group_stages.py"


def group(kind, folder, size=2, runtime=None, **keys):
    runtime = {"group_size": size, "devices": "cpu", **(runtime or {})}
    return stage(kind, GROUP_STAGES, engine_args={"folder": str(folder)}, runtime=runtime, **keys)


@contextmanager
def started(folder, *stages):
    (path := folder / "pipeline.yaml").write_text(yaml.safe_dump({"stage_args": list(stages)}))
    with Omni(str(path)) as omni:
        omni.folder = folder
        yield omni
        assert_sound(omni)


def notes(folder, rank):
    path = folder / f"rank{rank}"
    return path.read_text().splitlines() if path.exists() else []


def pids(omni):
    return [each["pid"] for each in workers(omni, 0)]
