"""One request to a source, and the reading of its reply."""

from dataclasses import dataclass, replace
from typing import Any

from toolwire.assembly.assembler import Assembler
from toolwire.client.choice import invalidate_unchosen
from toolwire.client.faults import Fault, advised, unparsed_call
from toolwire.client.fitting import fit_request
from toolwire.client.source import Source
from toolwire.conversation import Opaque, Origin, Request, Text, Thinking, ToolChoice
from toolwire.deltas import Delta, Ending, NativePart, TextFormat
from toolwire.errors import StreamError
from toolwire.events import Event, ReasoningDelta, TextDelta
from toolwire.finish import finish_meaning
from toolwire.history.repair import Report
from toolwire.providers import Provider
from toolwire.reply import Reply, as_message


@dataclass(frozen=True, slots=True)
class Setup:
    """How a model is asked and read."""

    provider: Provider
    text_format: TextFormat


class Attempt:
    """Takes the deltas of one reply.

    Args:
        number: What its events of progress carry as `attempt`. With 0 it makes none.

    Attributes:
        sent: The request, fitted to the provider.
        demands_in_words: A call is forced, and only the prompt says so.
    """

    def __init__(self, source: Source, request: Request, setup: Setup, report: Report, number: int) -> None:
        self.request = request
        self.provider = setup.provider
        self.sent, tools = fit_request(
            request, setup.provider, setup.text_format, report, writes_tools=source.writes_tools
        )
        self.demands_in_words = request.must_call and (self.sent.tool_choice is None or source.writes_tools)
        self.assembler = Assembler(tools, self._allowed(setup.text_format), request.limits, number)
        # The words of a reply that ignores a forced choice are not shown, so they wait for its end.
        self._withheld: tuple[type, ...] = (
            (TextDelta,) if request.must_call and not source.is_scripted else ()
        )
        self._withheld += (ReasoningDelta, NativePart) if self.demands_in_words else ()

    def add(self, deltas: list[Delta]) -> list[Event]:
        if deltas and type(last := deltas[-1]) is Ending:
            _check(last)
        elif deltas and type(last) is TextFormat:
            deltas = [self._allowed(last)]
        return self._shown(self.assembler.add(deltas))

    def reject(self, fault: Fault) -> list[Event]:
        """End the reply with the call that the server could not parse."""
        return self._shown(self.assembler.reject(*unparsed_call(fault)))

    def finish(self) -> Reply:
        reply = self.assembler.reply
        invalidate_unchosen(reply, self.request)
        reply.model = reply.model or self.request.model
        if reply.origin:
            reply.origin = Origin(reply.origin.api, self.provider.name)
        return reply

    def withheld(self) -> list[Event]:
        """The events that waited for the end of the reply."""
        if not self._withheld:
            return []
        events: list[Any] = []
        for part in as_message(self.assembler.reply).parts:
            if isinstance(part, (Text, Thinking)) and part.text:
                events.append(TextDelta(part.text) if isinstance(part, Text) else ReasoningDelta(part.text))
            native = part.value if isinstance(part, Opaque) else isinstance(part, Thinking) and part.native
            if native and self.assembler.passes_native_parts:
                events.append(NativePart(native))
        return [event for event in events if type(event) in self._withheld]

    def _shown(self, events: list[Event]) -> list[Event]:
        return (
            [event for event in events if not isinstance(event, self._withheld)] if self._withheld else events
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
