"""Reading a tool's JSON schema: its references, its older drafts, and what it says of keys and types."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

Schema = Mapping[str, Any]

MISSING = "is required and missing"
"""The words with which an invalid call's reason reports a missing argument."""

TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
"""The keywords whose keys are names that the schema's author chose, and whose values are schemas."""

_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_ROOT_ADDRESS = "file:///"  # Only a base for relative `$id`s.
_SEPARATORS = re.compile(r"[\s_.-]+")


class References:
    """Finds what the `$ref`s of one schema point at. Nothing is fetched."""

    def __init__(self, root: Any) -> None:
        self._root = root

    def target(self, reference: Any, base: str = "") -> Any:
        """The schema behind "#/$defs/Row", "#row" or "row.json", or None if the schema does not hold it.

        Args:
            base: The base URI at the place of the reference, as `base_of` returns it.
        """
        if not isinstance(reference, str):
            return None
        address, _, fragment = reference.partition("#")
        fragment = unquote(fragment)
        is_pointer = fragment == "" or fragment.startswith("/")
        if is_pointer and not address and not base:
            return _at_pointer(self._root, fragment)
        address = _joined(base or self.base_of(self._root), address)
        if is_pointer:
            return _at_pointer(self._index.named.get((address, "")), fragment)
        return self._index.named.get((address, fragment))

    def base_of(self, schema: Any) -> str:
        """The base URI of a subschema, which its `$id` and those of its parents determine."""
        return self._index.bases.get(id(schema), "")

    def dynamic_anchors(self, base: str) -> dict[str, Any]:
        """The subschemas at this address by their `$dynamicAnchor`. A `$recursiveAnchor` is named ""."""
        return self._index.dynamic.get(base, {})

    @cached_property
    def _index(self) -> "_Index":
        return _Index(self._root)


class _Index:
    """The names that `$id`, `$anchor` and `$dynamicAnchor` give to the parts of a schema."""

    def __init__(self, root: Any) -> None:
        self.named: dict[tuple[str, str], Any] = {}
        self.bases: dict[int, str] = {}
        self.dynamic: dict[str, dict[str, Any]] = {}
        self._ref_stands_alone = ref_stands_alone(root)
        pending = [(root, _ROOT_ADDRESS)]
        self.named[_ROOT_ADDRESS, ""] = root
        while pending:
            node, base = pending.pop()
            if isinstance(node, list):
                pending += [(item, base) for item in node]
            elif isinstance(node, Mapping) and id(node) not in self.bases:
                base = self._add(node, base)
                for keyword, value in node.items():
                    if keyword in SCHEMA_MAPS and isinstance(value, Mapping):
                        pending.append((list(value.values()), base))
                    elif keyword not in _DATA_KEYWORDS:
                        pending.append((value, base))

    def _add(self, node: Schema, base: str) -> str:
        declared_id = node.get("$id")
        if isinstance(declared_id, str) and not (self._ref_stands_alone and "$ref" in node):
            address, _, fragment = declared_id.partition("#")  # Draft 7 writes an anchor as "$id": "#row".
            base = _joined(base, address)
            self.named.setdefault((base, fragment), node)
        self.bases[id(node)] = base
        if isinstance(anchor := node.get("$anchor"), str):
            self.named.setdefault((base, anchor), node)
        if isinstance(anchor := node.get("$dynamicAnchor"), str):
            self.named.setdefault((base, anchor), node)
            self.dynamic.setdefault(base, {})[anchor] = node
        if node.get("$recursiveAnchor") is True:
            self.dynamic.setdefault(base, {})[""] = node
        return base


def ref_stands_alone(root: Any) -> bool:
    """Whether the schema names draft 7 or an earlier one, which ignore every keyword beside a `$ref`."""
    return isinstance(root, Mapping) and "/draft-0" in str(root.get("$schema"))


def _joined(base: str, address: str) -> str:
    try:
        return urljoin(base, address) if address else base
    except ValueError:
        return address


