"""One turn of a model: requests are sent until a reply is accepted or an error cannot be recovered from."""

import asyncio
import time
import warnings
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial

from toolwire.client.attempt import Attempt
from toolwire.client.faults import Fault, as_fault
from toolwire.client.http import in_own_thread
from toolwire.client.model import NO_WORKAROUND, Model, remember
from toolwire.client.request import fit_request
from toolwire.client.retry import adapted, after_reply, lasting, wait_after, work_around
from toolwire.core.conversation import Json, Message, Request, Text, Thinking, ToolChoice
from toolwire.core.deltas import CallPiece, Delta, EarlierTry, TextPiece, TurnEvent
from toolwire.core.errors import LimitError, StreamError
from toolwire.core.events import ReasoningDelta, TextDelta
from toolwire.core.history.repair import Repair, Report, unreported
from toolwire.core.rules.asking import (
    ASKED_AGAIN,
    MAY_BE_EMPTY,
    AskingPolicy,
    Flaw,
    failed_in_a_row,
    feedback_turn,
    follow_up,
    gave_up,
    has_output,
    judge,
)

_LONG_REPLY = 200_000  # Characters. Reading the calls in more takes over 10 ms.
_GAP = "\n\n"
_EVENT_OF: dict[type, type] = {Text: TextDelta, Thinking: ReasoningDelta}


