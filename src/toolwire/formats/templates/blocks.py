"""Working out the markup of calls and of their arguments, from what a template renders."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from toolwire.formats.description import Block, CallForm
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
from toolwire.formats.markers import has_tag, lead
from toolwire.formats.templates.samples import (
    ANSWER,
    IDS,
    KEYS,
    MARKER,
    NAME,
    NUMBER,
    TAG,
    TWO_STRINGS,
    VALUES,
    Sampler,
    common_end,
    common_start,
    is_marker,
    tokens,
)

# Finding, in a rendered call, the grammar of its arguments and the text that they take up.

_BRACKETS = {"{": "}", "(": ")"}
# A rendered call is short, so its JSON starts at one of the nearest braces.
_MOST_BRACES_TRIED = 12


class FoundArguments(NamedTuple):
    """The grammar of a call's arguments, and a regular expression for `TWO_STRINGS` as rendered in it."""

    grammar: Grammar
    pattern: str


def find_arguments(sampler: Sampler, text: str) -> FoundArguments | None:
    """Find the arguments in `text`, which is a reply with one call whose arguments are `TWO_STRINGS`."""
    return _json(text) or _bracketed(text) or _tagged(sampler, text)


def _json(text: str) -> FoundArguments | None:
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
            found = FoundArguments(JsonArguments(), pattern)
        elif shape.count('"{name}"') == shape.count('"{arguments}"') == 1:
            found = FoundArguments(JsonCall(shape), pattern)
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


def _bracketed(text: str) -> FoundArguments | None:
    """(a="x", b="y"), {a:<q>x<q>,b:<q>y<q>}, or JSON with Python's quotes."""
    (first_key, _), (first, second) = KEYS, VALUES
    found = re.search(
        rf"([({{])\s*'?{first_key}'?\s*([=:]) ?(\S{{1,40}}?){first}\3.*?{second}\3\s*[)}}]", text
    )
    if not found or found[0][-1] != _BRACKETS[found[1]]:
        return None
    quote, pattern = found[3], re.escape(found[0])
    if found[1] == "(":
        return FoundArguments(PythonArguments(), pattern)
    if quote not in "'\"":
        return FoundArguments(KeyValue(quote), pattern)
    as_json = text.replace(found[0], json.dumps(TWO_STRINGS))
    whole = _json(as_json)
    if not whole:
        return None
    return FoundArguments(whole.grammar, whole.pattern.replace(re.escape(json.dumps(TWO_STRINGS)), pattern))


def _tagged(sampler: Sampler, text: str) -> FoundArguments | None:
    """Raw values between tags.

    The markup between two arguments is the first one's closer, followed by the second one's opener.
    """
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
    return FoundArguments(grammar, re.escape(first + second))


def _elements(sampler: Sampler, opener: str, closer: str) -> Elements:
    any_opener = re.escape(opener).replace(re.escape("{key}"), r"(\w+)")
    item = re.search(rf"{any_opener}{VALUES[0]}", sampler.reply([{"list": [VALUES[0]]}]).text)
    return Elements(opener, closer.rstrip(), item[1] if item else "", closer[len(closer.rstrip()) :])


def _tags(sampler: Sampler, opener: str, closer: str) -> Tagged:
    """The tagged grammar with this opener and closer, refined by rendering two more calls.

    A call with a number shows whether the tags state a type, and whether strings are quoted. A call with "<"
    in a string shows how text is escaped.
    """
    with_number = sampler.reply([{"count": NUMBER}]).text.partition(str(NUMBER))[0]
    with_bracket = sampler.reply([{KEYS[0]: f"{VALUES[0]} < {VALUES[1]}"}]).text
    escaping: Escaping = "none"
    if opener.endswith('"') and closer.startswith('"') and not with_number.endswith('"'):
        opener, closer, escaping = opener[:-1], closer[1:], "json"
    elif opener.endswith("<![CDATA[") or f"<![CDATA[{VALUES[0]}" in with_bracket:
        opener, closer, escaping = opener.removesuffix("<![CDATA["), closer.removeprefix("]]>"), "cdata"
    elif f"{VALUES[0]} &lt;" in with_bracket:
        escaping = "entities"
    # A word of the opener that differs between a string's tag and a number's is the `{type}` field.
    words = re.split(r"(\{key\}|\w+)", opener)
    other = re.split(r"(\w+)", with_number)[-len(words) :]
    string_types = None
    for index in range(1, min(len(words), len(other)), 2):
        if words[index] not in (other[index], "{key}"):
            string_types = None if words[index] == "string" else (words[index], other[index])
            words[index] = "{type}"
            break
    return Tagged("".join(words) + "{value}" + closer, string_types, escaping=escaping)


