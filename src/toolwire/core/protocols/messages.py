"""Anthropic's Messages."""

from base64 import b64decode
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from typing import Any

from toolwire.core.arguments import Unreadable, read_value
from toolwire.core.conversation import (
    Json,
    Media,
    Message,
    Opaque,
    Origin,
    Part,
    Request,
    Text,
    Thinking,
    Tool,
    ToolCall,
    to_json,
)
from toolwire.core.deltas import (
    CallEnd,
    CallPiece,
    Delta,
    FieldPiece,
    KeptSize,
    NativePart,
    TextPiece,
    ThinkingPiece,
)
from toolwire.core.errors import UsageError
from toolwire.core.finish import ended_normally, finish_meaning
from toolwire.core.history.content import DOCUMENT_DETAILS, other_fields
from toolwire.core.protocols.base import (
    Decoder,
    Protocol,
    ReportedError,
    as_text,
    call_id,
    read_usage,
    token_cap,
)
from toolwire.core.providers import PROVIDERS, Provider
from toolwire.core.providers.catalog import closed_maker_at
from toolwire.core.providers.profiles import profile_of
from toolwire.core.providers.schemas import closed_schema
from toolwire.core.tools import function_dict, tool_dict

# The protocol requires `max_tokens`. A model whose maximum is not known gets this, plus its thinking budget.
_DEFAULT_MAX_TOKENS = 8192
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_EVENTS = frozenset(
    {"message_start", "message_delta", "message_stop"}
    | {"content_block_start", "content_block_delta", "content_block_stop"}
)
_CALL_KEYS = ("type", "id", "name", "input")
# Fields that describe the whole reply. The `message_delta` event has them in its `delta`, or beside it.
FIELDS_IN_DELTA = ("stop_sequence", "stop_details", "container", "safeguard_results")
FIELDS_BESIDE_DELTA = ("context_management", "diagnostics", "input_transformations")
_JSON_MODE = "Answer with one JSON object, and nothing else."


def encode(request: Request, provider: Provider) -> Json:
    body = dict(request.options)
    cap = token_cap(body)
    budget = (body.get("thinking") or {}).get("budget_tokens", 0)
    body["max_tokens"] = _default_cap(request.model, provider, budget) if cap is None else cap
    if stop := body.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if user := body.pop("user", None):
        body["metadata"] = {"user_id": user, **body.get("metadata", {})}
    output: Json = {}
    response_format = body.pop("response_format", None) or {}
    if (effort := body.pop("reasoning_effort", None)) == "none":
        body.setdefault("thinking", {"type": "disabled"})
    elif effort:
        output["effort"] = "low" if effort == "minimal" else effort
    if response_format.get("type") == "json_schema":
        output["format"] = {
            "type": "json_schema",
            "schema": closed_schema(response_format["json_schema"].get("schema") or {}),
        }
    if output:
        body["output_config"] = output | body.get("output_config", {})
    system = [part for message in takewhile(_is_system, request.messages) for part in message.parts]
    if response_format.get("type") == "json_object":
        system.append(Text(_JSON_MODE))
    if blocks := _blocks(system):
        body["system"] = _plain(blocks)
    body["messages"] = encode_messages(request.messages, provider)
    one_call = {"disable_parallel_tool_use": True} if body.pop("parallel_tool_calls", None) is False else {}
    if request.tools:
        body["tools"] = [_tool(tool) for tool in request.tools]
        mode, name = request.tool_choice or ("auto", None)
        if name:
            body["tool_choice"] = {"type": "tool", "name": name, **one_call}
        elif request.tool_choice or one_call:
            body["tool_choice"] = {"type": _CHOICES[mode], **({} if mode == "none" else one_call)}
    return body


def _default_cap(model: str, provider: Provider, thinking_budget: int) -> int:
    """The `max_tokens` to send when the caller set none.

    Claude gets its maximum. Other models get a modest value, because their servers refuse a cap that leaves
    no room in the context for the prompt.
    """
    highest = provider.most_tokens
    if closed_maker_at(provider, model) == "anthropic":
        listed = profile_of(PROVIDERS["anthropic"], model.rpartition("/")[2])
        if highest := highest or listed.get("max_output_tokens"):
            return highest
    usual = _DEFAULT_MAX_TOKENS + thinking_budget
    return min(usual, highest or usual)


