"""The orchestrator's one TCP port. Every connection is encrypted, and must know the secret."""

from __future__ import annotations

import hmac
import logging
import os
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils import z85

from orchestrator.errors import ConfigError
from orchestrator.transport import curve
from orchestrator.transport.poller import Poller
from orchestrator.transport.sockets import next_event, readable

log = logging.getLogger("omni_run")

_FRAMES_AT_ONCE = 64
_LINGER_MS = 500  # At the close, for the last messages to reach the agents.
_REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_CONNECTIONS = zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
_WARNINGS = {
    "refused": "a connection was refused: it does not hold the secret, or is not omni-run's",
    "dropped": "a malformed or oversized message was dropped",
}


class TcpPort:
    """A ROUTER socket that all agents and TCP workers connect to. The event loop reads it."""

    def __init__(self, poller: Poller, keys: curve.Keys, address: str, number: int) -> None:
        self.keys = keys
        self.counts = Counter(dict.fromkeys([*_WARNINGS, "late"], 0))
        self.address = _resolved(address)
        wanted = curve.endpoint(self.address, number)
        # A context of its own, so that closing can linger here and nowhere else.
        self._context = zmq.Context()
        self._zap: zmq.Socket[bytes] = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self._router = router = curve.server_socket(self._context, wanted, keys)
        self._monitor = router.get_monitor_socket(zmq.EVENT_LISTENING | _REFUSALS | _CONNECTIONS)
        self._connection_events = Counter[int]()
        self._client_key = z85.decode(keys.client_public.encode())
        try:
            router.bind(wanted)
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise ConfigError(
                f"cannot listen on {address}, port {number}: "
                f"{zmq.strerror(error.errno or 0)}. Choose another omni_master_port, or an "
                "omni_master_address of this machine."
            ) from None
        _listeners[self] = next_event(self._monitor)[1]
        self.number = int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        for each in (router, self._zap, self._monitor):
            poller.watch(each)

    @property
    def endpoint(self) -> str:
        """Where a worker of this machine connects."""
        loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}
        return curve.endpoint(loopback.get(self.address, self.address), self.number)

    def send(self, routing_id: bytes, frame: bytes | memoryview) -> bool:
        """Returns False if that connection has closed."""
        try:
            self._router.send(routing_id, zmq.SNDMORE | zmq.DONTWAIT)
        except zmq.ZMQError:
            return False
        self._router.send(frame, copy=False)  # A slot is held until its reader has all of it.
        return True

    def read(self, on_frame: Callable[[bytes, memoryview], None]) -> None:
        """Pass on each frame with its routing id, and answer new connections. Never blocks."""
        router = self._router
        for _ in range(_FRAMES_AT_ONCE):
            if not readable(router):
                break
            routing_id, frame = router.recv(), router.recv(copy=False).buffer
            if not router.get(zmq.RCVMORE):
                on_frame(routing_id, frame)
                continue
            router.recv_multipart()
            self.count("dropped")
        if readable(self._zap):
            self._authenticate(self._zap.recv_multipart())
        for _ in range(_FRAMES_AT_ONCE):
            if not readable(self._monitor):
                break
            if (event := next_event(self._monitor)[0]) & _CONNECTIONS:
                self._connection_events[event] += 1
            else:
                self.count("refused")

    def status(self) -> dict[str, Any]:
        """ZeroMQ drops a peer of another protocol with no event, so refusals are a difference."""
        accepted = self._connection_events[zmq.EVENT_ACCEPTED]
        authenticated = self._connection_events[zmq.EVENT_HANDSHAKE_SUCCEEDED]
        return {
            "address": self.address,
            "port": self.number,
            **self.counts,
            "refused": accepted - authenticated,
        }

    def count(self, kind: str, detail: str = "") -> None:
        """Count a refused connection or a dropped message, and log the 1st, 2nd, 4th, 8th..."""
        self.counts[kind] += 1
        if (count := self.counts[kind]).bit_count() == 1:
            log.warning("port %d: %s%s (%d so far)", self.number, _WARNINGS[kind], detail, count)

    def close(self) -> None:
        _listeners.pop(self, None)
        self._router.disable_monitor()
        self._router.close(linger=_LINGER_MS)
        self._context.destroy(linger=0)

    def _authenticate(self, request: list[bytes]) -> None:
        """Without this check, CURVE lets in any client that knows the server's public key."""
        known = request[5] == b"CURVE" and hmac.compare_digest(request[6], self._client_key)
        self._zap.send_multipart([b"1.0", request[1], b"200" if known else b"400", b"", b"", b""])


def _resolved(address: str) -> str:
    try:
        found = socket.getaddrinfo(address, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"omni_master_address: there is no host {address!r}. Give this machine's name or "
            "address, or 0.0.0.0 for all of them."
        ) from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def _stop_listening_in_fork() -> None:
    """A forked child, as in a process pool, would keep the port taken after we close it."""
    while _listeners:
        os.close(_listeners.popitem()[1])


_listeners: dict[TcpPort, int] = {}  # The listening descriptor of each open port.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening_in_fork)
