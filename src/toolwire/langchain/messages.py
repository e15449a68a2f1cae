"""The core's replies, histories and faults in LangChain's shapes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from langchain_core import exceptions as langchain
from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    FunctionMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
)
from langchain_core.messages.block_translators import register_translator

from toolwire.client.faults import Fault, FaultKind
from toolwire.core.arguments.reading import VerbatimCall
from toolwire.core.conversation import Json, Media, Message, Opaque, Part, Text, Thinking, ToolCall, to_json
from toolwire.core.errors import HistoryError, LimitError, StreamError
from toolwire.core.finish import finish_meaning, was_truncated
from toolwire.core.history.content import NOTES, layout_notes
from toolwire.core.history.reading import as_history, message_field, read_message, split_results
from toolwire.core.history.repair import IdRewriter, fresh_id
from toolwire.core.protocols.chat import encode_part
from toolwire.langchain.guard import CHECKED

# A reply's `content_blocks`, in LangChain's standard form.
#
# A reply's content is plain text. Its citations, its pictures and the items of a server's own tools are kept
# in its notes, as the server wrote them, and are translated here when someone reads `content_blocks`.

MODEL_PROVIDER = "toolwire"
"""The `model_provider` of each reply, by which LangChain finds this module's translator."""
# Whose translator reads each protocol's blocks.
_TRANSLATORS = {"messages": "anthropic", "responses": "openai"}


def content_blocks(message: AIMessage) -> list[Any]:
    reply = read_message(message) if NOTES in message.additional_kwargs else None
    if reply is None or not _has_more_than_text(reply):
        raise NotImplementedError  # LangChain then reads the blocks itself.
    provider = _TRANSLATORS.get(reply.origin.api if reply.origin else "", "openai")
    blocks = [block for part in reply.parts for block in _blocks_of(part, provider)]
    texts = [block for block in blocks if block["type"] == "text"]
    if texts and (cited := reply.provider_fields.get("annotations")):  # Those of chat completions.
        flat = [{"type": note.get("type"), **note.get("url_citation", note)} for note in cited]
        texts[-1].update(
            _translated({"type": "text", "text": texts[-1]["text"], "annotations": flat}, "openai")[0]
        )
    if refusal := reply.provider_fields.get("refusal"):
        blocks.append({"type": "refusal", "refusal": refusal})
    return [*blocks, *AIMessage(reply.provider_fields.get("images", [])).content_blocks]


def _has_more_than_text(reply: Message) -> bool:
    if reply.provider_fields.get("annotations") or reply.provider_fields.get("images"):
        return True
    return any(isinstance(part, Opaque) or _citations(part) for part in reply.parts)


def _citations(part: Part) -> Json:
    native = part.native or {} if isinstance(part, Text) else {}
    return {key: native[key] for key in ("citations", "annotations") if native.get(key)}


def _blocks_of(part: Part, provider: str) -> list[Any]:
    if isinstance(part, Text):
        return _translated({"type": "text", "text": part.text, **_citations(part)}, provider)
    if isinstance(part, Opaque):
        return _translated(part.value, provider)
    if isinstance(part, Thinking) and part.text:
        return [{"type": "reasoning", "reasoning": part.text}]
    if isinstance(part, ToolCall):
        return [{"type": "tool_call", "id": part.id, "name": part.name, "args": part.args}]
    return []


def _translated(block: Json, provider: str) -> list[Any]:
    return AIMessage([block], response_metadata={"model_provider": provider}).content_blocks


register_translator(MODEL_PROVIDER, content_blocks, content_blocks)


# Replies and histories as LangChain messages.
#
# Threads store these keys, so only ever add to them:
#
#     additional_kwargs["reasoning_content"]   the reasoning
#     additional_kwargs["reasoning_details"]   as the provider sent them
#     additional_kwargs["refusal"]             the text of a refusal
#     additional_kwargs["toolwire"]
#         "reasoning_field"   the field that the reasoning came in, unless "reasoning_content"
#         "fields"            other fields of the provider's on the message
#         "call_fields"       {call id: the provider's fields on that call}
#         "reasons"           {call id: why that call is invalid}
#         "kinds"             {call id: the `kind` of that invalid call, unless "unreadable"}
#         "layout", "origin"  the order and signatures of the parts, and who wrote them
#                             (see `core/history/content.py`)
#         "arguments"         {call id: the text that a gateway's client wrote its arguments in}
#         "checked"           the reply was truncated, and its `tool_calls` are whole all the same
#     response_metadata["repairs"]             {call id: [each mistake that was repaired]}
#     response_metadata["asked_again"]         [{"cause": ..., "reason": ...} for each new try]


def to_ai_message(reply: Message) -> AIMessage:
    """A model's reply. Its content is plain text, and the layout has the rest."""
    metadata = {"model_provider": MODEL_PROVIDER, **reply.metadata}
    whole = reply.tool_calls
    if finish_reason := reply.finish_reason:
        meaning = finish_meaning(finish_reason).replace("dropped_call", "error")
        metadata["normalized_finish_reason"] = "tool_call" if meaning == "stop" and whole else meaning
    content: Any = reply.text
    if refusal := reply.provider_fields.get("refusal"):
        content = [{"type": "text", "text": content}] if content else []
        content.append({"type": "refusal", "refusal": refusal})
    fields = _assistant_fields(reply, metadata, {CHECKED: bool(whole) and was_truncated(finish_reason)})
    return AIMessage(content, **fields)