class Turn:
    """Drives a model to one reply. `events` and `aevents` differ only in how they wait.

    Args:
        report: Is told of each repair to the request.
        wants_progress: `CallProgress` events are made.
        raise_on_failure: If False, an unusable reply is returned once the tries are spent.

    Attributes:
        usages: The tokens of each reply so far. `reply.usage` has only those of the last.
    """

    def __init__(
        self,
        model: Model,
        request: Request,
        *,
        report: Report = unreported,
        wants_progress: bool = False,
        raise_on_failure: bool = True,
    ) -> None:
        failed = failed_in_a_row(reversed(request.messages))
        if failed and failed[0].feedback and request.messages[-1].role == "assistant":
            # A graph's edge routed an empty reply back here. An edge cannot add feedback, so it is added now.
            request = replace(request, messages=[*request.messages, feedback_turn(failed[0])])
        self._model, self._source, self._name = model, model.source, request.model or model.name
        self._request = self._asked = request
        self._attempts = 0
        self._asking = AskingPolicy(model.reasks, raise_on_failure, raise_if_stopped=False)
        self._retried = 0
        self.usages: list[Json] = []
        self._workaround = model.source.workarounds.get(self._name, NO_WORKAROUND)
        if self._workaround.expires_at < time.monotonic():
            model.source.workarounds.pop(self._name, None)
            self._workaround = NO_WORKAROUND
        self._first_number = len(failed) + 1
        self._earlier: list[tuple[Message, Flaw]] = []
        self._shown = _ShownWords()
        self._reported: set[Repair] = set()
        self._reply: Message | None = None
        self._report, self._wants_progress = report, wants_progress

    @property
    def reply(self) -> Message:
        assert self._reply is not None
        return self._reply

    @property
    def causes(self) -> list[str]:
        """Why the model was asked again, each time."""
        return [flaw.cause for _, flaw in self._earlier]

    def events(self) -> Generator[list[TurnEvent], None, None]:
        """The events, in the batches in which they arrive."""
        while self._reply is None:
            attempt = self._begin()
            try:
                with closing(self._source.stream(attempt.sent, attempt.provider)) as arriving:
                    for deltas in arriving:
                        if events := attempt.add(deltas):
                            yield self._shown.spaced(events)
            except (Fault, StreamError, LimitError) as error:
                if (fault := as_fault(error)).kind != "unparsed_call":
                    time.sleep(self._recover(fault, attempt))
                    continue
                yield attempt.reject(fault)
            yield from self._end(attempt, attempt.finish())

    async def aevents(self) -> AsyncGenerator[list[TurnEvent], None]:
        handling = self._request.handling
        while self._reply is None:
            attempt = await in_own_thread(self._begin) if handling.is_large else self._begin()
            characters = 0
            try:
                async with aclosing(self._source.astream(attempt.sent, attempt.provider)) as arriving:
                    async for deltas in arriving:
                        if handling.shares_event_loop:
                            characters += _characters_in(deltas)
                        if characters > _LONG_REPLY:
                            events = await in_own_thread(partial(attempt.add, deltas))
                        else:
                            events = attempt.add(deltas)
                        if events:
                            yield self._shown.spaced(events)
            except (Fault, StreamError, LimitError) as error:
                if (fault := as_fault(error)).kind != "unparsed_call":
                    await asyncio.sleep(self._recover(fault, attempt))
                    continue
                yield attempt.reject(fault)
            has_checks = handling.shares_event_loop and attempt.assembler.has_calls
            reply = await in_own_thread(attempt.finish) if has_checks else attempt.finish()
            for events in self._end(attempt, reply):
                yield events

    def _begin(self) -> Attempt:
        request, setup = self._model.prepare(self._request, self._workaround)
        number = self._first_number + len(self._earlier) if self._wants_progress else 0
        repairs: list[Repair] = []
        for at, tool in enumerate(self._request.tools):
            if not tool.is_function and tool not in request.tools:
                repairs.append(
                    Repair("server_tool", at, f"{tool.name} left out: the server does not have it")
                )
        request = adapted(request, self._workaround, repairs.append)
        fitted = fit_request(request, self._source, setup, repairs.append)
        attempt = Attempt(self._source, request, setup, fitted, number)
        self._attempts += 1
        attempt.track(self._asked, self._attempts, was_changed=bool(repairs or self._earlier))
        # Later attempts repeat the repairs of the first, and add some to messages that the caller never saw.
        for repair in repairs:
            if not self._earlier and repair not in self._reported:
                self._report(repair)
        self._reported.update(repairs)
        return attempt

    def _recover(self, fault: Fault, attempt: Attempt) -> float:
        """The seconds to wait before the next attempt. Raises if there is to be none."""
        arrived = attempt.assembler
        is_mid_answer = self._request.live and arrived.text and not arrived.has_calls  # It would start twice.
        if fault.cure is not None and not is_mid_answer:
            self._workaround = replace(self._workaround, options=self._workaround.options | fault.cure)
            self._discard_failed(attempt)
            return 0
        if not arrived.has_output:
            if workaround := work_around(fault, attempt, self._source, self._workaround):
                self._workaround = workaround
                return 0
            if self._retried < self._model.retries and (wait := wait_after(fault, self._retried)) is not None:
                self._retried += 1
                return wait
        is_break = fault.kind == "incomplete" or (
            fault.kind in ("connection", "malformed") and arrived.has_output
        )
        flaw = Flaw("broken", str(fault))
        may_ask = is_break and self._request.handling.asks_again_after_break and not is_mid_answer
        if not (may_ask and self._asking.next_step(flaw, self.causes) == "ask"):
            raise fault from None
        self._earlier.append((arrived.reply, flaw))
        self._discard_failed(attempt)
        return 0

    def _discard_failed(self, attempt: Attempt) -> None:
        """An answer that failed is asked for again only if nobody saw it, so its words are not kept."""
        if attempt.assembler.has_calls or not attempt.assembler.text:
            self._shown.discard(attempt.shown_words())

    def _end(self, attempt: Attempt, reply: Message) -> Generator[list[TurnEvent], None, None]:
        self._workaround = after_reply(reply, attempt, self._workaround)
        if reply.usage:
            self.usages.append(reply.usage)
        self._remember_workaround()
        yield [*attempt.assembler.rejections()]
        flaw = judge(reply, attempt.request) or attempt.flaw_in_answer(reply)
        step = self._asking.next_step(flaw, self.causes)
        if flaw is None or step == "accept":
            yield self._shown.spaced(attempt.withheld())
            self._reply = self._final(reply, flaw)
            return
        yield [EarlierTry(replace(reply, metadata={**reply.metadata, "not_final": flaw.record()}))]
        if step == "give_up":
            raise gave_up(flaw, self.causes)
        self._request = replace(self._request, messages=[*self._request.messages, *follow_up(reply, flaw)])
        if flaw.cause == "unformatted":  # With the tools out of the way, the server gets the schema.
            self._request = replace(self._request, tool_choice=ToolChoice("none"))
        if flaw.cause == "paused":
            yield self._shown.spaced(attempt.withheld())
            reply = self._shown.put_before(reply)
        else:
            self._shown.discard(attempt.shown_words())
        self._earlier.append((reply, flaw))

    def _final(self, reply: Message, flaw: Flaw | None) -> Message:
        """The final reply, after the text already shown from earlier tries, and with a record of those."""
        # The mark keeps an agent around this model from asking once more.
        is_settled = flaw is None or (flaw.may_stand and "empty" in self.causes)
        is_settled |= self._request.handling.marks_empty_reply
        if is_settled and not (reply.calls or has_output(reply) or reply.provider_fields.get("refusal")):
            reply.metadata[MAY_BE_EMPTY] = True
        reply = self._shown.put_before(reply)
        if self._earlier:
            paused = (start for start, earlier in self._earlier if earlier.cause == "paused")
            reply.parts[:0] = [part for start in paused for part in start.parts]
            reply.metadata[ASKED_AGAIN] = [_record(tried, earlier) for tried, earlier in self._earlier]
        return reply

    def _remember_workaround(self) -> None:
        model, known = self._name, self._source.workarounds.get(self._name, NO_WORKAROUND)
        if self._workaround is known:
            return
        remember(self._source.workarounds, model, lasting(self._workaround))
        if self._workaround.format and not known.format:
            warnings.warn(
                f"The server takes no tools for {model!r}, so they are written into the prompt in the format "
                f"{self._workaround.format.name!r}. Pass format= to choose one yourself.",
                stacklevel=1,
            )


