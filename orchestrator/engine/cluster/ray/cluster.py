"""`worker_backend="ray"`, as the orchestrator sees it. Ray itself is left to `ray_driver`."""

from __future__ import annotations

import json
import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import urlsplit

from orchestrator.config.graph import Pipeline, StageSpec
from orchestrator.config.resources.placement import WorkerPlace, usable_cores
from orchestrator.engine.cluster import shipping
from orchestrator.engine.cluster.agent import Agent
from orchestrator.engine.cluster.ray import needs as ray_needs
from orchestrator.engine.setup import Cluster
from orchestrator.engine.workers.failures import log
from orchestrator.engine.workers.process import start_thread
from orchestrator.errors import ConfigError, OmniError, StartupError
from orchestrator.transport import curve

OWN = "local"  # As an address, it has Ray start a new cluster.
PARTING_S = 20.0
_PROBE_S = 10.0
_SHARE_OF_THE_LIMIT = 0.9  # So that Ray's reason comes before the engine's bare "too late".
_DEFAULTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0"}
_NO_CLIENT = "the master must run on a node of the cluster, and not as a client through ray://"
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Despite its name, also on Linux.


@dataclass(frozen=True)
class Greeting:
    address: str
    runtime_env: dict[str, Any] | None
    cpus: int  # For a new one.


@dataclass(frozen=True, repr=False)
class Errand:
    """All that the actors need. It holds the keys, so it travels only as a call's argument."""

    pipeline: Pipeline
    shipment: shipping.Shipment
    needs: list[ray_needs.Need]
    address: str
    port: int
    keys: curve.Keys
    patience: float

    def agent(self, index: int, folder: str) -> Agent:
        pipeline = self.shipment.unpack(self.pipeline, folder)
        place = self.needs[index].place(pipeline)
        return Agent(pipeline, place, self.address, self.port, self.keys)


def cluster(
    pipeline: Pipeline,
    stages: Sequence[StageSpec],
    ray_address: str | None,
    listen: tuple[str | None, int],
    limit: float,
) -> Cluster:
    """Connect to Ray, which will place the replicas of `stages` once the engine listens."""
    if find_spec("ray") is None:
        raise ConfigError("worker_backend 'ray' needs Ray. Run: pip install 'omni-run[ray]'")
    ray_needs.needs(pipeline, stages, 0)  # What it refuses need not wait for Ray.
    shipment, keys = shipping.pack(pipeline), curve.random_keys()
    cpus = sum(ray_needs.cpus(stage) * stage.runtime.num_replicas for stage in stages)
    driver, own, gpus = _connect(ray_address, max(cpus, usable_cores()), limit)
    needs = ray_needs.needs(pipeline, stages, gpus)
    address = listen[0] or own
    told = own if address in ("0.0.0.0", "::") else address

    @contextmanager
    def recruit(port: int, fail: Callable[[OmniError], None]) -> Iterator[None]:
        try:
            theirs, patience = curve.Keys(**keys.for_client()), limit * _SHARE_OF_THE_LIMIT
            driver.start(Errand(pipeline, shipment, needs, told, port, theirs, patience), fail)
            yield
        finally:
            driver.close()

    awaited = (
        WorkerPlace(stage_id=stage.stage_id, replica=replica, inline=False, threads=1)
        for stage in stages
        for replica in range(stage.runtime.num_replicas)
    )
    return Cluster(keys, address, listen[1], tuple(awaited), recruit)


def _connect(ray_address: str | None, cpus: int, limit: float) -> tuple[_Driver, str, int]:
    """Also returns this machine's address in the cluster, and the cluster's number of GPUs."""
    address, runtime_env = _whereabouts(ray_address)
    _probe(address)
    try:
        driver = _Driver({} if address != OWN else _ON_LOOPBACK)
        return driver, *driver.connect(Greeting(address or "auto", runtime_env, cpus), limit)
    except ConfigError:
        if address is not None:
            raise
    log.info("no Ray runs on this machine, so one is started")
    return _connect(OWN, cpus, limit)


