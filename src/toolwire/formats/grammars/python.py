"""Arguments as Python's keyword arguments. They are parsed as literals, and never evaluated."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

from toolwire.core.arguments import read_arguments, schema_types
from toolwire.core.limits import Limits
from toolwire.formats.grammars.base import DOUBLE_QUOTED, Bracketed, Lexicon, Parsed, PastCall, Schema, dump
from toolwire.formats.grammars.rules import OPTIONAL_SPACE, PYTHON_WORDS, Rules, literal, resolved

_LEXICON = Lexicon(('"""', "'''", '"', "'"), parentheses=True)
_STRING = r'"""(?:\\.|[^\\])*?"""|' r"'''(?:\\.|[^\\])*?'''|" rf"{DOUBLE_QUOTED}|'[^'\\]*+(?:\\.[^'\\]*+)*'"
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
        # Python's spelling is right here, so it is no repair.
        return Parsed(read_arguments("{" + members + "}", limits)[0])

    def write(self, call: PastCall) -> str:
        return "(" + ", ".join(f"{key}={_spell(value)}" for key, value in call.args.items()) + ")"

    def constrain(self, rules: Rules, name: str, parameters: Schema) -> str:
        """The values are JSON, which is read too, or Python's own scalars."""
        if "properties" not in parameters:
            member = f"/[A-Za-z_][A-Za-z0-9_]{{0,63}}=/ {rules.json_value({}, parameters)}"
            return f'"(" ({member} ("," {OPTIONAL_SPACE} {member})*)? ")"'
        members = {}
        for key, schema in parameters["properties"].items():
            kinds = sorted(schema_types(schema, parameters) & PYTHON_WORDS.keys())
            words = [PYTHON_WORDS[kind] for kind in kinds]
            words += [_SINGLE_QUOTED_RULE] if _is_free_text(schema) else []
            value = rules.any_of([rules.json_value(schema, parameters), *words])
            members[key] = f"{literal(key + '=')} {value}"
        return f'"(" {rules.members(members, parameters)} ")"'


def _keyword_as_key(token: re.Match[str]) -> str:
    return token[0] if token[1] is None else f'"{token[1]}":'


def _spell(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dump(key)}: {_spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_spell, value)) + "]"
    return dump(value) if isinstance(value, str) else repr(value)


def _is_free_text(schema: Any) -> bool:
    keywords = resolved(schema, {}).keys() - {"title", "description", "default", "examples"}
    return keywords == {"type"} and schema["type"] == "string"
