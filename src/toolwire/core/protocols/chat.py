"""OpenAI's chat completions."""

from collections.abc import Mapping
from typing import Any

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
from toolwire.core.deltas import CallEnd, CallPiece, Delta, FieldPiece, KeptSize, TextPiece, ThinkingPiece
from toolwire.core.errors import UsageError
from toolwire.core.finish import ended_normally, finish_meaning, was_truncated
from toolwire.core.history.content import (
    CALL_TYPES,
    DOCUMENT_DETAILS,
    detail_text,
    other_fields,
    read_part,
    text_of,
    with_thinking_part,
)
from toolwire.core.history.reading import read_history
from toolwire.core.history.repair import Report, repair_history, unreported
from toolwire.core.protocols.base import (
    Decoder,
    Protocol,
    ReportedError,
    arguments_text,
    call_id,
    for_protocol,
    read_usage,
    token_cap,
)
from toolwire.core.providers import UNKNOWN, Provider
from toolwire.core.tools import choice_dict, tool_dict

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_COMMON_KEYS = frozenset({"role", "content", "tool_calls"})
_DELTA_KEYS = _COMMON_KEYS | {*_REASONING_FIELDS, "function_call", "finish_reason"}
_READ_KEYS = _DELTA_KEYS | {"index", "usage"}
_OTHER_ARGUMENT_KEYS = ("args", "parameters", "input")
_ENTRY_KEYS = frozenset({"index", "id", "type", "function", "name", "arguments", *_OTHER_ARGUMENT_KEYS})
_PLAIN_CHUNK_KEYS = frozenset(
    {"id", "object", "created", "model", "choices", "system_fingerprint", "service_tier", "obfuscation"}
)
_METADATA = ("citations", "search_results", "provider", "system_fingerprint", "service_tier")
_AUDIO_FORMATS = {"mpeg": "mp3", "x-wav": "wav"}
# Where a function finds signed reasoning of another protocol. These are LiteLLM's names.
_SIGNED_FIELDS = {"messages": "thinking_blocks", "responses": "reasoning_items"}
IN_CONTENT = "blocks"
"""The `reasoning_field` of a reply whose signed parts came as LangChain's content blocks."""


def to_openai(
    messages: Any, provider: str | Provider | None = None, *, on_repair: Report | None = None
) -> list[Json]:
    """Dicts fit to send, from any mix of dicts, tuples and messages. The input is not changed.

    What a provider would refuse is repaired, the same way every time: each call gets one result
    directly behind it, ids are made distinct and well-shaped, and an invalid call is replayed
    as valid JSON and answered with its reason.

    Args:
        messages: The history.
        provider: Whose rules to follow. Without one, reasoning and other fields go back as they came.
        on_repair: Called with each `Repair`.

    Raises:
        HistoryError: A message cannot be read.
    """
    rules = for_protocol(Provider.named(provider) if isinstance(provider, str) else provider or UNKNOWN, CHAT)
    return encode_messages(repair_history(read_history(messages), rules, on_repair or unreported), rules)


def encode(request: Request, provider: Provider) -> Json:
    body = dict(request.options)
    if (cap := token_cap(body)) is not None:
        body[provider.token_cap_field] = cap
    body["messages"] = encode_messages(request.messages, provider)
    if body.get("stream") and provider.ask_for_usage:
        body.setdefault("stream_options", {"include_usage": True})
    if request.tools:
        body["tools"] = list(map(tool_dict, request.tools))
        if request.tool_choice:
            body["tool_choice"] = choice_dict(request.tool_choice)
    else:
        body.pop("parallel_tool_calls", None)  # Servers refuse it in a request without tools.
    return body


def encode_messages(messages: list[Message], provider: Provider) -> list[Json]:
    turns = []
    for message in messages:
        role, parts = message.role, message.parts
        only = parts[0] if len(parts) == 1 and not message.as_list else None
        text = only.text if type(only) is Text and not only.fields else None
        turn: Json = {"role": role, "content": _content(message) if text is None else text}
        if role == "developer" and not provider.developer_role:
            turn["role"] = "system"
        if message.provider_fields:
            turn = {**_accepted(message.provider_fields, provider), **turn}
        if role == "tool":
            turn["tool_call_id"] = message.call_id
        elif message.name and (provider.message_names or role == "function"):
            turn["name"] = message.name
        if role == "assistant" and (text is None or provider.reasoning_filler is not None):
            _add_calls_and_reasoning(turn, message, provider)
        turns.append(turn)
    return turns


