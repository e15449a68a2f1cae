"""Reading one block of calls, and deciding whether it is markup or only looks like it."""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

from toolwire.core.arguments import MISSING, DeclaredKeys, Unreadable
from toolwire.core.errors import LimitError
from toolwire.core.tools import bound_name, no_such_tool
from toolwire.formats.cursor import SPACE, Resumable, Tape
from toolwire.formats.grammars import NOT_A_CALL, Parse
from toolwire.formats.grammars.literals import ARGUMENT_KEYS
from toolwire.formats.markers import BARS, TAG, Hit, Marker, Markers, fill, is_misspelt, lead
from toolwire.formats.syntax import BlockSyntax, FormSyntax, Opener

# Reading one call, in any grammar.

CUT_OFF = "the call is cut off"
MALFORMED = "the call is not written in the expected format"
NEVER_CLOSED = "a string or a tag inside the call is never closed"

# Captures the value of a JSON entry such as "name": "weather" or 'tool_name': 'weather'.
_NAME_ENTRY = r"""["'](?:\w{1,20}_)?name["']\s{0,16}:\s{0,16}["']([^"'\s]{1,256})["']"""
_BAR_RUN = re.compile(f"[{BARS}]+")

Schemas = dict[str, dict[str, Any]]
# The tools whose calls are reported as `CallProgress` events while they are being read.
Announces = Literal["any tool", "bound tools", "no tool"]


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
    """The tool that a broken call seems to name. This only labels the error, and never runs the tool."""
    if names := re.findall(_NAME_ENTRY, raw):
        return next((str(name) for name in names if is_bound(name, schemas)), names[0])
    words = re.findall(r"[\w.-]+", raw[:200].replace("functions.", ""))
    return next((word for word in words if word in schemas), "")


@dataclass
class CallReader:
    """Reads one call whose head has just been passed.

    Attributes:
        start: Where on the tape the head began.
        index: The call's place in the reply.
        announces: The tools for which the call's progress is reported.
        closed: After `read`, whether the call's end was found.
    """

    tape: Tape
    syntax: FormSyntax
    schemas: Schemas
    start: int
    index: int
    announces: Announces
    closed: bool = False

    def read(self, fields: dict[str, str]) -> Resumable[ScannedCall]:
        tape, form = self.tape, self.syntax.form
        bars = set(_BAR_RUN.findall(tape.text(self.start)))
        name = (yield from form.grammar.peek_name(tape.cursor)) or fields.get("name", "")
        tool = bound_name(name, self.schemas)
        announced = self.announces == "any tool" or (self.announces == "bound tools" and tool in self.schemas)
        call_id = fill(form.id, **{"id": "", **fields})
        if announced:
            tape.announce(self.index, name, self.start, call_id)
        parse = yield from form.grammar.read(tape, self.syntax.around, self.schemas.get(tool, {}))
        tape.stop_announcing()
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
        expected_bars = set(_BAR_RUN.findall(form.head))
        if expected_bars and bars - expected_bars:
            return call.repaired("read markup that has other bars")
        return call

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


_BETWEEN_CALLS = re.compile(r"[\s,;]*")
_MARKUP = re.compile(r"[{}<>=]")
# What follows an opener that is only mentioned: "the <tool_call> tag", or "<tool_call>, which".
_PROSE = re.compile(r""" [^\W\d_]|[,.;:?!)"'’”]""")
_EMPTY = "the markup of a call holds no call"
_NO_OPENER = "the call lacks the markup that opens it"


@cache
def _any_tag() -> Markers:
    return Markers(*(Marker(start + "{name}" + end) for start, end in ("<>", "[]")))


