"""A response's body as chunks: server-sent events, or one document, by its content type."""

import asyncio
import json
import math
import threading
import time
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import suppress
from typing import Any

import httpx2
import msgspec

from toolwire.errors import StreamError
from toolwire.limits import Limits
from toolwire.models.sse import EventReader
from toolwire.wire.chunks import ReportedError
from toolwire.wire.saved import DONE, is_event_stream, read_chunks

_decode = msgspec.json.Decoder().decode
# How long the end of a body may take after [DONE] before its connection is given up.
_GRACE_SECONDS = 0.1


class Body:
    """Reads one response. `patience` is how many seconds may pass without an event."""

    def __init__(self, response: httpx2.Response, limits: Limits, patience: float | None) -> None:
        self._response = response
        self._limits = limits
        self._patience = math.inf if patience is None else patience
        is_events = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        self._reader = EventReader(limits) if is_events else None
        self._document = bytearray()
        self._quiet_since: float | None = None
        self._done = False

    def chunks(self) -> Generator[Any, None, None]:
        data = self._response.iter_bytes()
        try:
            for piece in data:
                yield from self._take(piece)
                if self._done:
                    return
            if not self._reader:
                yield from self._whole()
        finally:
            if self._done:  # Only a body that was read to its end leaves a connection to reuse.
                drain = threading.Thread(target=self._drain, args=(data,), daemon=True)
                drain.start()
                drain.join(_GRACE_SECONDS)
            self._response.close()

    async def achunks(self) -> AsyncGenerator[Any, None]:
        data = self._response.aiter_bytes()
        try:
            async for piece in data:
                for chunk in self._take(piece):
                    yield chunk
                if self._done:
                    with suppress(Exception):
                        await asyncio.wait_for(anext(data, None), _GRACE_SECONDS)
                    return
            if not self._reader:
                for chunk in self._whole():
                    yield chunk
        finally:
            await self._response.aclose()

    def _drain(self, data: Iterator[bytes]) -> None:
        with suppress(Exception):
            next(data, None)

    def _take(self, piece: bytes) -> Iterator[Any]:
        """The chunks that `piece` completes. One by one, so that those before a fault are delivered."""
        progressed = False
        if self._reader is None:
            self._collect(piece)
            progressed = not piece.isspace()
        else:
            for kind, data in self._reader.feed(piece):
                if kind == b"error":
                    raise ReportedError(_error_body(data.decode(errors="replace")))
                try:
                    chunk = _decode(data)
                except (msgspec.DecodeError, ValueError, RecursionError):
                    chunk = _unusual_chunk(kind, data.decode(errors="replace").strip())
                if chunk is DONE:
                    self._done = True
                    yield DONE
                    return
                if type(chunk) is dict:
                    progressed = True
                    yield chunk
        if progressed:
            self._quiet_since = None
        elif self._quiet_since is None:
            self._quiet_since = time.monotonic()
        elif time.monotonic() - self._quiet_since > self._patience:
            raise TimeoutError  # Keep-alive comments defeat the transport's own timeout.

    def _collect(self, piece: bytes) -> None:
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


def _unusual_chunk(kind: bytes, data: str) -> Any:
    if data == DONE:
        return DONE
    if not data or kind not in (b"", b"message"):
        return None
    try:
        return json.loads(data, strict=False)  # Unlike msgspec, it takes half a surrogate pair.
    except (ValueError, RecursionError):
        raise StreamError(f"An event of the stream is not JSON: {data!r}") from None


def _error_body(data: str) -> Any:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        return data
    return body.get("error", body) if isinstance(body, dict) else body
