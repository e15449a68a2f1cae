"""Anthropic's Messages, from the server's side."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from toolwire.core.conversation import (
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Request,
    Text,
    Thinking,
    ToolCall,
    to_json,
)
from toolwire.core.history.reading import read_history
from toolwire.core.history.tokens import estimate
from toolwire.core.protocols.messages import FIELDS_BESIDE_DELTA, FIELDS_IN_DELTA
from toolwire.core.tools import changed_tools, choice_dict, read_choice, read_tools
from toolwire.gateway.chat import SettingsShape
from toolwire.gateway.errors import ErrorResponse
from toolwire.gateway.incoming import (
    Incoming,
    Relayed,
    core_request,
    in_shape,
    is_envelope,
    open_envelope,
    picked,
)
from toolwire.gateway.writer import ReplyWriter, new_id, token_counts, usage_with

# Fields that only this protocol has. A server of another protocol is asked without them.
_OPTIONAL_FIELDS = (
    *("metadata", "thinking", "context_management", "service_tier", "cache_control", "speed", "safeguards"),
    *("inference_geo", "diagnostics", "billing_policy", "compaction", "server_timeout_minutes"),
    *("fallbacks", "fallback_credit_token"),
)
# A request with one of these is refused unless the server speaks this protocol.
_NEED_MESSAGES = ("container", "mcp_servers", "thread", "resumption", "prefill")
_CONSUMED_FIELDS = ("messages", "system", "stop_sequences", "output_format")
_STOP_REASONS = {
    "tool_call": "tool_use",
    "length": "max_tokens",
    "refusal": "refusal",
    "content_filter": "refusal",
}
# Claude Code starts its system prompt with this line, which differs each time and so defeats prefix caches.
_ATTRIBUTION = "x-anthropic-billing-header"


class _TurnShape(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class _ToolShape(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class _FormatShape(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputShape(Struct):
    format: _FormatShape | None = None


class _Shape(SettingsShape):
    messages: Annotated[list[_TurnShape], Meta(min_length=1)]
    system: str | list[dict[str, Any]] | None = None
    tools: list[_ToolShape] | None = None
    stop_sequences: list[str] | None = None
    output_config: _OutputShape | None = None
    output_format: _FormatShape | None = None


def read_messages(body: Json) -> Incoming:
    shape = in_shape(body, _Shape)
    messages = read_history(body["messages"])
    for message in messages:
        _open_envelopes(message)
    system = read_history([{"role": "system", "content": shape.system}]) if shape.system else []
    tools, choice = read_tools(body.get("tools")), shape.tool_choice
    # "adaptive" leaves it to the model, which is also what no setting does.
    thinking = {"enabled": True, "disabled": False}.get(str((shape.thinking or {}).get("type")))
    native_options = (*_OPTIONAL_FIELDS, *_NEED_MESSAGES, "output_config")
    native_only_fields = tuple(name for name in _NEED_MESSAGES if body.get(name))
    relayed = Relayed("messages", native_options, thinking, native_only_fields, _portable)
    request = core_request(body, _CONSUMED_FIELDS, [*system, *messages], tools, choice)
    if shape.stop_sequences:
        request.options["stop"] = shape.stop_sequences
    if isinstance(choice, dict) and choice.get("disable_parallel_tool_use"):
        request.options["parallel_tool_calls"] = False
    output_format = shape.output_format
    if not output_format and shape.output_config:
        output_format = shape.output_config.format
    if output_format:
        described = {"name": "output", "schema": output_format.schema}
        request.options["response_format"] = {"type": "json_schema", "json_schema": described}
    return Incoming("messages", request, relayed)


def _portable(request: Request) -> Request:
    """Remove what other protocols refuse: `cache_control`, Anthropic's blocks, the attribution line."""
    tools = [
        replace(tool, fields=picked(tool.fields, ["strict"])) if tool.fields else tool
        for tool in changed_tools(request)
        if tool.is_function
    ]
    read_choice(choice_dict(request.tool_choice), tools)  # Raises if the chosen tool has been removed.
    messages = [
        message
        for message in map(_portable_message, request.messages)
        if message.role != "system" or message.text
    ]
    return replace(request, messages=messages, tools=tools)


def _portable_message(message: Message) -> Message:
    """One message for `_portable`. Unless it is the user's, plain text blocks are joined into one string."""
    if not (message.as_list or message.provider_fields or message.role in ("assistant", "system")):
        return message
    parts = [_portable_part(part, message.role) for part in message.parts]
    as_list, fields = message.as_list, _without_cache_control(message.provider_fields)
    if message.role == "system":
        parts, fields = [part for part in parts if not isinstance(part, Opaque)], {}
    texts = [part.text for part in parts if isinstance(part, Text) and not part.fields]
    if message.role != "user" and as_list and len(texts) == len(parts):
        parts, as_list = [Text("\n".join(texts))], False
    message = replace(message, parts=parts, as_list=as_list, provider_fields=fields)
    if message.role == "system" and not as_list and message.text.startswith(_ATTRIBUTION):
        message.parts = [Text(message.text.partition("\n")[2])]
    return message


def _portable_part(part: Part, role: str) -> Part:
    if isinstance(part, Opaque) and role == "tool":
        return Text(to_json(part.value))
    if isinstance(part, (Text, Media)) and part.fields:
        return replace(part, fields=_without_cache_control(part.fields))
    return part


def _without_cache_control(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name != "cache_control"}


