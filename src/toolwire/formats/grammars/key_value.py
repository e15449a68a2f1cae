"""Gemma's grammar: JSON with bare keys, and with strings between special quotes that have no escapes."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from toolwire.core.arguments import read_arguments, schema_types
from toolwire.core.limits import Limits
from toolwire.formats.grammars.base import DOUBLE_QUOTED, Bracketed, Lexicon, Parsed, PastCall, Schema, dump
from toolwire.formats.grammars.rules import ALL_TYPES, OPTIONAL_SPACE, Rules, listed_values, literal, resolved

GEMMA_QUOTE = '<|"|>'

# A string that lacks its opening quote has one reading only if nothing in it could be a key or markup.
_UNOPENED = r'[^{}\[\]<>|",:\s](?:[^{}\[\]<>|",]|,(?![^{}\[\]<>",:]{0,256}+:)){0,4096}?'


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
        quote = re.escape(self.quote)
        key = rf'(?<=[{{,])(?P<key>(?:(?!{quote})[^{{}}\[\],:<"])++):'
        unopened = rf"(?:(?P<unopened>(?!{quote}){_UNOPENED}){quote}(?=\s*[,}}]))?"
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
        for kind in ["object"] if schema is root else sorted(schema_types(schema, root)) or ALL_TYPES:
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
                key: f"{literal(key + ':')} {self._value_rule(rules, own, root)}"
                for key, own in schema["properties"].items()
            }
            return rules.members(members, schema)
        member = (
            f"/[A-Za-z0-9_-]{{1,64}}:/ {self._value_rule(rules, schema.get('additionalProperties'), root)}"
        )
        return f'({member} ("," {OPTIONAL_SPACE} {member})*)?'
