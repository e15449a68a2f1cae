"""Replies and histories as LangChain messages. The only module of `wire` that imports LangChain."""

from typing import Any, cast

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    FunctionMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    UsageMetadata,
)

from toolwire.errors import HistoryError
from toolwire.finish import finish_meaning
from toolwire.wire.calls import InvalidToolCall, ToolCall
from toolwire.wire.ids import IdRewriter
from toolwire.wire.messages import Message, as_history, message_field, read_message
from toolwire.wire.notes import additional_kwargs
from toolwire.wire.reply import Reply


def reply_to_message(reply: Reply) -> AIMessage:
    return AIMessage(
        content=reply.content,
        additional_kwargs=additional_kwargs(reply),
        response_metadata=response_metadata(reply),
        usage_metadata=cast("UsageMetadata | None", reply.usage),
        tool_calls=[{"id": call.id, "name": call.name, "args": call.args} for call in reply.tool_calls],
        invalid_tool_calls=[
            {"id": call.id, "name": call.name, "args": call.raw, "error": call.reason}
            for call in reply.invalid_tool_calls
        ],
    )


def response_metadata(reply: Reply) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    if reply.model:
        metadata["model_name"] = reply.model
    if reply.finish_reason:
        meaning = finish_meaning(reply.finish_reason)
        metadata["finish_reason"] = reply.finish_reason
        metadata["normalized_finish_reason"] = (
            "tool_call" if meaning == "stop" and reply.tool_calls else meaning
        )
    if repairs := {call.id: list(call.repairs) for call in reply.tool_calls if call.repairs}:
        metadata["repairs"] = repairs
    return metadata


def to_langchain(messages: Any) -> list[BaseMessage]:
    """LangChain messages for any mix of dicts, tuples and messages. The input is not changed.

    A call whose JSON is broken becomes one of `invalid_tool_calls`. Nothing is added or dropped.

    Raises:
        HistoryError: A message cannot be read.
    """
    converted = []
    blank_ids = _BlankIds()
    for position, original in enumerate(as_history(messages)):
        if isinstance(original, BaseMessage):
            converted.append(original)
        elif isinstance(original, Reply):
            converted.append(original.to_message())
        elif isinstance(original, dict) and "remove" in (original.get("role"), original.get("type")):
            if not (target := message_field(original, "id")):
                raise HistoryError(f"Message {position} asks for a removal and has no 'id'.")
            converted.append(RemoveMessage(str(target)))
        else:
            message = read_message(original, position)
            blank_ids.fill(message)
            try:
                converted.append(_build(message, original))
            except (TypeError, ValueError) as error:
                raise HistoryError(
                    f"Message {position} is not a valid {message.role} message: {error}"
                ) from error
    return converted


class _BlankIds:
    """Makes up the ids that calls lack, and gives the same ones to the results that lack theirs."""

    def __init__(self) -> None:
        self._ids = IdRewriter("nine")
        self._unanswered: list[str] = []

    def fill(self, message: Message) -> None:
        if message.calls:
            blank = [call for call in message.calls if not call.id]
            for call in blank:
                call.id = self._ids.rewrite("", call.name)
            self._unanswered = [call.id for call in reversed(blank)]
        elif message.role == "tool" and not message.tool_call_id and self._unanswered:
            message.tool_call_id = self._unanswered.pop()


def _build(message: Message, original: Any) -> BaseMessage:
    common: dict[str, Any] = {"content": message.content, "name": message.name}
    for key in ("id", "response_metadata"):
        if (value := message_field(original, key)) is not None:
            common[key] = value
    kwargs = dict(message_field(original, "additional_kwargs", {}))
    if message.role == "assistant":
        built = _assistant(message, original).__dict__
        common["response_metadata"] = {**built["response_metadata"], **common.get("response_metadata", {})}
        return AIMessage(**{**built, **common, "additional_kwargs": kwargs | built["additional_kwargs"]})
    common["additional_kwargs"] = kwargs | message.provider_fields
    if message.role == "tool":
        status, artifact = message_field(original, "status", "success"), message_field(original, "artifact")
        return ToolMessage(**common, tool_call_id=message.tool_call_id, status=status, artifact=artifact)
    if message.role == "developer":
        common["additional_kwargs"]["__openai_role__"] = "developer"
    kinds: dict[str, type[BaseMessage]] = {"user": HumanMessage, "function": FunctionMessage}
    return kinds.get(message.role, SystemMessage)(**common)


def _assistant(message: Message, original: Any) -> AIMessage:
    reply = Reply(
        reasoning=message.reasoning,
        tool_calls=[call for call in message.calls if isinstance(call, ToolCall)],
        invalid_tool_calls=[call for call in message.calls if isinstance(call, InvalidToolCall)],
        usage=message_field(original, "usage_metadata"),
        reasoning_field=message.reasoning_field,
        provider_fields=message.provider_fields,
    )
    return reply_to_message(reply)
