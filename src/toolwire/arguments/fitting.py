"""Fitting a whole call to the bound tools, so that no tool runs on arguments that the model did not mean."""

from collections.abc import Mapping
from typing import Any

from toolwire.arguments.literals import Unreadable
from toolwire.arguments.names import bound_name
from toolwire.arguments.reading import read_arguments
from toolwire.arguments.schema import DeclaredKeys, fit_to_schema, means_not_given
from toolwire.errors import LimitError

# Keys under which models and servers are known to nest a call's arguments.
_WRAPPERS = frozenset({"arguments", "args", "parameters", "params", "input", "kwargs", "properties"})
_MOST_WRAPPERS = 4
_KEYS_SHOWN = 20


def fit_call(
    name: str, args: dict[str, Any], schemas: Mapping[str, Mapping[str, Any]]
) -> tuple[str, dict[str, Any], list[str]]:
    """The call's name and arguments after every repair that has one reading, and those repairs.

    Args:
        name: The name as it arrived. A call to an unknown tool is returned unchanged.
        args: The arguments as they arrived. They are not modified.
        schemas: The JSON schema of each bound tool's parameters, by the tool's name.

    Raises:
        Unreadable: The tool would ignore all the arguments, or one argument has two values.
    """
    tool = bound_name(name, schemas)
    if tool not in schemas:
        return name, args, []
    schema = schemas[tool]
    repairs = [] if tool == name else [f"read the name {name!r} as {tool!r}"]
    declared = DeclaredKeys(schema, schema)
    if declared.names and not args.keys() <= declared.names.keys():
        args = _unwrap(tool, args, declared, repairs)
        _check_keys(tool, args, declared)
    args, retyped = fit_to_schema(args, schema)
    # A server that parses raw values itself passes an empty tag on as "".
    empty = [key for key, value in args.items() if means_not_given(value, key, schema)]
    repairs += [*retyped, *(f"left out {key}, which was empty" for key in empty)]
    return tool, {key: value for key, value in args.items() if key not in empty}, repairs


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


def _check_keys(tool: str, args: dict[str, Any], declared: DeclaredKeys) -> None:
    meant: dict[str, str] = {}
    for key, value in args.items():
        if (own := declared.meant_by(key)) and meant.setdefault(own, repr(value)) != repr(value):
            raise _given_twice(own)
    if args and not meant and not declared.allows_others:
        given, known = (
            ", ".join(k[:80] for k in list(keys)[:_KEYS_SHOWN]) for keys in (args, declared.names)
        )
        raise Unreadable(f"{tool} has no argument called {given}; its arguments are {known}")


def _given_twice(key: str) -> Unreadable:
    return Unreadable(f"the argument {key[:80]!r} is given twice, with different values")
