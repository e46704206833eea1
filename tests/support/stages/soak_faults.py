"""Stand-ins for the soak's stages, each with a fault that the soak must find."""

import os
import threading

kept = []


def _join(inputs):
    text, made = inputs
    return text, *made


def sloppy_join(inputs):
    """Wrong for request 50, raises for 60, and exits once for 70."""
    text, number, *rest = _join(inputs)
    if number == 60:
        raise RuntimeError("sixty")
    if number == 70 and not os.path.exists(mark := os.environ["SOAK_MARK"]):
        os.mkdir(mark)
        os._exit(1)
    return text, number + (number == 50), *rest


def leaky_bump(made):
    number, tensor = made
    if number % 10 == 0:
        thread = threading.Thread(target=threading.Event().wait, daemon=True)
        thread.start()
        kept.append((b"x" * 2**20, os.dup(1)))
    return number, tensor if tensor is None else tensor + number % 2


def hoarding_join(inputs):
    kept.append(inputs)
    return _join(inputs)


def hanging_join(inputs):
    if inputs[1][0] == 3:
        threading.Event().wait()
    return _join(inputs)
