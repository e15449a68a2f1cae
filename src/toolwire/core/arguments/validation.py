"""Whether arguments fit their tool's schema, and if not, why not, in words that a small model can act on.

`jsonschema-rs` gives the verdict. This file adds the rule on undeclared keys and finds the reasons, since the
library's own list of errors takes exponential time on a tree of unions.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from itertools import islice
from time import thread_time
from typing import Any, Literal, NamedTuple

import msgspec

from toolwire.core.arguments.compiling import (
    UNCHECKABLE,
    CompiledSchema,
    Node,
    compiled,
    fits_keywords,
    is_false,
    is_of_type,
)
from toolwire.core.arguments.reading import Unreadable
from toolwire.core.arguments.repair import fit_arguments
from toolwire.core.arguments.schema import MISSING, normalized_key
from toolwire.core.conversation import Json, Tool, to_json
from toolwire.core.errors import LimitError

Path = tuple[str | int, ...]

# A check whose estimated cost is higher runs in a child process, where it can be stopped.
_MOST_STEPS_IN_PROCESS = 10_000_000
# The time limit of one check. It counts CPU time, so other threads and processes do not use it up.
_BASE_SECONDS = 0.4
_SECONDS_PER_BYTE = 1e-6
_SECONDS_PER_KEY = 4e-5
_LEAST_SIMILARITY = 0.75  # "nmae" is close to "name", and "data" is not close to "metadata".

_SHOWN_MISMATCHES = 8
_SHOWN_OPTIONS = 30
_SHOWN_CHARACTERS = 80
_BLANKS = ("", "null")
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


class Mismatch(NamedTuple):
    """One way in which arguments differ from their schema.

    Attributes:
        kind: "undeclared" is a key that may not be there. "extra" is an undeclared key that JSON Schema
            allows, so it is wrong only for a tool that would drop it. "blank" is null or empty text for an
            optional argument that does not take it.
    """

    path: Path
    kind: Literal["undeclared", "extra", "blank", "missing", "other"]
    reason: str


class Verdict(msgspec.Struct):
    """The result of a validation.

    `has_loose_integer` means that an integer is written as 3.0, which is valid but which some tools refuse.
    """

    mismatches: list[Mismatch] = []
    has_loose_integer: bool = False

    @property
    def is_valid(self) -> bool:
        return all(mismatch.kind == "extra" for mismatch in self.mismatches)

    def paths(self, *kinds: str) -> list[Path]:
        return [mismatch.path for mismatch in self.mismatches if mismatch.kind in kinds]


class WrongArguments(Unreadable):
    """The arguments do not fit their tool."""

    def __init__(self, reason: str, *, lacks_argument: bool) -> None:
        super().__init__(reason)
        self.lacks_argument = lacks_argument


def checked_arguments(tool: Tool, args: Json) -> tuple[Json, list[str]]:
    """The arguments that the tool may run on, and the repairs that they needed.

    Raises:
        WrongArguments: The arguments are invalid both as they came and repaired. Its message is the reason.
        LimitError: The check did not end in time.
    """
    original_verdict = validate(args, tool.parameters)
    if not original_verdict.mismatches and not original_verdict.has_loose_integer:
        return args, []
    if original_verdict.is_valid and not original_verdict.has_loose_integer and tool.accepts is None:
        return args, []
    repaired, repairs = fit_arguments(tool.name, args, tool.parameters)
    verdict = validate(repaired, tool.parameters) if repairs else original_verdict
    if blanks := verdict.paths("blank"):
        repaired = without_keys(repaired, blanks)
        repairs += [f"left out {_path_text(path)}, which was empty" for path in blanks]
        verdict = validate(repaired, tool.parameters)
    # The tool's own validator may take "userId", and not the "user_id" that its schema shows.
    answer = _ask_tool(tool, repaired, verdict)
    if answer is True:
        return repaired, repairs
    if repairs and _ask_tool(tool, args, original_verdict) is True:
        return args, []
    if not verdict.mismatches or (verdict.is_valid and tool.accepts is None):
        return repaired, repairs
    if original_verdict.is_valid and (tool.accepts is None or not original_verdict.mismatches):
        return args, []
    reason = _joined_reasons(
        [mismatch for mismatch in verdict.mismatches if tool.accepts or mismatch.kind != "extra"]
    )
    raise WrongArguments(
        f"{reason}. {answer}" if answer else reason, lacks_argument=bool(verdict.paths("missing"))
    )


def _ask_tool(tool: Tool, args: Json, verdict: Verdict) -> bool | str:
    """Ask the tool's validator, if it has one: True if it takes the arguments, else False or a reason."""
    return tool.accepts(args, verdict.paths("undeclared", "extra")) if tool.accepts else False


