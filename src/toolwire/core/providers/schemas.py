"""Rewrites of a tool's JSON schema, for providers that refuse a construct or silently drop it.

A rewrite never rules out arguments that the tool accepts. A constraint that a provider cannot carry moves
into the description, where the model still reads it; the tool checks its arguments as before.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from toolwire.core.arguments.schema import SCHEMA_MAPS, TYPE_NAMES, References, in_draft_2020
from toolwire.core.conversation import Json, to_json

_CHILDREN = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "contains", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
_ANY_TYPE = ("string", "number", "boolean", "object", "array", "null")
# Names from Python and Java that hand-written schemas use for JSON types.
_TYPE_ALIASES = {
    **{kind.__name__: name for kind, name in TYPE_NAMES.items()},
    "none": "null",
    "tuple": "array",
    "double": "number",
    "long": "integer",
}
_USUAL_TYPES: dict[str, Any] = {
    **dict.fromkeys(("description", "title", "pattern", "format", "$ref"), str),
    **dict.fromkeys(("enum", "required", "anyOf", "oneOf", "allOf", "prefixItems"), list),
    **dict.fromkeys(SCHEMA_MAPS, dict),
    **dict.fromkeys(("items", "additionalProperties"), dict | bool),
    **dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), int | float
    ),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
}
# Keywords that can declare keys which `properties` does not list.
_ADD_KEYS = (
    *("allOf", "anyOf", "oneOf", "if", "dependentSchemas"),
    *("patternProperties", "propertyNames", "unevaluatedProperties"),
)
_META = ("$schema", "$id", "$comment", "discriminator")
_OLLAMA_KEEPS = frozenset({"type", "description", "enum", "items", "anyOf", "properties", "required"})
_BOUNDS = (
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "maxItems",
)
_STRICT_KEYWORDS = frozenset(
    {"type", "title", "description", "enum", "items", "properties", "required", "additionalProperties"}
)
_NOT_WORTH_DESCRIBING = frozenset({"title", *_META})
# Each reference may be used twice by the one before, so inlining all of them can be exponential.
_MOST_INLINED = 20_000
_MOST_BRANCHES = 500


def rewrite_schema(schema: Any, rules: Iterable[str]) -> Json:
    rewritten = dict(schema) if isinstance(schema, Mapping) else {}
    for rule in rules:
        # A rule that fails on a broken schema is skipped. The server decides whether it takes the result.
        with suppress(AttributeError, TypeError, ValueError, LookupError, RecursionError, OverflowError):
            rewritten = SCHEMA_RULES[rule](rewritten)
    return rewritten


def _map_children(node: Json, change: Callable[[Json], Json]) -> Json:
    """A copy of the node with `change` applied to each of its direct subschemas."""

    def changed(child: Any) -> Any:
        if isinstance(child, list):
            return [changed(item) for item in child]
        return change(child) if isinstance(child, dict) else child

    mapped = dict(node)
    for key, value in node.items():
        if key in SCHEMA_MAPS and isinstance(value, dict):
            mapped[key] = {name: changed(child) for name, child in value.items()}
        elif key in _CHILDREN:
            mapped[key] = changed(value)
    return mapped


def _everywhere(change: Callable[[Json], Json]) -> Callable[[Json], Json]:
    """A rule that applies `change` to a schema and to all its subschemas, parents first."""

    def walk(node: Json) -> Json:
        return _map_children(change(node), walk)

    return walk


def _without(node: Json, keys: Iterable[str]) -> Json:
    dropped = set(keys)
    return {key: value for key, value in node.items() if key not in dropped}


def _moved_to_description(node: Json, keys: Iterable[str]) -> Json:
    """Move `keys` into the description: `{"minimum": 1}` becomes `{"description": "(minimum: 1)"}`."""
    present = [key for key in keys if key in node]
    note = "; ".join(f"{key}: {to_json(node[key])}" for key in present if key not in _NOT_WORTH_DESCRIBING)
    kept = _without(node, present)
    if note:
        kept["description"] = f"{node.get('description') or ''} ({note})".lstrip()
    return kept


def _target(references: References, pointer: str) -> Json:
    node = references.target(pointer)
    return _without(node, ("$defs", "definitions")) if isinstance(node, dict) else {}


def _inline(root: Json, keeps: Callable[[Json], bool]) -> Json:
    """The schema with each `$ref` replaced by its target, except in the nodes that `keeps` accepts."""
    budget, references = _MOST_INLINED, References(root)

    def walk(node: Json, inside: tuple[str, ...]) -> Json:
        nonlocal budget
        if inside:
            budget -= len(node)
        if isinstance(pointer := node.get("$ref"), str) and not keeps(node):
            target = _target(references, pointer)
            budget -= 1
            if pointer not in inside and budget > 0:
                return walk({**target, **_without(node, ["$ref"])}, (*inside, pointer))
            # A recursive reference, or one over the budget, keeps only its target's type.
            name = pointer.rpartition("/")[2].strip("#") or "object of this shape"
            stub = {"description": f"Another {name}."}
            if "type" in target:
                stub["type"] = target["type"]
            node = stub | _without(node, ["$ref"])
        return _map_children(node, lambda child: walk(child, inside))

    return walk(root, ())


def _no_refs(root: Json) -> Json:
    """Each `$ref` is inlined."""
    bare = _without(root, ("$defs", "definitions"))
    if '"$ref"' not in to_json(bare):
        return bare
    return _without(_inline(root, lambda _: False), ("$defs", "definitions"))


def _local_refs(root: Json) -> Json:
    """Only references into `#/$defs` stay, and only those with no `type` beside them."""
    return _without(
        _inline(root, lambda node: node["$ref"].startswith("#/$defs/") and "type" not in node),
        ["definitions"],
    )


def _object_root(root: Json) -> Json:
    """The root has a `type` and `properties`."""
    if isinstance(root.get("$ref"), str):
        root = {**_target(References(root), root["$ref"]), **_without(root, ["$ref"])}
    if "type" in root and root.get("properties") is not None:
        return root
    return {"type": "object", **root, "properties": root.get("properties") or {}}


def _plain_root(root: Json, allowance: Iterator[int] | None = None) -> Json:
    """No `anyOf` and the like at the root. The branches' properties are offered together.

    Each branch that is merged, at any depth, uses up one item of `allowance`.
    """
    if root.keys().isdisjoint(("allOf", "anyOf", "oneOf", "enum", "const", "not")):
        return root
    allowance = allowance or iter(range(_MOST_BRANCHES))
    properties = dict(root.get("properties") or {})
    required = list(root.get("required") or ())
    notes = {}
    for kind in ("allOf", "anyOf", "oneOf"):
        defined: Json = {key: root[key] for key in ("$defs", "definitions") if key in root}
        branches = [
            _plain_root(_object_root({**defined, **branch}), allowance)
            for branch, _ in zip(root.get(kind, ()), allowance, strict=False)
            if isinstance(branch, dict)
        ]
        for name in {name: None for branch in branches for name in branch["properties"]}:
            given = (branch["properties"][name] for branch in branches if name in branch["properties"])
            subschemas = list({to_json(subschema): subschema for subschema in given}.values())
            joined = {"allOf" if kind == "allOf" else "anyOf": subschemas}
            properties.setdefault(name, subschemas[0] if len(subschemas) == 1 else joined)
        required_by_branch = [branch.get("required") or [] for branch in branches]
        is_needed = any if kind == "allOf" else all
        required += [
            name
            for names in required_by_branch
            for name in names
            if is_needed(name in each for each in required_by_branch)
        ]
        if branches and kind != "allOf":
            notes["give one of these sets of properties"] = [
                branch.get("required") or [*branch["properties"]] for branch in branches
            ]
    merged = {**_without(root, ("allOf", "anyOf", "oneOf")), "properties": properties, **notes}
    if required:
        merged["required"] = list(dict.fromkeys(required))
    return _moved_to_description(merged, (*notes, "enum", "const", "not"))


def _plain_patterns(node: Json) -> Json:
    r"""OpenAI compiles each pattern with Python's `re`, which refuses `\p{L}`."""
    try:
        re.compile(node.get("pattern", ""))
    except (re.error, TypeError):
        return _moved_to_description(node, ["pattern"])
    return node


