"""Compiles a tool's schema to `jsonschema-rs` validators, and estimates how long they can take to run.

The library refuses a whole schema for one broken keyword, and knows nothing of OpenAPI's `nullable`. So the
schema is first rewritten: as draft 2020-12, without its broken parts, with `oneOf` as `anyOf`, and with every
reference resolved. Nothing is fetched.
"""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import jsonschema_rs
import msgspec

from toolwire.core.arguments.schema import TYPE_NAMES, References, in_draft_2020, ref_stands_alone

Node = dict[str, Any]
"""A rewritten subschema. Its children are nodes, and its "$ref" holds the target's node itself."""

UNCHECKABLE = "$comment"
"""Marks a node that refuses values only because it cannot check them, such as when a pattern is too large."""

_ONE_SCHEMA = (
    *("items", "contains", "unevaluatedItems", "additionalProperties", "unevaluatedProperties"),
    *("propertyNames", "not", "if", "then", "else"),
)
_SCHEMA_LISTS = ("allOf", "anyOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
# `oneOf` is read as `anyOf`: many schemas list branches that overlap, such as "integer" and "number".
_READ_AS = {"oneOf": "anyOf", "const": "enum", "$dynamicRef": "$ref", "$recursiveRef": "$ref"}
_NO_RULE = object()  # For a keyword that rules nothing out, such as "description".
_COUNTS = [(f"min{counted}", f"max{counted}") for counted in ("Length", "Items", "Properties", "Contains")]
_BOUNDS = [("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")]
_COUNT_KEYWORDS = frozenset(keyword for pair in _COUNTS for keyword in pair)
_BOUND_KEYWORDS = frozenset(keyword for pair in _BOUNDS for keyword in pair)
# The library has the metaschemas built in. A tool that takes a JSON schema as an argument refers to one.
_METASCHEMA = re.compile(
    r"http://json-schema\.org/draft-0[467]/schema#?|https://json-schema\.org/draft/20(19-09|20-12)/schema#?"
)
_LARGE_BYTES = 16_384
_MAX_INLINE_DEPTH = 32  # The library refuses a document that nests too deeply.
# The keywords that `CompiledSchema.outline` keeps, and those with which it cannot decide.
_IN_THE_OUTLINE = (
    "type",
    "properties",
    "patternProperties",
    "additionalProperties",
    "items",
    "anyOf",
    "allOf",
)
_BEYOND_THE_OUTLINE = ("if", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems")

# One token of a regular expression: an escape, a character class, a counted repeat or a single character.
_PATTERN_TOKEN = re.compile(r"\\[pPxu]\{\w[\w=]*\}|\\.|\[(?:\\.|[^\]\\])*+\]?|\{\d*,?\d*\}|.", re.DOTALL)
_COUNTED = re.compile(r"\{(\d*),?(\d*)\}")
_DASH_AFTER_CLASS = re.compile(r"(\\[wdsWDS])-|(\\.)", re.DOTALL)
# What is costed as backtracking: lookarounds, atomic groups, conditionals, backreferences, word
# boundaries and possessive quantifiers.
_BACKTRACKS = re.compile(r"\(\?(?:<?[=!]|>|P=|\()|\\[1-9kbB]|[*+?}]\+")
_OPENING_LOOKAHEADS = re.compile(r"\A\^(?:\(\?[=!][^()]*\))+(?=[^|]*\Z)")

# The costs below are in steps. A step is about ten nanoseconds.
_STEPS_PER_VALUE = 10
_STEPS_TO_COMPILE_A_VALUE = 1000
_STEPS_TO_COMPILE_A_PATTERN_ATOM = 2000
_STEPS_TO_BACKTRACK_A_BYTE = 10_000
_MOST_ATOMS_IN_A_TABLE = 64
_MOST_ATOMS = 10**9


class CompiledSchema:
    """One schema. Each part of it is built only when a call first needs it."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self._given = msgspec.json.decode(text)
        self.cost = _CostEstimate(self._given)

    @cached_property
    def root(self) -> Node:
        root = _Rewriter(self._given).run()
        # Arguments are always an object, so a root of another type is a mistake.
        return root if "object" in root.get("type", ["object"]) else {}

    @cached_property
    def validator(self) -> jsonschema_rs.Validator:
        return _validator(_DocumentWriter(dict).document(self.root))

    @cached_property
    def outline(self) -> jsonschema_rs.Validator:
        """A quick second check, which valid arguments fail if they have an undeclared key or 3.0 for 3.

        Only arguments that fail it need the slow walk in `validation.py`. It uses draft 4, in which 3.0 is
        not an integer.
        """
        return jsonschema_rs.Draft4Validator(_DocumentWriter(_outline).document(self.root), offline=True)

    def fits(self, value: Any, node: Node) -> bool:
        """Whether `value` fits one node of this schema."""
        return self._by_node.is_valid({str(id(node)): value})

    @cached_property
    def _by_node(self) -> jsonschema_rs.Validator:
        """One validator for all nodes, in which a property's name selects the node."""
        writer = _DocumentWriter(dict, refers_to_all=True)
        document = writer.document(self.root)
        selector = {name: {"$ref": f"#/definitions/{name}"} for name in document["definitions"]}
        return _validator({"properties": selector, "definitions": document["definitions"]})


def compiled(text: bytes) -> CompiledSchema:
    """Equal schemas are compiled once, since a gateway's client sends its tools with every request."""
    return _small_schemas(text) if len(text) < _LARGE_BYTES else _large_schemas(text)


_small_schemas = lru_cache(maxsize=512)(CompiledSchema)
_large_schemas = lru_cache(maxsize=16)(CompiledSchema)


def fits_keywords(value: Any, keywords: Node) -> bool:
    """Whether `value` fits keywords that hold no subschema, such as `{"minimum": 1}`."""
    return _keyword_validator(msgspec.json.encode(keywords)).is_valid(value)


@lru_cache(maxsize=128)
def _keyword_validator(text: bytes) -> jsonschema_rs.Validator:
    return _validator(msgspec.json.decode(text))


def _validator(schema: Node) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft202012Validator(schema, offline=True)


def is_of_type(value: Any, types: list[str]) -> bool:
    kind = TYPE_NAMES.get(type(value))
    if kind == "integer":
        return "integer" in types or "number" in types
    return kind in types or (kind == "number" and "integer" in types and value.is_integer())


class _Rewriter:
    """Turns a schema as it was given into nodes."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._references = References(root)
        self._ref_stands_alone = ref_stands_alone(root)
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._waiting: list[tuple[Node, Node, dict[str, Any]]] = []
        self._broken: list[Node] = []  # Nodes that lost a keyword, and so accept too much.
        self._uncheckable: list[Node] = []  # Nodes that refuse values which they cannot check.

    def run(self) -> Node:
        root = self._node(self._root, {})
        while self._waiting:
            self._fill(*self._waiting.pop())
        if self._broken or self._uncheckable:
            nodes = _all_nodes(root)
            broken, uncheckable = _ancestors(self._broken, nodes), _ancestors(self._uncheckable, nodes)
            for node in nodes:
                _correct_negations(node, broken, uncheckable)
        return root

    def _node(self, given: Any, anchors: dict[str, Any]) -> Node:
        """The node for a subschema. It is created empty, and `run` fills it later, so cycles are safe.

        `anchors` holds the outermost schema of each `$dynamicAnchor` on the way to `given`.
        """
        if isinstance(given, bool):
            return {} if given else {"not": {}}
        if not isinstance(given, dict):
            self._broken.append({"additionalProperties": {}})
            return self._broken[-1]
        anchors = self._references.dynamic_anchors(self._references.base_of(given)) | anchors
        key = (id(given), *sorted((name, id(schema)) for name, schema in anchors.items()))
        if key not in self._nodes:
            self._nodes[key] = {}
            self._waiting.append((self._nodes[key], given, anchors))
        return self._nodes[key]

    def _fill(self, node: Node, given: Node, anchors: dict[str, Any]) -> None:
        keywords = (
            {"$ref": given["$ref"]} if self._ref_stands_alone and "$ref" in given else in_draft_2020(given)
        )
        # Two keywords may be read as one, as `const` and `enum` are. The second then goes into `allOf`.
        extra_parts: list[Node] = []
        for written, value in keywords.items():
            keyword = _READ_AS.get(written, written)
            if keyword == "$ref":
                read = self._target(written, value, given, anchors)
            else:
                read = self._read(keyword, [value] if written == "const" else value, anchors)
            if read is None:
                self._broken.append(node)
            elif keyword in node:
                extra_parts.append({keyword: read})
            elif read is not _NO_RULE:
                node[keyword] = read
        if extra_parts:
            node["allOf"] = node.get("allOf", []) + extra_parts
        self._check_patterns(node)
        if _drop_contradictions(node):
            self._broken.append(node)
        if given.get("nullable") is True:
            inner = dict(node)
            node.clear()
            node["anyOf"] = [inner, {"type": ["null"]}]

    def _target(self, keyword: str, reference: Any, given: Node, anchors: dict[str, Any]) -> Node:
        target = self._references.target(reference, self._references.base_of(given))
        if target is None and isinstance(reference, str) and _METASCHEMA.fullmatch(reference):
            return {"$dynamicRef": reference}
        if keyword != "$ref" and isinstance(target, dict):
            name = reference.partition("#")[2]
            if self._references.dynamic_anchors(self._references.base_of(target)).get(name) is target:
                target = anchors.get(name, target)
        return self._node(target, anchors)

    def _read(self, keyword: str, value: Any, anchors: dict[str, Any]) -> Any:
        """The keyword's value for the node, or None if it is broken."""
        if keyword in _ONE_SCHEMA:
            return self._node(value, anchors)
        if keyword in _SCHEMA_LISTS and value and isinstance(value, list):
            return [self._node(item, anchors) for item in value]
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            return {key: self._node(item, anchors) for key, item in value.items()}
        if keyword in _SCHEMA_LISTS or keyword in _SCHEMA_MAPS:
            return None
        return _plain_value(keyword, value)

    def _check_patterns(self, node: Node) -> None:
        """Convert the node's patterns to the library's syntax.

        A pattern that is not a regular expression is dropped. If one is valid but the library cannot compile
        it, the node refuses every value that the pattern would apply to.
        """
        if "pattern" in node and not _compiles(_in_javascript_syntax(node["pattern"])):
            if _is_regular_expression(node.pop("pattern")):
                self._refuse(node, "string")
            else:
                self._broken.append(node)
        for pattern in list(node.get("patternProperties", ())):
            subschema = node["patternProperties"].pop(pattern)
            if _compiles(_in_javascript_syntax(pattern)):
                node["patternProperties"][_in_javascript_syntax(pattern)] = subschema
            elif _is_regular_expression(pattern):
                self._refuse(node, "object")
            else:
                node["additionalProperties"] = {}
                self._broken.append(node)
        if "pattern" in node:
            node["pattern"] = _in_javascript_syntax(node["pattern"])

    def _refuse(self, node: Node, kind: str) -> None:
        """Make the node refuse every value of this JSON type, as uncheckable."""
        node["allOf"] = [*node.get("allOf", ()), {"not": {"type": [kind]}, UNCHECKABLE: "uncheckable"}]
        self._uncheckable.append(node)


def _plain_value(keyword: str, value: Any) -> Any:
    """The value of a keyword that holds no subschema, or None if it is broken."""
    is_number = type(value) in (int, float)
    if keyword in _COUNT_KEYWORDS:
        return int(value) if is_number and 0 <= value < 2**63 and value == int(value) else None
    if keyword in _BOUND_KEYWORDS:
        return value if is_number else None
    match keyword:
        case "multipleOf":
            return value if is_number and value > 0 else None
        case "type":
            names = _names([value] if isinstance(value, str) else value)
            return names if names and set(names) <= set(TYPE_NAMES.values()) else None
        case "enum":
            return value if value and isinstance(value, list) else None
        case "required":
            return _names(value)
        case "dependentRequired":
            return (
                {key: _names(item) or [] for key, item in value.items()} if isinstance(value, dict) else None
            )
        case "pattern":
            return value if isinstance(value, str) else None
        case "uniqueItems":
            return value if isinstance(value, bool) else None
    return _NO_RULE


def _names(value: Any) -> list[str] | None:
    is_readable = isinstance(value, list) and all(isinstance(name, str) for name in value)
    return list(dict.fromkeys(value)) if is_readable else None


def _drop_contradictions(node: Node) -> bool:
    """Drop what no value can fit, such as the type "array" beside an enum of its items. True if any was."""
    dropped: list[str] = []
    for least, most in (*_COUNTS, *_BOUNDS):
        if least in node and most in node and node[least] > node[most]:
            dropped += (least, most)
    if "enum" in node and "type" in node and not any(is_of_type(item, node["type"]) for item in node["enum"]):
        dropped += ["enum"] if node["type"] == ["array"] else ["enum", "type"]
    for keyword in dropped:
        del node[keyword]
    if is_false(node.get("additionalProperties")) and "required" in node and "patternProperties" not in node:
        node["required"] = [name for name in node["required"] if name in node.get("properties", ())]
    return bool(dropped)


def is_false(node: Node | None) -> bool:
    """Whether the node is the schema `false`, which nothing fits."""
    return node is not None and node.get("not") == {}


def _correct_negations(node: Node, broken: set[int], uncheckable: set[int]) -> None:
    """Correct the keywords that negate a broken or uncheckable subschema.

    A subschema that lost a broken keyword accepts too much, so under `not` it would refuse valid values: the
    `not` is dropped. An uncheckable one refuses everything, so under `not` it would accept anything: the node
    is made uncheckable too.
    """
    negated: dict[str, int] = {keyword: id(node[keyword]) for keyword in ("not", "if") if keyword in node}
    if "maxContains" in node and "contains" in node:
        negated["maxContains"] = id(node["contains"])
    for keyword, child in negated.items():
        if child in uncheckable:
            node["allOf"] = [*node.get("allOf", ()), {"not": {}, UNCHECKABLE: "uncheckable"}]
        elif child in broken:
            del node[keyword]
            if keyword == "if":
                either = {"anyOf": [node.pop("then", {}), node.pop("else", {})]}
                node["allOf"] = [*node.get("allOf", ()), either]


def _children(node: Node) -> Iterator[Node]:
    for keyword, value in node.items():
        if keyword in _ONE_SCHEMA or keyword == "$ref":
            yield value
        elif keyword in _SCHEMA_LISTS:
            yield from value
        elif keyword in _SCHEMA_MAPS:
            yield from value.values()


def _all_nodes(root: Node) -> list[Node]:
    nodes, seen = [root], {id(root)}
    for node in nodes:
        for child in _children(node):
            if id(child) not in seen:
                seen.add(id(child))
                nodes.append(child)
    return nodes


def _ancestors(marked: list[Node], nodes: list[Node]) -> set[int]:
    """The ids of the marked nodes, and of all nodes that lead to one."""
    parents: dict[int, list[int]] = {}
    for node in nodes:
        for child in _children(node):
            parents.setdefault(id(child), []).append(id(node))
    found: set[int] = set()
    pending = [id(node) for node in marked]
    while pending:
        if (current := pending.pop()) not in found:
            found.add(current)
            pending += parents.get(current, ())
    return found


class _DocumentWriter:
    """Writes nodes as a JSON document, with the targets of references under "definitions".

    `keywords` picks the keywords to write of each node. With `refers_to_all`, every node gets a definition,
    so that a value can be validated against any one of them.
    """

    def __init__(self, keywords: Callable[[Node], Node], *, refers_to_all: bool = False) -> None:
        self._keywords = keywords
        self._refers_to_all = refers_to_all
        self._targets: list[Node] = []
        self._seen: set[int] = set()

    def document(self, root: Node) -> Node:
        start = self._reference(root)
        definitions = {}
        for target in self._targets:  # `_written` appends to this list.
            definitions[str(id(target))] = self._written(target, 0)
        return {"$ref": start, "definitions": definitions}

    def _reference(self, node: Node) -> str:
        if id(node) not in self._seen:
            self._seen.add(id(node))
            self._targets.append(node)
        return f"#/definitions/{id(node)}"

    def _child(self, node: Node, depth: int) -> Any:
        if isinstance(node, bool):
            return node
        if self._refers_to_all or depth > _MAX_INLINE_DEPTH:
            return {"$ref": self._reference(node)}
        return self._written(node, depth)

    def _written(self, node: Node, depth: int) -> Node:
        written: Node = {}
        for keyword, value in self._keywords(node).items():
            if keyword == "$ref":
                written[keyword] = self._reference(value)
            elif keyword == "$dynamicRef":  # A node has it only for a metaschema.
                written["$ref"] = value
            elif keyword in _SCHEMA_MAPS:
                written[keyword] = {key: self._child(item, depth + 1) for key, item in value.items()}
            elif keyword in _SCHEMA_LISTS or (keyword == "items" and isinstance(value, list)):
                written[keyword] = [self._child(item, depth + 1) for item in value]
            elif keyword in _ONE_SCHEMA or keyword == "additionalItems":
                written[keyword] = self._child(value, depth + 1)
            else:
                written[keyword] = value
        return written


def _outline(node: Node) -> Node:
    """The node reduced to its keys and types, in draft 4. An object that lists keys allows no others."""
    if not node.keys().isdisjoint(_BEYOND_THE_OUTLINE):
        return {"not": {}}
    outline = {keyword: node[keyword] for keyword in _IN_THE_OUTLINE if keyword in node}
    if "properties" in node or "patternProperties" in node:
        outline.setdefault("additionalProperties", False)
    if "prefixItems" in node:
        outline |= {"items": node["prefixItems"], "additionalItems": node.get("items", {})}
    if len(node.get("enum", ())) == 1:  # A constant tells the branches of a union apart.
        outline["enum"] = node["enum"]
    if "$ref" in node and not outline:
        return {"$ref": node["$ref"]}
    if "$ref" in node:  # Draft 4 ignores the keywords beside a `$ref`.
        outline["allOf"] = [*node.get("allOf", ()), {"$ref": node["$ref"]}]
    return outline


def _in_javascript_syntax(pattern: str) -> str:
    r"""Translate Python's `\Z`, `{,3}` and `(?s)`, since JSON Schema's patterns are JavaScript's."""
    dot_takes_all = re.match(r"\(\?[a-z]*s[a-z]*\)", pattern)
    tokens = []
    for token in _PATTERN_TOKEN.findall(pattern):
        if token == r"\Z":
            tokens.append("$")
        elif token == "." and dot_takes_all:
            tokens.append(r"[\s\S]")
        elif token in ("{", "}", "{}"):
            tokens.append(re.escape(token))
        elif token.startswith("{,"):
            tokens.append("{0" + token[1:])
        elif token.startswith("["):  # In "[\w-.]" the dash stands for itself.
            tokens.append(_DASH_AFTER_CLASS.sub(lambda found: found[2] or found[1] + r"\-", token))
        else:
            tokens.append(token)
    return "".join(tokens)


def _compiles(pattern: str) -> bool:
    try:
        _validator({"pattern": pattern})
    except ValueError:
        return False
    return True


def _is_regular_expression(pattern: str) -> bool:
    """Asks Python, since the library has one error for a malformed pattern and for one that is too large."""
    in_python = re.sub(r"\(\?<(?=\w)", "(?P<", re.sub(r"\\[pP]\{[\w=]+\}|\[\^\]", r"\\w", pattern))
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(in_python)
    except re.error:
        return False
    except (OverflowError, RecursionError):
        pass
    return True


class _CostEstimate:
    """An upper bound on the steps of a validation, read from the schema before any of it is compiled."""

    def __init__(self, schema: Any) -> None:
        self._to_compile = 0
        self._rules = 1  # How many subschemas and options one value may be checked against.
        self._atoms = 0  # The size of the patterns that run in linear time.
        self._backtracking_atoms = 0
        self._keywords_used: set[str] = set()
        pending = [schema]
        for node in pending:
            if isinstance(node, list):
                pending += node
            elif isinstance(node, dict):
                self._add(node)
                pending += node.values()
        self._to_compile += len(pending) * _STEPS_TO_COMPILE_A_VALUE

    def steps(self, arguments: bytes) -> float:
        if not self._keywords_used.isdisjoint(("$dynamicAnchor", "$recursiveAnchor")):
            return math.inf  # Each path to a subschema may need a separate node.
        size, rules = len(arguments), self._rules
        if not self._keywords_used.isdisjoint(("unevaluatedProperties", "unevaluatedItems")):
            rules *= rules
        # Commas and brackets give a cheap estimate of the number of values.
        steps = self._to_compile + (2 * rules + _STEPS_PER_VALUE) * (
            arguments.count(b",") + arguments.count(b"[") + size // 64
        )
        steps += self._atoms * size // 4
        if self._backtracking_atoms:
            steps += self._backtracking_atoms * size * size // 4 + _STEPS_TO_BACKTRACK_A_BYTE * size
        return steps

    def _add(self, node: Node) -> None:
        self._keywords_used.update(node)
        for keyword, value in node.items():
            if keyword in (
                "anyOf",
                "oneOf",
                "allOf",
                "dependentSchemas",
                "dependentRequired",
                "dependencies",
            ):
                self._rules += len(value) if isinstance(value, list | dict) else 0
            elif keyword in ("$ref", "not", "if", "then", "else", "contains", "uniqueItems", "multipleOf"):
                self._rules += 1
            elif keyword == "enum" and isinstance(value, list):  # Only strings are found by hash.
                self._rules += sum(not isinstance(option, str) for option in value)
            elif keyword == "pattern" and isinstance(value, str):
                self._add_pattern(value)
            elif keyword == "patternProperties" and isinstance(value, dict):
                for pattern in value:
                    self._add_pattern(pattern)

    def _add_pattern(self, pattern: str) -> None:
        atoms = _atoms(pattern)
        self._rules += 1
        self._to_compile += atoms * _STEPS_TO_COMPILE_A_PATTERN_ATOM
        # The lookaheads of "^(?!\.)(?!.*\.\.)[a-z.]+$" are tried at one place only.
        if _BACKTRACKS.search(_OPENING_LOOKAHEADS.sub("", pattern)):
            self._backtracking_atoms += atoms
        else:
            # The engine runs a small pattern as a table, and a large one state by state.
            self._atoms += atoms if atoms <= _MOST_ATOMS_IN_A_TABLE else 4 * atoms


def _atoms(pattern: str) -> int:
    """The size of a pattern with each counted repeat written out: "(ab){3}c" has seven atoms."""
    groups, last = [0], 0
    for token in _PATTERN_TOKEN.findall(pattern):
        if token == "(":
            groups.append(0)
        elif token == ")" and len(groups) > 1:
            last = groups.pop()
            groups[-1] += last
        elif counted := _COUNTED.fullmatch(token):
            times = max(int(number[:9] or 1) for number in counted.groups())
            groups[-1] += last * (times - 1)
            last = min(last * times, _MOST_ATOMS)
        elif token not in "*+?|^$":
            last = 1 + len(token) // 32
            groups[-1] += last
    return min(sum(groups), _MOST_ATOMS)
