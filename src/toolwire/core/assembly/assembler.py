"""Assembles a reply's deltas into events and one `Message`. It does no I/O and knows no protocol."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from toolwire.core.arguments.reading import invalid_if_unusable, invalidated
from toolwire.core.assembly.calls import (
    CallCollector,
    FieldDeltas,
    SurrogateJoiner,
    has_surrogate,
    join_surrogates,
    join_surrogates_within,
    keep_field,
    merged_fields,
)
from toolwire.core.conversation import Call, InvalidToolCall, Message, Text, Thinking, Tool, ToolCall
from toolwire.core.deltas import (
    CallEnd,
    CallPiece,
    Delta,
    Ending,
    FieldPiece,
    KeptSize,
    NativePart,
    TextFormat,
    TextPiece,
    ThinkingPiece,
    TurnEvent,
)
from toolwire.core.events import CallProgress, Event, ReasoningDelta, TextDelta
from toolwire.core.finish import NOT_SENT, disowns_calls, finish_meaning, reaches_cap
from toolwire.core.history.content import parts_in_order
from toolwire.core.history.repair import fresh_id
from toolwire.core.limits import Limits
from toolwire.core.tools import bound_name
from toolwire.formats import Format
from toolwire.formats.blocks import ScannedCall
from toolwire.formats.scanner import TextScanner

LEAKED = "read a call that the server left in the text"
_IN_REASONING = "the call is written inside the reasoning, where no call runs"
_ARGUMENTS_LEAKED = "took the arguments that the server left in the text"


class Assembler:
    """Puts one reply together.

    Args:
        tools: The function tools, under each name that the model may use for them.
        attempt: The attempt's number, for `CallProgress` events. With 0, no such events are made.
        history: What the model was shown. Call markup that it only repeats from there stays text.
        token_cap: The request's cap on output tokens, if its server may hide that a reply has reached it.

    Attributes:
        reply: Complete once an `Ending` has been added. Its calls are not yet checked against their tools.
        has_output: Text, reasoning or arguments have arrived, so a listener may have seen them.
        has_calls: The start of a call has arrived.
        passes_native_parts: Whether `add` returns each `NativePart` among the events.
    """

    def __init__(
        self,
        tools: Mapping[str, Tool],
        text_format: TextFormat,
        limits: Limits,
        attempt: int = 1,
        history: Sequence[Message] = (),
        token_cap: object = None,
    ) -> None:
        self._schemas = {
            name: tool.parameters if isinstance(tool.parameters, dict) else {} for name, tool in tools.items()
        }
        self._real_names = {name: tool.name for name, tool in tools.items() if name != tool.name}
        self._limits = limits
        self._attempt = attempt
        self._history = history
        self.token_cap = token_cap
        self._text_pieces_before_last_call = 0
        self._had_reasoning_field = False
        self._calls = CallCollector(self._schemas, limits)
        self._fields: FieldDeltas = []
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._text_joiner, self._reasoning_joiner = SurrogateJoiner(), SurrogateJoiner()
        self._ids = _CallIds()
        self._calls_in_text: dict[int, tuple[str, list[str]]] = {}
        self._latest_progress: dict[str, CallProgress] = {}
        self._size = 0
        self._format = text_format
        self._scanner: TextScanner | None = None
        self.reply = Message("assistant", [])
        self.has_output = self.has_calls = False
        self.passes_native_parts = False

    @property
    def text(self) -> str:
        """The answer so far."""
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def thought_in_text(self) -> bool:
        """Whether the server has left the thinking in the text."""
        return not self._had_reasoning_field and (bool(self._reasoning) or "</think>" in self.text)

    def add(self, deltas: Iterable[Delta]) -> list[TurnEvent]:
        events: list[TurnEvent] = []
        for delta in deltas:
            if type(delta) is TextPiece:
                events += self._add_text(delta.text)
            elif type(delta) is CallPiece:
                call = self._calls.add(delta)
                self.has_calls = True
                self._text_pieces_before_last_call = len(self._text)
                if call and (text := delta.arguments):
                    self.has_output = True
                    if self._attempt:
                        call_id = self._ids.of(call.position, call.id)
                        events.append(
                            self._progress(call.position, call.name, text, call_id, call.arguments.pieces)
                        )
            elif type(delta) is ThinkingPiece:
                if not self._reasoning:
                    self.reply.reasoning_field = delta.field
                    self._had_reasoning_field = True
                events += self._add_reasoning(delta.text)
            elif type(delta) is FieldPiece:
                self._size += keep_field(self._fields, delta.name, delta.value)
            elif type(delta) is KeptSize:
                self._size += delta.size
            elif type(delta) is NativePart and self.passes_native_parts:
                events.append(delta)
            elif type(delta) is CallEnd:
                self._calls.close(delta)
            elif type(delta) is TextFormat:
                self._format = delta
            elif type(delta) is Ending:
                events += self._end(delta)
        if self._size + self._calls.size > self._limits.reply_chars:
            raise self._limits.passed("reply_chars")
        return events

    def reject(self, raw: str, reason: str) -> list[Event]:
        """End a reply whose call the server could not parse.

        The server does not say which call it means, so every call of the reply becomes invalid.
        """
        events = self._end(Ending("stop"))
        parts, calls = self.reply.parts, self.reply.calls
        invalid = [invalidated(call, reason) for call in calls]
        if not invalid:
            invalid = [InvalidToolCall(fresh_id(), "", raw, reason)]
        parts[:] = [*(part for part in parts if part not in calls), *invalid]
        return events

    def rejections(self) -> list[Event]:
        """A final `CallProgress` event, with the reason, for each call that will not run."""
        if not self._attempt:
            return []
        whole = {call.id for call in self.reply.tool_calls}
        events = {
            call_id: replace(event, text="", error="it turned out to be no call")
            for call_id, event in self._latest_progress.items()
            if call_id not in whole
        }
        for position, call in enumerate(self.reply.invalid_calls, len(self.reply.tool_calls)):
            index = events[call.id].index if call.id in events else position
            events[call.id] = CallProgress(
                index, call.name, "", call.id, self._attempt, call.raw, call.reason
            )
        return list(events.values())

    def _new_scanner(self, format: Format) -> TextScanner:
        scanner = TextScanner(
            format, self._schemas, self._format.prompt_tail, self._limits, self._format.leaked, self._history
        )
        if self._reasoning:
            scanner.reasoning_came_separately()
        return scanner

    def _add_text(self, text: str) -> list[Event]:
        self._size += len(text)
        if self._text_joiner.held or (not text.isascii() and has_surrogate(text)):
            text = self._text_joiner.join_next(text)
        if not text:
            return []
        if self._scanner is None and self._format.format:
            self._scanner = self._new_scanner(self._format.format)
        return self._keep(self._scanner.feed(text) if self._scanner else [TextDelta(text)])

    def _add_reasoning(self, text: str) -> list[Event]:
        if text and self._scanner:
            self._scanner.reasoning_came_separately()
        self._size += len(text)
        if self._reasoning_joiner.held or (not text.isascii() and has_surrogate(text)):
            text = self._reasoning_joiner.join_next(text)
        return self._keep([ReasoningDelta(text)]) if text else []

    def _keep(self, events: list[Event]) -> list[Event]:
        """Store the text and reasoning of `events`, and return the events that listeners should get."""
        kept: list[Event] = []
        for event in events:
            self.has_output = True
            if type(event) is TextDelta:
                self._text.append(event.text)
            elif type(event) is ReasoningDelta:
                self._reasoning.append(event.text)
            elif type(event) is CallProgress:
                self.has_calls = True
                if not self._attempt:
                    continue
                self._fill_in_progress(event)
            kept.append(event)
        return kept

    def _fill_in_progress(self, event: CallProgress) -> None:
        """Add the call's id, the attempt and the arguments so far to the scanner's event.

        The frozen event is changed in place, which is quicker than a copy. No listener has seen it yet.
        """
        if event.index not in self._calls_in_text:
            # Calls in the text get negative places, so that no structured call shares one.
            self._calls_in_text[event.index] = self._ids.of(-1 - event.index, event.id), []
        call_id, pieces = self._calls_in_text[event.index]
        pieces.append(event.text)
        fields = event.__dict__
        fields["id"], fields["attempt"], fields["arguments"] = call_id, self._attempt, (pieces, len(pieces))
        if self._real_names:
            fields["name"] = self._real_names.get(event.name, event.name)
        self._latest_progress[call_id] = event

    def _progress(self, index: int, name: str, text: str, call_id: str, pieces: list[str]) -> CallProgress:
        so_far: Any = (pieces, len(pieces))
        text = text if text.isascii() else join_surrogates(text)
        event = CallProgress(index, self._real_names.get(name, name), text, call_id, self._attempt, so_far)
        self._latest_progress[call_id] = event
        return event

    def _end(self, ending: Ending) -> list[Event]:
        reply = self.reply
        finish = join_surrogates(ending.finish_reason) if ending.finish_reason else ending.finish_reason
        ends_in_call = not "".join(self._text[self._text_pieces_before_last_call :]).strip()
        events = self._add_reasoning(self._reasoning_joiner.flush())
        events += self._add_text(self._text_joiner.flush())
        at_cap = reaches_cap(ending.usage, self.token_cap)
        if self._scanner:
            events += self._keep(self._scanner.end("length" if at_cap else finish))
        structured = self._calls.finish(finish, ends_reply=ends_in_call, at_cap=at_cap)
        calls = {pending.position: call for pending, call in structured.items()}
        if calls:
            events += self._reconcile(calls)
        elif self._scanner:
            calls = {
                -1 - position: self._from_scanned(call) for position, call in enumerate(self._scanner.calls)
            }
        text, reasoning = self.text, self.reasoning
        if finish_meaning(finish) == "dropped_call" and not (calls and disowns_calls(finish)):
            reason = f"the server could not read the call ({finish})"
            # No real call can have this place, so the invalid one comes last and replaces none.
            calls[self._limits.calls] = InvalidToolCall("", "", "", reason)
        calls = calls or dict(enumerate(self._missing_call(text, reasoning, ending)))
        for place, call in calls.items():
            call.id = self._ids.of(place, call.id)
        ids = {pending.index: calls[pending.position].id for pending in structured}
        layout = [
            {"type": "call", "id": ids.get(entry["index"], "")} if entry["type"] == "call" else entry
            for entry in join_surrogates_within(ending.layout)
        ]
        if layout:
            reply.parts = parts_in_order(layout, text, reasoning, list(calls.values()))
        else:
            reply.parts = [Thinking(reasoning)] if reasoning else []
            if text:
                reply.parts.append(Text(text))
            reply.parts += calls.values()
        named = {"id": ending.id, "model_name": ending.model, "finish_reason": finish}
        reply.metadata = join_surrogates_within(
            {key: value for key, value in named.items() if value} | ending.metadata
        )
        reply.usage, reply.origin = ending.usage, ending.origin
        reply.provider_fields = merged_fields(self._fields) if self._fields else {}
        reply.reasoning_field = ending.reasoning_field or reply.reasoning_field
        return events

    def _from_scanned(self, call: ScannedCall) -> Call:
        if call.args is None:
            return InvalidToolCall(call.id, call.name, call.raw, call.reason)
        leak = (LEAKED,) if self._format.leaked else ()
        return invalid_if_unusable(ToolCall(call.id, call.name, call.args, (*leak, *call.repairs)))

    def _reconcile(self, calls: dict[int, Call]) -> list[Event]:
        """Decide what a call in the text means when the reply also has structured calls.

        If it equals a structured call, it is dropped. If a structured call of the same tool came with `{}`,
        the text holds that call's real arguments. Otherwise it stays text.
        """
        empty: defaultdict[str, list[int]] = defaultdict(list)
        for place, call in reversed(calls.items()):
            if not (call.args if isinstance(call, ToolCall) else call.raw.strip()):
                empty[bound_name(call.name, self._schemas)].append(place)
        structured = [(call.name, call.args) for call in calls.values() if isinstance(call, ToolCall)]
        texts: list[Event] = []
        for written in self._scanner.calls if self._scanner else ():
            if (written.name, written.args) in structured:
                continue
            # A call whose name was lost with its markup may hold the arguments of any empty call.
            places = (
                empty[bound_name(written.name, self._schemas)]
                if written.name
                else max(empty.values(), default=[])
            )
            if not places:
                texts.append(TextDelta(f"\n{written.raw}"))
                continue
            place, found = places.pop(), self._from_scanned(written)
            found.id, found.provider_fields = calls[place].id, calls[place].provider_fields
            found.name = found.name or calls[place].name
            if isinstance(found, ToolCall):
                found.repairs += (_ARGUMENTS_LEAKED,)
            calls[place] = found
        return self._keep(texts)

    def _missing_call(self, text: str, reasoning: str, ending: Ending) -> list[Call]:
        """An invalid call for a reply that has no call but shows that one was meant.

        For example, its finish reason is "tool_calls", or it has only reasoning with a call written in it.
        """
        finish, has_answer = ending.finish_reason, bool(text.strip())
        if reasoning and self._schemas and self._format.format and not has_answer:
            scanner = TextScanner(self._format.format, self._schemas, "", self._limits, True, self._history)
            scanner.reasoning_came_separately()
            scanner.feed(reasoning)
            scanner.end(finish)
            if scanner.calls:  # The last call is the model's conclusion. Earlier ones are drafts.
                return [InvalidToolCall("", scanner.calls[-1].name, scanner.calls[-1].raw, _IN_REASONING)]
        # The finish reason may refer to one of the server's built-in tools, or to a legacy `function_call`.
        has_other = any(entry["type"] == "opaque" for entry in ending.layout) or any(
            "function_call" in field for field in self._fields
        )
        if finish_meaning(finish) == "tool_call" and not (has_answer and (has_other or not self._schemas)):
            return [InvalidToolCall("", "", "", NOT_SENT)]
        return []


class _CallIds:
    """Gives each call of a reply one distinct id, the same in its progress and in the reply."""

    def __init__(self) -> None:
        self._owners: dict[str, int] = {}
        self._made_up: defaultdict[int, str] = defaultdict(fresh_id)

    def of(self, place: int, given: str) -> str:
        """The id of the call at `place`: `given` if it is printable and not taken, else a new one."""
        is_usable = given and given.isprintable() and self._owners.setdefault(given, place) == place
        return given if is_usable else self._made_up[place]
