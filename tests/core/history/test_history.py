import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import (
    AIMessage,
    ChatMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    messages_to_dict,
)
from openai.types.chat import ChatCompletionMessage

from tests.support.streams import TOOLS, call_reply, delta, made, part
from tests.support.values import OBJECTS, TEXTS
from toolwire import HistoryError, message_field, parse_stream, to_langchain, to_openai


def call(id, arguments, name="book"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_any_mix_goes_out_in_openais_shape_and_is_not_changed():
    history = [
        SystemMessage("Be brief."),
        ("human", "你好"),
        "again",
        AIMessage("", tool_calls=[{"id": "1", "name": "book", "args": {"room": "竹"}}], id="lc"),
        ToolMessage([{"type": "text", "text": "ok"}], tool_call_id="1", name="book", artifact=5),
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "2", "name": "book", "args": {}, "type": "tool_call"}],
        },
        {"role": "tool", "tool_call_id": "2", "content": {"价": 1}},
        ChatCompletionMessage(role="assistant", content="Done.", tool_calls=[]),
        ChatMessage("Thanks", role="user", name="guest"),
    ]
    before = copy.deepcopy(history)
    assert (
        to_openai(history)
        == to_openai(to_langchain(history))
        == [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "你好"},
            {"role": "user", "content": "again"},
            {"role": "assistant", "content": None, "tool_calls": [call("1", '{"room": "竹"}')]},
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
            {"role": "assistant", "content": None, "tool_calls": [call("2", "{}")]},
            {"role": "tool", "tool_call_id": "2", "content": '{"价": 1}'},
            {"role": "assistant", "content": "Done."},
            {"role": "user", "content": "Thanks", "name": "guest"},
        ]
    )
    assert history == before


@pytest.mark.parametrize(
    ("block", "sent"),
    [
        (
            {"type": "image", "url": "https://x.test/a"},
            {"type": "image_url", "image_url": {"url": "https://x.test/a"}},
        ),
        (
            {"type": "image", "base64": "QQ==", "mime_type": "image/png"},
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,QQ=="}},
        ),
        (
            {"type": "audio", "base64": "QQ==", "mime_type": "audio/mpeg"},
            {"type": "input_audio", "input_audio": {"data": "QQ==", "format": "mp3"}},
        ),
        ({"type": "file", "file_id": "f"}, {"type": "file", "file": {"file_id": "f"}}),
        ({"type": "image_url", "image_url": {"url": "u", "detail": "low"}},) * 2,
        ({"type": "text", "text": "x", "cache_control": {"type": "ephemeral"}},) * 2,
        ({"type": "hologram", "depth": 3},) * 2,
    ],
)
def test_content_parts(block, sent):
    assert to_openai([HumanMessage(["Look:", block])])[0]["content"] == [
        {"type": "text", "text": "Look:"},
        sent,
    ]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "hm"},
        {"reasoning": "hm"},
        {"reasoning_details": [{"type": "reasoning.text", "text": "hm"}]},
        {
            "content": [
                {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]},
                {"type": "text", "text": "Hi"},
            ]
        },
    ],
)
def test_reasoning_goes_back_in_the_field_it_came_in(fields):
    reply = parse_stream([delta(**{"content": "Hi", **fields})])
    for kept in (reply.to_message(), *to_langchain([reply.to_dict()])):
        assert kept.additional_kwargs["reasoning_content"] == "hm"
        assert (
            to_openai([kept])
            == to_openai([reply.to_dict()])
            == [{"role": "assistant", "content": "Hi", **fields}]
        )


def test_reasoning_held_in_two_places_goes_back_once():
    blocks = [{"type": "reasoning", "reasoning": "hm"}, {"type": "text", "text": "Hi", "index": 1}]
    message = AIMessage(blocks, additional_kwargs={"reasoning_content": "hm"})
    assert to_openai([message]) == [{"role": "assistant", "content": "Hi", "reasoning_content": "hm"}]


def test_a_signature_stays_on_its_call():
    signed = {"google": {"thought_signature": "sig"}}
    reply = parse_stream(
        [part(0, "1", "rooms", "{}", extra_content=signed), part(1, "2", "rooms", "{}"), delta("stop")]
    )
    for kept in (reply.to_message(), reply.to_dict(), *to_langchain([reply.to_dict()])):
        assert [sent.get("extra_content") for sent in to_openai([kept])[0]["tool_calls"]] == [signed, None]


CUT = parse_stream(call_reply("search", '{"filter": {"a', "length"), TOOLS)


@pytest.mark.parametrize(
    "message",
    [
        CUT.to_message(),
        CUT.to_dict(),
        {"role": "assistant", "tool_calls": [call("c1", '{"filter": {"a', "search")]},
    ],
)
def test_an_invalid_call_is_replayed_and_answered_and_never_becomes_runnable(message):
    [converted] = to_langchain([message])
    assert made(converted) == []
    assert converted.invalid_tool_calls[0]["args"] == '{"filter": {"a'

    turn, answer = sent = to_openai([message])
    assert json.loads(turn["tool_calls"][0]["function"]["arguments"])
    assert answer["tool_call_id"] == "c1"
    assert ("cut off" in answer["content"]) is True
    assert made(to_langchain(sent)[0]) == []
    assert to_openai(sent) == to_openai(to_langchain(sent)) == sent


