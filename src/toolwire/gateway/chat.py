"""Chat completions, from the server's side."""

import time
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from toolwire.core.conversation import Json, Message, ToolCall
from toolwire.core.errors import UsageError
from toolwire.core.history.reading import read_history
from toolwire.core.tools import read_tools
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
from toolwire.gateway.writer import DONE, ReplyWriter, arguments_for_client, encode, new_id, openai_usage

# Fields that only this protocol has. A server of another protocol is asked without them.
_OPTIONAL_FIELDS = (
    "store",
    "metadata",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "safety_identifier",
    "n",
)
# A request with one of these is refused unless the server speaks this protocol.
_NEED_CHAT = ("audio", "modalities", "web_search_options")
_FINISH_REASONS = {"tool_call": "tool_calls", "length": "length", "content_filter": "content_filter"}
TokenCap = Annotated[int, Meta(ge=1)] | None


class FunctionShape(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _ToolShape(Struct):
    type: str = "function"
    function: FunctionShape | None = None


class _FormatShape(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}


class _TurnShape(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class SettingsShape(Struct, kw_only=True):
    """The fields that the three protocols share."""

    model: Annotated[str, Meta(max_length=512)] = ""
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: TokenCap = None
    parallel_tool_calls: bool | None = None
    tool_choice: str | dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None


class _Shape(SettingsShape):
    messages: Annotated[list[_TurnShape], Meta(min_length=1)]
    tools: list[_ToolShape] | None = None
    stream_options: dict[str, Any] | None = None
    max_completion_tokens: TokenCap = None
    response_format: _FormatShape | None = None
    stop: str | list[str] | None = None
    n: Literal[1] | None = None


def read_chat(body: Json) -> Incoming:
    shape = in_shape(body, _Shape)
    if body.get("functions") or any(tool.type == "custom" for tool in shape.tools or ()):
        raise UsageError(
            "`functions` and custom tools cannot be carried. Offer them in `tools`, as functions."
        )
    messages = read_history(body["messages"])
    for message in messages:
        _open_envelopes(message)
    tools = read_tools(body.get("tools"))
    native_only_fields = tuple(name for name in _NEED_CHAT if body.get(name) not in (None, ["text"]))
    relayed = Relayed("chat", (*_OPTIONAL_FIELDS, *_NEED_CHAT), native_only_fields=native_only_fields)
    request = core_request(body, ["messages"], messages, tools, shape.tool_choice)
    if shape.response_format and shape.response_format.type == "text":
        del request.options["response_format"]
    return Incoming(
        "chat", request, relayed, wants_usage=bool((shape.stream_options or {}).get("include_usage"))
    )


def _open_envelopes(message: Message) -> None:
    details = message.provider_fields.get("reasoning_details")
    if not isinstance(details, list):
        return
    for detail in details:
        if isinstance(detail, dict) and is_envelope(detail.get("data")):
            message.provider_fields.pop("reasoning_details", None)
            open_envelope(message, detail["data"])


class ChatWriter(ReplyWriter):
    def ping(self) -> None:
        self._pending.append(b": ping\n\n")

    def fail(self, error_response: ErrorResponse) -> None:
        self._emit({"error": {**error_response.error(), "status": error_response.status}})

    def _start(self) -> None:
        self._head = {
            "id": new_id("chatcmpl"),
            "object": "chat.completion.chunk",
            "created": int(time.time()),
        }
        self._text_pieces: dict[str, list[str]] = {"content": [], "reasoning_content": []}
        self._calls: list[Json] = []
        self._fields: Json = {}
        self._delta({"role": "assistant", "content": ""})
        # Text events differ only in their delta, so all that comes before it is encoded once.
        event = encode({**self._head, "model": self.model, "choices": []})
        self._event_prefix = b'data: %b{"index":0,"finish_reason":null,"delta":' % event.removesuffix(b"]}")

    def _delta(self, delta: Json, **choice: Any) -> None:
        choices = [{"index": 0, "delta": delta, "finish_reason": None, **choice}]
        self._emit({**self._head, "model": self.model, "choices": choices})

    def _write_text(self, field: str, text: str) -> None:
        if self._is_streamed:
            self._pending.append(b"%b%b}]}\n\n" % (self._event_prefix, encode({field: text})))
        else:
            self._text_pieces[field].append(text)

    def _text(self, text: str, native: Json | None = None) -> None:
        self._write_text("content", text)

    def _thinking(self, text: str) -> None:
        self._write_text("reasoning_content", text)

    def _native(self, fields: Json, *, is_whole: bool) -> None:
        """This protocol has no such parts."""

    def _call(self, call: ToolCall) -> None:
        function = {"name": call.name, "arguments": arguments_for_client(call)}
        self._calls.append({**call.provider_fields, "id": call.id, "type": "function", "function": function})
        self._delta({"tool_calls": [{**self._calls[-1], "index": len(self._calls) - 1}]})

    def _envelope(self, text: str) -> None:
        self._fields["reasoning_details"] = [{"type": "reasoning.encrypted", "index": 0, "data": text}]

    def _end(self, reply: Message, meaning: str, is_native: bool) -> Json:
        fields = {
            **(reply.provider_fields if is_native else picked(reply.provider_fields, ["refusal"])),
            **self._fields,
        }
        choice = {
            "finish_reason": _FINISH_REASONS.get(meaning, "stop"),
            **picked(reply.metadata, ["logprobs"]),
        }
        usage = openai_usage(reply, is_native, "prompt_tokens", "completion_tokens")
        totals = {**self._head, "model": self.model, "usage": usage}
        if fields:
            self._delta(fields)
        self._delta({}, **choice)
        if self.incoming.wants_usage:
            self._emit({**totals, "choices": []})
        self._pending.append(DONE)
        texts = {name: "".join(pieces) for name, pieces in self._text_pieces.items() if pieces}
        message = {**fields, "role": "assistant", "content": None, **texts}
        if self._calls:
            message["tool_calls"] = self._calls
        return {
            **totals,
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, **choice}],
        }
