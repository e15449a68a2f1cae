"""Markers of the model's own format that a server's parser has left in a structured call."""

import pytest

from tests.support.streams import call_reply, made, schema
from toolwire import parse_stream

NOTE = schema("note", ["text"], text="string", shelf="string", bin="string")


def reply_to(args, format):
    return parse_stream(call_reply("note", args), [NOTE], format)


@pytest.mark.parametrize(
    ("format", "args"),
    [
        ("gemma4", {"text": '<|"|>low<|"|>'}),
        ("gemma4", {'<|"|>text<|"|>': "low"}),
        ("functiongemma", {"text": "<escape>low<escape>"}),
        ("glm", {"text": "low</arg_value>"}),
        ("glm", {"text": "<arg_value>low</arg_value></tool_call>"}),
        ("glm", {"text</arg_key>": "low"}),
        ("qwen-xml", {"text": "low\n</parameter>\n</function>\n</tool_call>"}),
        ("deepseek", {"text": "low</｜DSML｜parameter>"}),
        ("deepseek", {"text": "low</|DSML|parameter>"}),
    ],
)
def test_the_formats_markers_around_a_key_or_a_value_are_removed(format, args):
    [call] = reply_to(args, format).tool_calls
    assert call.args == {"text": "low"}
    assert call.repairs
    assert made(reply_to(args, "hermes")) in ([("note", args)], [])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("gemma4", '<|"|>lo'),
        ("gemma4", 'low<|"|>,shelf:<|"|>B4'),
        ("minimax-m2", 'low</text>\n<parameter name="shelf">B4'),
        ("minimax-m2", 'low</text><parameter name="bin">1</parameter><parameter name="shelf">B4'),
        ("qwen-xml", "low\n<parameter=shelf>\nB4"),
        ("glm", "low</arg_value><arg_key>shelf</arg_key><arg_value>B4"),
    ],
)
def test_a_value_that_markup_shows_to_be_cut_or_merged_is_invalid(format, text):
    [call] = reply_to({"text": text}, format).invalid_tool_calls
    assert "markup" in call.reason


@pytest.mark.parametrize("format", ["gemma4", "glm", "qwen-xml", "minimax-m2"])
@pytest.mark.parametrize(
    "text",
    [
        "a < b",
        '<|"|>',
        "Close it with </arg_value>",
        "    </parameter>",
        '<parameter name="size">3</parameter>',
        '<invoke name="note"><parameter name="shelf">B4</parameter></invoke>',
        '<tool_call>{"name": "x"}</tool_call>',
    ],
)
def test_text_about_markup_stays(format, text):
    assert made(reply_to({"text": text}, format)) == [("note", {"text": text})]
