"""The validator: `jsonschema`, with each keyword counted, and with those replaced that can be slow.

Its own `anyOf` takes exponential time on a tree of unions, `uniqueItems` quadratic time, and `pattern` any.
"""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from toolwire.arguments.compiling import DOUBT, REF, Node, hashable, is_of_type
from toolwire.arguments.patterns import Patterns

Errors = Iterator[ValidationError]
_Keyword = Callable[[Any, Any, Any, Node], Iterable[ValidationError] | None]

BLANK = "blank"
"""The message of an error at an optional argument whose value only says that it is not given."""

_STEPS = 50_000
_STEPS_A_VALUE = 60
_BLANKS = ("", "null")
_FROM_THE_LIBRARY = (
    *("allOf", "items", "prefixItems", "contains", "propertyNames", "dependentSchemas"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)


class TooCostly(Exception):
    """The schema takes more steps than any honest one."""


class Budget:
    """What the validation of one reply's calls may cost. It grows with their arguments."""

    def __init__(self) -> None:
        self.patterns = Patterns()
        self._steps = _STEPS

    def allow_for(self, args: Any) -> None:
        values, characters = [args], 0
        for value in values:
            if isinstance(value, dict):
                values += (*value, *value.values())
            elif isinstance(value, list):
                values += value
            elif isinstance(value, str):
                characters += len(value)
        self._steps = max(self._steps, 0) + _STEPS_A_VALUE * len(values) + characters // 16
        self.patterns.allow_for(len(values), characters)

    @property
    def is_spent(self) -> bool:
        return self._steps < 0

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooCostly


class Run:
    """One validation.

    Attributes:
        has_doubt: Something was left unchecked, so a value may fit more than it seems to.
        has_loose_integer: An integer is written as 3.0, which fits, and which some tools refuse.
        explains: The errors will be read, and not only counted.
    """

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.has_doubt = self.has_loose_integer = False
        self.explains = True
        self.following: set[tuple[int, int]] = set()
        self._fits: dict[tuple[int, int], bool] = {}

    def errors(self, value: Any, node: Node, path: str | None = None) -> Errors:
        self.budget.spend(1)
        return _VALIDATOR.descend(value, node, path=path)  # type: ignore[no-any-return]

    def fits(self, value: Any, node: Node) -> bool:
        self.budget.spend(1)
        if (key := (id(value), id(node))) not in self._fits:
            explained, self.explains = self.explains, False
            self._fits[key] = next(self.errors(value, node), None) is None
            self.explains = explained
        return self._fits[key]

    def finds(self, pattern: str, text: str) -> bool | None:
        self.budget.spend(1)
        found = self.budget.patterns.finds(pattern, text)
        self.has_doubt |= found is None
        return found

    def is_declared(self, key: str, node: Node) -> bool:
        patterns = node.get("patternProperties", ())
        return key in node.get("properties", ()) or any(self.finds(p, key) is not False for p in patterns)


RUN: ContextVar[Run] = ContextVar("run")


def branches_for(value: Any, branches: list[Node]) -> list[Node]:
    """The branches of a union that take a value of this type."""
    RUN.get().budget.spend(len(branches))
    return [branch for branch in branches if _takes_type(value, branch.get(REF, branch))]


def _takes_type(value: Any, node: Node) -> bool:
    return "type" not in node or is_of_type(value, node["type"])


def _fault(is_faulty: bool) -> list[ValidationError]:
    return [ValidationError("")] if is_faulty else []


def _type(run: Run, types: list[str], value: Any, node: Node) -> Iterable[ValidationError]:
    run.has_loose_integer |= type(value) is float and "number" not in types
    return _fault(not is_of_type(value, types))


def _enum(run: Run, options: dict[Any, Any], value: Any, node: Node) -> Iterable[ValidationError]:
    return _fault(_key_of(run, value) not in options)


def _unique(run: Run, is_asked: bool, value: Any, node: Node) -> Iterable[ValidationError]:
    return _fault(is_asked and isinstance(value, list) and len(set(_key_of(run, value))) < len(value))


def _key_of(run: Run, value: Any) -> Any:
    if isinstance(value, dict | list):
        run.budget.spend(len(repr(value)) // 64)
    return hashable(value)


def _multiple(run: Run, step: float, value: Any, node: Node) -> Iterable[ValidationError]:
    """By the numbers as they are written: 0.07 is a multiple of 0.01, though their floats are not."""
    return _fault(type(value) in (int, float) and bool(Fraction(str(value)) % Fraction(str(step))))


def _pattern(run: Run, pattern: str, value: Any, node: Node) -> Iterable[ValidationError]:
    return _fault(isinstance(value, str) and run.finds(pattern, value) is False)


def _required(run: Run, names: list[str], value: Any, node: Node) -> Errors:
    if isinstance(value, dict):
        run.budget.spend(len(names) // 16)
        for name in names:
            if name not in value:
                yield ValidationError("", validator="required", path=[name], schema=node)


def _dependent(run: Run, needs: dict[str, list[str]], value: Any, node: Node) -> Errors:
    for key in _keys(run, value):
        yield from _required(run, needs.get(key, []), value, node)


def _properties(run: Run, shapes: dict[str, Node], value: Any, node: Node) -> Errors:
    for key in _keys(run, value):
        for error in run.errors(item := value[key], shapes[key], key) if key in shapes else ():
            is_blank = item is None or (isinstance(item, str) and item.strip() in _BLANKS)
            if is_blank and key not in node.get("required", ()):
                error.message = BLANK
            yield error


def _pattern_properties(run: Run, shapes: dict[str, Node], value: Any, node: Node) -> Errors:
    for key in _keys(run, value):
        for pattern, shape in shapes.items():
            if run.finds(pattern, key):
                yield from run.errors(value[key], shape, key)


def _other_properties(run: Run, shape: Node | bool, value: Any, node: Node) -> Errors:
    for key in _keys(run, value) if shape != {} else ():
        if not run.is_declared(key, node):
            if isinstance(shape, dict):
                yield from run.errors(value[key], shape, key)
            else:
                yield undeclared(key, value[key], node.get("properties", {}))


def undeclared(key: str, value: Any, declared: Iterable[str]) -> ValidationError:
    return ValidationError("", validator="undeclared", validator_value=declared, path=[key], instance=value)


def _keys(run: Run, value: Any) -> Iterable[str]:
    keys = value if isinstance(value, dict) else ()
    run.budget.spend(len(keys) // 16)
    return keys


def _any_of(run: Run, branches: list[Node], value: Any, node: Node) -> Errors:
    near = branches_for(value, branches)
    if (len(near) > 1 or not run.explains) and any(run.fits(value, branch) for branch in near):
        return
    near = near if run.explains else []
    meant = [branch for branch in near if len(near) == 1 or not _has_other_tag(run, value, branch)]
    yield from run.errors(value, meant[0]) if len(meant) == 1 else _fault(True)


def _has_other_tag(run: Run, value: Any, branch: Node) -> bool:
    """Whether a constant rules the branch out, as `"kind": "dog"` does for a cat's."""
    shapes = branch.get(REF, branch).get("properties", {})
    tags = (key for key in _keys(run, value) if len(shapes.get(key, {}).get("enum", ())) == 1)
    return any(not run.fits(value[key], shapes[key]) for key in tags)


def _one_of(run: Run, branches: list[Node], value: Any, node: Node) -> Errors:
    fitting = sum(run.fits(value, branch) for branch in branches)
    yield from _fault(fitting > 1 and not run.has_doubt) if fitting else _any_of(run, branches, value, node)


def _not(run: Run, shape: Node, value: Any, node: Node) -> Iterable[ValidationError]:
    return _fault(run.fits(value, shape) and not (shape and run.has_doubt))


def _if(run: Run, condition: Node, value: Any, node: Node) -> Errors:
    if not run.fits(value, condition):
        yield from run.errors(value, node.get("else", {}))
    elif not run.has_doubt:
        yield from run.errors(value, node.get("then", {}))


def _ref(run: Run, target: Node, value: Any, node: Node) -> Errors:
    if (key := (id(value), id(target))) in run.following:  # It leads round in a circle.
        return
    run.following.add(key)
    try:
        if not run.fits(value, target):
            yield from run.errors(value, target) if run.explains else _fault(True)
    finally:
        run.following.discard(key)


def _doubt(run: Run, _: bool, value: Any, node: Node) -> Iterable[ValidationError]:
    run.has_doubt = True
    return ()


def _own(keyword: _Keyword) -> _Keyword:
    def counted(validator: Any, setting: Any, value: Any, node: Node) -> Any:
        run = RUN.get()
        run.budget.spend(1)
        return keyword(run, setting, value, node)

    return counted


def _borrowed(keyword: _Keyword) -> _Keyword:
    def counted(validator: Any, setting: Any, value: Any, node: Node) -> Errors:
        budget = RUN.get().budget
        walked = value if isinstance(setting, dict) else setting
        budget.spend(1 + (len(walked) if isinstance(walked, list | dict) else 0))
        for error in keyword(validator, setting, value, node) or ():
            budget.spend(len(error.message) // 256)  # The library writes the whole value into it.
            yield error

    return counted


_OWN: dict[str, _Keyword] = {
    "type": _type,
    "enum": _enum,
    "uniqueItems": _unique,
    "multipleOf": _multiple,
    "pattern": _pattern,
    "required": _required,
    "dependentRequired": _dependent,
    "properties": _properties,
    "patternProperties": _pattern_properties,
    "additionalProperties": _other_properties,
    "anyOf": _any_of,
    "oneOf": _one_of,
    "not": _not,
    "if": _if,
    REF: _ref,
    DOUBT: _doubt,
}
_KEYWORDS: Any = {word: _own(keyword) for word, keyword in _OWN.items()} | {
    word: _borrowed(Draft202012Validator.VALIDATORS[word]) for word in _FROM_THE_LIBRARY
}
_VALIDATOR: Any = validators.create(meta_schema={}, validators=_KEYWORDS)({})
