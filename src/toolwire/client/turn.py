"""One turn of a model: attempts, until there is a reply that stands or a fault that nothing cures."""

import asyncio
import time
import warnings
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from dataclasses import replace
from typing import Any

from toolwire.client.attempt import Attempt
from toolwire.client.faults import Fault, as_fault
from toolwire.client.model import NO_WORKAROUND, Model
from toolwire.client.retry import after_reply, lasting, wait_after, work_around
from toolwire.client.source import remember
from toolwire.conversation import Json, Message, Request, ToolChoice, says
from toolwire.deltas import TurnEvent
from toolwire.errors import LimitError, StreamError
from toolwire.events import ReasoningDelta, TextDelta
from toolwire.history.repair import Repair, Report, unreported
from toolwire.rules.asking import ASKED_AGAIN, AskingPolicy, Flaw, failed_in_a_row, follow_up, gave_up, judge


class Turn:
    """Drives a model to one reply. `events` and `aevents` differ only in how they wait.

    Args:
        report: Is told of each repair to the request.
        wants_progress: `CallProgress` events are made.
        hands_back: An unusable reply is returned once the tries are spent, and raises nothing.

    Attributes:
        usages: The tokens of each reply so far. The last reply's `usage` has their sum.
    """

    def __init__(
        self,
        model: Model,
        request: Request,
        *,
        report: Report = unreported,
        wants_progress: bool = False,
        hands_back: bool = False,
    ) -> None:
        failed = failed_in_a_row(reversed(request.messages))
        if failed and failed[0].feedback and request.messages[-1].role == "assistant":
            # A graph has sent an empty reply back, and has no way to say why.
            request = replace(request, messages=[*request.messages, says("user", failed[0].feedback)])
        self._model, self._source, self._name = model, model.source, request.model or model.name
        self._request = request
        self._asking = AskingPolicy(model.reasks, hands_back)
        self._retried = 0
        self.usages: list[Json] = []
        self._workaround = model.source.workarounds.get(self._name, NO_WORKAROUND)
        self._first_number = len(failed) + 1
        self._earlier: list[tuple[Message, Flaw]] = []
        self._has_streamed: set[type] = set()
        self._needs_gap: set[type] = set()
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
                            yield self._spaced(events)
            except (Fault, StreamError, LimitError) as error:
                if (fault := as_fault(error)).kind != "unparsed_call":
                    time.sleep(self._recover(fault, attempt))
                    continue
                yield attempt.reject(fault)
            yield from self._end(attempt)

    async def aevents(self) -> AsyncGenerator[list[TurnEvent], None]:
        while self._reply is None:
            attempt = self._begin()
            try:
                async with aclosing(self._source.astream(attempt.sent, attempt.provider)) as arriving:
                    async for deltas in arriving:
                        if events := attempt.add(deltas):
                            yield self._spaced(events)
            except (Fault, StreamError, LimitError) as error:
                if (fault := as_fault(error)).kind != "unparsed_call":
                    await asyncio.sleep(self._recover(fault, attempt))
                    continue
                yield attempt.reject(fault)
            for events in self._end(attempt):
                yield events

    def _begin(self) -> Attempt:
        request, setup = self._model.prepare(self._request, self._workaround)
        number = self._first_number + len(self._earlier) if self._wants_progress else 0
        repairs: list[Repair] = []
        for at, tool in enumerate(self._request.tools) if request.relayed else ():
            if not tool.is_function and tool not in request.tools:
                repairs.append(
                    Repair("server_tool", at, f"{tool.name} left out: the server does not have it")
                )
        attempt = Attempt(self._source, request, setup, repairs.append, number)
        # Later attempts repeat the repairs of the first, and add some to messages that the caller never saw.
        for repair in () if self._earlier else repairs:
            if repair not in self._reported:
                self._report(repair)
        self._reported.update(repairs)
        return attempt

    def _recover(self, fault: Fault, attempt: Attempt) -> float:
        """The seconds to wait before the next attempt. Raises if there is to be none."""
        arrived = attempt.assembler
        is_mid_answer = self._request.live and arrived.text and not arrived.has_calls  # It would start twice.
        if fault.is_cured and not is_mid_answer:
            self._needs_gap = set(self._has_streamed)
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
        # A program can catch the fault, while a gateway's client would take half a reply for all of it.
        may_ask = self._request.relayed and self._asking.next_step(flaw, self.causes) == "ask"
        if not (is_break and may_ask) or is_mid_answer:
            raise fault from None
        self._earlier.append((arrived.reply, flaw))
        self._needs_gap = set(self._has_streamed)
        return 0

    def _end(self, attempt: Attempt) -> Generator[list[TurnEvent], None, None]:
        reply = attempt.finish()
        self._workaround = after_reply(reply, attempt, self._workaround)
        self.usages += [reply.usage] if reply.usage else []
        self._remember_workaround()
        yield [*attempt.assembler.rejections()]
        flaw = judge(reply, self._request) or attempt.unformatted(reply)
        step = self._asking.next_step(flaw, self.causes)
        if flaw and step == "give_up":
            raise gave_up(flaw, self.causes)
        if flaw and step == "ask":
            self._earlier.append((reply, flaw))
            self._request = replace(
                self._request, messages=[*self._request.messages, *follow_up(reply, flaw)]
            )
            if flaw.cause == "unformatted":  # With the tools out of the way, the server gets the schema.
                self._request = replace(self._request, tool_choice=ToolChoice("none"))
            self._needs_gap = set() if flaw.cause == "paused" else set(self._has_streamed)
            return
        yield self._spaced(attempt.withheld())
        self._reply = _with_earlier(reply, self._earlier) if self._earlier else reply

    def _spaced(self, events: list[TurnEvent]) -> list[TurnEvent]:
        """The words of a discarded reply have been streamed, so the next ones start a new paragraph."""
        for at, event in enumerate(events):
            if type(event) is TextDelta or type(event) is ReasoningDelta:
                if type(event) in self._needs_gap:
                    self._needs_gap.remove(type(event))
                    events[at] = replace(event, text=f"\n\n{event.text}")
                self._has_streamed.add(type(event))
        return events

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


def _with_earlier(reply: Message, earlier: list[tuple[Message, Flaw]]) -> Message:
    """The reply behind its paused parts, with the record and the cost of every try."""
    reply.parts[:0] = [part for start, flaw in earlier if flaw.cause == "paused" for part in start.parts]
    reply.metadata[ASKED_AGAIN] = [flaw.record() for _, flaw in earlier]
    for tried, _ in earlier:
        reply.usage = _summed(reply.usage, tried.usage)
        if "cost" in tried.metadata:
            reply.metadata["cost"] = reply.metadata.get("cost", 0) + tried.metadata["cost"]
    return reply


def _summed(first: Any, second: Any) -> Any:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first + second if first and second else first or second
    return {name: _summed(first.get(name, 0), second.get(name, 0)) for name in first | second}
