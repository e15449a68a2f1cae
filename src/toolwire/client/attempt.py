"""One request to a source, and the reading of its reply."""

from collections.abc import Sequence
from dataclasses import replace

from toolwire.client.faults import Fault, advised, unparsed_call
from toolwire.client.model import Setup, Source, remember
from toolwire.client.request import (
    Fitted,
    flaw_in_answer,
    read_json_reply,
    take_answer_from_fence,
    take_answer_from_reasoning,
    unformatted,
    wanted_schema,
)
from toolwire.core.assembly.assembler import Assembler
from toolwire.core.conversation import (
    InvalidToolCall,
    Message,
    Opaque,
    Origin,
    Request,
    Text,
    Thinking,
    ToolChoice,
    Tracking,
)
from toolwire.core.deltas import Delta, Ending, ModelName, NativePart, TextFormat, TurnEvent
from toolwire.core.errors import StreamError
from toolwire.core.events import ReasoningDelta, TextDelta
from toolwire.core.finish import ended_normally, finish_meaning
from toolwire.core.protocols.base import token_cap
from toolwire.core.providers.catalog import closed_maker_at
from toolwire.core.providers.tools import message_with
from toolwire.core.rules.asking import MAY_BE_EMPTY, SILENT_MAKERS, Flaw, check_calls, has_output
from toolwire.formats import Format
from toolwire.formats.catalog import AS_WRITTEN
from toolwire.formats.registry import as_asked, opening
from toolwire.formats.stray_markup import own_format
from toolwire.formats.writing import restore_markers

# Older builds of llama-server give every model this name. OpenAI's own replies add a date to it.
_STAND_IN_NAME = "gpt-3.5-turbo"
# To check that a model answers, Claude Code asks for 1 token. Responses takes no fewer than this.
_MOST_PROBE_TOKENS = 16


