"""`omni-run --headless`: run some stages of a pipeline for a master."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from orchestrator.config.graph import Pipeline
from orchestrator.config.resources.placement import place
from orchestrator.engine.cluster.agent import Agent
from orchestrator.engine.cluster.secret import read_secret
from orchestrator.engine.cluster_options import GROUP_KEYWORDS, KEYWORDS, MasterOptions
from orchestrator.engine.workers.failures import log
from orchestrator.errors import ConfigError
from orchestrator.metrics.memory.plan import check_memory
from orchestrator.transport.curve import derive

# The keywords that select the pipeline and its master. The master decides all the others.
_OWN = (*KEYWORDS, *GROUP_KEYWORDS, "overrides", "stage_configs_path")
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


def serve_stages(
    pipeline: Pipeline, master: object, keywords: Iterable[str], devices: str | None
) -> None:
    """Returns once SIGTERM has drained the workers. A second one stops them at once."""
    if not isinstance(master, MasterOptions) or not master.stage_ids or not master.port:
        raise ConfigError("--headless needs --stage-id N, and the master's --omni-master-port.")
    for name in set(keywords).difference(_OWN):
        flag = f"--{name.replace('_', '-')}"
        log.warning("%s has no effect on a headless worker: give it to the master.", flag)
    placement = place(pipeline, only=master.stage_ids, devices=devices)
    for each in (each for each in placement.workers if each.inline):
        raise ConfigError(
            f"stage {each.stage_id} runs inline, which only a master can do. Remove its "
            "`process: false`, or give the master its --stage-id."
        )
    for warning in placement.warnings:
        log.warning("%s", warning)
    check_memory(pipeline, placement)
    keys = derive(read_secret(create=master.address in _LOOPBACK))
    _run([Agent(pipeline, each, master.address, master.port, keys) for each in placement.workers])


def _run(agents: list[Agent]) -> None:
    def on_sigterm(number: int, frame: object) -> None:
        for agent in agents:
            (agent.stop if agent.leaving else agent.leave)()

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)
    with ThreadPoolExecutor(len(agents), "omni-agent") as threads:
        running = [threads.submit(agent.run) for agent in agents]
        try:
            ended, _ = wait(running, return_when=FIRST_EXCEPTION)
        finally:
            for agent in agents:
                agent.stop()
    for each in ended:
        each.result()
