"""Real `omni-run --headless` processes, and masters that wait for them."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest

from support import PATIENCE_S, ROOT, until
from tools.benchmarks.namespaces import Host, obstacle

TOKEN = "a secret of the tests"
APART = {"OMNI_RUN_PORTABLE": "1"}  # Such a worker shares no memory, as on another host.
NEAR = "10.77.0.1"  # The master's address, among the hosts that the tests make.
HEAD = f"{NEAR}:6379"


class Headless:
    def __init__(self, folder, pipeline, stage_id, port, *flags, env=None, prefix=()):
        self._log = Path(folder, f"headless-{os.urandom(4).hex()}.log")
        command = [sys.executable, "-m", "orchestrator", pipeline, "--headless"]
        command += ["--stage-id", str(stage_id), "-omp", str(port), *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *command], stdout=log, stderr=log, env={**os.environ, **(env or {})}
            )

    @property
    def said(self):
        return self._log.read_text()

    def until_it_says(self, text, times=1):
        until(lambda: self.said.count(text) >= times, f"the headless worker to say {text!r}")

    def status(self):
        return self.process.wait(PATIENCE_S)

    def family(self):
        own = psutil.Process(self.process.pid)
        return [own, *own.children(recursive=True)]

    def close(self):
        self.process.kill()
        self.process.wait()


def impatient():
    """A context in which a master in this process declares a silent host lost sooner."""
    return mock.patch("orchestrator.wire.cluster.HEARTBEAT_TIMEOUT_S", 1.5)


def announced_port(caplog):
    """The port that a master which is still starting has printed."""
    found = until(lambda: re.findall(r"--omni-master-port (\d+)", caplog.text), "the invitation")
    return int(found[-1])


def make_host(name, address, *programs):
    if reason := obstacle(*programs):
        pytest.skip(reason)
    return Host(name, address)


def ray_start(host, flags):
    """Start Ray in a test host's namespaces, which have no route out and kill Ray as they close."""
    ray = Path(sys.executable).with_name("ray")
    common = f"--node-ip-address {host.address} --disable-usage-stats --object-store-memory {2**27}"
    host.run(f"{ray} start {common} {flags} >&2")


def doc_blocks(folder):
    """The code blocks of docs/guides/cluster.md. Those that are files are written to `folder`."""
    blocks = re.findall(
        r"^```\w+\n(.*?)^```", (ROOT / "docs/guides/cluster.md").read_text(), re.M | re.S
    )
    for block in blocks:
        if name := re.match(r"# (\w+\.\w+)\n", block):
            (folder / name[1]).write_text(block)
    return blocks
