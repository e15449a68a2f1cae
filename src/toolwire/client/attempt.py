"""One request to a source, and the reading of its reply."""

from collections.abc import Sequence
from dataclasses import replace

from toolwire.assembly.assembler import Assembler
from toolwire.client.answer_format import take_answer_from_reasoning, unformatted, wanted_schema
from toolwire.client.constraint import read_json_reply
from toolwire.client.faults import Fault, advised, unparsed_call
from toolwire.client.fitting import fit_request
from toolwire.client.model import Setup
from toolwire.client.source import Source, remember
from toolwire.conversation import Message, Opaque, Origin, Request, Text, Thinking, ToolChoice
from toolwire.deltas import Delta, Ending, NativePart, TextFormat, TurnEvent
from toolwire.errors import StreamError
from toolwire.events import ReasoningDelta, TextDelta
from toolwire.finish import ended_normally, finish_meaning
from toolwire.formats.opened_thinking import as_asked, opening
from toolwire.history.repair import Report
from toolwire.protocols.base import token_cap
from toolwire.providers.argument_names import message_with
from toolwire.rules.asking import Flaw
from toolwire.rules.calls import check_calls
from toolwire.rules.probes import accept_probe


class Attempt:
    """Takes the deltas of one reply.

    Args:
        number: What its events of progress carry as `attempt`. With 0 it makes none.

    Attributes:
        sent: The request, fitted to the provider.
        constraint: What holds this reply to a valid call, if it is a second try.
    """

    def __init__(self, source: Source, request: Request, setup: Setup, report: Report, number: int) -> None:
        self.request = request
        self.provider = setup.provider
        self._fitted = fitted = fit_request(request, source, setup, report)
        self.sent, self._tools, self.constraint = fitted.request, fitted.tools, fitted.constraint
        allowed = {tool.name for tool in request.allowed_tools}
        readable = {name: tool for name, tool in self._tools.items() if tool.name in allowed}
        cap = token_cap(self.sent.options | (self.sent.options.get("extra_body") or {}))
        text_format = self._allowed(setup.text_format)
        self._source, self._may_think_in_text = source, False
        if text_format.format:
            format = as_asked(text_format.format, request.options)
            self._may_think_in_text = format.prompt_opens_thinking
            # A listener does not wait for "</think>" where the server is known to take the thinking out.
            expects_tag = source.thinks_in_text.get(request.model, setup.provider.self_hosted)
            if request.live and text_format.leaked and not expects_tag:
                format = opening(format, False)
            text_format = text_format if format is text_format.format else replace(text_format, format=format)
        self.assembler = Assembler(readable, text_format, request.limits, number, request.messages, cap)
        is_same_protocol = source.is_server and request.relayed and request.relayed.api == setup.provider.api
        self.assembler.passes_native_parts = bool(request.live and is_same_protocol)
        self._may_answer_in_reasoning = setup.provider.answers_in_reasoning and bool(wanted_schema(self.sent))
        # Words that may be discarded, or that are a call's JSON, wait for the end of the reply.
        may_not_stand = request.must_call or fitted.owed_schema or self.constraint == "schema"
        self._withheld: tuple[type, ...] = (TextDelta,) if may_not_stand else ()
        if self._may_answer_in_reasoning:
            self._withheld = (TextDelta, ReasoningDelta)
        if request.must_call and (self.sent.tool_choice is None or source.writes_tools):
            self._withheld += (ReasoningDelta, NativePart)  # Only the prompt forces the call.

    def add(self, deltas: list[Delta]) -> list[TurnEvent]:
        if deltas and type(last := deltas[-1]) is Ending:
            _check(last)
        elif deltas and type(last) is TextFormat:
            deltas = [self._allowed(last)]
        return self._shown(self.assembler.add(deltas))

    def reject(self, fault: Fault) -> list[TurnEvent]:
        """End the reply with the call that the server could not parse."""
        return self._shown(self.assembler.reject(*unparsed_call(fault)))

    def finish(self) -> Message:
        reply = self.assembler.reply
        if self._may_think_in_text and ended_normally(reply.finish_reason):
            remember(self._source.thinks_in_text, self.request.model, self.assembler.thought_in_text)
        if self._may_answer_in_reasoning:
            take_answer_from_reasoning(reply)
        if self.constraint == "schema":
            read_json_reply(reply)
        if self._fitted.argument_names:
            reply.parts = message_with(self._fitted.argument_names, reply).parts
        if self.request.relayed:
            accept_probe(reply, self.request)
        if reply.calls:
            check_calls(reply, self._tools, self.request)
        if self.request.model:
            reply.metadata.setdefault("model_name", self.request.model)
        if reply.origin:
            reply.origin = Origin(reply.origin.api, self.provider.name)
        return reply

    def unformatted(self, reply: Message) -> Flaw | None:
        return unformatted(reply, self._fitted.owed_schema) if self._fitted.owed_schema else None

    def withheld(self) -> list[TurnEvent]:
        """The events that waited for the end of the reply."""
        if not self._withheld:
            return []
        events: list[TurnEvent] = []
        for part in self.assembler.reply.parts:
            if isinstance(part, (Text, Thinking)) and part.text:
                events.append(TextDelta(part.text) if isinstance(part, Text) else ReasoningDelta(part.text))
            native = part.value if isinstance(part, Opaque) else isinstance(part, Thinking) and part.native
            if native and self.assembler.passes_native_parts:
                events.append(NativePart(native))
        return [event for event in events if type(event) in self._withheld]

    def _shown(self, events: Sequence[TurnEvent]) -> list[TurnEvent]:
        return (
            [event for event in events if not isinstance(event, self._withheld)]
            if self._withheld
            else list(events)
        )

    def _allowed(self, text_format: TextFormat) -> TextFormat:
        """With no tool allowed, text is read as a leak, in which then nothing is a call."""
        return (
            replace(text_format, leaked=True)
            if self.request.tool_choice == ToolChoice("none")
            else text_format
        )


def _check(ending: Ending) -> None:
    # A function that returns has ended in order, but only a server can vouch for the model.
    if ending.signals_finish and not ending.finish_reason:
        raise Fault(
            "The stream ended without a finish_reason or [DONE]: it was cut off. Try again.", "incomplete"
        )
    if ending.signals_finish and not ending.has_completion:
        raise StreamError("The server's reply holds no completion. Check base_url, or try again.")
    if finish_meaning(ending.finish_reason) == "context_exceeded":
        raise advised("overflow", f"The model's context is full (finish reason {ending.finish_reason})")
