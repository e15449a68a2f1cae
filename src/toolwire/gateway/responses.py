"""OpenAI's Responses, from the server's side."""

import time
from dataclasses import replace
from typing import Any, Literal

from msgspec import Struct

from toolwire.core.conversation import (
    Json,
    Message,
    Opaque,
    Origin,
    Part,
    Request,
    Text,
    Thinking,
    Tool,
    ToolCall,
    text_message,
    to_json,
)
from toolwire.core.errors import UsageError
from toolwire.core.history.content import text_of
from toolwire.core.history.reading import read_entry, read_message
from toolwire.gateway.chat import FunctionShape, SettingsShape, TokenCap
from toolwire.gateway.errors import OVERFLOW_CODE, ErrorResponse
from toolwire.gateway.incoming import (
    Incoming,
    Relayed,
    core_request,
    flat_name,
    in_shape,
    is_envelope,
    open_envelope,
    picked,
)
from toolwire.gateway.writer import (
    DONE,
    GATEWAY_ID_MARK,
    ReplyWriter,
    arguments_for_client,
    new_id,
    openai_usage,
)

# Reading a client's request.

# Fields that only this protocol has. A server of another protocol is asked without them.
_OPTIONAL_FIELDS = (
    *("include", "reasoning", "text", "metadata", "truncation", "service_tier", "max_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "safety_identifier", "client_metadata"),
    *("prompt_cache_options", "context_management", "access_programs", "moderation", "storage_routing"),
)
_NEED_STATE = ("previous_response_id", "conversation", "background", "prompt")
_STATELESS = "The gateway stores nothing, so send the whole history in `input`, with `store: false`."
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_RESULTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_SEARCH = "tool_search"
_WITH_TOOLS = ("additional_tools", "tool_search_output")
# The client would have to run these, and only calls of functions are checked.
_UNCHECKED_TOOLS = ("local_shell", "shell", "apply_patch", "computer", "computer_use_preview")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _ToolShape(Struct):
    type: str
    name: str = ""
    description: str | None = None
    execution: str | None = None
    format: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


class _ItemShape(Struct):
    type: str = "message"
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[dict[str, Any]] | None = None
    call_id: str | None = None
    execution: str | None = None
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
    summary: str | None = None


class _Shape(SettingsShape):
    input: str | list[_ItemShape]
    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    max_output_tokens: TokenCap = None
    text: _TextShape | None = None
    reasoning: _ReasoningShape | None = None
    include: list[str] | None = None


def read_responses(body: Json) -> Incoming:
    shape = in_shape(body, _Shape)
    if stateful_fields := [name for name in _NEED_STATE if body.get(name)]:
        raise UsageError(f"`{stateful_fields[0]}` needs state. {_STATELESS}")
    items = [] if isinstance(shape.input, str) else list(zip(shape.input, body["input"], strict=True))
    added = [tool for item, _ in items if item.type in _WITH_TOOLS for tool in item.tools or ()]
    origins: dict[str, Json] = {}
    offered = _functions([*(shape.tools or ()), *added], "", origins)
    # Drop duplicates: a tool search lists all that it found, even tools that an earlier search has loaded.
    tools = list({tool.name if tool.is_function else id(tool): tool for tool in offered}.values())
    messages = [text_message("user", shape.input)] if isinstance(shape.input, str) else _history(items)
    system = [text_message("system", shape.instructions)] if shape.instructions else []
    choice = shape.tool_choice
    if isinstance(choice, dict) and choice.get("namespace"):
        choice = {**choice, "name": flat_name(choice["namespace"], choice.get("name"))}
    effort = shape.reasoning.effort if shape.reasoning else None
    relayed = Relayed(
        "responses",
        _OPTIONAL_FIELDS,
        thinking=False if effort == "none" else (effort or None),
        native_only_fields=tuple(f"input: {item.type}" for item, _ in items if _is_needed_by_server(item)),
        to_native=_with_instructions if shape.instructions else None,
    )
    read_fields = ("input", "instructions", "store", *_NEED_STATE)
    request = core_request(body, read_fields, [*system, *messages], tools, choice)
    if shape.text and shape.text.format and (kind := shape.text.format.type) != "text":
        described = {name: value for name, value in body["text"]["format"].items() if name != "type"}
        request.options["response_format"] = {"type": kind}
        if described:
            request.options["response_format"]["json_schema"] = described
    return Incoming("responses", request, relayed, body, tool_origins=origins)


def _with_instructions(request: Request) -> Request:
    """Move the first system message back into `instructions`, where the client had put it."""
    first, *rest = request.messages
    if first.role != "system" or first.as_list or not rest:
        return request
    return replace(request, messages=rest, options={**request.options, "instructions": first.text})


def _functions(tools: list[Json], namespace: str, origins: dict[str, Json]) -> list[Tool]:
    """Read a request's tools as functions, and note in `origins` how the client declared each.

    A custom tool becomes a function with one string argument, `input`. A tool in a namespace gets the
    namespace's name as a prefix.
    """
    functions = []
    for index, tool in enumerate(tools):
        shape = in_shape(tool, _ToolShape, f"$.tools[{index}]")
        if shape.type == "namespace":
            functions += _functions(shape.tools or [], flat_name(namespace, shape.name), origins)
        elif shape.type in _UNCHECKED_TOOLS:
            raise UsageError(
                f"`tools: {shape.type}` cannot be carried. Offer it as a function or a custom tool."
            )
        elif shape.type == _SEARCH and shape.execution == "client":
            origins[_SEARCH] = {"type": _SEARCH}
            functions.append(Tool(_SEARCH, shape.description, in_shape(tool.get("parameters") or {}, Json)))
        elif shape.type not in ("function", "custom"):
            functions.append(Tool(shape.type, fields=tool, is_function=False))
        else:
            name = flat_name(namespace, in_shape(tool, FunctionShape, f"$.tools[{index}]").name)
            function = Tool(name, shape.description, tool.get("parameters"), picked(tool, ["strict"]))
            if shape.type == "custom":
                function.description, function.parameters = _custom_tool_description(shape), _FREE_TEXT
            origins[name] = {"type": shape.type, "name": shape.name}
            if namespace:
                origins[name]["namespace"] = namespace
            functions.append(function)
    return functions


def _custom_tool_description(tool: _ToolShape) -> str:
    """The description of the function that stands for a custom tool, with its grammar if it has one."""
    grammar = (tool.format or {}).get("definition")
    rule = f" It has to match this {(tool.format or {}).get('syntax')} grammar:\n{grammar}" if grammar else ""
    usage = f"Put the tool's whole input, as plain text, in the argument `input`.{rule}"
    return f"{tool.description}\n\n{usage}" if tool.description else usage


def _is_run_by_client(item: _ItemShape) -> bool:
    """Whether the item is a call that the client runs, or its result."""
    return item.type in (*_CALLS, *_RESULTS) and item.execution != "server"


def _is_needed_by_server(item: _ItemShape) -> bool:
    """Whether the item can neither be translated to another protocol nor be left out.

    A compaction is such an item. The record of a web search is not, since the history makes sense without it.
    """
    is_read = item.type in ("message", "agent_message", "reasoning", *_WITH_TOOLS, *_RESULTS)
    return not (is_read or item.type.endswith("_call"))


def _output_of(shape: _ItemShape, item: Json) -> Any:
    if shape.type != "tool_search_output":
        return item.get("output") or ""
    found = [tool.name for tool in _functions(shape.tools or [], "", {})]
    return f"You can now call these tools: {', '.join(found)}." if found else "No tool was found."


def _agent_message_content(shape: _ItemShape) -> str | list[Json]:
    """The content of a message that one of Codex's agents sends to another, such as a task.

    Only OpenAI's models encrypt its `encrypted_content` part. With any other it is plain text (codex#33551).
    """
    if not isinstance(shape.content, list):
        return shape.content or ""
    return [
        {"type": "input_text", "text": part.get("encrypted_content", "")}
        if part.get("type") == "encrypted_content"
        else part
        for part in shape.content
    ]


def _history(items: list[tuple[_ItemShape, Json]]) -> list[Message]:
    """Read the input items as messages. Consecutive items of the assistant become one message."""
    messages: list[Message] = []
    envelopes: dict[int, str] = {}
    for position, (shape, item) in enumerate(items):
        if shape.type == "item_reference" or (shape.type == "message" and not shape.role):
            raise UsageError(f"`input[{position}]` has no role, or refers to a stored item. {_STATELESS}")
        if shape.type in _RESULTS and _is_run_by_client(shape):
            result = {"role": "tool", "tool_call_id": shape.call_id, "content": _output_of(shape, item)}
            messages.append(read_message(result, position))
        elif shape.type == "message" and shape.role != "assistant":
            messages.append(read_message({"role": shape.role, "content": shape.content or ""}, position))
        elif shape.type == "agent_message":
            messages.append(
                read_message({"role": "user", "content": _agent_message_content(shape)}, position)
            )
        elif shape.type != "additional_tools":
            if not messages or messages[-1].role != "assistant":
                messages.append(Message("assistant", [], origin=Origin("responses"), position=position))
            if is_envelope(item.get("encrypted_content")):
                envelopes[len(messages) - 1] = item["encrypted_content"]
            else:
                messages[-1].parts.append(_assistant_part(shape, item))
    for index, envelope in envelopes.items():
        messages[index].origin = None
        open_envelope(messages[index], envelope)
    return messages


def _assistant_part(shape: _ItemShape, item: Json) -> Part:
    server_id = shape.id if shape.id and GATEWAY_ID_MARK not in shape.id else None
    if shape.type == "message":
        return Text(text_of(shape.content), None, picked({**item, "id": server_id}, ("id", "phase")) or None)
    if shape.type == "reasoning":
        native = picked({**item, "id": server_id}, ("type", "id", "summary", "content", "encrypted_content"))
        text = text_of(shape.content or shape.summary)
        return Thinking(text, native if item.get("encrypted_content") or shape.content else None)
    if not _is_run_by_client(shape):
        return Opaque(item)
    if shape.type == "tool_search_call":
        return read_entry({"id": shape.call_id, "name": _SEARCH, "arguments": item.get("arguments")})
    name = flat_name(shape.namespace, shape.name)
    if shape.type == "custom_tool_call":
        return ToolCall(shape.call_id or "", name, {"input": item.get("input")})
    call = read_entry({"id": shape.call_id, "name": name, "arguments": item.get("arguments")})
    call.provider_fields = {"item_id": server_id} if server_id else {}
    return call


# Writing the reply.

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_CODE_OF_STATUS = {400: "invalid_prompt", 413: "invalid_prompt", 429: "rate_limit_exceeded"}
# A response repeats its request's settings. Open Responses requires each, so these stand for any left out.
_SETTINGS: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "previous_response_id")),
    **dict.fromkeys(("prompt_cache_key", "safety_identifier", "user")),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "top_logprobs"), 0),
    **dict.fromkeys(("temperature", "top_p"), 1),
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "truncation": "disabled",
    "service_tier": "default",
    "metadata": {},
}


