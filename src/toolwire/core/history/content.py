"""A message's content as parts, and how a stored message keeps their order."""

from base64 import b64encode
from collections.abc import Container, Iterator, Mapping
from typing import Any

from toolwire.core.conversation import (
    Api,
    Call,
    InvalidToolCall,
    Json,
    Media,
    Message,
    Opaque,
    Part,
    Text,
    Thinking,
    ToolCall,
)
from toolwire.core.errors import HistoryError

# A message's content as parts, from the shapes of the three protocols and of LangChain.

DETAIL_TEXTS = ("text", "summary")
CALL_TYPES = frozenset({"tool_call", "tool_call_chunk", "invalid_tool_call", "tool_use", "function_call"})
_THINKING_TYPES = frozenset({"thinking", "reasoning", "redacted_thinking"})
_TEXT_TYPES = frozenset({"text", "output_text", "input_text"})
_CHAT_MEDIA = {"image_url": "image", "video_url": "video", "audio_url": "audio", "input_audio": "audio"}
_MEDIA_TYPES = frozenset(
    {"image", "video", "audio", "file", "document", "input_image", "input_file", *_CHAT_MEDIA}
)
_DATA_KEYS = frozenset({"url", "base64", "data", "file_id", "file_data", "file_url", "image_url", "source"})
_DETAILS = ("file_id", "filename", "detail")
DOCUMENT_DETAILS = ("citations", "title", "context")
"""The fields of a document that only Anthropic's Messages protocol has."""
# LangChain's own bookkeeping, and what describes a reply. No provider takes these on a request's part.
_UNSENT = frozenset({"type", "id", "index", "extras", "annotations", "citations", "logprobs", "phase"})
# When LangChain sums chunks, it merges a call into the text block that has the same index.
_NOT_OF_TEXT = _UNSENT | {"text", "mime_type", "title", "name", "args"}
_NOT_OF_DOCUMENT = _NOT_OF_TEXT | {"context"}
_READ_OF_MEDIA = _UNSENT | _DATA_KEYS | _MEDIA_TYPES | {*_DETAILS, "mime_type", "source_type", "metadata"}
# Blocks that only Messages has in a tool's result. Each has a field of a certain type, which tells it
# from a tool's data that happens to have the same "type".
_RESULT_BLOCKS = {"tool_reference": ("tool_name", str), "search_result": ("content", list)}
_STREAM_KEYS = ("index", "partial_json")


def read_part(part: Any) -> Part:
    """One item of a content list that is not a call."""
    if isinstance(part, str):
        return Text(part)
    if not isinstance(part, Mapping):
        raise TypeError(f"a content part is {type(part).__name__}, not a string or a dict")
    kind = str(part.get("type"))
    if kind == "text-plain" and "text" in part:
        return _plain_document(part)
    if kind in _TEXT_TYPES:
        fields = _part_fields(part, _NOT_OF_TEXT)
        citations = part.get("citations")
        native = {"citations": citations} if citations and isinstance(citations, list) else None
        return Text(text_of(part.get("text")), fields or None, native)
    if kind in _THINKING_TYPES:
        return _thinking(kind, part)
    if kind == "non_standard" and isinstance(part.get("value"), Mapping):
        return read_part(part["value"])
    return (_media(kind, part) if kind in _MEDIA_TYPES else None) or Opaque(dict(part))


def native_api(part: Part) -> Api | None:
    """The protocol whose server wrote a part of an assistant's turn, where its shape tells."""
    if isinstance(part, Thinking) and part.native:
        return "responses" if part.native["type"] == "reasoning" else "messages"
    if isinstance(part, Text) and part.native:
        return "messages"
    kind = str(part.value.get("type")) if isinstance(part, Opaque) else ""
    if kind.endswith(("_tool_use", "_tool_result")) and kind != "server_tool_result":
        return "messages"
    return "responses" if kind.endswith(("_call", "_list_tools")) else None


def without_stream_keys(block: Mapping[str, Any]) -> Json:
    """A server's block without what LangChain added while it summed chunks."""
    return {key: value for key, value in block.items() if key not in _STREAM_KEYS}


