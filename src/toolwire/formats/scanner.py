"""A model's text in, events and calls out."""

import re
from collections.abc import Sequence
from functools import cache

from toolwire.core.conversation import Message
from toolwire.core.errors import UsageError
from toolwire.core.events import Event
from toolwire.core.finish import ended_normally
from toolwire.core.limits import DEFAULT_LIMITS, Limits
from toolwire.core.tools import no_such_tool
from toolwire.formats.blocks import CUT_OFF, MALFORMED, Announces, CallReader, ScannedCall, Schemas, is_bound
from toolwire.formats.catalog import THINK_ONLY
from toolwire.formats.cursor import SPACE, Cursor, Resumable, Tape
from toolwire.formats.description import Block, CallForm, Format
from toolwire.formats.grammars import JsonArguments
from toolwire.formats.markers import Marker, Markers
from toolwire.formats.prose import Echoes
from toolwire.formats.reply import ReplyReader
from toolwire.formats.syntax import FormSyntax

# Finds a header's recipient: "to=functions.weather", or "functions.weather" where the "to=" was lost.
_RECIPIENT = re.compile(r"(?:(?<!\w)to=(?!assistant\b)|(?<![\w>])(?=functions\.))([^\s<{]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_STARTS = ("<|start|>", "<|channel|>")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")


class _ChannelSyntax:
    def __init__(self) -> None:
        starts, ends = [*map(Marker, _STARTS)], [*map(Marker, _ENDS)]
        self.body = Marker("<|message|>")
        self.start = Markers(*starts)
        self.first_start = Markers(*starts, Marker("to={name} <|"))
        self.first_start_with_tools = Markers(
            *starts, *map(Marker, ("to={name} <|", "to=functions.", "commentary to=functions."))
        )
        self.end = Markers(*ends)
        self.header_end = Markers(self.body, *ends)
        form = CallForm("", JsonArguments())
        self.arguments = FormSyntax(form, Block("", (form,)))


_syntax = cache(_ChannelSyntax)


class ChannelReader(ReplyReader):
    """Reads a reply that is a series of messages with headers, as in OpenAI's Harmony.

    Each header says whether its message is reasoning, content or a call. This one is a call:
    '<|channel|>commentary to=functions.weather<|message|>{"city": "Oslo"}<|call|>'.
    """

    def read(self, prompt_tail: str) -> Resumable[None]:
        cursor, syntax = self._cursor, _syntax()
        hit = None
        if self._format.channels:
            starts = syntax.first_start_with_tools if self._schemas else syntax.first_start
            tape, hit = yield from self._peek_past_space(starts)
            tape.rewind(0)
        if not hit and prompt_tail.endswith("analysis<|message|>"):
            yield from self._read_body("analysis")
        elif not hit:
            # Text without a header, as when a server has taken the messages apart already.
            yield from self._continue_prompt(prompt_tail)
            yield from self._read_start()
            yield from self._read_content()
        while (yield from cursor.wait_for(1)):
            yield from self._read_message()
        self._finish()

    def latest_block(self) -> tuple[int, str]:
        number, message = super().latest_block()
        return (number, message) if "to=functions." in message or not self._format.channels else (0, "")

    def _read_message(self) -> Resumable[None]:
        cursor, syntax = self._cursor, _syntax()
        tape = Tape(cursor, self._limits)
        self._begin_block(tape, is_sure=True)
        hit = yield from cursor.until(syntax.header_end)
        header = tape.text()
        cursor.advance(hit.size if hit else 0)
        recipient = _RECIPIENT.search(header)
        has_body = hit is not None and hit.marker is syntax.body
        if recipient and (brace := header.find("{")) > recipient.start():
            tape.rewind(brace)
            yield from self._read_call(tape, recipient[1], "added the missing <|message|>")
        elif recipient:
            yield from self._read_call(tape, recipient[1], "" if has_body else None)
        elif has_body:
            channels = _CHANNEL.findall(header)
            yield from self._read_body(channels[-1] if channels else "")
        elif not cursor.cut or hit or (self._leaked and not self._saw_markup):
            # A garbled header may well hold the answer.
            self._emit(self._content, tape.text())

    def _read_body(self, channel: str) -> Resumable[None]:
        self._saw_markup = True
        if is_reasoning := channel == "analysis":
            self._begin_thinking()
        prose = self._reasoning if is_reasoning else self._content
        while True:
            self._cursor.send_to(prose.write)
            if not (hit := (yield from self._cursor.until(_syntax().end))):
                return
            tape = Tape(self._cursor, self._limits)
            self._cursor.advance(hit.size)
            if (yield from self._next_message_follows()):
                # Inside code in the final answer, an end marker is only quoted. Other channels do leave code
                # unclosed before a real call, so there the marker always ends the message.
                prose.catch_up()
                if not (channel == "final" and (prose.fence or prose.span) and self._cursor.ahead(1)):
                    return
            self._emit(prose, tape.text())

    def _next_message_follows(self) -> Resumable[bool]:
        yield from self._cursor.skip(SPACE)
        start = _syntax().start
        return bool((yield from self._cursor.peek(start))) or self._cursor.ends_within(start)

    def _read_call(self, tape: Tape, recipient: str, repair: str | None) -> Resumable[None]:
        """Read a message that has a recipient.

        `repair` is the repair that its header needed, "" if it needed none, or None if it has no body.
        """
        name, schemas = recipient.removeprefix("functions."), self._schemas
        if repair is None:
            call = ScannedCall(name, None, tape.text(), reason=CUT_OFF if self._cursor.cut else MALFORMED)
        else:
            announces: Announces = "bound tools" if self._leaked else "any tool"
            reader = CallReader(tape, _syntax().arguments, schemas, 0, len(self.calls), announces)
            call = yield from reader.read({"name": name})
            call = yield from self._finish_call(tape, call.repaired(repair))
        if (self._leaked and not schemas) or self.echoes.is_from_data(call, self._format):
            self._emit(self._content, tape.text())
            return
        if name == recipient and not is_bound(name, schemas):
            reason = f"{recipient} is not one of the functions that can be called"
            call = ScannedCall(name, None, call.raw, reason=reason)
        elif self._leaked and not is_bound(name, schemas):
            call = call.invalidated(no_such_tool(name, schemas))
        if len(self.calls) >= self._limits.calls:
            raise self._limits.passed("calls")
        self._saw_markup = True
        self.calls.append(call)

    def _finish_call(self, tape: Tape, call: ScannedCall) -> Resumable[ScannedCall]:
        """Pass the rest of the message. Any text after the arguments makes the call invalid."""
        cursor, syntax, start = self._cursor, _syntax(), tape.mark()
        if not (yield from self._next_message_follows()) and not cursor.ends_within(syntax.end):
            hit = yield from cursor.until(syntax.end)
            if (rest := tape.text(start)).strip():
                call = call.invalidated(MALFORMED, rest)
            cursor.advance(hit.size if hit else 0)
            yield from cursor.skip(SPACE)
        return call


