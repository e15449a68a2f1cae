"""Decides whether a reply and its calls are usable, and whether the model is asked again."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from toolwire.core.arguments import Unreadable
from toolwire.core.arguments.reading import invalidated
from toolwire.core.arguments.validation import WrongArguments, checked_arguments
from toolwire.core.conversation import (
    FEEDBACK_OPENING,
    WRITTEN_BY,
    Call,
    InvalidToolCall,
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Request,
    Tool,
    ToolCall,
    text_message,
)
from toolwire.core.errors import InvalidToolCallsError
from toolwire.core.finish import finish_meaning
from toolwire.core.providers.catalog import closed_maker
from toolwire.core.tools import bound_name, changed_tools, no_such_tool
from toolwire.formats import Format
from toolwire.formats.prompts import demand_for_a_call
from toolwire.formats.stray_markup import without_stray_markup

# Checking each call against the request and its tool's schema.

ONE_AT_A_TIME = "only one call may be made in a reply"

_NO_REQUEST = Request([])


def check_calls(
    reply: Message, tools: Mapping[str, Tool], format: Format | None, request: Request = _NO_REQUEST
) -> None:
    """Mend the reply's calls, and make those invalid that may not run.

    With no tools, a program may have described its own in the prompt, so any name passes.

    Args:
        tools: The bound functions, under each name that the model may use for them.
        format: The model's own format, whose markers a server's parser may have left in a call.
    """
    mode, chosen = request.tool_choice or ("auto", None)
    # Such as Anthropic's "bash", which the caller runs and whose schema only the server has.
    built_in = [(tool.fields or {}).get("name", tool.name) for tool in request.tools if not tool.is_function]
    takes_any = not (tools or request.tools or request.handling.needs_offered_tool)
    has_call = False
    for at, call in enumerate(reply.parts):
        if not isinstance(call, ToolCall | InvalidToolCall):
            continue
        tool = tools.get(name := bound_name(call.name, tools)) or _defined_later(name, request)
        if isinstance(call, ToolCall) and name != call.name:
            call.repairs += (f"read the name {call.name!r} as {name!r}",)
        call.name = tool.name if tool else call.name
        if isinstance(call, InvalidToolCall):
            if call.name and not (tool or takes_any or call.name in built_in):
                call.kind = "unknown_tool"
            continue
        if mode == "none":
            reply.parts[at] = invalidated(call, "no tool may be called now", "not_allowed")
        elif chosen not in (None, call.name):
            reply.parts[at] = invalidated(call, f"only {chosen} may be called now", "not_allowed")
        elif has_call and request.options.get("parallel_tool_calls") is False:
            reply.parts[at] = invalidated(call, ONE_AT_A_TIME, "not_allowed")
        elif tool:
            reply.parts[at] = fitted(call, tool, format)
        elif not (takes_any or call.name in built_in):
            reply.parts[at] = invalidated(call, no_such_tool(call.name, _names(tools)), "unknown_tool")
        has_call |= isinstance(reply.parts[at], ToolCall)


def fitted(call: ToolCall, tool: Tool, format: Format | None = None) -> Call:
    """The call with arguments that fit its tool, mended if need be, or else an invalid call."""
    repairs: list[str] = []
    try:
        args = without_stray_markup(call.args, tool.parameters, format, repairs) if format else call.args
        args, made = checked_arguments(tool, args)
    except WrongArguments as reason:
        return invalidated(
            call, str(reason), "missing_argument" if reason.lacks_argument else "wrong_argument"
        )
    except Unreadable as reason:
        return invalidated(call, str(reason))
    call.args = args
    call.repairs += (*repairs, *made)
    return call


def _defined_later(name: str, request: Request) -> Tool | None:
    return next((tool for tool in changed_tools(request) if tool.is_function and tool.name == name), None)


def _names(tools: Mapping[str, Tool]) -> list[str]:
    """The name under which each tool was sent to the model. `tools` lists that before any other name."""
    given: dict[str, str] = {}
    for name, tool in tools.items():
        given.setdefault(tool.name, name)
    return list(given.values())


# Judging a whole reply, and deciding whether to ask again.

Cause = Literal[
    "invalid_calls",
    "no_call",
    "empty",
    "stopped",
    "broken",
    "paused",
    "unformatted",
    "invalid_answer",
    "broken_rule",
    "failed_check",
]

ASKED_AGAIN = "asked_again"
"""The key of a reply's metadata that lists each new try that led to it, with its `cause` and `reason`.
A model adds the `input_tokens` and `output_tokens` of the reply that it discarded."""
DEMANDED = "demanded_tools"
"""The key of a user turn's metadata that marks it as a demand for a call. It may list the tools."""
MAY_BE_EMPTY = "empty_reply"
"""The key of a reply's metadata that says that it is empty for a good reason."""
SILENT_MAKERS = ("openai", "anthropic")
"""Makers whose models may rightly give an empty reply. From other models that is usually a failure."""

