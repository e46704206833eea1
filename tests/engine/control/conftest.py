import pytest

from support import STAGE_FOLDER, stage

CONTROL = STAGE_FOLDER / "control_stages.py"


@pytest.fixture
def toy(tmp_path):
    """A stage of control_stages.py that keeps its log in the test's folder."""

    def make(kind="Model", engine_args=None, **runtime):
        own = (
            {"folder": str(tmp_path)} if kind in ("Model", "Collector", "Tunable", "Memory") else {}
        )
        return stage(kind, CONTROL, engine_args=own | (engine_args or {}), runtime=runtime)

    return make
