"""The JSON grammars: the arguments alone, or one object that holds the tool's name too."""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from toolwire.core.arguments import Unreadable, read_arguments
from toolwire.core.errors import LimitError
from toolwire.core.limits import Limits
from toolwire.formats.cursor import SPACE, Cursor, Resumable
from toolwire.formats.grammars.base import Bracketed, Lexicon, Parsed, PastCall, Schema, Surroundings, dump
from toolwire.formats.grammars.rules import OPTIONAL_SPACE, Rules, fixed_text, literal
from toolwire.formats.markers import Marker, Markers, fill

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
        own = "".join(self._spaced.partition('"{name}"')[:2])
        usual = [f'{start}"name" : "{{name}}"' for start in _USUAL_STARTS]
        return Markers(*map(Marker, usual if "{arguments}" in own else [*usual, own]))

    @property
    def up_to_arguments(self) -> str:
        """The markup before the arguments, which little but a call starts with."""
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
        fields = _usual_fields(outer) or _fields(json.loads(self.shape), outer) or {}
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


def _fields(shape: Any, value: Any) -> dict[str, Any] | None:
    """What `value` has in the place of each field of `shape`; None if it has any other key."""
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
        if (inner := _fields(shape["{name}" if is_name else key], item)) is None:
            return None
        found |= inner
    return found