def _characters_in(deltas: list[Delta]) -> int:
    count = 0
    for delta in deltas:
        if type(delta) is TextPiece:
            count += len(delta.text)
        elif type(delta) is CallPiece:
            count += len(delta.arguments)
    return count


def _record(reply: Message, flaw: Flaw) -> Json:
    tokens = {name: reply.usage[name] for name in ("input_tokens", "output_tokens")} if reply.usage else {}
    return flaw.record() | tokens


class _ShownWords:
    """The text and the reasoning of discarded tries.

    A stream cannot take them back. So they also start the final message, which is then the same whether or
    not anyone listened. The next try's words begin a new paragraph.
    """

    def __init__(self) -> None:
        self._words: dict[type, str] = {}
        self._needs_gap: set[type] = set()

    def discard(self, parts: list[Text | Thinking]) -> None:
        for part in parts:
            self._words[type(part)] = self._joined(part)
        self._needs_gap = {_EVENT_OF[kind] for kind, words in self._words.items() if words.strip()}

    def spaced(self, events: list[TurnEvent]) -> list[TurnEvent]:
        if not self._needs_gap:
            return events
        for at, event in enumerate(events):
            if isinstance(event, TextDelta | ReasoningDelta) and type(event) in self._needs_gap:
                self._needs_gap.remove(type(event))
                events[at] = replace(event, text=_GAP + event.text)
        return events

    def put_before(self, reply: Message) -> Message:
        """A copy of a reply that is kept, with the words so far in its first text and its first reasoning."""
        if not self._words:
            return reply
        parts = list(reply.parts)
        for kind, words in self._words.items():
            first = next(
                (p for p in parts if isinstance(p, Text | Thinking) and type(p) is kind and p.text), None
            )
            if first:
                parts[parts.index(first)] = replace(first, text=self._joined(first))
            else:  # Messages wants a turn's thinking first.
                after_thinking = (at for at, part in enumerate(parts) if type(part) is not Thinking)
                parts.insert(next(after_thinking, len(parts)) if kind is Text else 0, kind(words))
        self._words, self._needs_gap = {}, set()
        return replace(reply, parts=parts)

    def _joined(self, part: Text | Thinking) -> str:
        earlier = self._words.get(type(part), "")
        return earlier + (_GAP if earlier.strip() else "") + part.text