def _whereabouts(address: str | None) -> tuple[str | None, dict[str, Any] | None]:
    """A program that uses Ray itself means that cluster, and that environment."""
    ray = sys.modules.get("ray")
    if address is not None or ray is None or not ray.is_initialized():
        return address or os.environ.get("RAY_ADDRESS") or None, None
    if ray.util.client.ray.is_connected():
        raise ConfigError(_NO_CLIENT)
    context = ray.get_runtime_context()
    return context.gcs_address, dict(context.runtime_env) or None


def _probe(address: str | None) -> None:
    """Ray would try a wrong address for minutes."""
    if address is None or address in ("auto", OWN):
        return
    if address.startswith("ray://"):
        raise ConfigError(f"{_NO_CLIENT}. Run it there, with ray_address auto.")
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _PROBE_S).close()
    except ValueError:
        raise ConfigError(f"ray_address must be auto or HOST:PORT, not {address!r}") from None
    except OSError as error:
        raise _unreachable(address, error.strerror or str(error)) from None


def _unreachable(address: str, reason: str) -> ConfigError:
    return ConfigError(
        f"cannot reach Ray at {address}: {reason.rstrip('.')}. "
        "Check ray_address, and that `ray status` works here."
    )


class _Driver:
    def __init__(self, env: dict[str, str]) -> None:
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-m", "orchestrator.engine.cluster.ray.driver"],
            env={**_DEFAULTS, **os.environ, **env, "PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the orchestrator alone.
        )
        self._answers = SimpleQueue[tuple[str, Any]]()
        # Also if the engine never gets as far as recruiting.
        self._end = weakref.finalize(self, _end, self._process, self._answers, os.getpid())
        process, answers = self._process, self._answers
        start_thread(lambda: _read(process, answers), "omni-relay")

    def connect(self, greeting: Greeting, limit: float) -> tuple[str, int]:
        """Returns this node's address, and the cluster's number of GPUs."""
        try:
            _send(self._process, greeting)
            try:
                kind, what = self._answers.get(timeout=min(limit, 3600))
            except Empty:
                kind, what = "error", f"it did not answer within init_timeout ({limit:g} s)"
            if kind != "connected":
                raise _unreachable(greeting.address, what)
        except BaseException:
            self._process.kill()  # A Ray that it has started goes with it.
            self.close()
            raise
        return what[0], what[1]

    def start(self, errand: Errand, fail: Callable[[OmniError], None]) -> None:
        answers, stage_id = self._answers, errand.needs[0].stage_id

        def relay() -> None:
            while (answer := answers.get())[0] != "closed":
                kind, text = answer
                if kind == "warning":
                    log.warning("%s", text)
                else:
                    fail(ConfigError(text) if kind == "error" else StartupError(text, stage_id))

        _send(self._process, errand)
        start_thread(relay, "omni-relay")

    def close(self) -> None:
        self._end()


def _read(process: subprocess.Popen[bytes], answers: SimpleQueue[tuple[str, Any]]) -> None:
    assert process.stdout is not None
    with process.stdout as lines:
        for line in lines:
            with suppress(ValueError):  # What Python itself printed as it started.
                answers.put(tuple(json.loads(line)))
    answers.put(("ended", "the process that talks to Ray has ended, and with it Ray's workers"))


def _send(process: subprocess.Popen[bytes], order: object) -> None:
    assert process.stdin is not None
    with suppress(OSError):  # Its end is told by `_read`.
        pickle.dump(order, process.stdin)
        process.stdin.flush()


def _end(process: subprocess.Popen[bytes], answers: SimpleQueue[tuple[str, Any]], pid: int) -> None:
    if os.getpid() != pid:
        return
    answers.put(("closed", None))
    _send(process, None)
    with suppress(OSError):
        assert process.stdin is not None
        process.stdin.close()
    try:
        process.wait(PARTING_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
