"""A response's body as deltas, with no I/O: events or one document, by its content type."""

import json
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from toolwire.client.faults import error_body
from toolwire.core.conversation import Json
from toolwire.core.deltas import CallPiece, Delta, Ending
from toolwire.core.errors import StreamError
from toolwire.core.limits import Limits
from toolwire.core.protocols.base import ReportedError
from toolwire.core.protocols.events import AnyDecoder, EventReader, LineReader
from toolwire.core.protocols.saved import DONE, is_event_stream, read_chunks

_decode = msgspec.json.Decoder().decode
_LONGEST_ERROR_BYTES = 1_000_000
_READERS = {"text/event-stream": EventReader, "application/x-ndjson": LineReader}


class Body:
    """Reads one response.

    Args:
        patience: The seconds that may pass while nothing is added to the reply. Pings add nothing.
        is_error: The status is a failure, so the body is only collected.
        on_start: Sees what the first event says of the reply, before any delta is delivered.

    Attributes:
        is_over: No more has to be read.
    """

    def __init__(
        self,
        content_type: str,
        limits: Limits,
        patience: float | None,
        *,
        is_error: bool,
        on_start: Callable[[Ending], None] | None = None,
    ) -> None:
        self._content_type = content_type
        self._limits = limits
        self._patience = math.inf if patience is None else patience
        self._is_error = is_error
        reader = None if is_error else _READERS.get(content_type.partition(";")[0].strip().lower())
        self._events = reader(limits) if reader else None
        self._on_start = on_start
        self._decoder = AnyDecoder()
        self._document = bytearray()
        self._progressed_at = time.monotonic()
        self._idle_bytes = 0
        self._saw_done = self.is_over = False

    def feed(self, piece: bytes) -> Iterator[list[Delta]]:
        """What `piece` completes. Deltas that come before an error are delivered before it is raised."""
        if self._events is None:
            self._collect(piece)
            return
        deltas: list[Delta] = []
        try:
            for kind, data in self._events.feed(piece):
                if kind == b"error":
                    raise ReportedError(error_body(data.decode(errors="replace")))
                try:
                    event = _decode(data)
                except (msgspec.DecodeError, ValueError, RecursionError):
                    event = _unusual_event(kind, data.decode(errors="replace").strip())
                if type(event) is dict:
                    deltas += self._first(event) if self._on_start else self._decoder.decode(event)
                if event is DONE or self._decoder.decoder.is_over:
                    self._saw_done, self.is_over = event is DONE, True
                    break
        finally:
            if deltas:
                yield deltas
        for delta in deltas:
            if type(delta) is not CallPiece or delta.arguments:
                self._progressed_at, self._idle_bytes = time.monotonic(), 0
                return
        self._count_idle(piece)

    def end(self) -> list[Delta]:
        deltas = self._last_line(self._events.rest()) if self._events else self._whole()
        deltas += self._decoder.end(saw_done=self._saw_done)
        self._decoder.decoder.ending.signals_finish = True
        return deltas

    def error(self) -> Any:
        """The body of a failure: its JSON, or its text."""
        return error_body(self._document[:_LONGEST_ERROR_BYTES].decode("utf-8-sig", "replace"))

    def _first(self, event: Json) -> list[Delta]:
        deltas = self._decoder.decode(event)
        if on_start := self._on_start:
            self._on_start = None
            on_start(self._decoder.decoder.ending)
        return deltas

    def _last_line(self, line: bytes) -> list[Delta]:
        """If it is not JSON the body was cut, which the missing finish reason reports."""
        event = None if self.is_over or not line else error_body(line.decode(errors="replace"))
        return self._first(event) if isinstance(event, dict) else []

    def _collect(self, piece: bytes) -> None:
        self._document += piece
        if self._is_error:  # The status says enough, so a body that is endless or slow is only cut short.
            is_long = len(self._document) > min(_LONGEST_ERROR_BYTES, self._limits.event_bytes)
            self.is_over = is_long or time.monotonic() - self._progressed_at > self._patience
        elif len(self._document) > self._limits.event_bytes:
            raise self._limits.passed("event_bytes")
        elif piece.isspace():
            self._count_idle(piece)
        else:
            self._progressed_at = time.monotonic()

    def _count_idle(self, piece: bytes) -> None:
        """Pings and empty deltas defeat the connection's own timeout, so they are timed and counted here."""
        if self.is_over:
            return
        self._idle_bytes += len(piece)
        if self._idle_bytes > self._limits.event_bytes:
            raise self._limits.passed("event_bytes")
        if time.monotonic() - self._progressed_at > self._patience:
            raise TimeoutError

    def _whole(self) -> list[Delta]:
        text = self._document.decode("utf-8-sig", "replace")
        try:
            events = read_chunks(text)
        except StreamError:
            raise StreamError(
                f"The reply ({self._content_type}) is cut off or is not JSON; check base_url. It is: {text!r}"
            ) from None
        if not all(event is DONE or isinstance(event, dict) for event in events):
            raise StreamError(f"The reply is not a model's; check base_url. It is: {text!r}")
        # One JSON document that parses is whole, whether or not it names a finish reason.
        self._saw_done = DONE in events or (len(events) == 1 and not is_event_stream(text))
        return [delta for event in events if event is not DONE for delta in self._first(event)]


def _unusual_event(kind: bytes, data: str) -> Any:
    if data == DONE:
        return DONE
    if not data or kind in (b"ping", b"keepalive") or (kind not in (b"", b"message") and data[0] != "{"):
        return None
    try:
        return json.loads(data, strict=False)  # Unlike msgspec, it takes half a surrogate pair.
    except (ValueError, RecursionError):
        raise StreamError(f"An event of the stream is not JSON: {data!r}") from None
