"""The orchestrator's one TCP port. Every connection is encrypted, and must prove the secret."""

from __future__ import annotations

import hmac
import os
import socket
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils import z85

from orchestrator.engine.workers.failures import log
from orchestrator.errors import ConfigError
from orchestrator.transport import curve
from orchestrator.transport.poller import Hub

_FRAMES_AT_ONCE = 64
_PARTING_MS = 500  # For the last words to reach the agents.
_REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_ARRIVALS = zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
_WHY = {
    "refused": "a connection was refused: it does not hold the secret, or is not omni-run's",
    "dropped": "a malformed or oversized message was dropped",
}


class Port:
    def __init__(self, hub: Hub, keys: curve.Keys, address: str, number: int) -> None:
        self.keys = keys
        self.counts = Counter(dict.fromkeys([*_WHY, "late"], 0))
        self.address = _resolved(address)
        wanted = curve.endpoint(self.address, number)
        # A context of its own, so that closing can linger here and nowhere else.
        self._context = zmq.Context()
        self._zap: zmq.Socket[bytes] = self._context.socket(zmq.REP)
        self._zap.bind("inproc://zeromq.zap.01")
        self._router = router = curve.open_socket(self._context, zmq.ROUTER, wanted)
        router.setsockopt(zmq.ROUTER_MANDATORY, 1)
        router.setsockopt(zmq.CURVE_SERVER, 1)
        router.setsockopt(zmq.CURVE_SECRETKEY, keys.server_secret.encode())
        router.setsockopt(zmq.ZAP_DOMAIN, b"omni-run")
        self._monitor = router.get_monitor_socket(zmq.EVENT_LISTENING | _REFUSALS | _ARRIVALS)
        self._arrivals = Counter[int]()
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
        _listeners[self] = int.from_bytes(self._monitor.recv_multipart()[0][2:], sys.byteorder)
        self.number = int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        for each in (router, self._zap, self._monitor):
            hub.watch(each)

    @property
    def endpoint(self) -> str:
        """Where a worker of this machine connects."""
        loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}
        return curve.endpoint(loopback.get(self.address, self.address), self.number)

    def send(self, name: bytes, frame: bytes | memoryview) -> bool:
        """False if that connection is gone."""
        try:
            self._router.send(name, zmq.SNDMORE | zmq.DONTWAIT)
        except zmq.ZMQError:
            return False
        self._router.send(frame, copy=False)  # A slot is held until its reader has all of it.
        return True

    def read(self, on_frame: Callable[[bytes, memoryview], None]) -> None:
        router = self._router
        for _ in range(_FRAMES_AT_ONCE):
            if not curve.readable(router):
                break
            name, frame = router.recv(), router.recv(copy=False).buffer
            if not router.get(zmq.RCVMORE):
                on_frame(name, frame)
                continue
            router.recv_multipart()
            self.count("dropped")
        if curve.readable(self._zap):
            self._authenticate(self._zap.recv_multipart())
        for _ in range(_FRAMES_AT_ONCE):
            if not curve.readable(self._monitor):
                break
            if (event := curve.next_event(self._monitor)) & _ARRIVALS:
                self._arrivals[event] += 1
            else:
                self.count("refused")

    def status(self) -> dict[str, Any]:
        """ZeroMQ hangs up without a word on what is not ZeroMQ, so that is found by subtraction."""
        came, let_in = (
            self._arrivals[x] for x in (zmq.EVENT_ACCEPTED, zmq.EVENT_HANDSHAKE_SUCCEEDED)
        )
        return {
            "address": self.address,
            "port": self.number,
            **self.counts,
            "refused": came - let_in,
        }

    def count(self, kind: str, detail: str = "") -> None:
        self.counts[kind] += 1
        if (count := self.counts[kind]).bit_count() == 1:  # A flood must not flood the log.
            log.warning("port %d: %s%s (%d so far)", self.number, _WHY[kind], detail, count)

    def close(self) -> None:
        _listeners.pop(self, None)
        self._router.disable_monitor()
        self._router.close(linger=_PARTING_MS)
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


_listeners: dict[Port, int] = {}  # The listening descriptor of each open port.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening_in_fork)