def _typed_items(node: Json) -> Json:
    """OpenAI refuses an array without `items`, which is how a tuple is written."""
    return {**node, "items": {}} if node.get("type") == "array" and "items" not in node else node


def _enums(node: Json) -> Json:
    """`const` as `enum`, `oneOf` as `anyOf`, and `allOf` merged."""
    while isinstance(node.get("allOf"), list):
        parts = [*(part for part in node["allOf"] if isinstance(part, dict)), _without(node, ["allOf"])]
        node = {key: value for part in parts for key, value in part.items()}
        if properties := {
            name: subschema for part in parts for name, subschema in part.get("properties", {}).items()
        }:
            node["properties"] = properties
        if required := [name for part in parts for name in part.get("required", ())]:
            node["required"] = list(dict.fromkeys(required))
    if "const" in node:
        node = {
            "type": TYPE_NAMES.get(type(node["const"]), "null"),
            **_without(node, ["const"]),
            "enum": [node["const"]],
        }
    if "oneOf" in node:
        if "anyOf" in node:
            return _moved_to_description(node, ["oneOf"])
        return {**_without(node, ["oneOf"]), "anyOf": node["oneOf"]}
    return node


def _well_formed(node: Json) -> Json:
    """Each keyword has its usual JSON type. Ollama reads a schema into a Go struct, and refuses any other."""
    node = in_draft_2020(node)
    if "type" in node:
        given = node["type"] if isinstance(node["type"], list) else [node["type"]]
        kinds = list(dict.fromkeys(_TYPE_ALIASES.get(str(kind).lower(), str(kind).lower()) for kind in given))
        if kinds and set(kinds) <= {*_ANY_TYPE, "integer"}:
            node["type"] = kinds if isinstance(node["type"], list) else kinds[0]
        else:
            node = _moved_to_description(node, ["type"])
    if isinstance(node.get("required"), str):
        node["required"] = [node["required"]]
    if isinstance(node.get("required"), list):
        node["required"] = [name for name in node["required"] if isinstance(name, str)]
    if not isinstance(node.get("description", ""), str | None):
        node["description"] = to_json(node["description"])
    if isinstance(node.get("properties"), dict):
        node["properties"] = {name: _as_schema(subschema) for name, subschema in node["properties"].items()}
    if isinstance(node.get("items"), str):
        node["items"] = _as_schema(node["items"])
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(node.get(keyword), list):
            node[keyword] = [_as_schema(branch) for branch in node[keyword] if branch is not False]
    malformed = [
        keyword for keyword in node if not isinstance(node[keyword], _USUAL_TYPES.get(keyword, object))
    ]
    empty = [keyword for keyword in malformed if node[keyword] in (None, [], {})]
    return _moved_to_description(
        _without(node, empty), [keyword for keyword in malformed if keyword not in empty]
    )


