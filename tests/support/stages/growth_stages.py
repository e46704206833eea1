"""Stages for the tests of forks, locked memory and long lists."""

import ctypes
import os
import subprocess
import time
import tracemalloc
from pathlib import Path

from chain_stages import pattern, wait_for

from orchestrator import Output, Stage

MCL_FUTURE = 2


def make(order):
    return pattern(*order)


class Forker(Stage):
    """Does with its input what the prompt's `do` names."""

    def process(self, request):
        return getattr(self, request.prompt["do"])(request)

    def nothing(self, request):
        return int(request.input[0])

    def save_later(self, request, detach=False):
        """A child writes out the input and the prompt's array once the folder has a gate."""
        folder = Path(request.prompt["folder"])
        if not os.fork():
            try:
                if detach:  # As a daemon does.
                    if os.fork():
                        return
                    os.closerange(3, 1024)
                wait_for(folder / "gate")
                (folder / "part").write_bytes(request.input.tobytes())
                (folder / "part").rename(folder / "saved")
            finally:
                os._exit(0)
        if detach:
            os.wait()

    def daemon(self, request):
        self.save_later(request, detach=True)

    def fork_and_wait(self, request):
        if not (pid := os.fork()):
            os._exit(0)
        os.waitpid(pid, 0)

    def start_a_program(self, request):
        """`preexec_fn` makes it a real fork. The program outlasts the request."""
        subprocess.Popen(["sleep", "600"], preexec_fn=time.time)

    def lock(self, request):
        array = request.input
        size = ctypes.c_size_t(array.nbytes)
        assert not ctypes.CDLL(None).mlock(ctypes.c_void_p(array.ctypes.data), size)
        return int(array[0])


class LateReader(Stage):
    """Its child is the first to decode the prompt."""

    def process(self, request):
        if request.input is not None and not os.fork():
            try:
                folder = Path(request.input)
                wait_for(folder / "gate")
                (folder / "part").write_bytes(request.prompt["array"].tobytes())
                (folder / "part").rename(folder / "saved")
            finally:
                os._exit(0)


class LocksAll(Forker):
    def __init__(self):
        import numpy  # noqa: F401 - or it would be locked too.

        assert not ctypes.CDLL(None).mlockall(MCL_FUTURE)


class Splitter(Stage):
    def process(self, request):
        count, size = request.input
        items = [pattern(size, at) for at in range(count)] if size else list(range(count))
        return Output(items, meta={"ids": list(range(count))}, params={"scale": 2})


class Item(Stage):
    max_batch_size = 4

    def process_batch(self, requests):
        return [getattr(self, each.prompt.get("do", "same"))(each) for each in requests]

    def same(self, request):
        return request.input

    def spoil(self, request):
        """Returns what it was given, after overwriting the request's meta and prompt."""
        seen = [len(request.meta["ids"]), request.params["scale"], int(request.prompt["array"][0])]
        request.meta["ids"].clear()
        request.prompt["array"][:] = 255
        return seen

    def write_odd(self, request):
        if int(request.id.rpartition("#")[2]) % 2:
            request.input[:] = 255
        return request.input

    def fail_late(self, request):
        return ValueError("as asked") if request.input == 5 else request.input

    def die_once(self, request):
        if request.input == 5 and not (mark := Path(request.prompt["mark"])).exists():
            mark.touch()
            os._exit(1)
        return len(request.meta["ids"])


def count_page_map_reads(stage):
    """For `collective_rpc`: from now on, add up how many bytes' pages the worker looks at."""
    from orchestrator.connectors import views

    real, stage.looked_at = views._has_private_pages, 0

    def counted(address, length):
        stage.looked_at += length
        return real(address, length)

    views._has_private_pages = counted


def count_bytes(stage):
    """For `collective_rpc`: from now on, count the bytes that are decoded, and keep every request.

    With all the requests kept, the memory that they take does not depend on how many of them the
    worker happened to hold at one time.
    """
    from orchestrator.wire import codec

    decode, process_batch = codec.decode, stage.process_batch
    stage.decoded, stage.kept = 0, []

    def counted(header, buffers):
        stage.decoded += len(header) + sum(map(len, buffers))
        return decode(header, buffers)

    def keeping(requests):
        stage.kept += requests
        return process_batch(requests)

    codec.decode, stage.process_batch = counted, keeping
    tracemalloc.start()


def bytes_decoded_and_kept(stage):
    kept, _peak = tracemalloc.get_traced_memory()
    stage.kept.clear()
    return stage.decoded, kept
