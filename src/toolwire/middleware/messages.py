"""Helpers on a list of messages that several middleware share."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage

from toolwire.core.finish import ended_normally, finish_reason_in
from toolwire.core.history.reading import read_message

_MessageT = TypeVar("_MessageT", bound=BaseMessage)


def last_reply(messages: Sequence[Any]) -> tuple[AIMessage | None, Sequence[Any]]:
    """The model's last message, and the messages that follow it."""
    for index in range(len(messages) - 1, -1, -1):
        if isinstance(messages[index], AIMessage):
            return messages[index], messages[index + 1 :]
    return None, messages


def has_user_role(message: object) -> bool:
    return isinstance(message, HumanMessage) or getattr(message, "role", None) in ("user", "human")


def is_from_user(message: object) -> bool:
    """Whether the user said this. Feedback and summaries have the user's role too, and do not count."""
    return has_user_role(message) and read_message(message).is_from_user


def since_user_spoke(messages: Sequence[Any]) -> list[Any]:
    """The messages after the user's last one."""
    return list(takewhile(lambda message: not is_from_user(message), reversed(messages)))[::-1]


def stopped_short(reply: BaseMessage) -> bool:
    """Whether the reply was truncated, for example by the token limit or a content filter."""
    reason = finish_reason_in(reply.response_metadata)
    return reason is not None and not ended_normally(reason)


def answered_ids(messages: Sequence[Any]) -> set[str]:
    return {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}


def open_calls(messages: Sequence[Any]) -> list[ToolCall]:
    """The calls of the last reply that have no result yet."""
    reply, following = last_reply(messages)
    answered = answered_ids(following)
    return [call for call in reply.tool_calls if call["id"] not in answered] if reply else []


def up_to_reply(messages: Sequence[Any], calls: Sequence[ToolCall]) -> list[Any]:
    """The history up to its last reply, with only `calls` in that reply."""
    reply, following = last_reply(messages)
    earlier = messages[: len(messages) - len(following) - 1] if reply else messages
    return [*earlier, (reply or AIMessage("")).model_copy(update={"tool_calls": list(calls)})]


def not_run(call_id: str | None, name: str | None, text: str) -> ToolMessage:
    """The answer to a call that did not run."""
    return ToolMessage(text, tool_call_id=call_id, name=name, status="error")


def with_text_added(message: _MessageT, text: str) -> _MessageT:
    """A copy of the message with one more paragraph."""
    if isinstance(message.content, str):
        return message.model_copy(update={"content": f"{message.content}\n\n{text}"})
    return message.model_copy(update={"content": [*message.content, {"type": "text", "text": text}]})


def ending(state: Mapping[str, Any], messages: list[Any]) -> dict[str, Any]:
    """The state update that adds `messages` and ends the run before the model is asked."""
    update: dict[str, Any] = {"messages": messages, "jump_to": "end"}
    if state.get("structured_response") is not None:
        update["structured_response"] = None  # Otherwise the previous turn's would be returned again.
    return update
