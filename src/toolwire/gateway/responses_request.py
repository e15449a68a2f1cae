"""A request of OpenAI's Responses, from the server's side."""

from typing import Any, Literal

from msgspec import Struct

from toolwire.conversation import (
    Json,
    Message,
    Opaque,
    Origin,
    Part,
    Relayed,
    Text,
    Thinking,
    Tool,
    ToolCall,
    says,
)
from toolwire.errors import UsageError
from toolwire.gateway.chat import FunctionShape, SettingsShape, TokenCap
from toolwire.gateway.incoming import Incoming, checked, core_request, is_envelope, open_envelope, picked
from toolwire.gateway.writer import OWN_ID_MARK
from toolwire.history.content import text_of
from toolwire.history.reading import read_entry, read_message

_HINTS = (
    *("include", "reasoning", "text", "metadata", "truncation", "service_tier", "max_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier", "client_metadata"),
)
_NEED_STATE = ("previous_response_id", "conversation", "background", "prompt")
_STATELESS = "The gateway stores nothing, so send the whole history in `input`, with `store: false`."
_CALLS = ("function_call", "custom_tool_call")
# The client would have to run these, and only calls of functions are checked.
_UNCHECKED_TOOLS = ("local_shell", "shell", "apply_patch", "computer", "computer_use_preview")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _ToolShape(Struct):
    type: str
    name: str = ""
    description: str | None = None
    format: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


class _ItemShape(Struct):
    type: str = "message"
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[dict[str, Any]] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    summary: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None


class _FormatShape(Struct):
    type: Literal["text", "json_object", "json_schema"]


class _TextShape(Struct):
    format: _FormatShape | None = None


class _ReasoningShape(Struct):
    effort: str | None = None


class _Shape(SettingsShape):
    input: str | list[_ItemShape]
    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    max_output_tokens: TokenCap = None
    text: _TextShape | None = None
    reasoning: _ReasoningShape | None = None
    include: list[str] | None = None


def read_responses(body: Json) -> Incoming:
    shape = checked(body, _Shape)
    for name in filter(body.get, _NEED_STATE):
        raise UsageError(f"`{name}` needs state. {_STATELESS}")
    items = [] if isinstance(shape.input, str) else list(zip(shape.input, body["input"], strict=True))
    added = [tool for item, _ in items if item.type == "additional_tools" for tool in item.tools or ()]
    origins: dict[str, Json] = {}
    tools = _functions([*(shape.tools or ()), *added], "", origins)
    messages = [says("user", shape.input)] if isinstance(shape.input, str) else _history(items)
    system = [says("system", shape.instructions)] if shape.instructions else []
    choice = shape.tool_choice
    if isinstance(choice, dict) and choice.get("namespace"):
        choice = {**choice, "name": _flat_name(choice["namespace"], choice.get("name"))}
    effort = shape.reasoning and shape.reasoning.effort
    needs = tuple(f"input: {item.type}" for item, _ in items if _is_servers_own(item.type))
    relayed = Relayed("responses", _HINTS, False if effort == "none" else effort or None, needs)
    read_fields = ("input", "instructions", "store", *_NEED_STATE)
    request = core_request(body, read_fields, [*system, *messages], tools, choice, relayed)
    if shape.text and shape.text.format and (kind := shape.text.format.type) != "text":
        described = {name: value for name, value in body["text"]["format"].items() if name != "type"}
        request.options["response_format"] = {
            "type": kind,
            **({"json_schema": described} if described else {}),
        }
    return Incoming("responses", request, tool_origins=origins)


def _flat_name(namespace: str | None, name: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name or ""


def _functions(tools: list[Json], namespace: str, origins: dict[str, Json]) -> list[Tool]:
    """Custom tools become functions of one text, and the tools of a namespace get its name in front."""
    functions = []
    for at, tool in enumerate(tools):
        shape = checked(tool, _ToolShape, f"$.tools[{at}]")
        if shape.type == "namespace":
            functions += _functions(shape.tools or [], _flat_name(namespace, shape.name), origins)
        elif shape.type in _UNCHECKED_TOOLS:
            raise UsageError(
                f"`tools: {shape.type}` cannot be carried. Offer it as a function or a custom tool."
            )
        elif shape.type not in ("function", "custom"):
            functions.append(Tool(shape.type, fields=tool, is_function=False))
        else:
            name = _flat_name(namespace, checked(tool, FunctionShape, f"$.tools[{at}]").name)
            function = Tool(name, shape.description, tool.get("parameters"), picked(tool, ["strict"]))
            if shape.type == "custom":
                function.description, function.parameters = _described(shape), _FREE_TEXT
            origins[name] = {
                "type": shape.type,
                "name": shape.name,
                **({"namespace": namespace} if namespace else {}),
            }
            functions.append(function)
    return functions


def _described(tool: _ToolShape) -> str:
    grammar = (tool.format or {}).get("definition")
    rule = f" It has to match this {(tool.format or {}).get('syntax')} grammar:\n{grammar}" if grammar else ""
    usage = f"Put the tool's whole input, as plain text, in the argument `input`.{rule}"
    return f"{tool.description}\n\n{usage}" if tool.description else usage


def _is_servers_own(kind: str) -> bool:
    return kind.removesuffix("_output") not in (*_CALLS, "message", "reasoning", "additional_tools")


def _history(items: list[tuple[_ItemShape, Json]]) -> list[Message]:
    """Neighbouring items of the assistant's are one turn."""
    messages: list[Message] = []
    envelopes: dict[int, str] = {}
    for position, (shape, item) in enumerate(items):
        if shape.type == "item_reference" or (shape.type == "message" and not shape.role):
            raise UsageError(f"`input[{position}]` has no role, or refers to a stored item. {_STATELESS}")
        if shape.type.removesuffix("_output") in _CALLS and shape.type.endswith("_output"):
            result = {"role": "tool", "tool_call_id": shape.call_id, "content": item.get("output") or ""}
            messages.append(read_message(result, position))
        elif shape.type == "message" and shape.role != "assistant":
            messages.append(read_message({"role": shape.role, "content": shape.content or ""}, position))
        elif shape.type != "additional_tools":
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant", [], origin=Origin("responses"), position=position))
            if is_envelope(item.get("encrypted_content")):
                envelopes[len(messages) - 1] = item["encrypted_content"]
            else:
                messages[-1].parts.append(_assistant_part(shape, item))
    for at, envelope in envelopes.items():
        messages[at].origin = None
        open_envelope(messages[at], envelope)
    return messages


def _assistant_part(shape: _ItemShape, item: Json) -> Part:
    servers_id = shape.id if shape.id and OWN_ID_MARK not in shape.id else None
    if shape.type == "message":
        return Text(text_of(shape.content), None, picked({**item, "id": servers_id}, ("id", "phase")) or None)
    if shape.type == "reasoning":
        native = picked({**item, "id": servers_id}, ("type", "id", "summary", "content", "encrypted_content"))
        text = text_of(shape.content or shape.summary)
        return Thinking(text, native if item.get("encrypted_content") or shape.content else None)
    if shape.type not in _CALLS:
        return Opaque(item)
    name = _flat_name(shape.namespace, shape.name)
    if shape.type == "custom_tool_call":
        return ToolCall(shape.call_id or "", name, {"input": item.get("input")})
    call = read_entry({"id": shape.call_id, "name": name, "arguments": item.get("arguments")})
    call.provider_fields = {"item_id": servers_id} if servers_id else {}
    return call