# Working out the markup around calls, from a reply with one call and a reply with two.
#
#     before  CALL  between  CALL  after
#
# What `between` shares with the end of `before` starts each call, and what it shares with the start of
# `after` ends each call. The rest of `before` and `after` encloses all the calls of a reply.

_ORDINARY_TEXT = re.compile(r"""[\w\s:.=>`"{\[-]*""")
# An example call in a prompt. It captures the opener, any "[", the two JSON keys, and the closer.
_EXAMPLE = re.compile(
    rf'({TAG}\s*)(\[?)\{{"(\w+)": ?[^,{{}}]{{1,40}}, ?"(\w+)": ?[^\n]{{1,80}}\}}(?:, ?\.+)?\]?(\s*{TAG})'
)


class Layout(NamedTuple):
    """A block, and the markers next to it that mean nothing."""

    block: Block
    silent: tuple[str, ...] = ()


class _Gaps(NamedTuple):
    """The markup around the arguments of two calls. `between` is None if the template writes only one."""

    before: str
    between: str | None
    after: str


def layouts(sampler: Sampler, non_call_markers: Collection[str]) -> Iterator[Layout]:
    """The blocks that could explain the template's calls.

    `non_call_markers` are the markers that the template writes around answers and thinking.
    """
    one = sampler.reply([TWO_STRINGS])
    if not (found := find_arguments(sampler, one.text)):
        return
    pieces = re.split(found.pattern, sampler.reply([TWO_STRINGS] * 2).text)
    if len(pieces) != 3:
        pieces = re.split(found.pattern, one.text)
    if len(pieces) < 2:
        return
    first_number = _first_number(pieces)
    before, *between, after = (_with_fields(piece, first_number) for piece in pieces)
    # Functionary's prompt already holds the ">>>" that starts the first call.
    opened, to_user = "", ""
    if between and before.startswith("{name}"):
        opened = common_end(one.prompt_tail, between[0].partition("{name}")[0]).strip()
        before, to_user = opened + before, sampler.reply(content=ANSWER).text.partition(ANSWER)[0].strip()
    gaps = _Gaps(before, between[0] if between else None, after)
    for layout in _layouts(sampler, found.grammar, gaps, non_call_markers):
        [form] = layout.block.forms
        form = replace(form, numbered_throughout=first_number == 0)
        if sampler.name_in_id:
            form = replace(form, id="functions.{name}:{index}")
        is_raw = isinstance(form.grammar, Tagged | Elements)
        has_name = form.grammar.holds_name or "{name}" in form.head
        has_start = layout.block.open.strip() or lead(form.head) or form.grammar.can_be_listed
        if has_name and has_start and (not is_raw or (form.tail + layout.block.close).strip()):
            silent = (*layout.silent, opened + to_user) if opened and to_user else layout.silent
            yield Layout(replace(layout.block, forms=(form,)), silent)


def described_layout(instructions: str) -> Layout | None:
    """The block of an example in a prompt, such as <call>{"name": <the name>, "arguments": <JSON>}</call>."""
    if not (example := _EXAMPLE.search(instructions)):
        return None
    opener, bracket, name_key, arguments_key, closer = example.groups()
    form = CallForm("", JsonCall(json.dumps({name_key: "{name}", arguments_key: "{arguments}"})))
    return Layout(Block(opener, (form,), closer, "list" if bracket else "one", ", " if bracket else "\n"))


def _number(value: int) -> re.Pattern[str]:
    return re.compile(rf"(?<![A-Za-z0-9]){value}(?![A-Za-z0-9])")


def _first_number(pieces: list[str]) -> int | None:
    """Whether calls are numbered from 0 or from 1, if they are numbered at all."""
    before, *rest = pieces
    for first in (0, 1):
        counts_up = len(rest) == 1 or _number(first + 1).search(rest[0])
        if _number(first).search(before) and counts_up:
            return first
    return None


def _with_fields(text: str, first_number: int | None) -> str:
    """The text with `{name}`, `{id}` and `{index}` in place of the sample calls' values."""
    if first_number is not None:
        for number in (first_number, first_number + 1):
            text = _number(number).sub("{index}", text)
    return re.sub("|".join(IDS), "{id}", text).replace(NAME, "{name}")