def encode_messages(messages: list[Message], provider: Provider) -> list[Json]:
    """Alternating user and assistant messages. Tool results become blocks of a user message."""
    turns: list[Json] = []
    for message in dropwhile(_is_system, messages):
        if message.role == "assistant":
            role, blocks = "assistant", assistant_blocks(message, provider)
        elif message.role == "tool":
            role, blocks = "user", [_result(message)]
        else:
            role, blocks = "system" if _is_system(message) else "user", _blocks(message.parts)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif role == "system":
            turns.append({**message.provider_fields, "role": role, "content": blocks})
        elif blocks or role == "user":
            turns.append({"role": role, "content": blocks})
    if (
        turns and turns[0]["role"] != "user"
    ):  # The first turn has to be the user's, and trimming may have cut it.
        turns.insert(0, {"role": "user", "content": []})
    for turn in turns:
        if turn["role"] == "user":
            turn["content"] = _plain(turn["content"]) or "(no text)"
    return turns


def assistant_blocks(message: Message, provider: Provider) -> list[Json]:
    blocks: list[Json] = []
    if provider.reasoning_filler is not None and not any(isinstance(p, Thinking) for p in message.parts):
        blocks.append({"type": "thinking", "thinking": provider.reasoning_filler, "signature": ""})
    for part in message.parts:
        if isinstance(part, ToolCall):
            extra_fields = part.provider_fields if message.origin else {}
            blocks.append(
                {**extra_fields, "type": "tool_use", "id": part.id, "name": part.name, "input": part.args}
            )
        elif not isinstance(part, Thinking):
            blocks += _blocks([part])
        elif part.native:
            blocks.append(part.native)
        elif part.text and provider.unsigned_thinking:
            blocks.append({"type": "thinking", "thinking": part.text, "signature": ""})
    return blocks


def _is_system(message: Message) -> bool:
    return message.role in ("system", "developer")


def _plain(blocks: list[Json]) -> str | list[Json]:
    is_text = len(blocks) == 1 and blocks[0].keys() == {"type", "text"}
    return blocks[0]["text"] if is_text else blocks


def _blocks(parts: list[Part]) -> list[Json]:
    blocks = []
    for part in parts:
        if isinstance(part, Text) and part.text.strip():  # The server refuses a blank text block.
            blocks.append({"type": "text", "text": part.text, **(part.native or {}), **(part.fields or {})})
        elif isinstance(part, Media):
            blocks.append(_media(part))
        elif isinstance(part, Opaque):
            blocks.append(part.value)
    return blocks


def _media(media: Media) -> Json:
    if media.written and media.written[0] == "messages":
        return media.written[1]
    if media.kind not in ("image", "file"):
        raise UsageError(f"The Messages protocol has no part for {media.kind}.")
    if (inline := media.inline()) and inline[0].startswith("text/"):  # The server takes only a PDF as base64.
        source = {"type": "text", "media_type": "text/plain", "data": _decoded_text(inline[1])}
    elif inline:
        source = {"type": "base64", "media_type": inline[0], "data": inline[1]}
    elif media.url:
        source = {"type": "url", "url": media.url}
    else:
        source = {"type": "file", "file_id": media.details["file_id"]}
    if media.kind == "image":
        return {"type": "image", "source": source, **media.fields}
    described = {key: media.details[key] for key in DOCUMENT_DETAILS if key in media.details}
    return {"type": "document", "source": source, **described, **media.fields}


def _result(message: Message) -> Json:
    block: Json = {
        "type": "tool_result",
        "tool_use_id": message.call_id,
        "content": _plain(_blocks(message.parts)) or "",
    }
    if message.is_error:
        block["is_error"] = True
        block["content"] = block["content"] or "The tool failed."  # The server refuses an empty error.
    if mark := message.provider_fields.get("cache_control"):
        block["cache_control"] = mark
    return block


def _tool(tool: Tool) -> Json:
    if not tool.is_function:
        return tool_dict(tool)
    flat = {**(tool.marks or {}), **function_dict(tool)}
    schema = flat.pop("parameters", None) or {"type": "object", "properties": {}}
    return {**{key: flat[key] for key in flat if flat[key] is not None}, "input_schema": schema}


def _decoded_text(data: str) -> str:
    try:
        return b64decode(data).decode("utf-8-sig")
    except ValueError:
        raise UsageError("A text file in a message is not base64 of UTF-8.") from None


@dataclass(slots=True)
class _Block:
    """A content block that is arriving. `pieces` are its thinking, or its input as JSON."""

    number: int
    fields: Json
    pieces: list[str] = field(default_factory=list)
    signature: list[str] = field(default_factory=list)
    citations: list[Json] = field(default_factory=list)
    length: int = 0
    is_closed: bool = False


class MessagesDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self.ending.origin, self.ending.signals_finish = Origin("messages"), True
        self._blocks: list[_Block] = []
        self._by_index: dict[Any, _Block] = {}
        self._usage: Json = {}
        self._refusal = "The model declined to answer."
        self._has_thought = False

    def decode(self, event: Json) -> list[Delta]:
        kind = event.get("type")
        if kind == "content_block_delta":
            return self._add(event.get("index"), event["delta"])
        if kind == "content_block_start":
            return self._open(event.get("index"), event["content_block"])
        if kind == "error" or event.get("error"):
            raise ReportedError(event.get("error") or event)
        if kind == "content_block_stop" and (block := self._by_index.get(event.get("index"))):
            return _close(block)
        if kind == "message_delta":
            self._note({**event, **(event.get("delta") or {})})
        elif kind == "message_start":
            deltas = self._message(event["message"])
            return [NativePart({"type": kind, "usage": dict(self._usage)}), *deltas]
        elif kind in ("message", "message_stop"):
            deltas = self._message(event) if kind == "message" else []
            # A stream that stops inside a block, with no reason, was truncated on its way.
            if self.ending.finish_reason is None and all(block.is_closed for block in self._blocks):
                self.ending.finish_reason = "end_turn"
            self.is_over = True
            return deltas
        return []

    def end(self, saw_done: bool) -> list[Delta]:
        ending, deltas = self.ending, []
        for block in self._blocks:
            if block.fields["type"] == "tool_use":
                deltas += self._end_call(block)
            if entry := _layout_entry(block):
                ending.layout.append(entry)
        if citations := [citation for block in self._blocks for citation in block.citations]:
            ending.metadata["citations"] = citations
        if ending.finish_reason == "refusal":
            deltas.append(FieldPiece("refusal", self._refusal))
        # Here `input_tokens` leaves out the cached ones, and LangChain's includes them.
        cached = (self._usage.get(f"cache_{kind}_input_tokens") for kind in ("read", "creation"))
        read_usage(ending, self._usage, sum(count for count in cached if isinstance(count, int)))
        return [*deltas, ending]

    def _end_call(self, block: _Block) -> list[Delta]:
        if block.length:
            return []
        # The arguments came as an object, not as text. A server also makes one out of a truncated call, so
        # only the finish reason shows whether the last call is whole.
        given, is_last = block.fields.get("input"), block is self._blocks[-1]
        is_whole = block.is_closed and (ended_normally(self.ending.finish_reason) or not is_last)
        arguments = given if isinstance(given, str) else to_json(given) if given else ""
        return [CallEnd(block.number, arguments, "" if is_whole else "the call is cut off")]

    def _message(self, message: Json) -> list[Delta]:
        self.ending.has_completion = True
        self.ending.id, self.ending.model = str(message.get("id") or ""), str(message.get("model") or "")
        self._note(message)
        deltas = []
        for index, block in enumerate(message.get("content") or ()):
            deltas += self._open(index, block)
            deltas += _close(self._blocks[-1])
        return deltas

    def _note(self, fields: Json) -> None:
        self._usage |= {
            name: count for name, count in (fields.get("usage") or {}).items() if count is not None
        }
        if reason := as_text(fields.get("stop_reason")):
            if finish_meaning(reason) == "error":
                raise ReportedError(f"the server stopped with stop_reason {reason!r}")
            if ended_normally(self.ending.finish_reason or "stop"):
                self.ending.finish_reason = reason
        self._refusal = as_text((fields.get("stop_details") or {}).get("explanation")) or self._refusal
        for name in (*FIELDS_IN_DELTA, *FIELDS_BESIDE_DELTA):
            if fields.get(name):
                self.ending.metadata[name] = fields[name]

    def _open(self, index: Any, fields: Json) -> list[Delta]:
        self.ending.has_completion = True
        block = self._by_index[index] = _Block(len(self._blocks), fields)
        self._blocks.append(block)
        kind = as_text(fields["type"])
        deltas: list[Delta] = [KeptSize(len(repr({**fields, "text": "", "thinking": ""})))]
        if kind == "tool_use":
            given_id, name = call_id(fields.get("id")), as_text(fields.get("name"))
            deltas.append(CallPiece(block.number, "", given_id, name, True, other_fields(fields, _CALL_KEYS)))
        elif kind in ("text", "thinking"):
            block.citations += fields.get("citations") or ()
            if kind == "text" and block.number and self._blocks[-2].fields["type"] == "text":
                deltas.append(
                    NativePart({"type": "text"})
                )  # Keeps two text blocks apart, each with its citations.
            deltas += self._add(index, {"type": f"{kind}_delta", kind: fields.get(kind)})
        return deltas

    def _add(self, index: Any, delta: Json) -> list[Delta]:
        kind, block = delta.get("type"), self._by_index.get(index)
        if kind in ("text_delta", "thinking_delta") and (
            block is None or f"{block.fields['type']}_delta" != kind
        ):
            # Some servers leave out a block's start, or give two blocks one index.
            return self._open(index, {"type": kind.removesuffix("_delta")}) + self._add(index, delta)
        if block is None:
            raise TypeError(f"a {kind} comes for block {index!r}, which has not started")
        if kind == "input_json_delta":
            text = as_text(delta.get("partial_json"))
            block.length += len(text)
            if block.fields["type"] == "tool_use":
                return [CallPiece(block.number, text)] if text else []
            block.pieces.append(text)
        elif kind == "text_delta":
            text = as_text(delta.get("text"))
            block.length += len(text)
            return [TextPiece(text)] if text else []
        elif kind == "thinking_delta":
            if not (text := as_text(delta.get("thinking"))):
                return []
            block.pieces.append(text)
            text = f"\n\n{text}" if self._has_thought and not block.length else text
            block.length, self._has_thought = block.length + len(text), True
            return [ThinkingPiece(text)]
        elif kind == "signature_delta":
            text = as_text(delta.get("signature"))
            block.signature.append(text)
        elif kind == "citations_delta":
            block.citations.append(delta["citation"])
            text = repr(delta)
        else:  # Such as a compaction's summary, which sets fields of its block.
            changed = {key: value for key, value in delta.items() if key != "type" and value}
            block.fields = {**block.fields, **changed}
            text = repr(changed) if changed else ""
        return [KeptSize(len(text))] if text else []


