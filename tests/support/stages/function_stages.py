"""A function that is quick with most prompts, and does something else with the few that ask."""

import logging
import os
import stat
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy
from toy_stages import note, wait_at

from orchestrator import Audio, InvalidRequest, Output, Stage

LARGE = 2**21


def whim(text, folder):
    match text.split()[0]:
        case "raise":
            raise ValueError(text)
        case "refuse":
            raise InvalidRequest(text)
        case "unsendable":
            return object()
        case "large":
            return numpy.ones(LARGE, numpy.uint8)
        case "chunks":
            return (each for each in text)
        case "noted":
            return Output(text, meta={"completion_tokens": 2})
        case "sound":
            return Audio(numpy.zeros(8, numpy.float32), 8)
        case "die":
            os._exit(3)
        case "log":
            logging.getLogger("omni_run").warning("a word from the function")
        case "scribble":
            _scribble(b"\x01" + bytes(7) + b"\xc1")
        case "misprint":
            _scribble(text.encode())
        case "wait":
            note(folder, text)
            wait_at(folder, "gate")
            return (note(folder, "spoke") for _ in "a") if "chunks" in text else text
    return text


def _scribble(data):
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if stat.S_ISSOCK(Path("/proc/self/fd", name).stat().st_mode):
                os.write(int(name), data)


def misprint_and_linger(text, folder):
    """Writes garbage to its worker's sockets, and then delays the worker's resulting shutdown."""
    if text == "misprint":
        try:
            _scribble(b"begins as a frame of impossible length does")
            wait_at(folder, "gate")
        finally:
            note(folder, "stopping")
            wait_at(folder, "gate")
    return text


def sockets_of_a_child(text):
    listing = subprocess.run(["ls", "-l", "/proc/self/fd"], stdout=subprocess.PIPE, close_fds=False)
    return listing.stdout.count(b"socket:")


def describe(value):
    return value if isinstance(value, str) else type(value).__name__


def always(value, prompt):
    return True


class Fours(Stage):
    """Takes arrays in batches. An array that starts with 1 makes `probe_device` fail."""

    max_batch_size = 4
    ruined = False

    def process_batch(self, requests):
        self.ruined = any(request.input[0] for request in requests)
        return [RuntimeError("ruined") if self.ruined else len(requests)] * len(requests)

    def probe_device(self):
        if self.ruined:
            raise RuntimeError("device-side assert triggered")
