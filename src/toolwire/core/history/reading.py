"""Reads a message of any kind (dict, tuple, SDK object, LangChain message) into a `Message`."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

from toolwire.core.arguments.reading import UNRUNNABLE_PREFIX, VerbatimCall, invalid_if_unusable, read_call
from toolwire.core.conversation import (
    WRITTEN_BY,
    Call,
    InvalidToolCall,
    Json,
    Media,
    Message,
    Opaque,
    Origin,
    Part,
    Text,
    Thinking,
    ToolCall,
    to_json,
)
from toolwire.core.errors import HistoryError, LimitError
from toolwire.core.history.content import (
    CALL_TYPES,
    NOTES,
    detail_text,
    is_part,
    native_api,
    other_fields,
    parts_in_order,
    read_part,
    text_of,
    without_stream_keys,
)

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
    | {"usage_metadata", "artifact", "status", "chunk_position", NOTES}
)
_CALL_KEYS = frozenset(
    {"id", "type", "index", "function", "name", "args", "arguments", "input", "error", "extras"}
)
_PLAIN_ROLES: dict[Any, str] = {"human": "user", "ai": "assistant", "tool": "tool"}
_NO_FIELDS: Json = {}
_MISSHAPEN = (AttributeError, TypeError, ValueError, KeyError, RecursionError)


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


def as_plain(value: Any) -> Any:
    """An SDK's object as dicts and lists."""
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True, by_alias=True, warnings=False)
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_plain(item) for item in value]
    if hasattr(value, "__dict__") and not isinstance(value, str):
        return {key: as_plain(item) for key, item in vars(value).items() if not key.startswith("_")}
    return value


def read_history(messages: Any) -> list[Message]:
    """The messages of a history. A user's turn with Anthropic's `tool_result` parts becomes several."""
    history = []
    for position, original in enumerate(as_history(messages)):
        message = _plain(original, position) or read_message(original, position)
        if message.as_list:
            history += split_results(message)
        else:
            history.append(message)
    return history


def _plain(original: Any, position: int) -> Message | None:
    """A shortcut for the usual LangChain message: text and whole calls, with no notes. Otherwise None."""
    fields = getattr(original, "__dict__", _NO_FIELDS)
    role, content = _PLAIN_ROLES.get(fields.get("type")), fields.get("content")
    if not role or type(content) is not str or fields.get("additional_kwargs", True):
        return None
    message = Message(role, [Text(content)] if content else [], fields.get("name"))
    message.position = position
    if role == "tool":
        message.call_id, message.is_error = _id(fields.get("tool_call_id")), fields.get("status") == "error"
    elif fields.get("invalid_tool_calls"):
        return None
    else:
        message.metadata = fields.get("response_metadata") or message.metadata
        for call in fields.get("tool_calls", ()):
            if not (_CALL_KEYS.issuperset(call) and type(call.get("args")) is dict and call.get("id")):
                return None
            message.parts.append(
                invalid_if_unusable(ToolCall(call["id"], call.get("name") or "", call["args"]))
            )
    return message


def split_results(message: Message) -> list[Message]:
    """A user's turn with Anthropic's `tool_result` parts, as tool messages and then the rest of it."""
    results = [_read_result(part, message.position) for part in message.parts if _is_result(part)]
    if not results:
        return [message]
    message.parts = [part for part in message.parts if not _is_result(part)]
    return [*results, message] if message.parts else results


def read_message(original: Any, position: int = 0) -> Message:
    """Raises `HistoryError`, which names `position`, if `original` is not a message."""
    try:
        message = _read(_fields(original))
    except HistoryError as error:
        raise HistoryError(f"Message {position}: {error}") from None
    except _MISSHAPEN as error:
        raise HistoryError(f"Message {position} is not in the shape of a chat message ({error}).") from error
    message.position = position
    return message


def invalid_calls(message: Any) -> list[InvalidToolCall]:
    """The calls of a dict or message that `ToolNode` will not see, each with its raw text and reason."""
    if is_langchain(message):
        if not getattr(message, "invalid_tool_calls", None):
            return []
        unrun = {key: getattr(message, key) for key in ("invalid_tool_calls", "additional_kwargs")}
        message = {"role": "assistant", **unrun}
    return [call for call in read_message(message).calls if isinstance(call, InvalidToolCall)]


def read_entry(entry: Mapping[str, Any]) -> Call:
    """One entry of `tool_calls`, or one `tool_use` part."""
    function = entry.get("function") or entry
    call_id, name = _id(entry.get("id")), str(function.get("name") or "")
    arguments = function["args"] if "args" in function else function.get("arguments", function.get("input"))
    call: Call
    if isinstance(arguments, dict):
        call = invalid_if_unusable(ToolCall(call_id, name, arguments))
    elif arguments is None or (isinstance(arguments, str) and arguments.strip() in ("", "null")):
        call = invalid_if_unusable(ToolCall(call_id, name, {}))
    else:
        text = arguments if isinstance(arguments, str) else to_json(arguments)
        try:
            call = read_call(call_id, name, text)
        except LimitError:
            call = InvalidToolCall(call_id, name, text, "the arguments are nested too deeply")
        if isinstance(call, ToolCall) and not call.repairs and "\\u" not in text:
            call = VerbatimCall(call_id, name, call.args, text=text)
    if not _CALL_KEYS.issuperset(entry):
        call.provider_fields = other_fields(entry, _CALL_KEYS)
    return call


