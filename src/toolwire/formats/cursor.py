"""A reading position in text that is still arriving.

The grammars are generators over a `Cursor`. They read as if the whole text were there, and pause
where it is not, so that the result cannot depend on where the chunks were cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from io import StringIO
from typing import TypeVar

from toolwire.core.events import CallProgress, Event
from toolwire.core.limits import Limits
from toolwire.formats.markers import Hit, Markers

T = TypeVar("T")
# A read that pauses where the text runs out, and resumes when more has come.
Resumable = Generator[None, None, T]
Sink = Callable[[str], list[Event]]
Search = Callable[[str], object]

SPACE = re.compile(r"\s*")


def discard(text: str) -> list[Event]:
    """The sink for markup."""
    return []


class Cursor:
    """Moves over the text, and hands what it passes to `sink`.

    Attributes:
        wake: A fast path. While the reader is paused with no unread text, this searches for what the
            reader is waiting for. A chunk with no match goes straight to `sink`, and the reader stays paused.
        ended: Whether all the text has arrived.
        cut: Whether the text is truncated: it ended before the model had finished.
        base: The offset of the buffer in the whole text. Chunks that went straight to `sink` count too.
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
        """Add a chunk to the buffer, and discard the text that has been passed."""
        self.base += self._position
        self._text = self._text[self._position :] + text
        self._position = self._flushed = 0
        self.wake = None

    def flush(self) -> None:
        """Hand the text that has been passed since the last flush to the sink."""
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
        """Skip `size` characters without handing them to the sink."""
        self.flush()
        self._flushed = self._position = self._position + size

    def unread(self, text: str) -> None:
        """Put `text` in front of what is still to be read. It is usually the text that was just passed."""
        self.flush()
        if self._text.endswith(text, 0, self._position):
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
        """After a failed `peek`: whether the text ended in what could be the start of a marker."""
        return self.ended and markers.at(self._text, self._position, ended=False) is True

    def peek(self, markers: Markers) -> Resumable[Hit | None]:
        """The marker that is right here, if any."""
        while (hit := markers.at(self._text, self._position, self.ended)) is True:
            yield
        return hit or None

    def accept(self, markers: Markers) -> Resumable[Hit | None]:
        """Pass the marker that is right here, if any."""
        if hit := (yield from self.peek(markers)):
            self._position += hit.size
        return hit

    def until(self, markers: Markers) -> Resumable[Hit | None]:
        """Move up to the next marker, or to the end of the text."""
        search = markers.search.search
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

    def skip(self, run: re.Pattern[str], wake: Search | None = None) -> Resumable[str]:
        """Pass a run of text. Returns the character that stopped it, or "" at the end of the text."""
        while True:
            if found := run.match(self._text, self._position):
                self._position = found.end()
            if self._position < len(self._text) or self.ended:
                return self.ahead(1)
            self.wake = wake
            yield

    def is_at_any(self, words: Iterable[str]) -> Resumable[bool]:
        """Whether one of `words` starts here, in any letter case. Waits only while one still could."""
        lowered = [word.lower() for word in words]
        longest = max(map(len, lowered), default=0)
        while True:
            ahead = self.ahead(longest).lower()
            if any(ahead.startswith(word) for word in lowered):
                return True
            if self.ended or not any(word.startswith(ahead) for word in lowered):
                return False
            yield

    def wait_for(self, size: int) -> Resumable[str]:
        """The next `size` characters, or fewer at the end of the text."""
        while len(self._text) - self._position < size and not self.ended:
            yield
        return self.ahead(size)


class Tape:
    """Records the text that the cursor passes from now on, so that it can be read again or given back.

    The text is held until it is known whether it is a call. A mark is an offset into the recording. After
    `announce`, the text also goes out as `CallProgress` events.
    """

    def __init__(self, cursor: Cursor, limits: Limits) -> None:
        self.cursor = cursor
        self.limits = limits
        self.announced = False
        self.holds_call = False
        self._buffer = StringIO(newline="")
        self._size = 0
        self._index = 0
        self._name = ""
        self._max_size = 0
        cursor.send_to(self.write)

    def write(self, text: str) -> list[Event]:
        self._size += self._buffer.write(text)
        if not self.announced:
            return []
        if self._size > self._max_size:
            raise self.limits.passed("argument_chars")
        return [CallProgress(self._index, self._name, text)]

    def mark(self) -> int:
        """The cursor's place on the tape."""
        self.cursor.flush()
        return self._size

    def text(self, start: int = 0, end: int | None = None) -> str:
        size = (self.mark() if end is None else end) - start
        self._buffer.seek(start)
        text = self._buffer.read(size)
        self._buffer.seek(self._size)
        return text

    def rewind(self, mark: int) -> None:
        """Give the text after `mark` back to the cursor."""
        self.cursor.unread(self.text(mark))
        self._size = self._buffer.seek(self._buffer.truncate(mark))

    def announce(self, index: int, name: str, start: int, call_id: str) -> None:
        """Report the text from `start` on as the progress of a call, whose arguments start here."""
        self.cursor.events.append(CallProgress(index, name, self.text(start), call_id))
        self._index, self._name = index, name
        self._max_size = self._size + self.limits.argument_chars
        self.announced = self.holds_call = True

    def stop_announcing(self) -> None:
        self.cursor.flush()
        self.announced = False
