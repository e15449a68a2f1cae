"""Calls and tools spelt the way a model expects them."""

from collections.abc import Mapping, Sequence
from typing import Any

from toolwire.formats.defusing import defuse_json, defuse_strings, defuse_text
from toolwire.formats.description import Format
from toolwire.formats.grammars import KeyValue, PastCall
from toolwire.formats.grammars.base import Schema, dump
from toolwire.formats.markers import fill

__all__ = ["PastCall", "Schema", "dump", "write_calls", "write_tools"]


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
        f"type {name} = {_typescript(own)};\n" for name, own in parameters.get("$defs", {}).items()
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
        members = (_typescript_member(key, own, key in required) for key, own in schema["properties"].items())
        return "{\n" + "".join(members) + "}"
    return "number" if kind == "integer" else str(kind or "any")


def _typescript_member(key: str, schema: Any, required: bool) -> str:
    has_default = isinstance(schema, Mapping) and "default" in schema
    default = f" // default: {dump(schema['default'])}" if has_default else ""
    return f"{_comment(schema)}{key}{'' if required else '?'}: {_typescript(schema)},{default}\n"
