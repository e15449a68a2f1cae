"""The tagged grammar: raw values between tags, typed by the tool's schema.

A raw value has no escapes, so a closing tag counts only where the next piece of markup follows it.
"""

import html
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import Any, Literal

from toolwire.core.arguments import DeclaredKeys, Unreadable, means_not_given, read_value
from toolwire.core.arguments.schema import Schema
from toolwire.formats.cursor import SPACE, Resumable, Tape
from toolwire.formats.grammars.base import (
    JSON_TYPES,
    Grammar,
    Parse,
    Parsed,
    PastCall,
    RawValues,
    Surroundings,
    dump,
    without_enclosing_newlines,
)
from toolwire.formats.grammars.rules import OPTIONAL_SPACE, Rules, fixed_text, literal
from toolwire.formats.markers import FIELD, TAG, Hit, Marker, Markers, fill, lead

_NO_VALUE_OPENER = "added a value's missing opening tag"
_NO_TYPE = "typed a value by its schema, since its tag states no type"
_NO_VALUE_CLOSER = "added a value's missing closing tag"
_NO_CALL_CLOSER = "added the call's missing closing tag"
_CDATA_OPEN, _CDATA_CLOSE = "<![CDATA[", "]]>"
_FIRST_TAG = re.compile(r"\s*([\w.-]{0,200}<[^<>\n]{0,200}>)")
_CLOSING_TAG = re.compile(r"</([^<>\s]+)>?")
_BRACKET = re.compile(r"[<>\[\]()|｜]")
_SCALAR = re.compile(r"-?[\d.]+|[Tt]rue|[Ff]alse|null|None")
_LONGEST_OPENER = 256
_ENTITY = re.compile(r"&(?:#\d{1,7}|#x[0-9a-fA-F]{1,6}|lt|gt|amp|quot|apos);")

Escaping = Literal["none", "cdata", "entities", "json"]


@dataclass(frozen=True)
class Tagged(Grammar):
    """<parameter=city>Oslo</parameter>

    Attributes:
        argument: One argument: `{key}`, `{value}` and perhaps `{type}`.
        string_types: The values of `{type}` for a string and for any other value, such as DeepSeek's
            ("true", "false"). If None, `{type}` is the name of the JSON type.
        escapes_keys: Whether a key is written with `&amp;` and `&quot;`.
        escaping: How a string is protected: not at all, in a CDATA section, by XML entities, or as JSON.
    """

    argument: str
    string_types: tuple[str, str] | None = None
    escapes_keys: bool = False
    escaping: Escaping = "none"

    @property
    def markup(self) -> str:
        return self.argument

    def last_marker(self) -> str:
        return self.argument.partition("{value}")[2]

    def starts(self, around: Surroundings, *, sure: bool = False) -> list[str]:
        return [lead(self.argument), around.tail.strip() or around.close]

    def read(self, tape: Tape, around: Surroundings, schema: Schema) -> Resumable[Parse | None]:
        reader = _Reader(tape, _tags(self, around), schema, DeclaredKeys(schema, schema))
        return reader.parse if (yield from reader.read()) else None

    def write(self, call: PastCall) -> str:
        return "".join(self._write_argument(key, value) for key, value in call.args.items())

    def _write_argument(self, key: str, value: Any) -> str:
        is_string = isinstance(value, str)
        kind = self._stated_type(JSON_TYPES[type(value)])
        text = value if is_string and self.escaping != "json" else dump(value)
        if self.escaping == "entities":
            text = html.escape(text, quote=False)
        elif self.escaping == "cdata" and is_string and re.search("[<&\n]", text):
            text = _CDATA_OPEN + text + _CDATA_CLOSE
        return fill(self.argument, key=self._spell_key(key), type=kind, value=text)

    def _stated_type(self, json_type: str) -> str:
        """The text of the `{type}` field for a value of this JSON type."""
        if not self.string_types:
            return json_type
        for_string, for_other = self.string_types
        return for_string if json_type == "string" else for_other

    def _spell_key(self, key: str) -> str:
        return key.replace("&", "&amp;").replace('"', "&quot;") if self.escapes_keys else key

    def unescape(self, raw: str) -> str:
        if self.escaping == "entities":
            return _ENTITY.sub(lambda entity: html.unescape(entity[0]), raw)
        if self.escaping == "cdata" and raw.startswith(_CDATA_OPEN):
            if not raw.endswith(_CDATA_CLOSE):
                raise Unreadable("a CDATA section is not closed")
            return raw[len(_CDATA_OPEN) : -len(_CDATA_CLOSE)]
        return raw

    def constrain(self, rules: Rules, name: str, parameters: Schema) -> str:
        if "properties" not in parameters:
            others = parameters.get("additionalProperties")
            return f"({self._argument_rule(rules, '/[A-Za-z0-9_-]{1,64}/', others, parameters)})*"
        required = parameters.get("required") or ()
        return " ".join(
            f"({self._argument_rule(rules, literal(self._spell_key(key)), schema, parameters)})"
            + ("" if key in required else "?")
            for key, schema in parameters["properties"].items()
        )

    def _argument_rule(self, rules: Rules, key_rule: str, schema: object, root: Schema) -> str:
        before, _, after = self.argument.partition("{value}")
        choices = []
        for kind, raw in rules.raw_values(schema, root, after.rstrip()):
            is_json = self.escaping == "json"
            value = f"{rules.json_value(schema, root)} {literal(after.rstrip())}" if is_json else raw
            stated = self._stated_type(kind)
            start, _, end = fill(before, type=stated).partition("{key}")
            line_break = literal(end[len(end.rstrip()) :])
            choices.append(f"{fixed_text(start)} {key_rule} {fixed_text(end.rstrip())} {line_break} {value}")
        return f"{rules.any_of(choices)} {OPTIONAL_SPACE}"


