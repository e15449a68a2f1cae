"""Reading one call, in any of the argument grammars."""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from toolwire.arguments import Unreadable, read_arguments
from toolwire.errors import LimitError
from toolwire.formats.cursor import SPACE, Reading
from toolwire.formats.description import Block, Call
from toolwire.formats.markers import Marker, Markers, fill
from toolwire.formats.nested import OPENING, pass_value, read_nested
from toolwire.formats.tagged import TaggedReader, Tags
from toolwire.formats.tape import Tape
from toolwire.limits import Limits

CUT_OFF = "the call is cut off"
MALFORMED = "the call is not written in the expected format"
NOT_A_CALL = 'a call has to be an object with just a "name" and its "arguments"'

ARGUMENT_KEYS = ("arguments", "parameters", "args")
_ENVELOPE_KEYS = {"name", "type", "id", "index", *ARGUMENT_KEYS}
_NAME_ENTRY = r"""["']name["']\s{0,16}:\s{0,16}["']([^"'\s]{1,256})["']"""

Schemas = dict[str, dict[str, Any]]


@dataclass(frozen=True, slots=True)
class ScannedCall:
    """A call that was found in a model's text.

    Attributes:
        name: The tool's name; empty if it could not be read.
        args: The arguments, or None if the call is invalid.
        raw: The call as the model wrote it.
        id: The call's id; empty if the format has none.
        reason: Why the call is invalid; empty if it is valid.
        repairs: The slips that were mended.
    """

    name: str
    args: dict[str, Any] | None
    raw: str
    id: str = ""
    reason: str = ""
    repairs: tuple[str, ...] = ()

    def refused(self, reason: str, more: str = "") -> "ScannedCall":
        return replace(self, args=None, raw=self.raw + more, reason=self.reason or reason, repairs=())

    def mended(self, repair: str) -> "ScannedCall":
        return replace(self, repairs=(*self.repairs, repair)) if repair and not self.reason else self


class Spelling:
    """The compiled markers of one `Call`."""

    def __init__(self, call: Call, block: Block) -> None:
        self.call = call
        self.has_tail = bool(call.tail.strip())
        self.tail = Markers(Marker(call.tail)) if self.has_tail else Markers()
        self.tags = Tags(call, block) if call.grammar == "tagged" else None


def body_starts(call: Call, block: Block) -> list[str]:
    """What has to follow a call's head, where the head alone says too little."""
    if call.enveloped:
        keys = ("name", "type", "id", "function", *ARGUMENT_KEYS)
        return [f'{{ "{key}"' for key in keys] if block.bare else ["{"]
    if not call.head.rstrip().endswith(("{name}", "{id}", "{index}")):
        return [""]
    if call.grammar == "tagged":
        return [call.argument.partition("{")[0], call.tail.strip() or block.close]
    return [OPENING[call.grammar]]


@cache
def _named_envelopes() -> Markers:
    name = '"name" : "{name}"'
    typed = '{ "type" : "function" , '
    return Markers(*(Marker(start + name) for start in ("{ ", typed, typed + '"function" : { ')))


def name_in(raw: str, schemas: Schemas) -> str:
    """The tool that a broken call seems to be meant for. It labels the error; nothing is run by it."""
    names = re.findall(_NAME_ENTRY, raw)
    words = re.findall(r"[\w.-]+", raw[:200].replace("functions.", ""))
    bound = (name for name in (names or words) if name in schemas)
    return next(bound, names[0] if names else "")


