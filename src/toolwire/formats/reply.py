"""Reading a whole reply: thinking, content, and the blocks of calls within it."""

import re
from functools import cache, cached_property
from typing import Literal

from toolwire.events import ReasoningDelta, TextDelta
from toolwire.formats.blocks import BlockReader, BlockSyntax
from toolwire.formats.calls import ScannedCall, Schemas
from toolwire.formats.cursor import SPACE, Cursor, Reading
from toolwire.formats.description import Format, Thinking
from toolwire.formats.markers import Hit, Marker, Markers
from toolwire.formats.nested import pass_value
from toolwire.formats.prose import Prose
from toolwire.formats.tape import Tape
from toolwire.limits import Limits

_AMBIGUOUS = "an argument holds the tags that end a call, so its end is unclear"
_BACKTICKS = re.compile("`*")
_WHITE = " \t\r\n"

# What a marker in the content starts, or what else it is.
Meaning = (
    BlockSyntax | Thinking | Literal["silent", "late thinking", "end of thinking", "end of call", "data"]
)


class ReplySyntax:
    """The markers of one format."""

    def __init__(self, format: Format) -> None:
        self.format = format
        self.blocks = [BlockSyntax(block) for block in format.blocks]
        leading: dict[Marker, Meaning] = {Marker(t.open): t for t in format.thinking if not t.anywhere}
        anywhere: dict[Marker, Meaning] = {Marker(t.open): t for t in format.thinking if t.anywhere}
        for syntax in self.blocks:
            (leading if syntax.block.leading else anywhere).update(dict.fromkeys(syntax.openers(), syntax))
        anywhere |= {Marker(text): "silent" for text in format.silent}
        if format.blocks:
            anywhere |= {Marker(t.closers[0]): "end of thinking" for t in format.thinking}
            anywhere |= {Marker(t.open): "late thinking" for t in format.thinking if not t.anywhere}
        if any(block.bare and not (block.open or block.leading) for block in format.blocks):
            anywhere[Marker("", then='{ "')] = "data"
        ends = {
            call.argument.partition("{value}")[2] + (call.tail.strip() or block.close)
            for block in format.blocks
            for call in block.calls
            if call.argument
        }
        anywhere |= {Marker(end): "end of call" for end in sorted(ends)}
        self.meanings = leading | anywhere
        self.at_start = Markers(*self.meanings)
        self.in_content = Markers(*anywhere)

    @cached_property
    def in_thinking(self) -> dict[Thinking, tuple[Markers, dict[Marker, BlockSyntax]]]:
        """What ends each kind of thinking, and which of those markers start a block of calls."""
        enders = self.blocks[:1] if self.format.call_ends_thinking else []
        calls = {opener: syntax for syntax in enders for opener in syntax.openers(sure=True)}
        return {t: (Markers(*map(Marker, t.closers), *calls), calls) for t in self.format.thinking}


compiled = cache(ReplySyntax)


@cache
def _span_ends() -> Markers:
    return Markers(*(Marker(text, exact=True) for text in ("`", "\n\n", "\n\r\n")))


