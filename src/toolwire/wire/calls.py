"""Tool calls as they stand once a reply is whole."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from toolwire.arguments import Unreadable, read_arguments
from toolwire.limits import DEFAULT_LIMITS, Limits

# The only key of an invalid call's arguments when it is replayed: valid JSON for the server,
# and a mark by which toolwire never reads it back as a call that can run.
REPLAY_KEY = "__invalid__"
FEEDBACK_OPENING = "This call was not run:"

to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


@dataclass(slots=True)
class ToolCall:
    """A call that arrived whole.

    Attributes:
        repairs: Each slip that was mended to read it.
        provider_fields: What else the provider sent on it, such as a thought signature.
    """

    id: str
    name: str
    args: dict[str, Any]
    repairs: tuple[str, ...] = ()
    provider_fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class InvalidToolCall:
    """A call that must not run: its `raw` text, and the `reason`."""

    id: str
    name: str
    raw: str
    reason: str
    provider_fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def feedback(self) -> str:
        """What the model is told in answer."""
        return f"{FEEDBACK_OPENING} {self.reason.rstrip('.')}. Send it again, whole and valid."


Call = ToolCall | InvalidToolCall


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


def still_invalid(raw: str) -> str:
    """An invalid call's text, marked if a second reading would mend it or fill it in, and so run it."""
    is_broken = raw.strip() not in ("", "null") and isinstance(read_call("", "_", raw), InvalidToolCall)
    return raw if is_broken else to_json({REPLAY_KEY: raw})
