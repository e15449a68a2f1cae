"""One turn of a model: which request goes out, how the reply is read, and when to ask again."""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from dataclasses import replace
from typing import Any

from toolwire.errors import LimitError, StreamError
from toolwire.events import Event, ReasoningDelta, TextDelta
from toolwire.formats.prompts import demand_for_a_call, write_prompt
from toolwire.models.choice import honoured_by, must_call, narrowed, refuse_unchosen
from toolwire.models.faults import Fault, IncompleteFault, InvalidRequestFault, NoCallFault, from_parser
from toolwire.models.source import Reading, Request, Source
from toolwire.wire.calls import InvalidToolCall
from toolwire.wire.history import to_openai
from toolwire.wire.ids import fresh_id
from toolwire.wire.parser import StreamParser
from toolwire.wire.reply import Reply
from toolwire.wire.saved import DONE

_MOST_DEMANDS = 3
_FIRST_WAIT_SECONDS = 0.25
_LONGEST_WAIT_SECONDS = 8.0


class Turn:
    """Drives a source to one `Reply`; `events` and `aevents` differ only in how they wait.

    A `reading` with a format that is not merely `leaked` means that tools go into the prompt.
    """

    def __init__(self, source: Source, request: Request, reading: Reading, max_retries: int) -> None:
        self._source = source
        self._request = request
        self._reading = reading
        self._retries_left = max_retries
        self._wait = _FIRST_WAIT_SECONDS
        self._tool_choices = source.provider.tool_choices
        self._unanswered: list[Reply] = []
        self._reply: Reply | None = None

    @property
    def reply(self) -> Reply:
        assert self._reply is not None
        return self._reply

    def events(self) -> Generator[Event, None, None]:
        while self._reply is None:
            try:
                with closing(self._source.stream(self._begin())) as chunks:
                    for chunk in chunks:
                        if events := self._feed(chunk):
                            yield from events
                yield from self._end()
            except (Fault, StreamError, LimitError) as error:
                time.sleep(self._recover(error))

    async def aevents(self) -> AsyncGenerator[Event, None]:
        while self._reply is None:
            try:
                async with aclosing(self._source.astream(self._begin())) as chunks:
                    async for chunk in chunks:
                        for event in self._feed(chunk):
                            yield event
                for event in self._end():
                    yield event
            except (Fault, StreamError, LimitError) as error:
                await asyncio.sleep(self._recover(error))

    def _begin(self) -> Request:
        request, format = self._request, self._reading.format
        if self._source.writes_tools:
            sent = narrowed(request)
        elif format and not self._reading.leaked:
            allowed = narrowed(request)
            messages = write_prompt(format, request.messages, allowed.tools, allowed.tool_choice)
            sent = replace(request, messages=messages, tools=[], tool_choice=None)
        else:
            sent = honoured_by(request, self._tool_choices)
        # A choice that was only asked for in words is checked before any text goes out.
        self._insists = must_call(request) and (sent.tool_choice is None or self._source.writes_tools)
        self._delivered = self._saw_done = self._saw_choice = False
        self._read_as(self._reading)
        return sent

    def _read_as(self, reading: Reading) -> None:
        tools, limits = narrowed(self._request).tools, self._request.limits
        if self._request.tool_choice == "none" and reading.format:
            reading = replace(reading, leaked=True)  # With no tools, then, nothing is a call.
        self._parser = StreamParser(
            tools, reading.format, reading.prompt_tail, leaked=reading.leaked, limits=limits
        )

    def _feed(self, chunk: Any) -> list[Event]:
        if chunk is DONE:
            self._saw_done = True
            return []
        if type(chunk) is Reading:
            self._read_as(chunk)
            return []
        self._saw_choice = self._saw_choice or not self._source.signals_finish or bool(chunk.get("choices"))
        events = self._parser.feed(chunk)
        if not events:
            return events
        self._delivered = True
        return [event for event in events if not _is_text(event)] if self._insists else events

    def _end(self) -> list[Event]:
        # A function that returns has ended in order, but only a server can vouch for the model.
        events = self._parser.end("stop" if self._saw_done else None)
        reply = self._parser.reply
        if self._source.signals_finish and not reply.finish_reason:
            fault = IncompleteFault(
                "The stream ended without a finish_reason or [DONE]: it was cut off. Try again."
            )
            fault.in_stream = True
            raise fault
        if self._source.signals_finish and not (self._saw_choice or self._delivered or reply.tool_calls):
            raise StreamError("The server's reply holds no completion. Check base_url, or try again.")
        refuse_unchosen(reply, self._request)
        gives_up = len(self._unanswered) + 1 == _MOST_DEMANDS and not self._request.raise_if_no_call
        if self._insists and not (reply.tool_calls or reply.invalid_tool_calls or gives_up):
            self._demand_again(reply)
            return []
        self._accept(reply)
        if self._insists:
            withheld: list[Event] = [ReasoningDelta(reply.reasoning), TextDelta(reply.content)]
            return [event for event in withheld if event.text]
        return events

    def _accept(self, reply: Reply) -> None:
        for earlier in self._unanswered:
            if earlier.usage and reply.usage:
                for count in ("input_tokens", "output_tokens", "total_tokens"):
                    reply.usage[count] += earlier.usage[count]
        self._reply = reply

    def _demand_again(self, reply: Reply) -> None:
        self._unanswered.append(reply)
        if len(self._unanswered) == _MOST_DEMANDS:
            raise NoCallFault(
                f"The model was asked {_MOST_DEMANDS} times for a tool call and sent none. It wrote "
                f"{reply.content[:200]!r} (finish reason {reply.finish_reason})."
            )
        history = [*self._request.messages, reply, ("user", demand_for_a_call(narrowed(self._request).tools))]
        self._request = replace(self._request, messages=to_openai(history, self._source.provider))

    def _recover(self, error: Fault | StreamError | LimitError) -> float:
        """The seconds to wait before the next attempt; raises if there is to be none."""
        fault = error if isinstance(error, Fault) else from_parser(error, self._source.redact)
        if fault.failed_generation is not None and not self._delivered:
            call = InvalidToolCall(fresh_id(), "", fault.failed_generation, "the server could not read it")
            self._accept(Reply(invalid_tool_calls=[call], finish_reason="stop"))
            return 0
        refuses_choice = isinstance(fault, InvalidRequestFault) and "tool_choice" in str(fault)
        if refuses_choice and must_call(self._request) and not self._insists and not self._delivered:
            self._tool_choices = ()
            return 0
        if not (fault.in_stream and fault.is_retryable and self._retries_left) or self._delivered:
            raise fault from None
        self._retries_left -= 1
        self._wait = min(2 * self._wait, _LONGEST_WAIT_SECONDS)
        return self._wait


def _is_text(event: Event) -> bool:
    return isinstance(event, (TextDelta, ReasoningDelta))
