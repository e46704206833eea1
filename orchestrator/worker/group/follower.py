"""The life of a rank above 0: it does as rank 0 tells it, and ends when rank 0 does."""

from __future__ import annotations

import os
import signal
import threading
from collections import deque
from queue import SimpleQueue
from typing import IO, Any

import msgspec

from orchestrator.connectors.arena import Arena
from orchestrator.connectors.reader import Leases, unpack
from orchestrator.connectors.writers import INLINE
from orchestrator.wire import messages as m
from orchestrator.worker.blame import Stopped, fault
from orchestrator.worker.group import distributed, talk
from orchestrator.worker.group.rank import Rank, RankRequest, later
from orchestrator.worker.loader import Tenant
from orchestrator.worker.procedures import Procedures
from orchestrator.worker.request import StepEvent
from orchestrator.worker.runners.intake import Intake
from orchestrator.worker.runners.tasks import Held

_CLOSE_S = 3.0  # For a rank that ends alone, whose `close` may wait for the others in vain.


class Follower:
    def __init__(self, rank: int, size: int) -> None:
        self.closing = False
        self._number, self._size = rank, size
        self._tenant = Tenant()
        self._orders = SimpleQueue[talk.Order]()
        self._freed = deque[int]()
        self._in, self._out = _take_standard_streams()
        distributed.take_place(rank, size)

    def run(self) -> None:
        threading.Thread(target=self._listen, name="omni-orders", daemon=True).start()
        try:
            while self._obey(self._orders.get()):
                if freed := [self._freed.popleft() for _ in range(len(self._freed))]:
                    talk.write([self._out], talk.Freed(freed))
        except BaseException as error:
            later(_CLOSE_S, os._exit, 1)
            if not isinstance(error, Stopped):
                raise
        finally:
            self.closing = True
            self._tenant.close()

    def _listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(talk.Order)
        while (order := talk.read(self._in, decoder)) is not None:
            self._orders.put(order)
            del order
        later(_CLOSE_S, os._exit, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    def _obey(self, order: talk.Order) -> bool:
        if isinstance(order, m.Stop):
            return False
        if isinstance(order, talk.Forget):
            self._rank.forget(order.attempt_id)
            return True
        reply = talk.Reply()
        try:
            if isinstance(order, talk.Call):
                reply = self._call(order)
            elif isinstance(order, m.RpcRequest):
                reply.value = self._procedure(order)
            elif isinstance(order, m.Assign):
                self._tenant.import_code(order)
            else:
                self._load(order)
        except Exception as error:
            reply.fault = fault(error)
            error.__traceback__ = None  # Its frames would pin the request's input.
        talk.write([self._out], reply)
        return True

    def _load(self, order: talk.Join) -> None:
        distributed.join(self._number, self._size, order.port)
        stage = self._tenant.load(order.load)
        self._rank, self._procedures = Rank(stage), Procedures(stage)
        self._arena = Arena(order.load.arena)
        self._intake = Intake(order.load, self._tenant.hooks, stage.params_type, lambda _: None)

    def _call(self, call: talk.Call) -> talk.Reply:
        rank, part = self._rank, call.part
        # All are held before anything can raise, as rank 0 waits to hear of their release.
        leases = self._hold(part.slots if part else ())
        for arrival in call.arrivals:
            request = RankRequest(arrival.run, self._hold(arrival.slots), self._intake)
            request.session = rank.sessions.get(arrival.session)
            rank.requests[arrival.run.attempt_id] = request
        for arrival in call.arrivals:
            self._intake.prepare(rank.requests[arrival.run.attempt_id])
        values, reply = rank.perform(call, *self._chunk(call, leases))
        for each in values if reply.ended else ():
            if isinstance(error := each.value if type(each) is StepEvent else each, BaseException):
                error.__traceback__ = None
        return reply

    def _chunk(self, call: talk.Call, leases: Leases) -> tuple[Any, ...]:
        """The argument that follows the request, if the call has one."""
        requests, part = self._rank.requests, call.part
        if part is None:
            return (requests[call.attempt_ids[0]].input,) if call.method == "process_chunk" else ()
        if part.payload is not None:
            request, decoded = requests[call.attempt_ids[0]], unpack(part.payload, leases)
            if not part.last:
                return (self._intake.chunk(request, decoded),)
            request._note(decoded)
        return ()

    def _procedure(self, call: m.RpcRequest) -> m.Payload | None:
        values = self._procedures.run_on_ranks(call, self._hold(call.slots))
        return None if values is None else INLINE.pack(values[0], "result")[0]

    def _hold(self, slots: tuple[m.Slot, ...]) -> Leases:
        return {slot[0]: Held(self._arena, slot, self._freed.append) for slot in slots}


def _take_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Keep the pipes from the stage: it reads nothing, and prints where rank 0 does."""
    pipes: Any = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    pipes[1].write(talk.GREETING)
    pipes[1].flush()
    return pipes[0], pipes[1]
