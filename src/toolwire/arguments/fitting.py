"""Mending arguments that do not fit their schema, where the mistake has one reading."""

from typing import Any

from toolwire.arguments.literals import Unreadable
from toolwire.arguments.reading import read_arguments
from toolwire.arguments.schema import DeclaredKeys, fit_to_schema
from toolwire.errors import LimitError

# Keys under which models and servers are known to nest a call's arguments.
_WRAPPERS = frozenset({"arguments", "args", "parameters", "params", "input", "kwargs", "properties"})
_MOST_WRAPPERS = 4


def fit_arguments(tool: str, args: dict[str, Any], schema: Any) -> tuple[dict[str, Any], list[str]]:
    """A copy of the arguments after every repair that has one reading, and those repairs.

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
        if (known or not value) if key in _WRAPPERS else 0 < known == len(value):
            return value
        if len(value) != 1:
            return None
        [(key, value)] = value.items()
    return None


def _check_keys(args: dict[str, Any], declared: DeclaredKeys) -> None:
    meant: dict[str, str] = {}
    for key, value in args.items():
        if (own := declared.meant_by(key)) and meant.setdefault(own, repr(value)) != repr(value):
            raise _given_twice(own)


def _given_twice(key: str) -> Unreadable:
    return Unreadable(f"the argument {key[:80]!r} is given twice, with different values")
