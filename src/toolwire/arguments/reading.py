"""Text to a value: plain JSON at full speed, else a repair of mistakes that have one reading."""

import json
import math
import re
from typing import Any

from toolwire.arguments.literals import CutOff, LiteralReader, Unreadable, unique_keys
from toolwire.limits import DEFAULT_LIMITS, Limits

_STRICT = json.JSONDecoder(object_pairs_hook=unique_keys)
_FENCE_OPENER = re.compile(r"```[a-zA-Z0-9]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_KINDS = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_MOST_ENCODINGS = 3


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
            value, repairs = _read_with_slips(text, limits)
    except RecursionError:
        raise limits.passed("nesting") from None
    _check(value, limits)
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


def _read_with_slips(text: str, limits: Limits) -> tuple[Any, list[str]]:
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


def _check(value: Any, limits: Limits) -> None:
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
