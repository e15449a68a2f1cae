"""One call's argument text, which servers send in fragments, as growing snapshots, or twice."""

import re

from toolwire.arguments import CutOff, Unreadable, read_value
from toolwire.limits import Limits

_STRUCTURE = re.compile(r'[{}"\\]')


class Fragments:
    """Collects the pieces in linear time.

    A piece that starts with all the text before it is usually a snapshot. But `{"a": ` followed by
    `{"a": 1}` may as well be a nested object, so both readings are kept while both can be true.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.pieces: list[str] = []
        self.size = 0
        self.resent = False
        self._snapshot_at = 0
        self._snapshot_size = 0
        self._restart_scan()

    def _restart_scan(self) -> None:
        self._scanned = self._depth = 0
        self._opened = self._in_string = self._escaping = False

    def add(self, piece: str) -> None:
        length = len(piece)
        if length >= self._snapshot_size > 0 and self._is_snapshot(piece):
            self._snapshot_at, self._snapshot_size = len(self.pieces), 0
            if self.resent or not self._can_be_fragment(piece):
                self.pieces = []  # Events of progress still refer to the old list.
                self._snapshot_at = self.size = 0
                self.resent = True
                self._restart_scan()
        self.pieces.append(piece)
        self._snapshot_size += length
        self.size += length
        if self.size > self._limits.argument_chars:
            raise self._limits.passed("argument_chars")

    def text(self) -> str:
        return "".join(self.pieces)

    def snapshot(self) -> str | None:
        """The second reading, if there still is one."""
        return "".join(self.pieces[self._snapshot_at :]) if self._snapshot_at else None

    def is_placeholder(self) -> bool:
        """Whether this is the `{}` that some servers send ahead of the real arguments."""
        return self.size == 2 and self.text() == "{}"

    def is_closed(self) -> bool:
        """Whether an object has opened and closed. Each character is looked at once, however often asked."""
        for piece in self.pieces[self._scanned :]:
            escaped_at = 0 if self._escaping else -1
            for mark in _STRUCTURE.finditer(piece):
                if mark.start() == escaped_at:
                    continue
                if mark[0] == "\\":
                    escaped_at = mark.end()
                elif mark[0] == '"':
                    self._in_string = not self._in_string
                elif not self._in_string:
                    self._depth += 1 if mark[0] == "{" else -1
                    self._opened = True
            self._escaping = escaped_at == len(piece)
        self._scanned = len(self.pieces)
        return self._opened and self._depth <= 0

    def _is_snapshot(self, piece: str) -> bool:
        so_far = "".join(self.pieces[self._snapshot_at :])
        return piece.startswith(so_far) and so_far.lstrip().startswith("{")

    def _can_be_fragment(self, piece: str) -> bool:
        if self.is_closed():
            return False
        try:
            read_value(self.text() + piece, self._limits)
        except Unreadable as reason:
            return isinstance(reason, CutOff)
        return True
