"""Runs the server: listens at once, loads the pipelines meanwhile, and drains on a signal."""

from __future__ import annotations

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import uvicorn
import uvloop

from orchestrator.errors import OmniError
from orchestrator.server.app import create_app
from orchestrator.server.errors import log
from orchestrator.server.http.connection import HttpConnection, WebSocketConnection
from orchestrator.server.models import Model
from orchestrator.server.settings import Settings
from orchestrator.server.state import ServerState
from orchestrator.transport import descriptors

_BACKLOG = 4096
_DESCRIPTORS = 65536  # At the usual limit, many connections would leave the engines none.
_SHUTDOWN_GRACE_S = 2  # Time to send the responses of aborted requests.


def serve(settings: Settings, models: Sequence[Model], announce: Callable[[str], None]) -> None:
    """Serve until SIGTERM or SIGINT. `announce` is given the address, once it answers."""
    descriptors.allow(_DESCRIPTORS)
    with closing(_listen(settings)) as listener:
        uvloop.run(_run(ServerState(settings, models), listener, announce))


def _listen(settings: Settings) -> socket.socket:
    address = settings.host, settings.port
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise OmniError(
            f"The server can't listen on {settings.host} port {settings.port}: {error}. "
            "Choose another --host or --port."
        ) from None


class _UvicornServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would close the port, which a drain needs for /health and downloads.


async def _run(
    server: ServerState, listener: socket.socket, announce: Callable[[str], None]
) -> None:
    loop, capacity, second_signal = asyncio.get_running_loop(), server.capacity, asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(
            number, lambda: second_signal.set() if capacity.draining.is_set() else capacity.drain()
        )
    host, port = listener.getsockname()[:2]
    announce(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
    http_server = _UvicornServer(_config(server))
    serving = asyncio.create_task(http_server.serve([listener]))
    models = list(server.models)
    threads = ThreadPoolExecutor(2 * len(models), "omni-load")  # `close` interrupts a `load`.

    async def load(model: Model) -> None:
        await loop.run_in_executor(threads, model.load)
        model.ready.set()

    loads = [asyncio.create_task(load(model)) for model in models]
    loading = asyncio.gather(*loads)
    stopping = asyncio.create_task(capacity.draining.wait())
    try:
        await asyncio.wait((serving, loading, stopping), return_when=asyncio.FIRST_COMPLETED)
        if loading.done():
            loading.result()
            gc.freeze()  # Or each full collection would walk all that was imported.
            log.info("Ready: %s", ", ".join(model.name for model in models))
            await asyncio.wait((serving, stopping), return_when=asyncio.FIRST_COMPLETED)
        if capacity.requests:
            await _drain(server, second_signal)
    finally:
        capacity.drain()
        server.jobs.close()
        await asyncio.gather(*(loop.run_in_executor(threads, model.close) for model in models))
        # A load's failure is being raised already, or was caused by `close`.
        await asyncio.gather(loading, *loads, return_exceptions=True)
        http_server.should_exit = True
        await serving


async def _drain(server: ServerState, second_signal: asyncio.Event) -> None:
    limit, capacity = server.settings.drain_timeout, server.capacity
    log.info("Draining for up to %g s. A second signal stops at once.", limit)
    ends = [asyncio.create_task(event.wait()) for event in (capacity.drained, second_signal)]
    await asyncio.wait(ends, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
    if capacity.requests:
        log.warning("Aborting the requests that are left: %d", capacity.requests)


def _config(server: ServerState) -> uvicorn.Config:
    settings = server.settings
    # A stream that fails midway is cut short on purpose, and the log has its cause already.
    logging.getLogger("uvicorn.error").addFilter(
        lambda record: "without completing response" not in str(record.msg)
    )
    return uvicorn.Config(
        create_app(server),
        http=HttpConnection.bound_to(server),
        ws=WebSocketConnection.bound_to(server),
        ws_max_size=settings.max_body,
        ws_per_message_deflate=False,
        interface="asgi3",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=65,  # Longer than clients and proxies keep an idle connection.
        timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
    )
