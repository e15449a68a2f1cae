"""One turn of a model: attempts, until there is a reply that stands or a fault that nothing cures."""

import asyncio
import time
import warnings
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from dataclasses import replace

from toolwire.assembly.verdict import EMPTY_FEEDBACK, PAUSED, failed_in_a_row
from toolwire.client.attempt import Attempt, Setup
from toolwire.client.faults import Fault, as_fault
from toolwire.client.reasking import Reasking
from toolwire.client.retry import RetryBudget, applied, lasting, work_around
from toolwire.client.source import Source, Workaround, remember
from toolwire.conversation import Request, says
from toolwire.errors import LimitError, StreamError
from toolwire.events import Event, ReasoningDelta, TextDelta
from toolwire.history.repair import Repair, Report, unreported
from toolwire.reply import Reply

_NONE = Workaround()


class Turn:
    """Drives a source to one `Reply`. `events` and `aevents` differ only in how they wait.

    Attributes:
        report: Is told of each repair to the request.
        wants_progress: `CallProgress` events are made.
        wants_native_parts: Each `NativePart` comes out among the events.
    """

    def __init__(
        self, source: Source, request: Request, setup: Setup, retries: int, reasking: Reasking
    ) -> None:
        failed = failed_in_a_row(reversed(request.messages))
        if failed and failed[0].problem == "empty" and request.messages[-1].role == "assistant":
            # `route_tools` has sent an empty reply back.
            request = replace(request, messages=[*request.messages, says("user", EMPTY_FEEDBACK)])
        self._source = source
        self._request = request
        self._setup = setup
        self._budget = RetryBudget(retries)
        self._workaround = source.workarounds.get(request.model, _NONE)
        self._number = len(failed) + 1
        self._has_streamed: set[type] = set()
        self._needs_gap: set[type] = set()
        self._reported: set[Repair] = set()
        self._reply: Reply | None = None
        self.reasking = reasking
        self.report: Report = unreported
        self.wants_progress = self.wants_native_parts = False

    @property
    def reply(self) -> Reply:
        assert self._reply is not None
        return self._reply

    def events(self) -> Generator[list[Event], None, None]:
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

    async def aevents(self) -> AsyncGenerator[list[Event], None]:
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
        setup, number = applied(self._setup, self._workaround), self._number if self.wants_progress else 0
        repairs: list[Repair] = []
        attempt = Attempt(self._source, self._request, setup, repairs.append, number)
        attempt.assembler.passes_native_parts = self.wants_native_parts
        # Later attempts repeat the repairs of the first, and add some to messages that the caller never saw.
        for repair in repairs if not self.reasking.causes else ():
            if repair not in self._reported:
                self.report(repair)
        self._reported.update(repairs)
        return attempt

    def _recover(self, fault: Fault, attempt: Attempt) -> float:
        """The seconds to wait before the next attempt. Raises if there is to be none."""
        if not attempt.assembler.has_output:
            if workaround := work_around(fault, attempt, self._source, self._workaround):
                self._workaround = workaround
                return 0
            if (wait := self._budget.wait_after(fault)) is not None:
                return wait
        if not self.reasking.after_break(fault, attempt):
            raise fault from None
        self._needs_gap = set(self._has_streamed)
        return 0

    def _end(self, attempt: Attempt) -> Generator[list[Event], None, None]:
        reply = attempt.finish()
        self._remember_workaround()
        yield attempt.assembler.rejections()
        if added := self.reasking.follow_up(reply, attempt, is_scripted=self._source.is_scripted):
            self._request = replace(self._request, messages=[*self._request.messages, *added])
            self._number += 1
            self._needs_gap = set() if reply.finish_reason == PAUSED else set(self._has_streamed)
            return
        self.reasking.complete(reply)
        yield self._spaced(attempt.withheld())
        self._reply = reply

    def _spaced(self, events: list[Event]) -> list[Event]:
        """The words of a discarded reply have been streamed, so the next ones start a new paragraph."""
        for at, event in enumerate(events):
            if (kind := type(event)) in self._needs_gap:
                self._needs_gap.remove(kind)
                events[at] = replace(event, text=f"\n\n{event.text}")
            elif kind is TextDelta or kind is ReasoningDelta:
                self._has_streamed.add(kind)
        return events

    def _remember_workaround(self) -> None:
        model, known = self._request.model, self._source.workarounds.get(self._request.model, _NONE)
        if self._workaround is known:
            return
        remember(self._source.workarounds, model, lasting(self._workaround))
        if self._workaround.format and not known.format:
            warnings.warn(
                f"The server takes no tools for {model!r}, so they are written into the prompt in the format "
                f"{self._workaround.format.name!r}. Pass format= to choose one yourself.",
                stacklevel=1,
            )
