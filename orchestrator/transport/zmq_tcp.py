"""Both ends of a worker's channel over TCP: three connections to the orchestrator's one port.

The orchestrator makes up a token for each worker, and the routing id of each connection is a letter
for its queue followed by that token. The worker sends an empty frame on `inbox` and `control` to
say that they are connected. Large messages travel in fragments (`fragments.py`), a few for each
turn of the event loop.

A broken connection is never made again, since ZeroMQ would hide what was lost with it. The worker
ends instead, and its requests run again.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import msgspec
import zmq

from orchestrator.connectors.arena import Lease
from orchestrator.transport import curve, sockets
from orchestrator.transport.fragments import Fragmenter, MalformedMessage, Reassembler
from orchestrator.wire import messages as m

if TYPE_CHECKING:  # A worker need not load them.
    from orchestrator.connectors.pool import SlotPool
    from orchestrator.transport.tcp_port import TcpPort

DECODE_ERRORS = (ValueError, RecursionError)  # What decoding a peer's bytes may raise.

_FRAGMENTS_AT_ONCE = 8  # Then the loop does other work.
_STOP_GRACE_S = 0.2  # A master that ends sends `Stop`, and disconnects right after it.
_encode = msgspec.msgpack.Encoder().encode
_decode_report = msgspec.msgpack.Decoder(m.Report).decode
_decode_messages = msgspec.msgpack.Decoder(list[m.ToWorker]).decode


class TcpTransport:
    """What the TCP channels of one engine share: the port, and the pool of shared memory."""

    def __init__(self, port: TcpPort, pool: SlotPool) -> None:
        self.port = port
        self.pool = pool
        self.channels: dict[bytes, TcpChannel] = {}  # By token.
        self.closed_tokens = deque[bytes](maxlen=256)  # Their frames may still be on the way.
        self.backlog: dict[_SendQueue, None] = {}  # The queues that have frames left to send.

    def channel_for(self, routing_id: bytes) -> TcpChannel | None:
        """The channel that a frame belongs to. If there is none, the frame is counted as lost."""
        channel = self.channels.get(token := routing_id[1:])
        if channel is not None and not channel.broken:
            return channel
        if channel is not None or token in self.closed_tokens:
            self.port.counts["late"] += 1
        else:
            self.port.count("dropped", ": it came from no worker that is at work")
        return None

    def flush(self) -> bool:
        """Send some more fragments of large messages, and return whether any are left."""
        for queue in list(self.backlog):
            queue.flush()
        return bool(self.backlog)

    def close(self) -> None:
        for channel in list(self.channels.values()):
            channel.close()
        self.port.close()
        del self.pool  # A closed engine that is still referred to must not keep the memory.


class TcpChannel:
    """The orchestrator's end. It calls `kill` if a connection breaks."""

    def __init__(
        self, transport: TcpTransport, worker_id: int, kill: Callable[[], None], shares_memory: bool
    ) -> None:
        """Without `shares_memory`, buffers in shared memory are sent along with their messages."""
        self.token = os.urandom(16)
        self.worker_id = worker_id
        self.shares_memory = shares_memory
        self.broken = False
        self._transport = transport
        self._kill = kill
        self._reassembler = Reassembler()
        self._queues = {
            kind: _SendQueue(transport, kind + self.token, self.fail)
            for kind in (curve.INBOX, curve.CONTROL)
        }
        transport.channels[self.token] = self

    @property
    def settings(self) -> dict[str, Any]:
        port = self._transport.port
        return {"address": port.endpoint, "keys": port.keys.for_client(), "token": self.token.hex()}

    def launched(self) -> None:
        pass

    def send(self, inbox: list[m.ToWorker], control: list[m.ToWorker]) -> None:
        for kind, messages in ((curve.CONTROL, control), (curve.INBOX, inbox)):
            if messages and self._queues:
                read = None if self.shares_memory else self._transport.pool.arena.peek
                fragmenter = Fragmenter(read)
                self._queues[kind].put(fragmenter.frames(_encode(fragmenter.detach(messages))))

    def feed(
        self, kind: bytes, frame: memoryview, may_borrow: bool
    ) -> tuple[m.Report, Lease | None] | None:
        """Take a frame from one of the connections, and return the report that it completes.

        With `may_borrow`, the report's large buffers are received straight into a slot of shared
        memory, whose lease is returned too. Raises one of `DECODE_ERRORS` on a malformed frame.
        """
        if kind in self._queues and not frame:
            self._queues[kind].on_connected()
            return None
        if kind != curve.REPORTS:
            raise MalformedMessage("a frame came on the wrong connection")
        pool = self._transport.pool  # The portable one is on a disk, which may fill halfway.
        borrow = pool.take if may_borrow and pool.spec.views else None
        if (incoming := self._reassembler.feed(frame, borrow)) is None:
            return None
        report = _decode_report(incoming.header)
        if report.worker_id != self.worker_id:
            raise MalformedMessage("a report came under another worker's id")
        report.messages = incoming.attach(report.messages)
        return report, incoming.lease

    def fail(self) -> None:
        """A message was lost, so the worker must end and its requests must run again."""
        self.broken = True
        self._kill()

    def close(self) -> None:
        if self._transport.channels.pop(self.token, None) is not None:
            self._transport.closed_tokens.append(self.token)
        for queue in self._queues.values():
            self._transport.backlog.pop(queue, None)
        self._queues.clear()
        self._reassembler = Reassembler()  # A message that was half received holds a slot.


