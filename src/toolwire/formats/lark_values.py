"""Grammar rules for values that fit a JSON schema, in each of the argument grammars."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from toolwire.arguments import schema_types
from toolwire.formats.nested import GEMMA_QUOTE
from toolwire.formats.writing import gemma

Schema = Mapping[str, Any]

# White space is bounded everywhere, or a small model fills its whole reply with it.
SPACE = "SPACE?"
_TERMINALS = "SPACE: /[ \\n]{1,8}/\nTEXT: /(.|\\n)*/\n"
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
    "lenient": True,
}
_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\[\\'"nrt])*'/"""
_SUBSCHEMAS = ("items", "anyOf", "oneOf", "prefixItems", "additionalProperties")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _closed(schema: Any) -> Any:
    """A schema in which an object that lists its properties takes no others, unless it says so."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    closed = {key: _closed(value) if key in _SUBSCHEMAS else value for key, value in schema.items()}
    for key in closed.keys() & {"properties", "$defs", "definitions"}:
        closed[key] = {name: _closed(own) for name, own in closed[key].items()}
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
        whole |= schema if isinstance(schema, Mapping) else {}
        if schema is root:
            whole.setdefault("type", "object")
            if whole.get("properties") == {}:
                whole.setdefault("additionalProperties", False)
        return self._rule("%json " + json.dumps({**_closed(whole), "x-guidance": _JSON_OPTIONS}))

    def raw_values(self, schema: Any, root: Schema, closer: str) -> Iterator[tuple[str, str]]:
        """Each JSON type that a raw value may have, with the grammar of the value and its `closer`."""
        types = schema_types(schema, root) or frozenset(_ALL_TYPES)
        if "string" in types:
            words = [
                f"{literal(word)} {literal(closer)}"
                for word in _listed(schema, root)
                if isinstance(word, str)
            ]
            yield "string", self.any_of(words) if words else self.up_to(closer)
        for kind in sorted(types - {"string"}):
            own = {"allOf": [_closed(schema) if isinstance(schema, Mapping) else {}, {"type": kind}]}
            words = [_PYTHON_WORDS[kind]] if kind in _PYTHON_WORDS and not _listed(schema, root) else []
            value = self.any_of([self.json_value(own, root), *words])
            yield "number" if kind == "integer" else kind, f"{value} {literal(closer)}"

    def python_arguments(self, parameters: Schema) -> str:
        """Keyword arguments. Their values are JSON, which is read too, or Python's own scalars."""
        if "properties" not in parameters:
            member = f"/[A-Za-z_][A-Za-z0-9_]{{0,63}}=/ {self.json_value({}, parameters)}"
            return f'"(" ({member} ("," {SPACE} {member})*)? ")"'
        members = {}
        for key, schema in parameters["properties"].items():
            kinds = sorted(schema_types(schema, parameters) & _PYTHON_WORDS.keys())
            words = [_PYTHON_WORDS[kind] for kind in kinds]
            words += [_SINGLE_QUOTED] if _is_free_text(schema) else []
            value = self.any_of([self.json_value(schema, parameters), *words])
            members[key] = f"{literal(key + '=')} {value}"
        return f'"(" {self._members(members, parameters)} ")"'

    def _members(self, members: dict[str, str], schema: Schema) -> str:
        """The members in order with commas between, leaving out any that are not required."""
        required = schema.get("required") or ()
        first = later = '""'
        for key, member in reversed(members.items()):
            optional = key not in required
            first = self.any_of([f"{member} {later}", *([first] if optional else [])])
            later = self._rule(f'("," {SPACE} {member}){"?" if optional else ""} {later}')
        return first

    def gemma_value(self, schema: Any, root: Schema) -> str:
        schema = _resolved(schema, root)
        # The name comes first, since a schema may refer to itself.
        key = (id(root), json.dumps(schema))
        if key not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self._bodies[name] = " | ".join(self._gemma_choices(schema, root))
        return self._names[key]

    def _gemma_choices(self, schema: Schema, root: Schema) -> Iterator[str]:
        if options := schema.get("anyOf") or schema.get("oneOf"):
            yield from (self.gemma_value(option, root) for option in options)
            return
        if values := _listed(schema, root):
            yield from (literal(gemma(value)) for value in values)
            return
        for kind in ["object"] if schema is root else sorted(schema_types(schema, root)) or _ALL_TYPES:
            if kind == "string":
                yield f"{literal(GEMMA_QUOTE)} {self.up_to(GEMMA_QUOTE)}"
            elif kind == "array":
                item = self.gemma_value(schema.get("items"), root)
                yield f'"[" ({item} ("," {SPACE} {item})*)? "]"'
            elif kind == "object":
                yield f'"{{" {self._gemma_members(schema, root)} "}}"'
            else:
                yield self.json_value({**schema, "type": kind}, root)

    def _gemma_members(self, schema: Schema, root: Schema) -> str:
        if schema.get("properties") or (schema is root and "properties" in schema):
            own = schema["properties"].items()
            return self._members(
                {k: f"{literal(k + ':')} {self.gemma_value(v, root)}" for k, v in own}, schema
            )
        member = f"/[A-Za-z0-9_-]{{1,64}}:/ {self.gemma_value(schema.get('additionalProperties'), root)}"
        return f'({member} ("," {SPACE} {member})*)?'


def _is_free_text(schema: Any) -> bool:
    rules = _resolved(schema, {}).keys() - {"title", "description", "default", "examples"}
    return rules == {"type"} and schema["type"] == "string"


def _resolved(schema: Any, root: Schema) -> Schema:
    if isinstance(schema, Mapping) and str(schema.get("$ref")).startswith("#"):
        steps, schema = schema["$ref"].split("/")[1:], root
        for step in steps:
            schema = schema.get(step, {})
    return schema if isinstance(schema, Mapping) else {}


def _listed(schema: Any, root: Schema) -> list[Any]:
    """The values to which a schema is limited, if it lists them. Being optional does not count."""
    schema = _resolved(schema, root)
    options = [own for own in schema.get("anyOf", ()) if own != {"type": "null"}]
    schema = _resolved(options[0], root) if len(options) == 1 else schema
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))