def without_keys(value: Any, paths: Collection[Path]) -> Any:
    """A copy without the keys at these paths."""
    below: dict[Any, list[Path]] = {}
    for path in paths:
        below.setdefault(path[0], []).append(path[1:])
    copy = value.copy()
    for step, rests in below.items():
        if () in rests:
            del copy[step]
        else:
            copy[step] = without_keys(value[step], rests)
    return copy


def validate(args: Json, schema: Any) -> Verdict:
    """Check `args` against the schema, ignoring any broken part of the schema.

    Raises `LimitError` if the check does not end in time.
    """
    try:
        checker, text = compiled(_encoded(schema or {})), _encoded(args)
    except (TypeError, ValueError, RecursionError) as error:
        return Verdict([Mismatch((), "other", f"the arguments cannot be checked: {error}")])
    if checker.cost.steps(text) > _MOST_STEPS_IN_PROCESS:
        return _judge_in_child(checker.text, text)
    try:
        return _judge(checker, args, _seconds_for(text))
    except ValueError:  # A test double's call can hold a value that is not JSON, such as a date.
        return _judge(checker, msgspec.json.decode(text), _seconds_for(text))


_encoded = msgspec.json.Encoder(enc_hook=str).encode


def _judge(schema: CompiledSchema, args: Json, seconds: float) -> Verdict:
    is_valid = schema.validator.is_valid(args)
    if is_valid and schema.outline.is_valid(args):
        return Verdict()
    walk = _Walk(schema, thread_time() + seconds)
    try:
        walk.find_undeclared(args, [schema.root], ())
        if not is_valid:
            walk.explain(args, schema.root, ())
    except (TimeoutError, RecursionError):
        if is_valid:
            raise _too_costly() from None
    verdict = Verdict(list(walk.found.values()), walk.has_loose_integer)
    if verdict.is_valid and not is_valid:
        verdict.mismatches.append(Mismatch((), "other", "the arguments do not fit the tool's schema"))
    return verdict


def _seconds_for(args: bytes) -> float:
    return _BASE_SECONDS + len(args) * _SECONDS_PER_BYTE + args.count(b'":') * _SECONDS_PER_KEY


def _too_costly() -> LimitError:
    return LimitError(
        "A call could not be checked against its tool's schema in time, so it was not run. "
        "Simplify the schema's patterns or unions."
    )


