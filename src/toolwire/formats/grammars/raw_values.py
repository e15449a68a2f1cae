"""The type of a value that was written as raw text: "3" is a number or a string, as the schema says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from toolwire.core.arguments import Unreadable, read_value, schema_types
from toolwire.core.limits import Limits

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


@dataclass
class RawValues:
    """Types the values of one call, whose tool has the schema `root`, and adds to its `repairs`."""

    root: Mapping[str, Any]
    limits: Limits
    repairs: list[str]

    def literal(self, raw: str) -> Any:
        """The value of text that is known not to be a string."""
        value, repairs = self._read(raw)
        self.repairs += repairs
        return value

    def by_schema(self, raw: str, schema: Any) -> Any:
        types = schema_types(schema, self.root)
        if types == {"string"}:
            return raw
        try:
            value, repairs = self._read(raw)
        except Unreadable:
            if types and "string" not in types and raw.lstrip().startswith(("{", "[")):
                raise
            return raw
        # Text that may be a string stays one, unless it is plainly a value of another allowed type.
        if (not types or "string" in types) and (repairs or not _is_other_type(value, types)):
            return raw
        self.repairs += repairs
        return value

    def _read(self, raw: str) -> tuple[Any, list[str]]:
        word = raw.strip()
        return (_CONSTANTS[word], []) if word in _CONSTANTS else read_value(raw, self.limits)


def _is_other_type(value: Any, types: frozenset[str]) -> bool:
    if isinstance(value, str):
        return False
    return not types or JSON_TYPES[type(value)] in types or (type(value) is int and "integer" in types)