def _is_result(part: Part) -> bool:
    return isinstance(part, Opaque) and part.value.get("type") == "tool_result"


def _read_result(part: Any, position: int) -> Message:
    block = part.value
    result = {
        "role": "tool",
        "tool_call_id": block.get("tool_use_id"),
        "content": block.get("content") or "",
        "status": "error" if block.get("is_error") else "success",
        "cache_control": block.get("cache_control"),
    }
    return read_message(result, position)


def _fields(message: Any) -> Mapping[str, Any]:
    if type(message) is dict:
        if "content" not in message and isinstance(message.get("data"), dict):  # From messages_to_dict.
            return {"type": message.get("type"), **message["data"]}
        return message
    if hasattr(message, "additional_kwargs"):
        return cast("Mapping[str, Any]", vars(message))
    if isinstance(message, str):
        return {"role": "user", "content": message}
    if isinstance(message, (tuple, list)) and len(message) == 2:
        return {"role": message[0], "content": message[1]}
    if isinstance(message, Mapping) or hasattr(message, "role"):
        return cast("Mapping[str, Any]", as_plain(message))
    if hasattr(message, "invalid_tool_calls"):  # A `Reply`.
        return cast("Mapping[str, Any]", message.to_dict())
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
    message = Message(role, [], fields.get("name"))
    if not _MESSAGE_KEYS.issuperset(fields):
        others = fields.items()
        message.provider_fields = {k: v for k, v in others if k not in _MESSAGE_KEYS and v not in (None, [])}
    content = fields.get("content")
    if type(content) is not str:
        _read_content(message, content)
    elif content:
        message.parts.append(Text(content))
    if role == "assistant":
        _read_assistant(message, fields)
        return message
    kwargs = fields.get("additional_kwargs") or {}
    message.provider_fields |= kwargs.get(NOTES, {}).get("fields", {})
    if role == "tool":
        message.call_id, message.is_error = _id(fields.get("tool_call_id")), fields.get("status") == "error"
        return message
    message.metadata = fields.get("response_metadata") or {}
    if source := kwargs.get("lc_source"):  # How LangChain marks a summary.
        message.metadata = {**message.metadata, WRITTEN_BY: source}
    if role == "system" and kwargs.get("__openai_role__") == "developer":
        message.role = "developer"
    return message


def _read_content(message: Message, content: Any) -> None:
    if isinstance(content, str) or content is None:
        message.parts = [Text(content)] if content else []
        return
    is_result = message.role in ("tool", "function")
    if is_result and not (isinstance(content, list) and content and all(map(is_part, content))):
        message.parts = [Text(to_json(content))]
        return
    if not isinstance(content, list) or not all(isinstance(part, str) or "type" in part for part in content):
        raise HistoryError("Its content must be a string, or a list of strings and parts that have a 'type'.")
    if message.role == "assistant":
        return  # Its parts are read together with its calls.
    parts = [read_part(part) for part in content if isinstance(part, str) or part["type"] not in CALL_TYPES]
    message.parts = [part for part in parts if not isinstance(part, Thinking)]
    message.as_list = bool(message.parts)


def _read_assistant(message: Message, fields: Mapping[str, Any]) -> None:
    kwargs = fields.get("additional_kwargs") or {}
    notes = kwargs.get(NOTES) or fields.get(NOTES) or {}
    message.metadata, message.usage = fields.get("response_metadata") or {}, fields.get("usage_metadata")
    calls = [read_entry(as_plain(e) if type(e) is not dict else e) for e in fields.get("tool_calls") or ()]
    # LangGraph's own reducer moves a dict's invalid calls into additional_kwargs.
    for entry in fields.get("invalid_tool_calls") or kwargs.get("invalid_tool_calls") or ():
        calls.append(_invalid_call(entry, notes))
    if written := notes.get("arguments"):
        calls = [_as_written(call, written.get(call.id)) for call in calls]
    if kwargs or notes:
        _read_notes(message, kwargs, notes, calls)
    if isinstance(fields.get("content"), list):
        _read_blocks(message, fields["content"], calls, has_call_list="tool_calls" in fields)
    else:
        message.parts += calls
    if kwargs or message.provider_fields or "reasoning_content" in fields or "reasoning" in fields:
        _read_reasoning(message, fields, kwargs)
    if notes:
        _restore_order(message, notes)


def _as_written(call: Call, text: str | None) -> Call:
    """The call with the very text that its arguments came in, unless they have been edited since."""
    written = read_entry({"id": call.id, "name": call.name, "arguments": text}) if text else call
    is_same = isinstance(call, ToolCall) and isinstance(written, ToolCall) and written.args == call.args
    return written if is_same else call


