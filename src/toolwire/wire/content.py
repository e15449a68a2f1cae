"""Message content: text, thinking and other parts, in OpenAI's shape or LangChain's."""

from collections.abc import Mapping
from typing import Any

from toolwire.errors import HistoryError

Content = str | list[dict[str, Any]]

# These repeat what a message's `tool_calls` hold.
_CALL_PARTS = frozenset({"tool_call", "tool_call_chunk", "invalid_tool_call", "tool_use", "function_call"})
_THINKING_PARTS = frozenset({"thinking", "reasoning", "redacted_thinking"})
_TEXT_PARTS = frozenset({"text", "output_text", "input_text"})
_DATA_PARTS = frozenset(
    {"image", "video", "audio", "file", "text-plain", "image_url", "video_url", "input_audio"}
)
_AUDIO_FORMATS = {"mpeg": "mp3", "x-wav": "wav"}


def split_parts(parts: list[Any]) -> tuple[list[dict[str, Any]], str]:
    """OpenAI's parts for a list of parts, and the thinking that was among them."""
    kept: list[dict[str, Any]] = []
    thinking = []
    for part in parts:
        if isinstance(part, str):
            kept.append({"type": "text", "text": part})
            continue
        if not isinstance(part, Mapping):
            raise TypeError(f"a content part is {type(part).__name__}, not a string or a dict")
        kind = str(part.get("type"))
        if kind in _THINKING_PARTS:
            thinking.append(text_of(part.get("thinking") or part.get("reasoning") or part.get("text")))
        elif kind not in _CALL_PARTS:
            kept.append(_openai_part(kind, part))
    return kept, "".join(thinking)


def call_parts(parts: list[Any]) -> list[dict[str, Any]]:
    """The whole calls among parts, in LangChain's shape."""
    return [
        {"id": part.get("id"), "name": part.get("name"), "args": part.get("args", part.get("input"))}
        for part in parts
        if isinstance(part, Mapping)
        and part.get("type") in ("tool_call", "tool_use")
        and "partial_json" not in part
    ]


def is_part(item: Any) -> bool:
    """Whether an item of a tool's result is content, and not a record that happens to have a `type`."""
    if not isinstance(item, Mapping):
        return isinstance(item, str)
    kind = str(item.get("type"))
    if kind in _TEXT_PARTS:
        return isinstance(item.get("text"), str)
    return kind in _DATA_PARTS and not {
        kind,
        "url",
        "base64",
        "data",
        "file_id",
        "source",
        "text",
    }.isdisjoint(item)


def text_of(content: Any) -> str:
    """The text of a string or of a list of parts."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    texts = (part.get("text") if isinstance(part, Mapping) else part for part in content)
    return "".join(text for text in texts if isinstance(text, str))


def is_plain_text(parts: list[dict[str, Any]]) -> bool:
    return all(part.get("type") == "text" and len(part) == 2 for part in parts)


def as_parts(content: Content) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


def join_contents(contents: list[Content]) -> Content:
    """Several messages' contents as one."""
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(str(content) for content in contents if content)
    return [part for content in contents for part in as_parts(content)]


def with_thinking_part(reasoning: str, content: Content) -> list[dict[str, Any]]:
    """Content with its reasoning in front, as Mistral writes it."""
    return [{"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}, *as_parts(content)]


def _openai_part(kind: str, part: Mapping[str, Any]) -> dict[str, Any]:
    if kind in _TEXT_PARTS or (kind == "text-plain" and "text" in part):
        cached = {"cache_control": part["cache_control"]} if "cache_control" in part else {}
        return {"type": "text", "text": text_of(part.get("text")), **cached}
    if kind == "image_url" and isinstance(part.get("image_url"), str):
        return {"type": kind, kind: {"url": part[kind]}}
    if kind == "non_standard" and isinstance(part.get("value"), Mapping):
        return dict(part["value"])
    if kind in ("image", "video", "audio", "file") and kind not in part:
        return _data_part(kind, part)
    return dict(part)


def _data_part(kind: str, block: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's part for one of LangChain's data blocks."""
    data, mime_type = block.get("base64") or block.get("data"), str(block.get("mime_type") or "")
    if data and not mime_type:
        raise HistoryError(f"A base64 {kind} block needs a 'mime_type'.")
    url = f"data:{mime_type};base64,{data}" if data else block.get("url")
    extras = block.get("extras")
    details = {**block, **extras} if isinstance(extras, Mapping) else block
    if kind == "file" and (data or "file_id" in block):
        file = {"file_data": url} if data else {"file_id": block["file_id"]}
        named = {"filename": details["filename"]} if "filename" in details else {}
        return {"type": "file", "file": {**file, **named}}
    if kind == "audio" and data:
        subtype = mime_type.rpartition("/")[2]
        audio = {"data": data, "format": _AUDIO_FORMATS.get(subtype, subtype)}
        return {"type": "input_audio", "input_audio": audio}
    if not url:
        return dict(block)
    detail = {"detail": details["detail"]} if "detail" in details else {}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url, **detail}}
