"""Calls, tools and untrusted text, spelt the way a model expects them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from toolwire.core.arguments.schema import Schema
from toolwire.core.conversation import Message, Part, Text, Thinking, ToolCall
from toolwire.formats.description import Format
from toolwire.formats.grammars import KeyValue, PastCall
from toolwire.formats.grammars.base import dump
from toolwire.formats.markers import BARS, fill, lead

# Escaping ("defusing") markers in untrusted text, so that a tool's result cannot forge a call or a turn.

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
# An escaped character: "&lt;" or "&#91;". The group `again` holds each further level of escaping ("amp;").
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
        if not block.bare:
            edges += [block.open, block.close]
    tags = {tag for text in templates + edges for tag in _TAG.findall(text)}
    # A tag is matched by its name, whatever attributes follow. Any other marker is matched whole.
    words = {word for text in edges if len(word := lead(text)) > 1 and not _TAG.search(word)}
    patterns = [re.escape(tag) + (r"(?![\w-])" if tag[-1] != "]" else "") for tag in sorted(tags)]
    patterns += [re.escape(word) for word in sorted(words)]
    known = "|".join([*_SPECIAL_TOKENS, *patterns])
    if reserved := [text for text in format.reserved if not re.match(known, text)]:
        # There may be thousands, so they are tried only where one could start.
        firsts = re.escape("".join(sorted({text[0] for text in reserved})))
        known += f"|(?=[{firsts}])(?:{'|'.join(map(re.escape, reserved))})"
    return re.compile(f"(?=(?:{known})).", re.DOTALL)


def _entity(char: str) -> str:
    """A character as an HTML entity. A model understands it, but a tokenizer sees no special token."""
    return "&lt;" if char == "<" else f"&#{ord(char)};"


def defuse_text(format: Format, text: str, following: str = "") -> str:
    """Escape each marker. `following` is text that will be joined on, and so may complete one."""
    # Text that looks escaped already is escaped once more, so that `restore_markers` can tell the two apart.
    if "&" in text:
        text = _ENTITY.sub(
            lambda found: "&amp;" + found[0][1:] if _escaped_marker(format, found) else found[0], text
        )
    size = len(text)
    defused = _markers(format).sub(
        lambda char: _entity(char[0]) if char.start() < size else char[0], text + following
    )
    return defused[: len(defused) - len(following)]


def _escaped_marker(format: Format, entity: re.Match[str]) -> str:
    """The escaped marker that starts with this entity, such as "&lt;tool_call>". Otherwise ""."""
    rest = entity.string[entity.end() : entity.end() + _LONGEST_MARKER]
    if not _markers(format).match(_character(entity) + rest):
        return ""
    return entity[0] + "".join(_REST_OF_MARKER.findall(rest)[:1])


def _character(entity: re.Match[str]) -> str:
    return chr(int(entity["code"])) if entity["code"] else "<"


def restore_markers(format: Format, calls: Iterable[ToolCall], history: Iterable[Message]) -> None:
    """Undo, in the calls' arguments, the escapes that the model has copied from its prompt.

    A file that holds "<tool_call>" is shown to the model as "&lt;tool_call>". If the model writes that file
    back, the argument has to hold "<tool_call>" again. An entity that was not in the prompt stays as it is.
    """
    with_entities = [call for call in calls if any(map(_ENTITY.search, _strings(call.args)))]
    if not with_entities:
        return
    shown = {
        _escaped_marker(format, entity)
        for message in history
        if message.role not in ("system", "developer")
        for text in _strings([message.text, *(call.args for call in message.tool_calls)])
        for entity in _ENTITY.finditer(defuse_text(format, text))
    } - {""}

    def restored(entity: re.Match[str]) -> str:
        if _escaped_marker(format, entity) not in shown:
            return entity[0]
        return entity[0].replace("amp;", "", 1) if entity["again"] else _character(entity)

    for call in with_entities:
        call.args = _with_strings(call.args, lambda text: _ENTITY.sub(restored, text))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([*value, *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


def defuse_json(format: Format, text: str) -> str:
    """Escape each marker in JSON text with a JSON Unicode escape, which leaves the values unchanged."""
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


# Writing calls and tools in a model's format.

__all__ = ["PastCall", "dump", "write_calls", "write_tools"]


def write_calls(format: Format, calls: Sequence[PastCall], *, defused: bool = True) -> str:
    """The calls of one reply. Unless `defused` is off, markers in their values are escaped."""
    block = format.blocks[0]
    written = [_write_call(format, call, defused) for call in calls]
    if block.holds == "one":
        return block.separator.join(block.open + text + block.close for text in written)
    joined = block.separator.join(written)
    return block.open + (f"[{joined}]" if block.holds == "list" else joined) + block.close


def _write_call(format: Format, call: PastCall, defused: bool) -> str:
    form = format.blocks[0].forms[0]
    call = call._replace(id=call.id or f"call_{call.number}")
    if defused and form.grammar.is_json:
        arguments = defuse_json(format, form.grammar.write(call))
    else:
        arguments = form.grammar.write(
            call._replace(args=defuse_strings(format, call.args)) if defused else call
        )
    fields = {
        "name": defuse_text(format, call.name),
        "id": defuse_text(format, call.id),
        "index": call.number,
    }
    return fill(form.head, **fields) + arguments + fill(form.tail, **fields)


def write_tools(format: Format, tools: Sequence[Schema]) -> str:
    """The tools' schemas. Their descriptions may come from a third party, so they are defused too."""
    tools = defuse_strings(format, tools)
    functions = [tool["function"] for tool in tools]
    match format.prompt.listing:
        case "lines":
            return "\n".join(map(dump, tools))
        case "functions":
            return "\n".join(map(dump, functions))
        case "array":
            return dump(tools)
        case "indented":
            return "\n\n".join(dump(tool, indent=4) for tool in tools)
        case "tagged":
            return "\n".join(f"<tool>{dump(function)}</tool>" for function in functions)
        case "gemma":
            return "".join(map(_gemma_declaration, functions))
        case "typescript":
            return "\n\n".join(map(_typescript_function, functions))