class _SendQueue:
    """The frames for one connection, which wait until it is connected and then for their turn."""

    def __init__(
        self, transport: TcpTransport, routing_id: bytes, on_closed: Callable[[], None]
    ) -> None:
        self._transport = transport
        self._routing_id = routing_id
        self._on_closed = on_closed
        self._connected = False
        self._messages = deque[Iterator[bytes | memoryview]]()

    def on_connected(self) -> None:
        self._connected = True
        self.flush()

    def put(self, frames: Iterator[bytes | memoryview]) -> None:
        self._messages.append(frames)
        if self._connected:
            self.flush()

    def flush(self) -> None:
        transport, sent = self._transport, 0
        while self._messages and sent < _FRAGMENTS_AT_ONCE:
            if (frame := next(self._messages[0], None)) is None:
                self._messages.popleft()
            elif transport.port.send(self._routing_id, frame):
                sent += 1
            else:
                self._messages.clear()
                self._connected = False
                self._on_closed()
        if self._messages:
            transport.backlog[self] = None
        else:
            transport.backlog.pop(self, None)


class TcpWorkerChannel:
    """The worker's end. If a connection breaks, it ends the process."""

    def __init__(self, address: str, keys: dict[str, str], token: str) -> None:
        self._context = zmq.Context()
        monitors, queues = [], []
        for kind in (curve.INBOX, curve.CONTROL, curve.REPORTS):
            routing_id = kind + bytes.fromhex(token)
            queue = curve.client_socket(self._context, address, curve.Keys(**keys), routing_id)
            queue.setsockopt(zmq.RECONNECT_IVL, -1)
            monitors.append(queue.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED))
            queue.connect(address)
            queues.append(queue)
        self._inbox, self._control, self._reports = queues
        sockets.send(self._inbox, b"")
        sockets.send(self._control, b"")
        self._reassemblers = {self._inbox: Reassembler(), self._control: Reassembler()}
        self._cancels = deque[m.ToWorker]()
        self._told_to_stop = threading.Event()
        sockets.exit_when_disconnected(monitors, self._explain_exit)

    def send(self, report: m.Report) -> None:
        fragmenter = Fragmenter()
        report.messages = fragmenter.detach(report.messages)
        for frame in fragmenter.frames(_encode(report)):
            sockets.send(self._reports, frame, copy=False)

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[m.ToWorker]:
        inbox, messages = self._inbox, list[m.ToWorker]()
        if timeout is None and fd is None:
            while not messages and not self._cancels:
                messages = self._read(inbox)
        elif timeout != 0:
            sockets.wait_readable((inbox, fd), timeout)
        # What has come of a large message is taken in, but the stage does not wait for the rest.
        while sockets.readable(inbox):
            messages += self._read(inbox)
        # The inbox has its own copy of each `Cancel`, but that may be far behind a large message.
        return messages + [self._cancels.popleft() for _ in range(len(self._cancels))]

    def receive_control(self) -> list[m.ToWorker]:
        messages = self._read(self._control)
        self._cancels.extend(each for each in messages if type(each) is m.Cancel)
        if any(type(each) is m.Stop for each in messages):
            self._told_to_stop.set()
        return messages

    def _read(self, queue: sockets.Socket) -> list[m.ToWorker]:
        reassembler = self._reassemblers[queue]
        frame = queue.recv(copy=False).buffer if reassembler.incoming else memoryview(queue.recv())
        incoming = reassembler.feed(frame)
        return [] if incoming is None else incoming.attach(_decode_messages(incoming.header))

    def _explain_exit(self) -> None:
        if not self._told_to_stop.wait(_STOP_GRACE_S):
            print("the worker has lost its connection to the orchestrator", file=sys.stderr)
