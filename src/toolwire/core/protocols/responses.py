"""OpenAI's Responses. Nothing is stored at the server, so each request holds the whole history."""

from dataclasses import dataclass
from typing import Any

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
from toolwire.core.finish import ended_normally
from toolwire.core.history.content import DOCUMENT_DETAILS, other_fields, text_of
from toolwire.core.protocols.base import (
    Decoder,
    Protocol,
    ReportedError,
    arguments_text,
    as_text,
    call_id,
    read_usage,
    token_cap,
)
from toolwire.core.providers import Provider
from toolwire.core.tools import function_dict, tool_dict

_ENCRYPTED = "reasoning.encrypted_content"
_ITEM_OF_DELTA = {
    "response.output_text.delta": "message",
    "response.function_call_arguments.delta": "function_call",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_CALL_KEYS = ("type", "id", "call_id", "name", "arguments", "status")
# Calls of these types are for the client to run. `ToolNode` runs only functions, so they become invalid.
_UNRUNNABLE = (
    "custom_tool_call",
    "local_shell_call",
    "computer_call",
    "apply_patch_call",
    "mcp_approval_request",
)


def encode(request: Request, provider: Provider) -> Json:
    body = {"store": False, **request.options}
    if (cap := token_cap(body)) is not None:
        body["max_output_tokens"] = cap
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {"effort": effort, **body.get("reasoning", {})}
    text = {"verbosity": body.pop("verbosity")} if "verbosity" in body else {}
    if response_format := body.pop("response_format", None):
        text["format"] = {"type": response_format["type"], **response_format.get("json_schema", {})}
        if response_format["type"] == "json_schema":
            text["format"].setdefault("strict", False)
    if text:
        body["text"] = text | body.get("text", {})
    include = list(body.get("include", ()))
    if body.pop("logprobs", None):
        include.append("message.output_text.logprobs")
    if provider.thinking_words and not provider.unsigned_thinking:  # Models that do not think refuse it.
        include.append(_ENCRYPTED)
    if include:
        body["include"] = list(dict.fromkeys(include))
    body["input"] = encode_messages(request.messages, provider)
    if request.tools:
        body["tools"] = [_tool(tool) for tool in request.tools]
        if choice := request.tool_choice:
            body["tool_choice"] = {"type": "function", "name": choice.name} if choice.name else choice.mode
    else:
        body.pop("parallel_tool_calls", None)
    return body


def encode_messages(messages: list[Message], provider: Provider) -> list[Json]:
    items = []
    for message in messages:
        if message.role == "assistant":
            items += _assistant_items(message, provider)
        elif message.role == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message.call_id, "output": _content(message)}
            )
        else:
            role = "system" if message.role == "developer" and not provider.developer_role else message.role
            items.append({"role": role, "content": _content(message)})
    return items


def _assistant_items(message: Message, provider: Provider) -> list[Json]:
    thoughts = [part for part in message.parts if isinstance(part, Thinking)]
    # A server that stores nothing cannot find a reasoning item by its id alone, and then refuses the ids
    # of the items that followed it.
    keeps_ids = message.origin is not None and all(map(_is_self_contained, thoughts))
    items = [_reasoning(provider.reasoning_filler)] if provider.reasoning_filler and not thoughts else []
    for part in message.parts:
        if isinstance(part, ToolCall):
            extra_fields = dict(part.provider_fields) if message.origin else {}
            if (item_id := extra_fields.pop("item_id", None)) and keeps_ids:
                extra_fields["id"] = item_id
            arguments = arguments_text(part, message.position)
            items.append(
                {
                    **extra_fields,
                    "type": "function_call",
                    "call_id": part.id,
                    "name": part.name,
                    "arguments": arguments,
                }
            )
        elif isinstance(part, Text):
            items.append(_text_item(part, keeps_ids))
        elif isinstance(part, Opaque):
            items.append(part.value)
        elif isinstance(part, Thinking) and part.native and _is_self_contained(part):
            items.append(part.native)
        elif isinstance(part, Thinking) and part.text and provider.unsigned_thinking:
            items.append(_reasoning(part.text))
    return items


def _is_self_contained(thinking: Thinking) -> bool:
    return bool(
        thinking.native and (thinking.native.get("encrypted_content") or thinking.native.get("content"))
    )