def _content(message: Message) -> str | list[Json]:
    """All of a message but its calls and its reasoning."""
    parts = message.parts
    kinds = (Text, Media) if message.origin else (Text, Media, Opaque)
    if not (shown := [part for part in parts if type(part) in kinds]):
        return [] if message.as_list else ""
    texts = [part.text for part in shown if isinstance(part, Text) and not part.fields]
    return (
        "".join(texts) if len(texts) == len(shown) and not message.as_list else list(map(encode_part, shown))
    )


def encode_part(part: Part) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text, **(part.fields or {})}
    if isinstance(part, Opaque):
        return part.value
    assert isinstance(part, Media)
    if part.written and part.written[0] == "chat":
        return part.written[1]
    inline = part.inline()
    details = {key: value for key, value in part.details.items() if key not in DOCUMENT_DETAILS}
    if part.kind == "audio" and inline:
        subtype = inline[0].rpartition("/")[2]
        kind, value = "input_audio", {"data": inline[1], "format": _AUDIO_FORMATS.get(subtype, subtype)}
    elif not part.url or (part.kind == "file" and inline):
        data = {"file_data": part.url} if part.url else {}
        kind, value = "file", {**data, **{key: details[key] for key in details if key != "detail"}}
    else:
        kind, value = (
            f"{part.kind}_url",
            {"url": part.url, **{k: details[k] for k in details if k == "detail"}},
        )
    return {"type": kind, kind: value, **part.fields}


def _add_calls_and_reasoning(turn: Json, message: Message, provider: Provider) -> None:
    calls, reasoning = [], ""
    for part in message.parts:
        if isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": arguments_text(part, message.position)}
            extra_fields = _accepted(part.provider_fields, provider) if part.provider_fields else {}
            calls.append({**extra_fields, "id": part.id, "type": "function", "function": function})
        elif type(part) is Thinking:
            reasoning += part.text
    if calls:
        turn["content"], turn["tool_calls"] = turn["content"] or provider.empty_content, calls
        if filler := provider.signature_filler:
            calls[0].setdefault("extra_content", {"google": {"thought_signature": filler}})
    if message.origin and _add_signed_parts(turn, message):
        return
    field = message.reasoning_field if provider.reasoning_field == "as_received" else provider.reasoning_field
    if field is None or not (reasoning or provider.reasoning_filler is not None):
        return
    if field != "content":
        turn.setdefault(
            "reasoning_content" if field == IN_CONTENT else field, reasoning or provider.reasoning_filler
        )
    elif message.reasoning_field == "content":  # Models that do not think refuse the part.
        turn["content"] = with_thinking_part(reasoning, turn["content"] or "")


def _add_signed_parts(turn: Json, message: Message) -> bool:
    """Give signed reasoning back to a user's function that answered in another protocol.

    Returns True if the reasoning went into the turn's content.
    """
    assert message.origin
    natives = [part.native if isinstance(part, Thinking) else None for part in message.parts]
    if message.reasoning_field == IN_CONTENT:
        blocks = (
            native or (encode_part(part) if isinstance(part, (Text, Opaque)) else None)
            for native, part in zip(natives, message.parts, strict=True)
        )
        turn["content"] = list(filter(None, blocks)) or turn["content"]
        return any(natives)
    if any(natives) and message.origin.api in _SIGNED_FIELDS:
        turn[_SIGNED_FIELDS[message.origin.api]] = list(filter(None, natives))
    return False


def _accepted(fields: Mapping[str, Any], provider: Provider) -> Mapping[str, Any]:
    accepted = provider.opaque_fields
    return fields if accepted is None else {name: fields[name] for name in fields if name in accepted}


class ChatDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self._usage: Mapping[str, Any] = {}
        self._saw_deltas = False
        self._parsed_last: CallPiece | None = None

    def decode(self, event: Json) -> list[Delta]:
        if not (self.ending.model and self.ending.id and _PLAIN_CHUNK_KEYS.issuperset(event)):
            self._note(event)
        choices = event.get("choices")
        if not choices:
            return self._without_choices(event)
        deltas = []
        for choice in choices:
            if choice.get("index") in (0, None, "0", ""):
                deltas += self._choice(choice)
        return deltas

    def end(self, saw_done: bool) -> list[Delta]:
        self.ending.finish_reason = self.ending.finish_reason or ("stop" if saw_done else None)
        read_usage(self.ending, self._usage)
        # Arguments that come as an object were parsed by the server, which also parses a truncated call.
        if self._parsed_last and was_truncated(self.ending.finish_reason):
            return [CallEnd(self._parsed_last.index, problem="the call may be cut off"), self.ending]
        return [self.ending]

    def _note(self, chunk: Json) -> None:
        groq, ending = chunk.get("x_groq") or {}, self.ending
        if error := chunk.get("error") or groq.get("error"):
            raise ReportedError(error)
        ending.model = ending.model or str(chunk.get("model") or "")
        ending.id = ending.id or str(chunk.get("id") or "")
        # Counts and lists of citations are running totals, so later ones replace earlier ones.
        self._usage = {**(chunk.get("usage") or groq.get("usage") or self._usage)}
        for name in _METADATA:
            if chunk.get(name):
                ending.metadata[name] = chunk[name]

    def _without_choices(self, chunk: Json) -> list[Delta]:
        """A chunk of metadata, an error in another shape, or a choice or a delta on its own."""
        if _is_bare_error(chunk):
            raise ReportedError(chunk)
        if "additional_kwargs" in chunk:  # LangChain has closed any cut-off JSON in its calls.
            raise UsageError("This is a LangChain message. ChatToolwire.from_stream reads streams of those.")
        if (chunk.get("base_resp") or {}).get("status_code"):  # MiniMax
            raise ReportedError(chunk["base_resp"])
        if _is_bare_choice(chunk):
            return self._choice(chunk)
        if not _DELTA_KEYS.isdisjoint(chunk):
            return self._choice({"delta": chunk, "finish_reason": chunk.get("finish_reason")})
        return []

    def _choice(self, choice: Json) -> list[Delta]:
        ending = self.ending
        ending.has_completion = True
        if delta := choice.get("delta"):
            self._saw_deltas = self._saw_deltas or any(delta[key] for key in delta.keys() - {"role"})
            deltas = self._delta(delta, whole=False)
        elif choice.get("message") and not self._saw_deltas:  # After deltas, `message` repeats them.
            deltas = self._delta(choice["message"], whole=True)
        else:
            deltas = self._delta({"content": choice.get("text")}, whole=False)
        if choice.get("error"):
            raise ReportedError(choice["error"])
        if choice.get("usage"):  # Moonshot
            self._usage = {**choice["usage"]}
        if choice.get("logprobs"):
            for kind, tokens in choice["logprobs"].items():
                if tokens and isinstance(tokens, list):
                    ending.metadata.setdefault("logprobs", {}).setdefault(kind, []).extend(tokens)
                    deltas.append(KeptSize(len(repr(tokens))))
        if reason := choice.get("finish_reason"):
            native = choice.get("native_finish_reason")  # OpenRouter calls a dropped call "error" or "stop".
            if isinstance(native, str) and finish_meaning(native) == "dropped_call":
                reason = native
            if finish_meaning(reason) == "error":
                raise ReportedError(f"the server stopped with finish_reason {reason!r}")
            if ended_normally(ending.finish_reason or "stop"):  # "length" stands after a later "stop".
                ending.finish_reason = reason
        return deltas

    def _delta(self, delta: Json, *, whole: bool) -> list[Delta]:
        entries = delta.get("tool_calls")
        if _COMMON_KEYS.issuperset(delta):
            deltas = []
        else:
            deltas = self._reasoning_and_fields(delta)
            if not entries and delta.get("function_call") and any(delta["function_call"].values()):
                entries = [{"index": 0, "function": delta["function_call"]}]
        content = delta.get("content")
        if type(content) is str:
            if content:
                deltas.append(TextPiece(content))
        elif content is not None:
            deltas += _unusual_content(content)
        if entries:
            if self.ending.finish_reason and ended_normally(self.ending.finish_reason):
                self.ending.finish_reason = None  # An early "stop" does not vouch for later calls.
            for entry in [entries] if isinstance(entries, dict) else entries:
                piece = _call_piece(entry, whole)
                deltas.append(piece)
                is_parsed = type((entry.get("function") or entry).get("arguments")) is dict
                self._parsed_last = piece if is_parsed else None
        return deltas

    def _reasoning_and_fields(self, delta: Json) -> list[Delta]:
        deltas: list[Delta] = [
            FieldPiece(key, value)
            for key, value in delta.items()
            if key not in _READ_KEYS and value not in (None, "", [], {})
        ]
        if delta.get("annotations") and isinstance(delta["annotations"], list):
            citations = self.ending.metadata.setdefault("citations", [])
            citations += delta["annotations"]
        # Servers that fill several of these put the same text in each.
        for field in _REASONING_FIELDS:
            if text := text_of(delta.get(field)):
                return [*deltas, ThinkingPiece(text, field)]
        text = detail_text(delta.get("reasoning_details"))
        return [*deltas, ThinkingPiece(text, "reasoning_details")] if text else deltas


