"""Chunks out of a whole body or a saved stream: JSON, JSON lines or server-sent events."""

import json
import re
from typing import Any

from toolwire.core.errors import StreamError
from toolwire.core.protocols.base import error_text
from toolwire.core.protocols.messages import MESSAGES
from toolwire.core.protocols.ollama import OLLAMA
from toolwire.core.protocols.responses import RESPONSES

DONE = "[DONE]"

# Saving may have doubled each line end, or lost the blank line that ends the head.
_HTTP_HEAD = re.compile(
    r"\s*HTTP/[\d.]+ (?P<status>\d{3})[^\n]*(?P<end>\n+|\Z)"
    r"(?:(?!(?:data|event|id|retry):)[\w.-]+:[^\n]*(?P=end))*(?P=end)?"
)
_EVENT_FIELD = re.compile(r"\s*(?:(?:data|event|id|retry):|:)")
_DATA_LINE = re.compile(r"^[ \t]*data:[ \t]*", re.MULTILINE)
_OTHER_LINE = re.compile(r"^[ \t]*(?:event|id|retry|):[^\n]*", re.MULTILINE)
_JSON_LINE = re.compile(r"^[ \t]*(?:data: ?)?(?=\{|\[\s*\{)", re.MULTILINE)
_SPACE = re.compile(r"\s*")


def without_http_head(text: str) -> str:
    """`text` without the status lines and headers that `curl -i` puts on top.

    Raises `StreamError` if the last status is a failure.
    """
    at = status = 0
    while head := _HTTP_HEAD.match(text, at):
        at, status = head.end(), int(head["status"])
    if status >= 300:
        raise StreamError(f"The server answered with status {status}: {error_text(text[at:])[:500]}")
    return text[at:]


def is_event_stream(text: str) -> bool:
    return bool(_EVENT_FIELD.match(text) and _DATA_LINE.search(text))


def find_completion(text: str) -> int | None:
    """Where the first line of JSON starts, if that is a server's completion or chunk."""
    if not (line := _JSON_LINE.search(text)):
        return None
    try:
        value, _ = json.JSONDecoder().raw_decode(text, line.end())
    except (ValueError, RecursionError):
        return None
    match value[0] if isinstance(value, list) else value:
        case {"choices": [{"message": dict()} | {"delta": dict()}, *_]}:
            return line.start()
        case dict(event) if any(protocol.starts(event) for protocol in (RESPONSES, MESSAGES, OLLAMA)):
            return line.start()
    return None


def read_chunks(text: str) -> list[Any]:
    """The JSON values in `text`, up to and including `DONE`.

    Blank lines between events do not matter here, since people lose and add them when they save.
    """
    if is_event_stream(text):
        text = _DATA_LINE.sub("", _OTHER_LINE.sub("", text))
    chunks: list[Any] = []
    decoder = json.JSONDecoder()
    at = 0
    while (space := _SPACE.match(text, at)) and (at := space.end()) < len(text):
        if text.startswith(DONE, at):
            return [*chunks, DONE]
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError):
            line = text.count("\n", 0, at) + 1
            raise StreamError(f"Line {line} is cut off or is not JSON: {text[at : at + 80]!r}") from None
        chunks += value if isinstance(value, list) else [value]
    return chunks
