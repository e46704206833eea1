"""A client of `/v1/sessions`."""

import base64
import io
import json
from contextlib import contextmanager

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from support import PATIENCE_S, STAGE_FOLDER, until
from support.server import stage as any_stage

STAGES = STAGE_FOLDER / "live_stages.py"


def stage(kind, **keys):
    return any_stage(kind, file=STAGES, **keys)


class Client:
    def __init__(self, socket):
        self.socket = socket

    def send(self, kind, /, **members):
        self.socket.send(json.dumps({"type": kind, **members}))

    def next(self):
        return json.loads(self.socket.recv(PATIENCE_S))

    def until(self, kind):
        """The messages up to and including the first of this type."""
        found = [self.next()]
        while found[-1]["type"] != kind:
            assert found[-1]["type"] not in ("error", "closed", "done"), found[-1]
            found.append(self.next())
        return found

    def refusal(self):
        return self.until("error")[-1]["error"]

    def step(self, prompt, **members):
        self.send("step", prompt=prompt, **members)
        return self.until("done")

    def value(self, prompt, **members):
        messages = self.step(prompt, **members)
        assert messages[-1]["error"] is None
        (value,) = of_type(messages, "value", "value")
        return value

    def farewell(self):
        """Wait for the close. Returns the `closed` message's error code and the socket's code."""
        error = self.until("closed")[-1]["error"]
        with pytest.raises(ConnectionClosed):
            self.next()
        return error and error["code"], self.socket.close_code


@contextmanager
def opened(server, model=None, *, wait=True, **options):
    """A socket, which has joined if there is a `model`."""
    headers = {"authorization": f"Bearer {server.key}"} if server.key else {}
    options = {"additional_headers": headers, "proxy": None, "open_timeout": PATIENCE_S, **options}
    with connect(f"ws{server.url.removeprefix('http')}/v1/sessions", **options) as socket:
        client = Client(socket)
        if model is not None:
            client.send("join", model=model)
            if wait:
                client.until("joined")
        yield client


def of_type(messages, kind, member):
    return [message[member] for message in messages if message["type"] == kind]


def data_of(messages, kind):
    return b"".join(map(base64.b64decode, of_type(messages, kind, "data")))


def until_empty(server):
    def empty():
        return not any(
            any(each["sessions"].values()) for each in server.status()["models"].values()
        )

    until(empty, "every session to end")
    server.until_idle()


def decode(data):
    """An MP4's frames as (time, brightness), and its left channel."""
    import av
    import numpy as np

    with av.open(io.BytesIO(data)) as container:
        frames = container.decode(video=0)
        shades = [(each.time, each.to_ndarray(format="rgb24").mean()) for each in frames]
    with av.open(io.BytesIO(data)) as container:
        parts = list(container.decode(audio=0))
    assert [part.pts for part in parts] == [1024 * at for at in range(len(parts))]
    return shades, np.concatenate([part.to_ndarray()[0] for part in parts])
