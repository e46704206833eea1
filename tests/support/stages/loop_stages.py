"""Stages for the tests of loops, drops and kept outputs. A prompt says how many rounds it needs."""

import asyncio
import os
from pathlib import Path

import numpy as np

from orchestrator import Drop, Output, Stage, StepStage


def enough(value, prompt):
    if prompt.get("until") == "raise":
        raise ValueError("no verdict")
    if prompt.get("until") == "drop":
        return Drop("no good")
    if prompt.get("until") == "coroutine":
        return asyncio.sleep(0, False)
    return len(value) >= prompt["rounds"]


def all_enough(values, prompt):
    return all(enough(value, prompt) for value in values)


class Grow(Stage):
    """Adds its round to the text."""

    def process(self, request):
        mark = request.prompt.get("die_once")
        if mark and not (mark := Path(f"{mark}{request.round}")).exists():
            mark.touch()
            os._exit(1)
        return f"{request.input}{request.round}"


class GrowInChunks(Stage):
    def process(self, request):
        yield from request.input
        yield str(request.round)


class GrowInBatches(Stage):
    max_batch_size = 4

    def process_batch(self, requests):
        return [f"{each.input}{each.round}" for each in requests]


class GrowInSteps(StepStage):
    max_batch_size = 4

    def __init__(self):
        self.left = {}

    def add(self, request):
        self.left[request] = [*request.input, str(request.round)]

    def step(self):
        events = [request.chunk(left.pop(0)) for request, left in self.left.items()]
        for request in [request for request, left in self.left.items() if not left]:
            del self.left[request]
            events.append(request.done())
        return events

    def abort(self, request):
        self.left.pop(request, None)


class GrowArray(Stage):
    def process(self, request):
        row = np.full((1, 50_000), request.round)
        return np.concatenate([request.input, row]) if request.round else row


class Seeds(Stage):
    def process(self, request):
        seen = [*request.input, (request.params["seed"], request.meta.get("round"))]
        return Output(seen, meta={"round": request.round})


class Count(Stage):
    calls = 0

    def process(self, request):
        self.calls += 1
        return request.input


def same(value):
    return value


def upper(text):
    return text.upper()


def first(values):
    return values[0]


def picky(text):
    if text == "boom":
        raise ValueError("can't read it")
    return Drop(f"{text} is unwanted") if text.startswith("x") else text


def drop_midway(text):
    for letter in text:
        yield Drop("saw x") if letter == "x" else letter


class PickyInBatches(Stage):
    max_batch_size = 4

    def process_batch(self, requests):
        return [picky(each.input) for each in requests]


class PickyOfChunks(Stage):
    def __init__(self):
        self.aborted = 0

    def process_chunk(self, request, chunk):
        return Drop("saw y") if chunk == "y" else chunk

    def abort(self, request):
        self.aborted += 1


def drop_all(value):
    return Drop("not today")


def long_enough(value, prompt):
    return len(value) > 5
