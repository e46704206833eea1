"""How much the server holds at once: requests, and the bytes that they brought."""

from __future__ import annotations

import asyncio
import threading

from orchestrator.server.errors import ApiError, draining, overloaded, too_large
from orchestrator.server.settings import Settings

# In multiples of `max_body`. A request's media count again at their decoded size.
_ONE_REQUEST, _ALL_REQUESTS = 8, 16


class Capacity:
    def __init__(self, settings: Settings) -> None:
        self.requests = 0
        self.bytes = 0
        self.draining = asyncio.Event()
        """Set at SIGTERM. Nothing more is admitted."""
        self.drained = asyncio.Event()
        self._expected = 0
        self._most_requests = settings.max_requests
        self._most_bytes = settings.max_body
        self._lock = threading.Lock()  # Media are decoded, and charged, on other threads.

    def admit(self, *, beyond_limit: bool = False) -> Reservation:
        """A place for one request, to hold in a `with` block while it lasts."""
        if self.draining.is_set():
            raise draining()
        if self.requests >= self._most_requests and not beyond_limit:
            raise self.refusal()
        self.requests += 1
        return Reservation(self)

    def expect(self) -> bool:
        """Whether there will be room for a request that asks in the loop's next turn."""
        if self.requests + self._expected >= self._most_requests:
            return False
        self._expected += 1
        asyncio.get_running_loop().call_soon(self._arrive)
        return True

    def _arrive(self) -> None:
        self._expected -= 1

    def refusal(self) -> ApiError:
        held = f"{self._most_requests} requests in hand (--max-requests)"
        return overloaded(f"The server has {held}. Try again shortly.")

    def drain(self) -> None:
        self.draining.set()
        if not self.requests:
            self.drained.set()


class Reservation:
    __slots__ = ("_bytes", "_capacity", "_holders")

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._bytes = 0
        self._holders = 1

    def charge(self, size: int) -> None:
        """Count bytes that are about to be held, or refuse them. Any thread may call it."""
        capacity = self._capacity
        with capacity._lock:
            if not self._holders:
                raise ApiError(503, "aborted", "The request has ended.")
            if self._bytes + size > (most := _ONE_REQUEST * capacity._most_bytes):
                raise too_large(
                    f"Decoded, the request takes over {most:,} bytes ({_ONE_REQUEST} times "
                    "--max-body). Send less, or smaller media."
                )
            if capacity.bytes + size > _ALL_REQUESTS * capacity._most_bytes:
                raise overloaded("The server holds too many uploads. Try again shortly.")
            self._bytes += size
            capacity.bytes += size

    def multiply(self, copies: int) -> None:
        """Count all that it holds that many times."""
        self.charge(self._bytes * (copies - 1))

    def share(self) -> Reservation:
        """For work that outlives its request: the place is kept until one more `release`."""
        self._holders += 1
        return self

    def release(self) -> None:
        capacity = self._capacity
        with capacity._lock:
            self._holders -= 1
            if self._holders:
                return
            capacity.bytes -= self._bytes
        capacity.requests -= 1
        if not capacity.requests and capacity.draining.is_set():
            capacity.drained.set()

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
