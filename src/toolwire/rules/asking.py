"""The one verdict on a reply, and the one policy for asking again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from toolwire.conversation import (
    FEEDBACK_OPENING,
    InvalidToolCall,
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Request,
    says,
)
from toolwire.errors import InvalidToolCallsError
from toolwire.formats.prompts import demand_for_a_call

Cause = Literal["invalid_calls", "no_call", "empty", "broken", "paused", "unformatted"]

ASKED_AGAIN = "asked_again"
"""The key of a reply's metadata that lists each new try that led to it, with its `cause` and `reason`."""
DEMANDED = "demanded_tools"
"""The key of a user turn's metadata that marks it as a demand for a call. It may list the tools."""
MAY_BE_EMPTY = "empty_reply"
"""The key of a reply's metadata that says that it is empty for a good reason."""

_MOST_PAUSES = 8
_SHOWN_CALLS = 3
_NOT_RUN = f"{FEEDBACK_OPENING} it is valid, but another call of the reply is not. Send it again."
_EMPTY_FEEDBACK = "Your last reply was empty. Give your answer, or call a tool."


@dataclass(frozen=True, slots=True)
class Flaw:
    """Why a run cannot go on with a reply.

    Attributes:
        reason: For people.
        feedback: For the model, as a user's turn. An invalid call is answered with its own feedback.
        written: The start of what the model wrote. It is shown in an error, and never recorded.
    """

    cause: Cause
    reason: str
    feedback: str = ""
    written: str = ""

    def record(self) -> Json:
        return {"cause": self.cause, "reason": self.reason}


@dataclass(frozen=True, slots=True)
class AskingPolicy:
    """How often a model is asked again.

    Attributes:
        reasks: The new tries after unusable replies in a row. At most one is for an empty reply.
        hands_back: The last reply stands once the tries are spent, whatever its flaw.
    """

    reasks: int = 2
    hands_back: bool = False

    def next_step(self, flaw: Flaw | None, earlier: Sequence[str]) -> Literal["accept", "ask", "give_up"]:
        """What follows a reply with this flaw. `earlier` has the cause of each new try so far."""
        pauses = earlier.count("paused")
        if flaw is None or flaw.cause == "paused":  # A server that runs its own tools needs its reply back.
            return "ask" if flaw and pauses < _MOST_PAUSES else "accept"
        if flaw.cause == "unformatted":  # No fault of the model's: it had not been given the format.
            return "ask"
        if len(earlier) - pauses - earlier.count("unformatted") < self.reasks and not (
            flaw.cause == "empty" and "empty" in earlier
        ):
            return "ask"
        return "accept" if self.hands_back else "give_up"


def judge(reply: Message, request: Request | None = None) -> Flaw | None:
    """None for an answer, a refusal, or at least one call that can run.

    No protocol can show a gateway's client an invalid call, so there every call has to be valid.
    """
    if reply.tool_calls and not (request and request.relayed and reply.invalid_calls):
        return None
    if invalid := reply.invalid_calls:
        return Flaw(
            "invalid_calls", "; ".join(map(_described, invalid[:_SHOWN_CALLS])), written=invalid[0].raw[:200]
        )
    finish_reason = reply.finish_reason
    if finish_reason == "pause_turn":
        return Flaw("paused", "the server paused while it ran its own tools")
    if reply.provider_fields.get("refusal"):
        return None
    # A server's own tool, such as a web search, satisfies a forced choice too.
    if request and request.must_call and not any(isinstance(part, Opaque) for part in reply.parts):
        demand = demand_for_a_call(request.allowed_tools)
        return Flaw("no_call", "it made no call where one is forced", demand, reply.text[:200])
    # A fake model in a test gives no finish reason.
    if _has_output(reply) or not finish_reason or MAY_BE_EMPTY in reply.metadata:
        return None
    if request and request.messages and is_prefill(request.messages[-1]):
        return None
    reason = f"it has neither text nor a tool call (finish reason {finish_reason})"
    return Flaw("empty", reason, _EMPTY_FEEDBACK)


def is_prefill(last: Message) -> bool:
    """Whether a history ends in the start of an answer, to which a model may have nothing to add."""
    return last.role == "assistant" and not (last.finish_reason or last.calls)


def follow_up(reply: Message, flaw: Flaw) -> list[Message]:
    """What joins the history for the next try. History repair answers each invalid call."""
    results = [says("tool", _NOT_RUN, call_id=call.id, is_error=True) for call in reply.tool_calls]
    told = says("user", flaw.feedback, metadata={DEMANDED: []} if flaw.cause == "no_call" else {})
    return [reply, *results, told] if flaw.feedback else [reply, *results]


def failed_in_a_row(newest_first: Iterable[Message]) -> list[Flaw]:
    """The flaws of the unusable replies that a history ends in, newest first."""
    flaws = []
    for message in newest_first:
        if message.role == "tool":
            continue
        if message.role != "assistant" or not (flaw := judge(message)):
            break
        flaws.append(flaw)
    return flaws


def causes_behind(metadata: Json) -> list[str]:
    """The new tries that the model itself has made for a reply, so that an outer loop does not start anew."""
    return [attempt["cause"] for attempt in metadata.get(ASKED_AGAIN, ())]


def gave_up(flaw: Flaw, earlier: Sequence[str]) -> InvalidToolCallsError:
    count = len(earlier) - earlier.count("paused") + 1
    replies = "a reply" if count == 1 else f"{count} replies in a row"
    last = f"The last, {flaw.written!r}" if flaw.written else "The last"
    return InvalidToolCallsError(
        f"The model sent {replies} that cannot be used. {last}: {flaw.reason}. "
        "If replies are cut off, raise max_tokens. Otherwise simplify the request, or use a stronger model."
    )


def _described(call: InvalidToolCall) -> str:
    return f"the call to {call.name[:80]!r} is invalid: {call.reason}"


def _has_output(reply: Message) -> bool:
    """A generated image or sound is an answer too, and a legacy `function_call` is a call."""
    has_field = any(map(reply.provider_fields.get, ("audio", "images", "function_call")))
    return bool(reply.text.strip()) or has_field or any(map(_is_picture, reply.parts))


def _is_picture(part: Part) -> bool:
    """The other items of a server's own tools, such as a web search, are work and no answer."""
    return isinstance(part, Media) or (isinstance(part, Opaque) and "image" in str(part.value.get("type")))