def _unusual_content(content: Any) -> list[Delta]:
    if type(content) is int:  # Some gateways turn a token such as "42" into a number.
        return [TextPiece(str(content))]
    deltas: list[Delta] = []
    for item in content if isinstance(content, list) else [content]:
        if isinstance(item, Mapping) and item.get("type") in CALL_TYPES:
            raise TypeError(f"its content holds a {item['type']} part")
        part = read_part(item)
        if isinstance(part, Opaque) and part.value.get("type") == "refusal":
            deltas.append(FieldPiece("refusal", part.value.get("refusal")))
        elif isinstance(part, Media):  # A generated picture, where OpenRouter and LiteLLM put theirs.
            deltas.append(FieldPiece("images", [encode_part(part)]))
        elif isinstance(part, (Text, Thinking)) and part.text:
            deltas.append(
                TextPiece(part.text) if isinstance(part, Text) else ThinkingPiece(part.text, "content")
            )
    return deltas


def _call_piece(entry: Mapping[str, Any], whole: bool) -> CallPiece:
    function = entry.get("function") or entry
    arguments = function.get("arguments")
    if type(arguments) is not str:
        if arguments is None:
            arguments = next(filter(None, map(function.get, _OTHER_ARGUMENT_KEYS)), "")
        arguments = arguments if isinstance(arguments, str) else to_json(arguments)
    if isinstance(index := entry.get("index"), (dict, list)):
        raise TypeError("a call's index is no number")
    piece = CallPiece(index, arguments, "", "", whole)
    if "id" in entry or "name" in function:
        piece.id, piece.name = call_id(entry.get("id")), str(function.get("name") or "")
    if not _ENTRY_KEYS.issuperset(entry):
        piece.fields = other_fields(entry, _ENTRY_KEYS)
    return piece


def is_error(chunk: Json) -> bool:
    return bool(chunk.get("error") or "base_resp" in chunk or _is_bare_error(chunk))


def _is_bare_error(chunk: Json) -> bool:
    """Whether a chunk without choices is itself the error, as vLLM, DashScope and gateways write one."""
    if "error" in (chunk.get("object"), chunk.get("type")):
        return True
    has_message = isinstance(chunk.get("message") or chunk.get("msg"), str)
    return has_message and chunk.get("code") not in (None, "", 0, "0", 200, "200")


def _is_bare_choice(chunk: Json) -> bool:
    """`{"delta": {"content": "Hi"}}` is one. Cohere's `{"delta": {"message": {...}}}` is not."""
    inner = chunk.get("delta") or chunk.get("message")
    return isinstance(inner, dict) and not _DELTA_KEYS.union(["refusal", "reasoning_details"]).isdisjoint(
        inner
    )


def _starts(chunk: Json) -> bool:
    is_usage = "usage" in chunk and _PLAIN_CHUNK_KEYS.issuperset(chunk.keys() - {"usage"})
    return "choices" in chunk or is_usage or _is_bare_choice(chunk) or not _DELTA_KEYS.isdisjoint(chunk)


CHAT = Protocol("chat", "/chat/completions", encode, ChatDecoder, _starts)
