"""The grammars that write arguments as literals: JSON, Python's keyword arguments and Gemma's key:value."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from toolwire.core.arguments import Unreadable, read_arguments, schema_types
from toolwire.core.arguments.schema import Schema
from toolwire.core.errors import LimitError
from toolwire.core.limits import Limits
from toolwire.formats.cursor import SPACE, Cursor, Resumable
from toolwire.formats.grammars.base import (
    DOUBLE_QUOTED,
    Bracketed,
    Lexicon,
    Parsed,
    PastCall,
    Surroundings,
    dump,
)
from toolwire.formats.grammars.rules import (
    ALL_TYPES,
    OPTIONAL_SPACE,
    PYTHON_WORDS,
    Rules,
    fixed_text,
    listed_values,
    literal,
    resolved,
)
from toolwire.formats.markers import Marker, Markers, fill

# The JSON grammars: the arguments alone, or one object that holds the tool's name too.

NOT_A_CALL = "a call has to be an object with just the tool's name and its arguments"
ARGUMENT_KEYS = ("arguments", "parameters", "args")
JSON_LEXICON = Lexicon(('"', "'"))

_USUAL_KEYS = {"name", "type", "id", "index", *ARGUMENT_KEYS}
_USUAL_STARTS = ("{ ", '{ "type" : "function" , ', '{ "type" : "function" , "function" : { ')


@dataclass(frozen=True)
class JsonArguments(Bracketed):
    """{"city": "Oslo"}"""

    is_json: ClassVar[bool] = True

    @property
    def lexicon(self) -> Lexicon:
        return JSON_LEXICON

    def parse(self, text: str, limits: Limits) -> Parsed:
        return Parsed(*read_arguments(text, limits))

    def write(self, call: PastCall) -> str:
        return dump(call.args)

    def constrain(self, rules: Rules, name: str, parameters: Schema) -> str:
        return rules.json_value(parameters, parameters)


@dataclass(frozen=True)
class JsonCall(JsonArguments):
    """{"name": "weather", "arguments": {"city": "Oslo"}}

    Attributes:
        shape: The object as JSON text, with the strings "{name}", "{arguments}", and perhaps "{id}" and
            "{index}". The name may be a key. The usual shape is always read too.
    """

    holds_name: ClassVar[bool] = True
    can_be_listed: ClassVar[bool] = True

    shape: str = '{"name": "{name}", "arguments": "{arguments}"}'

    @property
    def outer_levels(self) -> int:
        return max(2, self.shape.count('{"'))

    @cached_property
    def _spaced(self) -> str:
        """The shape as a marker, in which white space is allowed between any two parts."""
        return json.dumps(json.loads(self.shape), separators=(" , ", " : ")).replace('{"', '{ "')

    @cached_property
    def _up_to_name(self) -> Markers:
        """Markers for the start of a call up to its name. They apply if the name precedes the arguments."""
        up_to_name = "".join(self._spaced.partition('"{name}"')[:2])
        usual = [f'{start}"name" : "{{name}}"' for start in _USUAL_STARTS]
        return Markers(*map(Marker, usual if "{arguments}" in up_to_name else [*usual, up_to_name]))

    @property
    def up_to_arguments(self) -> str:
        """The markup before the arguments. Little other than a call starts with it."""
        start = self._spaced.partition('"{arguments}"')[0]
        # Where the name is the key, any object would start like a call.
        return start + "{" if start.endswith('"{name}" : ') else start

    def starts(self, around: Surroundings, *, sure: bool = False) -> list[str]:
        if not sure:
            return ["{"]
        keys = ("name", "type", "id", "function", *ARGUMENT_KEYS, *json.loads(self.shape))
        return [f'{{ "{key}"' for key in dict.fromkeys(keys)]

    def peek_name(self, cursor: Cursor) -> Resumable[str]:
        yield from cursor.skip(SPACE)
        named = yield from cursor.peek(self._up_to_name)
        return named.fields["name"] if named else ""

    def parse(self, text: str, limits: Limits) -> Parsed:
        try:
            outer, repairs = read_arguments(text, replace(limits, nesting=limits.nesting + self.outer_levels))
        except LimitError:
            raise limits.passed("nesting") from None
        fields = _usual_fields(outer) or _match_shape(json.loads(self.shape), outer) or {}
        name, arguments, call_id = (fields.get(key) for key in ("{name}", "{arguments}", "{id}"))
        if not name or not isinstance(name, str):
            raise Unreadable(NOT_A_CALL)
        if isinstance(arguments, str):
            arguments, inner = read_arguments(arguments, limits)
            repairs = [*repairs, "decoded arguments that were sent as text", *inner]
        elif not isinstance(arguments, dict | None):
            raise Unreadable("the arguments are not a JSON object")
        return Parsed(arguments or {}, repairs, name, call_id if isinstance(call_id, str) else "")

    def write(self, call: PastCall) -> str:
        values = {"name": call.name, "arguments": call.args, "id": call.id, "index": str(call.number)}
        return re.sub(r'"\{(name|arguments|id|index)\}"', lambda field: dump(values[field[1]]), self.shape)

    def constrain(self, rules: Rules, name: str, parameters: Schema) -> str:
        def piece(token: str) -> str:
            if token == '"{arguments}"':
                return rules.json_value(parameters, parameters)
            return literal(dump(name)) if token == '"{name}"' else fixed_text(fill(token, name=name))

        tokens = re.findall(r'"(?:[^"\\]|\\.)*"|[\w.+-]+|\S', self.shape)
        return f" {OPTIONAL_SPACE} ".join(map(piece, tokens))


def _usual_fields(outer: dict[str, Any]) -> dict[str, Any] | None:
    """The fields of {"name": ..., "arguments": ...}, bare or inside OpenAI's {"function": ...}."""
    wrapped = isinstance(outer.get("function"), dict) and outer.keys() <= {"function", "type", "id", "index"}
    inner = outer["function"] if wrapped else outer
    keys = [key for key in ARGUMENT_KEYS if key in inner]
    if not isinstance(inner.get("name"), str) or len(keys) > 1 or inner.keys() - _USUAL_KEYS:
        return None
    return {"{name}": inner["name"], "{arguments}": inner[keys[0]] if keys else None, "{id}": outer.get("id")}


