"""Finding, in a rendered call, the grammar of its arguments and the text that they take up."""

import json
import re
from typing import Any, NamedTuple

from toolwire.formats.grammars import (
    Elements,
    Grammar,
    JsonArguments,
    JsonCall,
    KeyValue,
    PythonArguments,
    Tagged,
)
from toolwire.formats.grammars.tagged import Escaping
from toolwire.formats.markers import lead
from toolwire.formats.templates.samples import (
    IDS,
    KEYS,
    NAME,
    NUMBER,
    TWO_STRINGS,
    VALUES,
    Sampler,
    common_end,
    common_start,
)

_BRACKETS = {"{": "}", "(": ")"}
# A rendered call is short, so its JSON starts at one of the nearest braces.
_MOST_BRACES_TRIED = 12


class Found(NamedTuple):
    """A grammar, and the text of `TWO_STRINGS` in it, as a pattern that fits each call of a reply."""

    grammar: Grammar
    pattern: str


def find_arguments(sampler: Sampler, text: str) -> Found | None:
    """`text` is a reply with one call, whose arguments are `TWO_STRINGS`."""
    return _json(text) or _bracketed(text) or _tagged(sampler, text)


def _json(text: str) -> Found | None:
    """The arguments as a JSON object, or the call as one. Of nested objects, the outermost is the call."""
    found = None
    braces = [brace.start() for brace in re.finditer(r"\{", text[: text.index(KEYS[0])])]
    for start in braces[::-1][:_MOST_BRACES_TRIED]:
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        shape, pattern = json.dumps(_shape(value)), _any_call(text[start:end])
        if value == TWO_STRINGS:
            found = Found(JsonArguments(), pattern)
        elif shape.count('"{name}"') == shape.count('"{arguments}"') == 1:
            found = Found(JsonCall(shape), pattern)
    return found


def _shape(value: Any) -> Any:
    """A call's JSON with fields in place of its parts. A list is left alone, as it may hold other calls."""
    if value == TWO_STRINGS or value == json.dumps(TWO_STRINGS):
        return "{arguments}"
    if isinstance(value, dict):
        return {_shape(key): _shape(item) for key, item in value.items()}
    if isinstance(value, str):
        return {NAME: "{name}", IDS[0]: "{id}", "0": "{index}", "1": "{index}"}.get(value, value)
    return value


def _any_call(text: str) -> str:
    """A pattern for the text, and for the same with another call's id or number."""
    return re.sub(rf"{IDS[0]}|(?<![A-Za-z0-9])[01](?!\d)", r"\\w+", re.escape(text))


def _bracketed(text: str) -> Found | None:
    """(a="x", b="y"), {a:<q>x<q>,b:<q>y<q>}, or JSON with Python's quotes."""
    (first_key, _), (first, second) = KEYS, VALUES
    found = re.search(
        rf"([({{])\s*'?{first_key}'?\s*([=:]) ?(\S{{1,40}}?){first}\3.*?{second}\3\s*[)}}]", text
    )
    if not found or found[0][-1] != _BRACKETS[found[1]]:
        return None
    quote, pattern = found[3], re.escape(found[0])
    if found[1] == "(":
        return Found(PythonArguments(), pattern)
    if quote not in "'\"":
        return Found(KeyValue(quote), pattern)
    as_json = text.replace(found[0], json.dumps(TWO_STRINGS))
    whole = _json(as_json)
    return whole and Found(whole.grammar, whole.pattern.replace(re.escape(json.dumps(TWO_STRINGS)), pattern))


def _tagged(sampler: Sampler, text: str) -> Found | None:
    """Raw values between tags. The markup between two arguments is one's closer and the other's opener."""
    parts = re.search(rf"{NAME}((?:(?!{NAME}).)*?){KEYS[0]}(.*?){VALUES[0]}(.*?){KEYS[1]}", text, re.DOTALL)
    if not parts:
        return None
    start, middle, between = parts.groups()
    opener = common_end(start, between).lstrip()
    closer = between.removesuffix(opener)
    last_closer = common_start(closer.replace(KEYS[0], KEYS[1]), text.partition(VALUES[1])[2])
    if not (lead(opener) and closer.strip()) or last_closer.strip() != closer.strip().replace(*KEYS):
        return None
    first = opener + KEYS[0] + middle + VALUES[0] + closer
    second = opener + KEYS[1] + middle.replace(*KEYS) + VALUES[1] + last_closer
    before, after = (part.replace(KEYS[0], "{key}") for part in (opener + KEYS[0] + middle, closer))
    grammar = _elements(sampler, before, after) if "{key}" in after else _tags(sampler, before, after)
    return Found(grammar, re.escape(first + second))


def _elements(sampler: Sampler, opener: str, closer: str) -> Elements:
    any_opener = re.escape(opener).replace(re.escape("{key}"), r"(\w+)")
    item = re.search(rf"{any_opener}{VALUES[0]}", sampler.reply([{"list": [VALUES[0]]}]).text)
    return Elements(opener, closer.rstrip(), item[1] if item else "", closer[len(closer.rstrip()) :])


def _tags(sampler: Sampler, opener: str, closer: str) -> Tagged:
    """A number shows whether tags state a type and strings are quoted; "<" shows how text is escaped."""
    with_number = sampler.reply([{"count": NUMBER}]).text.partition(str(NUMBER))[0]
    with_bracket = sampler.reply([{KEYS[0]: f"{VALUES[0]} < {VALUES[1]}"}]).text
    escaping: Escaping = "none"
    if opener.endswith('"') and closer.startswith('"') and not with_number.endswith('"'):
        opener, closer, escaping = opener[:-1], closer[1:], "json"
    elif opener.endswith("<![CDATA[") or f"<![CDATA[{VALUES[0]}" in with_bracket:
        opener, closer, escaping = opener.removesuffix("<![CDATA["), closer.removeprefix("]]>"), "cdata"
    elif f"{VALUES[0]} &lt;" in with_bracket:
        escaping = "entities"
    words = re.split(r"(\{key\}|\w+)", opener)
    other = re.split(r"(\w+)", with_number)[-len(words) :]
    string_types = None
    for at in range(1, min(len(words), len(other)), 2):
        if words[at] not in (other[at], "{key}"):
            string_types = None if words[at] == "string" else (words[at], other[at])
            words[at] = "{type}"
            break
    return Tagged("".join(words) + "{value}" + closer, string_types, escaping=escaping)
