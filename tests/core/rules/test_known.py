"""A value is matched whole, as people and JSON write it."""

import json

import pytest

from toolwire.core.conversation import Message, ToolCall, text_message
from toolwire.core.rules.tool_rules import Evidence, has_argument


def is_known(value, said="", result=None, asked="x"):
    history = [text_message("user", said)]
    if result is not None:
        history += [
            Message("assistant", [ToolCall("1", "find", {"q": asked})]),
            text_message("tool", result, call_id="1"),
        ]
    return not Evidence(history, {"find"}).unknown_values({"id": value}, {"id": ("find",)})


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("ada@mill.example", "Mail Ada@Mill.example."),
        ("ada@mill.example", "Mail <ada@mill.example>, or mailto:ada@mill.example"),
        ("P-1186", "recall **p-1186**?"),
        (8907, "Close #8907."),
        ("8907", "Close ticket:8907"),
        (12345, "Refund order 12,345."),
        (102, "Close 101,102"),
        (12.5, "Pay $12.50"),
        (-5, "Move by -5"),
        (12345, "退款订单１２３４５吧"),
        (12345, "주문 12345를 환불"),
        ("123", "الطلب ١٢٣"),
        ("张三", "给张三发邮件"),
        ("Zoë", "Ring Zoe\u0308's desk"),
        ("+15550109123", "Dial +1 (555) 010-9123."),
        ("printer jam", "the printer\njam"),
        ("/tmp/a b.txt", 'Wipe "/tmp/a b.txt".'),
        ("C:\\new\\a.txt", "Wipe C:\\new\\a.txt"),
        (".", "Wipe `.`"),
        ([1, 2], "1 and 2"),
        (None, ""),
        ([], ""),
    ],
)
def test_a_value_as_people_write_it_is_known(value, said):
    assert is_known(value, said)


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("byron@mill.example", "Mail a.byron@mill.example"),
        ("ada@mill.ex", "Mail ada@mill.example"),
        ("1186", "Recall P-1186"),
        (890, "Close 8907"),
        (12, "Pay 12.50"),
        (12, "Pay 12,345"),
        (5, "Move by -5"),
        (30, "At 12:30"),
        ("7", "Agent 007"),
        ("/tmp", "Wipe /tmp/a"),
        ("tmp/a", "Wipe /tmp/a"),
        ("/tmp/*", "Wipe /tmp/ now"),
        ("/Data", "Wipe /data"),
        ("env", "Wipe .env"),
        (".", "Wipe it."),
        ("10.0.11.2", "Ban 10.0.1.12"),
        ("555-0109", "Dial +1-555-0109"),
        ("राम", "रामू को"),
        ("", "Anything"),
        ([1, 3], "1 and 2"),
        ({"a": 3}, "1 and 2"),
    ],
)
def test_a_piece_of_a_value_or_a_similar_one_is_not(value, said):
    assert not is_known(value, said)


@pytest.mark.parametrize("value", ["zoë@mill.example", "a/b", 'say "hi"', "P-2", "😀x", "C:\\new", 2])
def test_a_value_is_found_in_json(value):
    result = json.dumps({"note": "P-1\nP-2", "rows": [1, 2], "id": value}).replace("/", "\\/")
    assert is_known(value, result=result)


def test_a_result_that_repeats_its_argument_is_no_proof():
    assert not is_known("bo@example.com", result="Nothing for BO@example.com", asked="who is bo@example.com?")
    assert is_known("bo@example.com", result="bo@example.com", asked="Bo")


def test_a_dotted_path_goes_through_objects_and_lists():
    args, evidence = (
        {"lines": [{"item": {"id": 1}, "count": 9}, {"item": {"id": 3}}, {}]},
        Evidence([text_message("user", "1")], ()),
    )
    assert [each.value for each in evidence.unknown_values(args, {"lines.item.id": ()})] == [3]


@pytest.mark.parametrize(
    ("path", "exists"),
    [
        ("lines.id", True),
        ("lines.ids", False),
        ("free.any.depth", True),
        ("a.b", True),
        ("note.x", False),
        ("x", False),
    ],
)
def test_a_path_is_held_to_the_schema(path, exists):
    lines = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/Line"}}, {"type": "null"}]}
    properties = {"lines": lines, "free": {"type": "object"}, "a.b": {}, "note": {"type": "string"}}
    schema = {"properties": properties, "$defs": {"Line": {"properties": {"id": {}}}}}
    assert has_argument(schema, path, schema) == exists
