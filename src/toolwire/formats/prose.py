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

# Finds what opens or closes code or a quotation: backticks, "~~~", triple quotes at the start or end of a
# line, a blank line (which ends inline code), and quotation marks other than an apostrophe inside a word.
_MARK = re.compile(
    r'`+|~{3,}|(?<=\n)"{3}|(?<=\S)"{3}(?=\n)|\n[ \t\r]*+\n'
    r"""|(?P<quote>["“”‘„«»「」『』]|(?<!\w)'|['’](?!\w))"""
)
# An ASCII quotation mark opens a quotation only after one of these characters. After any other, it is an inch
# sign (5"), an apostrophe or the end of a quotation.
_BEFORE_QUOTE = " \t\n([{:*_—，："
_BLOCK_QUOTE = re.compile(r" {0,3}(?:(?:[-*+]|\d+[.)]) +)?>+(?:[\s\w]|\Z)")
# What follows an opening fence: anything if the fence starts its line, and otherwise only a language's name.
_FENCE_INFO = re.compile(r"[^`\n]{0,200}+\n")
_LANGUAGE = re.compile(r"[A-Za-z0-9]{0,20}+\r?\n")
# What may precede a fence on its line: indentation, a block quote's ">" and a list item's bullet.
_LINE_START = re.compile(r"[ \t>]*+(?:(?:[-*+]|\d+[.)]) +)?")
# A backtick that opens no code: an escaped one, or one that is typed for an apostrophe, as in "it`s ".
_NO_OPENER = re.compile(r"(?<=\\)`|(?<=[A-Za-z])`[a-z]{1,2}\s")
_LINE_END = re.compile(r"[ \t\r]*+\n")
_LINE_OR_TEXT_END = re.compile(r"[ \t\r]*+(?:\n|\Z)")
_LAST_WORD = re.compile(r"(?<![\w.-])[\w.-]++\s*+\Z")
_HTML_QUOTE = re.compile(r"<(/?)(?:pre|code|samp|blockquote)(?: [^<>\n]{0,80})?>")
_INDENT = 24
_RECENT_CHARS = 2048
_LONGEST_WORD = 256


