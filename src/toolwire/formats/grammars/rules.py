"""Building blocks for a constraint: rules, in llguidance's dialect of Lark, for values that fit a schema."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from toolwire.core.arguments import schema_types
from toolwire.core.arguments.schema import Schema

# White space is bounded everywhere, or a small model fills its whole reply with it.
OPTIONAL_SPACE = "SPACE?"
_TERMINALS = "SPACE: /[ \\n]{1,8}/\nTEXT: /(.|\\n)*/\n"
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
    "lenient": True,
    # Otherwise only control characters may be escaped, and a model that starts "\u00b3" is led to "\u0003".
    "json_allow_general_unicode_escapes": True,
}
ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}
_FIELDS = {"{index}": "/[0-9]{1,4}/", "{id}": "/[A-Za-z0-9_-]{1,40}/"}
_SUBSCHEMAS = ("items", "anyOf", "oneOf", "prefixItems", "additionalProperties")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def fixed_text(template: str) -> str:
    """The grammar of a piece of markup. Its line breaks are optional, as they are when it is read."""
    # Each tag is a token of its own: the lexer is greedy, and cannot go back into a longer one.
    pieces = filter(None, re.split(r"(\{index\}|\{id\}|\n+)|(?<=>)(?=<)", template))
    return " ".join(
        _FIELDS.get(piece) or (OPTIONAL_SPACE if piece[:1] == "\n" else literal(piece)) for piece in pieces
    )


def _closed(schema: Any) -> Any:
    """A copy of the schema in which an object that lists its properties allows no others by default."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    closed = {key: _closed(value) if key in _SUBSCHEMAS else value for key, value in schema.items()}
    for key in closed.keys() & {"properties", "$defs", "definitions"}:
        closed[key] = {name: _closed(subschema) for name, subschema in closed[key].items()}
    if closed.get("properties") and "allOf" not in closed:
        closed.setdefault("additionalProperties", False)
    return closed


class Rules:
    """Collects rules. Each method returns a piece of grammar that may refer to them."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._names: dict[object, str] = {}

    def grammar(self, start: str) -> str:
        rules = "".join(f"{name}: {body}\n" for name, body in self._bodies.items())
        return f"start: {start}\n{rules}{_TERMINALS}"

    def _rule(self, body: str, options: str = "") -> str:
        name = self._names.setdefault(body, f"rule_{len(self._names)}")
        self._bodies[name + options] = body
        return name

    def any_of(self, choices: Iterable[str]) -> str:
        return self._rule(" | ".join(choices))

    def up_to(self, closer: str) -> str:
        """Any text, up to and with the first `closer`."""
        return self._rule(f"TEXT {literal(closer)}", "[lazy]")

    def json_value(self, schema: Any, root: Schema) -> str:
        whole = {key: root[key] for key in ("$defs", "definitions") if key in root}
        if isinstance(schema, Mapping):
            whole |= schema
        if schema is root:
            whole.setdefault("type", "object")
            if whole.get("properties") == {}:
                whole.setdefault("additionalProperties", False)
        return self._rule("%json " + json.dumps({**_closed(whole), "x-guidance": _JSON_OPTIONS}))

    def raw_values(self, schema: Any, root: Schema, closer: str) -> Iterator[tuple[str, str]]:
        """Each JSON type that a raw value may have, with the grammar of the value and its `closer`."""
        types = schema_types(schema, root) or frozenset(ALL_TYPES)
        if "string" in types:
            words = [
                f"{literal(word)} {literal(closer)}"
                for word in listed_values(schema, root)
                if isinstance(word, str)
            ]
            yield "string", self.any_of(words) if words else self.up_to(closer)
        for kind in sorted(types - {"string"}):
            typed_schema = {"allOf": [_closed(schema) if isinstance(schema, Mapping) else {}, {"type": kind}]}
            words = [PYTHON_WORDS[kind]] if kind in PYTHON_WORDS and not listed_values(schema, root) else []
            value = self.any_of([self.json_value(typed_schema, root), *words])
            yield "number" if kind == "integer" else kind, f"{value} {literal(closer)}"

    def members(self, members: dict[str, str], schema: Schema) -> str:
        """The grammar of the members in order, with commas between. Optional ones may be left out."""
        required = schema.get("required") or ()
        # Built from the last member backwards. `first` matches the remaining members if none came before
        # them, and `later` matches them with a leading comma.
        first = later = '""'
        for key, member in reversed(members.items()):
            optional = key not in required
            first = self._rule(f"{member} {later} | {first}" if optional else f"{member} {later}")
            later = self._rule(f'("," {OPTIONAL_SPACE} {member}){"?" if optional else ""} {later}')
        return first

    def recursive(self, key: object, choices: Iterator[str]) -> str:
        """A rule whose `choices` may ask for the same `key` again, as a schema may refer to itself."""
        if key not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self._bodies[name] = " | ".join(choices)
        return self._names[key]


def resolved(schema: Any, root: Schema) -> Schema:
    """The schema that a local `$ref` points to, or `schema` itself. {} for anything but an object."""
    if isinstance(schema, Mapping) and str(schema.get("$ref")).startswith("#"):
        steps, schema = schema["$ref"].split("/")[1:], root
        for step in steps:
            schema = schema.get(step, {})
    return schema if isinstance(schema, Mapping) else {}


def listed_values(schema: Any, root: Schema) -> list[Any]:
    """The values of a schema's `enum` or `const`, also where it is in an `anyOf` with null."""
    schema = resolved(schema, root)
    options = [branch for branch in schema.get("anyOf", ()) if branch != {"type": "null"}]
    schema = resolved(options[0], root) if len(options) == 1 else schema
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))
