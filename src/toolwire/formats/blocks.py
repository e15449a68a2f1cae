"""Reading one block of calls, and deciding which of them count."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from toolwire.formats.calls import (
    ARGUMENT_KEYS,
    CUT_OFF,
    MALFORMED,
    NOT_A_CALL,
    CallReader,
    ScannedCall,
    Schemas,
    Spelling,
    body_starts,
    name_in,
)
from toolwire.formats.cursor import Reading
from toolwire.formats.description import Block
from toolwire.formats.markers import Hit, Marker, Markers, lead
from toolwire.formats.tape import Tape

_BETWEEN_CALLS = re.compile(r"[\s,;]*")
_MARKUP = re.compile(r"[{}<>=]")


class BlockSyntax:
    """The markers of one `Block`. Only its openers are compiled before it is met."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.may_list = any(call.enveloped or call.grammar == "python" for call in block.calls)
        self.is_python = block.calls[0].grammar == "python"

    def openers(self, *, sure: bool = False) -> list[Marker]:
        """What starts the block. With `sure`, or for a bare block, the start of a call has to follow."""
        block = self.block
        if block.open.strip() and not (sure or block.bare):
            return [Marker(block.open)]
        starts = []
        for call in block.calls:
            own = [lead(call.head)] if lead(call.head) else [call.head + s for s in body_starts(call, block)]
            starts += own if call.grammar != "python" else []
            starts += [f"[ {start}" for start in own] if self.may_list else []
        return [Marker(block.open, then=start) for start in starts]

    @cached_property
    def spellings(self) -> dict[Marker, Spelling]:
        # One head may be the start of another, so the longest is tried first.
        calls = sorted(self.block.calls, key=lambda call: -len(call.head))
        return {
            Marker(spelling.call.head, then=start): spelling
            for spelling in (Spelling(call, self.block) for call in calls)
            for start in body_starts(spelling.call, self.block)
        }

    @cached_property
    def heads(self) -> Markers:
        return Markers(*self.spellings)

    @cached_property
    def closer(self) -> Markers:
        return Markers(Marker(self.block.close)) if self.block.close.strip() else Markers()

    @cached_property
    def landmarks(self) -> dict[Marker, str]:
        """Where reading can go on after text that makes no sense."""
        marks = {Marker(self.block.close): "close"} if self.block.close.strip() else {}
        if self.block.holds == "all":
            marks |= {head: "head" for head, spelling in self.spellings.items() if lead(spelling.call.head)}
        return marks | dict.fromkeys(self.openers(), "open")

    @cached_property
    def any_landmark(self) -> Markers:
        return Markers(*self.landmarks)