# A large chunk is read in slices, so that a limit is noticed early and no pattern runs over much text.
_SLICE = 16_384


class TextScanner:
    """Splits a model's text into content, reasoning and calls, in time linear in its length.

    Args:
        schemas: The parameters of each tool, by its name. They give raw values their types.
        prompt_tail: The end of the prompt, which tells whether the text starts inside thinking.
        limits: Bounds on the calls.
        leaked: Whether the text is an endpoint's `content`, where calls are the exception. Only calls
            to bound tools are then valid, and text that is not call markup stays as it is.
        history: What the model was shown. A call that it only repeats from there stays text.
    """

    def __init__(
        self,
        format: Format,
        schemas: Schemas,
        prompt_tail: str = "",
        limits: Limits = DEFAULT_LIMITS,
        leaked: bool = False,
        history: Sequence[Message] = (),
    ) -> None:
        if format.is_guess and leaked and not schemas:
            format = THINK_ONLY
        self._cursor = Cursor()
        reader = ChannelReader if format.channels or format.is_guess else ReplyReader
        self._reader = reader(self._cursor, format, schemas, limits, leaked)
        self._reader.echoes = Echoes(history)
        self._reading = self._reader.read(prompt_tail)

    @property
    def calls(self) -> list[ScannedCall]:
        """The calls, valid or not, in order. Empty until `end`, since later text can withdraw a call."""
        return self._reader.calls if self._cursor.ended else []

    def feed(self, text: str) -> list[Event]:
        """Read the next chunk."""
        cursor = self._cursor
        wake = cursor.wake
        if wake is not None and text and not wake(text):
            cursor.base += len(text)
            return cursor.sink(text)
        if cursor.ended:
            raise UsageError("This text has ended. Make a new parser for each reply.")
        for start in range(0, len(text), _SLICE):
            self._resume(text[start : start + _SLICE])
        events, cursor.events = cursor.events, []
        return events

    def end(self, finish_reason: str | None = "stop") -> list[Event]:
        """Read what was held back. Any reason but a normal stop means that the text may be truncated."""
        cursor = self._cursor
        if not cursor.ended:
            cursor.ended, cursor.cut = True, not ended_normally(finish_reason)
            self._resume("")
        events, cursor.events = cursor.events, []
        return events

    def reasoning_came_separately(self) -> None:
        """Note that the server sends reasoning in a field of its own, so the text does not start in it."""
        self._reader.may_start_in_thinking = False

    def latest_block(self) -> tuple[int, str]:
        """The number and the text so far of the latest block of calls; (0, "") if it may be plain text."""
        return self._reader.latest_block()

    def _resume(self, text: str) -> None:
        self._cursor.extend(text)
        next(self._reading, None)
        self._cursor.flush()
