"""Working out the markup around calls, from a reply with one call and a reply with two.

    before  CALL  between  CALL  after

What `between` shares with the end of `before` starts each call, and what it shares with the start of
`after` ends each call. The rest of `before` and `after` encloses all the calls of a reply.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from toolwire.formats.description import Block, CallForm
from toolwire.formats.grammars import Elements, Grammar, JsonCall, Tagged
from toolwire.formats.markers import has_tag, lead
from toolwire.formats.templates.arguments import find_arguments
from toolwire.formats.templates.samples import (
    ANSWER,
    IDS,
    MARKER,
    NAME,
    TAG,
    TWO_STRINGS,
    Sampler,
    common_end,
    common_start,
    is_marker,
    tokens,
)

_ORDINARY_TEXT = re.compile(r"""[\w\s:.=>`"{\[-]*""")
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


def layouts(sampler: Sampler, others: Collection[str]) -> Iterator[Layout]:
    """The blocks that could explain the template's calls. `others` are markers of answers and thinking."""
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
    for layout in _layouts(sampler, found.grammar, gaps, others):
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
    for number in () if first_number is None else (first_number, first_number + 1):
        text = _number(number).sub("{index}", text)
    return re.sub("|".join(IDS), "{id}", text).replace(NAME, "{name}")


def _layouts(sampler: Sampler, grammar: Grammar, gaps: _Gaps, others: Collection[str]) -> Iterator[Layout]:
    before, between, after = gaps
    if between is None:
        head, tail, opener, separator, closer = _without_start(before, others), "", "", "\n", ""
        tail = sampler.without_end_of_turn(after)
    else:
        tail = common_start(between, after)
        head = common_end(before, between.removeprefix(tail))
        separator = between.removeprefix(tail).removesuffix(head)
        opener = _without_start(before.removesuffix(head), others)
        closer = sampler.without_end_of_turn(after.removeprefix(tail))
    head, separator = head.lstrip(), separator + head[: len(head) - len(head.lstrip())]
    if (
        between is None
        and grammar.can_be_listed
        and (listed := re.fullmatch(r"(?s)(.*\[)\s*(\{name\}|)", head))
    ):
        opener, head, closer, tail = listed[1], listed[2], tail, ""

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
        yield from _one_call_a_block(grammar, head, tail, separator, others)


def _one_call_a_block(
    grammar: Grammar, head: str, tail: str, separator: str, others: Collection[str]
) -> Iterator[Layout]:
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
        has_own_tail = bool(lead(rest)) and sum(map(is_marker, parts)) > 1
        inner = "".join(parts[:-1]).rstrip() if has_own_tail else ""
        block = Block(opener, (CallForm(rest, grammar, inner),), tail.removeprefix(inner), "one", separator)
        # An opener that starts other messages too makes a call only with what follows it.
        yield Layout(replace(block, bare=first in others), silent)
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


def _without_start(text: str, others: Collection[str]) -> str:
    """The text without the markers that start any reply, such as "<think></think>"."""
    parts = tokens(text)
    start = next((at for at, part in enumerate(parts) if part.strip() and part not in others), len(parts))
    return "".join(parts[start:])


def _first_marker(text: str) -> str:
    """A block's closer. Any further markers end the turn."""
    found = MARKER.search(text)
    return text[: found.end()] if found else text.rstrip()


def _bare_if_ordinary(block: Block) -> Block:
    """An opener such as "Action:" occurs in ordinary text, and so does no opener at all."""
    start = block.open + lead(block.forms[0].head)
    is_ordinary = bool(_ORDINARY_TEXT.fullmatch(start))
    return replace(block, bare=is_ordinary, leading=not start.strip())
