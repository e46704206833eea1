"""Stages for the command line's tests. Their prompts tell them what to do."""

import os
import random
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from orchestrator import Audio, SamplingParams, Stage


def shout(text, suffix=""):
    with open("calls.log", "a") as log:
        print(repr(text), file=log)
    if text.startswith("fail") and not Path("mended").exists():
        raise ValueError(f"cannot say {text}")
    if text == "hang" and not Path("mended").exists():
        threading.Event().wait()
    return text.upper() + suffix


def overtaken(text):
    """The prompt "wait" ends only after "go" has run, in another replica."""
    if text in ("wait", "go"):
        with open("gate", "r" if text == "wait" else "w") as gate:
            gate.read() if text == "wait" else gate.write("open")
    return text


def slow(text):
    time.sleep(0.03)
    return text


def packed(text):
    return (text * 2000).encode()


def uneven(text):
    """Takes varying times, so that replicas overtake each other. Some prompts always fail."""
    time.sleep(random.random() / 300)
    if text.startswith("fail"):
        raise ValueError(f"cannot say {text}")
    if int(text) >= int(os.environ.get("CLI_TEST_HANG_FROM", 10**9)):
        threading.Event().wait()
    return {"text": text, "file": text.encode() * 100}


def noisy(text):
    print("from print", text)
    os.write(1, b"from the descriptor\n")
    return text


def speak(text):
    return Audio([0.5] * len(text), 8000)


@dataclass
class Scene:
    picture: object
    score: object


def make(kind):
    import numpy as np
    from PIL import Image

    picture = Image.new("RGB", (2, 2), "red")
    return {
        "images": [picture, picture],
        "tensor": np.arange(3),
        "nested": {"scene": Scene(picture, np.float32(0.5)), 1: (b"raw", float("nan"))},
        "unsavable": [picture, np.array(["text"])],
    }[kind]


class Mirror(Stage):
    def process(self, request):
        return {"prompt": request.prompt, "params": request.params}


class Sampler(Stage):
    params_type = SamplingParams

    def process(self, request):
        return request.params.to_dict()


class Broken(Stage):
    def __init__(self):
        raise RuntimeError("no weights")

    def process(self, request):
        return request.input