_MOST_PAUSES = 8
_SHOWN_CALLS = 3
_NOT_RUN = f"{FEEDBACK_OPENING} it is valid, but another call of the reply is not. Send it again."
# This does not mention tools: told to "call a tool", a model that has just sent a mail sends it again.
_EMPTY_FEEDBACK = (
    "Your last reply was empty. Give your reply now. Do not repeat anything that is already done."
)
_ASKS_AGAIN = re.compile(
    r"Your last reply was empty\.|Write the call as JSON|Give your answer as JSON|Your answer cannot be used"
    r"|(The task .{0,500})?Your next reply has to be a call to "
)


@dataclass(frozen=True, slots=True)
class Flaw:
    """Why a run cannot go on with a reply.

    Attributes:
        reason: For people.
        feedback: For the model, as a user's turn. An invalid call is answered with its own feedback.
        written: The start of what the model wrote. It is shown in an error, and never recorded.
        may_stand: Once the tries are spent, the reply is accepted and raises nothing.
    """

    cause: Cause
    reason: str
    feedback: str = ""
    written: str = ""
    may_stand: bool = False

    def record(self) -> Json:
        return {"cause": self.cause, "reason": self.reason}


@dataclass(frozen=True, slots=True)
class AskingPolicy:
    """How often a model is asked again.

    Attributes:
        reasks: The new tries after unusable replies in a row. At most one is for an empty reply.
        raise_on_failure: If False, the last reply stands once the tries are spent, whatever its flaw.
        raise_if_stopped: An empty reply that a token cap or a content filter ended is an error. That is so
            in an agent, whose caller does not look at finish reasons.
    """

    reasks: int = 2
    raise_on_failure: bool = True
    raise_if_stopped: bool = True

    def next_step(self, flaw: Flaw | None, earlier: Sequence[str]) -> Literal["accept", "ask", "give_up"]:
        """What follows a reply with this flaw. `earlier` has the cause of each new try so far."""
        if flaw is None:
            return "accept"
        pauses = earlier.count("paused")
        if flaw.cause == "paused":  # A server that runs its own tools needs its reply back.
            return "ask" if pauses < _MOST_PAUSES else "accept"
        if flaw.cause == "unformatted":  # No fault of the model's: it had not been given the format.
            return "ask"
        if flaw.cause == "stopped":  # The same request would be stopped again, and cost as much.
            return "give_up" if self.raise_if_stopped else "accept"
        has_tries_left = len(earlier) - pauses - earlier.count("unformatted") < self.reasks
        if has_tries_left and not (flaw.cause == "empty" and "empty" in earlier):
            return "ask"
        return "give_up" if self.raise_on_failure and not flaw.may_stand else "accept"


def judge(reply: Message, request: Request | None = None) -> Flaw | None:
    """Why the reply is unusable, or None if it is usable.

    An answer, a refusal, a reply that is empty for a good reason, and one with a valid call are usable.
    """
    if reply.tool_calls and not (request and request.handling.needs_all_calls_valid and reply.invalid_calls):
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
    is_empty = not has_output(reply)
    reason = f"it has neither text nor a tool call (finish reason {finish_reason})"
    if is_empty and finish_meaning(finish_reason) in ("length", "content_filter"):
        return None if MAY_BE_EMPTY in reply.metadata else Flaw("stopped", reason)
    # A server's own tool, such as a web search, satisfies a forced choice too.
    if request and request.must_call and not any(isinstance(part, Opaque) for part in reply.parts):
        demand = demand_for_a_call(request.allowed_tools)
        return Flaw("no_call", "it made no call where one is forced", demand, reply.text[:200])
    if not is_empty or _is_rightly_empty(reply, request):
        return None
    had_work_to_do = request is None or (
        bool(request.allowed_tools) and not _has_run_a_tool(request.messages)
    )
    return Flaw("empty", reason, _EMPTY_FEEDBACK, may_stand=not had_work_to_do)