def _judge_in_child(schema: bytes, args: bytes) -> Verdict:
    """Run a check that may be slow in a process, since the library holds the GIL and cannot be stopped."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=schema + b"\n" + args,
            capture_output=True,
            check=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            timeout=20 * _seconds_for(args),
        )
    except subprocess.SubprocessError as error:
        raise _too_costly() from error
    return msgspec.json.decode(child.stdout, type=Verdict)


def _run_as_child() -> None:
    schema, args = sys.stdin.buffer.read().split(b"\n")
    if sys.platform != "win32":  # Windows has no CPU timer, so only the parent's timeout applies.
        signal.setitimer(signal.ITIMER_PROF, _seconds_for(args))
    verdict = _judge(CompiledSchema(schema), msgspec.json.decode(args), _seconds_for(args))
    sys.stdout.buffer.write(msgspec.json.encode(verdict))


class _Walk:
    """Walks the arguments together with their schema, and collects the mismatches in `found`.

    Its methods raise `TimeoutError` at the deadline.
    """

    def __init__(self, schema: CompiledSchema, deadline: float) -> None:
        self._schema = schema
        self._deadline = deadline
        self._explained: set[tuple[Path, int]] = set()
        self._similar: dict[tuple[str, tuple[str, ...]], bool] = {}
        self.found: dict[Path, Mismatch] = {}
        self.has_loose_integer = False

    def _check_time(self) -> None:
        if thread_time() > self._deadline:
            raise TimeoutError

    def _fits(self, value: Any, node: Node) -> bool:
        self._check_time()
        return self._schema.fits(value, node)

    def _note(self, path: Path, kind: Any, reason: str) -> None:
        if path not in self.found or self.found[path].kind == "extra":
            self.found[path] = Mismatch(path, kind, reason)

    def find_undeclared(self, value: Any, nodes: list[Node], path: Path) -> None:
        """Note each key that none of `nodes` declares, at any depth. They all describe `value`."""
        is_whole_float = type(value) is float and value.is_integer()
        if not nodes or not (is_whole_float or isinstance(value, dict | list)):
            return
        self._check_time()
        by_id: dict[int, Node] = {}
        lists_keys = False
        for node in nodes:
            lists_keys |= self._collect(value, node, by_id, is_root=not path)
        parts = list(by_id.values())
        if isinstance(value, dict):
            self._find_in_object(value, parts, lists_keys, path)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, dict | list | float):
                    subschemas = [subschema for part in parts for subschema in _item_subschemas(part, index)]
                    self.find_undeclared(item, subschemas, (*path, index))
        else:
            types = {kind for part in parts for kind in part.get("type", ())}
            self.has_loose_integer |= "integer" in types and "number" not in types

    def _collect(self, value: Any, node: Node, parts: dict[int, Node], *, is_root: bool) -> bool:
        """Add `node`, and its subschemas that describe the same `value`, to `parts`.

        Returns whether they list an object's keys. An object that lists none takes any key, except at the
        root, where empty `properties` mean a tool without arguments.
        """
        lists_keys = bool(node.get("properties") or node.get("patternProperties"))
        lists_keys |= (is_root and "properties" in node) or is_false(node.get("unevaluatedProperties"))
        if id(node) in parts:
            return lists_keys
        parts[id(node)] = node
        together = [node[keyword] for keyword in ("$ref", "if", "then", "else") if keyword in node]
        for part in (*together, *node.get("allOf", ()), *node.get("dependentSchemas", {}).values()):
            lists_keys |= self._collect(value, part, parts, is_root=is_root)
        if "anyOf" in node:
            branches = _branches_for(value, node["anyOf"])
            if len(branches) > 1:
                branches = [branch for branch in branches if self._fits(value, branch)] or branches
            listing = [self._collect(value, branch, parts, is_root=is_root) for branch in branches]
            lists_keys |= bool(listing) and all(listing)
        return lists_keys

    def _find_in_object(self, value: Json, parts: list[Node], lists_keys: bool, path: Path) -> None:
        for_others = [
            part.get(keyword)
            for part in parts
            for keyword in ("additionalProperties", "unevaluatedProperties")
        ]
        other_subschemas = [
            subschema for subschema in for_others if subschema is not None and not is_false(subschema)
        ]
        takes_others = other_subschemas or not lists_keys or any("propertyNames" in part for part in parts)
        for key, item in value.items():
            subschemas = [subschema for part in parts for subschema in self._declared_subschemas(part, key)]
            if subschemas or takes_others:
                self.find_undeclared(item, subschemas or other_subschemas, (*path, key))
            elif not any(key in part.get("required", ()) for part in parts):
                self._check_time()
                declared = [name for part in parts for name in part.get("properties", ())]
                absent = tuple(name for name in declared if name not in value)
                is_wrong = not path or any(map(is_false, for_others)) or self._is_similar(key, absent)
                is_shown = is_wrong or len(self.found) < _SHOWN_MISMATCHES
                reason = _no_such_key((*path, key), item, declared) if is_shown else ""
                self._note((*path, key), "undeclared" if is_wrong else "extra", reason)

    def _declared_subschemas(self, node: Node, key: str) -> list[Node]:
        subschemas = [node["properties"][key]] if key in node.get("properties", ()) else []
        for pattern, subschema in node.get("patternProperties", {}).items():
            self._check_time()
            if fits_keywords(key, {"pattern": pattern}):
                subschemas.append(subschema)
        return subschemas

    def _is_similar(self, key: str, names: tuple[str, ...]) -> bool:
        """Whether `key` looks like a misspelling of one of `names`."""
        if (key, names) not in self._similar:
            normalized, *candidates = (normalized_key(name[:_SHOWN_CHARACTERS]) for name in (key, *names))
            self._similar[key, names] = bool(get_close_matches(normalized, candidates, 1, _LEAST_SIMILARITY))
        return self._similar[key, names]

    def explain(self, value: Any, node: Node, path: Path) -> bool:
        """Record why `value` does not fit `node`, and return True. Returns False if it does fit."""
        if self._fits(value, node):
            return False
        if (path, id(node)) in self._explained:
            return True
        self._explained.add((path, id(node)))
        if why := _broken_keyword(value, node):
            self._note(path, "other", f"{_subject(path, value)}, {why}")
        is_explained = bool(why)
        for part in self._parts_that_apply(value, node):
            is_explained |= self.explain(value, part, path)
        if isinstance(value, dict):
            is_explained |= self._explain_object(value, node, path)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                for subschema in _item_subschemas(node, index):
                    is_explained |= self.explain(item, subschema, (*path, index))
        if not is_explained:
            self._note(path, "other", f"{_subject(path, value)}, {_other_rule(node)}")
        return True

    def _parts_that_apply(self, value: Any, node: Node) -> Iterator[Node]:
        if "$ref" in node:
            yield node["$ref"]
        yield from node.get("allOf", ())
        if "if" in node:
            keyword = "then" if self._fits(value, node["if"]) else "else"
            if keyword in node:
                yield node[keyword]
        if isinstance(value, dict):
            yield from (
                subschema for key, subschema in node.get("dependentSchemas", {}).items() if key in value
            )
        branches = _branches_for(value, node.get("anyOf", []))
        if len(branches) > 1 and not any(self._fits(value, branch) for branch in branches):
            branches = [branch for branch in branches if not self._has_other_tag(value, branch)]
        if len(branches) == 1:  # Only then is it clear which branch of a union the model meant.
            yield branches[0]

    def _has_other_tag(self, value: Any, branch: Node) -> bool:
        """Whether a discriminator rules the branch out, as {"kind": "dog"} rules out a branch for cats."""
        subschemas = branch.get("$ref", branch).get("properties", {}) if isinstance(value, dict) else {}
        tags = [
            key
            for key, subschema in subschemas.items()
            if key in value and len(subschema.get("enum", ())) == 1
        ]
        return any(not self._fits(value[key], subschemas[key]) for key in tags)

    def _explain_object(self, value: Json, node: Node, path: Path) -> bool:
        required = list(node.get("required", ()))
        for key, needed in node.get("dependentRequired", {}).items():
            if key in value:
                required += needed
        missing = [name for name in required if name not in value]
        for name in missing:
            expected = _expected(node.get("properties", {}).get(name, {}))
            hint = f" (it must be {expected})" if expected else ""
            self._note(
                (*path, name), "missing", f"the argument {_path_text((*path, name))!r} {MISSING}{hint}"
            )
        is_explained = bool(missing)
        others = node.get("additionalProperties")
        for key, item in value.items():
            here, subschemas = (*path, key), self._declared_subschemas(node, key)
            if not subschemas and is_false(others):
                self._note(here, "undeclared", _no_such_key(here, item, node.get("properties", ())))
                is_explained = True
            elif not subschemas and others:
                is_explained |= self.explain(item, others, here)
            for subschema in subschemas:
                if self.explain(item, subschema, here):
                    is_explained = True
                    if key not in required and here in self.found and _is_blank(item):
                        self.found[here] = self.found[here]._replace(kind="blank")
        return is_explained


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip() in _BLANKS)


def _item_subschemas(node: Node, index: int) -> list[Node]:
    if index < len(node.get("prefixItems", ())):
        return [node["prefixItems"][index]]
    return [node["items"]] if "items" in node else []


def _branches_for(value: Any, branches: list[Node]) -> list[Node]:
    """The branches of a union that take a value of this type."""
    targets = ((branch, branch.get("$ref", branch)) for branch in branches)
    return [branch for branch, target in targets if "type" not in target or is_of_type(value, target["type"])]


def _broken_keyword(value: Any, node: Node) -> str | None:
    """The first simple keyword that `value` breaks, in words: "but must be at least 1"."""
    for keyword in ("type", "enum", *_BOUNDS):
        if keyword in node and not fits_keywords(value, {keyword: node[keyword]}):
            expected = _BOUNDS[keyword].format(node[keyword]) if keyword in _BOUNDS else _expected(node)
            return f"but must be {expected}"
    return None


def _other_rule(node: Node) -> str:
    if UNCHECKABLE in node:
        return "which cannot be checked, because a pattern in the tool's schema is too large or not supported"
    if "anyOf" in node and (expected := _expected(node)):
        return f"but must be {expected}"
    rules = ("not", "anyOf", "contains", "propertyNames", "unevaluatedProperties", "unevaluatedItems")
    rule = next((keyword for keyword in rules if keyword in node), "$ref")
    return f"which the schema's rule {rule!r} does not allow"


def _joined_reasons(mismatches: list[Mismatch]) -> str:
    reasons = dict.fromkeys(mismatch.reason for mismatch in mismatches[:_SHOWN_MISMATCHES])
    more = len(mismatches) - _SHOWN_MISMATCHES
    return "; ".join(reasons) + (f"; and {more} more such faults" if more > 0 else "")


def _path_text(path: Path) -> str:
    """`("rows", 0, "id")` as "rows[0].id"."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:_SHOWN_CHARACTERS]}" for step in path)
    return "".join(steps).removeprefix(".")


