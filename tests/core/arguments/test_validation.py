"""A call runs only if it fits its tool's schema."""

import json

import pytest

from tests.support.streams import call_reply, made
from toolwire import LimitError, parse_stream
from toolwire.core.arguments.compiling import compiled
from toolwire.core.providers import PROVIDERS
from toolwire.core.providers.schemas import rewrite_schema

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


def shape(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


ROW = shape(["table"], table=TEXT, where=TEXT)
CAT = shape(["kind"], kind={"const": "cat"}, lives=NUMBER)
DOG = shape(["kind"], kind={"const": "dog"}, bark=TEXT)


def reply_to(args, parameters):
    return parse_stream(call_reply("f", args), [{"name": "f", "parameters": parameters}])


def reason(args, parameters):
    [call] = reply_to(args, parameters).invalid_tool_calls
    return call.reason


@pytest.mark.parametrize(
    ("value", "schema", "said"),
    [
        ("a lot", NUMBER, "'a' is \"a lot\", but must be an integer"),
        (True, NUMBER, "must be an integer"),
        (1.5, NUMBER, "must be an integer"),
        ("dry", {"enum": ["test", "live"]}, 'must be one of "test", "live"'),
        (True, {"enum": [1, 2]}, "must be one of 1, 2"),
        (-5, NUMBER | {"minimum": 1}, "is -5, but must be at least 1"),
        (0, {"minimum": 0, "exclusiveMinimum": True}, "greater than 0"),
        (0.075, {"multipleOf": 0.01}, "a multiple of 0.01"),
        ("b4", TEXT | {"pattern": r"^\p{Lu}\d$"}, "text that matches"),
        ([{"x": 1}, {"x": 1.0}], {"uniqueItems": True}, "no item is repeated"),
        ([1, "two"], {"items": NUMBER}, "'a[1]' is \"two\""),
        (["x", "y"], {"items": [TEXT, NUMBER]}, "'a[1]' is \"y\""),
        ({}, ROW, "'a.table' is required and missing (it must be a string)"),
        (
            {"table": "t", "were": "1"},
            ROW,
            "no argument 'a.were' (given as \"1\"): the keys of 'a' are table, where",
        ),
        ([{"table": "t", "were": "1"}], {"items": {"$ref": "#/$defs/Row"}}, "no argument 'a[0].were'"),
        ({"table": "t", "were": "1"}, {"anyOf": [ROW, {"type": "null"}]}, "no argument 'a.were'"),
        ({"k": {"table": "t", "were": "1"}}, {"additionalProperties": ROW}, "no argument 'a.k.were'"),
        ({"table": "t", "were": "1"}, {"allOf": [ROW, shape(n=NUMBER)]}, "no argument 'a.were'"),
        ({"kind": "cat", "lifes": 9}, {"oneOf": [CAT, DOG]}, "no argument 'a.lifes'"),
        ({"table": "t", "z": 1}, ROW | {"additionalProperties": False}, "no argument 'a.z'"),
        ({"table": "t", "z": 1}, {"allOf": [ROW], "unevaluatedProperties": False}, "no argument 'a.z'"),
        ([1, 2], {"prefixItems": [NUMBER], "unevaluatedItems": False}, "'unevaluatedItems'"),
        ("x", {"$ref": "#n", "$defs": {"N": NUMBER | {"$anchor": "n"}}}, "must be an integer"),
        ("x", {"$id": "a/", "$ref": "n.json", "$defs": {"N": NUMBER | {"$id": "n.json"}}}, "an integer"),
        ("x", {"$id": "a.json", "$ref": "#/$defs/Row", "$defs": {"Row": NUMBER}}, "must be an integer"),
        ({"type": 1}, {"$ref": "http://json-schema.org/draft-07/schema#"}, "does not allow"),
        ("a\n", {"pattern": "^a$"}, "text that matches"),
        ("/etc/passwd", {"pattern": r"\A/tmp/[\w-.]{,9}\Z"}, "text that matches"),
        ("x", {"pattern": "((x{9999}){9999}){9999}"}, "cannot be checked"),
        ("x", {"not": {"pattern": "((x{9999}){9999}){9999}"}}, "cannot be checked"),
        ("a" * 60 + "!", {"pattern": "^(a|a)+$"}, "text that matches"),
        ({"kind": "cat", "lives": "many"}, {"oneOf": [CAT, DOG]}, "'a.lives' is \"many\""),
        ({"kind": "cow"}, {"anyOf": [CAT, DOG]}, 'an object with kind="cat" or an object with kind="dog"'),
        ({"x": 1}, {"dependencies": {"x": ["y"]}}, "'a.y' is required"),
        (3, {"not": {"const": 3}}, "the schema's rule 'not'"),
        (3, {"if": NUMBER, "then": {"minimum": 5}}, "at least 5"),
        (None, TEXT, "is null, but must be a string"),
    ],
)
def test_a_value_that_does_not_fit_is_named_with_what_is_expected(value, schema, said):
    assert said in reason({"a": value}, shape(["a"], a=schema) | {"$defs": {"Row": ROW}})


def test_each_wrong_argument_is_named():
    said = reason({"where": 1.5, "limit": 3}, ROW)
    assert [name for name in ("'table'", "'where'", "'limit'") if name not in said] == []


def test_a_tool_without_arguments_takes_none():
    assert "no argument 'a'" in reason({"a": 1}, shape())


def test_a_missing_argument_can_be_told_from_other_faults():
    calls = [reply_to(args, ROW).invalid_tool_calls[0] for args in ({}, {"table": []})]
    assert [call.kind for call in calls] == ["missing_argument", "wrong_argument"]


@pytest.mark.parametrize(
    ("value", "schema"),
    [
        ({"any": {"thing": 1}}, {"type": "object"}),
        ({"any": 1}, {"type": "object", "properties": {}}),
        ({"table": "t", "more": 1}, ROW | {"additionalProperties": True}),
        ({"table": "t", "more": 1}, ROW | {"unevaluatedProperties": NUMBER}),
        ({"table": "t", "x-a": 1}, ROW | {"patternProperties": {"^x-": {}}}),
        ({"table": "t", "n": 1}, {"allOf": [ROW, shape(n=NUMBER)]}),
        ({"table": "t", "n": 1}, {"anyOf": [ROW, {"type": "object"}]}),
        ({"table": "t", "n": 1}, ROW | {"if": {"required": ["table"]}, "then": shape(n=NUMBER)}),
        ({"kind": "dog", "bark": "woof"}, {"oneOf": [CAT, DOG]}),
        ({"table": "t", "city": "Oslo"}, ROW),
        ({"table": "t", "where": "1", "were": "2"}, ROW),
        ({"kind": "Pod", "data": {}}, shape(kind=TEXT, metadata={})),
        (3, {"oneOf": [NUMBER, {"type": "number"}]}),
        ("a\nb", {"pattern": "(?s)^a.b$"}),
        ("{{x}}", {"pattern": "^{{x}}$"}),
        ("Zoë 1", {"pattern": r"^(?<w>\p{L}+)[^]*$"}),
        (3, {"pattern": "((x{9999}){9999}){9999}"}),
        (None, TEXT | {"nullable": True}),
        (0.07, {"multipleOf": 0.01}),
        ([1, True], {"uniqueItems": True}),
        ("tomorrow", TEXT | {"format": "date"}),
        ("null", TEXT),
    ],
)
def test_a_value_that_fits_is_left_as_it_is(value, schema):
    [call] = reply_to({"a": value}, shape(["a"], a=schema)).tool_calls
    assert call.args == {"a": value}
    assert call.repairs == ()


def test_a_whole_number_is_written_as_an_integer():
    assert json.dumps(reply_to({"a": 3.0}, shape(a=NUMBER)).tool_calls[0].args) == '{"a": 3}'


@pytest.mark.parametrize("blank", [None, "", "null"])
@pytest.mark.parametrize("schema", [NUMBER, {"enum": ["box"]}, TEXT | {"pattern": "^B"}])
def test_a_blank_for_an_optional_argument_is_left_out_at_any_depth(blank, schema):
    [call] = reply_to(
        {"a": blank, "b": [{"c": blank}]}, shape(a=schema, b={"items": shape(c=schema)})
    ).tool_calls
    assert call.args == {"b": [{}]}
    assert call.repairs == ("left out a, which was empty", "left out b[0].c, which was empty")


def doubling(word):
    levels = {f"d{n}": {word: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    return {"$ref": "#/$defs/d0", "$defs": levels | {"d60": {}}}


BROKEN = [
    {"$ref": "#/$defs/gone"},
    {"$ref": "https://schemas.invalid/a.json"},
    {"$ref": "#/properties/a"},
    {"$ref": 3},
    {"$schema": "http://json-schema.org/draft-04/schema#", "$id": 3},
    {"type": "text"},
    {"type": ["string", {}]},
    {"type": "integer", "enum": ["x"]},
    {"required": True, "properties": [], "items": 3, "enum": [], "anyOf": {}, "minLength": "9"},
    {"minLength": 9, "maxLength": 1},
    {"pattern": "("},
    {"not": {"pattern": "("}},
    {"oneOf": [{"pattern": "("}, {"pattern": "["}]},
    {"if": {"pattern": "("}, "then": NUMBER},
    {"not": {"$ref": "#/$defs/gone"}},
    {"properties": "ab", "anyOf": [{}]},
    {"minLength": -1, "maxLength": 1.5},
    "string",
]


@pytest.mark.parametrize("schema", BROKEN)
def test_what_is_broken_in_a_schema_blocks_nothing_and_the_rest_still_counts(schema):
    parameters = shape(a=schema, n=NUMBER)
    assert made(reply_to({"a": "bolts"}, parameters)) == [("f", {"a": "bolts"})]
    assert "'n'" in reason({"a": "bolts", "n": "many"}, parameters)


@pytest.mark.parametrize("parameters", [{"required": "abc"}, {"properties": 3}, {"type": "array"}, [], "x"])
def test_a_broken_root_blocks_nothing(parameters):
    assert made(reply_to({"a": 1}, parameters)) == [("f", {"a": 1})]


@pytest.mark.parametrize("word", ["allOf", "anyOf"])
def test_a_schema_that_doubles_at_each_level_ends(word):
    assert made(reply_to({"a": 1}, doubling(word))) == [("f", {"a": 1})]


@pytest.mark.parametrize(
    ("value", "schema"),
    [
        ("a" * 100_000, {"pattern": r"(?=.*\d)x"}),
        (["a" * 60 + "!"] * 3000, {"items": {"not": {"pattern": r"^(a|a)+\1(?=b)$"}}}),
    ],
    ids=["quadratic", "backtracking"],
)
def test_a_call_that_cannot_be_checked_in_time_does_not_run(value, schema):
    with pytest.raises(LimitError, match="could not be checked"):
        reply_to({"a": value}, shape(a=schema))


def test_a_check_that_could_be_slow_and_is_not_gives_its_verdict():
    parameters = shape(a={"pattern": r"\bend(?!s)"}, n=NUMBER)
    args = {"a": "word " * 5000 + "end"}
    assert made(reply_to(args, parameters)) == [("f", args)]
    assert "'n' is \"many\"" in reason(args | {"n": "many"}, parameters)


def test_a_dynamic_reference_finds_the_outermost_anchor():
    any_list = {
        "$id": "list",
        "items": {"$dynamicRef": "#item"},
        "$defs": {"any": {"$dynamicAnchor": "item"}},
    }
    numbers = {"$id": "numbers", "$ref": "list", "$defs": {"n": NUMBER | {"$dynamicAnchor": "item"}}}
    parameters = shape(a=numbers, b=any_list)
    assert (
        reason({"a": ["x"], "b": ["x"]}, parameters) == "the argument 'a[0]' is \"x\", but must be an integer"
    )


def test_a_fault_deep_in_a_tree_of_unions_is_found():
    nodes = [shape(["op"], of={"$ref": "#/$defs/Tree"}, op={"const": op}) for op in "+-*/"]
    tree = {"op": "%"}
    for _ in range(60):
        tree = {"of": tree, "op": "/"}
    assert "%" in reason(
        {"a": tree}, shape(a={"$ref": "#/$defs/Tree"}) | {"$defs": {"Tree": {"anyOf": nodes}}}
    )


def test_a_wide_union_does_not_switch_off_the_other_checks():
    wide = {"anyOf": [{"minimum": 10_000 + n} for n in range(3000)] + [{}]}
    parameters, args = shape(a={"items": wide}, mode={"enum": ["dry"]}), {"a": list(range(300))}
    assert made(reply_to(args, parameters)) == [("f", args)]
    assert "'mode'" in reason(args | {"mode": "DROP"}, parameters)


def test_the_last_item_of_a_long_array_is_checked():
    rows = [*({"table": f"t{n}"} for n in range(3000)), {"table": "t0"}]
    assert "repeated" in reason({"a": rows}, shape(a={"items": ROW, "uniqueItems": True}))


def test_many_rows_with_a_key_that_json_schema_allows_pass():
    args = {"a": [{"table": "t", "city": n} for n in range(20_000)]}
    assert made(reply_to(args, shape(a={"items": ROW}))) == [("f", args)]


def test_equal_schemas_are_compiled_once():
    assert compiled(json.dumps(ROW).encode()) is compiled(json.dumps(ROW).encode())


@pytest.mark.parametrize(
    "schema", [*BROKEN, *(shape(a=odd) for odd in BROKEN), *map(doubling, ("allOf", "anyOf"))]
)
def test_every_provider_is_sent_a_broken_schema_of_bounded_size(schema):
    rules = {provider.schema_rules for provider in PROVIDERS.values()}
    assert max(len(json.dumps(rewrite_schema(schema, each))) for each in rules) < 1_000_000
