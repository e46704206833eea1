"""Stages for the tests of `input_template`, and of drops on the command line."""

from orchestrator import Audio, Companion, Drop, Output, Stage


def same(value):
    return value


def words(text):
    yield from (f"{word} " for word in text.split())


def split(text):
    return Output(text.split(), meta={"source": "split"})


def upper(value, prompt):
    return [each.upper() for each in value] if isinstance(value, list) else value.upper()


def wanted(value, prompt):
    return value != "skip"


def long_enough(value, prompt):
    return len(value) > 12


def negative(prompt, params):
    return [Companion("blurry", "negative")]


class Chunks(Stage):
    def process_chunk(self, request, chunk):
        return f"<{chunk}>"


class WithCompanion(Stage):
    def process(self, request):
        return [request.input, request.companions["negative"]]


def sift(text):
    with open("calls.log", "a") as log:
        print(text, file=log)
    if text.startswith("fail"):
        raise ValueError(f"cannot sift {text}")
    return Drop(f"<b>{text}</b>") if text.startswith("drop") else f"{text}!"


def hum(value):
    return Audio([0.5] * (len(value) if isinstance(value, str) else 99), 8000)
