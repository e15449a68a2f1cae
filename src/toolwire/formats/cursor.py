"""A reading position in text that is still arriving.

The grammars are generators over a `Cursor`. They read as if the whole text were there, and pause
where it is not, so that the result cannot depend on where the chunks were cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from toolwire.events import Event
from toolwire.formats.markers import Hit, Markers

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], list[Event]]
Search = Callable[[str], object]

SPACE = re.compile(r"\s*")


def discard(text: str) -> list[Event]:
    """The sink for markup."""
    return []


class Cursor:
    """Moves over the text, and hands what it passes to `sink`.

    Attributes:
        wake: While paused with nothing held back, finds what the grammar is waiting for. A chunk
            without it can go straight to `sink`.
        ended: Whether all the text is there.
        cut: Whether it ended before the model had finished.
        base: How much text came before what is held, chunks that went straight to `sink` included.
    """

    def __init__(self) -> None:
        self.sink: Sink = discard
        self.wake: Search | None = None
        self.events: list[Event] = []
        self.ended = False
        self.cut = False
        self.base = 0
        self._text = ""
        self._position = 0
        self._flushed = 0

    @property
    def offset(self) -> int:
        """The place in the whole text."""
        return self.base + self._position

    def extend(self, text: str) -> None:
        self.base += self._position
        self._text = self._text[self._position :] + text
        self._position = self._flushed = 0
        self.wake = None

    def flush(self) -> None:
        if self._flushed < self._position:
            passed = self._text[self._flushed : self._position]
            self._flushed = self._position
            self.events += self.sink(passed)

    def send_to(self, sink: Sink) -> None:
        self.flush()
        self.sink = sink

    def advance(self, size: int) -> None:
        self._position += size

    def drop(self, size: int) -> None:
        """Move on without telling the sink."""
        self.flush()
        self._flushed = self._position = self._position + size

    def unread(self, text: str) -> None:
        """Go back over `text`, the last that was passed."""
        self.flush()
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self.base = self.offset - len(text)
            self._text, self._position = text + self._text[self._position :], 0
        self._flushed = self._position

    def ahead(self, size: int) -> str:
        """The next characters, as far as they have arrived."""
        return self._text[self._position : self._position + size]

    def held_back(self) -> str:
        return self._text[self._position :]

    def ends_within(self, markers: Markers) -> bool:
        """After a failed `peek`: whether the text ended before a marker could be ruled out."""
        return self.ended and markers.at(self._text, self._position, ended=False) is True

    def peek(self, markers: Markers) -> Reading[Hit | None]:
        """The marker that is right here, if any."""
        while (hit := markers.at(self._text, self._position, self.ended)) is True:
            yield
        return hit or None

    def accept(self, markers: Markers) -> Reading[Hit | None]:
        """Pass the marker that is right here, if any."""
        if hit := (yield from self.peek(markers)):
            self._position += hit.size
        return hit

    def until(self, markers: Markers) -> Reading[Hit | None]:
        """Move up to the next marker, or to the end of the text."""
        search = markers.start.search
        while True:
            if found := search(self._text, self._position):
                self._position = found.start()
                if hit := (yield from self.peek(markers)):
                    return hit
                self._position += 1
                continue
            self._position = len(self._text)
            if self.ended:
                return None
            self.wake = search
            yield

    def skip(self, run: re.Pattern[str], wake: Search | None = None) -> Reading[str]:
        """Pass a run of text. Returns the character that stopped it, or "" at the end of the text."""
        while True:
            if found := run.match(self._text, self._position):
                self._position = found.end()
            if self._position < len(self._text) or self.ended:
                return self.ahead(1)
            self.wake = wake
            yield

    def wait_for(self, size: int) -> Reading[str]:
        """The next `size` characters, or fewer at the end of the text."""
        while len(self._text) - self._position < size and not self.ended:
            yield
        return self.ahead(size)
