"""Made-up schemas and arguments. The check has to end in time, and may pass only what `jsonschema` passes."""

import json
import sys
import time
import warnings

import atheris
import jsonschema

with atheris.instrument_imports(include=["toolwire"]):
    from toolwire import LimitError
    from toolwire.core.arguments import Unreadable
    from toolwire.core.arguments.validation import checked_arguments
    from toolwire.core.conversation import Tool
    from toolwire.core.providers import PROVIDERS
    from toolwire.core.providers.schemas import grammar_schema, rewrite_schema

from fuzz.values import damage, strings

KEYS = ["a", "b", "ab", "A"]
SCALARS = [None, True, 0, 1, 3.0, 2.5, -1, "", "a", "b", "3", "aab", "null"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
PATTERNS = ["^a", "b$", "^(a+)+$", "^[ab]{2,3}$"]  # Python and JavaScript read these alike.
HOSTILE = [
    *("(", "((a{999}){999}){999}", r"^(a|a)+\1(?=b)", "#", "#/$defs/gone", "#/properties/a", "#x", "x.json"),
    *("$id", "$anchor", "$dynamicRef", "$dynamicAnchor", "nullable", "dependencies", "oneOf", "enum"),
]
RULES = sorted({provider.schema_rules for provider in PROVIDERS.values()})
SECONDS = 1.0


def schema(data, targets, depth=0):
    """A sound schema. It refers only to `targets`, so no reference leads round in a circle."""
    node = {}
    for _ in range(data.ConsumeIntInRange(0, 2)):
        kind = data.ConsumeIntInRange(0, 4 if depth > 3 else 9)
        if kind == 0:
            node["type"] = data.PickValueInList(TYPES)
        elif kind == 1:
            word = data.PickValueInList(["minimum", "maxLength", "minItems", "maxProperties", "multipleOf"])
            node[word] = data.ConsumeIntInRange(1, 3)
        elif kind == 2:
            node["pattern"] = data.PickValueInList(PATTERNS)
        elif kind == 3:
            node["allOf"] = [{"const": data.PickValueInList(SCALARS)}]
        elif kind == 4 and targets:
            node["$ref"] = f"#/$defs/{data.PickValueInList(targets)}"
        elif kind == 5:
            node["required"] = [key := data.PickValueInList(KEYS)]
            node["properties"] = {name: schema(data, targets, depth + 1) for name in (key, "b")}
        elif kind == 6:
            word = data.PickValueInList(["anyOf", "allOf", "prefixItems"])
            node[word] = [schema(data, targets, depth + 1) for _ in range(data.ConsumeIntInRange(1, 3))]
        elif kind == 7:
            node |= {word: schema(data, targets, depth + 1) for word in ("if", "then", "else")}
        elif kind > 7:
            words = ["items", "not", "contains", "additionalProperties", "propertyNames"]
            node[data.PickValueInList(words)] = schema(data, targets, depth + 1)
    return node


def argument(data, depth=0):
    kind = data.ConsumeIntInRange(0, 1 if depth > 3 else 3)
    if kind < 2:
        return data.PickValueInList(SCALARS)
    items = [argument(data, depth + 1) for _ in range(data.ConsumeIntInRange(0, 3))]
    return items if kind == 2 else {data.PickValueInList(KEYS): item for item in items}


def check(raw):
    data = atheris.FuzzedDataProvider(raw)
    args = {"a": argument(data)}
    is_damaged = data.ConsumeBool()
    definitions = {"x": schema(data, []), "y": schema(data, ["x"])}
    parameters = {"properties": {"a": schema(data, ["x", "y"])}, "required": ["a"], "$defs": definitions}
    for _ in range(3 if is_damaged else 0):
        words = [*strings(parameters), *HOSTILE]
        damage(data, parameters, words, words)
    before, started = repr((args, parameters)), time.process_time()
    try:
        passed, _ = checked_arguments(Tool("f", parameters=parameters), args)
    except (Unreadable, LimitError):
        passed = None
    assert time.process_time() - started < SECONDS, before
    json.dumps([grammar_schema(parameters), rewrite_schema(parameters, data.PickValueInList(RULES))])
    assert repr((args, parameters)) == before
    if passed is not None and not is_damaged:
        assert jsonschema.Draft202012Validator(parameters).is_valid(passed), before


if __name__ == "__main__":
    warnings.simplefilter("error")
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
