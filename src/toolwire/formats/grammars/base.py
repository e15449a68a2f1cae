"""What every grammar does, and the readers of values that several of them share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from toolwire.core.arguments import Unreadable, read_value, schema_types
from toolwire.core.arguments.schema import Schema
from toolwire.core.limits import Limits
from toolwire.formats.cursor import SPACE, Cursor, Resumable, Tape
from toolwire.formats.grammars.rules import Rules
from toolwire.formats.markers import Marker, Markers


class PastCall(NamedTuple):
    """A call to be written. `number` is the value of the format's `{index}`."""

    name: str
    args: dict[str, Any]
    id: str = ""
    number: int = 1


class Surroundings(NamedTuple):
    """The markup around a call's arguments: the call's own head and tail, and its block's."""

    head: str = ""
    tail: str = ""
    open: str = ""
    close: str = ""
    one_call_a_block: bool = True


class Parsed(NamedTuple):
    """A call's arguments. `name` and `id` are set by a grammar that holds them too."""

    args: dict[str, Any]
    repairs: Sequence[str] = ()
    name: str = ""
    id: str = ""


# Parses arguments whose end has been found. It raises `Unreadable` or `LimitError`.
Parse = Callable[[], Parsed]


def dump(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


@dataclass(frozen=True)
class Grammar(ABC):
    """One way of spelling arguments."""

    # Whether the tool's name is inside the arguments' own syntax, and not in the call's head.
    holds_name: ClassVar[bool] = False
    # Whether calls may stand in a list: [a, b].
    can_be_listed: ClassVar[bool] = False
    # Whether such a list is one expression, so that one broken call spoils all of them.
    list_is_one_expression: ClassVar[bool] = False
    # Whether the text is JSON, whose own escapes can hide a marker without changing a value.
    is_json: ClassVar[bool] = False

    @property
    def markup(self) -> str:
        """The grammar's own markers, which have to be escaped in other people's text."""
        return ""

    def last_marker(self) -> str:
        """The markup that ends a raw value. Empty where values are quoted."""
        return ""

    @abstractmethod
    def starts(self, around: Surroundings, *, sure: bool = False) -> list[str]:
        """The markup with which the arguments can start. With `sure`, enough of it to rule out other text."""

    def peek_name(self, cursor: Cursor) -> Resumable[str]:
        """The tool's name, if the grammar holds it and it comes before the arguments."""
        yield from ()
        return ""

    @abstractmethod
    def read(self, tape: Tape, around: Surroundings, schema: Schema) -> Resumable[Parse | None]:
        """Pass the arguments and the call's tail. Returns None if their end was not found."""

    @abstractmethod
    def write(self, call: PastCall) -> str:
        """The text between the call's head and its tail."""

    @abstractmethod
    def constrain(self, rules: Rules, name: str, parameters: Schema) -> str:
        """A piece of Lark grammar that allows only arguments which fit `parameters`."""


@dataclass(frozen=True)
class NoArguments(Grammar):
    """For a call that is all head, such as <invoke name="now" />."""

    def starts(self, around: Surroundings, *, sure: bool = False) -> list[str]:
        return [""]

    def read(self, tape: Tape, around: Surroundings, schema: Schema) -> Resumable[Parse | None]:
        yield from ()
        return lambda: Parsed({})

    def write(self, call: PastCall) -> str:
        return ""

    def constrain(self, rules: Rules, name: str, parameters: Schema) -> str:
        return ""


# Finding the end of a bracketed value: JSON, a Python literal or Gemma's key:value.
#
# While a value streams, only its strings and brackets are followed. It is parsed once, when it is whole.

DOUBLE_QUOTED = r'"[^"\\]*+(?:\\.[^"\\]*+)*"'
_LOOK_BACK = 64


@dataclass(frozen=True)
class _Quote:
    """Patterns for one kind of string: its closing mark, its body, and `Cursor.wake` for that body."""

    closer: Markers
    body: re.Pattern[str]
    wake: re.Pattern[str]


class Lexicon:
    """Knows the strings and brackets of one grammar, which is enough to find where a value ends.

    Args:
        quotes: The quotation marks whose strings have backslash escapes, the longest first.
        raw_quote: A quotation mark whose strings have no escapes, such as Gemma's <|"|>.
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
        """Pass the value at the cursor. Returns whether its closing bracket was found.

        `outer_levels` is how many levels of nesting wrap the arguments, as {"name": ..., "arguments": ...}
        does. They do not count towards the nesting limit.
        """
        cursor, depth = tape.cursor, 0
        while char := (yield from cursor.skip(self.plain, self.wake.search)):
            if char not in "{}]()" and (hit := (yield from cursor.peek(self.openers))):
                quote = self.quotes[hit.marker]
                opens_string = quote is not None or _is_where_a_value_starts(tape)
                cursor.advance(hit.size)
                if quote:
                    yield from _pass_string(cursor, quote)
                elif opens_string and (closer := (yield from cursor.until(self.raw_quote))):
                    cursor.advance(closer.size)
            elif char in "{[(":
                cursor.advance(1)
                depth += 1
                if depth - outer_levels > tape.limits.nesting and tape.announced:
                    cursor.flush()  # Raises if the size limit was passed before this one.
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
    """Whether a value can start here. In {item:wing nuts<|"|>} it cannot: that quote ends a string."""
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
        start = tape.mark()
        closed = False
        if first == self.opening:
            closed = yield from self.lexicon.pass_value(tape, self.outer_levels)
        elif tail and self.is_json:
            # No arguments at all, or ones that are fenced or encoded twice.
            closed = bool((yield from cursor.until(tail)))
        text = tape.text(start)
        tape.stop_announcing()
        if closed and tail:
            yield from cursor.skip(SPACE)
            closed = bool((yield from cursor.accept(tail)))

        def parse() -> Parsed:
            if len(text) > limits.argument_chars:
                raise limits.passed("argument_chars")
            return self.parse(text, limits) if text or self.holds_name else Parsed({})

        return parse if closed else None


def without_enclosing_newlines(raw: str) -> str:
    """A raw value without the line break after its opening tag and the one before its closing tag."""
    newline = "\r\n" if raw.startswith("\r\n") else "\n"
    return raw.removeprefix(newline).removesuffix(newline)


# The type of a value that was written as raw text: "3" is a number or a string, as the schema says.

JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Chat templates print values with Python's `str`, so models learn these spellings too.
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}


@dataclass
class RawValues:
    """Converts one call's raw text values to JSON types, by `root`, which is the tool's schema.

    Any repair that a value needs is appended to `repairs`.
    """

    root: Mapping[str, Any]
    limits: Limits
    repairs: list[str]

    def literal(self, raw: str) -> Any:
        """The value of text that is known not to be a string."""
        value, repairs = self._read(raw)
        self.repairs += repairs
        return value

    def by_schema(self, raw: str, schema: Any) -> Any:
        """The value of `raw` under `schema`: "3" is 3 for an integer, and stays "3" for a string."""
        types = schema_types(schema, self.root)
        if types == {"string"}:
            return raw
        try:
            value, repairs = self._read(raw)
        except Unreadable:
            if types and "string" not in types and raw.lstrip().startswith(("{", "[")):
                raise
            return raw
        # Text that may be a string stays one, unless it is plainly a value of another allowed type.
        if (not types or "string" in types) and (repairs or not _is_other_type(value, types)):
            return raw
        self.repairs += repairs
        return value

    def _read(self, raw: str) -> tuple[Any, list[str]]:
        word = raw.strip()
        return (_CONSTANTS[word], []) if word in _CONSTANTS else read_value(raw, self.limits)


def _is_other_type(value: Any, types: frozenset[str]) -> bool:
    """Whether `value` is not a string, and has one of `types`. Empty `types` allow any type."""
    if isinstance(value, str):
        return False
    return not types or JSON_TYPES[type(value)] in types or (type(value) is int and "integer" in types)
