"""A call out of its argument text, and how an invalid call stays invalid when it is written down again."""

from dataclasses import dataclass

from toolwire.core.arguments.reading import Unreadable, read_arguments
from toolwire.core.conversation import Call, InvalidKind, InvalidToolCall, ToolCall, to_json
from toolwire.core.limits import DEFAULT_LIMITS, Limits

# The only key of an invalid call's arguments when it is replayed: valid JSON for the server,
# and a mark by which toolwire never reads it back as a call that can run.
REPLAY_KEY = "__invalid__"

# LangChain parses a chunk's arguments anew at every sum, and completes truncated JSON. It gives up
# on a bracket that closes nothing, so an invalid call enters a stream behind this.
UNRUNNABLE_PREFIX = "] not runnable: "


@dataclass(slots=True)
class VerbatimCall(ToolCall):
    """A call whose arguments go out as the `text` that they came in, so that prompt caches keep hitting."""

    text: str = ""


def read_call(call_id: str, name: str, text: str, limits: Limits = DEFAULT_LIMITS) -> Call:
    """The call whose arguments are `text`."""
    try:
        args, repairs = read_arguments(text, limits)
    except Unreadable as reason:
        return InvalidToolCall(call_id, name, text, str(reason))
    return checked(ToolCall(call_id, name, args, tuple(repairs)))


def checked(call: ToolCall) -> Call:
    """`call`, or an invalid call if it names no tool or is the replay of an invalid one."""
    if REPLAY_KEY in call.args:
        raw = str(call.args[REPLAY_KEY])
        return InvalidToolCall(call.id, call.name, raw, "its arguments did not arrive whole and valid")
    if not call.name:
        return InvalidToolCall(call.id, "", to_json(call.args), "the call names no tool")
    return call


def invalidated(call: Call, reason: str, kind: InvalidKind = "unreadable") -> InvalidToolCall:
    """`call` as an invalid one."""
    raw = call.raw if isinstance(call, InvalidToolCall) else to_json(call.args)
    return InvalidToolCall(call.id, call.name, raw, reason, call.provider_fields, kind)


def still_invalid(raw: str) -> str:
    """An invalid call's text, in a form that stays invalid when it is read again.

    `{"a": 1}` may be invalid only because its reply was truncated, so it is wrapped under `REPLAY_KEY`.
    """
    is_broken = raw.strip() not in ("", "null") and isinstance(read_call("", "_", raw), InvalidToolCall)
    return raw if is_broken else to_json({REPLAY_KEY: raw})
