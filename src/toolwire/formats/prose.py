"""Emits a model's text, and tells whether call markup in it is only an example, a quotation or a copy."""

import base64
import html
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from toolwire.core.conversation import Media, Message, Opaque, to_json
from toolwire.core.events import Event
from toolwire.formats.blocks import ScannedCall
from toolwire.formats.description import Format
from toolwire.formats.markers import lead

# Emitting content and reasoning: trimming white space, and tracking code blocks and quotations.

CLOSING_QUOTES = dict(zip("\"'“‘„«「『", "\"'”’“»」』", strict=True))

_MARK = re.compile(
    r'`+|~{3,}|(?<=\n)"{3}|(?<=\S)"{3}(?=\n)|\n[ \t\r]*+\n'
    r"""|(?P<quote>["“”‘„«»「」『』]|(?<!\w)'|['’](?!\w))"""
)
# Before any other character, " and ' are inches, apostrophes and the ends of quotations.
_BEFORE_QUOTE = " \t\n([{:*_—，："
_BLOCK_QUOTE = re.compile(r" {0,3}(?:(?:[-*+]|\d+[.)]) +)?>+(?:[\s\w]|\Z)")
_FENCE_INFO = re.compile(r"[^`\n]{0,200}+\n")
_LANGUAGE = re.compile(r"[A-Za-z0-9]{0,20}+\r?\n")
# A fence may stand in a quotation or in a list's item.
_LINE_START = re.compile(r"[ \t>]*+(?:(?:[-*+]|\d+[.)]) +)?")
# An escaped backtick, or one that is typed for an apostrophe.
_NO_OPENER = re.compile(r"(?<=\\)`|(?<=[A-Za-z])`[a-z]{1,2}\s")
_LINE_END = re.compile(r"[ \t\r]*+\n")
_LINE_OR_TEXT_END = re.compile(r"[ \t\r]*+(?:\n|\Z)")
_LAST_WORD = re.compile(r"(?<![\w.-])[\w.-]++\s*+\Z")
_HTML_QUOTE = re.compile(r"<(/?)(?:pre|code|samp|blockquote)(?: [^<>\n]{0,80})?>")
_INDENT = 24
_RECENT_CHARS = 2048
_LONGEST_WORD = 256


class Prose:
    """Passes text on, and holds back the `space` characters at its ends until they prove to be inside it.

    Attributes:
        fence: The run that opened the code fence in which the text stood at the last `catch_up`.
        span: The same for inline code.
        span_is_empty: Whether the text ends in a run that opens inline code.
        quote: The quotation mark that was open at the last `catch_up`.
        is_set_off: Whether the text then stood in a block quote or in code that is indented or in HTML.
    """

    def __init__(self, event: Callable[[str], Event], space: str) -> None:
        self.started = False
        self.drops_leading = ""
        self.fence = self.span = self.quote = ""
        self.span_is_empty = self.is_set_off = False
        self._line = ""
        self._may_indent = self._has_words = self._is_in_html = False
        self._fence_column: int | None = None
        self._event = event
        self._space = space
        self._held: list[str] = []
        self._unseen: list[str] = []
        self._seen = "\n"
        self._recent = ""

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
        if not self._unseen:
            return
        unseen = "".join(self._unseen)
        text = self._seen + unseen
        self._recent = (self._recent + unseen[-_RECENT_CHARS:])[-_RECENT_CHARS:]
        self._unseen.clear()
        self.span_is_empty = False
        for mark in _MARK.finditer(text, len(self._seen)):
            if mark["quote"]:
                self._follow_quote(mark[0], text[mark.start() - 1])
                continue
            _, line_break, before = text[max(mark.start() - _INDENT, 0) : mark.start()].rpartition("\n")
            column = len(before) if line_break and _LINE_START.fullmatch(before) else None
            if not self.fence:
                self._follow(mark, before[-1:], column)
            elif self._closes_fence(mark, before[-1:], column):
                self.fence = ""
        self._follow_html(text)
        self._seen = text[-_INDENT:]
        self._follow_lines(unseen)

    def pass_markup(self) -> None:
        """Note that real markup stood here, so that what follows it is in no quotation."""
        self._recent, self.quote, self._line, self._may_indent = "", "", ".", False

    def is_right_after_markup(self) -> bool:
        return not self._recent.strip()

    def ends_in_quote(self) -> bool:
        return bool(self.quote) and self._seen.endswith(self.quote)

    def take_recent(self) -> str:
        """The end of the text that came between the last use of this method and the last `catch_up`."""
        recent, self._recent = self._recent, ""
        return recent

    def last_word(self) -> str:
        """The word, with any space after it, in which the text ended at the last `catch_up`."""
        found = _LAST_WORD.search(self._recent, max(len(self._recent) - _LONGEST_WORD, 0))
        return found[0] if found else ""

    def is_between_sentences(self) -> bool:
        """Whether the text ended with a line or a sentence at the last `catch_up`."""
        return self._recent.rstrip(" \t")[-1:] in "\n.!?。！？"

    def _follow_quote(self, mark: str, previous: str) -> None:
        if self.fence or self.span:
            return
        if self.quote:
            self.quote = "" if mark == CLOSING_QUOTES[self.quote] else self.quote
        elif mark in CLOSING_QUOTES and (previous in _BEFORE_QUOTE or not mark.isascii()):
            self.quote = mark

    def _follow_html(self, text: str) -> None:
        """A tag opens something at the start of a line, after another tag, or right before the marker.

        In "wrap it in <code> tags" it opens nothing.
        """
        for tag in _HTML_QUOTE.finditer(text):
            if tag.end() <= len(self._seen) or self.fence:
                continue
            if tag[1]:
                self._is_in_html = False
            elif text.endswith(("\n", ">"), 0, tag.start()) or tag.end() == len(text):
                self._is_in_html = True

    def _follow_lines(self, text: str) -> None:
        """Indented text is code after a blank line, a colon or more such code, but not as a reply's start."""
        *ended, last = (self._line + text).split("\n")
        for line in ended:
            words = line.rstrip()
            self._has_words |= bool(words)
            is_code = self._may_indent and line.startswith(("    ", "\t"))
            self._may_indent = self._has_words and (is_code or words[-1:] in ":：")
        self._line = last if len(last) <= 2 * _INDENT else last[:_INDENT] + last[-_INDENT:]
        is_code = self._may_indent and last.startswith(("    ", "\t"))
        self.is_set_off = is_code or self._is_in_html or bool(_BLOCK_QUOTE.match(last))

    def _follow(self, mark: re.Match[str], previous: str, column: int | None) -> None:
        """`column` is None for a mark that does not start its line."""
        run, text, end = mark[0], mark.string, mark.end()
        info = _FENCE_INFO if column is not None else _LANGUAGE if run[0] == "`" else None
        # Whatever stray one came before, a backtick that hangs on to a marker is there to quote it.
        if run[0] == "`" and previous == " " and end == len(text):
            self.span = ""
        if run[0] == "\n" or run[:3] == self.span:
            self.span = ""
        elif len(run) >= 3 and info and info.match(text, end):
            self.fence, self.span, self._fence_column = run, "", column
        elif run[0] == "`" and not self.span and not _NO_OPENER.match(text, mark.start()):
            self.span, self.span_is_empty = run[:3], end == len(text)

    def _closes_fence(self, mark: re.Match[str], previous: str, column: int | None) -> bool:
        if not mark[0].startswith(self.fence):
            return False
        if column is None:  # Markdown does not allow it, but models do close a fence on the code's last line.
            return not previous.isspace() and bool(_LINE_END.match(mark.string, mark.end()))
        is_nested = self._fence_column is not None and column >= self._fence_column + 4
        return not is_nested and bool(_LINE_OR_TEXT_END.match(mark.string, mark.end()))