def _at_pointer(node: Any, pointer: str) -> Any:
    for step in pointer.split("/")[1:]:
        if isinstance(node, list):
            node = node[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(node) else None
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def in_draft_2020(node: Schema) -> dict[str, Any]:
    """A copy of one subschema, with the spellings of older drafts replaced by those of 2020-12."""
    keywords = dict(node)
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords.pop("items")
        if "additionalItems" in keywords:
            keywords["items"] = keywords.pop("additionalItems")
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(keywords.get(exclusive), bool):  # Draft 4: {"minimum": 0, "exclusiveMinimum": true}
            is_exclusive = keywords.pop(exclusive)
            if is_exclusive and bound in keywords:
                keywords[exclusive] = keywords.pop(bound)
    if isinstance(keywords.get("dependencies"), dict):
        for key, needed in keywords.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(needed, list) else "dependentSchemas"
            if isinstance(keywords.get(keyword, {}), dict):
                keywords[keyword] = {**keywords.get(keyword, {}), key: needed}
    # Draft 3 puts "required": true on each property. That becomes an entry in the parent's list.
    if isinstance(keywords.get("required"), bool):
        del keywords["required"]
    if isinstance(properties := keywords.get("properties"), dict):
        marked = [
            key
            for key, subschema in properties.items()
            if isinstance(subschema, dict) and subschema.get("required") is True
        ]
        if marked and isinstance(listed := keywords.get("required", []), list):
            keywords["required"] = listed + [key for key in marked if key not in listed]
    return keywords


class DeclaredKeys:
    """The keys that an object's schema declares, in any of its branches.

    Attributes:
        names: The schema of each declared key.
        required: The keys that some branch requires.
        always_required: The keys that the schema itself requires, whichever branch applies.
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
                self.names |= {
                    key: subschema if self.names.get(key, subschema) == subschema else {}
                    for key, subschema in properties.items()
                }
            if isinstance(required := part.get("required"), list):
                self.required.update(key for key in required if isinstance(key, str))
            self._others = part.get("additionalProperties", self._others)
            others = (
                part.get(keyword, False) for keyword in ("additionalProperties", "unevaluatedProperties")
            )
            self.allows_others |= any(other not in (False, None) for other in others)
            self.allows_others |= bool(part.get("patternProperties"))
        self.names |= {key: {} for key in sorted(self.required) if key not in self.names}

    def matching(self, key: str) -> list[str]:
        """The declared keys that equal `key` but for case and separators: "dryRun" finds "dry_run"."""
        return [key] if key in self.names else self._by_normalized_key.get(normalized_key(key), [])

    def meant_by(self, key: str) -> str | None:
        """The one declared key that `key` stands for, if any."""
        found = self.matching(key)
        if len(found) != 1:
            return None
        # Where other keys are allowed, "Accept" may be meant as it is, beside an optional "accept".
        return found[0] if found[0] == key or not self.allows_others or found[0] in self.required else None

    def schema_of(self, key: str) -> Any:
        """The schema of the value under `key`, which may be misspelt or undeclared."""
        declared_key = self.meant_by(key)
        return self._others if declared_key is None else self.names[declared_key]

    @cached_property
    def _by_normalized_key(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.names:
            found.setdefault(normalized_key(name), []).append(name)
        return found


def normalized_key(key: str) -> str:
    """The key in lower case without separators, so that "dryRun" and "dry_run" compare equal."""
    return _SEPARATORS.sub("", key).lower() or key


def means_not_given(value: Any, key: str, parameters: Any) -> bool:
    """Whether `value` is blank text for an optional argument that cannot be a string."""
    if not isinstance(value, str) or value.strip():
        return False
    declared = DeclaredKeys(parameters, parameters)
    declared_key = declared.meant_by(key)
    if not declared_key or declared_key in declared.required:
        return False
    types = schema_types(declared.names[declared_key], parameters)
    return bool(types) and "string" not in types


def schema_types(schema: Any, root: Any = None) -> frozenset[str]:
    """The JSON types that `schema` allows; empty where it allows anything or does not say."""
    return types_of(branches_of(schema, schema if root is None else root))


def item_schema(schema: Any, root: Any) -> Any:
    """The schema of an array's items, if it has one."""
    return next((part["items"] for part in _parts(schema, root) if "items" in part), None)


def branches_of(schema: Any, root: Any) -> list[Schema]:
    """The plain schemas behind `$ref`, `anyOf`, `oneOf` and a lone `allOf`."""
    found: list[Schema] = []
    pending, seen, references = [schema], set(), References(root)
    while pending:
        node = pending.pop()
        if not isinstance(node, Mapping):
            found.append({})
            continue
        if id(node) in seen:
            continue
        seen.add(id(node))
        options = node.get("anyOf") or node.get("oneOf")
        all_of = node.get("allOf")
        if "type" in node:
            found.append(node)
        elif isinstance(node.get("$ref"), str):
            pending.append(references.target(node["$ref"]))
        elif isinstance(options, list):
            pending += options
        elif isinstance(all_of, list) and len(all_of) == 1:
            pending += all_of
        else:
            found.append(node)
    return found


def _parts(schema: Any, root: Any) -> Iterator[Schema]:
    """A schema and every subschema that describes the same value."""
    pending, seen, references = [schema], set(), References(root)
    while pending:
        node = pending.pop()
        if not isinstance(node, Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        yield node
        pending += [node.get("then"), node.get("else")]
        if isinstance(node.get("$ref"), str):
            pending.append(references.target(node["$ref"]))
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(node.get(keyword), list):
                pending += node[keyword]


def types_of(branches: list[Schema]) -> frozenset[str]:
    """The JSON types that any of the branches allows; empty if one of them allows anything."""
    per_branch = [declared_types(branch) for branch in branches]
    return frozenset().union(*per_branch) if all(per_branch) else frozenset()


def declared_types(schema: Schema) -> frozenset[str]:
    """The JSON types that a schema's `type`, `const` or `enum` states; empty if they state none."""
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
