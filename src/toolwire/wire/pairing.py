"""Puts each result directly behind its call, and gives every call exactly one."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from toolwire.wire.calls import FEEDBACK_OPENING, Call, InvalidToolCall
from toolwire.wire.content import join_contents, text_of
from toolwire.wire.messages import Message

NO_RESULT = "No result was recorded for this call: it was interrupted, and may or may not have run."
HISTORY_REPLACED = (
    "The history holds only tool results: ToolNode's output has replaced it, as happens when `messages` "
    "has no reducer. Declare `messages: Annotated[list, toolwire.add_messages]` in the state."
)

RepairKind = Literal[
    "unanswered_call",
    "invalid_call",
    "orphan_result",
    "late_result",
    "call_id",
    "system_message",
    "empty_turn",
    "role_order",
]


@dataclass(frozen=True, slots=True)
class Repair:
    """One change that `to_openai` made.

    Attributes:
        kind: What was wrong.
        position: The message of the given history that it concerns.
        detail: What was done.
    """

    kind: RepairKind
    position: int
    detail: str


Report = Callable[[Repair], object]


@dataclass(slots=True)
class Exchange:
    """A message that is no result, with the results of its calls in the calls' order."""

    position: int
    message: Message
    results: list[Message | None]


def pair(messages: list[Message], report: Report) -> list[Exchange]:
    exchanges: list[Exchange] = []
    # Servers reuse ids from turn to turn, so a result answers the latest turn that waits for its id.
    waiting: dict[str, list[tuple[Exchange, deque[int]]]] = {}
    for position, message in enumerate(messages):
        if message.role != "tool":
            exchange = Exchange(position, message, [None] * len(message.calls))
            exchanges.append(exchange)
            for slot, call in enumerate(message.calls):
                turns = waiting.setdefault(call.id, [])
                if not turns or turns[-1][0] is not exchange:
                    turns.append((exchange, deque()))
                turns[-1][1].append(slot)
        elif turns := waiting.get(message.tool_call_id, []):
            exchange, slots = turns[-1]
            exchange.results[slots.popleft()] = message
            if not slots:
                turns.pop()
            if exchange is not exchanges[-1]:
                report(Repair("late_result", position, f"moved up behind call {message.tool_call_id!r}"))
        else:
            report(
                Repair("orphan_result", position, f"dropped: no call {message.tool_call_id!r} waits for it")
            )
    return exchanges


def answer(call: Call, result: Message | None, position: int, report: Report) -> Message:
    """The result that goes out for a call. An invalid call's always holds the reason."""
    if isinstance(call, InvalidToolCall):
        report(Repair("invalid_call", position, f"call {call.id!r} replayed as valid JSON, with its reason"))
        if result is None:
            return Message("tool", call.feedback)
        if FEEDBACK_OPENING not in text_of(result.content) and call.reason not in text_of(result.content):
            return Message("tool", join_contents([result.content, call.feedback]))
    if result is None:
        report(Repair("unanswered_call", position, f"call {call.id!r} answered as interrupted"))
        return Message("tool", NO_RESULT)
    return result
