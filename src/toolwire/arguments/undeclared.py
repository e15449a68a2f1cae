"""Finds the keys that a schema does not declare. JSON Schema lets them pass, and a tool then ignores them."""

from collections import ChainMap
from typing import Any

from toolwire.arguments.compiling import REF, Node
from toolwire.arguments.keywords import Errors, Run, branches_for, undeclared

_FOR_OTHERS = ("additionalProperties", "unevaluatedProperties")


def undeclared_keys(run: Run, value: Any, nodes: list[Node], *, is_root: bool = False) -> Errors:
    """An error for each such key at any depth. `nodes` all describe `value`."""
    if not (nodes and isinstance(value, dict | list)):
        return
    parts: dict[int, Node] = {}
    is_closed = any([_collect(run, value, node, parts, is_root) for node in nodes])  # noqa: C419
    if isinstance(value, dict):
        yield from _in_object(run, value, list(parts.values()), is_closed)
        return
    for at, item in enumerate(value):
        if isinstance(item, dict | list):
            run.budget.spend(len(parts))
            shapes = (_item_shape(part, at) for part in parts.values())
            yield from _below(run, at, item, [shape for shape in shapes if shape is not None])


def _in_object(run: Run, value: dict[str, Any], parts: list[Node], is_closed: bool) -> Errors:
    for_others = [part[word] for part in parts for word in _FOR_OTHERS if isinstance(part.get(word), dict)]
    takes_others = for_others or not is_closed or any("propertyNames" in part for part in parts)
    for key, item in value.items():
        run.budget.spend(len(parts))
        if any(run.is_declared(key, part) or key in part.get("required", ()) for part in parts):
            if isinstance(item, dict | list):
                yield from _below(run, key, item, [s for part in parts for s in _shapes_of(run, part, key)])
        elif takes_others:
            for part in parts:
                if shape := part.get("unevaluatedProperties"):
                    yield from run.errors(item, shape, key)
            yield from _below(run, key, item, for_others)
        else:
            yield undeclared(key, item, ChainMap(*(part.get("properties", {}) for part in parts)))


def _below(run: Run, step: str | int, item: Any, shapes: list[Node]) -> Errors:
    for error in undeclared_keys(run, item, shapes):
        error.path.appendleft(step)
        yield error


def _item_shape(node: Node, at: int) -> Node | None:
    shape: Node | None = (
        node["prefixItems"][at] if at < len(node.get("prefixItems", ())) else node.get("items")
    )
    return shape


def _shapes_of(run: Run, node: Node, key: str) -> list[Node]:
    named = [node["properties"][key]] if key in node.get("properties", ()) else []
    return named + [shape for p, shape in node.get("patternProperties", {}).items() if run.finds(p, key)]


def _collect(run: Run, value: Any, node: Node, parts: dict[int, Node], is_root: bool) -> bool:
    """Add `node` and its parts that describe `value`, and say whether they list an object's keys.

    An object that lists none is a free dict. At the root, an empty list is a tool without arguments.
    """
    run.budget.spend(1)
    lists_keys = bool(node.get("properties") or node.get("patternProperties"))
    lists_keys |= (is_root and "properties" in node) or node.get("unevaluatedProperties") is False
    if id(node) in parts:
        return lists_keys
    parts[id(node)] = node
    together = [node[word] for word in (REF, "if", "then", "else") if word in node]
    for part in (*together, *node.get("allOf", ()), *node.get("dependentSchemas", {}).values()):
        lists_keys |= _collect(run, value, part, parts, is_root)
    for word in ("anyOf", "oneOf"):
        near = branches_for(value, node[word]) if word in node else []
        if len(near) > 1:
            near = [branch for branch in near if run.fits(value, branch)] or near
        listing = [_collect(run, value, branch, parts, is_root) for branch in near]
        lists_keys |= bool(listing) and all(listing)
    return lists_keys