class _InValue(Enum):
    """What a marker means when it is found inside a raw value."""

    END_OF_VALUE = auto()
    END_OF_CALL = auto()
    ARGUMENT = auto()
    CALL = auto()
    # A loose end is the end of the call with one closing tag missing, as in "<parameter=a>x</function>".
    LOOSE_END = auto()
    # A loose end with the next call right behind it.
    LOOSE_END_THEN_CALL = auto()


class _Tags:
    """The compiled markers of a tagged grammar in one kind of call."""

    def __init__(self, grammar: Tagged, around: Surroundings) -> None:
        opener, _, closer = grammar.argument.partition("{value}")
        tail, close = around.tail.strip(), around.close.strip()
        next_call = (around.head if lead(around.head) else around.open + around.head) + opener
        openers = {opener: "", **_incomplete_openers(opener)}
        self.grammar = grammar
        self.on_own_lines = opener.endswith("\n")
        self.closer = closer.strip()
        self.gap = closer[len(closer.rstrip()) :]
        self._opener = Marker(opener)
        self._opener_words = re.findall(r"\b\w{4}", FIELD.sub(" ", opener))
        is_xml = self.closer.startswith("</")
        self.opening = "<" + self.closer[2:].removesuffix(">") if is_xml else lead(opener)
        self.repairs = {Marker(text): repair for text, repair in openers.items()}
        self.argument = Markers(*self.repairs)
        self.tail = Markers(Marker(tail) if tail else Marker("", then=close))
        self.close = Markers(Marker(close)) if close else Markers()
        # A closer with a namespace, such as "</｜DSML｜", is recognised by it even if the rest is misspelt.
        namespace = close[: close.rfind("｜") + 1] if close.startswith("</") else ""
        after_call = filter(None, (close, namespace, around.open, lead(around.head)))
        # What has to follow a call's tail for the call to end there. None if anything may follow, which is so
        # unless the call has a tail and its block has both an opener and a closer.
        self.after_call = Markers(*map(Marker, after_call)) if tail and close and around.open else None
        self.seen = {
            **{Marker(closer, then=text): _InValue.END_OF_VALUE for text in openers},
            Marker(closer + tail, then="" if tail else close): _InValue.END_OF_CALL,
            Marker("", then=next_call): _InValue.CALL,
            Marker(opener): _InValue.ARGUMENT,
        }
        between = f"{close} {around.open if lead(around.head) else ''}" if around.one_call_a_block else ""
        self.seen[Marker(tail, then=f"{between} {next_call}")] = _InValue.LOOSE_END_THEN_CALL
        self.seen[Marker(tail, then=close)] = _InValue.LOOSE_END
        if tail and close:
            self.seen[Marker(closer, then=close)] = _InValue.LOOSE_END
        self.in_value = Markers(*self.seen)

    def swallowed_markup(self, raw: str, key: str, missing_keys: Collection[str], *, repaired: bool) -> bool:
        """Whether `raw` has swallowed damaged markup, as "Oslo</arg_value>days</arg_key><arg_value>3" has.

        A value may quote tags. If its closer was missing (`repaired`), any unmatched closer in it is damage.
        """
        if repaired and self._ends_in_damaged_closer(raw):
            return True
        before, closer, after = raw.rpartition(self.closer)
        if not closer:
            doubled = self._opener.whole.match(raw.lstrip())
            return doubled is not None and doubled["key"].strip() == key
        if before.count(self.opening) > before.count(closer):
            return False
        return repaired or (self._could_end(before) and self._is_next_argument(after, missing_keys))

    def _ends_in_damaged_closer(self, raw: str) -> bool:
        """True of "Oslo[/parameter]" and "Oslo</paramter>", but not of "<b>Oslo</b>"."""
        text = raw.rstrip()
        end = text[-len(self.closer) - 2 :]
        if _BRACKET.search(end) and any(word in end for word in re.findall(r"\w{4,}", self.closer)):
            return True
        before, bracket, last = text.rpartition("<")
        tag = _CLOSING_TAG.fullmatch(bracket + last)
        return tag is not None and f"<{tag[1]}" not in before

    def _could_end(self, value: str) -> bool:
        """Whether a closer after `value` stands where the model's template would put it."""
        if self.on_own_lines:
            return value.endswith("\n") and not value.isspace()
        return bool(value[-1:].strip())

    def _is_next_argument(self, rest: str, missing_keys: Collection[str]) -> bool:
        """Whether `rest` is nothing, as after a doubled closer, or an argument whose opener is damaged."""
        tag = _FIRST_TAG.match(rest)
        if not rest.strip() or (tag and (self.opening in rest or any(key in tag[1] for key in missing_keys))):
            return True
        start = rest.lstrip()[:_LONGEST_OPENER].partition("\n")[0]
        if any(word in start for word in self._opener_words) and any(key in start for key in missing_keys):
            return True
        # With the whole opener lost, only the next value is left: "Oslo</parameter>3".
        return bool(missing_keys and _SCALAR.fullmatch(rest.strip()))


