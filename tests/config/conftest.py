from pathlib import Path
from textwrap import dedent

import pytest

from orchestrator import ConfigError
from orchestrator.config.load import load_pipeline


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads text or bytes as `p.yaml`, in a scratch folder that also holds a `mine.py`."""
    monkeypatch.chdir(tmp_path)
    Path("mine.py").touch()

    def load(content, *overrides, **options):
        data = content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode()
        Path("p.yaml").write_bytes(data)
        return load_pipeline("p.yaml", overrides=overrides, **options)

    return load


@pytest.fixture
def refusal(load):
    """The one-line message with which `load` refuses."""

    def refusal(content, *overrides, **options):
        with pytest.raises(ConfigError) as caught:
            load(content, *overrides, **options)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return refusal
