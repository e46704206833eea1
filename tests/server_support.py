"""A real `omni-run serve` process, and the clients that talk to it."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from support import PATIENCE_S, until

STAGES = Path(__file__).with_name("server_stages.py")
COMMAND = [sys.executable, "-m", "orchestrator", "serve"]


def stage(kind, file=STAGES, **keys):
    return {"stage_type": f"{file}:{kind}", **keys}


def pipeline(folder, name, *stages, **top_level):
    """Writes a pipeline that is served as `name`. A stage is a dict, or one of `server_stages`."""
    entries = [stage(each) if isinstance(each, str) else each for each in stages]
    path = folder / f"{name}.yaml"
    path.write_text(json.dumps({"stage_args": entries, **top_level}))
    return path


class Server:
    """`http` is an httpx client that sends the key."""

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
        http = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(
            base_url=f"{self.url}/v1", max_retries=0, http_client=http, **options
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
        while (health := self.http.get("/health").json())["status"] != "ready":
            assert health["status"] == "loading", health
            with suppress(subprocess.TimeoutExpired):  # Its init_timeout bounds this loop.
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