def is_part(item: Any) -> bool:
    """Whether an item of a tool's result is content, and not a record like `{"type": "file", "size": 3}`."""
    if not isinstance(item, Mapping):
        return isinstance(item, str)
    kind = str(item.get("type"))
    if kind in _TEXT_TYPES:
        return isinstance(item.get("text"), str)
    if kind in _RESULT_BLOCKS:
        return isinstance(item.get(_RESULT_BLOCKS[kind][0]), _RESULT_BLOCKS[kind][1])
    has_data = not (_DATA_KEYS | {kind, "text"}).isdisjoint(item)
    return has_data and (kind in _MEDIA_TYPES or kind == "text-plain")


def text_of(content: Any) -> str:
    """The text of a string or of a list of parts."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
    return "".join(text for text in texts if isinstance(text, str))


def detail_text(details: Any) -> str:
    """The readable reasoning in OpenRouter's `reasoning_details`."""
    if not isinstance(details, list):
        return ""
    texts = (item.get(key) for item in details if isinstance(item, dict) for key in DETAIL_TEXTS)
    return "".join(text for text in texts if isinstance(text, str))


def _extras(part: Mapping[str, Any]) -> Mapping[str, Any]:
    """LangChain's standard blocks keep a provider's fields under `extras`."""
    extras = part.get("extras")
    return {**part, **extras} if isinstance(extras, Mapping) else part


def other_fields(entry: Mapping[str, Any], known: Container[str]) -> Json:
    """What a provider has put on a call or a part beside the `known` keys, such as a thought signature."""
    return {key: value for key, value in entry.items() if key not in known and value is not None}


def _part_fields(part: Mapping[str, Any], known: frozenset[str]) -> Json:
    fields = other_fields(part, known)
    if mark := _extras(part).get("cache_control"):
        fields["cache_control"] = mark
    return fields


def _plain_document(part: Mapping[str, Any]) -> Text | Media:
    """A plain-text document as text, which any model can read. It stays a document if citations are on."""
    given = _extras(part)
    if _wants_citations(given):
        data = b64encode(text_of(part["text"]).encode()).decode()
        details = {key: given[key] for key in DOCUMENT_DETAILS if given.get(key)}
        return Media("file", f"data:text/plain;base64,{data}", details, _part_fields(part, _NOT_OF_DOCUMENT))
    lines = (given.get("title"), given.get("context"), text_of(part["text"]))
    return Text("\n".join(map(str, filter(None, lines))), _part_fields(part, _NOT_OF_DOCUMENT) or None)


def _wants_citations(document: Mapping[str, Any]) -> bool:
    citations = document.get("citations")
    return isinstance(citations, Mapping) and bool(citations.get("enabled"))


def _thinking(kind: str, part: Mapping[str, Any]) -> Thinking:
    given = _extras(part)
    keys = ("thinking", "reasoning", "text", "content", "summary")
    text = text_of(next(filter(None, map(part.get, keys)), ""))
    if kind == "redacted_thinking":
        return Thinking("", {"type": kind, "data": part.get("data")})
    if given.get("signature"):
        return Thinking(text, {"type": "thinking", "thinking": text, "signature": given["signature"]})
    if not given.get("encrypted_content"):
        return Thinking(text)
    summary = part.get("summary", [{"type": "summary_text", "text": text}] if text else [])
    item = {key: given[key] for key in ("id", "content", "encrypted_content") if given.get(key)}
    return Thinking(text, {"type": "reasoning", "summary": list(map(without_stream_keys, summary)), **item})


def _media(kind: str, part: Mapping[str, Any]) -> Media | None:
    """None for a part that names no data, which is then sent as it is."""
    api: Api | None = None
    given, written = _extras(part), dict(part)
    if kind in ("input_image", "input_file"):
        api, kind = "responses", kind.removeprefix("input_")
    elif isinstance(part.get("source"), Mapping):
        api, given = "messages", {**part["source"], "filename": part.get("title")}
        kind = "file" if kind == "document" else kind
    elif kind in part:
        given = part[kind] if isinstance(part[kind], Mapping) else {"url": part[kind]}
        written[kind] = given
        api, kind = "chat", _CHAT_MEDIA.get(kind, kind)
    url = next(filter(None, map(given.get, ("url", "image_url", "file_url", "file_data"))), "")
    if (data := given.get("base64") or given.get("data")) and given.get("type") != "text":
        mime_type = given.get("mime_type") or given.get("media_type") or given.get("mimeType")
        if not (mime_type or "format" in given):
            raise HistoryError(f"A base64 {kind} block needs a 'mime_type'.")
        url = f"data:{mime_type or 'audio/' + given['format']};base64,{data}"
    details = {key: given[key] for key in _DETAILS if given.get(key)}
    if not (url or "file_id" in details):
        return None
    if kind == "file":
        described = _extras(part)
        details |= {key: described[key] for key in ("title", "context") if described.get(key)}
        if _wants_citations(described):
            details["citations"] = described["citations"]
    fields = _part_fields(part, _READ_OF_MEDIA | {"mimeType", "title", "context"})
    return Media(kind, str(url), details, fields, (api, written) if api else None)


