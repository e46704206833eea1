"""Async stages for the tests. `Actor` does what each prompt says, and waits only for events."""

from __future__ import annotations

import asyncio
import ctypes
import logging
import os
import sys
import time
from collections import defaultdict
from contextlib import suppress

from orchestrator import Drop, Request, Stage


class Actor(Stage):
    """A prompt is a line of words: `do_<first word>` is called with the rest."""

    def __init__(self, tag="first"):
        self.loop, self.tag = asyncio.get_running_loop(), tag
        self.gates, self.ids = defaultdict(asyncio.Event), {}
        self.events, self.running, self.most, self.yielded = [], 0, 0, 0

    async def warmup(self):
        await self.note("warmup")

    async def note(self, event):
        await asyncio.sleep(0)
        assert asyncio.get_running_loop() is self.loop
        self.events.append(event)

    async def process(self, request):
        verb, *words = request.input.split()
        self.events.append(request.input)
        self.ids[request.input] = request.id
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            return await getattr(self, f"do_{verb}")(request, *words) or request.input
        except asyncio.CancelledError:
            await self.note(f"cancelled {request.input}")
            raise
        finally:
            self.running -= 1

    async def do_echo(self, request, *words):
        pass

    async def do_tag(self, request):
        return self.tag

    async def do_wait(self, request, gate):
        await self.gates[gate].wait()

    async def do_open(self, request, gate):
        self.gates[gate].set()

    async def do_meet(self, request, gate, count):
        if self.running >= int(count):
            self.gates[gate].set()
        await self.gates[gate].wait()

    async def do_raise(self, request, text):
        await asyncio.sleep(0)
        raise ValueError(text)

    async def do_cancel(self, request):
        (future := self.loop.create_future()).cancel()
        await future

    async def do_drop(self, request):
        return Drop("as asked")

    async def do_log(self, request, gate):
        async def child():
            await self.do_meet(request, gate, 2)
            logging.getLogger("omni_run").warning("hello from <%s>", request.id)

        await asyncio.create_task(child())

    async def do_progress(self, request, gate):
        while not self.gates[gate].is_set():
            request.progress(0, 1)
            await asyncio.sleep(0.02)

    async def do_linger(self, request, gate):
        try:
            await asyncio.Event().wait()
        finally:
            await self.gates[gate].wait()

    async def do_swallow(self, request):
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()

    async def do_block(self, request, how):
        async def child():
            time.sleep(3600)

        await self.gates["block"].wait()
        if how == "gil":
            ctypes.PyDLL(None).sleep(3600)
        await (asyncio.create_task(child()) if how == "child" else child())

    async def do_outlive(self, request, pid):
        self.gates["block"].set()
        if os.getpid() == int(pid):
            await self.do_progress(request, "never")

    async def do_exit(self, request):
        sys.exit(3)

    async def do_count(self, request):
        request.session["count"] += 1
        return request.session["count"]

    async def do_stream(self, request, count):
        return self.stream(int(count))

    async def stream(self, count):
        for _ in range(count):
            self.yielded += 1
            yield "x"

    async def open_session(self, session):
        await self.note("open_session")
        session["count"] = 0

    async def close_session(self, session):
        await self.note("close_session")

    async def sleep(self, level):
        await self.note("sleep")

    async def wake_up(self, tags):
        await self.note("wake_up")

    async def get(self, name):
        await asyncio.sleep(0)
        return getattr(self, name)


class Closer(Stage):
    def __init__(self, path):
        self.path, self.loop = path, asyncio.get_running_loop()

    async def process(self, request):
        await asyncio.sleep(0)

    async def close(self):
        await asyncio.sleep(0)
        with open(self.path, "w") as file:
            file.write(f"same loop: {asyncio.get_running_loop() is self.loop}")


class Brackets(Stage):
    async def process_chunk(self, request, chunk):
        await asyncio.sleep(0)
        return f"[{chunk}]"

    async def finish(self, request):
        yield "."


async def spell(text):
    for letter in text:
        await asyncio.sleep(0)
        yield Drop("a digit") if letter.isdigit() else letter


async def grow(text, request: Request, mark="!"):
    await asyncio.sleep(0)
    return f"{text}{mark}{request.round}"


def is_long(value, prompt):
    return len(value) > 4


async def double(array):
    await asyncio.sleep(0)
    return array * 2


async def is_any(value, prompt):
    return True
