"""A worker's three channels over TCP: three connections to the orchestrator's one port.

None is ever made again, since ZeroMQ would hide what was lost with the old one. If one breaks,
the worker ends, and its requests run again.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from contextlib import suppress

import msgspec
import zmq

from orchestrator.transport import curve
from orchestrator.transport.fragments import Assembler, Blob, rewrite
from orchestrator.transport.zmq_waits import exit_when_disconnected, wait_for_message
from orchestrator.wire.messages import Cancel, Report, Stop, ToWorker

_BROKEN = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
_LAST_WORDS_S = 0.2  # A master that ends says so, and hangs up at once.


class TcpLink:
    def __init__(self, address: str, keys: dict[str, str], token: str) -> None:
        self._context = zmq.Context()
        monitors, channels = [], []
        for kind in (curve.INBOX, curve.CONTROL, curve.REPORTS):
            name = kind + bytes.fromhex(token)
            channel = curve.client_socket(self._context, address, curve.Keys(**keys), name)
            channel.setsockopt(zmq.RECONNECT_IVL, -1)
            monitors.append(channel.get_monitor_socket(_BROKEN))
            channel.connect(address)
            channels.append(channel)
        self._inbox, self._control, self._reports = channels
        _send(self._inbox, b"")  # From then on the orchestrator can send here.
        _send(self._control, b"")
        self._assemblers = {self._inbox: Assembler(), self._control: Assembler()}
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(list[ToWorker]).decode
        self._cancels = deque[ToWorker]()
        self._told_to_stop = threading.Event()
        exit_when_disconnected(monitors, self._has_lost_its_master)

    def send(self, report: Report) -> None:
        blob = Blob()
        report.messages = rewrite(report.messages, blob.take)
        for frame in blob.frames(self._encode(report)):
            _send(self._reports, frame)

    def receive(self, timeout: float | None = None, fd: int | None = None) -> list[ToWorker]:
        inbox, messages = self._inbox, list[ToWorker]()
        if timeout is None and fd is None:
            while not messages and not self._cancels:
                messages = self._read(inbox)
        elif timeout != 0:
            wait_for_message(inbox, fd, timeout)
        # What has come of a large message is taken in, but the stage does not wait for the rest.
        while curve.readable(inbox):
            messages += self._read(inbox)
        # The inbox has its own copy of these, but that may be far behind a large message.
        return messages + [self._cancels.popleft() for _ in range(len(self._cancels))]

    def receive_control(self) -> list[ToWorker]:
        messages = self._read(self._control)
        self._cancels.extend(each for each in messages if type(each) is Cancel)
        if any(type(each) is Stop for each in messages):
            self._told_to_stop.set()
        return messages

    def _read(self, channel: zmq.Socket[bytes]) -> list[ToWorker]:
        assembler = self._assemblers[channel]
        frame = channel.recv(copy=False).buffer if assembler.midway else memoryview(channel.recv())
        arrival = assembler.feed(frame)
        return [] if arrival is None else arrival.restore(self._decode(arrival.header))

    def _has_lost_its_master(self) -> None:
        if not self._told_to_stop.wait(_LAST_WORDS_S):
            print("the worker has lost its connection to the orchestrator", file=sys.stderr)


def _send(channel: zmq.Socket[bytes], frame: bytes | memoryview) -> None:
    with suppress(zmq.Again):  # The connection has broken, and its monitor ends this worker.
        channel.send(frame, copy=False)