@dataclass
class BlockReader:
    """Reads a block whose opener, if it has one, has just been passed.

    Attributes:
        first_index: How many calls the reply has so far.
        starts_reply: Whether nothing but thinking came before the block.
        stands_alone: Whether the block starts a line or a sentence, where markup is not just mentioned.
        calls: After `read`, the calls that count.
        text: After `read`, what turned out to be content.
        is_markup: After `read`, False if the whole block turned out to be content.
    """

    tape: Tape
    syntax: BlockSyntax
    schemas: Schemas
    leaked: bool
    first_index: int
    opener: Opener
    starts_reply: bool
    stands_alone: bool
    calls: list[ScannedCall] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    is_markup: bool = True
    # Whether a marker of the format, or a misspelt opener, has shown that this is call markup.
    _is_confirmed: bool = False
    _is_closed: bool = False
    _in_list: bool = False
    _saw_list: bool = False
    # Whether the last call has no closing tag of its own, so that what follows may still be part of it.
    _last_call_has_no_tail: bool = False
    # Whether the last thing read was a call that was kept.
    _after_call: bool = False
    # Whether prose follows the opener, as in "the <tool_call> tag".
    _is_mentioned: bool = False
    # Whether the block is only an opener that the model wrote in place of the last call's closer.
    _is_surplus_opener: bool = False
    _first_form: FormSyntax | None = None

    @property
    def _lacks_opener(self) -> bool:
        return self.opener in (Opener.MISSING, Opener.MISSING_BEFORE_NAME)

    def read(self) -> Resumable[None]:
        block = self.syntax.block
        self._is_confirmed = not (block.bare or self._lacks_opener)
        if self._is_confirmed and block.open:
            self._is_mentioned = yield from self._prose_follows()
        self.stands_alone &= bool(self.schemas) and not self._is_mentioned
        if not (self._is_mentioned and self.leaked):
            yield from self._read_calls()
        if self.calls and (block.bare or self._lacks_opener):
            yield from self._drop_unconfirmed_calls()
        if self.opener is not Opener.INTACT:
            self.calls = [self._checked_after_damaged_opener(call) for call in self.calls]
        # "<tool_call>[]</tool_call>" is how some models say that no tool fits.
        declines = self._saw_list and self.stands_alone and self._is_closed and not self.text
        if block.is_foreign and not self._names_bound_tool:
            self.calls = []
            self._is_surplus_opener = declines = False
        may_be_text = self.leaked or block.bare or self.opener is not Opener.INTACT or not self.is_markup
        if may_be_text and not (self.calls or self._is_surplus_opener or (declines and not block.bare)):
            self.is_markup = False
            self.text = [self.tape.text()]

    @property
    def is_native_call_to_bound_tool(self) -> bool:
        """Whether the block is in the model's own form and names a bound tool."""
        is_foreign = self._first_form.form.foreign if self._first_form else self.syntax.block.is_foreign
        return not is_foreign and self._names_bound_tool

    @property
    def _names_bound_tool(self) -> bool:
        return any(is_bound(call.name, self.schemas) for call in self.calls)

    def _prose_follows(self) -> Resumable[bool]:
        """Whether a sentence goes on after the opener, and not a tool's name or a call's head."""
        cursor = self.tape.cursor
        if (following := (yield from cursor.wait_for(1))) == " ":
            following = yield from cursor.wait_for(2)
        if not _PROSE.match(following):
            return False
        starts = (*self.schemas, "functions.", *(lead(form.head) for form in self.syntax.block.forms))
        return not (yield from cursor.is_at_any(f" {start}" for start in starts if start))

    def _read_calls(self) -> Resumable[None]:
        tape, cursor, syntax, block = self.tape, self.tape.cursor, self.syntax, self.syntax.block
        # `may_list`: a "[" could still open a list of calls. `complete`: a whole call or list has been read.
        may_list, complete = syntax.may_list, False
        while True:
            gap = tape.mark()
            char = yield from cursor.skip(_BETWEEN_CALLS)
            if (yield from self._accept_closer()):
                if self._in_list and self._after_call:
                    self._repair_last("closed the list of calls")
                elif not (self.calls or self._saw_list) and self.stands_alone and not block.bare:
                    self._keep(ScannedCall("", None, tape.text(), reason=_EMPTY))
                return
            if (
                self.stands_alone
                and not (self.calls or block.bare)
                and (yield from cursor.accept(syntax.opener))
            ):
                continue  # A doubled opener.
            if complete and not block.close and (yield from cursor.peek(syntax.opener)):
                tape.rewind(gap)  # Otherwise an opener such as "@@" would be read as part of the next name.
                return
            if hit := (yield from cursor.peek(syntax.heads)):
                may_list, complete = False, not self._in_list
                if not (yield from self._read_call(hit)):
                    return
            elif char == ("]" if self._in_list else "[") and (may_list or self._in_list):
                cursor.advance(1)
                self._saw_list = True
                may_list = False
                complete = self._in_list
                self._in_list = not self._in_list
            elif complete and (yield from self._ends_without_closer()):
                tape.rewind(gap)
                return
            elif not (yield from self._recover(gap)):
                return

    def _ends_without_closer(self) -> Resumable[bool]:
        """Whether the block is over, when neither a call nor the closer follows a whole call."""
        cursor, block = self.tape.cursor, self.syntax.block
        if block.close:
            return self._lacks_opener and not cursor.cut
        heads = [lead(form.head) for form in block.forms if block.holds == "all" and lead(form.head)]
        return not (yield from cursor.is_at_any(heads))

    def _accept_closer(self) -> Resumable[bool]:
        """Pass the block's closer if it is at the cursor. After a call, a misspelt closer counts too."""
        cursor, block = self.tape.cursor, self.syntax.block
        if (yield from cursor.accept(self.syntax.closer)):
            self._is_closed = self._is_confirmed = True
        elif self._after_call and self._is_confirmed and "/" in block.close:
            hit = yield from cursor.peek(_any_tag())
            if hit and "/" in (tag := cursor.ahead(hit.size)) and is_misspelt(tag, block.close):
                cursor.advance(hit.size)
                self._repair_last(f"read {tag} as {block.close.strip()}")
                self._is_closed = True
        return self._is_closed

    def _read_call(self, head: Hit) -> Resumable[bool]:
        """Read one call. Returns whether the block continues after it."""
        tape, cursor, block = self.tape, self.tape.cursor, self.syntax.block
        syntax, start = self.syntax.by_head[head.marker], tape.mark()
        self._first_form = self._first_form or syntax
        # Without an opener, "I would write <function=weather> here" is no call.
        may_be_mentioned = not (self.calls or self.stands_alone) and (self._lacks_opener or not block.open)
        if (
            may_be_mentioned
            and not (yield from cursor.peek(syntax.with_arguments))
            and not (cursor.cut and cursor.ends_within(syntax.with_arguments))
        ):
            self.is_markup = False
            return False
        cursor.advance(head.size)
        self._is_confirmed |= syntax.is_distinct and not block.bare
        announces: Announces
        if self._is_confirmed:
            announces = "bound tools" if self.leaked else "any tool"
        else:
            announces = "bound tools" if block.bare else "no tool"
        reader = CallReader(tape, syntax, self.schemas, start, self.first_index + len(self.calls), announces)
        call = yield from reader.read(head.fields)
        block_continues = reader.closed
        if not reader.closed and self._is_confirmed:
            rest = tape.mark()
            block_continues = (yield from self._pass_to_recovery_point()) == "head"
            call = call.invalidated(MALFORMED, tape.text(rest))
        elif not (reader.closed or block.bare):
            yield from self._accept_closer()
        self._last_call_has_no_tail = not syntax.has_tail
        self._after_call = self._keep(call)
        if not reader.closed and self.syntax.is_one_expression:
            self._invalidate_all(call.reason)
        return block_continues and (bool(self.calls) or not block.bare)

    def _pass_to_recovery_point(self) -> Resumable[str]:
        """Skip malformed text. Returns what stopped it: "head", "open", "close" or the text's "end"."""
        if not (hit := (yield from self.tape.cursor.until(self.syntax.any_recovery_point))):
            return "end"
        kind = self.syntax.recovery_points[hit.marker]
        if kind == "close":
            self.tape.cursor.advance(hit.size)
            self._is_closed = True
        return kind

    def _recover(self, start: int) -> Resumable[bool]:
        """Handle text that is neither a call nor the closer. Returns whether the block continues."""
        tape, cursor, block = self.tape, self.tape.cursor, self.syntax.block
        if not self.calls:
            is_text = self.leaked and not (self.schemas and (block.open or self.stands_alone))
            if is_text or not self._is_confirmed:
                return False
        elif not (self._is_confirmed or block.bare):
            return False
        if not (block.open.strip() or self.calls):
            cursor.advance(len(cursor.ahead(1)))  # Otherwise recovery would stop at this damaged head.
        hit = yield from cursor.until(self.syntax.any_recovery_point)
        stray = tape.text(start)
        stop = yield from self._pass_to_recovery_point()
        cut = not hit and cursor.cut
        if self.calls and not hit and block.close.strip().startswith(stray.strip()):
            stray = ""
        self._judge_stray(stray, stop, cut)
        if stop in ("open", "end") and self.calls:
            self._judge_unclosed(cut)
        return stop == "head"

    def _judge_stray(self, stray: str, stop: str, cut: bool) -> None:
        """Decide what text inside a block is, if it is not a call. `stop` is what ended that text.

        After a whole call, "}" is a surplus brace, ', "days": 3}' spoils the call, and "Done." is content.
        Before any call, " and " in "<tool_call> and </tool_call>" shows that the tags are only mentioned.
        """
        words, block = stray.strip(), self.syntax.block
        is_markup = bool(_MARKUP.search(words) or TAG.search(words))
        reason = CUT_OFF if cut else MALFORMED
        trails_call = self._after_call and self._last_call_has_no_tail
        may_be_prose = not (is_markup or cut or stop == "close" or self.stands_alone)
        if trails_call and words and not words.strip("}"):
            self._repair_last("removed a surplus closing brace")
        elif trails_call and is_markup:
            self.calls[-1] = self.calls[-1].invalidated(reason, stray)
        elif self.calls and not is_markup:
            if words and stop in ("open", "end"):
                self.text.append(stray)
        elif stop == "head" and not is_markup:
            return
        elif not (words or self.calls or cut) and self.first_index:
            self._is_surplus_opener = True  # As in <tool_call>{...}<tool_call>
        elif (
            may_be_prose
            and (self._is_mentioned or not name_in(stray, self.schemas))
            and block.close
            and (words or stop == "open")
        ):
            self.is_markup = False
        else:
            raw = stray if self.calls or stop == "head" else self.tape.text()
            self._after_call = False
            reason = reason if words or cut else _EMPTY
            is_enclosed = stop in ("close", "head") and self._holds_inner_tag(words)
            names_tool = is_markup and not self._is_mentioned and any(name in words for name in self.schemas)
            self.stands_alone |= bool(self.schemas and (is_enclosed or names_tool))
            self._keep(ScannedCall(name_in(stray, self.schemas), None, raw, reason=reason))

    def _holds_inner_tag(self, text: str) -> bool:
        """Whether `text` holds one of the tags that occur inside a call, such as "</parameter>"."""
        markup = (form.head + form.grammar.markup + form.tail for form in self.syntax.block.forms)
        return any(tag in text for tag in TAG.findall("".join(markup)))

    def _judge_unclosed(self, cut: bool) -> None:
        """Repair or invalidate the calls of a block that lacks its closer."""
        block = self.syntax.block
        if self.syntax.is_one_expression and self._in_list:
            self._invalidate_all(CUT_OFF if cut or not self.tape.cursor.ahead(1) else MALFORMED)
        elif self._after_call and not cut:
            self._repair_last("added the missing end of the block of calls")
        elif self._after_call and block.holds != "all" and block.close:
            self.calls[-1] = self.calls[-1].invalidated(CUT_OFF)

    def _drop_unconfirmed_calls(self) -> Resumable[None]:
        """Drop the calls of a block that has no opener, unless something else shows that they are calls.

        A closer shows it, as in '{"name": ...}</tool_call>'. So does a call that is the whole reply.
        """
        block = self.syntax.block
        any_bound = self._names_bound_tool
        if block.bare:
            is_data = self.syntax.is_one_expression  # [Point(x=1), Point(x=2)]
            are_calls = any_bound or not self.leaked or (not is_data and (yield from self.is_whole_reply()))
        elif self._is_confirmed:
            names_unknown_tool = any(
                call.reason == no_such_tool(call.name, self.schemas) for call in self.calls
            )
            are_calls = any_bound or names_unknown_tool or self._is_closed or not self.leaked
        else:
            # A server that drops special tokens leaves only "weather{...}" of a Mistral call.
            may_have_lost_tokens = not block.close or bool(
                self._first_form and lead(self._first_form.form.head)
            )
            are_calls = any_bound and may_have_lost_tokens and (yield from self.is_whole_reply())
            if self._first_form and self._first_form.form.grammar.holds_name and not self._saw_list:
                self._invalidate_all(_NO_OPENER)  # Plain JSON runs only in a format that has no markup.
        if not are_calls:
            self.calls = []

    def is_whole_reply(self) -> Resumable[bool]:
        """Whether the block starts the reply, and only white space or another block follows it."""
        if not self.starts_reply:
            return False
        cursor, end = self.tape.cursor, self.tape.mark()
        is_last = not (yield from cursor.skip(SPACE)) or (yield from cursor.peek(self.syntax.opener))
        self.tape.rewind(end)
        return bool(is_last)

    def _checked_after_damaged_opener(self, call: ScannedCall) -> ScannedCall:
        """The call with its repair noted. It is invalid if it names no bound tool or lacks an argument."""
        if self.schemas and not is_bound(call.name, self.schemas):
            return call.invalidated(no_such_tool(call.name, self.schemas))
        schema = self.schemas.get(bound_name(call.name, self.schemas), {})
        declared = DeclaredKeys(schema, schema)
        given = {declared.meant_by(key) for key in call.args or ()}
        if missing := [key for key in declared.always_required if key not in given]:
            return call.invalidated(f"{_NO_OPENER}, and the argument {missing[0]!r} {MISSING}")
        opener = self.syntax.block.open.strip()
        return call.repaired(
            f"added the missing {opener}" if self._lacks_opener else f"read a misspelt {opener}"
        )

    def _repair_last(self, repair: str) -> None:
        self.calls[-1] = self.calls[-1].repaired(repair)

    def _invalidate_all(self, reason: str) -> None:
        self.calls = [call.invalidated(reason) for call in self.calls]

    def _keep(self, call: ScannedCall) -> bool:
        """Add `call` to the calls and return True. If it only looks like a call, add it to the content."""
        if not self._is_call(call):
            self.text.append(call.raw)
            return False
        if self.first_index + len(self.calls) >= self.tape.limits.calls:
            raise self.tape.limits.passed("calls")
        if self.leaked and not is_bound(call.name, self.schemas):
            call = call.invalidated(no_such_tool(call.name, self.schemas))
        self.calls.append(call)
        return True

    def _is_call(self, call: ScannedCall) -> bool:
        """Whether the text is a call, valid or not, as opposed to content."""
        if self.syntax.block.bare:
            return self._is_call_in_bare_block(call)
        if not self.leaked or is_bound(call.name, self.schemas):
            return True
        # "Put it between <tool_call> and </tool_call>" would be a GLM call to the tool "and".
        has_structure = bool(call.name) and bool(call.args or _MARKUP.search(call.raw) or "(" in call.raw)
        is_truncated = call.reason == CUT_OFF and self.tape.cursor.cut
        return bool(self.schemas) and (has_structure or is_truncated or self.stands_alone or bool(self.calls))

    def _is_call_in_bare_block(self, call: ScannedCall) -> bool:
        if call.reason == NOT_A_CALL:
            return False
        if is_bound(call.name, self.schemas):
            return True
        # A tool's definition has the same keys as a call to it.
        is_whole = call.args is not None and "properties" not in call.args
        if not self.syntax.block.forms[0].grammar.holds_name:
            if self.schemas:
                return self.leaked and bool(call.args) and self.starts_reply
            return not self.leaked and call.reason in ("", CUT_OFF)
        has_arguments = bool(call.name) and any(f'"{key}"' in call.raw for key in ARGUMENT_KEYS)
        return has_arguments and (not self.leaked or (bool(self.schemas) and is_whole and self.starts_reply))