# How a stored message keeps the order of its parts.
#
# A stored message has flat fields (text, reasoning, calls), which middleware may edit. Its *layout* says how
# they were interleaved, and holds what the server wants back:
#
#     {"type": "text", "length": 12, "native": {...}}      the next 12 characters of the text
#     {"type": "thinking", "length": 80, "native": {...}}  the same for the reasoning
#     {"type": "call", "id": "c1"}
#     {"type": "opaque", "native": {...}}

NOTES = "toolwire"
"""The key under which a dict or `additional_kwargs` keeps what it has no field for."""
# The usual order of a reply's parts: reasoning, text, calls (rank 2), and invalid calls.
_RANKS: dict[type, int] = {Thinking: 0, Text: 1, InvalidToolCall: 3}


def with_thinking_part(reasoning: str, content: str | list[Json]) -> list[Json]:
    """Content with its reasoning in front, as Mistral writes it."""
    if isinstance(content, str):
        content = [{"type": "text", "text": content}] if content else []
    return [{"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}, *content]


def layout_notes(message: Message) -> Json:
    """The layout and the origin. Neither is needed for unsigned parts in the usual order of `_RANKS`."""
    ranks = [_RANKS.get(type(part), 2) for part in message.parts]
    is_usual = ranks == sorted(ranks) and ranks.count(0) < 2 and ranks.count(1) < 2
    if message.origin is None:
        return {} if is_usual else {"layout": layout_of(message.parts)}
    return {"layout": layout_of(message.parts), "origin": list(message.origin)}


def layout_of(parts: list[Part]) -> list[Json]:
    layout: list[Json] = []
    for part in parts:
        if isinstance(part, (Text, Thinking)):
            kind = "text" if isinstance(part, Text) else "thinking"
            native = {"native": part.native} if part.native else {}
            layout.append({"type": kind, "length": len(part.text), **native})
        elif isinstance(part, Opaque):
            layout.append({"type": "opaque", "native": part.value})
        elif isinstance(part, (ToolCall, InvalidToolCall)):
            layout.append({"type": "call", "id": part.id})
    return layout


def parts_in_order(layout: list[Json], text: str, reasoning: str, calls: list[Call]) -> list[Part]:
    """Rebuild the parts from the flat fields. Edits to those, such as a redaction, override the layout."""
    kinds = {entry["type"] for entry in layout}
    texts, thoughts = _slices(layout, "text", text), _slices(layout, "thinking", reasoning)
    unplaced = {call.id: call for call in reversed(calls)}
    parts: list[Part] = [Thinking(reasoning)] if reasoning and "thinking" not in kinds else []
    for entry in layout:
        if entry["type"] == "thinking":
            parts.append(Thinking(next(thoughts), entry.get("native")))
        elif entry["type"] == "opaque":
            parts.append(Opaque(entry["native"]))
        elif entry["type"] == "text":
            if piece := next(texts):
                parts.append(Text(piece, None, entry.get("native")))
        elif call := unplaced.pop(entry["id"], None):
            parts.append(call)
    if text and "text" not in kinds:
        before_calls = (at for at, part in enumerate(parts) if isinstance(part, (ToolCall, InvalidToolCall)))
        parts.insert(next(before_calls, len(parts)), Text(text))
    placed = set(map(id, parts))
    return parts + [call for call in calls if id(call) not in placed]


def _slices(layout: list[Json], kind: str, whole: str) -> Iterator[str]:
    lengths = [entry["length"] for entry in layout if entry["type"] == kind]
    if sum(lengths) != len(whole):  # The text was edited, so the first of its parts gets all of it.
        lengths = [len(whole), *[0] * len(lengths)]
    start = 0
    for length in lengths:
        yield whole[start : start + length]
        start += length