def _gemma_declaration(function: Schema) -> str:
    described = {key: _upper_types(function[key]) for key in ("description", "parameters") if key in function}
    return f"<|tool>declaration:{function['name']}{KeyValue().spell(described)}<tool|>"


def _upper_types(schema: Any) -> Any:
    """A copy of the schema with its types in upper case ("STRING"), as Gemma's template writes them."""
    if isinstance(schema, list):
        return [_upper_types(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value.upper() if key == "type" and isinstance(value, str) else _upper_types(value)
        for key, value in schema.items()
    }


def _typescript_function(function: Schema) -> str:
    parameters = function.get("parameters") or {}
    signature = f"_: {_typescript(parameters)}" if parameters.get("properties") else ""
    named = "".join(
        f"type {name} = {_typescript(subschema)};\n"
        for name, subschema in parameters.get("$defs", {}).items()
    )
    return f"{named}{_comment(function)}type {function['name']} = ({signature}) => any;"


def _comment(schema: Any) -> str:
    description = schema.get("description") if isinstance(schema, Mapping) else None
    return "".join(f"// {line}\n" for line in str(description or "").splitlines())


def _typescript(schema: Any) -> str:
    if not isinstance(schema, Mapping):
        return "any"
    kind = schema.get("type")
    if "$ref" in schema:
        return str(schema["$ref"]).rpartition("/")[2]
    if "enum" in schema or "const" in schema:
        return " | ".join(map(dump, schema.get("enum") or [schema.get("const")]))
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(map(_typescript, options))
    if isinstance(kind, list):
        return " | ".join(_typescript({**schema, "type": each}) for each in kind)
    if kind == "array":
        item = _typescript(schema.get("items"))
        return f"({item})[]" if " | " in item else f"{item}[]"
    if schema.get("properties"):
        required = schema.get("required") or ()
        members = (
            _typescript_member(key, subschema, key in required)
            for key, subschema in schema["properties"].items()
        )
        return "{\n" + "".join(members) + "}"
    return "number" if kind == "integer" else str(kind or "any")


def _typescript_member(key: str, schema: Any, required: bool) -> str:
    has_default = isinstance(schema, Mapping) and "default" in schema
    default = f" // default: {dump(schema['default'])}" if has_default else ""
    return f"{_comment(schema)}{key}{'' if required else '?'}: {_typescript(schema)},{default}\n"
