"""Values of the wrong JSON type that have one reading under the tool's schema."""

from collections.abc import Mapping
from typing import Any

from toolwire.arguments.literals import Unreadable
from toolwire.arguments.reading import read_value
from toolwire.errors import LimitError

Schema = Mapping[str, Any]

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def schema_types(schema: Any, root: Any = None) -> frozenset[str]:
    """The JSON types that `schema` allows; empty where it allows anything or does not say."""
    return _types(_branches(schema, schema if root is None else root))


def fit_to_schema(args: dict[str, Any], parameters: Any) -> tuple[dict[str, Any], list[str]]:
    """`args` with such slips as "3" for an integer mended, and the repairs made.

    This is no validation: a value that does not fit is left for the tool to refuse.
    """
    repairs: list[str] = []
    return _fit(args, parameters, parameters, "", repairs), repairs


def _fit(value: Any, schema: Any, root: Any, path: str, repairs: list[str]) -> Any:
    branches = _branches(schema, root)
    allowed = _types(branches)
    if allowed and not _is_allowed(value, allowed):
        retyped = _retype(value, allowed)
        if retyped is not value:
            repairs.append(f"read {path} as {_TYPE_NAMES[type(retyped)]}, as its schema says")
            value = retyped
    if not isinstance(value, (dict, list)):
        return value
    kind = _TYPE_NAMES[type(value)]
    fitting = [branch for branch in branches if kind in (_own_types(branch) or {kind})]
    if len(fitting) != 1:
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
    return {
        key: _fit(item, known.get(key, other), root, prefix + key, repairs) for key, item in value.items()
    }


def _is_allowed(value: Any, allowed: frozenset[str]) -> bool:
    kind = _TYPE_NAMES.get(type(value))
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
            pending.append(_follow(node["$ref"], root))
        elif isinstance(options, list):
            pending += options
        elif isinstance(every, list) and len(every) == 1:
            pending += every
        else:
            found.append(node)
    return found


def _follow(pointer: str, root: Any) -> Any:
    node = root if pointer.startswith("#") else None
    for step in pointer.split("/")[1:]:
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node


def _types(branches: list[Schema]) -> frozenset[str]:
    each = [_own_types(branch) for branch in branches]
    return frozenset().union(*each) if all(each) else frozenset()


def _own_types(schema: Schema) -> frozenset[str]:
    declared = schema.get("type")
    if declared is not None:
        names = declared if isinstance(declared, list) else [declared]
        if not all(name in _TYPE_NAMES.values() for name in names):
            return frozenset()
        return frozenset([*names, "null"] if schema.get("nullable") is True else names)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return frozenset()
    return frozenset(_TYPE_NAMES.get(type(value), "string") for value in values)
