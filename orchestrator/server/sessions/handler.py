"""One socket's life, which holds at most one session.

Its work is a few tasks: one reads, one holds the seat, one runs the step. Whichever learns that the
socket is over calls `_end`, and `serve` then cancels them all, which gives back all that they hold.
Each task waits until its message is on its way before it makes another, so there is no outbox.
"""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any

from starlette.websockets import WebSocket

from orchestrator.api.async_omni import AsyncSession
from orchestrator.server.errors import ApiError, conflict, draining, overloaded, to_api_error
from orchestrator.server.models import Model
from orchestrator.server.payloads.json_limits import parsed_size
from orchestrator.server.sessions import messages
from orchestrator.server.sessions.serializer import OutputSerializer
from orchestrator.server.sessions.socket import ClientDisconnected, Socket
from orchestrator.server.sessions.step import Step
from orchestrator.server.sessions.uploads import UploadBudget, Uploads, decode_upload
from orchestrator.server.state import state_of

_LOADING_POLL_S = 0.1


class Client:
    def __init__(
        self, websocket: WebSocket, budget: UploadBudget, doors: Mapping[str, asyncio.Lock]
    ) -> None:
        self._doors = doors  # Where callers wait for a model to load.
        self._server = state_of(websocket)
        self._socket = Socket(websocket)
        self._send = self._socket.send
        self._serializer = OutputSerializer(self._send)
        self._uploads = Uploads(budget)
        self._tasks: set[asyncio.Task[None]] = set()
        self._over = asyncio.Future[Exception | None]()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._model: Model | None = None  # From the join on.
        self._session: AsyncSession | None = None  # Once it has a seat.
        self._step: Step | None = None
        self._steps = 0
        self._listened = False
        self._resting = asyncio.Event()  # No step is running.
        self._resting.set()

    async def serve(self) -> None:
        self._spawn(self._listen())
        self._spawn(self._drain())
        self._watch_idleness()
        try:
            cause = await self._over
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._step is not None:  # Its task may have been cancelled before it began.
                self._step.close()
            self._uploads.clear()
            self._watch_idleness()
        if not isinstance(cause, ClientDisconnected):
            with suppress(ClientDisconnected):
                await self._serializer.end_videos()
            await self._socket.close(None if cause is None else to_api_error(cause))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def reap(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._end(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(reap)
        return task

    def _end(self, cause: Exception | None) -> None:
        if not self._over.done():
            self._over.set_result(cause)

    def _watch_idleness(self) -> None:
        """Start the clock anew. To wait in the queue, or for a step, is not to be idle."""
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        in_queue = self._model is not None and self._session is None
        if self._step is None and not in_queue and not self._over.done():
            limit = self._server.settings.idle_timeout
            error = ApiError(408, "idle", f"The session was idle for {limit:g} s (--idle-timeout).")
            self._idle_timer = asyncio.get_running_loop().call_later(limit, self._end, error)

    async def _drain(self) -> None:
        await self._server.capacity.draining.wait()
        await self._resting.wait()
        raise draining()

    # What the client says.

    async def _listen(self) -> None:
        while not self._over.done():
            try:
                await self._take(await self._socket.receive())
            except ApiError as error:
                await self._send("error", **error.body())

    async def _take(self, data: str | bytes) -> None:
        size = len(data) + (parsed_size(data.encode()) if isinstance(data, str) else 0)
        message = data if isinstance(data, bytes) else messages.parse(data)
        match message:
            case bytes() | messages.EndInput():
                self._hear(message)
                return
            case messages.Join():
                self._join(message.model)
            case messages.Step():
                self._begin(message, size)
            case messages.Upload():
                await self._upload(message)
            case messages.Interrupt():
                await self._interrupt()
            case messages.Reset():
                await self._reset()
            case messages.Leave():
                if self._session is not None:
                    await self._interrupt()
                self._end(None)
        self._watch_idleness()

    def _seated(self) -> tuple[Model, AsyncSession]:
        if self._model is None or self._session is None:
            raise conflict("There is no session yet. Send join, and wait for joined.")
        return self._model, self._session

    def _hear(self, sound: bytes | messages.EndInput) -> None:
        microphone = None if self._step is None else self._step.microphone
        if microphone is None:
            if not self._listened:  # Otherwise it may have crossed that step's `done`.
                raise conflict("No step is listening. Send a step with a microphone first.")
        elif isinstance(sound, bytes):
            microphone.hear(sound)
        else:
            microphone.end()

    async def _upload(self, upload: messages.Upload) -> None:
        read = self._seated()[0].info.input_media
        with self._server.capacity.admit() as reservation:
            kept = await asyncio.to_thread(
                decode_upload, upload, read, self._server.reader(reservation)
            )
        evicted = self._uploads.add(upload.name, kept)
        await self._send(
            "uploaded", name=upload.name, kind=kept.kind, bytes=kept.size, evicted=evicted
        )

    async def _interrupt(self) -> None:
        """The step is not cancelled: a segment that its stage has finished belongs in the video."""
        _, session = self._seated()
        if self._step is not None:
            self._step.interrupt()
            session.interrupt()
            await self._resting.wait()

    async def _reset(self) -> None:
        await self._interrupt()
        self._seated()[1].reset()
        await self._serializer.end_videos()
        await self._send("reset")

    # The seat.

    def _join(self, name: str | None) -> None:
        if self._model is not None:
            raise conflict("This socket has joined already. Open another for another session.")
        self._model = self._server.models.find(name)
        self._spawn(self._sit(self._model))

    async def _announce(self, places: asyncio.Queue[int]) -> None:
        while True:
            await self._send("queued", position=await places.get())

    async def _sit(self, model: Model) -> None:
        places, most = asyncio.Queue[int](), self._server.settings.max_waiting

        def on_position(place: int) -> None:
            if place > most:
                raise overloaded(f"The queue is full (--max-waiting {most}). Try again later.")
            places.put_nowait(place)  # A place only falls, so there are at most `most` of them.

        async with self._doors[model.name]:  # A lock is fair, so the order is kept.
            while not model.loaded:
                await asyncio.sleep(_LOADING_POLL_S)
        announcer = self._spawn(self._announce(places))
        async with model.awake().session(on_position=on_position) as session:
            announcer.cancel()
            self._session = session
            self._watch_idleness()
            idle_timeout = self._server.settings.idle_timeout
            await self._send("joined", model=model.name, idle_timeout=idle_timeout)
            reason = await session.wait_lost()
            await self._resting.wait()
        raise ApiError(410, "session_lost", reason)

    # The step.

    def _begin(self, order: messages.Step, size: int) -> None:
        self._listened = order.microphone is not None
        model, session = self._seated()
        if self._step is not None:
            raise conflict("A step is running. Wait for done, or send interrupt.")
        self._step = Step(order, size, self._server, model, self._uploads)
        self._steps += 1
        self._resting.clear()
        self._spawn(self._run(self._step, session))

    async def _run(self, step: Step, session: AsyncSession) -> None:
        outcome: dict[str, Any] = {"error": None}
        self._serializer.begin(self._steps)
        await self._send("started", step=self._steps)
        try:
            await step.run(session, self._serializer)
        except ClientDisconnected:
            raise
        except Exception as error:
            outcome = to_api_error(error).body()
        await self._send("done", step=self._steps, **outcome)
        step.close()
        self._step = None
        self._resting.set()
        self._watch_idleness()
