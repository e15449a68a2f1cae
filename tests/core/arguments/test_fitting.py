import copy

import pytest

from tests.support.streams import call_reply, made, schema
from toolwire import parse_stream
from toolwire.core.arguments import Unreadable, fit_arguments
from toolwire.core.tools import bound_name

STRING, BOOLEAN = {"type": "string"}, {"type": "boolean"}
PURGE = {"type": "object", "properties": {"folder": STRING, "dry_run": BOOLEAN}}
MEANT = {"folder": "thumbs", "dry_run": True}


def fit(args, schema=PURGE):
    before = copy.deepcopy(args)
    fitted, repairs = fit_arguments("purge", args, schema)
    assert args == before
    return fitted, repairs


@pytest.mark.parametrize(
    "name",
    [
        " stock\n",
        "STOCK",
        "functions.stock",
        "functions.Stock:3",
        "stock<|channel|>commentary",
        "functions.stock<|channel|>commentary <|constrain|>json",
        "stock<|end|><|start|>assistant<|channel|>analysis",
        "stock<｜tool▁sep｜>",
        "stock[ARGS]",
        "stock\n</function",
        "stock</arg_value>",
        "<tool_call>stock",
        "<function=stock>",
    ],
)
def test_a_wrapped_name_is_repaired_and_recorded(name):
    [call] = parse_stream(call_reply(name, {}), [schema("stock"), schema("stocks")]).tool_calls
    assert call.name == "stock"
    assert call.repairs == (f"read the name {name!r} as 'stock'",)


@pytest.mark.parametrize(
    "name",
    [
        "",
        "stok",
        "get_stock",
        "sto ck",
        "depot.stock",
        "stock:2",
        "stock json",
        "stock<b>",
        "dryrun",
        "stock<arg_key>item</arg_key><arg_value>bolts</arg_value>",
        'stock[ARGS]{"item": "bolts"}',
        "stock<|channel|>commentary to=functions.dry_run",
    ],
)
def test_any_other_name_passes_unchanged(name):
    assert bound_name(name, {"stock": PURGE, "dry_run": {}}) == name


def test_a_name_that_fits_two_tools_is_not_chosen_between():
    schemas = {"stock": {}, "Stock": {}, "functions.list": {}, "list": {}}
    assert bound_name("STOCK", schemas) == "STOCK"
    assert bound_name("functions.Stock", schemas) == "Stock"
    assert bound_name("functions.list ", schemas) == "functions.list"


@pytest.mark.parametrize(
    "args",
    [
        {"arguments": MEANT},
        {"request": MEANT},
        {"input": '{"folder": "thumbs", "dry_run": true}'},
        {"arguments": {"arguments": MEANT}},
        {"name": "purge", "parameters": MEANT},
        {"folder": "thumbs", "options": {"dry_run": True}},
        {"args": {"Folder": "thumbs", "dryRun": "true"}},
        {"FOLDER": "thumbs", "dry-run": True},
        {"folder": "thumbs", "dry_run": True, "dryRun": True},
    ],
)
def test_nested_and_misspelt_arguments_are_repaired_and_recorded(args):
    fitted, repairs = fit(args)
    assert fitted == MEANT
    assert repairs


def test_keys_are_found_behind_references_and_inside_objects():
    schema = {"$ref": "#/$defs/Job", "$defs": {"Job": {"properties": {"jobs": {"items": PURGE}}}}}
    assert fit({"args": {"Jobs": [{"dryRun": True}]}}, schema)[0] == {"jobs": [{"dry_run": True}]}
    either = {"anyOf": [PURGE, {"type": "object", "properties": {"path": STRING}}]}
    assert fit({"Path": "a"}, either)[0] == {"path": "a"}


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        ({"arguments": '{"folder": "thu'}, "cannot be read"),
        ({"dry_run": False, "dryRun": True}, "'dry_run' is given twice"),
        ({"folder": "logs", "arguments": MEANT}, "'folder' is given twice"),
    ],
)
def test_a_call_that_would_run_on_other_arguments_is_refused(args, reason):
    with pytest.raises(Unreadable, match=reason):
        fit(args)


@pytest.mark.parametrize(
    ("args", "schema"),
    [
        ({}, PURGE),
        ({"folder": "thumbs", "note": "old"}, PURGE),
        ({"folder": "thumbs", "before": {"folder": "logs"}}, PURGE),
        ({"arguments": MEANT}, {"properties": {"arguments": {"type": "object"}, "folder": STRING}}),
        ({"arguments": MEANT}, {"type": "object"}),
        ({"anything": 1}, {"type": "object", "properties": {}}),
        ({"arguments": MEANT}, PURGE | {"additionalProperties": True}),
        ({"Folder": "thumbs"}, PURGE | {"additionalProperties": {}}),
        ({"x-a": 1}, PURGE | {"patternProperties": {"^x-": {}}}),
        ({"a": 1, "USERID": 2}, {"properties": {"a": {}, "user_id": {}, "userId": {}}}),
        ({"env": {"Folder": "a"}}, {"properties": {"env": {"type": "object"}}}),
        ({"folder": ""}, PURGE),
        ({"dry_run": ""}, PURGE | {"required": ["dry_run"]}),
    ],
)
def test_arguments_that_may_be_meant_as_they_are_stay(args, schema):
    assert fit(args, schema) == (args, [])


def test_an_open_schema_is_unwrapped_when_a_required_key_is_missing():
    schema = PURGE | {"additionalProperties": True, "required": ["folder"]}
    assert fit({"arguments": MEANT}, schema)[0] == MEANT


@pytest.mark.parametrize(
    "name",
    [
        "stock<arg_key>item</arg_key><arg_value>bolts</arg_value>",
        'stock[ARGS]{"item": "bolts"}',
        'stock(item="bolts")',
        "stock>\n<parameter=item>\nbolts\n</parameter>",
    ],
)
def test_arguments_that_a_server_left_in_the_name_are_read(name):
    reply = parse_stream(call_reply(name, {}), [schema("stock", item="string")])
    assert made(reply) == [("stock", {"item": "bolts"})]


@pytest.mark.parametrize("name", ["stock<arg_key>item</arg_key><arg_value>bol", 'stock(item="bolts") or so'])
def test_a_name_with_broken_arguments_is_invalid(name):
    assert not parse_stream(call_reply(name, {}), [schema("stock", item="string")]).tool_calls