class ReplyReader:
    """Reads one reply from a cursor, which collects the events."""

    def __init__(
        self, cursor: Cursor, format: Format, schemas: Schemas, limits: Limits, leaked: bool
    ) -> None:
        self.calls: list[ScannedCall] = []
        self._cursor = cursor
        self._format = format
        self._syntax = compiled(format)
        self._schemas = schemas
        self._limits = limits
        self._leaked = leaked or not format.blocks
        self._content = Prose(TextDelta, _WHITE if format.trims and format.blocks else "")
        self._reasoning = Prose(ReasoningDelta, "" if format.channels else "\r\n")
        self._saw_markup = False
        # The number of the first call that may yet prove to be in thinking, which the prompt can have opened.
        self._first_doubtful: int | None = 0
        self._first_unrefused = 0
        self._thinking_left_open = False
        # How far each run of backticks is known to have no closer, so that no text is searched twice.
        self._unclosed_until: dict[str, int] = {}
        self._block_tape: Tape | None = None
        self._blocks_seen = 0
        if format.trims and not self._leaked:
            self._content.follow_markup()

    def read(self, prompt_tail: str) -> Reading[None]:
        tail = prompt_tail.rstrip()
        if opened := next((t for t in self._format.thinking if tail.endswith(t.open)), None):
            # Some models open again what the prompt has opened.
            tape, hit = yield from self._peek_past_space(self._syntax.at_start)
            if hit and self._syntax.meanings[hit.marker] is opened:
                self._cursor.drop(hit.size)
            else:
                tape.rewind(0)
            yield from self._think(opened)
        yield from self._read_start()
        while True:
            self._cursor.send_to(self._content.write)
            if not (hit := (yield from self._cursor.until(self._syntax.in_content))):
                break
            if not (yield from self._pass_if_quoted(self._content, hit)):
                yield from self._act_on(hit)
        self._cursor.flush()
        if self._leaked and not self.calls:
            self._cursor.events += self._content.release()

    def latest_block(self) -> tuple[int, str]:
        tape = self._block_tape
        if not (tape and tape.holds_call):
            return 0, ""
        unread = self._cursor.held_back() if self._cursor.sink == tape.write else ""
        return self._blocks_seen, (tape.text() + unread).lstrip()

    def _begin_block(self, tape: Tape, *, is_sure: bool) -> None:
        tape.holds_call = is_sure
        self._block_tape = tape
        self._blocks_seen += 1

    def _read_start(self) -> Reading[None]:
        """Read what counts only before the answer has begun."""
        while not (self._content.started or self.calls):
            tape, hit = yield from self._peek_past_space(self._syntax.at_start)
            meaning = self._syntax.meanings[hit.marker] if hit else None
            if hit and isinstance(meaning, Thinking):
                yield from self._act_on(hit)
            elif hit and isinstance(meaning, BlockSyntax):
                yield from self._read_block(meaning, hit, self._content, tape)
                return
            else:
                self._say(self._content, tape.text())
                return

    def _peek_past_space(self, markers: Markers) -> Reading[tuple[Tape, Hit | None]]:
        tape = Tape(self._cursor, self._limits)
        yield from self._cursor.skip(SPACE)
        return tape, (yield from self._cursor.peek(markers))

    def _act_on(self, hit: Hit) -> Reading[None]:
        cursor, meaning = self._cursor, self._syntax.meanings[hit.marker]
        if isinstance(meaning, BlockSyntax):
            yield from self._read_block(meaning, hit, self._content)
        elif isinstance(meaning, Thinking):
            cursor.drop(hit.size)
            yield from self._think(meaning)
        elif meaning == "silent" and (self._saw_markup or not self._leaked):
            cursor.drop(hit.size)
        elif meaning == "end of thinking" and self._thinking_left_open:
            self._thinking_left_open = False
            cursor.drop(hit.size)
        elif meaning == "data":
            # A call inside some other JSON value is part of that value.
            tape = Tape(cursor, self._limits)
            cursor.send_to(self._content.write)
            yield from pass_value(tape, "json")
        else:
            if meaning == "late thinking":
                self._first_doubtful = len(self.calls)
            elif meaning == "end of call":
                self._refuse_calls()
            elif meaning == "end of thinking":
                self._retract_calls()
            cursor.advance(hit.size)

    def _refuse_calls(self) -> None:
        """A call's end where no call is open: one of those so far has ended too early."""
        first = self._first_unrefused
        self.calls[first:] = [call.refused(_AMBIGUOUS) for call in self.calls[first:]]
        self._first_unrefused = len(self.calls)

    def _retract_calls(self) -> None:
        """The end of thinking that was taken for content: the calls within it were only thought of."""
        if (first := self._first_doubtful) is not None and not self._format.call_ends_thinking:
            self._say(self._reasoning, "\n".join(call.raw for call in self.calls[first:]))
            del self.calls[first:]
            self._first_unrefused = min(self._first_unrefused, first)
        self._first_doubtful = None

    def _think(self, thinking: Thinking) -> Reading[None]:
        cursor, reasoning = self._cursor, self._reasoning
        enders, blocks = self._syntax.in_thinking[thinking]
        self._begin_thinking()
        while True:
            cursor.send_to(reasoning.write)
            if not (hit := (yield from cursor.until(enders))):
                return
            if hit.marker not in blocks:
                if not (yield from self._is_between_backticks(reasoning, hit)):
                    cursor.drop(hit.size)
                    return
                cursor.advance(hit.size)
            elif not (yield from self._pass_if_quoted(reasoning, hit)):
                yield from self._read_block(blocks[hit.marker], hit, reasoning)
                if self.calls:
                    self._thinking_left_open = True
                    return

    def _is_between_backticks(self, prose: Prose, hit: Hit) -> Reading[bool]:
        """Thinking often leaves code unclosed, so nothing less than this quotes its end."""
        self._cursor.flush()
        prose.catch_up()
        return prose.span_is_empty and (yield from self._cursor.wait_for(hit.size + 1)).endswith("`")

    def _begin_thinking(self) -> None:
        self._cursor.flush()
        self._saw_markup, self._first_doubtful = True, None
        if self._reasoning.started:
            self._say(self._reasoning, "\n")
        if not self._format.channels:
            self._reasoning.follow_markup()
            self._content.follow_markup()

    def _read_block(
        self, syntax: BlockSyntax, hit: Hit, prose: Prose, tape: Tape | None = None
    ) -> Reading[None]:
        tape = tape or Tape(self._cursor, self._limits)
        self._cursor.advance(hit.size)
        start = tape.mark()
        reader = BlockReader(tape, syntax, self._schemas, self._leaked, len(self.calls))
        self._begin_block(tape, is_sure=not syntax.block.bare)
        yield from reader.read()
        if not hit.size and tape.mark() == start:
            self._cursor.advance(1)
            reader.text = [tape.text()]
        if reader.is_markup:
            self._saw_markup = True
            self.calls += reader.calls
            if self._format.trims:
                self._content.follow_markup()
        self._say(prose, "".join(reader.text))
        if reader.is_markup and not self._format.trims:
            # Space between calls, or after the last, is no answer.
            gap, following = yield from self._peek_past_space(self._syntax.in_content)
            if not following and self._cursor.ahead(1):
                self._say(prose, gap.text())

    def _pass_if_quoted(self, prose: Prose, hit: Hit) -> Reading[bool]:
        """If the marker at the cursor stands in Markdown code, pass it as text."""
        self._cursor.flush()
        if self._syntax.meanings.get(hit.marker) == "silent" and self._saw_markup:
            return False
        prose.catch_up()
        if prose.fence or prose.span_is_empty:
            self._cursor.advance(hit.size or 1)
            return True
        if not prose.span:
            return False
        if self._cursor.offset >= self._unclosed_until.get(prose.span, 0):
            tape = Tape(self._cursor, self._limits)
            if (yield from self._span_closes(tape, prose.span)):
                self._say(prose, tape.text())
                return True
            self._unclosed_until[prose.span] = self._cursor.offset
            tape.rewind(0)
            self._cursor.send_to(prose.write)
        prose.span = ""
        return False

    def _span_closes(self, tape: Tape, span: str) -> Reading[bool]:
        """Read on to see whether a backtick opened inline code, or was just a stray one."""
        cursor = self._cursor
        while (yield from cursor.until(_span_ends())):
            if cursor.ahead(1) != "`":
                return False
            start = tape.mark()
            yield from cursor.skip(_BACKTICKS)
            if min(tape.mark() - start, 3) == len(span):
                return True
        return cursor.cut

    def _say(self, prose: Prose, text: str) -> None:
        self._cursor.flush()
        if text:
            self._cursor.events += prose.write(text)
