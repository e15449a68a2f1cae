"""The mock server behind the proxies, and the replies that it can be set to give."""

import asyncio
import json
import re
from contextlib import asynccontextmanager, closing, suppress

from benchmarks import payloads
from tests.support.protocols import document

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n"
_NOT_FOUND = b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"
_EVENTS, _JSON = b"text/event-stream", b"application/json"
_WIRE_PIECE = 5  # As in the conformance suite: it splits lines and characters.


class Upstream:
    """`reply(is_streamed)` gives a content type, and the body's pieces as a list or an async iterator."""

    url = reply = None

    @asynccontextmanager
    async def serving(self):
        server = await asyncio.start_server(self._converse, "127.0.0.1", 0, backlog=2048)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        with closing(server):
            yield self

    async def _converse(self, reader, writer):
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?i)content-length: (\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                if head.startswith(b"POST /v1/chat/completions"):
                    await _answer(writer, *self.reply(json.loads(body).get("stream")))
                else:
                    writer.write(_NOT_FOUND)


async def _answer(writer, content_type, pieces):
    writer.write(_HEAD % content_type)
    if isinstance(pieces, list):
        writer.write(b"".join(map(_chunk, pieces)))
    else:
        async for piece in pieces:
            writer.write(_chunk(piece))
    writer.write(_chunk(b""))


def _chunk(piece):
    return b"%x\r\n%b\r\n" % (len(piece), piece)


def _whole(parts):
    reply = {**document("chat", parts), "object": "chat.completion"}
    return _JSON, [json.dumps(reply).encode()]


def text(deltas):
    """All at once."""
    stream, whole = payloads.text_stream(deltas), _whole([("text", "".join(payloads.words(deltas)))])
    return lambda is_streamed: (_EVENTS, stream) if is_streamed else whole


def call(deltas):
    arguments = json.dumps({"content": "".join(payloads.words(deltas))})
    stream, whole = payloads.call_stream(deltas), _whole([("call", "call_1", "write_file", arguments)])
    return lambda is_streamed: (_EVENTS, stream) if is_streamed else whole


def paced_text(deltas, wait):
    """Awaits `wait(number)` after each delta."""
    opening, *words, finish, done = payloads.text_stream(deltas)

    async def pieces():
        yield opening
        for number, word in enumerate(words):
            yield word
            await wait(number)
        yield finish
        yield done

    return lambda _: (_EVENTS, pieces())


def wire_case(case):
    body = case["body"].encode()
    pieces = [body[at : at + _WIRE_PIECE] for at in range(0, len(body), _WIRE_PIECE)]
    return lambda _: (_EVENTS, pieces) if case["stream"] else (_JSON, [body])
