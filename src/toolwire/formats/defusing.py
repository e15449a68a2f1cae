"""Escaping ("defusing") markers in untrusted text, so that a tool's result cannot forge a call or a turn."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from toolwire.core.conversation import Message, Part, Text, Thinking, ToolCall
from toolwire.formats.description import Format
from toolwire.formats.markers import BARS, lead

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
_ENTITY = re.compile(r"&(?P<again>(?:amp;)*+)(?:lt|#(?P<code>\d{1,5}));")
_REST_OF_MARKER = re.compile(r"[^\s>\]&\"'\\]{0,40}[>\]]?")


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
    # Text that looks escaped already is escaped once more, so that `restore_markers` can tell the two apart.
    if "&" in text:
        text = _ENTITY.sub(
            lambda found: "&amp;" + found[0][1:] if _escaped(format, found) else found[0], text
        )
    size = len(text)
    defused = _markers(format).sub(lambda c: _entity(c[0]) if c.start() < size else c[0], text + following)
    return defused[: len(defused) - len(following)]


def _escaped(format: Format, entity: re.Match[str]) -> str:
    """The escaped marker that starts with this entity, such as "&lt;tool_call>". Otherwise ""."""
    rest = entity.string[entity.end() : entity.end() + _LONGEST_MARKER]
    if not _markers(format).match(_character(entity) + rest):
        return ""
    return entity[0] + "".join(_REST_OF_MARKER.findall(rest)[:1])


def _character(entity: re.Match[str]) -> str:
    return chr(int(entity["code"])) if entity["code"] else "<"


def restore_markers(format: Format, calls: Iterable[ToolCall], history: Iterable[Message]) -> None:
    """Undo, in the calls' arguments, the escapes that the model has copied from its prompt.

    A file that holds "<tool_call>" is shown as "&lt;tool_call>", and a copy of it has to hold the former.
    An entity that the prompt did not show is the model's own, and stays.
    """
    escaping = [call for call in calls if any(map(_ENTITY.search, _strings(call.args)))]
    if not escaping:
        return
    shown = {
        _escaped(format, entity)
        for message in history
        if message.role not in ("system", "developer")
        for text in _strings([message.text, *(call.args for call in message.tool_calls)])
        for entity in _ENTITY.finditer(defuse_text(format, text))
    } - {""}

    def restored(entity: re.Match[str]) -> str:
        if _escaped(format, entity) not in shown:
            return entity[0]
        return entity[0].replace("amp;", "", 1) if entity["again"] else _character(entity)

    for call in escaping:
        call.args = _with_strings(call.args, lambda text: _ENTITY.sub(restored, text))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def defuse_json(format: Format, text: str) -> str:
    """The same for JSON text, whose own escapes lose nothing."""
    return _markers(format).sub(_json_escape, text)


def _json_escape(char: re.Match[str]) -> str:
    return f"\\u{ord(char[0]):04x}" if char[0].isascii() else json.dumps(char[0])[1:-1]


def defuse_strings(format: Format, value: Any) -> Any:
    """A copy of a JSON value with every string defused, keys too."""
    return _with_strings(value, lambda text: defuse_text(format, text))


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_with_strings(key, change): _with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_strings(item, change) for item in value]
    return value


def defuse(format: Format, message: Message) -> Message:
    """A copy of the message in which no text can forge a call, a result or a turn.

    A system message is the developer's own, and stays as it is.
    """
    if message.role in ("system", "developer"):
        return message
    parts: list[Part] = []
    following = ""
    for part in reversed(message.parts):
        if isinstance(part, Text):
            parts.append(replace(part, text=defuse_text(format, part.text, following)))
            following = (part.text + following)[:_LONGEST_MARKER]
        elif isinstance(part, Thinking):
            parts.append(replace(part, text=defuse_text(format, part.text)))
        elif isinstance(part, ToolCall):
            parts.append(ToolCall(*defuse_strings(format, (part.id, part.name, part.args))))
        else:
            parts.append(part)
    name, call_id = defuse_strings(format, (message.name, message.call_id))
    return replace(message, parts=parts[::-1], name=name, call_id=call_id)