class Attempt:
    """Takes the deltas of one reply.

    Args:
        fitted: What `fit_request` has made of `request`.
        number: What its events of progress carry as `attempt`. With 0 it makes none.

    Attributes:
        sent: The request, fitted to the provider.
        constraint: What holds this reply to a valid call, if it is a second try.
    """

    def __init__(
        self, source: Source, request: Request, setup: Setup, fitted: Fitted, number: int = 0
    ) -> None:
        self.request = request
        self.provider = setup.provider
        self._fitted = fitted
        self.sent, self._tools, self.constraint = fitted.request, fitted.tools, fitted.constraint
        allowed = {tool.name for tool in request.allowed_tools}
        readable = {name: tool for name, tool in self._tools.items() if tool.name in allowed}
        self._source, self._may_think_in_text = source, False
        self._may_be_alias = setup.may_be_alias
        self._maker = closed_maker_at(self.provider, request.model)
        text_format = self._allowed(setup.text_format)
        self._prompt_format = None if setup.text_format.leaked else setup.text_format.format
        if text_format.format:
            format = as_asked(text_format.format, request.options)
            self._may_think_in_text = format.prompt_opens_thinking
            if text_format.leaked and not self._expects_closing_tag(format):
                format = opening(format, False)
            text_format = text_format if format is text_format.format else replace(text_format, format=format)
        # The APIs of closed models always report a reply that hit the token cap, so theirs needs no check.
        cap = (
            None
            if self._maker
            else token_cap(self.sent.options | (self.sent.options.get("extra_body") or {}))
        )
        self.assembler = Assembler(readable, text_format, request.limits, number, request.messages, cap)
        is_same_protocol = source.is_server and request.handling.native_api == setup.provider.api
        self.assembler.passes_native_parts = bool(request.live and is_same_protocol)
        self._may_answer_in_reasoning = setup.provider.answers_in_reasoning and bool(wanted_schema(self.sent))
        self._wants_json = self._may_open_fence = wanted_schema(request) is not None
        # Words that may be discarded, or that are a call's JSON, wait for the end of the reply.
        may_not_stand = (
            request.must_call or fitted.owed_schema or request.answer or self.constraint == "schema"
        )
        self._withheld: tuple[type, ...] = (TextDelta,) if may_not_stand else ()
        if self._may_answer_in_reasoning:
            self._withheld = (TextDelta, ReasoningDelta)
        if request.must_call and (self.sent.tool_choice is None or source.writes_tools):
            self._withheld += (ReasoningDelta, NativePart)  # Only the prompt forces the call.

    def track(self, asked: Request, number: int, *, was_changed: bool) -> None:
        """Note on the outgoing request what a recording has to say of it."""
        sent, given = self.sent, asked.tracking
        was_changed = was_changed or sent.tools != asked.tools or sent.tool_choice != asked.tool_choice
        format = self._prompt_format.name if self._prompt_format else ""
        tracking = Tracking(
            given.id,
            given.thread,
            given.on_response,
            number,
            self.provider.name,
            format,
            asked,
            was_changed or bool(format),
        )
        self.sent = replace(sent, tracking=tracking)

    def _expects_closing_tag(self, format: Format) -> bool:
        """Whether text waits for "</think>". It need not where the server takes the thinking out."""
        is_usual = self.provider.self_hosted or format.always_thinks
        return self._source.thinks_in_text.get(self.request.model, is_usual)

    def add(self, deltas: list[Delta]) -> list[TurnEvent]:
        if deltas and type(last := deltas[-1]) is Ending:
            _check(last)
        elif deltas and type(last) is TextFormat:
            deltas, self._prompt_format = [self._allowed(last)], last.format
        if self._may_be_alias:
            deltas = [self._by_real_name(delta) if type(delta) is ModelName else delta for delta in deltas]
        events = self.assembler.add(deltas)
        if self._may_open_fence and (start := self.assembler.text.lstrip()):
            self._may_open_fence = False
            if start.startswith("`"):  # The fence will be taken off, so a listener must not get it.
                self._withheld += (TextDelta,)
        return self._shown(events)

    def _by_real_name(self, named: ModelName) -> Delta:
        """Stop scanning the text for calls if the reply names a closed model, such as GPT.

        The requested name may not show that: it can be an Azure deployment or a proxy's alias.
        """
        self._may_be_alias = False
        self._maker = "" if named.name == _STAND_IN_NAME else closed_maker_at(self.provider, named.name)
        if not self._maker:
            return named
        self.assembler.token_cap = None
        return TextFormat(AS_WRITTEN, leaked=True)

    def reject(self, fault: Fault) -> list[TurnEvent]:
        """End the reply with the call that the server could not parse."""
        return self._shown(self.assembler.reject(*unparsed_call(fault)))

    def finish(self) -> Message:
        reply = self.assembler.reply
        if self._may_think_in_text and ended_normally(reply.finish_reason):
            remember(self._source.thinks_in_text, self.request.model, self.assembler.thought_in_text)
        if self._may_answer_in_reasoning:
            take_answer_from_reasoning(reply)
        if self._wants_json:
            take_answer_from_fence(reply)
        if self.constraint == "schema":
            read_json_reply(reply)
        if self._fitted.argument_names:
            reply.parts = message_with(self._fitted.argument_names, reply).parts
        if self.request.handling.accepts_probe:
            _accept_probe(reply, self.request)
        if self._prompt_format and reply.tool_calls:
            restore_markers(self._prompt_format, reply.tool_calls, self.request.messages)
        if reply.calls:
            check_calls(reply, self._tools, self._own_format(reply), self.request)
        elif self._maker in SILENT_MAKERS and ended_normally(reply.finish_reason) and not has_output(reply):
            reply.metadata[MAY_BE_EMPTY] = True
        if self.request.model:
            reply.metadata.setdefault("model_name", self.request.model)
        if reply.origin:
            reply.origin = Origin(reply.origin.api, self.provider.name)
        return reply

    def _own_format(self, reply: Message) -> Format | None:
        if self._prompt_format:  # toolwire has read these calls itself, and left no marker in them.
            return None
        return own_format(self.request.model) or own_format(reply.metadata.get("model_name", ""))

    def flaw_in_answer(self, reply: Message) -> Flaw | None:
        """The flaw of an answer that does not fit the schema that was set for it."""
        if self._fitted.owed_schema:
            return unformatted(reply, self._fitted.owed_schema)
        return flaw_in_answer(reply, self.request.answer) if self.request.answer else None

    def shown_words(self) -> list[Text | Thinking]:
        """The text and the reasoning that a listener has got so far."""
        text = "" if TextDelta in self._withheld else self.assembler.text
        reasoning = "" if ReasoningDelta in self._withheld else self.assembler.reasoning
        words: list[Text | Thinking] = [Thinking(reasoning), Text(text)]
        return [part for part in words if part.text]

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
        """With `tool_choice="none"`, call markup in the text stays text."""
        return (
            replace(text_format, leaked=True)
            if self.request.tool_choice == ToolChoice("none")
            else text_format
        )


def _accept_probe(reply: Message, request: Request) -> None:
    """Drop the start of a call that a tiny cap has cut off. Asking again could not help."""
    cap = request.options.get("max_tokens")
    if isinstance(cap, int) and cap <= _MOST_PROBE_TOKENS and finish_meaning(reply.finish_reason) == "length":
        reply.parts[:] = [part for part in reply.parts if not isinstance(part, InvalidToolCall)]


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
