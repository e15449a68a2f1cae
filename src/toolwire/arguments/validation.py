"""Whether arguments fit their tool's schema, and if not, why not, in words that a small model can act on."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Literal

from jsonschema import ValidationError

from toolwire.arguments.compiling import REF, Node, compiled
from toolwire.arguments.keywords import BLANK, RUN, Budget, Run, TooCostly
from toolwire.arguments.schema import MISSING
from toolwire.arguments.undeclared import undeclared_keys
from toolwire.conversation import to_json

Path = tuple[str | int, ...]

_SHOWN_MISFITS = 8
_SHOWN_OPTIONS = 30
_SHOWN_CHARACTERS = 80
_TYPES = {"array": "an array", "integer": "an integer", "object": "an object", "null": "null"}
_BOUNDS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "greater than {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "minLength": "at least {} characters long",
    "maxLength": "at most {} characters long",
    "minItems": "an array of at least {} items",
    "maxItems": "an array of at most {} items",
    "minProperties": "an object with at least {} keys",
    "maxProperties": "an object with at most {} keys",
    "pattern": "text that matches {:.200}",
    "uniqueItems": "an array in which no item is repeated",
}


@dataclass(frozen=True, slots=True)
class Misfit:
    """One way in which arguments break their schema.

    Attributes:
        kind: "blank" is null or empty text for an optional argument that does not take it.
    """

    path: Path
    kind: Literal["undeclared", "blank", "other"]
    error: ValidationError


@dataclass(slots=True)
class Verdict:
    """`is_loose` says that the arguments are worth mending even if they fit: an integer is written as 3.0."""

    misfits: list[Misfit] = field(default_factory=list)
    is_loose: bool = False

    @property
    def reason(self) -> str:
        said = dict.fromkeys(_sentence(misfit) for misfit in self.misfits[:_SHOWN_MISFITS])
        more = len(self.misfits) - _SHOWN_MISFITS
        return "; ".join(said) + (f"; and {more} more such faults" if more > 0 else "")


def validate(args: dict[str, Any], schema: Any, budget: Budget) -> Verdict:
    """What is broken in the schema, or costs more than the budget, is left unchecked."""
    root, run, found = compiled(schema), Run(budget), dict[Path, Misfit]()
    if "object" not in root.get("type", ["object"]):
        return Verdict()  # Arguments are an object, so no call could fit.
    budget.allow_for(args)
    token = RUN.set(run)
    with suppress(TooCostly, RecursionError):
        try:
            for error in chain(undeclared_keys(run, args, [root], is_root=True), run.errors(args, root)):
                kind: Any = "undeclared" if error.validator == "undeclared" else "other"
                kind, path = "blank" if error.message == BLANK else kind, tuple(error.path)
                found.setdefault(path, Misfit(path, kind, error))
        finally:
            RUN.reset(token)
    return Verdict(list(found.values()), run.has_loose_integer)


def path_text(path: Path) -> str:
    """`("rows", 0, "id")` as "rows[0].id"."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:_SHOWN_CHARACTERS]}" for step in path)
    return "".join(steps).removeprefix(".")


def _sentence(misfit: Misfit) -> str:
    error: Any = misfit.error
    name, word = repr(path_text(misfit.path)), error.validator
    if word == "required":
        expected = _expected(error.schema.get("properties", {}).get(misfit.path[-1], {}))
        return f"the argument {name} {MISSING}" + (f" (it must be {expected})" if expected else "")
    came = _shown(error.instance)
    if word == "undeclared":
        known = _listed(name[:_SHOWN_CHARACTERS] for name in error.validator_value)
        place = f"the keys of {path_text(misfit.path[:-1])!r}" if misfit.path[:-1] else "the arguments"
        return f"there is no argument {name} (given as {came}): {place} are {known or 'none'}"
    subject = f"the argument {name} is" if misfit.path else "the arguments are"
    if word in _BOUNDS:
        return f"{subject} {came}, but must be {_BOUNDS[word].format(error.validator_value)}"
    if word in ("type", "enum", "anyOf", "oneOf") and (expected := _expected(error.schema)):
        return f"{subject} {came}, but must be {expected}"
    return f"{subject} {came}, which the schema's rule {word!r} does not allow"


def _expected(node: Node, depth: int = 2) -> str:
    node = node.get(REF, node)
    if "enum" in node:
        return ("one of " if len(node["enum"]) > 1 else "") + _listed(map(_shown, node["enum"].values()))
    if depth and (branches := node.get("anyOf") or node.get("oneOf")):
        options = dict.fromkeys(_expected(branch, depth - 1) for branch in branches[:_SHOWN_MISFITS])
        if all(options):
            return ("exactly one of: " if "oneOf" in node else "") + " or ".join(options)
    if node.get("required") and depth < 2:
        shapes = node.get("properties", {})
        tags = {name: shapes.get(name, {}).get("enum", {}) for name in node["required"][:_SHOWN_MISFITS]}
        keys = (f"{k[:80]}={_shown(*tag.values())}" if len(tag) == 1 else k[:80] for k, tag in tags.items())
        return f"an object with {_listed(keys)}"
    return " or ".join(_TYPES.get(kind, f"a {kind}") for kind in sorted(node.get("type", ())))


def _listed(names: Iterable[str]) -> str:
    first = list(islice(names, _SHOWN_OPTIONS + 1))
    return ", ".join(dict.fromkeys(first[:_SHOWN_OPTIONS])) + (", ..." if first[_SHOWN_OPTIONS:] else "")


def _shown(value: Any) -> str:
    text = to_json(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
