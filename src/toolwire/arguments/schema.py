"""What a tool's JSON schema says of keys and types, and the repairs that follow from it."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from toolwire.arguments.literals import Unreadable
from toolwire.arguments.reading import read_value
from toolwire.errors import LimitError

Schema = Mapping[str, Any]

MISSING = "is required and missing"
"""In the reason of each call that lacks a required argument."""

TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_SEPARATORS = re.compile(r"[\s_.-]+")


class DeclaredKeys:
    """The keys that an object's schema declares, in any of its branches.

    Attributes:
        names: The schema of each declared key.
        required: The keys that some branch requires.
        always_required: Those that the schema itself does.
        allows_others: Whether the schema expressly allows undeclared keys.
    """

    def __init__(self, schema: Any, root: Any) -> None:
        self.names: dict[str, Any] = {}
        self.required: set[str] = set()
        listed = schema.get("required") if isinstance(schema, Mapping) else None
        self.always_required = [key for key in listed if isinstance(key, str)] if type(listed) is list else []
        self.allows_others = False
        self._others: Any = None
        for part in _parts(schema, root):
            if isinstance(properties := part.get("properties"), Mapping):
                # Where branches disagree about a key, nothing is known of its type.
                self.names |= {k: v if self.names.get(k, v) == v else {} for k, v in properties.items()}
            if isinstance(required := part.get("required"), list):
                self.required.update(key for key in required if isinstance(key, str))
            self._others = part.get("additionalProperties", self._others)
            others = (part.get(word, False) for word in ("additionalProperties", "unevaluatedProperties"))
            self.allows_others |= any(other not in (False, None) for other in others)
            self.allows_others |= bool(part.get("patternProperties"))
        self.names |= {key: {} for key in sorted(self.required) if key not in self.names}

    def matching(self, key: str) -> list[str]:
        """The declared keys that equal `key` but for case and separators: "dryRun" finds "dry_run"."""
        return [key] if key in self.names else self._by_letters.get(_letters(key), [])

    def meant_by(self, key: str) -> str | None:
        """The one declared key that `key` stands for, if any."""
        found = self.matching(key)
        if len(found) != 1:
            return None
        # Where other keys are allowed, "Accept" may be meant as it is, beside an optional "accept".
        return found[0] if found[0] == key or not self.allows_others or found[0] in self.required else None

    def schema_of(self, key: str) -> Any:
        """The schema of the value under `key`, which may be misspelt or undeclared."""
        own = self.meant_by(key)
        return self._others if own is None else self.names[own]

    @cached_property
    def _by_letters(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.names:
            found.setdefault(_letters(name), []).append(name)
        return found


def _letters(key: str) -> str:
    return _SEPARATORS.sub("", key).lower() or key


def means_not_given(value: Any, key: str, parameters: Any) -> bool:
    """Whether `value` is blank text for an optional argument that cannot be a string."""
    if not isinstance(value, str) or value.strip():
        return False
    declared = DeclaredKeys(parameters, parameters)
    own = declared.meant_by(key)
    types = schema_types(declared.names[own], parameters) if own and own not in declared.required else ()
    return bool(types) and "string" not in types


def schema_types(schema: Any, root: Any = None) -> frozenset[str]:
    """The JSON types that `schema` allows; empty where it allows anything or does not say."""
    return _types(_branches(schema, schema if root is None else root))


def item_schema(schema: Any, root: Any) -> Any:
    """The schema of an array's items, if it has one."""
    return next((part["items"] for part in _parts(schema, root) if "items" in part), None)


def fit_to_schema(args: dict[str, Any], parameters: Any) -> tuple[dict[str, Any], list[str]]:
    """`args` after repairs such as "3" to 3 and "dryRun" to "dry_run", and a list of those repairs."""
    repairs: list[str] = []
    return _fit(args, parameters, parameters, "", repairs), repairs


