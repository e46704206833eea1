"""An HTTP server on loopback, for tests that play the other side of a client."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Exchange(BaseHTTPRequestHandler):
    """One request, handed to the function that the server was started with."""

    def do_GET(self):
        with suppress(ConnectionError):
            self.server.answer(self)

    do_HEAD = do_POST = do_GET

    def start(self, status=200, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, status, body=b"", headers=()):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.start(status, {"Content-Length": len(data), **dict(headers)})
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(answer):
    """The address of a server that calls `answer(exchange)` for each request."""
    with Server(("127.0.0.1", 0), Exchange) as server:
        server.answer = answer
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
