"""Content and reasoning on their way out: their edges, and whether they stand inside Markdown code."""

import re
from collections.abc import Callable

from toolwire.events import Event

_CODE_MARK = re.compile(r"`+|~{3,}|\n[ \t\r]*+\n")
_FENCE_INFO = re.compile(r"[^`\n]{0,200}+\n")
_LANGUAGE = re.compile(r"\w{1,20}+\r?\n")
_LINE_END = re.compile(r"[ \t\r]*+\n")
_INDENT = 16


class Prose:
    """Passes text on, and holds back the `space` characters at its ends until they prove to be inside it.

    Attributes:
        fence: The run that opened the code fence in which the text stood at the last `catch_up`.
        span: The same for inline code.
        span_is_empty: Whether that run was the very last of the text.
    """

    def __init__(self, event: Callable[[str], Event], space: str) -> None:
        self.started = False
        self.drops_leading = ""
        self.fence = self.span = ""
        self.span_is_empty = False
        self._event = event
        self._space = space
        self._held: list[str] = []
        self._unseen: list[str] = []
        self._seen = "\n"

    def write(self, text: str) -> list[Event]:
        self._unseen.append(text)
        if self.started and not self._held and text[-1] not in self._space:
            return [self._event(text)]
        if not self.started:
            text = text.lstrip(self.drops_leading)
        body = text.rstrip(self._space)
        if not body:
            self._held.append(text)
            return []
        ready = "".join(self._held) + body
        self._held = [text[len(body) :]] if len(body) < len(text) else []
        self.started = True
        return [self._event(ready)]

    def follow_markup(self) -> None:
        """If nothing has been said yet, the space so far and the space to come belong to the markup."""
        if not self.started:
            self._held.clear()
            self.drops_leading = self._space or "\r\n"

    def release(self) -> list[Event]:
        """The space at the end, where it is to be kept."""
        held = "".join(self._held)
        return [self._event(held)] if held else []

    def catch_up(self) -> None:
        """Follow the code marks so far. Only a marker makes this necessary, so plain text costs nothing."""
        text = self._seen + "".join(self._unseen)
        self._unseen.clear()
        self.span_is_empty = False
        for mark in _CODE_MARK.finditer(text, len(self._seen)):
            before = text[max(mark.start() - _INDENT, 0) : mark.start()]
            self._follow(mark, starts_line=before.rstrip(" \t>").endswith("\n"))
        self._seen = text[-_INDENT:]

    def _follow(self, mark: re.Match[str], starts_line: bool) -> None:
        run, text, end = mark[0], mark.string, mark.end()
        if self.fence:
            alone = starts_line and not text[end : end + 1].isalnum()
            if run.startswith(self.fence) and (alone or _LINE_END.match(text, end)):
                self.fence = ""
        elif run[0] == "\n" or run[:3] == self.span:
            self.span = ""
        elif len(run) >= 3 and (_FENCE_INFO if starts_line else _LANGUAGE).match(text, end):
            self.fence, self.span = run, ""
        elif run[0] == "`" and not self.span:
            self.span, self.span_is_empty = run[:3], end == len(text)