def _match_shape(shape: Any, value: Any) -> dict[str, Any] | None:
    """The part of `value` that stands at each field of `shape`; None if `value` has any other key.

    The shape {"{name}": "{arguments}"} and the value {"f": {}} give {"{name}": "f", "{arguments}": {}}.
    """
    if not isinstance(shape, dict):
        return {shape: value} if isinstance(shape, str) else {}
    if not isinstance(value, dict):
        return None
    found: dict[str, Any] = {}
    for key, item in value.items():
        is_name = key not in shape and "{name}" in shape and "{name}" not in found
        if is_name:
            found["{name}"] = key
        elif key not in shape or key == "{name}":
            return None
        if (inner := _match_shape(shape["{name}" if is_name else key], item)) is None:
            return None
        found |= inner
    return found


# Arguments as Python's keyword arguments. They are parsed as literals, and never evaluated.

_LEXICON = Lexicon(('"""', "'''", '"', "'"), parentheses=True)
_STRING = r'"""(?:\\.|[^\\])*?"""|' r"'''(?:\\.|[^\\])*?'''|" rf"{DOUBLE_QUOTED}|'[^'\\]*+(?:\\.[^'\\]*+)*'"
# Captures the "city" of city="Oslo". Strings are matched too, so that an "=" inside one is skipped.
_STRING_OR_KEYWORD = rf"{_STRING}|(?<![\w.-])([\w.-]++)\s*+="
_SINGLE_QUOTED_RULE = r"""/'([^'\\\x00-\x1f]|\\[\\'"nrt])*'/"""


@dataclass(frozen=True)
class PythonArguments(Bracketed):
    """(city="Oslo", days=3)"""

    opening: ClassVar[str] = "("
    can_be_listed: ClassVar[bool] = True
    list_is_one_expression: ClassVar[bool] = True

    @property
    def lexicon(self) -> Lexicon:
        return _LEXICON

    def parse(self, text: str, limits: Limits) -> Parsed:
        members = re.sub(_STRING_OR_KEYWORD, _keyword_as_key, text[1:-1], flags=re.DOTALL)
        # Repairs such as reading True as true are not reported, since Python's spelling is correct here.
        return Parsed(read_arguments("{" + members + "}", limits)[0])

    def write(self, call: PastCall) -> str:
        return "(" + ", ".join(f"{key}={_python_literal(value)}" for key, value in call.args.items()) + ")"

    def constrain(self, rules: Rules, name: str, parameters: Schema) -> str:
        """Allows each value as JSON, which `parse` accepts too, or as a Python scalar such as True."""
        if "properties" not in parameters:
            member = f"/[A-Za-z_][A-Za-z0-9_]{{0,63}}=/ {rules.json_value({}, parameters)}"
            return f'"(" ({member} ("," {OPTIONAL_SPACE} {member})*)? ")"'
        members = {}
        for key, schema in parameters["properties"].items():
            kinds = sorted(schema_types(schema, parameters) & PYTHON_WORDS.keys())
            words = [PYTHON_WORDS[kind] for kind in kinds]
            if _is_free_text(schema):
                words.append(_SINGLE_QUOTED_RULE)
            value = rules.any_of([rules.json_value(schema, parameters), *words])
            members[key] = f"{literal(key + '=')} {value}"
        return f'"(" {rules.members(members, parameters)} ")"'


def _keyword_as_key(token: re.Match[str]) -> str:
    return token[0] if token[1] is None else f'"{token[1]}":'


def _python_literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dump(key)}: {_python_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_python_literal, value)) + "]"
    return dump(value) if isinstance(value, str) else repr(value)