def test_an_answer_to_an_invalid_call_gains_the_reason():
    _, answer = to_openai([CUT.to_message(), ToolMessage("Failed.", tool_call_id="c1")])
    assert answer["content"].startswith("Failed.")
    assert "cut off" in answer["content"]


def test_blank_ids_are_made_up_alike_on_both_sides():
    history = [
        {"role": "assistant", "tool_calls": [call("", "{}"), call(None, "{}")]},
        {"role": "tool", "content": "first"},
        {"role": "tool", "tool_call_id": "", "content": "second"},
    ]
    turn, *results = to_langchain(history)
    assert [made["id"] for made in turn.tool_calls] == [result.tool_call_id for result in results]
    assert len({result.tool_call_id for result in results} - {""}) == 2


def test_message_field_reads_every_kind_of_message():
    for message in ({"role": "user", "content": "x"}, ("human", "x"), HumanMessage("x")):
        assert message_field(message, "role") == "user"
        assert message_field(message, "content") == "x"
        assert message_field(message, "tool_calls", []) == []
    assert (
        message_field(AIMessage("", additional_kwargs={"reasoning_content": "hm"}), "reasoning_content")
        == "hm"
    )


@pytest.mark.parametrize("convert", [to_openai, to_langchain])
@pytest.mark.parametrize(
    "bad",
    [
        5,
        None,
        {"content": "x"},
        ("robot", "x"),
        {"role": "user", "content": 5},
        {"role": "assistant", "tool_calls": 5},
    ],
)
def test_what_is_no_message_is_named_by_its_place(convert, bad):
    with pytest.raises(HistoryError, match="Message 1"):
        convert(["fine", bad])


@st.composite
def histories(draw):
    history = []
    for turn in range(draw(st.integers(1, 3))):
        history.append(
            {"role": draw(st.sampled_from(["user", "system", "developer"])), "content": draw(TEXTS)}
        )
        arguments = draw(st.lists(OBJECTS, max_size=2))
        calls = [
            call(f"c{turn}{n}", json.dumps(args, ensure_ascii=False)) for n, args in enumerate(arguments)
        ]
        reply = {"role": "assistant", "content": draw(TEXTS) or (None if calls else "."), "tool_calls": calls}
        reply[draw(st.sampled_from(["reasoning", "reasoning_content"]))] = draw(TEXTS) + "."
        history.append({key: value for key, value in reply.items() if value != []})
        history += [{"role": "tool", "tool_call_id": made["id"], "content": draw(TEXTS)} for made in calls]
    return history


@given(histories())
def test_a_sound_history_survives_the_round_trip(history):
    repairs = []
    assert to_openai(to_langchain(history), on_repair=repairs.append) == history
    assert repairs == []


def test_message_field_passes_over_additional_kwargs_that_are_no_mapping():
    assert message_field({"role": "user", "additional_kwargs": "x"}, "name", "none") == "none"


def test_a_providers_field_cannot_stand_in_for_one_of_the_messages_own():
    fields = {"tool_calls": "x", "tool_call_id": "y", "signature": "kept"}
    stored = {"type": "ai", "content": "Hi", "additional_kwargs": {"toolwire": {"fields": fields}}}
    assert to_openai([stored]) == [{"role": "assistant", "content": "Hi", "signature": "kept"}]


def test_langchains_stored_dicts_are_read():
    history = [
        HumanMessage("Go"),
        parse_stream(call_reply("book", {"room": "a"})).to_message(),
        ToolMessage("Ok", tool_call_id="c1"),
    ]
    assert to_openai(messages_to_dict(history)) == to_openai(history)


def test_a_user_message_without_content_is_refused():
    with pytest.raises(HistoryError, match="no 'content'"):
        to_openai([{"role": "user", "text": "Hi"}])


@pytest.mark.parametrize(("kind", "key"), [("tool_call", "args"), ("tool_use", "input")])
def test_a_call_that_stands_only_in_a_dicts_content_is_kept(kind, key):
    turn = {"role": "assistant", "content": [{"type": kind, "id": "1", "name": "book", key: {"room": "a"}}]}
    assert made(to_langchain([turn])[0]) == [("book", {"room": "a"})]


@pytest.mark.parametrize("records", [[], [{"type": "text", "name": "a.txt"}], [{"type": "file", "size": 3}]])
def test_a_result_whose_records_look_like_parts_goes_out_as_json(records):
    history = [parse_stream(call_reply("rooms", {})), ToolMessage(records, tool_call_id="c1")]
    assert json.loads(to_openai(history)[1]["content"]) == records


def test_a_turn_with_only_a_legacy_call_is_kept():
    turn = {"role": "assistant", "content": "", "function_call": {"name": "rooms", "arguments": "{}"}}
    assert to_openai([turn]) == [turn]
