"""Whether a request is a second try, and what the model may reply to it. Only the history says so."""

from dataclasses import dataclass

from toolwire.core.conversation import FEEDBACK_OPENING, InvalidToolCall, Message, Request
from toolwire.core.rules.asking import DEMANDED


@dataclass(frozen=True, slots=True)
class SecondTry:
    """What a constraint has to leave open.

    Attributes:
        names: The tools that are wanted now.
        may_answer: The model may answer in words. Forced to call, it would make up a value, or book two
            seats where it was asked for five.
    """

    names: tuple[str, ...]
    may_answer: bool


def second_try(request: Request) -> SecondTry | None:
    """None for a first request, which is never constrained."""
    failed = _failed_end(request.messages)
    if not failed or not (tools := request.allowed_tools) or not all(tool.is_function for tool in tools):
        return None
    names = [tool.name for tool in tools]
    for message in failed:
        names = [name for name in names if name in message.metadata.get(DEMANDED, ())] or names
    invalid: list[InvalidToolCall] = next((m.invalid_calls for m in failed if m.role == "assistant"), [])
    if any(call.kind == "missing_argument" for call in invalid):
        # A forced call that is bound to its schema would get a made-up value.
        return None if request.must_call else SecondTry(tuple(names), may_answer=True)
    is_demanded = request.must_call or any(DEMANDED in message.metadata for message in failed)
    could_be_read = any(call.kind != "unreadable" for call in invalid)
    return SecondTry(tuple(names), may_answer=could_be_read and not is_demanded)


def _failed_end(history: list[Message]) -> list[Message]:
    """The discarded replies and the demands for a call that the history ends in, newest first."""
    failed: list[Message] = []
    results: list[Message] = []
    for message in reversed(history):
        if message.role == "tool":
            results.append(message)
        elif DEMANDED in message.metadata or _was_discarded(message, results, failed):
            failed.append(message)
            results = []
        else:
            break
    return failed


def _was_discarded(message: Message, results: list[Message], later: list[Message]) -> bool:
    if message.role != "assistant":
        return False
    if later and DEMANDED in later[-1].metadata and not message.calls:
        return True
    if not message.invalid_calls:
        return False
    ran = {result.call_id for result in results if not result.text.startswith(FEEDBACK_OPENING)}
    return not any(call.id in ran for call in message.tool_calls)