def _as_schema(subschema: Any) -> Json:
    """`"city": "string"` and `"city": true` as objects."""
    if isinstance(subschema, str):
        return {"type": subschema}
    return subschema if isinstance(subschema, dict) else {}


def _all_valid_values(node: Json) -> Json:
    """Spell out `oneOf`, `nullable` and free-form objects for constrained decoding.

    Otherwise the grammar would rule out values that toolwire's validation accepts.
    """
    if "oneOf" in node and "anyOf" not in node:
        node = {**_without(node, ["oneOf"]), "anyOf": node["oneOf"]}
    if node.get("type") == "object" and not node.get("properties") and node.keys().isdisjoint(_ADD_KEYS):
        node = {"additionalProperties": True, **node}
    if node.get("nullable") is True:
        return {"anyOf": [_without(node, ["nullable"]), {"type": "null"}]}
    return node


def grammar_schema(parameters: Json | None) -> Json:
    """A schema for constrained decoding that allows every valid call, and no undeclared argument."""
    given = (
        {"properties": {}} if parameters is None else rewrite_schema(parameters, ("no_refs", "well_formed"))
    )
    root = {"type": "object", **_without(given, ["nullable"])}
    # `additionalProperties` sees only the `properties` beside it, so it cannot close any other root.
    if "properties" in root and root.keys().isdisjoint(_ADD_KEYS):
        undeclared: Json = {name: {} for name in root.get("required", ()) if name not in root["properties"]}
        root = {"additionalProperties": False, **root, "properties": root["properties"] | undeclared}
    with suppress(RecursionError):
        root = _everywhere(_all_valid_values)(root)
    return root