class ResponsesWriter(ReplyWriter):
    def ping(self) -> None:
        """Send the keep-alive as an event, since SSE comments do not reset Codex's idle timer."""
        self._event("in_progress", response=self._response("in_progress"))

    def fail(self, error_response: ErrorResponse) -> None:
        # Two events: OpenAI's SDK raises on `error`, and Codex reads `response.failed`.
        error = error_response.error()
        self._emit({**error, "type": "error", "error": error, "sequence_number": self._sequence})
        self._sequence += 1
        self._event(
            "failed", response={**self._response("failed"), "error": _failed_response_error(error_response)}
        )
        self._pending.append(DONE)

    def streams_error(self, error_response: ErrorResponse) -> bool:
        """Stream a context overflow as `response.failed`. Codex compacts after that, but not after a 400."""
        return self._is_streamed and error_response.code == OVERFLOW_CODE

    def _start(self) -> None:
        self._id = new_id("resp")
        self._created_at = int(time.time())
        self._sequence = 0
        self._items: list[Json] = []
        self._open_kind = ""
        self._pieces: list[str] = []
        self._follows_thinking = False
        self._next_message: Json = {}
        self._settings = _settings_of(self.incoming.body)
        self._event("created", response=self._response("in_progress"))
        self.ping()

    def _response(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "completed_at": int(time.time()) if status == "completed" else None,
            "usage": None,
            **self._settings,
        }

    def _event(self, kind: str, **fields: Any) -> None:
        self._emit({"type": f"response.{kind}", "sequence_number": self._sequence, **fields})
        self._sequence += 1

    def _item_event(self, kind: str, **fields: Any) -> None:
        self._event(kind, output_index=len(self._items) - 1, item_id=self._items[-1].get("id"), **fields)

    def _open(self, item: Json) -> None:
        self._close()
        self._event("output_item.added", output_index=len(self._items), item=item)
        self._items.append(item)
        self._open_kind = item["type"]

    def _close(self, final_fields: Json | None = None) -> None:
        """End the open item, if there is one, and add `final_fields` to it."""
        if not self._open_kind:
            return
        item, text = self._items[-1], "".join(self._pieces)
        if self._open_kind == "message" and self._pieces:
            part = {
                "type": "output_text",
                "text": text,
                "annotations": item.pop("annotations", []),
                "logprobs": [],
            }
            self._item_event("output_text.done", content_index=0, text=text, logprobs=[])
            self._item_event("content_part.done", content_index=0, part=part)
            item.update(content=[part], status="completed")
        elif self._pieces:
            part = {"type": "summary_text", "text": text}
            self._item_event("reasoning_summary_text.done", summary_index=0, text=text)
            self._item_event("reasoning_summary_part.done", summary_index=0, part=part)
            item["summary"] = [part]
        item.update({**(final_fields or {}), "id": item.get("id")})
        self._event("output_item.done", output_index=len(self._items) - 1, item=item)
        self._open_kind, self._pieces = "", []

    def _text(self, text: str, native: Json | None = None) -> None:
        if self._open_kind != "message" or native:
            message = {"type": "message", "id": new_id("msg"), "role": "assistant", "status": "in_progress"}
            self._open({**message, "content": [], **(native or self._next_message)})
            self._next_message = {}
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            self._item_event("content_part.added", content_index=0, part=part)
        self._pieces.append(text)
        self._item_event("output_text.delta", content_index=0, delta=text, logprobs=[])

    def _thinking(self, text: str) -> None:
        if self._open_kind != "reasoning":
            self._open({"type": "reasoning", "id": new_id("rs"), "summary": []})
        if not self._pieces:
            self._item_event(
                "reasoning_summary_part.added", summary_index=0, part={"type": "summary_text", "text": ""}
            )
            text = text.removeprefix("\n\n") if self._follows_thinking else text
        self._follows_thinking = True
        self._pieces.append(text)
        self._item_event("reasoning_summary_text.delta", summary_index=0, delta=text)

    def _native(self, fields: Json, *, is_whole: bool) -> None:
        if fields["type"] == "annotations":
            if self._open_kind == "message":
                self._items[-1]["annotations"] = fields["annotations"]
            return
        if fields["type"] == "message":
            self._close()
            self._next_message = picked(fields, ("id", "phase"))
        elif fields["type"] != "reasoning":
            self._open(dict(fields))
        elif not is_whole or self._open_kind != "reasoning":
            self._open({"type": "reasoning", "id": fields.get("id") or new_id("rs"), "summary": []})
        if is_whole:
            self._close(fields)

    def _call(self, call: ToolCall) -> None:
        origin = self.incoming.tool_origins.get(call.name) or {"type": "function", "name": call.name}
        if origin["type"] == "tool_search":
            search = {
                "type": "tool_search_call",
                "id": new_id("tsc"),
                "call_id": call.id,
                "execution": "client",
            }
            self._open({**search, "arguments": call.args, "status": "in_progress"})
            self._close({"status": "completed"})
            return
        if origin["type"] == "custom":
            kind, key, events = "custom_tool_call", "input", "custom_tool_call_input"
            given = call.args.get("input", "")
            text = given if isinstance(given, str) else to_json(given)
            item_id = new_id("ctc")
        else:
            kind, key, events = "function_call", "arguments", "function_call_arguments"
            text = arguments_for_client(call)
            item_id = call.provider_fields.get("item_id") or new_id("fc")
        self._open(
            {**origin, "type": kind, "id": item_id, "call_id": call.id, key: "", "status": "in_progress"}
        )
        self._item_event(f"{events}.delta", delta=text)
        self._item_event(f"{events}.done", name=origin["name"], **{key: text})
        self._close({key: text, "status": "completed"})

    def _envelope(self, text: str) -> None:
        self._open({"type": "reasoning", "id": new_id("rs"), "summary": []})
        self._close({"encrypted_content": text})

    def _refusal(self, text: str) -> None:
        message = {"type": "message", "id": new_id("msg"), "role": "assistant", "status": "in_progress"}
        part = {"type": "refusal", "refusal": text}
        self._open({**message, "content": []})
        self._item_event("content_part.added", content_index=0, part={**part, "refusal": ""})
        self._item_event("refusal.delta", content_index=0, delta=text)
        self._item_event("refusal.done", content_index=0, refusal=text)
        self._item_event("content_part.done", content_index=0, part=part)
        self._close({"content": [part], "status": "completed"})

    def _end(self, reply: Message, meaning: str, is_native: bool) -> Json:
        if refusal := reply.provider_fields.get("refusal"):
            self._refusal(refusal)
        status = "incomplete" if meaning in _INCOMPLETE else "completed"
        self._close({"status": status} if self._open_kind == "message" else None)
        usage = openai_usage(reply, is_native, "input_tokens", "output_tokens")
        response = {
            **self._response(status),
            "output": self._items,
            "usage": usage,
            "tools": _functions_of(self.incoming.body),  # They are long, so only the last event has them.
        }
        if status == "incomplete":
            response["incomplete_details"] = {"reason": _INCOMPLETE[meaning]}
        self._event(status, response=response)
        self._pending.append(DONE)
        return response


