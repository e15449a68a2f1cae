"""Parses a call's argument text as JSON or, failing that, as slightly broken JSON or a Python literal.

Broken text is repaired only if it can mean just one thing, as with a trailing comma. Nothing is evaluated,
and nothing that was cut off is completed.
"""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from toolwire.core.conversation import Call, InvalidKind, InvalidToolCall, ToolCall, to_json
from toolwire.core.errors import ToolwireError
from toolwire.core.limits import DEFAULT_LIMITS, Limits

PYTHON_LITERAL = "read as a Python literal"

_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[^\W\d]\w*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# A number or a word that runs to the end of the text, and so may be cut off: the 12 of {"a": 12
_UNFINISHED_SCALAR = re.compile(r"[\w.+-]*+\Z")
_STRING_BODIES = {
    '"""': re.compile(r'(?:[^"\\]++|\\.|"(?!""))*+', re.DOTALL),
    "'''": re.compile(r"(?:[^'\\]++|\\.|'(?!''))*+", re.DOTALL),
    '"': re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL),
    "'": re.compile(r"(?:[^'\\]++|\\.)*+", re.DOTALL),
}
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", '"': '"', "'": "'", "\\": "\\"}
_PYTHON_ONLY_ESCAPES = "01234567avNxuU\n"
_CONTROL = re.compile(r"[\x00-\x1f]")
_JSON_WORDS = {"true": True, "false": False, "null": None}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_FENCE_OPENER = re.compile(r"```[a-zA-Z0-9]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_MOST_ENCODINGS = 3


class Unreadable(ToolwireError):
    """The text is malformed or ambiguous. The message is the reason, worded for the model."""


class CutOff(Unreadable):
    """The text is the start of a value, and stops short."""

    def __init__(self, reason: str = "the arguments are cut off") -> None:
        super().__init__(reason)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object from its pairs. Raises `Unreadable` if a key has two different values."""
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if repr(found[key]) != repr(value):  # repr tells 1 from True
                raise Unreadable(f"the key {key[:80]!r} is given twice, with different values")
    return found


_STRICT = json.JSONDecoder(object_pairs_hook=unique_keys)


def read_value(text: str, limits: Limits = DEFAULT_LIMITS) -> tuple[Any, list[str]]:
    """The one JSON or Python value in `text`, and the repairs that reading it took.

    Raises:
        Unreadable: The text is truncated, ambiguous or no value at all.
        LimitError: It nests deeper than `limits.nesting`.
    """
    repairs: list[str] = []
    try:
        try:
            value = _STRICT.decode(text)
        except ValueError:
            value, repairs = _read_leniently(text, limits)
    except RecursionError:
        raise limits.passed("nesting") from None
    _check_storable(value, limits)
    return value, repairs


def read_arguments(text: str, limits: Limits = DEFAULT_LIMITS) -> tuple[dict[str, Any], list[str]]:
    """As `read_value`, for the object that a call's arguments have to be."""
    value, repairs = read_value(text, limits)
    for _ in range(_MOST_ENCODINGS):
        if not isinstance(value, str) or not value.lstrip().startswith(("{", '"', "```")):
            break
        value, inner = read_value(value, limits)
        repairs += ["decoded arguments that were encoded twice", *inner]
    if not isinstance(value, dict):
        raise Unreadable(f"the arguments are {_KINDS.get(type(value), 'a number')}, not a JSON object")
    return value, repairs


def _read_leniently(text: str, limits: Limits) -> tuple[Any, list[str]]:
    """Read text that is not strict JSON: fenced, repeated, or with mistakes that `LiteralReader` knows."""
    text = text.strip().removeprefix("\ufeff")
    repairs = []
    if opener := _FENCE_OPENER.match(text):
        text = text[opener.end() :]
        if not text.endswith("```"):
            raise CutOff
        text = text[:-3]
        repairs.append("removed a code fence")
    reader = LiteralReader(text, limits)
    value = reader.value()
    while isinstance(value, dict) and reader.peek() == "{":
        following = reader.value()
        if value and repr(following) != repr(value):
            raise Unreadable("the arguments are several different JSON objects, not one")
        reader.repairs["dropped a repeat of the arguments" if value else "dropped a leading {}"] = None
        value = following
    if reader.peek():
        raise reader.unexpected()
    return value, [*repairs, *reader.repairs]


def _check_storable(value: Any, limits: Limits) -> None:
    """Refuse what could not be stored or sent back as JSON."""
    level = [value]
    for _ in range(limits.nesting + 1):
        deeper: list[Any] = []
        nested = False
        for item in level:
            if isinstance(item, str):
                if not item.isascii() and _SURROGATE.search(item):
                    raise Unreadable("a string holds half of a surrogate pair")
            elif isinstance(item, dict):
                nested = True
                deeper += item
                deeper += item.values()
            elif isinstance(item, list):
                nested = True
                deeper += item
            elif isinstance(item, float) and not math.isfinite(item):
                raise Unreadable("a number is infinite or NaN")
        if not nested:
            return
        level = deeper
    raise limits.passed("nesting")


class LiteralReader:
    """Reads values from `text`, one after another, noting each mistake in `repairs`."""

    def __init__(self, text: str, limits: Limits) -> None:
        self._text = text
        self._limits = limits
        self._position = 0
        # Used as an ordered set.
        self.repairs: dict[str, None] = {}

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        space = _SPACE.match(self._text, self._position)
        self._position = space.end() if space else self._position
        return self._text[self._position : self._position + 1]

    def unexpected(self) -> Unreadable:
        if not self.peek():
            return CutOff()
        found = self._text[self._position : self._position + 20]
        return Unreadable(f"the arguments are not valid JSON at character {self._position}: {found!r}")

    def value(self, depth: int = 0) -> Any:
        first = self.peek()
        if first in ('"', "'"):
            return self._string()
        if first not in ("{", "[", "("):
            return self._scalar(depth)
        if depth >= self._limits.nesting:
            raise self._limits.passed("nesting")
        self._position += 1
        if first == "{":
            return unique_keys(self._items("}", depth + 1))
        if first == "[":
            return self._items("]", depth + 1)
        self.repairs[PYTHON_LITERAL] = None
        return self._items(")", depth + 1)

    def _items(self, closer: str, depth: int) -> Any:
        items: list[Any] = []
        while self.peek() != closer:
            items.append((self._key(), self.value(depth)) if closer == "}" else self.value(depth))
            if self.peek() == ",":
                self._position += 1
                if self.peek() == closer:
                    self.repairs["removed a trailing comma"] = None
            elif self.peek() != closer:
                raise self.unexpected()
            elif closer == ")" and len(items) == 1:
                self._position += 1
                return items[0]  # Without a comma, parentheses make no tuple.
        self._position += 1
        return items

    def _key(self) -> str:
        if self.peek() in ('"', "'"):
            key = self._string()
        elif word := _WORD.match(self._text, self._position) or _NUMBER.match(self._text, self._position):
            key, self._position = word[0], word.end()
            self.repairs["quoted a bare key"] = None
        else:
            raise self.unexpected()
        if self.peek() != ":":
            raise self.unexpected()
        self._position += 1
        return key

    def _scalar(self, depth: int) -> Any:
        if depth and _UNFINISHED_SCALAR.match(self._text, self._position):
            raise CutOff
        if number := _NUMBER.match(self._text, self._position):
            self._position = number.end()
            try:
                return float(number[0]) if number.lastindex else int(number[0])
            except ValueError:
                raise Unreadable("a number has too many digits") from None
        word = _WORD.match(self._text, self._position)
        if not word or (word[0] not in _JSON_WORDS and word[0] not in _PYTHON_WORDS):
            raise self.unexpected()
        self._position = word.end()
        if word[0] in _JSON_WORDS:
            return _JSON_WORDS[word[0]]
        self.repairs[PYTHON_LITERAL] = None
        return _PYTHON_WORDS[word[0]]

    def _string(self) -> str:
        quote = next(quote for quote in _STRING_BODIES if self._text.startswith(quote, self._position))
        body = _STRING_BODIES[quote].match(self._text, self._position + len(quote))
        if not body or not self._text.startswith(quote, body.end()):
            raise CutOff
        self._position = body.end() + len(quote)
        if quote != '"':
            self.repairs[PYTHON_LITERAL] = None
        elif _CONTROL.search(body[0]):
            self.repairs["escaped a raw newline or control character in a string"] = None
        if "\\" in body[0]:
            self._check_backslashes(set(_ESCAPE.findall(body[0])), is_json=quote == '"')
        text = _ESCAPE.sub(lambda escape: self._unescape(escape[1], is_json=quote == '"'), body[0])
        # Joins the halves that two \u escapes leave.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def _check_backslashes(self, codes: set[str], *, is_json: bool) -> None:
        """Refuse a string whose backslashes are ambiguous.

        In a Windows path that was not escaped, a folder called "new" would be read as a newline and "ew".
        """
        is_python = not is_json or PYTHON_LITERAL in self.repairs
        if not is_python and any(len(code) > 1 and code[0] != "u" for code in codes):
            raise Unreadable("a string holds a backslash before 'x' or 'U', which is no JSON escape")
        literal = {code for code in codes if len(code) == 1 and code not in _ESCAPED}
        if not is_json and literal and any(code in "ntrbf" or len(code) > 1 for code in codes):
            raise Unreadable("a string holds both escapes and bare backslashes; write each of those twice")

    def _unescape(self, code: str, *, is_json: bool) -> str:
        if code == "'" or (len(code) > 1 and code[0] != "u"):
            self.repairs[PYTHON_LITERAL] = None
        if len(code) > 1:
            return chr(int(code[1:], 16))
        if code in _ESCAPED:
            return _ESCAPED[code]
        if is_json and code == "/":
            return code
        if is_json or code in _PYTHON_ONLY_ESCAPES:
            raise Unreadable(f"a string holds a backslash before {code!r}, which is no JSON escape")
        return "\\" + code  # As Python reads '\d'.


# Building a call from its argument text, and serialising an invalid call so that it stays invalid.

# When an invalid call is sent back in a history, its arguments are {"__invalid__": raw text}. That is valid
# JSON for the server, and the key keeps toolwire from ever reading it back as a call that can run.
REPLAY_KEY = "__invalid__"

# Each time LangChain adds chunks together, it parses their arguments again and completes truncated JSON. It
# gives up on a bracket that closes nothing, so this prefix keeps a streamed invalid call invalid.
UNRUNNABLE_PREFIX = "] not runnable: "


@dataclass(slots=True)
class VerbatimCall(ToolCall):
    """A call whose arguments are sent back as the exact `text` that arrived, to keep prompt caches valid."""

    text: str = ""


def read_call(call_id: str, name: str, text: str, limits: Limits = DEFAULT_LIMITS) -> Call:
    """The call whose arguments are `text`."""
    try:
        args, repairs = read_arguments(text, limits)
    except Unreadable as reason:
        return InvalidToolCall(call_id, name, text, str(reason))
    return invalid_if_unusable(ToolCall(call_id, name, args, tuple(repairs)))


def invalid_if_unusable(call: ToolCall) -> Call:
    """`call`, or an invalid call if it names no tool or is the replay of an invalid one."""
    if REPLAY_KEY in call.args:
        raw = str(call.args[REPLAY_KEY])
        return InvalidToolCall(call.id, call.name, raw, "its arguments did not arrive whole and valid")
    if not call.name:
        return InvalidToolCall(call.id, "", to_json(call.args), "the call names no tool")
    return call


def invalidated(call: Call, reason: str, kind: InvalidKind = "unreadable") -> InvalidToolCall:
    """`call` as an invalid one."""
    raw = call.raw if isinstance(call, InvalidToolCall) else to_json(call.args)
    return InvalidToolCall(call.id, call.name, raw, reason, call.provider_fields, kind)


def still_invalid(raw: str) -> str:
    """An invalid call's text, in a form that stays invalid when it is read again.

    `{"a": 1}` may be invalid only because its reply was truncated, so it is wrapped under `REPLAY_KEY`.
    """
    is_broken = raw.strip() not in ("", "null") and isinstance(read_call("", "_", raw), InvalidToolCall)
    return raw if is_broken else to_json({REPLAY_KEY: raw})
