"""The text of what may be a call, kept until it is known what it is."""

from io import StringIO

from toolwire.events import CallProgress, Event
from toolwire.formats.cursor import Cursor
from toolwire.limits import Limits


class Tape:
    """Records all that the cursor passes from now on, and reports it while a call is announced."""

    def __init__(self, cursor: Cursor, limits: Limits) -> None:
        self.cursor = cursor
        self.limits = limits
        self.announced = False
        self.holds_call = False
        self._buffer = StringIO(newline="")
        self._size = 0
        self._index = 0
        self._name = ""
        self._ceiling = 0
        cursor.send_to(self.write)

    def write(self, text: str) -> list[Event]:
        self._size += self._buffer.write(text)
        if not self.announced:
            return []
        if self._size > self._ceiling:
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

    def announce(self, index: int, name: str, start: int) -> None:
        """Report the text from `start` on as the progress of a call, whose arguments start here."""
        self.cursor.events.append(CallProgress(index, name, self.text(start)))
        self._index, self._name = index, name
        self._ceiling = self._size + self.limits.argument_chars
        self.announced = self.holds_call = True

    def fall_silent(self) -> None:
        self.cursor.flush()
        self.announced = False