def _is_free_text(schema: Any) -> bool:
    """Whether the schema allows any string, with no enum, pattern or length."""
    keywords = resolved(schema, {}).keys() - {"title", "description", "default", "examples"}
    return keywords == {"type"} and schema["type"] == "string"


# Gemma's grammar: JSON with bare keys, and with strings between special quotes that have no escapes.

GEMMA_QUOTE = '<|"|>'

# A string that lacks its opening quote, as in {city:Oslo<|"|>}. It is unambiguous only if no part of it could
# be a key or markup.
_UNOPENED_STRING = r'[^{}\[\]<>|",:\s](?:[^{}\[\]<>|",]|,(?![^{}\[\]<>",:]{0,256}+:)){0,4096}?'


@dataclass(frozen=True)
class KeyValue(Bracketed):
    """{city:<|"|>Oslo<|"|>,days:3}"""

    quote: str = GEMMA_QUOTE

    @property
    def markup(self) -> str:
        return self.quote

    @cached_property
    def lexicon(self) -> Lexicon:
        return Lexicon(('"',), self.quote)

    @cached_property
    def _tokens(self) -> re.Pattern[str]:
        """Matches what differs from JSON: specially quoted strings and bare keys."""
        quote = re.escape(self.quote)
        key = rf'(?<=[{{,])(?P<key>(?:(?!{quote})[^{{}}\[\],:<"])++):'
        unopened = rf"(?:(?P<unopened>(?!{quote}){_UNOPENED_STRING}){quote}(?=\s*[,}}]))?"
        return re.compile(rf"{quote}(?P<string>.*?){quote}|{DOUBLE_QUOTED}|{key}{unopened}", re.DOTALL)

    def parse(self, text: str, limits: Limits) -> Parsed:
        repairs = []

        def as_json(token: re.Match[str]) -> str:
            if token["string"] is not None:
                return dump(token["string"])
            if token["key"] is None or token["key"].isspace():
                return token[0]
            if token["unopened"] is None:
                return dump(token["key"].strip()) + ":"
            if self.quote.strip("<>") in token["unopened"]:
                return token[0]  # The opening quote is damaged, not missing: (escape)Oslo<escape>
            repairs.append("added a string's missing opening quote")
            return f"{dump(token['key'].strip())}:{dump(token['unopened'])}"

        arguments, others = read_arguments(self._tokens.sub(as_json, text), limits)
        return Parsed(arguments, [*dict.fromkeys(repairs), *others])

    def write(self, call: PastCall) -> str:
        return self.spell(call.args)

    def spell(self, value: Any) -> str:
        if isinstance(value, Mapping):
            members = (f"{self._spell_key(key)}:{self.spell(item)}" for key, item in value.items())
            return "{" + ",".join(members) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.spell, value)) + "]"
        return self.quote + value + self.quote if isinstance(value, str) else dump(value)

    def _spell_key(self, key: str) -> str:
        return key if re.fullmatch(r"[\w$.-]+( [\w$.-]+)*", key) else self.spell(key)

    def constrain(self, rules: Rules, name: str, parameters: Schema) -> str:
        return self._value_rule(rules, parameters, parameters)

    def _value_rule(self, rules: Rules, schema: Any, root: Schema) -> str:
        schema = resolved(schema, root)
        return rules.recursive((self, id(root), json.dumps(schema)), self._choices(rules, schema, root))

    def _choices(self, rules: Rules, schema: Schema, root: Schema) -> Iterator[str]:
        if options := schema.get("anyOf") or schema.get("oneOf"):
            yield from (self._value_rule(rules, option, root) for option in options)
            return
        if values := listed_values(schema, root):
            yield from (literal(self.spell(value)) for value in values)
            return
        kinds = ["object"] if schema is root else sorted(schema_types(schema, root))
        for kind in kinds or ALL_TYPES:
            if kind == "string":
                yield f"{literal(self.quote)} {rules.up_to(self.quote)}"
            elif kind == "array":
                item = self._value_rule(rules, schema.get("items"), root)
                yield f'"[" ({item} ("," {OPTIONAL_SPACE} {item})*)? "]"'
            elif kind == "object":
                yield f'"{{" {self._members_rule(rules, schema, root)} "}}"'
            else:
                yield rules.json_value({**schema, "type": kind}, root)

    def _members_rule(self, rules: Rules, schema: Schema, root: Schema) -> str:
        if schema.get("properties") or (schema is root and "properties" in schema):
            members = {
                key: f"{literal(key + ':')} {self._value_rule(rules, subschema, root)}"
                for key, subschema in schema["properties"].items()
            }
            return rules.members(members, schema)
        member = (
            f"/[A-Za-z0-9_-]{{1,64}}:/ {self._value_rule(rules, schema.get('additionalProperties'), root)}"
        )
        return f'({member} ("," {OPTIONAL_SPACE} {member})*)?'
