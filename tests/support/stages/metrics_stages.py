"""Stages whose time, tokens and memory are known beforehand."""

import logging
import os
import time

from orchestrator import Audio, Output, Stage, StepStage

PAUSE_S = 0.02


def modelled(value, model, dtype=None):
    return model


def same(value, model=None):
    return value


def slow(value, seconds=PAUSE_S):
    time.sleep(seconds)
    return value


def picky(value):
    if value == "bad":
        raise ValueError("no")
    return value


def words(text):
    for word in text.split():
        time.sleep(PAUSE_S)
        yield word + " "
    return Output(None, {"prompt_tokens": 7, "token_ids": list(range(len(text.split())))})


def speak(text):
    import numpy

    time.sleep(PAUSE_S)
    return Audio(numpy.zeros(4000, "float32"), 8000)


def blob(size):
    return bytes(size)


def hog(mebibytes):
    """Has touched that much memory, and holds none of it when it returns."""
    return len(b"x" * (mebibytes * 2**20))


def chatty(text):
    logging.getLogger("omni_run").warning("ours: %s", text)
    logging.getLogger("elsewhere").warning("theirs: 100%", extra={"request_id": "their own"})
    return text


class Reader(Stage):
    def process_chunk(self, request, chunk):
        time.sleep(PAUSE_S * len(chunk.split()))
        return chunk


class Batcher(Stage):
    def process_batch(self, requests):
        time.sleep(PAUSE_S)
        return [request.input for request in requests]


class Stepper(StepStage):
    """Three steps for each request."""

    def __init__(self):
        self.left = {}

    def add(self, request):
        self.left[request] = 3

    def step(self):
        time.sleep(PAUSE_S / 4)
        self.left = {request: left - 1 for request, left in self.left.items() if left}
        return [each.chunk("x") if left else each.done() for each, left in self.left.items()]


class Marker(Stage):
    """Leaves a file when it is constructed."""

    def __init__(self, path):
        open(path, "w").close()

    def process(self, request):
        return os.getpid()


class OnDevice(Stage):
    def __init__(self, mebibytes):
        import torch

        self.held = torch.ones(mebibytes * 2**20, dtype=torch.uint8, device="cuda")

    def process(self, request):
        return int(self.held[0])


def split(text, prompt):
    return text.split()
