"""Escaping ("defusing") markers in untrusted text, so that a tool's result cannot forge a call or a turn."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from toolwire.formats.description import Format
from toolwire.formats.markers import BARS, lead

# A message, a call or a tool in the shape of OpenAI's chat completions.
ChatDict = dict[str, Any]

# Turn markers belong to the chat template, which a format does not determine, so every family's are here.
_SPECIAL_TOKENS = (
    r'<\|[\w"/]',
    rf"</? ?(?:[{BARS[1:]}]|\|\|\w|\| DSML)",
    r"<\w{1,40}\|>",
    r"</?(?:s|bos|eos|sop|think|tools?|tool_call|tool_response|(?:start|end)_of_\w{1,20})>",
    r"</?seed:",
    r"\[/?(?:INST|SYSTEM_PROMPT|TOOL_[A-Z]{1,20}|AVAILABLE_TOOLS|MODEL_SETTINGS|THINK|gMASK)\]",
    r"<</?SYS>>",
    r"\]~!?b[\[\]]|\[e~\[|<\]\w{1,40}\[>",
)
_TAG = re.compile(r"</?[A-Za-z][\w:.-]*|\[/?[A-Z][A-Z_]*\]")
_LONGEST_MARKER = 256


@lru_cache(maxsize=128)
def _markers(format: Format) -> re.Pattern[str]:
    """Finds the first character of each marker."""
    prompt = format.prompt
    templates = [prompt.tools, prompt.result, prompt.results]
    edges = [text for span in format.thinking for text in (span.open, *span.closers)]
    edges += prompt.result.split("{content}")
    for block in format.blocks:
        templates += [text for form in block.forms for text in (form.head, form.tail, form.grammar.markup)]
        edges += [] if block.bare else [block.open, block.close]
    tags = {tag for text in templates + edges for tag in _TAG.findall(text)}
    # Tags are matched by name, and other markers whole.
    words = {word for text in edges if len(word := lead(text)) > 1 and not _TAG.search(word)}
    own = [re.escape(tag) + (r"(?![\w-])" if tag[-1] != "]" else "") for tag in sorted(tags)]
    own += [re.escape(word) for word in sorted(words)]
    known = "|".join([*_SPECIAL_TOKENS, *own])
    if reserved := [text for text in format.reserved if not re.match(known, text)]:
        # There may be thousands, so they are tried only where one could start.
        firsts = re.escape("".join(sorted({text[0] for text in reserved})))
        known += f"|(?=[{firsts}])(?:{'|'.join(map(re.escape, reserved))})"
    return re.compile(f"(?=(?:{known})).", re.DOTALL)


def _entity(char: str) -> str:
    """A character as an HTML entity, which models read and tokenizers don't."""
    return "&lt;" if char == "<" else f"&#{ord(char)};"


def defuse_text(format: Format, text: str, following: str = "") -> str:
    """Escape each marker. `following` is text that will be joined on, and so may complete one."""
    size = len(text)
    defused = _markers(format).sub(lambda c: _entity(c[0]) if c.start() < size else c[0], text + following)
    return defused[: len(defused) - len(following)]


def defuse_json(format: Format, text: str) -> str:
    """The same for JSON text, whose own escapes lose nothing."""
    return _markers(format).sub(_json_escape, text)


def _json_escape(char: re.Match[str]) -> str:
    return f"\\u{ord(char[0]):04x}" if char[0].isascii() else json.dumps(char[0])[1:-1]


def defuse_strings(format: Format, value: Any) -> Any:
    """A copy of a JSON value with every string defused, keys too."""
    if isinstance(value, str):
        return defuse_text(format, value)
    if isinstance(value, Mapping):
        return {defuse_strings(format, key): defuse_strings(format, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [defuse_strings(format, item) for item in value]
    return value


def defuse_content(format: Format, content: Any) -> Any:
    """A message's content, text or parts, defused."""
    if not isinstance(content, list):
        return defuse_text(format, content) if isinstance(content, str) else content
    parts, following = [], ""
    for part in reversed(content):
        text = part.get("text") if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            parts.append(part)
            continue
        defused = defuse_text(format, text, following)
        parts.append({**part, "text": defused} if isinstance(part, Mapping) else defused)
        following = (text + following)[:_LONGEST_MARKER]
    return parts[::-1]


def defuse(format: Format, messages: Iterable[Mapping[str, Any]]) -> list[ChatDict]:
    """A copy of OpenAI messages in which no text can forge a call, a result or a turn.

    System messages are the developer's own, and stay as they are.
    """
    return [
        dict(message) if message["role"] in ("system", "developer") else _defuse_message(format, message)
        for message in messages
    ]


def _defuse_message(format: Format, message: Mapping[str, Any]) -> ChatDict:
    defused = dict(message)
    for key in defused.keys() & {"content", "reasoning_content", "reasoning", "name", "tool_call_id"}:
        defused[key] = defuse_content(format, defused[key])
    if message.get("tool_calls"):
        defused["tool_calls"] = [_defuse_call(format, call) for call in message["tool_calls"]]
    return defused


def _defuse_call(format: Format, call: Mapping[str, Any]) -> ChatDict:
    function = call["function"]
    defused: ChatDict = defuse_strings(format, call)
    if isinstance(function.get("arguments"), str):
        # A template decodes the arguments first, so escapes in their text would hide a marker.
        arguments = json.loads(function["arguments"] or "{}")
        defused["function"]["arguments"] = json.dumps(defuse_strings(format, arguments), ensure_ascii=False)
    return defused
