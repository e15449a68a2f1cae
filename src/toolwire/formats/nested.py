"""The bracketed grammars: JSON, Python literals and Gemma's key:value.

While a value streams, only its strings and brackets are followed. It is read once, when it is whole.
"""

import json
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from toolwire.arguments import read_arguments
from toolwire.formats.cursor import Cursor, Reading
from toolwire.formats.description import Grammar
from toolwire.formats.markers import Marker, Markers
from toolwire.formats.tape import Tape
from toolwire.limits import Limits

GEMMA_QUOTE = '<|"|>'
OPENING = {"json": "{", "gemma": "{", "python": "("}

_DOUBLE = r'"[^"\\]*+(?:\\.[^"\\]*+)*"'
_SINGLE = r"'[^'\\]*+(?:\\.[^'\\]*+)*'"
_PYTHON_TOKEN = (
    r'"""(?:\\.|[^\\])*?"""|' r"'''(?:\\.|[^\\])*?'''|" rf"{_DOUBLE}|{_SINGLE}|(?<![\w.-])([\w.-]++)\s*+="
)
_GEMMA_TOKEN = rf'<\|"\|>(.*?)<\|"\|>|{_DOUBLE}|(?<=[{{,])([^{{}}\[\],:<"]++):'


@dataclass(frozen=True)
class _Quote:
    closer: Markers
    body: re.Pattern[str]
    wake: re.Pattern[str]


@dataclass(frozen=True)
class _Lexicon:
    plain: re.Pattern[str]
    wake: re.Pattern[str]
    openers: Markers
    quotes: dict[Marker, _Quote | None]


@cache
def _lexicon(grammar: Grammar) -> _Lexicon:
    spellings = {"json": ['"', "'"], "python": ['"""', "'''", '"', "'"], "gemma": ['"', GEMMA_QUOTE]}[grammar]
    quotes: dict[Marker, _Quote | None] = {}
    for spelling in spellings:
        marker, char = Marker(spelling), spelling[0]
        body = re.compile(rf"[^{char}\\]*+(?:\\.[^{char}\\]*+)*", re.DOTALL)
        wake = re.compile(rf"{char}|\\\Z")
        quotes[marker] = None if spelling == GEMMA_QUOTE else _Quote(Markers(marker), body, wake)
    # Outside a string, "<" and "`" can only be markup, so the value stopped short.
    stops = r"{}\[\]<`" + "".join({s[0] for s in spellings} - {"<"}) + ("()" if grammar == "python" else "")
    plain = f"[^{stops}]*+"
    if grammar == "json":
        plain += f"(?:{_DOUBLE}{plain})*"
    return _Lexicon(re.compile(plain, re.DOTALL), re.compile(f"[{stops}]"), Markers(*quotes), quotes)


@cache
def _gemma_quote() -> Markers:
    return Markers(Marker(GEMMA_QUOTE))


def pass_value(tape: Tape, grammar: Grammar, envelope: int = 0) -> Reading[bool]:
    """Pass the bracketed value at the cursor, and say whether it was closed.

    `envelope` is how many of its levels are not part of the arguments.
    """
    cursor, lexicon = tape.cursor, _lexicon(grammar)
    depth = 0
    while char := (yield from cursor.skip(lexicon.plain, lexicon.wake.search)):
        if char in "{[(":
            cursor.advance(1)
            depth += 1
            if depth - envelope > tape.limits.nesting and tape.announced:
                cursor.flush()  # The limit that was passed first is the one to report.
                raise tape.limits.passed("nesting")
        elif char in "}])":
            cursor.advance(1)
            depth -= 1
            if not depth:
                return True
        elif not (hit := (yield from cursor.accept(lexicon.openers))):
            break
        elif quote := lexicon.quotes[hit.marker]:
            yield from _pass_string(cursor, quote)
        elif (yield from cursor.until(_gemma_quote())):
            cursor.advance(len(GEMMA_QUOTE))
    return False


def _pass_string(cursor: Cursor, quote: _Quote) -> Reading[None]:
    while char := (yield from cursor.skip(quote.body, quote.wake.search)):
        if char == "\\":
            cursor.advance(len((yield from cursor.wait_for(2))))
        elif (yield from cursor.accept(quote.closer)):
            return
        else:
            cursor.advance(1)


def read_nested(text: str, grammar: Grammar, limits: Limits) -> tuple[dict[str, Any], list[str]]:
    """The arguments that `text` spells, and the slips that were mended. Raises `Unreadable`."""
    if grammar == "python":
        literal = re.sub(_PYTHON_TOKEN, _quote_keyword, text[1:-1], flags=re.DOTALL)
        # Python's spelling is no slip here.
        return read_arguments("{" + literal + "}", limits)[0], []
    if grammar == "gemma":
        text = re.sub(_GEMMA_TOKEN, _quote_gemma, text, flags=re.DOTALL)
    return read_arguments(text, limits)


def _quote_keyword(token: re.Match[str]) -> str:
    return token[0] if token[1] is None else f'"{token[1]}":'


def _quote_gemma(token: re.Match[str]) -> str:
    string, key = token.groups()
    if string is not None:
        return json.dumps(string, ensure_ascii=False)
    return token[0] if key is None or key.isspace() else json.dumps(key.strip(), ensure_ascii=False) + ":"
