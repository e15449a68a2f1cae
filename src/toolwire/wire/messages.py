"""Reads a message of any kind (dict, tuple, SDK object, LangChain message) into one shape."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from toolwire.errors import HistoryError, LimitError
from toolwire.wire.calls import Call, InvalidToolCall, ToolCall, checked, read_call, to_json
from toolwire.wire.chunks import as_dict
from toolwire.wire.content import Content, call_parts, is_part, is_plain_text, split_parts, text_of
from toolwire.wire.notes import NOTES, SPOILER
from toolwire.wire.opaque import detail_text
from toolwire.wire.reply import Reply

_ROLES = {
    "user": ("user", "human", "HumanMessageChunk"),
    "assistant": ("assistant", "ai", "AIMessageChunk"),
    "system": ("system", "SystemMessageChunk"),
    "developer": ("developer",),
    "tool": ("tool", "ToolMessageChunk"),
    "function": ("function", "FunctionMessageChunk"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
# A dict's other keys are the provider's.
_MESSAGE_KEYS = frozenset(
    {"role", "type", "content", "name", "id", "tool_calls", "invalid_tool_calls", "tool_call_chunks"}
    | {"tool_call_id", "reasoning_content", "reasoning", "additional_kwargs", "response_metadata"}
    | {"usage_metadata", "artifact", "status", "chunk_position"}
)
_CALL_KEYS = frozenset({"id", "type", "index", "function", "name", "args", "arguments", "error", "extras"})


@dataclass(slots=True)
class Message:
    """One message, whatever it was written as. `texts` has the JSON of calls that can go out as they came."""

    role: str
    content: Content
    name: str | None = None
    tool_call_id: str = ""
    calls: list[Call] = field(default_factory=list)
    reasoning: str = ""
    reasoning_field: str = "reasoning_content"
    provider_fields: dict[str, Any] = field(default_factory=dict)
    texts: dict[int, str] = field(default_factory=dict)


def message_field(message: Any, key: str, default: Any = None) -> Any:
    """One field of a dict, a `(role, content)` tuple or a message object; `default` if it has none.

    `"role"` is OpenAI's word for the role. Other values come as the message holds them, and a
    LangChain message's `additional_kwargs` count as fields.
    """
    fields = _fields(message)
    if key == "role":
        return _role(fields) or fields.get("role") or default
    value = fields.get(key)
    if value is None and isinstance(kwargs := fields.get("additional_kwargs"), Mapping):
        value = kwargs.get(key)
    return default if value is None else value


def as_history(messages: Any) -> list[Any]:
    """A list of messages; one message alone is a history of one."""
    is_pair = isinstance(messages, tuple) and len(messages) == 2 and isinstance(messages[0], str)
    if is_pair or isinstance(messages, (str, Mapping)) or hasattr(messages, "content"):
        return [messages]
    if hasattr(messages, "to_messages"):
        return list(messages.to_messages())
    if not isinstance(messages, Iterable):
        raise HistoryError(f"Expected a list of messages, not {type(messages).__name__}.")
    return list(messages)


def is_langchain(message: Any) -> bool:
    return type(message) is not dict and hasattr(message, "additional_kwargs")


def read_message(message: Any, position: int = 0) -> Message:
    """Raises `HistoryError`, naming `position`, for what is no message."""
    try:
        return _read(_fields(message))
    except HistoryError as error:
        raise HistoryError(f"Message {position}: {error}") from None
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise HistoryError(f"Message {position} is not in the shape of a chat message ({error}).") from error


def modernise(message: Message) -> None:
    """Turn a legacy `function_call` into a call, and a `function` message into a result, paired by order."""
    if message.role == "function":
        message.role, message.tool_call_id = "tool", ""
    call = message.provider_fields.pop("function_call", None)
    if isinstance(call, Mapping) and message.role == "assistant" and not message.calls:
        message.calls.append(_call({"function": call}, message))


def _fields(message: Any) -> Mapping[str, Any]:
    if type(message) is dict:
        if "content" not in message and isinstance(message.get("data"), dict):  # From messages_to_dict.
            return {"type": message.get("type"), **message["data"]}
        return message
    if is_langchain(message):
        return cast("Mapping[str, Any]", vars(message))
    if isinstance(message, str):
        return {"role": "user", "content": message}
    if isinstance(message, (tuple, list)) and len(message) == 2:
        return {"role": message[0], "content": message[1]}
    if isinstance(message, Reply):
        return message.to_dict()
    if isinstance(message, Mapping) or hasattr(message, "role"):
        return as_dict(message)
    raise HistoryError(
        f"A {type(message).__name__} is no message. Use a dict, a tuple or a LangChain message."
    )


def _role(fields: Mapping[str, Any]) -> str | None:
    return _ROLE_OF.get(str(fields.get("role") or fields.get("type")))


def _read(fields: Mapping[str, Any]) -> Message:
    role = _role(fields)
    if role is None:
        given = fields.get("role") or fields.get("type")
        raise HistoryError(f"Its role is {given!r:.60}; use one of {', '.join(_ROLES)}.")
    if "content" not in fields and role not in ("assistant", "tool"):
        raise HistoryError("It has no 'content'.")
    content, thinking = _content(fields.get("content"), role)
    message = Message(role, content, fields.get("name"))
    if not _MESSAGE_KEYS.issuperset(fields):
        others = fields.items()
        message.provider_fields = {k: v for k, v in others if k not in _MESSAGE_KEYS and v not in (None, [])}
    if role == "assistant":
        _read_assistant(message, fields, thinking)
    elif role == "tool":
        message.tool_call_id = _id(fields.get("tool_call_id"))
    elif role == "system" and (fields.get("additional_kwargs") or {}).get("__openai_role__") == "developer":
        message.role = "developer"
    return message


def _content(content: Any, role: str) -> tuple[Content, str]:
    if isinstance(content, str) or content is None:
        return content or "", ""
    if role in ("tool", "function") and not (
        isinstance(content, list) and content and all(map(is_part, content))
    ):
        return to_json(content), ""
    if not isinstance(content, list) or not all(isinstance(part, str) or "type" in part for part in content):
        raise HistoryError("Its content must be a string, or a list of strings and parts that have a 'type'.")
    parts, thinking = split_parts(content)
    if role == "user" or not is_plain_text(parts):
        return parts or "", thinking
    # Outside user turns, many servers take only a string.
    return ("" if role == "assistant" else "\n").join(part["text"] for part in parts), thinking


def _read_assistant(message: Message, fields: Mapping[str, Any], thinking: str) -> None:
    kwargs = fields.get("additional_kwargs") or {}
    notes = kwargs.get(NOTES) or {}
    for key, value in notes.get("fields", {}).items():
        if key not in _MESSAGE_KEYS:
            message.provider_fields[key] = value
    for key in ("reasoning_details", "refusal"):
        if kwargs.get(key):
            message.provider_fields[key] = kwargs[key]
    # Some LangChain models repeat one of their tool calls there.
    if kwargs.get("function_call") and not (fields.get("tool_calls") or fields.get("invalid_tool_calls")):
        message.provider_fields["function_call"] = kwargs["function_call"]
    came_in, message.reasoning = _reasoning(fields, kwargs, thinking, message.provider_fields)
    message.reasoning_field = str(notes.get("reasoning_field", came_in))

    for entry in fields.get("tool_calls") or ():
        message.calls.append(_call(entry if type(entry) is dict else as_dict(entry), message))
    # LangGraph's own reducer moves a dict's invalid calls into additional_kwargs.
    for entry in fields.get("invalid_tool_calls") or kwargs.get("invalid_tool_calls") or ():
        message.calls.append(_invalid_call(entry, notes.get("reasons", {})))
    if "tool_calls" not in fields and isinstance(fields.get("content"), list):
        message.calls += [_call(part, message) for part in call_parts(fields["content"])]
    if call_fields := notes.get("call_fields"):
        for call in message.calls:
            call.provider_fields = {**call_fields.get(call.id, {}), **call.provider_fields}


def _reasoning(
    fields: Mapping[str, Any], kwargs: Mapping[str, Any], thinking: str, provider_fields: Mapping[str, Any]
) -> tuple[str, str]:
    """The first place that holds the reasoning: after streaming, several hold the same."""
    for name in ("reasoning_content", "reasoning"):
        if text := text_of(fields.get(name) or kwargs.get(name)):
            return name, text
    if text := detail_text(provider_fields.get("reasoning_details")):
        return "reasoning_details", text
    is_mistral = thinking and any(
        isinstance(part, Mapping) and isinstance(part.get("thinking"), list) for part in fields["content"]
    )
    return "content" if is_mistral else "reasoning_content", thinking


def _call(entry: Mapping[str, Any], message: Message) -> Call:
    function = entry.get("function") or entry
    call_id, name = _id(entry.get("id")), str(function.get("name") or "")
    arguments = function.get("args", function.get("arguments"))
    call: Call
    if isinstance(arguments, dict):
        call = checked(ToolCall(call_id, name, arguments))
    elif arguments is None or (isinstance(arguments, str) and arguments.strip() in ("", "null")):
        call = checked(ToolCall(call_id, name, {}))
    else:
        text = arguments if isinstance(arguments, str) else to_json(arguments)
        try:
            call = read_call(call_id, name, text)
        except LimitError:
            call = InvalidToolCall(call_id, name, text, "the arguments are nested too deeply")
        if isinstance(call, ToolCall) and not call.repairs and "\\u" not in text:
            message.texts[len(message.calls)] = text
    if not _CALL_KEYS.issuperset(entry):
        call.provider_fields = _provider_fields(entry)
    return call


def _invalid_call(entry: Mapping[str, Any], reasons: Mapping[str, str]) -> InvalidToolCall:
    call_id = _id(entry.get("id"))
    reason = reasons.get(call_id) or entry.get("error") or "its arguments are not valid JSON"
    raw = str(entry.get("args") or "").removeprefix(SPOILER)
    return InvalidToolCall(call_id, str(entry.get("name") or ""), raw, str(reason), _provider_fields(entry))


def _provider_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key not in _CALL_KEYS and value is not None}


def _id(value: Any) -> str:
    return "" if value is None else str(value)