_tags = lru_cache(maxsize=256)(_Tags)


def _incomplete_openers(opener: str) -> dict[str, str]:
    """Shorter forms of an argument's opener that still have one reading, each with its repair."""
    found = {}
    after_key = list(TAG.finditer(opener, opener.index("{key}")))
    if len(after_key) > 1 and "{" not in after_key[-1][0]:
        found[opener[: after_key[-1].start()]] = _NO_VALUE_OPENER  # <arg_key>city</arg_key>Oslo
    if (untyped := re.sub(r' \w+="\{type\}"', "", opener)) != opener:
        found[untyped] = _NO_TYPE
    return found


@dataclass
class _Argument:
    key: str
    stated_type: str | None
    raw: str
    repairs: list[str]


@dataclass
class _Reader:
    """Reads the arguments of one call, up to and with its tail."""

    tape: Tape
    tags: _Tags
    schema: Schema
    declared: DeclaredKeys
    repairs: list[str] = field(default_factory=list)
    _arguments: list[_Argument] = field(default_factory=list)
    _keys: set[str] = field(default_factory=set)

    def read(self) -> Resumable[bool]:
        """Pass the call, and say whether it was closed."""
        cursor = self.tape.cursor
        while True:
            yield from cursor.skip(SPACE)
            if not (hit := (yield from cursor.accept(self.tags.argument))):
                return bool((yield from cursor.accept(self.tags.tail)))
            key = self._key(hit)
            start = self.tape.mark()
            first_repair = len(self.repairs)
            self._keys.add(key)
            if repair := self.tags.repairs[hit.marker]:
                self.repairs.append(repair)
            if not (found := (yield from self._value())):
                return False
            end, was_last = found
            raw = self.tape.text(start, end)
            if _NO_VALUE_CLOSER in self.repairs[first_repair:]:
                raw = raw.removesuffix(self.tags.gap)
            raw = self._trim(raw)
            self._arguments.append(_Argument(key, hit.fields.get("type"), raw, self.repairs[first_repair:]))
            if was_last:
                return True

    def parse(self) -> Parsed:
        values = RawValues(self.schema, self.tape.limits, self.repairs)
        missing = self.declared.names.keys() - self._keys
        arguments: dict[str, Any] = {}
        for argument in self._arguments:
            key, raw = argument.key, self._checked(argument, missing)
            if means_not_given(raw, key, self.schema):
                self.repairs.append(f"left out {key}, which was empty")
                continue
            value = self._typed(argument, raw, values)
            if arguments.setdefault(key, value) != value:
                raise Unreadable(f"the argument {key!r} is given twice, with different values")
        return Parsed(arguments, tuple(dict.fromkeys(self.repairs)))

    def _checked(self, argument: _Argument, missing: Collection[str]) -> str:
        """The argument's unescaped text. Raises `Unreadable` if its start or its end is ambiguous."""
        raw, repaired = argument.raw, _NO_VALUE_CLOSER in argument.repairs
        is_ambiguous = self.tags.swallowed_markup(raw, argument.key, missing, repaired=repaired)
        if _NO_VALUE_OPENER in argument.repairs:
            raw = raw.lstrip("\r\n")
            # The tag may be there but damaged, as in "arg_value>Oslo" or "[arg_value]Oslo".
            start = raw[: len(self.tags.closer) + 8]
            is_ambiguous |= repaired or bool(re.search("[<>]", start)) or self.tags.opening[1:] in start
        if is_ambiguous:
            raise Unreadable(f"the tags around the argument {argument.key!r} do not match")
        return self.tags.grammar.unescape(raw)

    def _typed(self, argument: _Argument, raw: str, values: RawValues) -> Any:
        grammar = self.tags.grammar
        if grammar.escaping == "json":
            return read_value(raw, self.tape.limits)[0]
        if argument.stated_type is None:
            return values.by_schema(raw, self.declared.schema_of(argument.key))
        string_type = grammar.string_types[0] if grammar.string_types else "string"
        return raw if argument.stated_type == string_type else values.literal(raw)

    def _value(self) -> Resumable[tuple[int, bool] | None]:
        """Pass a value. Returns where the value ended, and whether the call ended with it.

        In "<parameter=a>x</function></tool_call>" the value's closer is missing. Such a loose end counts
        only if no proper end follows, since the value may be quoting those tags.
        """
        tape, cursor = self.tape, self.tape.cursor
        # How many calls have started inside the value and not ended. Their tags are part of the value.
        quoted_calls = 0
        # For each loose end: where the value would end, where reading would resume, and the repair.
        loose_ends: list[tuple[int, int, str]] = []
        while hit := (yield from cursor.until(self.tags.in_value)):
            seen, end = self.tags.seen[hit.marker], tape.mark()
            if seen is _InValue.CALL:
                quoted_calls += 1
                yield from cursor.until(self.tags.argument)
                cursor.advance(1)
            elif quoted_calls:
                cursor.advance(hit.size or 1)
                if seen is _InValue.END_OF_CALL:
                    quoted_calls -= 1
                    yield from cursor.skip(SPACE)
                    yield from cursor.accept(self.tags.close)
            elif seen is _InValue.ARGUMENT and not loose_ends and self._starts_argument(hit, end):
                self.repairs.append(_NO_VALUE_CLOSER)
                return end, False
            elif seen is _InValue.END_OF_VALUE:
                cursor.advance(hit.size)
                return end, False
            elif seen is _InValue.END_OF_CALL:
                cursor.advance(hit.size)
                if (yield from self._call_may_end()):
                    return end, True
            elif seen is _InValue.LOOSE_END_THEN_CALL:
                cursor.advance(hit.size)
                self.repairs.append(_NO_VALUE_CLOSER)
                return end, True
            else:
                if seen is _InValue.LOOSE_END and len(loose_ends) < 2:
                    closed = cursor.ahead(hit.size) == self.tags.closer
                    loose_ends.append((end, end + hit.size, _NO_CALL_CLOSER if closed else _NO_VALUE_CLOSER))
                cursor.advance(hit.size or 1)
        # No proper end came, so a single loose one was the end after all.
        if len(loose_ends) != 1 or quoted_calls or cursor.cut:
            return None
        end, resume, repair = loose_ends[0]
        tape.rewind(resume)
        self.repairs.append(repair)
        return end, True

    def _call_may_end(self) -> Resumable[bool]:
        """Whether the text after the call's tail allows the call to end here. The cursor does not move."""
        if not (after_call := self.tags.after_call):
            return True
        cursor, end = self.tape.cursor, self.tape.mark()
        yield from cursor.skip(SPACE)
        may_end = bool((yield from cursor.peek(after_call))) or cursor.ends_within(after_call)
        self.tape.rewind(end)
        return may_end

    def _starts_argument(self, hit: Hit, position: int) -> bool:
        """Whether an opening tag inside a value is the next argument, and not text that quotes one."""
        if self.tags.on_own_lines and self.tape.text(position - 1, position) != "\n":
            return False
        key = self._key(hit)
        return key not in self._keys and (
            "properties" not in self.schema or bool(self.declared.matching(key))
        )

    def _key(self, hit: Hit) -> str:
        key = hit.fields["key"].strip()
        return key.replace("&quot;", '"').replace("&amp;", "&") if self.tags.grammar.escapes_keys else key

    def _trim(self, raw: str) -> str:
        return without_enclosing_newlines(raw) if self.tags.on_own_lines else raw
