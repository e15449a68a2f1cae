"""A format's tokens that a server's parser has left inside a call's keys and values."""

import re
from typing import Any

import msgspec

from toolwire.arguments.reading import Unreadable
from toolwire.arguments.schema import DeclaredKeys

_GEMMA_QUOTE = '<|"|>'
_QUOTES = (_GEMMA_QUOTE, "<escape>")
_DSML = r"[|｜]{1,2}DSML[|｜]{1,2} ?\w{1,20}"
# No text but a model's own markup holds these.
_TOKEN = (
    rf"</?(?:arg_key|arg_value|(?:\w{{1,20}}:)?tool_calls?|{_DSML})>|<\|?tool_call\|?>|<\|call\|>"
    r"|<[|｜]tool[_▁]calls?[_▁][\w▁]{1,20}[|｜]>"
)
# These are ordinary XML too.
_TAG = r"</(?:\w{1,20}:)?(?:parameter|function|invoke|function_calls)>"
_ANY_MARKUP = re.compile(rf"{_TOKEN}|{_TAG}|{re.escape(_GEMMA_QUOTE)}")
_ENCLOSED = re.compile(rf"(?:<arg_value>)?+(?P<value>[^<]++)(?P<end>(?:(?:{_TOKEN}|{_TAG})\s*+)++)")
_NEXT_KEY = re.compile(
    rf"""<(?:(?:\w{{1,20}}:)?parameter|{_DSML})(?:=| name=["'])([\w.-]{{1,80}})|<arg_key>([\w.-]{{1,80}})"""
    r"""|<\|"\|>, ?([\w.-]{1,80}):"""
)
_OPENS_CALL = re.compile(r"<[^<>\s/]{0,20}(?:tool_call|function|invoke)")
_MENTIONING = " \"'`("


def without_stray_markup(args: dict[str, Any], schema: Any, repairs: list[str]) -> dict[str, Any]:
    """`args` without tokens around a key or a value. Text that only holds markup, such as a file, stays.

    Raises:
        Unreadable: The markup shows that a value is cut off, or has swallowed the next argument.
    """
    if not _has_angle(args):
        return args
    declared = DeclaredKeys(schema, schema).names
    for key, value in args.items():
        if isinstance(value, str) and (found := _NEXT_KEY.search(value)):
            swallowed = found[found.lastindex or 0]
            is_lost = swallowed in declared and swallowed not in args
            if is_lost and not _OPENS_CALL.search(value, 0, found.start()):
                raise Unreadable(f"the argument {key[:80]!r} holds the markup of the argument {swallowed!r}")
    cleaned: dict[str, Any] = _cleaned(args, "", repairs)
    return cleaned


def _has_angle(args: dict[str, Any]) -> bool:
    try:
        return b"<" in msgspec.json.encode(args, enc_hook=str)
    except (TypeError, ValueError):  # It is not JSON, as validation will say.
        return False


def _cleaned(value: Any, key: str, repairs: list[str]) -> Any:
    if isinstance(value, list):
        return [_cleaned(item, key, repairs) for item in value]
    if isinstance(value, dict):
        cleaned = {}
        for written, item in value.items():
            plain = _ANY_MARKUP.sub("", written).strip() if "<" in written else written
            own = plain if plain.isidentifier() and plain not in value and plain not in cleaned else written
            if own != written:
                repairs.append(f"read the key {written!r} as {own!r}")
            cleaned[own] = _cleaned(item, own, repairs)
        return cleaned
    if isinstance(value, str) and "<" in value and (text := _plain(value, key)) != value:
        repairs.append(f"removed the format's tokens around {key[:80]}")
        return text
    return value


def _plain(text: str, key: str) -> str:
    for quote in _QUOTES:
        if text.startswith(quote) and text.endswith(quote) and text.count(quote) == 2:
            return text[len(quote) : -len(quote)]
    rest = text.removeprefix(_GEMMA_QUOTE).removesuffix(_GEMMA_QUOTE)
    is_half_quoted = rest != text and rest[-1:] not in _MENTIONING and rest[0] != " " and "<" not in rest
    found = _ENCLOSED.fullmatch(text)
    is_closed = found and found["value"].strip() and found["value"][-1] not in _MENTIONING
    if is_half_quoted or (found and is_closed and not re.search(_TOKEN, found["end"])):
        raise Unreadable(f"the argument {key[:80]!r} has a piece of the call's own markup at its edge")
    return found["value"].removesuffix("\n") if found and is_closed else text