def _is_rightly_empty(reply: Message, request: Request | None) -> bool:
    # A fake model in a test gives no finish reason.
    if reply.finish_reason in (None, "stop_sequence") or MAY_BE_EMPTY in reply.metadata:
        return True
    # ChatToolwire sets `MAY_BE_EMPTY` itself. On Ollama, a name such as "gpt-4" is only an alias.
    if reply.metadata.get("model_provider") not in (None, "toolwire", "ollama"):
        name = reply.metadata.get("model_name") or reply.metadata.get("model")
        if closed_maker(str(name)) in SILENT_MAKERS:
            return True
    if request is None:
        return False
    # Only Anthropic's Messages has a separate finish reason for a stop sequence. Elsewhere it is "stop".
    if request.options.get("stop") and reply.finish_reason == "stop":
        return True
    return bool(request.messages) and is_prefill(request.messages[-1])


def _has_run_a_tool(history: Sequence[Message]) -> bool:
    """Whether a tool has run since the user's last message."""
    for message in reversed(history):
        if message.is_from_user:
            return False
        if message.role in ("tool", "function") and not message.text.startswith(FEEDBACK_OPENING):
            return True
    return False


def is_prefill(last: Message) -> bool:
    """Whether a history ends in the start of an answer, to which a model may have nothing to add."""
    return last.role == "assistant" and not (last.finish_reason or last.calls)


def follow_up(reply: Message, flaw: Flaw) -> list[Message]:
    """The messages to append before asking again. History repair adds the result of each invalid call."""
    results = [text_message("tool", _NOT_RUN, call_id=call.id, is_error=True) for call in reply.tool_calls]
    return [reply, *results, feedback_turn(flaw)] if flaw.feedback else [reply, *results]


def feedback_turn(flaw: Flaw) -> Message:
    marks: Json = {WRITTEN_BY: "toolwire", **({DEMANDED: []} if flaw.cause == "no_call" else {})}
    return text_message("user", flaw.feedback, metadata=marks)


def is_feedback(message: Message) -> bool:
    """Whether toolwire wrote this to ask again. In a recording, only its words can show that."""
    if message.role == "tool":
        return message.text.startswith(FEEDBACK_OPENING)
    return message.role == "user" and bool(_ASKS_AGAIN.match(message.text))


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
    """The cause of each retry that `ChatToolwire` has already made for a reply.

    An outer loop counts these towards its own limit, so that the two limits do not multiply.
    """
    return [attempt["cause"] for attempt in metadata.get(ASKED_AGAIN, ())]


def gave_up(flaw: Flaw, earlier: Sequence[str]) -> InvalidToolCallsError:
    if flaw.cause == "stopped":
        return InvalidToolCallsError(
            f"The model's reply was stopped: {flaw.reason}. "
            "If it reached its token cap, raise max_tokens or turn the thinking down."
        )
    count = len(earlier) - earlier.count("paused") + 1
    replies = "a reply" if count == 1 else f"{count} replies in a row"
    last = f"The last, {flaw.written!r}" if flaw.written else "The last"
    return InvalidToolCallsError(
        f"The model sent {replies} that cannot be used. {last}: {flaw.reason}. "
        "If replies are cut off, raise max_tokens. Otherwise simplify the request, or use a stronger model."
    )


def _described(call: InvalidToolCall) -> str:
    return f"the call to {call.name[:80]!r} is invalid: {call.reason}"


def has_output(reply: Message) -> bool:
    """Whether the reply has text, a generated image or sound, or a legacy `function_call`."""
    has_field = any(map(reply.provider_fields.get, ("audio", "images", "function_call")))
    return bool(reply.text.strip()) or has_field or any(map(_is_picture, reply.parts))


def _is_picture(part: Part) -> bool:
    """Whether the part is generated media. Other output of server-side tools, such as a search, is not."""
    return isinstance(part, Media) or (isinstance(part, Opaque) and "image" in str(part.value.get("type")))


# Recognising a retry from its history alone, and what constrained decoding has to allow in its reply.


@dataclass(frozen=True, slots=True)
class SecondTry:
    """The replies that constrained decoding has to allow when the model is asked again.

    Attributes:
        names: The tools that are wanted now.
        may_answer: The model may answer in words. Forced to call, it would make up a value, or book two
            seats where it was asked for five.
    """

    names: tuple[str, ...]
    may_answer: bool


def second_try(request: Request) -> SecondTry | None:
    """What a retry may be constrained to, or None if the request is not to be constrained.

    A first request never is, so that the model can still ask the user for what it lacks.
    """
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