def _subject(path: Path, value: Any) -> str:
    subject = f"the argument {_path_text(path)!r} is" if path else "the arguments are"
    return f"{subject} {_shown(value)}"


def _no_such_key(path: Path, value: Any, declared: Iterable[str]) -> str:
    known = _listed(name[:_SHOWN_CHARACTERS] for name in declared) or "none"
    place = f"the keys of {_path_text(path[:-1])!r}" if len(path) > 1 else "the arguments"
    return f"there is no argument {_path_text(path)!r} (given as {_shown(value)}): {place} are {known}"


def _expected(node: Node, depth: int = 2) -> str:
    """What the node allows, in words, such as "a string or null"; "" if that cannot be said briefly."""
    node = node.get("$ref", node)
    if "enum" in node:
        return ("one of " if len(node["enum"]) > 1 else "") + _listed(map(_shown, node["enum"]))
    if depth and "anyOf" in node:
        options = dict.fromkeys(_expected(branch, depth - 1) for branch in node["anyOf"][:_SHOWN_OPTIONS])
        if all(options):
            return " or ".join(options) + (" or ..." if len(node["anyOf"]) > _SHOWN_OPTIONS else "")
    if node.get("required") and depth < 2:
        keys = []
        for name in node["required"][:_SHOWN_MISMATCHES]:
            tag = node.get("properties", {}).get(name, {}).get("enum", ())
            keys.append(name[:_SHOWN_CHARACTERS] + (f"={_shown(tag[0])}" if len(tag) == 1 else ""))
        return f"an object with {_listed(keys)}"
    return " or ".join(_TYPES.get(kind, f"a {kind}") for kind in sorted(node.get("type", ())))


def _listed(names: Iterable[str]) -> str:
    first = list(islice(names, _SHOWN_OPTIONS + 1))
    return ", ".join(dict.fromkeys(first[:_SHOWN_OPTIONS])) + (", ..." if len(first) > _SHOWN_OPTIONS else "")


def _shown(value: Any) -> str:
    text = to_json(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


if __name__ == "__main__":
    _run_as_child()