def _failed_response_error(error_response: ErrorResponse) -> Json:
    """The error of a failed response, with a code that OpenAI's SDK knows.

    A context overflow keeps its code, because Codex acts on it.
    """
    if error_response.code == OVERFLOW_CODE:
        return error_response.error()
    code = _CODE_OF_STATUS.get(error_response.status, "server_error")
    return {**error_response.error(), "code": code}


def _settings_of(body: Json) -> Json:
    """The request's settings as a response repeats them, with a default for each that was left out."""
    settings = _SETTINGS | picked(body, _SETTINGS)
    text, reasoning = body.get("text") or {}, body.get("reasoning")
    format = text.get("format") or {"type": "text"}
    if format["type"] == "json_schema":
        defaults = {"name": "output", "description": None, "strict": False, "schema": None}
        format = defaults | _without_nulls(format)
    if isinstance(choice := settings["tool_choice"], dict) and choice.get("type") == "allowed_tools":
        settings["tool_choice"] = {"mode": "auto", **choice}
    return settings | {
        "text": {**_without_nulls(text), "format": format},
        "reasoning": {"effort": None, "summary": None, **reasoning} if reasoning else None,
        "tools": [],
        "store": False,
        "background": False,
    }


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _functions_of(body: Json) -> list[Json]:
    unset = dict.fromkeys(("description", "parameters", "strict"))
    return [unset | tool for tool in body.get("tools") or () if tool["type"] == "function"]