def _assistant_fields(message: Message, metadata: Json, notes: Json) -> Json:
    fields, whole, invalid = dict(message.provider_fields), message.tool_calls, message.invalid_calls
    kwargs = {
        "reasoning_content": message.reasoning,
        "reasoning_details": fields.pop("reasoning_details", None),
        "refusal": fields.pop("refusal", None),
    }
    notes = {
        "reasoning_field": message.reasoning_field != "reasoning_content" and message.reasoning_field,
        "fields": fields,
        "call_fields": {
            call.id: dict(call.provider_fields) for call in message.calls if call.provider_fields
        },
        "reasons": {call.id: call.reason for call in invalid},
        "kinds": {call.id: call.kind for call in invalid if call.kind != "unreadable"},
        **notes,
        **(layout_notes(message) if message.origin or len(message.parts) > 1 else {}),
    }
    repairs = {call.id: list(call.repairs) for call in whole if call.repairs}
    return {
        "additional_kwargs": _filled({**kwargs, NOTES: _filled(notes)}),
        "response_metadata": _filled({"repairs": repairs}) | metadata,
        "usage_metadata": message.usage,
        "tool_calls": [{"id": call.id, "name": call.name, "args": call.args} for call in whole],
        "invalid_tool_calls": [
            {"id": call.id, "name": call.name, "args": call.raw, "error": call.reason} for call in invalid
        ],
    }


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
        elif hasattr(original, "to_message"):  # A `Reply`, whose module imports this one.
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
                    converted.append(
                        _build(message, original if message is whole else {}, _cache_mark(message))
                    )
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
    """A message that `read_message` turns into the same one again, for a request that is only passed on."""
    if message.role != "assistant":
        return _build(message, {}, {"fields": message.provider_fields})
    written = (call for call in message.parts if isinstance(call, VerbatimCall))
    return _build(message, {}, {"arguments": {c.id: c.text for c in written if c.text != to_json(c.args)}})


def _cache_mark(message: Message) -> Json:
    """Of a dict's unknown keys only this one is sent. The others may be the caller's own bookkeeping."""
    mark = message.role != "assistant" and message.provider_fields.get("cache_control")
    return {"fields": {"cache_control": mark}} if mark else {}


def _build(message: Message, original: Any, notes: Json) -> BaseMessage:
    fields: Json = {"name": message.name, "id": message_field(original, "id")}
    kwargs = dict(message_field(original, "additional_kwargs", {}))
    if message.role == "assistant":
        fields |= _assistant_fields(message, message.metadata, notes)
        fields["additional_kwargs"] = kwargs = kwargs | fields["additional_kwargs"]
        return AIMessage(_content(message, has_layout="layout" in kwargs.get(NOTES, ())), **fields)
    fields["content"] = _content(message, has_layout=False)
    fields["additional_kwargs"] = kwargs | message.provider_fields | _filled({NOTES: _filled(notes)})
    fields["response_metadata"] = message_field(original, "response_metadata", {})
    if message.role == "tool":
        status = "error" if message.is_error else "success"
        artifact = message_field(original, "artifact")
        return ToolMessage(**fields, tool_call_id=message.call_id, status=status, artifact=artifact)
    if message.role == "developer":
        fields["additional_kwargs"]["__openai_role__"] = "developer"
    kinds: dict[str, type[BaseMessage]] = {"user": HumanMessage, "function": FunctionMessage}
    return kinds.get(message.role, SystemMessage)(**fields)


def _content(message: Message, *, has_layout: bool) -> Any:
    """All but calls and reasoning. Media stay in the protocol that they were written for."""
    kinds = (Text, Media) if has_layout else (Text, Media, Opaque)  # A layout holds the opaque parts itself.
    shown = [part for part in message.parts if type(part) in kinds]
    if not message.as_list and all(isinstance(part, Text) and not part.fields for part in shown):
        return message.text
    return [
        part.written[1] if isinstance(part, Media) and part.written else encode_part(part) for part in shown
    ]


# Faults as members of LangChain's `ModelError` family, which its retry and fallback middleware read.


class ModelFault(Fault, langchain.ModelError): ...


class AuthenticationFault(ModelFault, langchain.ModelAuthenticationError): ...


class PermissionFault(ModelFault, langchain.ModelPermissionDeniedError): ...


class NotFoundFault(ModelFault, langchain.ModelNotFoundError): ...


class InvalidRequestFault(ModelFault, langchain.ModelInvalidRequestError): ...


class OverflowFault(ModelFault, langchain.ContextOverflowError): ...


class RateLimitFault(ModelFault, langchain.ModelRateLimitError): ...


class ServerFault(ModelFault, langchain.ModelAPIError): ...


class ConnectionFault(ModelFault, langchain.ModelConnectionError): ...


class TimeoutFault(ModelFault, langchain.ModelTimeoutError): ...


class MalformedFault(ServerFault, StreamError): ...


class IncompleteFault(ModelFault, StreamError, langchain.IncompleteStreamError): ...


class LimitFault(ModelFault, LimitError): ...


_CLASSES: dict[FaultKind, type[ModelFault]] = {
    "authentication": AuthenticationFault,
    "permission": PermissionFault,
    "credit": PermissionFault,
    "not_found": NotFoundFault,
    "invalid_request": InvalidRequestFault,
    "no_tools": InvalidRequestFault,
    "too_large": InvalidRequestFault,
    "overflow": OverflowFault,
    "rate_limit": RateLimitFault,
    "server": ServerFault,
    "connection": ConnectionFault,
    "timeout": TimeoutFault,
    "malformed": MalformedFault,
    "incomplete": IncompleteFault,
    "limit": LimitFault,
}


@contextmanager
def model_errors() -> Iterator[None]:
    try:
        yield
    except ModelFault:
        raise
    except Fault as fault:
        error = _CLASSES.get(fault.kind, ModelFault)(str(fault))
        vars(error).update(vars(fault))
        raise error from None
