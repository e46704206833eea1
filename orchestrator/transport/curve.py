"""The keys of a TCP connection. Both sides derive both pairs from one secret."""

from __future__ import annotations

import os
import sys
from typing import Any

import msgspec
import zmq
from zmq.utils import z85

# A connection's name is one of these letters and a random token.
AGENT, INBOX, CONTROL, REPORTS = b"a", b"i", b"c", b"r"

_POLLIN = int(zmq.POLLIN)  # Arithmetic on the enum takes a microsecond.
_LARGEST_FRAME = 2**22  # Past this ZeroMQ cuts the connection, before it allocates anything.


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


def open_socket(context: zmq.Context[Any], kind: int, address: str) -> zmq.Socket[bytes]:
    channel: zmq.Socket[bytes] = context.socket(kind)
    options = {
        zmq.SNDHWM: 0,  # Credits bound the queues.
        zmq.RCVHWM: 0,
        zmq.LINGER: 0,
        zmq.MAXMSGSIZE: _LARGEST_FRAME,
        zmq.IPV6: int("[" in address),
        zmq.TCP_KEEPALIVE: 1,  # For a connection that a firewall forgets, while others live.
        zmq.TCP_KEEPALIVE_IDLE: 5,
        zmq.TCP_KEEPALIVE_INTVL: 2,
        zmq.TCP_KEEPALIVE_CNT: 3,
        zmq.TCP_MAXRT: 10_000,
    }
    for option, value in options.items():
        channel.setsockopt(option, value)
    return channel


def client_socket(
    context: zmq.Context[Any], address: str, keys: Keys, name: bytes
) -> zmq.Socket[bytes]:
    """Not yet connected. If ZeroMQ gives its connection up, a send raises `zmq.Again`."""
    channel = open_socket(context, zmq.DEALER, address)
    channel.setsockopt(zmq.SNDTIMEO, 0)  # It would block for ever.
    channel.setsockopt(zmq.ROUTING_ID, name)
    channel.setsockopt(zmq.CURVE_SERVERKEY, keys.server_public.encode())
    channel.setsockopt(zmq.CURVE_PUBLICKEY, keys.client_public.encode())
    channel.setsockopt(zmq.CURVE_SECRETKEY, keys.client_secret.encode())
    return channel


def next_event(monitor: zmq.Socket[bytes]) -> int:
    """What has happened to a socket. pyzmq's own reader would import asyncio."""
    return int.from_bytes(monitor.recv_multipart()[0][:2], sys.byteorder)


def readable(channel: zmq.Socket[bytes]) -> bool:
    events: Any = channel.get(zmq.EVENTS)
    return bool(events & _POLLIN)