@dataclass
class CallReader:
    """Reads one call whose head has just been passed.

    Attributes:
        start: Where on the tape the head began.
        sure: Whether this is a call whatever its name. If not, it is announced only for a bound tool.
        closed: After `read`, whether its end was found.
    """

    tape: Tape
    spelling: Spelling
    schemas: Schemas
    start: int
    index: int
    sure: bool
    closed: bool = False

    def read(self, fields: dict[str, str]) -> Reading[ScannedCall]:
        tape, call = self.tape, self.spelling.call
        name = fields.get("name", "")
        if call.enveloped:
            yield from tape.cursor.skip(SPACE)
            if named := (yield from tape.cursor.peek(_named_envelopes())):
                name = named.fields["name"]
        announced = self.sure or name in self.schemas
        if announced:
            tape.announce(self.index, name, self.start)
        tags = self.spelling.tags
        tagged = TaggedReader(tape, tags, self.schemas.get(name, {})) if tags else None
        body = ""
        if tagged:
            self.closed = yield from tagged.read()
        elif "{arguments}" in call.template or call.enveloped:
            body = yield from self._pass_body()
        else:
            self.closed = True
        tape.fall_silent()
        found = ScannedCall(name, None, tape.text(self.start), fill(call.id, **{"id": "", **fields}))
        if not self.closed:
            reason = MALFORMED if tape.cursor.ahead(1) else CUT_OFF
            return replace(found, name=name or name_in(found.raw, self.schemas), reason=reason)
        try:
            read = self._interpret(found, body, tagged)
            if read.args and _deeper_than(read.args, tape.limits.nesting):
                raise tape.limits.passed("nesting")
            return read.mended(call.repair)
        except Unreadable as error:
            return replace(found, name=name or name_in(found.raw, self.schemas), reason=str(error))
        except LimitError:
            if announced or (not name and name_in(found.raw, self.schemas) in self.schemas):
                raise
            return found.refused(MALFORMED)

    def _pass_body(self) -> Reading[str]:
        tape, cursor, call = self.tape, self.tape.cursor, self.spelling.call
        first = yield from cursor.skip(SPACE)
        start = tape.mark()
        if first == OPENING[call.grammar]:
            self.closed = yield from pass_value(tape, call.grammar, envelope=2 * call.enveloped)
        elif self.spelling.has_tail and call.grammar == "json":
            # No arguments at all, or ones that are fenced or encoded twice.
            self.closed = bool((yield from cursor.until(self.spelling.tail)))
        body = tape.text(start)
        tape.fall_silent()
        if self.closed and self.spelling.has_tail:
            yield from cursor.skip(SPACE)
            self.closed = bool((yield from cursor.accept(self.spelling.tail)))
        return body

    def _interpret(self, found: ScannedCall, body: str, tagged: TaggedReader | None) -> ScannedCall:
        call, limits = self.spelling.call, self.tape.limits
        if len(body) > limits.argument_chars:
            raise limits.passed("argument_chars")
        if tagged:
            return replace(found, args=tagged.arguments(), repairs=tuple(dict.fromkeys(tagged.repairs)))
        if call.enveloped:
            return _open_envelope(found, body, limits)
        arguments, repairs = read_nested(body, call.grammar, limits) if body else ({}, [])
        return replace(found, args=arguments, repairs=tuple(repairs))


def _open_envelope(found: ScannedCall, body: str, limits: Limits) -> ScannedCall:
    """Read `{"name": ..., "arguments": ...}`."""
    try:
        outer, repairs = read_arguments(body, replace(limits, nesting=limits.nesting + 2))
    except LimitError:
        raise limits.passed("nesting") from None
    wrapped = isinstance(outer.get("function"), dict) and outer.keys() <= {"function", "type", "id", "index"}
    envelope = outer["function"] if wrapped else outer
    name, keys = envelope.get("name"), [key for key in ARGUMENT_KEYS if key in envelope]
    if not name or not isinstance(name, str) or len(keys) > 1 or envelope.keys() - _ENVELOPE_KEYS:
        raise Unreadable(NOT_A_CALL)
    arguments = envelope[keys[0]] if keys else None
    if isinstance(arguments, str):
        arguments, inner = read_arguments(arguments, limits)
        repairs = [*repairs, "decoded arguments that were sent as text", *inner]
    elif arguments is None:
        arguments = {}
    elif not isinstance(arguments, dict):
        return replace(found, name=name, reason="the arguments are not a JSON object")
    call_id = outer.get("id")
    return ScannedCall(
        name, arguments, found.raw, call_id if isinstance(call_id, str) else "", "", (*repairs,)
    )


def _deeper_than(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [child for group in children for child in group if isinstance(child, dict | list)]):
            return False
    return True