@dataclass
class BlockReader:
    """Reads a block whose opener has just been passed.

    Attributes:
        first_index: How many calls the reply has so far.
        calls: After `read`, the calls that count.
        text: After `read`, what turned out to be content.
        is_markup: After `read`, False if all of it did.
    """

    tape: Tape
    syntax: BlockSyntax
    schemas: Schemas
    leaked: bool
    first_index: int
    calls: list[ScannedCall] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    is_markup: bool = True
    _in_list: bool = False
    # Whether the last call has no closing tag of its own, so that what follows may still be part of it.
    _open_ended: bool = False
    _after_call: bool = False

    def read(self) -> Reading[None]:
        yield from self._read_calls()
        if not self.calls and (self.leaked or self.syntax.block.bare or not self.is_markup):
            self.is_markup = False
            self.text = [self.tape.text()]

    def _read_calls(self) -> Reading[None]:
        tape, cursor, syntax, block = self.tape, self.tape.cursor, self.syntax, self.syntax.block
        may_list, complete = syntax.may_list, False
        while True:
            gap = tape.mark()
            char = yield from cursor.skip(_BETWEEN_CALLS)
            if (yield from cursor.accept(syntax.closer)):
                if self._in_list and self._after_call:
                    self._mend_last("closed the list of calls")
                return
            if char == ("]" if self._in_list else "[") and (may_list or self._in_list):
                cursor.advance(1)
                self._in_list, may_list, complete = not self._in_list, False, self._in_list
            elif hit := (yield from cursor.peek(syntax.heads)):
                may_list, complete = False, not self._in_list
                if not (yield from self._read_call(hit)):
                    return
            elif complete and not block.close:
                tape.rewind(gap)
                return
            elif not (yield from self._recover(gap)):
                return

    def _read_call(self, head: Hit) -> Reading[bool]:
        """Read one call, and say whether the block goes on."""
        tape, block = self.tape, self.syntax.block
        spelling, start = self.syntax.spellings[head.marker], tape.mark()
        tape.cursor.advance(head.size)
        index = self.first_index + len(self.calls)
        reader = CallReader(tape, spelling, self.schemas, start, index, not (self.leaked or block.bare))
        call = yield from reader.read(head.fields)
        goes_on = True
        if not reader.closed and not block.bare:
            rest = tape.mark()
            goes_on = (yield from self._find_landmark()) == "head"
            call = call.refused(MALFORMED, tape.text(rest))
        elif not reader.closed:
            goes_on = False
        self._open_ended = not spelling.has_tail
        self._after_call = self._keep(call.mended(block.repair))
        if not reader.closed and self.syntax.is_python:
            self._refuse_all(call.reason)
        return goes_on and (bool(self.calls) or not block.bare)

    def _find_landmark(self) -> Reading[str]:
        if not (hit := (yield from self.tape.cursor.until(self.syntax.any_landmark))):
            return "end"
        kind = self.syntax.landmarks[hit.marker]
        if kind == "close":
            self.tape.cursor.advance(hit.size)
        return kind

    def _recover(self, start: int) -> Reading[bool]:
        """Deal with text that is neither a call nor the block's end, and say whether the block goes on."""
        tape, cursor, block = self.tape, self.tape.cursor, self.syntax.block
        stopped_short = cursor.cut and cursor.ends_within(self.syntax.heads)
        only_mentioned = block.bare or (self.leaked and block.holds != "all" and not stopped_short)
        if only_mentioned and not self.calls:
            return False
        hit = yield from cursor.until(self.syntax.any_landmark)
        stray = tape.text(start)
        stop = yield from self._find_landmark()
        cut = not hit and cursor.cut
        if self.calls and not hit and block.close.strip().startswith(stray.strip()):
            stray = ""
        self._judge_stray(stray, stop, cut)
        if stop in ("open", "end") and self.calls:
            self._judge_unclosed(cut)
        return stop == "head"

    def _judge_stray(self, stray: str, stop: str, cut: bool) -> None:
        words, block = stray.strip(), self.syntax.block
        is_markup, reason = _MARKUP.search(words), CUT_OFF if cut else MALFORMED
        trails_call = self._after_call and self._open_ended
        if trails_call and words and not words.strip("}"):
            self._mend_last("removed a surplus closing brace")
        elif trails_call and is_markup:
            self.calls[-1] = self.calls[-1].refused(reason, stray)
        elif self.calls and not is_markup:
            if words and stop in ("open", "end"):
                self.text.append(stray)
        elif stop == "head" and not is_markup:
            return
        elif not (is_markup or cut or stop == "close") and block.close and (words or stop == "open"):
            self.is_markup = False
        else:
            raw = stray if self.calls or stop == "head" else self.tape.text()
            self._after_call = False
            self._keep(ScannedCall(name_in(stray, self.schemas), None, raw, reason=reason))

    def _judge_unclosed(self, cut: bool) -> None:
        block = self.syntax.block
        if self.syntax.is_python and self._in_list:
            self._refuse_all(CUT_OFF)
        elif self._after_call and not cut:
            self._mend_last("added the missing end of the block of calls")
        elif self._after_call and block.holds != "all" and block.close:
            self.calls[-1] = self.calls[-1].refused(CUT_OFF)

    def _mend_last(self, repair: str) -> None:
        self.calls[-1] = self.calls[-1].mended(repair)

    def _refuse_all(self, reason: str) -> None:
        """A list of Python calls is one expression, so it stands or falls as a whole."""
        self.calls = [call.refused(reason) for call in self.calls]

    def _keep(self, call: ScannedCall) -> bool:
        if not self._counts(call):
            self.text.append(call.raw)
            return False
        if self.first_index + len(self.calls) >= self.tape.limits.calls:
            raise self.tape.limits.passed("calls")
        self.calls.append(call)
        return True

    def _counts(self, call: ScannedCall) -> bool:
        bound, cut_off = call.name in self.schemas, call.reason == CUT_OFF
        if not self.syntax.block.bare:
            nameless = cut_off and not call.name and self.tape.cursor.cut
            return not self.leaked or bound or (nameless and bool(self.schemas))
        if self.syntax.is_python:
            return bound or not (self.leaked or self.schemas or (call.reason and not cut_off))
        has_arguments = any(f'"{key}"' in call.raw for key in ARGUMENT_KEYS)
        if call.reason == NOT_A_CALL:
            return False
        return bound or (not self.leaked and has_arguments and bool(call.name))
