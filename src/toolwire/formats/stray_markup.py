"""The markers of a model's own format that a server's parser has left inside a structured call.

For example, a server may deliver {"city": "Oslo</arg_value>"}. String arguments are otherwise never changed.
But the model's format cannot hold the marker that ends or quotes a value inside a value, so such a marker
must be a leftover of the server's parser.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from toolwire.core.arguments import DeclaredKeys, Unreadable
from toolwire.core.providers.catalog import closed_maker
from toolwire.formats.catalog import CLAUDE
from toolwire.formats.description import Format
from toolwire.formats.grammars import KeyValue, Tagged
from toolwire.formats.markers import BARS, TAG, lead
from toolwire.formats.registry import format_for

_NEVER = re.compile("(?!)")
# The characters that precede a marker which is only mentioned, as in "it ends with </arg_value>".
_MENTIONING = " \"'`("


@dataclass(frozen=True)
class _ValueMarkers:
    """How one format marks the edges of a value.

    Attributes:
        quote: What stands on both sides of a string, as Gemma's <|"|> does.
        enclosed: A whole value with the markup that ends it: "Oslo</arg_value></tool_call>".
        next_key: The start of another argument. Its one group is that argument's name.
        any_tag: Each of the format's tags around keys and values.
        closer: The tag that ends a raw value.
    """

    quote: str = ""
    enclosed: re.Pattern[str] = _NEVER
    next_key: re.Pattern[str] = _NEVER
    any_tag: re.Pattern[str] = _NEVER
    closer: str = ""


def own_format(model: str) -> Format | None:
    """The format in which a model of this name writes its calls, before any server has parsed them."""
    return format_for(model) or (CLAUDE if closed_maker(model) == "anthropic" else None)


def without_stray_markup(
    args: dict[str, Any], schema: Any, format: Format, repairs: list[str]
) -> dict[str, Any]:
    """`args` without the format's markers around a key or a value.

    Raises:
        Unreadable: The markers show that a value is cut off, or has swallowed the next argument.
    """
    markers = _markers_of(format)
    if markers is None or not _has_angle_bracket(args):
        return args
    declared = DeclaredKeys(schema, schema).names
    for key, value in args.items():
        swallowed = _swallowed_key(value, markers) if isinstance(value, str) else None
        if swallowed in declared and swallowed not in args:
            raise Unreadable(f"the argument {key[:80]!r} holds the markup of the argument {swallowed!r}")
    if format is CLAUDE:  # Anthropic's parser takes a value's own tags off, and Claude writes much XML.
        return args
    cleaned = {}
    for written, value in args.items():
        key = markers.any_tag.sub("", written).strip()
        if key == written or key not in declared or key in args or key in cleaned:
            key = written
        else:
            repairs.append(f"read the key {written!r} as {key!r}")
        cleaned[key] = _cleaned(value, key, markers, repairs)
    return cleaned


def _markers_of(format: Format) -> _ValueMarkers | None:
    """None for a format whose values are JSON or Python, and so have no markers."""
    grammar = format.blocks[0].forms[0].grammar if format.blocks and not format.is_guess else None
    return _markers_in(grammar) if isinstance(grammar, KeyValue | Tagged) else None


@lru_cache(maxsize=64)
def _markers_in(grammar: KeyValue | Tagged) -> _ValueMarkers | None:
    if isinstance(grammar, KeyValue):
        quote = re.escape(grammar.quote)
        next_key = re.compile(rf"{quote}, ?([\w.-]{{1,80}}):")
        return _ValueMarkers(grammar.quote, next_key=next_key, any_tag=re.compile(quote))
    if grammar.escaping != "none":
        return None
    before, _, after = grammar.argument.partition("{value}")
    opener = "".join(tag for tag in TAG.findall(before)[-1:] if "{" not in tag)
    closer = after.strip()
    any_tag = "|".join(_loosely(tag) for tag in TAG.findall(grammar.argument) if "{" not in tag)
    return _ValueMarkers(
        closer=closer,
        any_tag=re.compile(any_tag) if any_tag else _NEVER,
        enclosed=re.compile(
            rf"(?:{_loosely(opener)})?+([^<]++){_loosely(closer)}(?:\s*+</[^<>]{{1,40}}>)*+\s*+"
        ),
        next_key=re.compile(rf"{_loosely(lead(before))}([\w.-]{{1,80}})"),
    )


def _loosely(marker: str) -> str:
    """A pattern for the marker with any kind of bar, as in "<|DSML|" for "<｜DSML｜"."""
    return re.sub(r"\\\||｜", f"[{BARS}]{{1,2}}", re.escape(marker))


def _has_angle_bracket(args: dict[str, Any]) -> bool:
    try:
        return b"<" in msgspec.json.encode(args, enc_hook=str)
    except (TypeError, ValueError):  # Validation reports arguments that are not JSON.
        return False


def _swallowed_key(value: str, markers: _ValueMarkers) -> str | None:
    """The argument that starts inside this value, as `mode` does in 'a\\n<parameter=mode>\\nb'.

    If a closer follows inside the value, the markup is real content, such as a file that documents it. The
    closer of a swallowed argument is absent, because the server's parser took it for this value's.
    """
    keys = list(markers.next_key.finditer(value))
    if not keys or (markers.closer and markers.closer in value[keys[-1].end() :]):
        return None
    return keys[-1][1]


def _cleaned(value: Any, key: str, markers: _ValueMarkers, repairs: list[str]) -> Any:
    if isinstance(value, list):
        return [_cleaned(item, key, markers, repairs) for item in value]
    if isinstance(value, dict):
        return {name: _cleaned(item, name, markers, repairs) for name, item in value.items()}
    if isinstance(value, str) and "<" in value and (text := _without_markers(value, key, markers)) != value:
        repairs.append(f"removed the format's tokens around {key[:80]}")
        return text
    return value


def _without_markers(text: str, key: str, markers: _ValueMarkers) -> str:
    """The string without the markers that enclose it. Raises `Unreadable` for a quote at one end only."""
    if quote := markers.quote:
        rest = text.removeprefix(quote).removesuffix(quote)
        if len(rest) == len(text) - 2 * len(quote) and quote not in rest:
            return rest
        if rest != text and rest[-1:] not in _MENTIONING and rest[0] != " " and "<" not in rest:
            raise Unreadable(f"the argument {key[:80]!r} has a piece of the call's own markup at its edge")
        return text
    found = markers.enclosed.fullmatch(text)
    is_stray = found and found[1].strip() and found[1][-1] not in _MENTIONING
    return found[1].removesuffix("\n") if found and is_stray else text