def _close(block: _Block) -> list[Delta]:
    if block.is_closed:
        return []
    block.is_closed = True
    native = (_layout_entry(block) or {}).get("native")
    return [NativePart({"type": block.fields["type"], **native})] if native else []


def _layout_entry(block: _Block) -> Json | None:
    """None for a block that the server would refuse to get back, because it is unfinished."""
    fields, kind = block.fields, block.fields["type"]
    if kind == "tool_use":
        return {"type": "call", "index": block.number}
    if kind == "text":
        cited = {"native": {"citations": block.citations}} if block.citations else {}
        return {"type": "text", "length": block.length, **cited}
    if kind == "redacted_thinking":
        return {"type": "thinking", "length": 0, "native": fields}
    if kind == "thinking":
        signature = "".join(block.signature) or fields.get("signature") or ""
        native = {**fields, "thinking": "".join(block.pieces), "signature": signature}
        # A server that signs nothing still wants its finished blocks back.
        keeps = signature or (block.is_closed and block.length)
        return {"type": "thinking", "length": block.length, **({"native": native} if keeps else {})}
    try:
        given = {"input": read_value("".join(block.pieces))[0]} if block.length else {}
    except Unreadable:
        return None
    return {"type": "opaque", "native": {**fields, **given}} if block.is_closed else None


def _starts(event: Json) -> bool:
    kind = event.get("type")
    if kind == "message":  # An item of Responses has this type too.
        return isinstance(event.get("content"), list) and ("stop_reason" in event or "status" not in event)
    return isinstance(kind, str) and kind in _EVENTS


def _rules(provider: Provider) -> Json:
    keeps_ids = provider.id_rule == "nine" or (provider.id_rule == "kimi" and provider.self_hosted)
    return {
        "system_rule": "after_user" if provider.system_rule == "after_user" else "first",
        "text_parts": "anywhere",
        "id_rule": provider.id_rule if keeps_ids else "short",
        "media_in_results": provider.media_in_results or not provider.self_hosted,
    }


MESSAGES = Protocol(
    "messages",
    "/messages",
    encode,
    MessagesDecoder,
    _starts,
    uncarried=("seed", "frequency_penalty", "presence_penalty", "logprobs", "top_logprobs", "logit_bias"),
    media_kinds=("image", "file"),
    rules=_rules,
    headers={"anthropic-version": "2023-06-01"},
    key_header="x-api-key",
)
