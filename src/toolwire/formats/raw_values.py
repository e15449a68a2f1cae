"""The type of a value that was written as raw text."""

from typing import Any

from toolwire.arguments import Unreadable, read_value, schema_types
from toolwire.formats.description import Call
from toolwire.limits import Limits

JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Chat templates print values with Python's `str`, so models learn these spellings too.
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}


def type_value(
    raw: str,
    key: str,
    stated: str | None,
    call: Call,
    schema: dict[str, Any],
    limits: Limits,
    repairs: list[str],
) -> Any:
    """The value of one argument, by the type that its tag states or else by the tool's schema."""
    if stated is not None:
        if stated == (call.string_types or ("string",))[0]:
            return raw
        value, mended = _read(raw, limits)
        repairs += mended
        return value
    types = _allowed_types(key, schema)
    if types == {"string"}:
        return raw
    try:
        value, mended = _read(raw, limits)
    except Unreadable:
        if types and "string" not in types and raw.lstrip().startswith(("{", "[")):
            raise
        return raw
    if (not types or "string" in types) and not _is_plainly(value, mended, types):
        return raw
    repairs += mended
    return value


def _allowed_types(key: str, schema: dict[str, Any]) -> frozenset[str]:
    declared = schema.get("properties")
    own = declared.get(key) if isinstance(declared, dict) else None
    own = schema.get("additionalProperties") if own is None else own
    return schema_types(own, schema) if isinstance(own, dict) else frozenset()


def _read(raw: str, limits: Limits) -> tuple[Any, list[str]]:
    word = raw.strip()
    return (_CONSTANTS[word], []) if word in _CONSTANTS else read_value(raw, limits)


def _is_plainly(value: Any, mended: list[str], types: frozenset[str]) -> bool:
    """Whether text that could stand as a string is, with no mending, a value of another allowed type."""
    if mended or isinstance(value, str):
        return False
    return not types or JSON_TYPES[type(value)] in types or (type(value) is int and "integer" in types)
