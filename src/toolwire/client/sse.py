"""Events out of a body's bytes: server-sent ones, or JSON lines.

`httpx2.EventSource` cost more per delta than all the rest of a turn, since it decodes to text and
builds an object for each event. Here the bytes go to the JSON decoder as they came.
"""

import codecs
import re

from toolwire.core.limits import Limits

_CR, _LF = b"\r\n"
_ONE_EVENT = re.compile(rb"data: (.*)\n\n").fullmatch

Event = tuple[bytes, bytes]
"""Its type, empty for the usual one, and its data."""


class EventReader:
    """Follows the HTML standard's event stream format; `id` and `retry` mean nothing to a completion."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._unfinished = bytearray()
        self._after_cr = False
        self._at_start = True
        self._kind = b""
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, piece: bytes) -> list[Event]:
        # The usual piece is one whole event of one line, with nothing left over from the piece before.
        is_clear = not (self._unfinished or self._data or self._kind or self._at_start or self._after_cr)
        if (
            is_clear
            and (one := _ONE_EVENT(piece))
            and _CR not in piece
            and len(piece) <= self._limits.event_bytes
        ):
            return [(b"", one[1])]
        events = []
        for line in self._lines(piece):
            if not line:
                if self._data or self._kind:
                    events.append((self._kind, b"\n".join(self._data)))
                self._kind, self._data, self._size = b"", [], 0
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
                self._size += len(line)
                if self._size > self._limits.event_bytes:
                    break
            elif field == b"event":
                self._kind = value.strip()
        if self._size + len(self._unfinished) > self._limits.event_bytes:
            raise self._limits.passed("event_bytes")
        return events

    def rest(self) -> bytes:
        """What is left when the body ends. The standard discards an unfinished event."""
        return b""

    def _lines(self, piece: bytes) -> list[bytes]:
        """The lines that `piece` completes."""
        if self._after_cr and piece:
            piece, self._after_cr = piece.removeprefix(b"\n"), False
        if not piece:
            return []
        lines = piece.splitlines()  # Unlike that of str, it splits only at CR and LF.
        self._after_cr = piece[-1] == _CR
        rest = b"" if self._after_cr or piece[-1] == _LF else lines.pop()
        if lines and self._unfinished:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        if lines and self._at_start:
            lines[0], self._at_start = lines[0].removeprefix(codecs.BOM_UTF8), False
        if rest:
            self._unfinished += rest
        return lines


class LineReader(EventReader):
    """Each line is one event's data."""

    def feed(self, piece: bytes) -> list[Event]:
        lines = self._lines(piece)
        if max(len(self._unfinished), *map(len, lines), 0) > self._limits.event_bytes:
            raise self._limits.passed("event_bytes")
        return [(b"", line) for line in lines]

    def rest(self) -> bytes:
        """A last line that has no line end."""
        return bytes(self._unfinished)