def apply_notes(message: Message, notes: Json) -> None:
    """Give an assistant's turn the signatures and fields that were kept apart from it."""
    _read_notes(message, {}, notes, message.calls)
    _restore_order(message, notes)


def _read_notes(message: Message, kwargs: Mapping[str, Any], notes: Json, calls: list[Call]) -> None:
    kept = message.provider_fields
    kept.update({key: value for key, value in notes.get("fields", {}).items() if key not in _MESSAGE_KEYS})
    kept.update({key: kwargs[key] for key in ("reasoning_details", "refusal") if kwargs.get(key)})
    if kwargs.get("function_call") and not calls:  # Some LangChain models repeat one of their calls there.
        kept["function_call"] = kwargs["function_call"]
    if call_fields := notes.get("call_fields"):
        for call in calls:
            call.provider_fields = {**call_fields.get(call.id, {}), **call.provider_fields}


def _read_blocks(message: Message, blocks: list[Any], calls: list[Call], *, has_call_list: bool) -> None:
    """Read an assistant's content blocks.

    The calls come from `tool_calls`, and a `tool_use` block only marks a call's position. In a message
    with no `tool_calls` key, such as one in Anthropic's own shape, the block is the call.
    """
    unplaced = {call.id: call for call in reversed(calls)}
    for block in blocks:
        kind = block["type"] if isinstance(block, Mapping) else "text"
        if kind == "refusal":
            message.provider_fields["refusal"] = block.get("refusal") or "Refused."
        elif kind not in CALL_TYPES:
            part = read_part(block)
            if api := native_api(part):
                message.origin = Origin(api)
                part = Opaque(without_stream_keys(part.value)) if isinstance(part, Opaque) else part
            if kind == "thinking" and isinstance(block.get("thinking"), list):  # Mistral's shape.
                message.reasoning_field = "content"
            if not isinstance(part, Text) or part.text:
                message.parts.append(part)
        elif call := unplaced.pop(_id(block.get("call_id") or block.get("id")), None):
            message.parts.append(call)
        elif not has_call_list and kind in ("tool_call", "tool_use") and "partial_json" not in block:
            message.parts.append(read_entry(block))
    placed = set(map(id, message.parts))
    message.parts += [call for call in calls if id(call) not in placed]


def _read_reasoning(message: Message, fields: Mapping[str, Any], kwargs: Mapping[str, Any]) -> None:
    """The first place that holds the reasoning counts: after streaming, several hold the same."""
    found = [
        (name, text_of(fields.get(name) or kwargs.get(name))) for name in ("reasoning_content", "reasoning")
    ]
    found.append(("reasoning_details", detail_text(message.provider_fields.get("reasoning_details"))))
    came_in, text = next((pair for pair in found if pair[1]), ("", ""))
    if text and not any(isinstance(part, Thinking) and part.native for part in message.parts):
        message.reasoning_field = came_in
        message.parts = [Thinking(text), *(part for part in message.parts if not isinstance(part, Thinking))]


def _restore_order(message: Message, notes: Json) -> None:
    message.reasoning_field = str(notes.get("reasoning_field", message.reasoning_field))
    if origin := notes.get("origin"):
        message.origin = Origin(*origin)
    layout = notes.get("layout", ())
    # With output_version="v1", the content repeats what the notes hold, as LangChain's standard blocks.
    if "images" in message.provider_fields or any(entry["type"] == "opaque" for entry in layout):
        message.parts = [part for part in message.parts if not isinstance(part, (Media, Opaque))]
    if layout:
        marks: list[Json | None] = [part.fields for part in message.parts if isinstance(part, Text)]
        added = [part for part in message.parts if isinstance(part, (Media, Opaque))]
        message.parts = [*parts_in_order(layout, message.text, message.reasoning, message.calls), *added]
        texts = [part for part in message.parts if isinstance(part, Text)]
        if len(marks) != len(texts):  # Middleware has put a cache mark on the stored text as a whole.
            texts, marks = texts[-1:], [next(filter(None, reversed(marks)), None)]
        for text, mark in zip(texts, marks, strict=False):
            text.fields = mark


def _invalid_call(entry: Mapping[str, Any], notes: Json) -> InvalidToolCall:
    call_id = _id(entry.get("id"))
    reason = notes.get("reasons", {}).get(call_id) or entry.get("error") or "its arguments are not valid JSON"
    raw = str(entry.get("args") or "")
    raw = raw.partition(UNRUNNABLE_PREFIX)[2] if raw.lstrip().startswith(UNRUNNABLE_PREFIX) else raw
    name, kind = str(entry.get("name") or ""), notes.get("kinds", {}).get(call_id, "unreadable")
    return InvalidToolCall(call_id, name, raw, str(reason), other_fields(entry, _CALL_KEYS), kind)


def _id(value: Any) -> str:
    return "" if value is None else str(value)
