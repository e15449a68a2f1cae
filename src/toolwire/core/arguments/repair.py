"""Repairs unambiguous mistakes in a call's arguments, such as "3" where the schema asks for 3."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from toolwire.core.arguments.reading import Unreadable, read_arguments, read_value
from toolwire.core.arguments.schema import (
    TYPE_NAMES,
    DeclaredKeys,
    Schema,
    branches_of,
    declared_types,
    types_of,
)
from toolwire.core.errors import LimitError

# Keys under which models and servers are known to nest a call's arguments.
_WRAPPERS = frozenset({"arguments", "args", "parameters", "params", "input", "kwargs", "properties"})
_MOST_WRAPPERS = 4


def fit_arguments(tool: str, args: dict[str, Any], schema: Any) -> tuple[dict[str, Any], list[str]]:
    """A copy of the arguments with every unambiguous mistake repaired, and a list of those repairs.

    Raises:
        Unreadable: One argument has two values, or nested arguments are cut off.
    """
    repairs: list[str] = []
    declared = DeclaredKeys(schema, schema)
    if declared.names and not args.keys() <= declared.names.keys():
        args = _unwrap(tool, args, declared, repairs)
        _check_keys(args, declared)
    args, retyped = fit_to_schema(args, schema)
    return args, repairs + retyped


def _unwrap(tool: str, args: dict[str, Any], declared: DeclaredKeys, repairs: list[str]) -> dict[str, Any]:
    """Lift arguments out of an undeclared key, as in {"arguments": {"folder": "thumbs"}}."""
    if declared.allows_others and declared.required <= args.keys():
        return args  # The call is valid as it stands.
    nested = {
        key: inner
        for key, value in args.items()
        if not declared.matching(key) and (inner := _nested_arguments(key, value, declared)) is not None
    }
    if len(nested) != 1:
        return args
    [(wrapper, inner)] = nested.items()
    outer = {key: value for key, value in args.items() if key != wrapper}
    if wrapper in _WRAPPERS and outer.get("name") == tool:
        del outer["name"]  # The whole call was sent as its own arguments.
    if clash := next((key for key in inner if key in outer and repr(outer[key]) != repr(inner[key])), None):
        if wrapper in _WRAPPERS:
            raise _given_twice(clash)
        return args
    repairs.append(f"unwrapped the arguments from {wrapper!r}")
    return outer | inner


def _nested_arguments(key: str, value: Any, declared: DeclaredKeys) -> dict[str, Any] | None:
    """The tool's arguments, if `value` holds them."""
    for _ in range(_MOST_WRAPPERS):
        if isinstance(value, str) and value.lstrip().startswith("{"):
            try:
                value, _ = read_arguments(value)
            except (Unreadable, LimitError) as reason:
                if key in _WRAPPERS:  # Such as {"arguments": '{"folder": "thu', "dry_run": false}.
                    raise Unreadable(f"the arguments under {key!r} cannot be read: {reason}") from None
                return None
        if not isinstance(value, dict):
            return None
        known = sum(bool(declared.matching(inner)) for inner in value)
        # Under a usual wrapper key, one declared key is evidence enough. Under any other, all must be.
        if key in _WRAPPERS and (known or not value):
            return value
        if value and known == len(value):
            return value
        if len(value) != 1:
            return None
        [(key, value)] = value.items()
    return None


def _check_keys(args: dict[str, Any], declared: DeclaredKeys) -> None:
    """Refuse two spellings of one key with different values, as in {"dryRun": true, "dry_run": false}."""
    values: dict[str, str] = {}
    for key, value in args.items():
        declared_key = declared.meant_by(key)
        if declared_key and values.setdefault(declared_key, repr(value)) != repr(value):
            raise _given_twice(declared_key)


def _given_twice(key: str) -> Unreadable:
    return Unreadable(f"the argument {key[:80]!r} is given twice, with different values")


def fit_to_schema(args: dict[str, Any], parameters: Any) -> tuple[dict[str, Any], list[str]]:
    """`args` after repairs such as "3" to 3 and "dryRun" to "dry_run", and a list of those repairs."""
    fitter = _Fitter(parameters)
    return fitter.fit(args, parameters, ""), fitter.repairs


class _SchemaInfo:
    """What one subschema says of a value. It is worked out once, however many items an array has."""

    def __init__(self, schema: Any, root: Any) -> None:
        self._schema, self._root = schema, root
        branches = branches_of(schema, root)
        self.types = types_of(branches)
        self.array = _only_branch(branches, "array")
        self.object = _only_branch(branches, "object")

    @cached_property
    def keys(self) -> DeclaredKeys:
        return DeclaredKeys(self.object or self._schema, self._root)


def _only_branch(branches: list[Schema], kind: str) -> Schema | None:
    """The one branch that allows this JSON type; None if there is none, or several."""
    fitting = [branch for branch in branches if kind in (declared_types(branch) or {kind})]
    return fitting[0] if len(fitting) == 1 else None


class _Fitter:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._infos: dict[int, _SchemaInfo] = {}
        self.repairs: list[str] = []

    def fit(self, value: Any, schema: Any, path: str) -> Any:
        if id(schema) not in self._infos:
            self._infos[id(schema)] = _SchemaInfo(schema, self._root)
        info = self._infos[id(schema)]
        if info.types and not _is_allowed(value, info.types):
            retyped = _retype(value, info.types)
            if retyped is not value:
                self.repairs.append(f"read {path} as {TYPE_NAMES[type(retyped)]}, as its schema says")
                value = retyped
        if isinstance(value, dict):
            return self._fit_object(value, info, path)
        if isinstance(value, list) and info.array and "prefixItems" not in info.array:
            items = info.array.get("items")
            return [self.fit(item, items, f"{path}[{index}]") for index, item in enumerate(value)]
        return value

    def _fit_object(self, value: dict[str, Any], info: _SchemaInfo, path: str) -> dict[str, Any]:
        if info.object is None:  # Of several branches, it is not known which one is meant.
            return value if path else _respell_keys(value, info.keys, "", self.repairs)
        known = info.object.get("properties")
        known = known if isinstance(known, Mapping) else {}
        other = info.object.get("additionalProperties")
        prefix = f"{path}." if path else ""
        if not value.keys() <= known.keys():
            value = _respell_keys(value, info.keys, prefix, self.repairs)
        return {key: self.fit(item, known.get(key, other), prefix + key) for key, item in value.items()}


def _respell_keys(
    value: dict[str, Any], declared: DeclaredKeys, prefix: str, repairs: list[str]
) -> dict[str, Any]:
    """The object with each key in its declared spelling, unless two spellings have different values."""
    meant = {key: declared.meant_by(key) or key for key in value}
    values: dict[str, set[str]] = {}
    for key, declared_key in meant.items():
        values.setdefault(declared_key, set()).add(repr(value[key]))
    respelt = {}
    for key, declared_key in meant.items():
        if declared_key != key and len(values[declared_key]) == 1:
            repairs.append(f"read the key {prefix + key!r} as {declared_key!r}")
            respelt[declared_key] = value[key]
        else:
            respelt[key] = value[key]
    return respelt


def _is_allowed(value: Any, allowed: frozenset[str]) -> bool:
    kind = TYPE_NAMES.get(type(value))
    return kind in allowed or (kind == "integer" and "number" in allowed)


def _retype(value: Any, allowed: frozenset[str]) -> Any:
    """`value` converted to an allowed type, such as "3" to 3 or 3.0 to 3; else `value` itself."""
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