class Prose:
    """Turns content or reasoning into events, and tracks whether the text is inside code or a quotation.

    Trailing `space` characters are held back until more text follows, since they may belong to markup.

    Attributes:
        fence: The opening backticks or tildes of the code block that was open at the last `catch_up`.
        span: The opening backticks of the inline code that was open then.
        span_is_empty: Whether the text ends right after the backticks that open inline code.
        quote: The quotation mark that was open at the last `catch_up`.
        is_in_block_quote_or_code: Whether the text was then in a block quote, indented code or HTML code.
    """

    def __init__(self, event: Callable[[str], Event], space: str) -> None:
        self.started = False
        self.drops_leading = ""
        self.fence = self.span = self.quote = ""
        self.span_is_empty = self.is_in_block_quote_or_code = False
        self._line = ""
        self._may_indent = self._has_words = self._is_in_html = False
        self._fence_column: int | None = None
        self._event = event
        self._space = space
        self._held: list[str] = []
        self._unscanned: list[str] = []
        self._scanned_tail = "\n"
        self._recent = ""

    def write(self, text: str) -> list[Event]:
        self._unscanned.append(text)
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
        """Note that markup came first. If no text has been emitted yet, leading white space is dropped."""
        if not self.started:
            self._held.clear()
            self.drops_leading = self._space or "\r\n"

    def release(self) -> list[Event]:
        """Emit the trailing white space that was held back."""
        held = "".join(self._held)
        return [self._event(held)] if held else []

    def catch_up(self) -> None:
        """Update the state of code and quotations from the text written since the last call.

        It is called only when a marker is found, so text without markers is never scanned.
        """
        if not self._unscanned:
            return
        unscanned = "".join(self._unscanned)
        text = self._scanned_tail + unscanned
        self._recent = (self._recent + unscanned[-_RECENT_CHARS:])[-_RECENT_CHARS:]
        self._unscanned.clear()
        self.span_is_empty = False
        for mark in _MARK.finditer(text, len(self._scanned_tail)):
            if mark["quote"]:
                self._follow_quote(mark[0], text[mark.start() - 1])
                continue
            _, line_break, before = text[max(mark.start() - _INDENT, 0) : mark.start()].rpartition("\n")
            column = len(before) if line_break and _LINE_START.fullmatch(before) else None
            if not self.fence:
                self._follow_code_mark(mark, before[-1:], column)
            elif self._closes_fence(mark, before[-1:], column):
                self.fence = ""
        self._follow_html(text)
        self._scanned_tail = text[-_INDENT:]
        self._follow_lines(unscanned)

    def pass_markup(self) -> None:
        """Note that real markup stood here, so that what follows it is in no quotation."""
        self._recent = self.quote = ""
        self._may_indent = False
        self._line = "."  # Stands for the markup, so that the line does not count as blank or indented.

    def is_right_after_markup(self) -> bool:
        return not self._recent.strip()

    def ends_in_quote(self) -> bool:
        return bool(self.quote) and self._scanned_tail.endswith(self.quote)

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
        """Track whether the text is inside <pre>, <code>, <samp> or <blockquote>.

        An opening tag counts at the start of a line, after another tag, or right before the call marker that
        is being judged. In "wrap it in <code> tags" it opens nothing.
        """
        for tag in _HTML_QUOTE.finditer(text):
            if tag.end() <= len(self._scanned_tail) or self.fence:
                continue
            if tag[1]:
                self._is_in_html = False
            elif text.endswith(("\n", ">"), 0, tag.start()) or tag.end() == len(text):
                self._is_in_html = True

    def _follow_lines(self, text: str) -> None:
        """Track indented code and block quotes.

        An indented line is code if it follows a blank line, a line that ends in a colon, or more such code.
        Indentation at the very start of a reply is not code.
        """
        *ended, last = (self._line + text).split("\n")
        for line in ended:
            words = line.rstrip()
            self._has_words |= bool(words)
            is_code = self._may_indent and line.startswith(("    ", "\t"))
            self._may_indent = self._has_words and (is_code or words[-1:] in ":：")
        self._line = last if len(last) <= 2 * _INDENT else last[:_INDENT] + last[-_INDENT:]
        is_code = self._may_indent and last.startswith(("    ", "\t"))
        self.is_in_block_quote_or_code = is_code or self._is_in_html or bool(_BLOCK_QUOTE.match(last))

    def _follow_code_mark(self, mark: re.Match[str], previous: str, column: int | None) -> None:
        """Open or close code at `mark`, outside a fence. `column` is None unless it starts its line."""
        run, text, end = mark[0], mark.string, mark.end()
        info = None
        if column is not None:
            info = _FENCE_INFO
        elif run[0] == "`":
            info = _LANGUAGE
        # In "use `<tool_call>", the backtick opens code even if a stray backtick came earlier.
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
    """Tells whether a call was copied from the history, which is read only once a call is found."""

    def __init__(self, history: Sequence[Message] = ()) -> None:
        self._history = history
        self._normalized_texts: dict[int, str] = {}

    def is_from_data(self, call: ScannedCall, format: Format) -> bool:
        """Whether a tool's result or an attached document holds the call."""
        data, _ = self._texts
        return self._holds(data, call, format)

    def is_from_user(self, call: ScannedCall, format: Format) -> bool:
        """Whether the user's own words or the system prompt hold the call."""
        _, from_user = self._texts
        return self._holds(from_user, call, format)

    @cached_property
    def _texts(self) -> tuple[list[str], list[str]]:
        """The history's untrusted texts, and those that the user or the developer wrote.

        A user message with several parts counts as untrusted, since one part may be a document.
        """
        data: list[str] = []
        from_user: list[str] = []
        for message in self._history:
            is_result = message.role in ("tool", "function")
            if is_result or (message.role == "user" and len(message.parts) > 1):
                data.append(message.text)
            elif message.role != "assistant":
                from_user.append(message.text)
            data += _attached(message)
        return data, from_user

    def _holds(self, texts: list[str], call: ScannedCall, format: Format) -> bool:
        """Whether one of `texts` holds the call together with a marker of the format.

        Without a marker, the text only describes a call, as a plan or an error message does.
        """
        naming_tool = [text for text in texts if call.name in text] if call.name else []
        if not naming_tool:
            return False
        written = _normalized(call.raw)
        is_markup_itself = format.channels or "<|" in written
        markers = {_normalized(block.open or lead(block.forms[0].head)) for block in format.blocks}
        for text in naming_tool:
            if id(text) not in self._normalized_texts:
                self._normalized_texts[id(text)] = _normalized(text)
            shown = self._normalized_texts[id(text)]
            if written in shown and (is_markup_itself or any(marker in shown for marker in markers)):
                return True
        return False


def _attached(message: Message) -> Iterator[str]:
    """The text of each file or unknown part that is attached to the message."""
    for part in message.parts:
        if type(part) is Opaque:
            yield to_json(part.value)
        elif type(part) is Media and part.kind == "file":
            if part.written and not part.url:
                yield to_json(part.written[1])
            elif (inline := part.inline()) and _TEXT_TYPE.search(inline[0]):
                with suppress(ValueError):
                    yield base64.b64decode(inline[1]).decode(errors="replace")


def _normalized(text: str) -> str:
    """The text without the escapes of JSON and HTML, and without its layout."""
    unescaped = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else "", text)
    with suppress(ValueError):  # An entity's number may be too long to read.
        unescaped = html.unescape(unescaped)
    return _LAYOUT.sub("", unescaped)
