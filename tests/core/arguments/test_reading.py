import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.values import OBJECTS
from toolwire import LimitError, Limits
from toolwire.core.arguments import Unreadable, read_arguments


@pytest.mark.parametrize(
    ("text", "args", "repair"),
    [
        (json.dumps('{"a": 1}'), {"a": 1}, "encoded twice"),
        ('```json\n{"a": "```"}\n```', {"a": "```"}, "code fence"),
        ('{"a": [1, 2,], "b": ",}",}', {"a": [1, 2], "b": ",}"}, "trailing comma"),
        (
            "{'a': True, 'b': None, 'c': (1, 2), 'd': (3)}",
            {"a": True, "b": None, "c": [1, 2], "d": 3},
            "Python",
        ),
        ('{"a": True, "b": "True", "c": null}', {"a": True, "b": "True", "c": None}, "Python"),
        (r"{'a': '\d+', 'b': '\x41'}", {"a": r"\d+", "b": "A"}, "Python"),
        ('{"a": "one\ntwo \\ud83d\\ude00"}', {"a": "one\ntwo 😀"}, "raw newline"),
        ("{a: 1}", {"a": 1}, "bare key"),
        ('{"a": 1} {"a":1}', {"a": 1}, "repeat"),
        ('{}{"a": 1}', {"a": 1}, "leading {}"),
    ],
)
def test_a_slip_with_one_reading_is_mended_and_named(text, args, repair):
    read, repairs = read_arguments(text)
    assert read == args
    assert any(repair in made for made in repairs)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('{"a": 1', "cut off"),
        ('{"a": tr', "cut off"),
        ('{"a": 1,', "cut off"),
        ('```json\n{"a": 1}', "cut off"),
        (json.dumps('{"a": "b'), "cut off"),
        ('{"a": 1, "a": 2}', "twice"),
        ('{"a": 1, "a": true,}', "twice"),
        ('{"a": 1}{"a": 2}', "several"),
        ('{"a": 1} and more', "not valid JSON"),
        ('{"a": "x" "y"}', "not valid JSON"),
        ('{"a": 007}', "not valid JSON"),
        ('{"a": [1,,2]}', "not valid JSON"),
        ('{"a": __import__("os")}', "not valid JSON"),
        (r'{"a": "C:\new\path"}', "backslash"),
        (r'{"a": "C:\x64\bin"}', "backslash"),
        (r"{'a': 'C:\data\temp'}", "backslash"),
        ('{"a": NaN}', "NaN"),
        ('{"a": 1e999}', "infinite"),
        ('{"a": ' + "9" * 5000 + "}", "digits"),
        (r'{"a": "\ud83d"}', "surrogate"),
        ("[1]", "an array"),
        ('"hello"', "a string"),
    ],
    ids=lambda value: value[:30],
)
def test_anything_else_is_refused_with_its_reason(text, reason):
    with pytest.raises(Unreadable, match=reason):
        read_arguments(text)


WRITERS = [
    json.dumps,
    repr,
    lambda args: json.dumps(json.dumps(args)),
    lambda args: f"```\n{json.dumps(args)}\n```",
]


@pytest.mark.sweep
@given(OBJECTS, st.sampled_from(WRITERS))
def test_every_spelling_reads_back_and_no_prefix_does(args, write):
    text = write(args)
    assert read_arguments(text)[0] == args
    for end in range(len(text)):
        with pytest.raises(Unreadable):
            read_arguments(text[:end])


@pytest.mark.parametrize("tail", ["", ","])
def test_nesting_stops_exactly_at_its_limit(tail):
    def nested(depth):
        return '{"a":' * depth + "1" + tail + "}" * depth

    assert read_arguments(nested(5), Limits(nesting=5))
    for depth in (6, 100_000):
        with pytest.raises(LimitError, match="nesting=5"):
            read_arguments(nested(depth), Limits(nesting=5))
