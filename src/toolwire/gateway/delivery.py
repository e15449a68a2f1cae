"""Sends a reply over one connection, and drops a client that has stopped reading."""

import asyncio
import time
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from toolwire.core.conversation import Json
from toolwire.gateway.errors import ErrorResponse
from toolwire.gateway.writer import ReplyWriter, encode

_PING_SECONDS = 5.0
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Delivery:
    """Sends one reply to a client.

    A stream's HTTP status is held back until the first output or ping, so that an early error of the model's
    server can be passed on with its own status.

    Args:
        timeout: A client that reads nothing for this many seconds counts as gone.

    Attributes:
        headers: They are added to a successful response.
    """

    def __init__(self, writer: ReplyWriter, receive: Receive, send: Send, timeout: float) -> None:
        self.writer = writer
        self.headers: dict[str, str] = {}
        self._receive = receive
        self._send_unbounded = send
        self._timeout = timeout
        self._sending_since: float | None = None
        self._has_started = False
        self._sent_at = time.monotonic()

    async def run(self, work: Coroutine[Any, Any, Json]) -> Json | None:
        """Run `work`, and send pings meanwhile. If the client leaves, cancel it and return None."""
        working = asyncio.ensure_future(work)
        watching = asyncio.ensure_future(self._wait_for_disconnect())
        is_streamed = self.writer.incoming.request.live
        try:
            while True:
                until_ping = _PING_SECONDS
                if is_streamed and self._sending_since is None:
                    until_ping -= time.monotonic() - self._sent_at
                await asyncio.wait(
                    (working, watching),
                    timeout=min(until_ping, self._timeout / 4),
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if working.done():
                    return working.result()
                if watching.done():
                    return None
                if self._sending_since is not None:
                    if time.monotonic() - self._sending_since > self._timeout:
                        return None
                elif is_streamed and time.monotonic() - self._sent_at >= _PING_SECONDS:
                    self.writer.ping()
                    await self._in_time(self.flush())
        finally:
            working.cancel()
            watching.cancel()
            await asyncio.wait((working, watching))

    async def flush(self, *, is_last: bool = False) -> None:
        """Send what the writer holds. A slow client makes this wait, and so slows the server too."""
        body = self.writer.take()
        self._sent_at = time.monotonic()
        if not self._has_started:
            self._has_started = True
            await _start(self._send, 200, _STREAM_HEADERS | self.headers)
        if body or is_last:
            await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def succeed(self, document: Json) -> None:
        if self.writer.incoming.request.live:
            await self._in_time(self.flush(is_last=True))
        else:
            await self._in_time(send_json(self._send, 200, document, self.headers))

    async def fail(self, error_response: ErrorResponse) -> None:
        if self._has_started or self.writer.streams_error(error_response):
            self.writer.fail(error_response)
            with suppress(ClientDisconnect):
                await self._in_time(self.flush(is_last=True))
        else:
            await send_json(
                self._send,
                error_response.status,
                error_response.document(self.writer.incoming.api),
                error_response.headers,
            )

    async def _send(self, message: Message) -> None:
        """Send, and note the time for `run`'s timeout. A timer for each delta would cost too much."""
        self._sending_since = time.monotonic()
        await self._send_unbounded(message)
        self._sending_since = None

    async def _in_time(self, sending: Awaitable[None]) -> None:
        try:
            await asyncio.wait_for(sending, self._timeout)
        except TimeoutError:
            raise ClientDisconnect from None

    async def _wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass


def with_request_id(send: Send, request_id: str) -> Send:
    """Add the request's id to the response, as `x-request-id` (OpenAI) and `request-id` (Anthropic)."""
    named = [(b"x-request-id", request_id.encode()), (b"request-id", request_id.encode())]

    def sending(message: Message) -> Awaitable[None]:
        if "status" in message:
            message["headers"] = [*message["headers"], *named]
        return send(message)

    return sending


async def send_json(send: Send, status: int, document: Json, headers: dict[str, str] | None = None) -> None:
    body = encode(document)
    await _start(
        send,
        status,
        {"content-type": "application/json", "content-length": str(len(body)), **(headers or {})},
    )
    await send({"type": "http.response.body", "body": body})


async def _start(send: Send, status: int, headers: dict[str, str]) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": encoded})


class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """A client's connection, which is aborted when the client has read nothing for `write_timeout` seconds.

    By itself, uvicorn would wait for ever for a client that has stopped reading.
    """

    write_timeout = 600.0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So that any unsent byte leads to `pause_writing`.

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_watching()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_watching()

    def _watch(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(self.write_timeout, self._check, unsent)

    def _check(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._watch()
        else:
            self.transport.abort()

    def _stop_watching(self) -> None:
        if self._timer:
            self._timer.cancel()
