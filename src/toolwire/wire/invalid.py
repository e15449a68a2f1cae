"""The invalid calls of a message, and giving up on a model that keeps sending them."""

from collections.abc import Sequence
from typing import Any

from toolwire.errors import InvalidToolCallsError
from toolwire.wire.calls import InvalidToolCall
from toolwire.wire.messages import is_langchain, read_message

_SHOWN_CALLS = 3


def invalid_calls(message: Any) -> list[InvalidToolCall]:
    """The calls of a dict or message that `ToolNode` will not see, each with its raw text and reason."""
    if not is_langchain(message):
        calls = read_message(message).calls
    elif getattr(message, "invalid_tool_calls", None):
        unrun = {
            "invalid_tool_calls": message.invalid_tool_calls,
            "additional_kwargs": message.additional_kwargs,
        }
        calls = read_message({"role": "assistant", **unrun}).calls
    else:
        return []
    return [call for call in calls if isinstance(call, InvalidToolCall)]


def gave_up(calls: Sequence[InvalidToolCall], attempts: int) -> InvalidToolCallsError:
    shown = "; ".join(
        f"{call.name[:80]!r} with {call.raw[:200]!r}: {call.reason}" for call in calls[:_SHOWN_CALLS]
    )
    return InvalidToolCallsError(
        f"The model sent {attempts} replies in a row with only invalid tool calls. The last: {shown}. "
        "If calls are cut off, raise max_tokens; otherwise simplify the tool or use a stronger model."
    )
