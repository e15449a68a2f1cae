"""Finding the end of a bracketed value: JSON, a Python literal or Gemma's key:value.

While a value streams, only its strings and brackets are followed. It is parsed once, when it is whole.
"""

import re
from abc import abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

from toolwire.core.limits import Limits
from toolwire.formats.cursor import SPACE, Cursor, Resumable, Tape
from toolwire.formats.grammars.base import Grammar, Parse, Parsed, Schema, Surroundings
from toolwire.formats.markers import Marker, Markers

DOUBLE_QUOTED = r'"[^"\\]*+(?:\\.[^"\\]*+)*"'
_LOOK_BACK = 64


@dataclass(frozen=True)
class _Quote:
    closer: Markers
    body: re.Pattern[str]
    wake: re.Pattern[str]


class Lexicon:
    """The strings and brackets of one grammar.

    Args:
        quotes: Those whose strings have backslash escapes, the longest first.
        raw_quote: One whose strings have no escapes.
    """

    def __init__(self, quotes: tuple[str, ...], raw_quote: str = "", *, parentheses: bool = False) -> None:
        self.raw_quote = Markers(Marker(raw_quote, exact=True)) if raw_quote else Markers()
        self.quotes: dict[Marker, _Quote | None] = {Marker(raw_quote, exact=True): None} if raw_quote else {}
        for quote in quotes:
            marker, char = Marker(quote), quote[0]
            body = re.compile(rf"[^{char}\\]*+(?:\\.[^{char}\\]*+)*", re.DOTALL)
            self.quotes[marker] = _Quote(Markers(marker), body, re.compile(rf"{char}|\\\Z"))
        self.openers = Markers(*self.quotes)
        # Outside a string, "<" and "`" can only be markup, so the value was not closed.
        stops = {*"{}[]<`", *("()" if parentheses else ""), *raw_quote[:1], *(quote[0] for quote in quotes)}
        chars = re.escape("".join(sorted(stops)))
        plain = f"[^{chars}]*+"
        if '"""' not in quotes and not raw_quote:
            plain += f"(?:{DOUBLE_QUOTED}{plain})*"  # Whole strings in one step, for speed.
        self.plain = re.compile(plain, re.DOTALL)
        self.wake = re.compile(f"[{chars}]")

    def pass_value(self, tape: Tape, outer_levels: int = 0) -> Resumable[bool]:
        """Pass the value at the cursor, and say whether it was closed.

        `outer_levels` is how many of its levels are not part of the arguments.
        """
        cursor, depth = tape.cursor, 0
        while char := (yield from cursor.skip(self.plain, self.wake.search)):
            if hit := (char not in "{}]()" and (yield from cursor.peek(self.openers))):
                quote = self.quotes[hit.marker]
                opens_string = quote or _is_where_a_value_starts(tape)
                cursor.advance(hit.size)
                if quote:
                    yield from _pass_string(cursor, quote)
                elif opens_string and (closer := (yield from cursor.until(self.raw_quote))):
                    cursor.advance(closer.size)
            elif char in "{[(":
                cursor.advance(1)
                depth += 1
                if depth - outer_levels > tape.limits.nesting and tape.announced:
                    cursor.flush()  # The limit that was passed first is the one to report.
                    raise tape.limits.passed("nesting")
            elif char in "}])":
                cursor.advance(1)
                depth -= 1
                if not depth:
                    return True
            else:
                break
        return False


def _is_where_a_value_starts(tape: Tape) -> bool:
    """In {item:wing nuts<|"|>} the quote is not: it ends a string whose opening quote is missing."""
    end = tape.mark()
    return tape.text(max(end - _LOOK_BACK, 0), end).rstrip()[-1:] in "{[,:"


def _pass_string(cursor: Cursor, quote: _Quote) -> Resumable[None]:
    while char := (yield from cursor.skip(quote.body, quote.wake.search)):
        if char == "\\":
            cursor.advance(len((yield from cursor.wait_for(2))))
        elif (yield from cursor.accept(quote.closer)):
            return
        else:
            cursor.advance(1)


@lru_cache(maxsize=256)
def _markers(tail: str) -> Markers:
    return Markers(Marker(tail))


@dataclass(frozen=True)
class Bracketed(Grammar):
    """A grammar whose arguments are one value in brackets."""

    opening: ClassVar[str] = "{"

    @property
    @abstractmethod
    def lexicon(self) -> Lexicon: ...

    @property
    def outer_levels(self) -> int:
        return 0

    @abstractmethod
    def parse(self, text: str, limits: Limits) -> Parsed:
        """The arguments that the whole value spells."""

    def starts(self, around: Surroundings, *, sure: bool = False) -> list[str]:
        return [self.opening]

    def read(self, tape: Tape, around: Surroundings, schema: Schema) -> Resumable[Parse | None]:
        cursor, limits = tape.cursor, tape.limits
        tail = _markers(around.tail) if around.tail.strip() else None
        first = yield from cursor.skip(SPACE)
        start, closed = tape.mark(), False
        if first == self.opening:
            closed = yield from self.lexicon.pass_value(tape, self.outer_levels)
        elif tail and self.is_json:
            # No arguments at all, or ones that are fenced or encoded twice.
            closed = bool((yield from cursor.until(tail)))
        text = tape.text(start)
        tape.fall_silent()
        if closed and tail:
            yield from cursor.skip(SPACE)
            closed = bool((yield from cursor.accept(tail)))

        def parse() -> Parsed:
            if len(text) > limits.argument_chars:
                raise limits.passed("argument_chars")
            return self.parse(text, limits) if text or self.holds_name else Parsed({})

        return parse if closed else None
