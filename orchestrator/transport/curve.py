"""CURVE encryption for TCP connections: the keys, and sockets that use them.

The master and its clients derive both key pairs from the one secret that they share.
"""

from __future__ import annotations

import os
from typing import Any

import msgspec
import zmq
from zmq.utils import z85

from orchestrator.transport.sockets import Socket, open_socket

# A connection's routing id is one of these letters, followed by a random token.
AGENT, INBOX, CONTROL, REPORTS = b"a", b"i", b"c", b"r"

_TCP_OPTIONS = {
    zmq.MAXMSGSIZE: 2**22,  # Past this ZeroMQ cuts the connection, before it allocates anything.
    zmq.TCP_KEEPALIVE: 1,  # For a connection that a firewall forgets, while others live.
    zmq.TCP_KEEPALIVE_IDLE: 5,
    zmq.TCP_KEEPALIVE_INTVL: 2,
    zmq.TCP_KEEPALIVE_CNT: 3,
    zmq.TCP_MAXRT: 10_000,
}


class Keys(msgspec.Struct, frozen=True):
    server_public: str
    client_public: str
    client_secret: str
    server_secret: str = ""

    def __repr__(self) -> str:
        return "Keys(...)"

    def for_client(self) -> dict[str, str]:
        return {**msgspec.structs.asdict(self), "server_secret": ""}


def derive(secret: str) -> Keys:
    """The derivation is slow on purpose: one who overhears a handshake can test guesses."""
    import hashlib

    text = secret.encode(errors="surrogateescape")
    return _keys(hashlib.pbkdf2_hmac("sha512", text, b"omni-run curve", 100_000))


def random_keys() -> Keys:
    return _keys(os.urandom(64))


def _keys(seed: bytes) -> Keys:
    server, client = z85.encode(seed[:32]), z85.encode(seed[32:])
    pairs = (zmq.curve_public(server), zmq.curve_public(client), client, server)
    return Keys(*(key.decode() for key in pairs))


def endpoint(address: str, port: int) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def server_socket(context: zmq.Context[Any], address: str, keys: Keys) -> Socket:
    """A ROUTER to bind to `address`. A send to a connection that has closed raises."""
    options = {
        zmq.IPV6: int("[" in address),
        zmq.ROUTER_MANDATORY: 1,
        zmq.CURVE_SERVER: 1,
        zmq.CURVE_SECRETKEY: keys.server_secret.encode(),
        zmq.ZAP_DOMAIN: b"omni-run",
    }
    return open_socket(context, zmq.ROUTER, _TCP_OPTIONS | options)


def client_socket(context: zmq.Context[Any], address: str, keys: Keys, routing_id: bytes) -> Socket:
    """A DEALER to connect to `address`."""
    options = {
        zmq.IPV6: int("[" in address),
        zmq.ROUTING_ID: routing_id,
        zmq.CURVE_SERVERKEY: keys.server_public.encode(),
        zmq.CURVE_PUBLICKEY: keys.client_public.encode(),
        zmq.CURVE_SECRETKEY: keys.client_secret.encode(),
    }
    return open_socket(context, zmq.DEALER, _TCP_OPTIONS | options)
