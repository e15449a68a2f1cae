"""A response's body as chunks: server-sent events, or one document, by its content type."""

import asyncio
import json
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import suppress
from typing import Any

import httpx2
import msgspec

from toolwire.errors import StreamError
from toolwire.limits import Limits
from toolwire.wire.chunks import ReportedError
from toolwire.wire.saved import DONE, is_event_stream, read_chunks

_decode = msgspec.json.Decoder().decode
_SSE_HEADERS = {"content-type": "text/event-stream; charset=utf-8-sig"}
# How long the end of a body may take after [DONE] before its connection is given up.
_GRACE_SECONDS = 0.1


class Body:
    """Reads one response. `patience` is how many seconds may pass without an event."""

    def __init__(self, response: httpx2.Response, limits: Limits, patience: float | None) -> None:
        self._response = response
        self._limits = limits
        self._patience = patience
        self._is_events = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        self._document = bytearray()
        self._events = self._events_when_checked = 0
        self._waited = 0.0
        self._done = False

    def chunks(self) -> Generator[Any, None, None]:
        data = self._response.iter_bytes()
        try:
            if not self._is_events:
                for piece in self._watched(data):
                    self._collect(piece)
                yield from self._whole()
                return
            for event in self._event_source(self._watched(data)):
                if chunk := self._chunk(event):
                    yield chunk
                elif self._done:
                    yield DONE
                    return
        finally:
            if self._done:  # Only a body that was read to its end leaves a connection to reuse.
                drain = threading.Thread(target=self._drain, args=(data,), daemon=True)
                drain.start()
                drain.join(_GRACE_SECONDS)
            else:
                self._response.close()

    async def achunks(self) -> AsyncGenerator[Any, None]:
        data = self._response.aiter_bytes()
        try:
            if not self._is_events:
                async for piece in self._awatched(data):
                    self._collect(piece)
                for chunk in self._whole():
                    yield chunk
                return
            async for event in self._event_source(self._awatched(data)):
                if chunk := self._chunk(event):
                    yield chunk
                elif self._done:
                    yield DONE
                    with suppress(Exception):
                        await asyncio.wait_for(anext(data, None), _GRACE_SECONDS)
                    return
        finally:
            await self._response.aclose()

    def _drain(self, data: Iterator[bytes]) -> None:
        with suppress(Exception):
            next(data, None)
        self._response.close()

    def _event_source(self, data: Iterator[bytes] | AsyncIterator[bytes]) -> httpx2.EventSource:
        response = httpx2.Response(
            200, headers=_SSE_HEADERS, content=data, request=httpx2.Request("POST", "/")
        )
        return httpx2.EventSource(response, max_event_size=self._limits.event_bytes)

    def _watched(self, data: Iterator[bytes]) -> Iterator[bytes]:
        asked = time.monotonic()
        for piece in data:
            self._check_progress(time.monotonic() - asked)
            yield piece
            asked = time.monotonic()

    async def _awatched(self, data: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        asked = time.monotonic()
        async for piece in data:
            self._check_progress(time.monotonic() - asked)
            yield piece
            asked = time.monotonic()

    def _check_progress(self, waited: float) -> None:
        """Keep-alive comments defeat a read timeout, so the waits between events are added up here."""
        if self._events != self._events_when_checked:
            self._events_when_checked, self._waited = self._events, 0.0
        self._waited += waited
        if self._patience is not None and self._waited > self._patience:
            raise TimeoutError

    def _chunk(self, event: httpx2.ServerSentEvent) -> Any:
        data = event.data
        if event.event == "error":
            raise ReportedError(_error_body(data))
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            chunk = self._unusual_chunk(event)
        if type(chunk) is not dict:
            return None
        self._events += 1
        return chunk

    def _unusual_chunk(self, event: httpx2.ServerSentEvent) -> Any:
        data = event.data.strip()
        self._done = data == DONE
        if self._done or not data or event.event != "message":
            return None
        try:
            return json.loads(data, strict=False)  # Unlike msgspec, it takes half a surrogate pair.
        except (ValueError, RecursionError):
            raise StreamError(f"An event of the stream is not JSON: {data!r}") from None

    def _collect(self, piece: bytes) -> None:
        self._events += not piece.isspace()
        self._document += piece
        if len(self._document) > self._limits.event_bytes:
            raise self._limits.passed("event_bytes")

    def _whole(self) -> list[Any]:
        text = self._document.decode("utf-8-sig", "replace")
        try:
            chunks = read_chunks(text)
        except StreamError:
            kind = self._response.headers.get("content-type")
            raise StreamError(
                f"The reply ({kind}) is cut off or is not JSON; check base_url. It is: {text!r}"
            ) from None
        if not all(chunk is DONE or isinstance(chunk, dict) for chunk in chunks):
            raise StreamError(f"The reply is not a chat completion; check base_url. It is: {text!r}")
        # One JSON document that parses is whole, whether or not it names a finish reason.
        return [*chunks, DONE] if len(chunks) == 1 and not is_event_stream(text) else chunks


def _error_body(data: str) -> Any:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        return data
    return body.get("error", body) if isinstance(body, dict) else body