# Whether a call in a model's text is only repeated from what it was shown, such as a web page.

_ESCAPE = re.compile(r"\\++(?:u([0-9a-fA-F]{4})|[nrt])?")
# What a model changes as it copies: white space, the kind of quotation mark, and a block quote's marks.
_LAYOUT = re.compile(r"""(?m)^[ \t>]++|[\s"'\ud800-\udfff\U00010000-\U0010ffff]""")
_TEXT_TYPE = re.compile(r"text/|json|xml|yaml|markdown")


class Echoes:
    """Looks for calls in a history. It is read only once the model has written a call as text."""

    def __init__(self, history: Sequence[Message] = ()) -> None:
        self._history = history
        self._plain: dict[int, str] = {}

    def is_from_data(self, call: ScannedCall, format: Format) -> bool:
        """Whether a tool's result or an attached document holds the call."""
        return self._holds(self._texts[0], call, format)

    def is_from_user(self, call: ScannedCall, format: Format) -> bool:
        """Whether the user's own words or the system prompt hold the call."""
        return self._holds(self._texts[1], call, format)

    @cached_property
    def _texts(self) -> tuple[list[str], list[str]]:
        data: list[str] = []
        typed: list[str] = []
        for message in self._history:
            is_result = message.role in ("tool", "function")
            if is_result or (message.role == "user" and len(message.parts) > 1):
                data.append(message.text)
            elif message.role != "assistant":
                typed.append(message.text)
            data += _attached(message)
        return data, typed

    def _holds(self, texts: list[str], call: ScannedCall, format: Format) -> bool:
        """Whether one of `texts` holds the call together with a marker of the format.

        Without a marker, the text only describes a call, as a plan or an error message does.
        """
        named = [text for text in texts if call.name in text] if call.name else []
        if not named:
            return False
        written = _plain(call.raw)
        markers = {_plain(block.open or lead(block.forms[0].head)) for block in format.blocks}
        for text in named:
            if id(text) not in self._plain:
                self._plain[id(text)] = _plain(text)
            shown = self._plain[id(text)]
            if written in shown and (format.channels or "<|" in written or any(m in shown for m in markers)):
                return True
        return False


def _attached(message: Message) -> Iterator[str]:
    for part in message.parts:
        if type(part) is Opaque:
            yield to_json(part.value)
        elif type(part) is Media and part.kind == "file":
            if part.written and not part.url:
                yield to_json(part.written[1])
            elif (inline := part.inline()) and _TEXT_TYPE.search(inline[0]):
                with suppress(ValueError):
                    yield base64.b64decode(inline[1]).decode(errors="replace")


def _plain(text: str) -> str:
    """The text without the escapes of JSON and HTML, and without its layout."""
    unescaped = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else "", text)
    with suppress(ValueError):  # An entity's number may be too long to read.
        unescaped = html.unescape(unescaped)
    return _LAYOUT.sub("", unescaped)
