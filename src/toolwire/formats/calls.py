"""Reading one call, in any grammar."""

import re
from dataclasses import dataclass, replace
from typing import Any

from toolwire.core.arguments import Unreadable
from toolwire.core.errors import LimitError
from toolwire.core.tools import bound_name
from toolwire.formats.cursor import Resumable, Tape
from toolwire.formats.grammars import Parse
from toolwire.formats.markers import BARS, fill
from toolwire.formats.syntax import FormSyntax

CUT_OFF = "the call is cut off"
MALFORMED = "the call is not written in the expected format"
NEVER_CLOSED = "a string or a tag inside the call is never closed"

_NAME_ENTRY = r"""["'](?:\w{1,20}_)?name["']\s{0,16}:\s{0,16}["']([^"'\s]{1,256})["']"""
_BAR_RUN = re.compile(f"[{BARS}]+")

Schemas = dict[str, dict[str, Any]]


@dataclass(frozen=True, slots=True)
class ScannedCall:
    """A call that was found in a model's text.

    Attributes:
        name: The tool's name as the model wrote it; empty if it could not be read.
        args: The arguments, or None if the call is invalid.
        raw: The call as the model wrote it.
        id: The call's id; empty if the format has none.
        reason: Why the call is invalid; empty if it is valid.
        repairs: The mistakes that were repaired.
    """

    name: str
    args: dict[str, Any] | None
    raw: str
    id: str = ""
    reason: str = ""
    repairs: tuple[str, ...] = ()

    def invalidated(self, reason: str, more: str = "") -> "ScannedCall":
        return replace(self, args=None, raw=self.raw + more, reason=self.reason or reason, repairs=())

    def repaired(self, repair: str) -> "ScannedCall":
        return replace(self, repairs=(*self.repairs, repair)) if repair and not self.reason else self


def is_bound(name: str, schemas: Schemas) -> bool:
    return bound_name(name, schemas) in schemas


def name_in(raw: str, schemas: Schemas) -> str:
    """The tool that a broken call seems to be meant for. It labels the error; nothing is run by it."""
    names = re.findall(_NAME_ENTRY, raw)
    words = re.findall(r"[\w.-]+", raw[:200].replace("functions.", ""))
    bound = (
        (name for name in names if is_bound(name, schemas)) if names else filter(schemas.__contains__, words)
    )
    return next(bound, names[0] if names else "")


@dataclass
class CallReader:
    """Reads one call whose head has just been passed.

    Attributes:
        start: Where on the tape the head began.
        index: The call's place in the reply.
        announces: Whether progress is reported for any tool (True), for bound ones (None) or for none.
        closed: After `read`, whether the call's end was found.
    """

    tape: Tape
    syntax: FormSyntax
    schemas: Schemas
    start: int
    index: int
    announces: bool | None
    closed: bool = False

    def read(self, fields: dict[str, str]) -> Resumable[ScannedCall]:
        tape, form = self.tape, self.syntax.form
        bars = set(_BAR_RUN.findall(tape.text(self.start)))
        name = (yield from form.grammar.peek_name(tape.cursor)) or fields.get("name", "")
        tool = bound_name(name, self.schemas)
        announced = tool in self.schemas if self.announces is None else self.announces
        call_id = fill(form.id, **{"id": "", **fields})
        if announced:
            tape.announce(self.index, name, self.start, call_id)
        parse = yield from form.grammar.read(tape, self.syntax.around, self.schemas.get(tool, {}))
        tape.fall_silent()
        self.closed = parse is not None
        call = ScannedCall(name, None, tape.text(self.start), call_id)
        try:
            if parse is None:
                raise Unreadable(self._why_unclosed(call.raw))
            call = self._parsed(call, parse, fields.get("name")).repaired(form.repair)
        except Unreadable as error:
            return replace(call, name=name or name_in(call.raw, self.schemas), reason=str(error))
        except LimitError:
            if announced or (not name and is_bound(name_in(call.raw, self.schemas), self.schemas)):
                raise
            return call.invalidated(MALFORMED)
        own_bars = set(_BAR_RUN.findall(form.head))
        return call.repaired("read markup that has other bars") if own_bars and bars - own_bars else call

    def _parsed(self, call: ScannedCall, parse: Parse, name_in_head: str | None) -> ScannedCall:
        parsed, limits = parse(), self.tape.limits
        if _deeper_than(parsed.args, limits.nesting):
            raise limits.passed("nesting")
        name = parsed.name or call.name
        if name_in_head and name != name_in_head:
            raise Unreadable(f"the call names two tools, {name_in_head!r} and {name[:80]!r}")
        return ScannedCall(name, parsed.args, call.raw, parsed.id or call.id, "", tuple(parsed.repairs))

    def _why_unclosed(self, raw: str) -> str:
        cursor, around = self.tape.cursor, self.syntax.around
        if cursor.ahead(1):
            return MALFORMED
        ends = [end.strip() for end in (around.tail, around.close) if end.strip()]
        return NEVER_CLOSED if not cursor.cut and any(end in raw for end in ends) else CUT_OFF


def _deeper_than(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [child for group in children for child in group if isinstance(child, dict | list)]):
            return False
    return True