def _reasoning(text: str) -> Json:
    return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}


def _text_item(text: Text, keeps_id: bool) -> Json:
    native_fields = dict(text.native or {})
    annotations, item_id = native_fields.pop("annotations", []), native_fields.pop("id", None)
    if not (item_id and keeps_id):
        return {**native_fields, "role": "assistant", "content": text.text}
    content = [{"type": "output_text", "text": text.text, "annotations": annotations}]
    return {
        **native_fields,
        "type": "message",
        "id": item_id,
        "role": "assistant",
        "status": "completed",
        "content": content,
    }


def _content(message: Message) -> str | list[Json]:
    return [_part(part) for part in message.parts] if message.as_list else message.text


def _part(part: Part) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text, **(part.fields or {})}
    if isinstance(part, Opaque):
        return part.value
    assert isinstance(part, Media)
    if part.written and part.written[0] == "responses":
        return part.written[1]
    if part.kind not in ("image", "file"):
        raise UsageError(f"The Responses protocol has no part for {part.kind}. Pass api='chat'.")
    if part.kind == "image":
        data = {"detail": "auto", **({"image_url": part.url} if part.url else {})}
        data |= {key: value for key, value in part.details.items() if key != "filename"}
    elif part.inline():
        details = {key: value for key, value in part.details.items() if key not in DOCUMENT_DETAILS}
        data = {"file_data": part.url, "filename": "file.pdf", **details}  # The server requires a name.
    else:
        data = {"file_url": part.url} if part.url else {"file_id": part.details["file_id"]}
    return {"type": f"input_{part.kind}", **data, **part.fields}


def _tool(tool: Tool) -> Json:
    if not tool.is_function:
        return tool_dict(tool)
    # Left out, `strict` is true here, and the server then makes each optional argument required.
    defaults = {"type": "function", "strict": False, "parameters": {"type": "object", "properties": {}}}
    return {**defaults, **(tool.marks or {}), **function_dict(tool)}


@dataclass(slots=True)
class _Item:
    """An output item that is arriving. `length` counts the text, reasoning or arguments passed on."""

    number: int
    index: Any
    fields: Json
    length: int = 0
    section: Any = None
    is_done: bool = False
    was_rewritten: bool = False


class ResponsesDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self.ending.origin, self.ending.signals_finish = Origin("responses"), True
        self._items: list[_Item] = []
        self._known: dict[tuple[str, Any], _Item] = {}
        self._has_thought = False

    def decode(self, event: Json) -> list[Delta]:
        kind = event.get("type")
        if item_kind := _ITEM_OF_DELTA.get(kind or ""):
            return self._add(item_kind, event)
        if kind == "response.output_item.added":
            return self._open(event.get("output_index"), event["item"])[1]
        if kind == "response.output_item.done":
            return self._close(event.get("output_index"), event["item"])
        if kind == "response.function_call_arguments.done":
            item = self._find("function_call", event.get("output_index"), event.get("item_id"))
            return self._all_arguments(item, event.get("arguments")) if item else []
        if kind == "error" or event.get("error"):
            raise ReportedError(event.get("error") or event)
        if kind in _LAST_EVENTS or "output" in event:
            response = event.get("response") or event
            return self._finish({**response, "status": response.get("status") or _status_of(kind)})
        if isinstance(event.get("response"), dict):
            self._note(event["response"])
        # The server's own tools also send what they write, such as a program or a picture.
        written = event.get("delta") or event.get("partial_image_b64")
        return [KeptSize(len(written))] if written and isinstance(written, str) else []

    def end(self, saw_done: bool) -> list[Delta]:
        deltas: list[Delta] = []
        for item in self._items:
            kind, fields = item.fields["type"], item.fields
            if kind == "function_call" or kind in _UNRUNNABLE:
                deltas.append(CallEnd(item.number, problem=self._why_unusable(item)))
                entry: Json = {"type": "call", "index": item.number}
            elif kind == "message":
                entry = {"type": "text", "length": item.length, "native": self._text_fields(fields)}
            elif kind == "reasoning":
                entry = {
                    "type": "thinking",
                    "length": item.length,
                    **({"native": fields} if item.is_done else {}),
                }
            elif item.is_done:
                entry = {"type": "opaque", "native": fields}
            else:
                continue
            self.ending.layout.append(entry)
        return [*deltas, self.ending]

    def _why_unusable(self, item: _Item) -> str:
        if item.fields["type"] in _UNRUNNABLE:
            return f"it is a {item.fields['type']}, and only function calls can run"
        if item.fields.get("status") == "incomplete":
            return "the server marked the call as incomplete"
        if not (item.is_done or item.length):
            return "the call is cut off before its arguments"
        # Some servers close the brackets of a truncated call in its last event.
        is_last = item is self._items[-1] and not ended_normally(self.ending.finish_reason)
        return "the call is cut off" if is_last and item.was_rewritten else ""

    def _text_fields(self, message: Json) -> Json:
        fields = {key: message[key] for key in ("id", "phase") if message.get(key)}
        for part in message.get("content") or ():
            if isinstance(part, dict) and part.get("annotations"):
                fields.setdefault("annotations", []).extend(part["annotations"])
                self.ending.metadata.setdefault("citations", []).extend(part["annotations"])
            if isinstance(part, dict) and part.get("logprobs"):
                self.ending.metadata.setdefault("logprobs", {"content": []})["content"].extend(
                    part["logprobs"]
                )
        return fields

    def _note(self, response: Json) -> None:
        self.ending.has_completion = True
        self.ending.id = str(response.get("id") or self.ending.id)
        self.ending.model = str(response.get("model") or self.ending.model)

    def _finish(self, response: Json) -> list[Delta]:
        self._note(response)
        status, self.is_over = as_text(response["status"]), True
        if response.get("error") or status in ("failed", "cancelled"):
            raise ReportedError(response.get("error") or f"the response has the status {status!r}")
        if status not in ("queued", "in_progress"):
            self.ending.finish_reason = (
                as_text((response.get("incomplete_details") or {}).get("reason")) or status
            )
        read_usage(self.ending, response.get("usage") or {})
        if response.get("service_tier"):
            self.ending.metadata["service_tier"] = response["service_tier"]
        # The output repeats the stream's items, often under other ids, so they are matched by their order.
        streamed: dict[str, list[_Item]] = {}
        for item in reversed(self._items):
            streamed.setdefault(item.fields["type"], []).append(item)
        deltas = []
        for index, fields in enumerate(response.get("output") or ()):
            if not (same_kind := streamed.get(fields["type"])):
                item, opening = self._open(index, {**fields, "arguments": ""})
                deltas += opening + self._complete(item, fields)
            elif not (item := same_kind.pop()).is_done and _is_same_call(item, fields):
                deltas += self._complete(item, fields)
            elif fields.get("encrypted_content") and not item.fields.get("encrypted_content"):
                item.fields = fields
        return deltas

    def _find(self, kind: str, index: Any, item_id: Any) -> _Item | None:
        """The output item that an event belongs to, found by its id or its index.

        Neither is reliable alone: servers omit one, give two items one index, or change the id in each event.
        """
        by_id = self._known.get((kind, item_id)) if item_id else None
        if by_id and by_id.index == index:
            return by_id
        by_index = self._known.get((kind, index))
        return (by_id or by_index) if index is None else (by_index or by_id)

    def _open(self, index: Any, fields: Json) -> tuple[_Item, list[Delta]]:
        self.ending.has_completion = True
        kind, item = as_text(fields["type"]), _Item(len(self._items), index, fields)
        self._items.append(item)
        self._known[kind, index] = self._known[kind, fields.get("id") or index] = item
        deltas: list[Delta] = [KeptSize(len(kind))]
        if kind in ("reasoning", "message"):
            deltas.append(NativePart(fields, is_whole=False))
        if kind == "function_call" or kind in _UNRUNNABLE:
            arguments = as_text(fields.get("arguments")) if kind == "function_call" else "{}"
            item.length = len(arguments)
            name = as_text(fields.get("name")) or ("" if kind == "function_call" else kind)
            deltas.append(CallPiece(item.number, arguments, call_id(fields.get("call_id")), name, True))
        return item, deltas

    def _add(self, kind: str, event: Json) -> list[Delta]:
        index, item_id, text = event.get("output_index"), event.get("item_id"), as_text(event.get("delta"))
        if not text:
            return []
        item = self._find(kind, index, item_id)
        if item is None:
            return self._open(index, {"type": kind, "id": item_id})[1] + self._add(kind, event)
        if kind == "reasoning":
            return self._think(item, text, (event["type"], event.get("summary_index")))
        item.length += len(text)
        return [TextPiece(text) if kind == "message" else CallPiece(item.number, text)]

    def _think(self, item: _Item, text: str, section: Any) -> list[Delta]:
        if self._has_thought and section != item.section:
            text = f"\n\n{text}"
        item.length, item.section, self._has_thought = item.length + len(text), section, True
        return [ThinkingPiece(text)]

    def _close(self, index: Any, fields: Json) -> list[Delta]:
        item = self._find(fields["type"], index, fields.get("id"))
        if item and item.is_done and item.fields == fields:
            return []
        if item and not item.is_done and _is_same_call(item, fields):
            return self._complete(item, fields)
        item, opening = self._open(index, {**fields, "arguments": ""})
        return opening + self._complete(item, fields)

    def _complete(self, item: _Item, fields: Json) -> list[Delta]:
        """What the finished item holds beyond its deltas. A reply that is not streamed has no deltas."""
        had_name, kind = item.fields.get("name"), fields["type"]
        item.fields, item.is_done = fields, True
        deltas: list[Delta] = []
        if kind == "function_call":
            extra_fields = other_fields(fields, _CALL_KEYS)
            if fields.get("id"):
                extra_fields["item_id"] = fields["id"]
            name = given = ""
            if not had_name:
                name, given = as_text(fields.get("name")), call_id(fields.get("call_id"))
            return [
                CallPiece(item.number, "", given, name, False, extra_fields),
                *self._all_arguments(item, fields.get("arguments")),
            ]
        if kind == "message":
            content = fields.get("content") or []
            refusals = [part for part in content if isinstance(part, dict) and part.get("type") == "refusal"]
            deltas += [FieldPiece("refusal", as_text(part.get("refusal")) or "Refused.") for part in refusals]
            if rest := text_of(content)[item.length :]:
                item.length += len(rest)
                deltas.append(TextPiece(rest))
            if cited := [
                a for part in content if isinstance(part, dict) for a in part.get("annotations") or ()
            ]:
                deltas.append(NativePart({"type": "annotations", "annotations": cited}))
            return [*deltas, KeptSize(len(repr(fields)) - item.length)]
        if kind == "reasoning" and not item.length:
            for section, part in enumerate(fields.get("content") or fields.get("summary") or ()):
                if text := text_of([part]):
                    deltas += self._think(item, text, section)
        if kind not in _UNRUNNABLE:
            deltas.append(NativePart(fields))
        return [*deltas, KeptSize(len(repr(fields)))]

    def _all_arguments(self, item: _Item, given: Any) -> list[Delta]:
        if not given:
            return []
        arguments = given if isinstance(given, str) else to_json(given)
        streamed, item.length = item.length, len(arguments)
        item.was_rewritten |= not isinstance(given, str) or streamed not in (0, len(arguments))
        return [CallEnd(item.number, arguments) if streamed else CallPiece(item.number, arguments)]


def _is_same_call(item: _Item, fields: Json) -> bool:
    return all(
        not (item.fields.get(key) and fields.get(key)) or item.fields[key] == fields[key]
        for key in ("name", "call_id")
    )


def _status_of(event_type: str | None) -> str:
    return "completed" if event_type in (None, "response.done") else str(event_type).removeprefix("response.")


def _starts(event: Json) -> bool:
    is_document = event.get("object") == "response" or (
        isinstance(event.get("output"), list) and "status" in event
    )
    return is_document or str(event.get("type")).startswith("response.")


RESPONSES = Protocol(
    "responses",
    "/responses",
    encode,
    ResponsesDecoder,
    _starts,
    uncarried=("seed", "stop", "frequency_penalty", "presence_penalty", "logit_bias"),
    media_kinds=("image", "file"),
    rules=lambda _: {"least_tokens": 16},
    missing_statuses=(404, 405),
)
