"""Replies and histories as LangChain messages.

Threads store these keys, so only ever add to them:

    additional_kwargs["reasoning_content"]   the reasoning
    additional_kwargs["reasoning_details"]   as the provider sent them
    additional_kwargs["refusal"]             the text of a refusal
    additional_kwargs["toolwire"]
        "reasoning_field"   the field that the reasoning came in, unless "reasoning_content"
        "fields"            other fields of the provider's on the message
        "call_fields"       {call id: the provider's fields on that call}
        "reasons"           {call id: why that call is invalid}
        "layout", "origin"  the order and signatures of the parts, and who wrote them (see `toolwire.reply`)
        "checked"           the reply was truncated, and its `tool_calls` are whole all the same
    response_metadata["repairs"]             {call id: [each mistake that was repaired]}
"""

from collections.abc import Mapping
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

from toolwire.conversation import Call, InvalidToolCall, Json, Message, ToolCall
from toolwire.errors import HistoryError
from toolwire.finish import finish_meaning, was_truncated
from toolwire.history.ids import IdRewriter, fresh_id
from toolwire.history.layout import NOTES, layout_of
from toolwire.history.reading import as_history, message_field, read_message, split_results
from toolwire.langchain.guard import CHECKED
from toolwire.protocols.chat import encode_content
from toolwire.reply import Reply, layout_notes


def reply_to_message(reply: Reply) -> AIMessage:
    refusal = reply.provider_fields.get("refusal")
    text: list[Any] = [{"type": "text", "text": reply.content}] if reply.content else []
    return AIMessage(
        content=[*text, {"type": "refusal", "refusal": refusal}] if refusal else reply.content,
        additional_kwargs=_additional_kwargs(reply),
        response_metadata=_response_metadata(reply),
        usage_metadata=cast("UsageMetadata | None", reply.usage),
        tool_calls=[{"id": call.id, "name": call.name, "args": call.args} for call in reply.tool_calls],
        invalid_tool_calls=[
            {"id": call.id, "name": call.name, "args": call.raw, "error": call.reason}
            for call in reply.invalid_tool_calls
        ],
    )


def _additional_kwargs(reply: Reply) -> Json:
    fields = dict(reply.provider_fields)
    calls: list[Call] = [*reply.tool_calls, *reply.invalid_tool_calls]
    kwargs = {
        "reasoning_content": reply.reasoning,
        "reasoning_details": fields.pop("reasoning_details", None),
        "refusal": fields.pop("refusal", None),
    }
    notes = {
        "reasoning_field": reply.reasoning_field != "reasoning_content" and reply.reasoning_field,
        "fields": fields,
        "call_fields": {call.id: dict(call.provider_fields) for call in calls if call.provider_fields},
        "reasons": {call.id: call.reason for call in reply.invalid_tool_calls},
        CHECKED: bool(reply.tool_calls) and was_truncated(reply.finish_reason),
        **layout_notes(reply),
    }
    return _filled({**kwargs, NOTES: _filled(notes)})


def _response_metadata(reply: Reply) -> Json:
    metadata = _filled({"id": reply.id, "model_name": reply.model}) | reply.metadata
    if reply.finish_reason:
        meaning = finish_meaning(reply.finish_reason).replace("dropped_call", "error")
        metadata["finish_reason"] = reply.finish_reason
        metadata["normalized_finish_reason"] = (
            "tool_call" if meaning == "stop" and reply.tool_calls else meaning
        )
    if repairs := {call.id: list(call.repairs) for call in reply.tool_calls if call.repairs}:
        metadata["repairs"] = repairs
    return metadata


def _filled(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value}


def to_langchain(messages: Any) -> list[BaseMessage]:
    """LangChain messages for any mix of dicts, tuples and messages. The input is not changed.

    A call whose JSON is broken becomes one of `invalid_tool_calls`. Nothing is added or dropped.

    Raises:
        HistoryError: A message cannot be read.
    """
    return convert_history(messages, stable_ids=False)


def convert_history(messages: Any, *, stable_ids: bool) -> list[BaseMessage]:
    """`stable_ids` gives calls without an id the same ones each time, as prompt caches need of a request."""
    converted = []
    blank_ids = _BlankIds(stable_ids)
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
            whole = read_message(original, position)
            for message in split_results(whole):
                blank_ids.fill(message)
                try:
                    converted.append(_build(message, original if message is whole else {}))
                except (TypeError, ValueError) as error:
                    raise HistoryError(
                        f"Message {position} is not a valid {message.role} message: {error}"
                    ) from error
    return converted


class _BlankIds:
    """Makes up the ids that calls lack, and gives the same ones to the results that lack theirs."""

    def __init__(self, stable: bool) -> None:
        self._stable = IdRewriter("nine") if stable else None
        self._unanswered: list[str] = []

    def fill(self, message: Message) -> None:
        if calls := message.calls:
            blank = [call for call in calls if not call.id]
            for call in blank:
                call.id = self._stable.rewrite("", call.name) if self._stable else fresh_id()
            self._unanswered = [call.id for call in reversed(blank)]
        elif message.role == "tool" and not message.call_id and self._unanswered:
            message.call_id = self._unanswered.pop()


def from_core(message: Message) -> BaseMessage:
    return _build(message, {})


def _build(message: Message, original: Any) -> BaseMessage:
    common: Json = {"content": encode_content(message), "name": message.name}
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
        status = "error" if message.is_error else "success"
        return ToolMessage(
            **common,
            tool_call_id=message.call_id,
            status=status,
            artifact=message_field(original, "artifact"),
        )
    if message.role == "developer":
        common["additional_kwargs"]["__openai_role__"] = "developer"
    kinds: dict[str, type[BaseMessage]] = {"user": HumanMessage, "function": FunctionMessage}
    return kinds.get(message.role, SystemMessage)(**common)


def _assistant(message: Message, original: Any) -> AIMessage:
    calls = message.calls
    whole = [call for call in calls if isinstance(call, ToolCall)]
    is_usual_order = message.origin is None and calls[: len(whole)] == whole
    reply = Reply(
        reasoning=message.reasoning,
        tool_calls=whole,
        invalid_tool_calls=[call for call in calls if isinstance(call, InvalidToolCall)],
        usage=message_field(original, "usage_metadata"),
        reasoning_field=message.reasoning_field,
        provider_fields=message.provider_fields,
        layout=[] if is_usual_order else layout_of(message.parts if message.origin else list(calls)),
        origin=message.origin,
    )
    return reply_to_message(reply)