def _typed_branches(node: Json) -> Json:
    """Each property has a `type`, and beside `anyOf` the type stands in the branches."""
    if "type" in node and isinstance(node.get("anyOf"), list):
        branches = [
            branch if "$ref" in branch else {"type": node["type"], **branch}
            for branch in node["anyOf"]
            if isinstance(branch, dict)
        ]
        node = {**_without(node, ["type"]), "anyOf": branches}
    if isinstance(node.get("properties"), dict):
        node = {
            **node,
            "properties": {name: _typed(subschema) for name, subschema in node["properties"].items()},
        }
    return node


def _typed(subschema: Any) -> Any:
    """The schema with a `type`: that of its listed values, or else an `anyOf` of all types."""
    subschema = {} if subschema is True else subschema
    if not isinstance(subschema, dict) or not subschema.keys().isdisjoint(
        ("type", "anyOf", "oneOf", "allOf", "$ref")
    ):
        return subschema
    values = [subschema["const"]] if "const" in subschema else subschema.get("enum", ())
    kinds = sorted({TYPE_NAMES.get(type(value), "null") for value in values}) or _ANY_TYPE
    return (
        {**subschema, "type": kinds[0]}
        if len(kinds) == 1
        else {**subschema, "anyOf": [{"type": kind} for kind in kinds]}
    )


def _gemini_keywords(node: Json) -> Json:
    """What Gemini refuses moves into the description."""
    if isinstance(node.get("type"), list) and "anyOf" not in node:
        members = {
            key: node[key] for key in ("properties", "required") if key in node and "object" in node["type"]
        }
        branches = [{"type": kind, **(members if kind == "object" else {})} for kind in node["type"]]
        node = {**_without(node, ["type", *members]), "anyOf": branches}
    unknown = ["examples", "exclusiveMinimum", "exclusiveMaximum"]
    if node.get("type") == "string" and node.get("format") not in ("date-time", "enum"):
        unknown.append("format")
    if not all(isinstance(value, str) for value in node.get("enum", ())):
        unknown.append("enum")
    if "properties" in node and node.keys().isdisjoint(("type", "anyOf")):
        node = {"type": "object", **node}
    if node.get("type") != "object":  # opencode#11889
        unknown += ["properties", "required"]
    elif undeclared := [name for name in node.get("required", ()) if name not in node.get("properties", ())]:
        declared = [name for name in node["required"] if name not in undeclared]  # hermes-agent#64054
        node = _moved_to_description({**node, "required": undeclared}, ["required"])
        if declared:
            node["required"] = declared
    return _moved_to_description(node, unknown)


def _ollama_keywords(root: Json) -> Json:
    """What Ollama drops moves into the description."""
    described = _everywhere(
        lambda node: _moved_to_description(node, [key for key in node if key not in _OLLAMA_KEEPS])
    )
    return _map_children(root, described)


