"""What a hand-built graph needs around `ToolNode`: the edge that leads to it, and a reducer."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import ensure_config
from langgraph.graph import add_messages as add_langchain_messages

from toolwire.errors import UsageError
from toolwire.wire.calls import InvalidToolCall
from toolwire.wire.invalid import gave_up
from toolwire.wire.langchain import to_langchain
from toolwire.wire.messages import is_langchain, message_field, read_message
from toolwire.wire.pairing import HISTORY_REPLACED

_UNSEEN_DICT = (
    "The assistant's message is a plain dict, which ToolNode cannot see. Return `reply.to_message()`, "
    "or declare `messages: Annotated[list, toolwire.add_messages]` in the state, which converts it."
)


def route_tools(
    state: Any, *, messages_key: str = "messages", max_invalid: int = 3
) -> Literal["tools", "__end__"]:
    """Where to go after the model: "tools" if its reply holds calls, else `END`.

    Invalid calls go to "tools" too. `ToolNode` runs nothing for them, and the model's next
    request tells it why.

    Args:
        state: A dict or an object with the messages, or the messages themselves.
        messages_key: Where the state keeps them.
        max_invalid: This many replies in a row with only invalid calls raise.

    Raises:
        InvalidToolCallsError: The model keeps sending calls that cannot run.
        UsageError: The graph would lose its history, or run an earlier call again.
    """
    messages = _messages(state, messages_key)
    if len(messages) > 1 and all(message_field(message, "role") == "tool" for message in messages[-2::-1]):
        raise UsageError(HISTORY_REPLACED)
    if not read_message(messages[-1], len(messages) - 1).calls:
        return "__end__"
    failed = _failed_replies(messages, max_invalid)
    if len(failed) >= max_invalid:
        raise gave_up(failed[0], len(failed))
    if not is_langchain(messages[-1]) and "langgraph_node" in ensure_config()["metadata"]:
        # ToolNode would take the last AIMessage instead. A tool node of the user's own may read dicts.
        if any(isinstance(message, AIMessage) and message.tool_calls for message in messages):
            raise UsageError(_UNSEEN_DICT)
        warnings.warn(_UNSEEN_DICT, stacklevel=2)
    return "tools"


def add_messages(left: Any, right: Any) -> Any:
    """LangGraph's `add_messages`, with dicts converted by `to_langchain`: nothing of a reply is lost."""
    old: Any = to_langchain(left)
    new: Any = to_langchain(right)
    _give_results_their_ids(old, new)
    return add_langchain_messages(old, new)


def _give_results_their_ids(old: list[BaseMessage], new: list[BaseMessage]) -> None:
    """A call without an id was given one as it entered the state, and its result comes a step later."""
    blank = [at for at, added in enumerate(new) if isinstance(added, ToolMessage) and not added.tool_call_id]
    if not blank:
        return
    answered = set()
    for message in reversed(old):
        if not isinstance(message, ToolMessage):
            waiting = [
                call["id"] for call in getattr(message, "tool_calls", ()) if call["id"] not in answered
            ]
            for at, call_id in zip(blank, waiting, strict=False):
                new[at] = new[at].model_copy(update={"tool_call_id": call_id})
            return
        answered.add(message.tool_call_id)


def _messages(state: Any, key: str) -> Sequence[Any]:
    if isinstance(state, list):
        messages: Any = state
    else:
        messages = state.get(key) if isinstance(state, Mapping) else getattr(state, key, None)
    if not isinstance(messages, (list, tuple)) or not messages:
        raise UsageError(
            f"route_tools found no list of messages under {key!r}; messages_key= names another key."
        )
    return messages


def _failed_replies(messages: Sequence[Any], most: int) -> list[list[InvalidToolCall]]:
    """The calls of the latest replies that had only invalid ones, newest first."""
    failed: list[list[InvalidToolCall]] = []
    for message in reversed(messages):
        if message_field(message, "role") == "tool":
            continue
        calls = read_message(message).calls
        invalid = [call for call in calls if isinstance(call, InvalidToolCall)]
        if not invalid or len(invalid) < len(calls) or len(failed) >= most:
            break
        failed.append(invalid)
    return failed