def _fit(value: Any, schema: Any, root: Any, path: str, repairs: list[str]) -> Any:
    branches = _branches(schema, root)
    allowed = _types(branches)
    if allowed and not _is_allowed(value, allowed):
        retyped = _retype(value, allowed)
        if retyped is not value:
            repairs.append(f"read {path} as {TYPE_NAMES[type(retyped)]}, as its schema says")
            value = retyped
    if not isinstance(value, (dict, list)):
        return value
    kind = TYPE_NAMES[type(value)]
    fitting = [branch for branch in branches if kind in (_own_types(branch) or {kind})]
    if len(fitting) != 1:
        if isinstance(value, dict) and not path:
            return _respell_keys(value, DeclaredKeys(schema, root), "", repairs)
        return value
    shape = fitting[0]
    if isinstance(value, list):
        if "prefixItems" in shape or not shape.get("items"):
            return value
        return [_fit(item, shape["items"], root, f"{path}[{i}]", repairs) for i, item in enumerate(value)]
    known = shape.get("properties")
    known = known if isinstance(known, Mapping) else {}
    other = shape.get("additionalProperties")
    prefix = f"{path}." if path else ""
    if not value.keys() <= known.keys():
        value = _respell_keys(value, DeclaredKeys(shape, root), prefix, repairs)
    return {
        key: _fit(item, known.get(key, other), root, prefix + key, repairs) for key, item in value.items()
    }


def _respell_keys(
    value: dict[str, Any], declared: DeclaredKeys, prefix: str, repairs: list[str]
) -> dict[str, Any]:
    meant = {key: declared.meant_by(key) or key for key in value}
    values: dict[str, set[str]] = {}
    for key, own in meant.items():
        values.setdefault(own, set()).add(repr(value[key]))
    respelt = {}
    for key, own in meant.items():
        if own != key and len(values[own]) == 1:
            repairs.append(f"read the key {prefix + key!r} as {own!r}")
            respelt[own] = value[key]
        else:
            respelt[key] = value[key]
    return respelt


def _is_allowed(value: Any, allowed: frozenset[str]) -> bool:
    kind = TYPE_NAMES.get(type(value))
    return kind in allowed or (kind == "integer" and "number" in allowed)


def _retype(value: Any, allowed: frozenset[str]) -> Any:
    candidate = value
    if isinstance(value, str):
        try:
            candidate, _ = read_value(value)
        except (Unreadable, LimitError):
            return value
    elif type(value) is int and "string" in allowed and "boolean" not in allowed:
        return str(value)  # Not floats: 1.10 and 1.1 are one number and two strings.
    exact = isinstance(candidate, float) and candidate.is_integer() and abs(candidate) < 2**53
    if exact and "number" not in allowed:
        candidate = int(candidate)
    return candidate if _is_allowed(candidate, allowed) else value


def _branches(schema: Any, root: Any) -> list[Schema]:
    """The plain schemas behind `$ref`, `anyOf`, `oneOf` and a lone `allOf`."""
    found: list[Schema] = []
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if not isinstance(node, Mapping):
            found.append({})
            continue
        if id(node) in seen:
            continue
        seen.add(id(node))
        options = node.get("anyOf") or node.get("oneOf")
        every = node.get("allOf")
        if "type" in node:
            found.append(node)
        elif isinstance(node.get("$ref"), str):
            pending.append(follow(node["$ref"], root))
        elif isinstance(options, list):
            pending += options
        elif isinstance(every, list) and len(every) == 1:
            pending += every
        else:
            found.append(node)
    return found


def _parts(schema: Any, root: Any) -> Iterator[Schema]:
    """A schema and every subschema that describes the same value."""
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if not isinstance(node, Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        pending += [node.get("then"), node.get("else")]
        if isinstance(node.get("$ref"), str):
            pending.append(follow(node["$ref"], root))
        for word in ("anyOf", "oneOf", "allOf"):
            pending += node[word] if isinstance(node.get(word), list) else []


def follow(pointer: str, root: Any) -> Any:
    """What a reference such as "#/$defs/Row" points at. Any other kind of reference gives None."""
    start, *steps = unquote(pointer).split("/")
    node = root if start == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = node[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(node) else None
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def _types(branches: list[Schema]) -> frozenset[str]:
    each = [_own_types(branch) for branch in branches]
    return frozenset().union(*each) if all(each) else frozenset()


def _own_types(schema: Schema) -> frozenset[str]:
    declared = schema.get("type")
    if declared is not None:
        names = declared if isinstance(declared, list) else [declared]
        if not all(name in TYPE_NAMES.values() for name in names):
            return frozenset()
        return frozenset([*names, "null"] if schema.get("nullable") is True else names)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return frozenset()
    return frozenset(TYPE_NAMES.get(type(value), "string") for value in values)
