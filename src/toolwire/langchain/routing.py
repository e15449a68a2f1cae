"""What a hand-built graph needs around `ToolNode`: the edge that leads to it, and a reducer."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal
from uuid import uuid4

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage
from langgraph.graph import add_messages as add_langchain_messages
from langgraph.graph.message import push_message

from toolwire.core.conversation import Request, Tool
from toolwire.core.errors import UsageError
from toolwire.core.history.content import NOTES
from toolwire.core.history.reading import (
    invalid_calls,
    is_langchain,
    message_field,
    read_history,
    read_message,
)
from toolwire.core.history.repair import HISTORY_REPLACED
from toolwire.core.rules.asking import AskingPolicy, causes_behind, failed_in_a_row, gave_up, judge
from toolwire.langchain.guard import check_message, invalidate_cut_calls
from toolwire.langchain.listeners import is_in_graph
from toolwire.langchain.messages import to_langchain

_UNSEEN_DICT = (
    "The assistant's message is a plain dict, which ToolNode cannot see. Return `reply.to_message()`, "
    "or declare `messages: Annotated[list, toolwire.add_messages]` in the state, which converts it."
)


def route_tools(
    state: Any, *, messages_key: str = "messages", max_invalid: int = 3, tools: Sequence[Any] = ()
) -> Literal["tools", "__end__"]:
    """Where to go after the model: "tools" if its reply holds calls, else `END`.

    Invalid calls go to "tools" too. `ToolNode` runs nothing for them, and the model's next
    request tells it why. So does an empty reply, once, unless it is GPT's or Claude's.
    A truncated call of any LangChain model is
    made invalid here, wherever its message shows the truncation.

    Args:
        state: A dict or an object with the messages, or the messages themselves.
        messages_key: Where the state keeps them.
        max_invalid: This many unusable replies in a row raise.
        tools: The bound tools, to validate another model's calls by. A `ChatToolwire` does that itself.

    Raises:
        InvalidToolCallsError: The model keeps sending invalid calls, or empty replies.
        UsageError: The graph would lose its history, or run an earlier call again.
    """
    messages = _messages(state, messages_key)
    if len(messages) > 1 and all(message_field(message, "role") == "tool" for message in messages[-2::-1]):
        raise UsageError(HISTORY_REPLACED)
    last, in_graph = messages[-1], is_in_graph()
    if isinstance(last, AIMessage):
        _guard(last, messages, tools, messages_key if in_graph and not isinstance(state, list) else None)
    asks_again = _asks_again(messages, AskingPolicy(max_invalid - 1))
    if not (asks_again or read_message(last, len(messages) - 1).calls):
        return "__end__"
    if not is_langchain(last) and in_graph:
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
    for message in new:
        if isinstance(message, AIMessageChunk):  # Only a chunk still has the raw text of its calls.
            invalidate_cut_calls(message)
    return add_langchain_messages(old, new)


def _give_results_their_ids(old: list[BaseMessage], new: list[BaseMessage]) -> None:
    """Give new results that lack a call id the ids of the unanswered calls, in order.

    A call without an id got one as it entered the state, and its result arrives a step later without it.
    """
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


def _guard(reply: AIMessage, messages: Sequence[Any], tools: Sequence[Any], state_key: str | None) -> None:
    """Refuse another model's wrong calls, and answer its invalid ones, which it cannot do itself."""
    cut_ids = invalidate_cut_calls(reply)
    was_changed = check_message(reply, tools, are_all=True) or bool(cut_ids)
    # Ids on all messages show that the reducer is `add_messages`, which can replace one.
    if state_key is None or not all(getattr(message, "id", None) for message in messages):
        return
    if was_changed:
        push_message(reply, state_key=state_key)
    explained = reply.additional_kwargs.get(NOTES, {}).get("reasons", ())
    for call in invalid_calls(reply):
        if call.id and call.id not in explained:
            answer = ToolMessage(
                call.feedback, tool_call_id=call.id, name=call.name, status="error", id=str(uuid4())
            )
            push_message(answer, state_key=state_key)


def _asks_again(messages: Sequence[Any], policy: AskingPolicy) -> bool:
    """Whether the last reply is unusable, and goes back to the model by way of the tools node."""
    failed = failed_in_a_row(read_message(messages[at], at) for at in reversed(range(len(messages))))
    if not failed or message_field(messages[-1], "role") != "assistant":
        return False
    reply, flaw = read_message(messages[-1]), failed[0]
    if flaw.cause == "empty":  # Whether that is a fault depends on the history. Some tool is surely bound.
        if (in_context := judge(reply, Request(read_history(messages[:-1]), [Tool("any")]))) is None:
            return False
        flaw = in_context
    earlier = [*(each.cause for each in failed[1:]), *causes_behind(reply.metadata)]
    if (step := policy.next_step(flaw, earlier)) == "give_up":
        raise gave_up(flaw, earlier)
    return step == "ask"