def is_all_required(node: Json) -> bool:
    """Whether every object requires all its keys, so that `closed_schema` gives a strict schema."""
    properties = node.get("properties")
    if not node.keys() <= _STRICT_KEYWORDS or not isinstance(node.get("type"), str):
        return False
    if node["type"] == "array":
        return isinstance(node.get("items"), dict) and is_all_required(node["items"])
    if node["type"] != "object":
        return True
    if not (isinstance(properties, dict) and node.get("required", []) == list(properties)):
        return False
    return not node.get("additionalProperties") and all(
        isinstance(subschema, dict) and is_all_required(subschema) for subschema in properties.values()
    )


def with_keys_renamed(root: Json, names: Mapping[str, str]) -> Json:
    """Properties under other names. Each one's description says what it is really called."""

    def renamed(node: Json) -> Json:
        if isinstance(node.get("required"), list):
            node = {**node, "required": [names.get(str(name), name) for name in node["required"]]}
        if not isinstance(node.get("properties"), dict):
            return node
        properties = {
            names.get(name, name): _moved_to_description({**subschema, "name": name}, ["name"])
            if name in names and isinstance(subschema, dict)
            else subschema
            for name, subschema in node["properties"].items()
        }
        return {**node, "properties": properties}

    return _everywhere(renamed)(root)


def property_names(root: Json) -> list[str]:
    """The names of the schema's properties, at any depth."""
    names: list[str] = []

    def note(node: Json) -> Json:
        if isinstance(node.get("properties"), dict):
            names.extend(node["properties"])
        return node

    with suppress(RecursionError):
        _everywhere(note)(root)
    return names


def strict_schema(node: Json) -> Json | None:
    """For OpenAI's strict mode, in which each key is required. None if that would rule out a right answer."""
    if _is_unfit_for_strict_mode(node):
        return None
    return _everywhere(_all_required)(node)


def _is_unfit_for_strict_mode(node: Json) -> bool:
    """Whether it has an object with free keys, a value of any type, or a keyword that is refused."""
    allowed = {*_STRICT_KEYWORDS, "anyOf", "const", "default", "format", "minimum", "maximum", "pattern"}
    if not node.keys() <= allowed or node.keys().isdisjoint(("type", "anyOf")):
        return True
    if node.get("format") not in (None, "date", "date-time", "time", "duration", "email", "uuid"):
        return True
    if node.get("type") == "object" and (node.get("additionalProperties") or not node.get("properties")):
        return True
    children = [*node.get("properties", {}).values(), *node.get("anyOf", ())]
    if node.get("type") == "array":
        children.append(node.get("items", {}))
    return any(not isinstance(child, dict) or _is_unfit_for_strict_mode(child) for child in children)


def _all_required(node: Json) -> Json:
    if node.get("type") == "object":
        node = {**node, "required": list(node["properties"]), "additionalProperties": False}
    return _moved_to_description(node, ("default",))


def closed_schema(node: Json) -> Json:
    """For structured output in Messages, which needs closed objects and takes no bounds."""
    closed = {"additionalProperties": False, **node} if node.get("type") == "object" else node
    return _map_children(_moved_to_description(closed, _BOUNDS), closed_schema)


SCHEMA_RULES: dict[str, Callable[[Json], Json]] = {
    "well_formed": _everywhere(_well_formed),
    "no_refs": _no_refs,
    "local_refs": _local_refs,
    "object_root": _object_root,
    "plain_root": _plain_root,
    "plain_patterns": _everywhere(_plain_patterns),
    "typed_items": _everywhere(_typed_items),
    "enums": _everywhere(_enums),
    "draft_2020": _everywhere(lambda node: _without(in_draft_2020(node), ["$schema"])),
    "typed_branches": _everywhere(_typed_branches),
    "no_meta": _everywhere(lambda node: _without(node, _META)),
    "gemini_keywords": _everywhere(_gemini_keywords),
    "ollama_keywords": _ollama_keywords,
}
