"""A real `omni-run serve` process, and the clients that talk to it."""

import base64
import http.client
import io
import json
import os
import socket
import subprocess
import sys
import time
import wave
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import httpx

import support
from support import PATIENCE_S, STAGE_FOLDER

STAGES = STAGE_FOLDER / "server_stages.py"
COMMAND = [sys.executable, "-m", "orchestrator", "serve"]


def until(condition, what="the condition"):
    """Like `support.until`, but polls less often, since each check is an HTTP request."""
    return support.until(lambda: condition() or time.sleep(0.03), what)


def stage(kind, file=STAGES, **keys):
    return {"stage_type": f"{file}:{kind}", **keys}


def pipeline(folder, name, *stages, **top_level):
    """Writes a pipeline that is served as `name`. A stage is a dict, or one of `server_stages`."""
    entries = [stage(each) if isinstance(each, str) else each for each in stages]
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps({"stage_args": entries, **top_level}))
    return path


class Server:
    """A running server. `http` is an httpx client that sends the API key."""

    def __init__(self, process, url, key, log, stack):
        self.process, self.url, self.key = process, url, key
        self._log, self._stack = log, stack
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = stack.enter_context(
            httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_S, trust_env=False)
        )

    def log(self):
        return self._log.read_text()

    def openai(self, **options):
        """The official client. It checks each answer against its own types."""
        import openai

        options = {"api_key": self.key or "none", "_strict_response_validation": True, **options}
        plain = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(
            base_url=f"{self.url}/v1", max_retries=0, http_client=plain, **options
        )
        return self._stack.enter_context(client)

    def connect(self):
        """A bare socket, for a client that misbehaves."""
        address = urlsplit(self.url)
        return socket.create_connection((address.hostname, address.port), timeout=PATIENCE_S)

    def status(self, model=None):
        found = self.http.get("/status").json()
        return found if model is None else found["models"][model]

    def generate(self, prompt, **fields):
        return self.http.post("/v1/pipeline/generate", json={"prompt": prompt, **fields})

    def until_ready(self):
        def is_ready():
            with suppress(httpx.TransportError):
                return self.http.get("/health").json()["status"] == "ready"

        while not is_ready():
            with suppress(subprocess.TimeoutExpired):  # A failed start ends the process.
                self.process.wait(0.05)
            assert self.process.returncode is None, self.log()

    def until_idle(self):
        def idle():
            status = self.status()
            left = [each[key] for each in status["models"].values() for key in _HELD]
            return not any([status["requests"], status["held_bytes"], *left])

        until(idle, "every request, place and shared byte to be released")


_HELD = ("in_flight", "shared_bytes")


@contextmanager
def serving(folder, *words, key=None, env=None, wait=True):
    """Runs `omni-run serve WORDS --port 0` in `folder`, and stops it with SIGTERM."""
    words = [*map(str, words), "--port", "0", *(["--api-key", key] if key else [])]
    log = folder / "server.log"
    with ExitStack() as stack:
        process = stack.enter_context(
            subprocess.Popen(
                [*COMMAND, *words],
                cwd=folder,
                env={**os.environ, **(env or {})},
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(log.open("w")),
                text=True,
            )
        )
        stack.callback(process.kill)
        url = process.stdout.readline().strip()
        assert url.startswith("http://"), log.read_text()
        server = Server(process, url, key, log, stack)
        if wait:
            server.until_ready()
        yield server
        if process.poll() is None:
            process.terminate()
            assert process.wait(PATIENCE_S) == 0, server.log()
        assert "orchestrator/server/" not in server.log(), server.log()


def post_head(path, length, **headers):
    lines = [f"POST {path} HTTP/1.1", "host: localhost", f"content-length: {length}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()


def post(path, key=None, **fields):
    """A request as bytes, for a bare socket."""
    body = json.dumps(fields).encode()
    return post_head(path, len(body), authorization=f"Bearer {key}") + body


def answer_on(connection):
    """The status, headers and JSON that come on a bare socket."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.headers, json.loads(response.read())


def events(response):
    """The server-sent events of an httpx response."""
    lines = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def refusal(response, status=400):
    """The error of an httpx response, which must have OpenAI's shape."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert "Traceback" not in error["message"]
    return error


def png(colour="red", size=(4, 3)):
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


def wav(seconds=1.0, rate=16000):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(bytes(2 * round(seconds * rate)))
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def picture(text):
    """The image in base64 text, or in a data: URL."""
    from PIL import Image

    return Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])))


def sound(data):
    """A file's samples and their rate."""
    import av
    import numpy as np

    with av.open(io.BytesIO(data)) as container:
        floats, stream = av.AudioResampler(format="flt"), container.streams.audio[0]
        frames = [each for frame in container.decode(stream) for each in floats.resample(frame)]
        return np.concatenate([frame.to_ndarray()[0] for frame in frames]), stream.rate


def film(data):
    """An MP4's frames and their rate."""
    import av

    with av.open(io.BytesIO(data)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return frames, container.streams.video[0].average_rate
