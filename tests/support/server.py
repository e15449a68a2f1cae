"""A real HTTP server on loopback."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.streams import events


@dataclass
class Answer:
    """`pieces` are the body's HTTP chunks. A `broken` body lacks its end."""

    pieces: object
    status: int = 200
    content_type: str = "text/event-stream"
    broken: bool = False
    headers: dict = field(default_factory=dict)


def json_answer(body, status=200):
    return Answer([json.dumps(body).encode()], status, "application/json", headers={"retry-after-ms": "1"})


class Server(ThreadingHTTPServer):
    """Answers from `replies` in order, or by `respond(body)`: a list of chunks or an `Answer`."""

    daemon_threads = True

    def __init__(self, respond=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.respond = respond or (lambda body: self.replies.pop(0))
        self.replies, self.bodies, self.headers, self.paths = [], [], [], []
        self.documents = {}  # what a GET of each path gives
        self.client_ports = set()
        self.client_left = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()
        self.server.client_left.set()

    def do_GET(self):
        if self.path not in self.server.documents:
            return self.send_error(501)
        return self.answer(json_answer(self.server.documents[self.path]))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.bodies.append(body)
        server.headers.append(self.headers)
        server.paths.append(self.path)
        server.client_ports.add(self.client_address[1])
        self.answer(server.respond(body))

    def answer(self, answer):
        if isinstance(answer, list):
            answer = Answer([events(answer)])
        self.send_response(answer.status)
        for name, value in {
            "content-type": answer.content_type,
            "transfer-encoding": "chunked",
            **answer.headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        for piece in filter(None, answer.pieces):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        if answer.broken:
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *args):
        pass