def _open_envelopes(message: Message) -> None:
    for part in list(message.parts):
        if isinstance(part, Thinking) and part.native and is_envelope(part.native.get("data")):
            message.parts.remove(part)
            message.origin = None
            open_envelope(message, part.native["data"])
            return


class MessagesWriter(ReplyWriter):
    def ping(self) -> None:
        self._start_message()
        self._emit({"type": "ping"})

    def fail(self, error_response: ErrorResponse) -> None:
        self._emit(error_response.document("messages"))

    def _start(self) -> None:
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": self.model}
        self._blocks: list[Json] = []
        self._open_kind = ""
        self._pieces: list[str] = []
        self._follows_thinking = False
        self._has_started_message = not self._is_streamed
        self._first_usage: Json = {}

    def _on_server_start(self, event: Json) -> None:
        self._first_usage = event["usage"]

    def _start_message(self) -> None:
        """Write the stream's first event, once. It waits for the first output, to report the input tokens."""
        if self._has_started_message:
            return
        self._has_started_message = True
        request = self.incoming.request
        usage = {**_anthropic_usage(self._reply), "output_tokens": 0} if self._reply else self._first_usage
        if not any(count for name, count in usage.items() if name.endswith("input_tokens")):
            usage = {"input_tokens": estimate(request.messages, request.tools), "output_tokens": 0}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        self._emit({"type": "message_start", "message": {**self._head, **empty, "usage": usage}})

    def _open(self, block: Json) -> None:
        self._start_message()
        self._close()
        self._emit({"type": "content_block_start", "index": len(self._blocks), "content_block": block})
        self._blocks.append(block)
        self._open_kind = block["type"]

    def _delta(self, kind: str, **fields: Any) -> None:
        delta = {"type": f"{kind}_delta", **fields}
        self._emit({"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta})

    def _close(self) -> None:
        if self._pieces:
            self._blocks[-1][self._open_kind] = "".join(self._pieces)
        if self._open_kind:
            self._emit({"type": "content_block_stop", "index": len(self._blocks) - 1})
        self._open_kind, self._pieces = "", []

    def _text(self, text: str, native: Json | None = None) -> None:
        if self._open_kind != "text" or native:
            self._open({"type": "text", "text": ""})
        self._pieces.append(text)
        self._delta("text", text=text)
        if native:
            for citation in native.get("citations", ()):
                self._delta("citations", citation=citation)
            self._blocks[-1].update(native)
            self._close()

    def _thinking(self, text: str) -> None:
        if self._open_kind != "thinking":
            self._open({"type": "thinking", "thinking": "", "signature": ""})
            # The core puts a blank line between blocks of thinking, and the signature does not cover it.
            text = text.removeprefix("\n\n") if self._follows_thinking else text
        self._follows_thinking = True
        self._pieces.append(text)
        self._delta("thinking", thinking=text)

    def _native(self, fields: Json, *, is_whole: bool) -> None:
        if not is_whole:
            return
        if fields["type"] == "text":  # The end of a block whose text has been written.
            if self._open_kind == "text":
                for citation in fields.get("citations", ()):
                    self._delta("citations", citation=citation)
            self._close()
        elif fields["type"] == "thinking":
            if self._open_kind != "thinking":
                self._open({"type": "thinking", "thinking": "", "signature": ""})
            self._blocks[-1]["signature"] = fields["signature"]
            self._delta("signature", signature=fields["signature"])
            self._close()
        else:
            self._write_block(fields)

    def _write_block(self, block: Json) -> None:
        self._open({**block, "input": {}} if "input" in block else block)
        if "input" in block:
            self._delta("input_json", partial_json=to_json(block["input"]))
        self._blocks[-1] = block
        self._close()

    def _call(self, call: ToolCall) -> None:
        self._write_block(
            {**call.provider_fields, "type": "tool_use", "id": call.id, "name": call.name, "input": call.args}
        )

    def _envelope(self, text: str) -> None:
        self._write_block({"type": "redacted_thinking", "data": text})

    def _end(self, reply: Message, meaning: str, is_native: bool) -> Json:
        if (refusal := reply.provider_fields.get("refusal")) and not is_native:
            self._text(str(refusal))
            meaning = "refusal"
        self._start_message()
        self._close()
        stop_reason = _STOP_REASONS.get(meaning, "end_turn")
        if is_native and reply.finish_reason in ("stop_sequence", "pause_turn", "compaction"):
            stop_reason = reply.finish_reason
        ending: Json = {"stop_reason": stop_reason, "stop_sequence": None}
        ending |= picked(reply.metadata, FIELDS_IN_DELTA)
        beside = {
            **picked(reply.metadata, FIELDS_BESIDE_DELTA),
            "usage": usage_with(reply, is_native, _anthropic_usage(reply)),
        }
        self._emit({"type": "message_delta", "delta": ending, **beside})
        self._emit({"type": "message_stop"})
        return {**self._head, "model": self.model, "content": self._blocks, **ending, **beside}


def _anthropic_usage(reply: Message) -> Json:
    """The usage in Anthropic's terms, in which `input_tokens` leaves out the cached ones."""
    tokens = token_counts(reply)
    return {
        "input_tokens": tokens.input - tokens.cache_read - tokens.cache_write,
        "output_tokens": tokens.output,
        "cache_read_input_tokens": tokens.cache_read,
        "cache_creation_input_tokens": tokens.cache_write,
    }