def _layouts(
    sampler: Sampler, grammar: Grammar, gaps: _Gaps, non_call_markers: Collection[str]
) -> Iterator[Layout]:
    before, between, after = gaps
    if between is None:
        opener = closer = ""
        separator = "\n"
        head = _without_start(before, non_call_markers)
        tail = sampler.without_end_of_turn(after)
    else:
        tail = common_start(between, after)
        head = common_end(before, between.removeprefix(tail))
        separator = between.removeprefix(tail).removesuffix(head)
        opener = _without_start(before.removesuffix(head), non_call_markers)
        closer = sampler.without_end_of_turn(after.removeprefix(tail))
    # White space before the head belongs to the separator.
    separator += head.removesuffix(head.lstrip())
    head = head.lstrip()
    # With only one call to go by, a "[" at the end of the head shows that calls are written as a list.
    if (
        between is None
        and grammar.can_be_listed
        and (listed := re.fullmatch(r"(?s)(.*\[)\s*(\{name\}|)", head))
    ):
        opener, head = listed.groups()
        closer, tail = tail, ""

    if opener.rstrip().endswith("[") and (tail + closer).lstrip().startswith("]"):
        opener, closer = opener.rstrip()[:-1], _first_marker((tail + closer).lstrip()[1:])
        block = Block(opener, (CallForm(head, grammar),), closer, "list", ", ")
        yield Layout(_bare_if_ordinary(block))
    elif opener.strip():
        block = Block(
            opener, (CallForm(head, grammar, tail.rstrip()),), _first_marker(closer), "all", separator
        )
        yield Layout(_bare_if_ordinary(block))
    else:
        yield from _one_call_a_block(grammar, head, tail, separator, non_call_markers)


def _one_call_a_block(
    grammar: Grammar, head: str, tail: str, separator: str, non_call_markers: Collection[str]
) -> Iterator[Layout]:
    """The ways to divide the markup around each call between the block and the call's head and tail."""
    silent = tuple(MARKER.findall(separator))
    # Muse addresses a message to the tool, "to={name}<|message|>", before the call that names it again.
    address = re.match(rf"[^<\[]*\{{name\}}{TAG}", head)
    if address and "{name}" in head[address.end() :]:
        silent, head = (*silent, address[0]), head[address.end() :]
    tail = tail.rstrip()
    parts = tokens(tail)
    if is_marker(first := "".join(tokens(head)[:1])) and "{" not in first:
        rest = head.removeprefix(first)
        opener, rest = head.removesuffix(rest.lstrip()), rest.lstrip()
        # Where the call has a tag of its own, as <function=...> has, only the last closer is the block's.
        call_has_tail = bool(lead(rest)) and sum(map(is_marker, parts)) > 1
        inner = "".join(parts[:-1]).rstrip() if call_has_tail else ""
        block = Block(opener, (CallForm(rest, grammar, inner),), tail.removeprefix(inner), "one", separator)
        # If the opener also starts answers or thinking, the block is bare: it counts only if a call follows.
        yield Layout(replace(block, bare=first in non_call_markers), silent)
    elif _ORDINARY_TEXT.fullmatch(opener := re.split(r"\{(?:name|id|index)\}", head)[0]) or "<" not in opener:
        # Commas and semicolons are skipped between calls, so they cannot close a block.
        inner = "" if tail.strip(",; ") else tail
        form = CallForm(head.removeprefix(opener), grammar, inner)
        block = Block(opener, (form,), tail.removeprefix(inner), "one", separator)
        yield Layout(_bare_if_ordinary(block), silent)
        # Where the template puts text before a call, a call with no opener has to count there too.
        yield Layout(replace(_bare_if_ordinary(block), leading=False), silent)
    if has_tag(lead(head)):
        yield Layout(Block("", (CallForm(head, grammar, tail),), separator=separator), silent)


def _without_start(text: str, non_call_markers: Collection[str]) -> str:
    """The text without the markers that start any reply, such as "<think></think>"."""
    parts = tokens(text)
    start = next(
        (index for index, part in enumerate(parts) if part.strip() and part not in non_call_markers),
        len(parts),
    )
    return "".join(parts[start:])


def _first_marker(text: str) -> str:
    """A block's closer. Any further markers end the turn."""
    found = MARKER.search(text)
    return text[: found.end()] if found else text.rstrip()


def _bare_if_ordinary(block: Block) -> Block:
    """Mark the block as `bare` if ordinary text can start as it does, as with "Action:" or no opener."""
    start = block.open + lead(block.forms[0].head)
    is_ordinary = bool(_ORDINARY_TEXT.fullmatch(start))
    return replace(block, bare=is_ordinary, leading=not start.strip())
