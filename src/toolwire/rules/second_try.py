"""Whether a request is a second try, and what the model may reply to it. Only the history says so."""

from typing import Literal

from toolwire.conversation import FEEDBACK_OPENING, InvalidToolCall, Message, Request
from toolwire.formats.prompts import DEMAND_OPENING
from toolwire.rules.calls import lacks_argument

Allowed = Literal["call", "call_or_words"]
_NO_NAME = ("", "unknown")


def second_try(request: Request) -> Allowed | None:
    """None for a first request, which is never constrained."""
    tools = request.allowed_tools
    if not (request.messages and tools and all(tool.is_function for tool in tools)):
        return None
    last = request.messages[-1]
    if request.must_call and last.role == "user" and DEMAND_OPENING in last.text:
        return "call"
    if not (invalid := _newest_invalid_calls(request)):
        return None
    # Forced to call, a model would make up the value that it lacks, or take a tool that it did not want.
    names = {*_NO_NAME, *(tool.name for tool in request.tools)}
    if any(map(lacks_argument, invalid)):
        return None if request.must_call else "call_or_words"
    return "call" if request.must_call or all(call.name in names for call in invalid) else "call_or_words"


def _newest_invalid_calls(request: Request) -> list[InvalidToolCall]:
    """Those of the reply that the history ends in, unless one of its calls ran."""
    results: list[Message] = []
    for message in reversed(request.messages):
        if message.role == "tool":
            results.append(message)
        elif invalid := message.invalid_calls:
            ran = {result.call_id for result in results if not result.text.startswith(FEEDBACK_OPENING)}
            return [] if any(call.id in ran for call in message.tool_calls) else invalid
        else:
            break
    return []
