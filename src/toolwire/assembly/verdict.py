"""The one verdict on a reply: whether a run can go on with it, why not, and what to tell the model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from toolwire.conversation import InvalidToolCall, Media, Message, Opaque, Part, ToolCall
from toolwire.errors import InvalidToolCallsError

EMPTY_FEEDBACK = "Your last reply was empty. Give your answer, or call a tool."
EMPTY_MARK = "empty_reply"
"""The key of `response_metadata` on a reply that was empty again when the model was asked again."""
EMPTY_WARNING = "The model's reply has neither text nor a tool call, also after it was asked again."
PAUSED = "pause_turn"
"""The finish reason of a server that is still running its own tools. It needs its reply back to go on."""
MOST_PAUSES = 8
_SHOWN_CALLS = 3


@dataclass(frozen=True, slots=True)
class Verdict:
    """What is wrong with a reply.

    Attributes:
        problem: None for a usable reply: an answer, a refusal, or at least one call that can run.
        invalid_calls: Also those of a usable reply. Each one's `feedback` is what the model is told.
    """

    problem: Literal["invalid_calls", "empty"] | None
    invalid_calls: Sequence[InvalidToolCall] = ()


def judge(reply: Message) -> Verdict:
    calls = reply.calls
    invalid = [call for call in calls if isinstance(call, InvalidToolCall)]
    if calls:
        return Verdict(
            None if any(isinstance(call, ToolCall) for call in calls) else "invalid_calls", invalid
        )
    # A generated image or sound is an answer too, and a legacy `function_call` is a call.
    has_output = any(map(reply.provider_fields.get, ("refusal", "audio", "images", "function_call")))
    has_output = has_output or any(map(_is_picture, reply.parts))
    return Verdict(None if has_output or reply.text.strip() else "empty")


def _is_picture(part: Part) -> bool:
    """The other items of a server's own tools, such as a web search, are work and no answer."""
    return isinstance(part, Media) or (isinstance(part, Opaque) and "image" in str(part.value.get("type")))


def failed_in_a_row(newest_first: Iterable[Message]) -> list[Verdict]:
    """The verdicts on the unusable replies that a history ends in, newest first."""
    failed = []
    for message in newest_first:
        if message.role == "tool":
            continue
        if message.role != "assistant" or not (verdict := judge(message)).problem:
            break
        failed.append(verdict)
    return failed


def gave_up(calls: Sequence[InvalidToolCall], attempts: int) -> InvalidToolCallsError:
    shown = "; ".join(
        f"{call.name[:80]!r} with {call.raw[:200]!r}: {call.reason}" for call in calls[:_SHOWN_CALLS]
    )
    return InvalidToolCallsError(
        f"The model sent {attempts} replies in a row with only invalid tool calls. The last: {shown}. "
        "If calls are cut off, raise max_tokens; otherwise simplify the tool or use a stronger model."
    )
