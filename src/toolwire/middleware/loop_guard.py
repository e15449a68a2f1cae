"""Stops a model that repeats its tool calls without getting anywhere."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, cast

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, ToolMessage

from toolwire.core.errors import ToolwireError, UsageError
from toolwire.middleware.messages import is_from_user, with_text_added
from toolwire.middleware.steps import ModelWrapper, Steps

_LONGEST_CYCLE = 6  # in replies
_DEFAULT_STOP = 50


class ToolLoopError(ToolwireError):
    """The model kept repeating tool calls whose results did not change."""


class _Exchange(NamedTuple):
    tool: str
    arguments: str
    result: object


class LoopGuard(ModelWrapper):
    """Warns, and then stops, a model that repeats the same tool calls and gets the same results.

    A cycle of up to six replies counts as a repeat too. A result that changes, or a new message from
    the user, starts the count again. Unless you list one, toolwire's agents stop at 50 equal rounds,
    and send no note.

    Args:
        warn_at: From this many equal rounds on, the model sees a note after the last result.
        stop_at: This many equal rounds raise `ToolLoopError`.
    """

    def __init__(self, *, warn_at: int = 3, stop_at: int = 5) -> None:
        if not 2 <= warn_at < stop_at:
            raise UsageError(f"warn_at ({warn_at}) has to be at least 2, and below stop_at ({stop_at}).")
        self.warn_at = warn_at
        self.stop_at = stop_at

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        # The stored results are compared, since another wrapper may have shortened those of the request.
        history = request.state["messages"]
        if not _repeats_a_call(history):
            return cast("ModelResponse[Any]", (yield request))
        rounds = list(islice(_latest_rounds(history), _LONGEST_CYCLE * self.stop_at))
        length = max(range(1, _LONGEST_CYCLE + 1), key=lambda length: _repeats(rounds, length))
        repeats = _repeats(rounds, length)
        if repeats >= self.warn_at:
            tools = ", ".join(dict.fromkeys(call.tool for calls in rounds[:length][::-1] for call in calls))
            if repeats >= self.stop_at:
                raise ToolLoopError(
                    f"The model is stuck in a loop: it called {tools} {repeats} times with the same "
                    "arguments and got the same results. "
                    "If such repeats are expected, use LoopGuard(stop_at=...) with a higher value."
                )
            note = (
                f"[Note: you have called {tools} {repeats} times with the same arguments and got the same "
                "results. Do not repeat this. Answer with what you have, or say what is missing.]"
            )
            request = request.override(messages=_with_note(request.messages, note))
        response: ModelResponse[Any] = yield request
        return response


def default_loop_guard() -> LoopGuard:
    """The guard that agents get by default. It only stops, and never warns.

    A model that polls rightly gets "pending" many times, and a warning would make it give up.
    """
    guard = LoopGuard(stop_at=_DEFAULT_STOP)
    guard.warn_at = _DEFAULT_STOP
    return guard


def _repeats_a_call(messages: Sequence[Any]) -> bool:
    """Whether a recent call had the same arguments as the newest. A cheap filter, run at every step."""
    replies = (message for message in reversed(messages) if getattr(message, "type", None) == "ai")
    calls_by_reply = (reply.tool_calls for reply in replies if reply.tool_calls)
    recent = list(islice(calls_by_reply, _LONGEST_CYCLE + 1))
    return any(call["args"] == recent[0][0]["args"] for calls in recent[1:] for call in calls)


def _latest_rounds(messages: Sequence[Any]) -> Iterator[list[_Exchange]]:
    """The calls and results of each reply since the user last spoke, newest reply first."""
    results: dict[str | None, object] = {}
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            results[message.tool_call_id] = message.content
        elif isinstance(message, AIMessage) and message.tool_calls:
            calls = [
                _Exchange(call["name"], _canonical(call["args"]), results.get(call["id"]))
                for call in message.tool_calls
            ]
            yield sorted(calls, key=lambda call: (call.tool, call.arguments))
            results = {}
        elif is_from_user(message):
            return


def _canonical(arguments: dict[str, Any]) -> str:
    try:
        return json.dumps(arguments, sort_keys=True, default=repr)
    except TypeError:  # keys that JSON cannot hold or sort, as in {1: "a", "b": 2}
        return repr(arguments)


def _repeats(rounds: list[list[_Exchange]], length: int) -> int:
    """How often in a row the newest `length` rounds occur: A B A B A has 2 for a length of 2."""
    matched = length
    while matched < len(rounds) and rounds[matched] == rounds[matched - length]:
        matched += 1
    return matched // length


def _with_note(messages: list[Any], note: str) -> list[Any]:
    noted = list(messages)
    for index in reversed(range(len(noted))):
        if isinstance(noted[index], ToolMessage):
            noted[index] = with_text_added(noted[index], note)
            break
    return noted
