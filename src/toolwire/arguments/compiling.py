"""A tool's schema in the one dialect that is validated: JSON Schema 2020-12, without what is broken.

A reference becomes the key `REF`, which holds its target. Nothing is fetched. Where something had to be
left out, the key `DOUBT` says so.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import msgspec

from toolwire.arguments.schema import TYPE_NAMES, follow

Node = dict[str, Any]

REF = "ref"
DOUBT = "doubt"

_ONE_SCHEMA = (
    *("items", "additionalProperties", "unevaluatedProperties", "propertyNames", "contains"),
    *("not", "if", "then", "else"),
)
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "dependentSchemas")
_RANGES = (
    ("minimum", "maximum"),
    ("exclusiveMinimum", "exclusiveMaximum"),
    *((f"min{of}", f"max{of}") for of in ("Length", "Items", "Properties", "Contains")),
)
_NUMBERS = frozenset({"multipleOf", *(word for pair in _RANGES for word in pair)})
_UNCHECKED = ("$dynamicRef", "$recursiveRef", "unevaluatedItems")
_LARGE_BYTES = 16_384


def compiled(schema: Any) -> Node:
    """Equal schemas are compiled once, since a gateway's client sends its tools with every request."""
    try:
        text = msgspec.json.encode(schema, enc_hook=str)
    except (TypeError, ValueError, RecursionError):
        return _unknown()
    return (_small if len(text) < _LARGE_BYTES else _large)(text)


def hashable(value: Any) -> Hashable:
    """Equal for values that JSON Schema takes for equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(hashable, value))
    return (bool, value) if isinstance(value, bool) else value


def is_of_type(value: Any, types: list[str]) -> bool:
    kind = TYPE_NAMES.get(type(value))
    if kind is None or kind in types:  # Only a test double's call holds a value that is not JSON.
        return True
    return (
        "number" in types if kind == "integer" else kind == "number" and "integer" in types and not value % 1
    )


def _compile(text: bytes) -> Node:
    try:
        return _Compiler(msgspec.json.decode(text)).run()
    except (ValueError, RecursionError):
        return _unknown()


_small, _large = lru_cache(maxsize=1024)(_compile), lru_cache(maxsize=16)(_compile)


def _unknown() -> Node:
    return {DOUBT: True, "additionalProperties": {}}


class _Compiler:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._nodes: dict[int, Node] = {}
        self._waiting: list[tuple[dict[str, Any], Node]] = []

    def run(self) -> Node:
        root = self._node(self._root)
        while self._waiting:
            given, node = self._waiting.pop()
            for word, value in _modern(given).items():
                self._add(node, word, value)
            _drop_contradictions(node)
            if given.get("nullable") is True:  # OpenAPI's word.
                _allow_null(node)
        return root

    def _node(self, given: Any) -> Node:
        if isinstance(given, bool):
            return {} if given else {"not": {}}
        if not isinstance(given, dict):
            return _unknown()
        if id(given) not in self._nodes:
            self._nodes[id(given)] = {}
            self._waiting.append((given, self._nodes[id(given)]))
        return self._nodes[id(given)]

    def _add(self, node: Node, word: str, value: Any) -> None:
        read: Any = None
        if word == "$ref":
            word, read = REF, self._node(follow(value, self._root) if isinstance(value, str) else None)
        elif word in _ONE_SCHEMA:
            read = False if value is False and word.endswith("Properties") else self._node(value)
        elif word in _LISTS:
            read = list(map(self._node, value)) if value and isinstance(value, list) else None
        elif word in _MAPS:
            read = {key: self._node(item) for key, item in value.items()} if isinstance(value, dict) else None
        elif word in _NUMBERS:
            read = value if type(value) in (int, float) and (word != "multipleOf" or value > 0) else None
        elif word == "type":
            names = value if isinstance(value, list) else [value]
            read = list(set(names)) if names and all(name in TYPE_NAMES.values() for name in names) else None
        elif word == "enum":
            read = {hashable(item): item for item in value} if value and isinstance(value, list) else None
        elif word == "required":
            read = _names(value)
        elif word == "dependentRequired":
            read = (
                {key: _names(item) or [] for key, item in value.items()} if isinstance(value, dict) else None
            )
        elif word in ("pattern", "uniqueItems"):
            read = value if isinstance(value, str if word == "pattern" else bool) else None
        elif word not in _UNCHECKED:
            return
        node[DOUBT if read is None else word] = True if read is None else read


def _names(value: Any) -> list[str] | None:
    is_readable = isinstance(value, list) and all(isinstance(name, str) for name in value)
    return list(dict.fromkeys(value)) if is_readable else None


def _modern(given: dict[str, Any]) -> dict[str, Any]:
    """The spellings of older drafts in today's words, and `const` as an `enum`."""
    words = dict(given)
    if "const" in words:
        words["enum"] = [words["const"]]
    if isinstance(words.get("items"), list):
        words["prefixItems"], words["items"] = words["items"], words.get("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(words.get(exclusive), bool) and words.pop(exclusive) and bound in words:
            words[exclusive] = words.pop(bound)
    if isinstance(needs := words.get("dependencies"), dict):
        words["dependentRequired"] = {key: item for key, item in needs.items() if isinstance(item, list)}
        words["dependentSchemas"] = {key: item for key, item in needs.items() if isinstance(item, dict)}
    return words


def _drop_contradictions(node: Node) -> None:
    """A schema that no value can fit is a mistake, such as the type "array" beside an enum of its items."""
    empty = (pair for pair in _RANGES if node.keys() >= set(pair) and node[pair[0]] > node[pair[1]])
    dropped = [word for pair in empty for word in pair]
    if (
        "enum" in node
        and "type" in node
        and not any(is_of_type(v, node["type"]) for v in node["enum"].values())
    ):
        dropped += ["enum"] if node["type"] == ["array"] else ["enum", "type"]
    for word in dropped:
        del node[word]
        node[DOUBT] = True
    if node.get("additionalProperties") is False and "required" in node and "patternProperties" not in node:
        node["required"] = [name for name in node["required"] if name in node.get("properties", ())]


def _allow_null(node: Node) -> None:
    inner = dict(node)
    node.clear()
    node["anyOf"] = [inner, {"type": ["null"]}]
