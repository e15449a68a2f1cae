"""Arguments as elements that are named after them, and that nest for lists and objects."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from toolwire.core.arguments import DeclaredKeys, Unreadable, item_schema, means_not_given, schema_types
from toolwire.core.arguments.schema import Schema
from toolwire.core.errors import LimitError
from toolwire.core.limits import DEFAULT_LIMITS
from toolwire.formats.cursor import SPACE, Resumable, Tape
from toolwire.formats.grammars.base import (
    Grammar,
    Parse,
    Parsed,
    PastCall,
    RawValues,
    Surroundings,
    dump,
    without_enclosing_newlines,
)
from toolwire.formats.grammars.rules import OPTIONAL_SPACE, Rules, literal, resolved
from toolwire.formats.markers import Marker, Markers, fill, lead

_KEY = r"[^<>/\s][^<>\n]{0,255}?"


@dataclass
class _Element:
    """An element inside a value. `start` and `end` enclose its content."""

    key: str
    start: int
    end: int = 0
    children: list["_Element"] = field(default_factory=list)


@dataclass(frozen=True)
class Elements(Grammar):
    """<city>Oslo</city><tags><item>a</item></tags>

    Attributes:
        opener: The tag before a value, with `{key}`.
        closer: The tag after it, with `{key}`.
        item: The key of a list's items. If empty, lists and objects are written as JSON.
        gap: Written after each argument.
    """

    opener: str = "<{key}>"
    closer: str = "</{key}>"
    item: str = ""
    gap: str = ""

    @property
    def markup(self) -> str:
        return self.opener + self.closer

    def starts(self, around: Surroundings, *, sure: bool = False) -> list[str]:
        return [self.opener, around.tail.strip() or around.close]

    def read(self, tape: Tape, around: Surroundings, schema: Schema) -> Resumable[Parse | None]:
        cursor, tags = tape.cursor, _tags(self, around)
        arguments: list[tuple[str, str]] = []
        while True:
            yield from cursor.skip(SPACE)
            if (yield from cursor.accept(tags.tail)):
                return lambda: self._parse(arguments, RawValues(schema, tape.limits, []))
            hit = yield from cursor.peek(tags.any)
            if not hit or hit.marker is not tags.opener:
                return None
            cursor.advance(hit.size)
            key, start = hit.fields["key"].strip(), tape.mark()
            is_text = schema_types(DeclaredKeys(schema, schema).schema_of(key), schema) == {"string"}
            if (end := (yield from _pass_content(tape, tags, key, nests=not is_text))) is None:
                return None
            raw = tape.text(start, end)
            call_end = around.tail.strip() or around.close.strip()
            if call_end in raw and fill(self.opener, key=key).strip() in raw.partition(call_end)[2]:
                return None  # The value's closer is missing, and it has run on into the next call.
            arguments.append((key, raw))

    def _parse(self, arguments: list[tuple[str, str]], values: RawValues) -> Parsed:
        declared = DeclaredKeys(values.root, values.root)
        parsed: dict[str, Any] = {}
        for key, content in arguments:
            raw = self._trim(content)
            schema = declared.schema_of(key)
            may_be_empty_container = self.item and schema_types(schema, values.root) & {"array", "object"}
            if not may_be_empty_container and means_not_given(raw, key, values.root):
                values.repairs.append(f"left out {key}, which was empty")
                continue
            value = self._value(raw, schema, values)
            if parsed.setdefault(key, value) != value:
                raise Unreadable(f"the argument {key!r} is given twice, with different values")
        return Parsed(parsed, values.repairs)

    def _trim(self, raw: str) -> str:
        return without_enclosing_newlines(raw) if self.opener.endswith("\n") else raw

    @cached_property
    def _any_tag(self) -> re.Pattern[str]:
        closer, opener = (re.escape(tag.strip()) for tag in (self.closer, self.opener))
        return re.compile(f"{closer}|{opener}".replace(re.escape("{key}"), f"({_KEY})"))

    def _value(self, raw: str, schema: Any, values: RawValues) -> Any:
        types = schema_types(schema, values.root)
        may_nest = self.item and (not types or types & {"array", "object"})
        if may_nest and self._any_tag.match(raw.lstrip()):
            return self._typed(raw, self._tree(raw, values), schema, values)
        # Where every tag has a special prefix, one inside a value can only be damaged markup.
        if len(lead(self.opener)) > 1 and self._any_tag.search(raw):
            raise Unreadable("the tags inside an argument do not match")
        return self._typed(raw, _Element("", 0, len(raw)), schema, values, trim=False)

    def _tree(self, raw: str, values: RawValues) -> _Element:
        """Parse the nested elements in `raw`. Returns a root element that spans all of it."""
        path = [_Element("", 0, len(raw))]
        for tag in self._any_tag.finditer(raw):
            closed, opened = tag.groups()
            if opened:
                path[-1].children.append(element := _Element(opened, tag.end()))
                path.append(element)
                if len(path) > values.limits.nesting + 1:
                    raise values.limits.passed("nesting")
            elif closed == path[-1].key:
                path.pop().end = tag.start()
            else:
                raise Unreadable("the tags inside an argument do not match")
        if len(path) > 1:
            raise Unreadable("the tags inside an argument do not match")
        return path[0]

    def _typed(
        self, raw: str, element: _Element, schema: Any, values: RawValues, *, trim: bool = True
    ) -> Any:
        """The JSON value of an element: a list if its children are items, an object, or a scalar."""
        types = schema_types(schema, values.root)
        if not element.children or types == {"string"}:
            text = raw[element.start : element.end]
            if self.item and not text.strip() and "string" not in types and types & {"array", "object"}:
                return [] if "array" in types else {}
            return values.by_schema(self._trim(text) if trim else text, schema)
        self._refuse_loose_text(raw, element)
        is_list = all(child.key == self.item for child in element.children)
        if is_list and ("array" in types or "object" not in types):
            items = item_schema(schema, values.root)
            return [self._typed(raw, child, items, values) for child in element.children]
        declared = DeclaredKeys(schema, values.root)
        members = {
            child.key: self._typed(raw, child, declared.schema_of(child.key), values)
            for child in element.children
        }
        if len(members) < len(element.children):
            raise Unreadable("a key is given twice inside an argument")
        return members

    def _refuse_loose_text(self, raw: str, element: _Element) -> None:
        """Raise if there is text beside the child elements, as in "a<item>b</item>"."""
        edges = [
            element.start,
            *(offset for child in element.children for offset in (child.start, child.end)),
            element.end,
        ]
        gaps = (raw[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        if any(self._any_tag.sub("", gap).strip() for gap in gaps):
            raise Unreadable("the tags inside an argument do not match")

    def write(self, call: PastCall) -> str:
        return "".join(
            self._element(key, self._content(value)) + self.gap for key, value in call.args.items()
        )

    def _element(self, key: str, content: str) -> str:
        return fill(self.opener, key=key) + content + fill(self.closer, key=key)

    def _content(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        # Elements cannot tell ["1"] from [1], so such a value is written as JSON, which is read too.
        try:
            nested = self._nested(value)
            if self.item:
                read_back = self._value(nested, None, RawValues({}, DEFAULT_LIMITS, []))
                if repr(read_back) == repr(value):
                    return nested
        except (Unreadable, LimitError):
            pass
        return dump(value)

    def _nested(self, value: Any) -> str:
        if isinstance(value, dict):
            return "".join(self._element(key, self._nested(item)) for key, item in value.items())
        if isinstance(value, list):
            return "".join(self._element(self.item, self._nested(item)) for item in value)
        return value if isinstance(value, str) else dump(value)

    def constrain(self, rules: Rules, name: str, parameters: Schema) -> str:
        return self._members_rule(rules, parameters, parameters)

    def _members_rule(self, rules: Rules, schema: Schema, root: Schema) -> str:
        required = schema.get("required") or ()
        members = []
        for key, subschema in (schema.get("properties") or {}).items():
            member = f"({self._element_rule(rules, key, subschema, root)} {OPTIONAL_SPACE})"
            members.append(member if key in required else f"{member}?")
        return " ".join(members)

    def _element_rule(self, rules: Rules, key: str, schema: Any, root: Schema) -> str:
        choices = self._content_rules(rules, fill(self.closer, key=key), schema, root)
        content = rules.recursive((self, key, id(root), json.dumps(schema)), choices)
        return f"{literal(fill(self.opener, key=key))} {content}"

    def _content_rules(self, rules: Rules, closer: str, schema: Any, root: Schema) -> Iterator[str]:
        yield from (rule for _, rule in rules.raw_values(schema, root, closer))
        if not self.item:
            return
        resolved_schema = resolved(schema, root)
        for branch in resolved_schema.get("anyOf") or [resolved_schema]:
            option = resolved(branch, root)
            if option.get("type") == "array":
                item = self._element_rule(rules, self.item, option.get("items"), root)
                yield f"({item})* {literal(closer)}"
            elif option.get("properties"):
                yield f"{self._members_rule(rules, option, root)} {literal(closer)}"


class _Tags:
    """The compiled markers of an element grammar in one kind of call."""

    def __init__(self, grammar: Elements, around: Surroundings) -> None:
        tail = around.tail.strip()
        self.opener = Marker(grammar.opener)
        self.any = Markers(Marker(grammar.closer), self.opener)
        self.tail = Markers(Marker(tail) if tail else Marker("", then=around.close))
        self.after_closer = Markers(Marker(tail or around.close), self.opener)


_tags = lru_cache(maxsize=256)(_Tags)


def _pass_content(tape: Tape, tags: _Tags, key: str, *, nests: bool) -> Resumable[int | None]:
    """Pass an element's content and its closer. Returns where the content ended; None if it never did.

    With `nests`, the content may hold elements of the same name, whose closers are skipped.
    """
    cursor, depth = tape.cursor, 1
    while hit := (yield from cursor.until(tags.any)):
        end = tape.mark()
        cursor.advance(hit.size)
        if hit.fields["key"].strip() != key:
            continue
        if hit.marker is tags.opener:
            if nests:
                depth += 1
        elif depth > 1:
            depth -= 1
        else:
            # As in the tagged grammar, a closer counts only where more markup follows it.
            yield from cursor.skip(SPACE)
            if (yield from cursor.peek(tags.after_closer)):
                return end
    return None
