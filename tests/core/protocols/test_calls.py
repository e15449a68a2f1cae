"""However a server numbers, repeats, splits or re-sends calls."""

import pytest

from tests.support.streams import TOOLS, delta, entry, made, part
from toolwire import parse_stream

A, B = '{"room": "a"}', '{"room": "b"}'
BOOK_A, BOOK_B, CANCEL_B = ("book", {"room": "a"}), ("book", {"room": "b"}), ("cancel", {"room": "b"})


def more(text, index=0):
    return part(index, arguments=text)


def message(*entries):
    return {"choices": [{"message": {"role": "assistant", "tool_calls": list(entries)}}]}


WHOLE = {
    "interleaved": (
        [part(0, "1", "book"), part(1, "2", "cancel"), more(A[:5]), more(B, 1), more(A[5:])],
        [BOOK_A, CANCEL_B],
    ),
    "interleaved by id at one index": (
        [
            part(0, "1", "book", A[:5]),
            part(0, "2", "cancel", B[:5]),
            part(0, "1", None, A[5:]),
            part(0, "2", None, B[5:]),
        ],
        [BOOK_A, CANCEL_B],
    ),
    "no index": (
        [part(None, "1", "book", A[:5]), more(A[5:], None), part(None, "2", "book", B)],
        [BOOK_A, BOOK_B],
    ),
    "neither index nor id": ([part(None, "", "book", A), part(None, "", "book", B)], [BOOK_A, BOOK_B]),
    "index always 0": ([part(0, "1", "book"), more(A), part(0, "2", "book"), more(B)], [BOOK_A, BOOK_B]),
    "one index and one id": ([part(0, "1", "book", A), part(0, "1", "cancel", B)], [BOOK_A, CANCEL_B]),
    "index from 3": ([part(3, "1", "book"), more(A, 3)], [BOOK_A]),
    "index rises with each fragment": ([part(0, "1", "book"), more(A[:5], 1), more(A[5:], 2)], [BOOK_A]),
    "two entries of a call in a chunk": (
        [delta(tool_calls=[entry(0, "1", "book"), entry(0, arguments=A)])],
        [BOOK_A],
    ),
    "shared id": ([part(0, "1", "book", A), part(1, "1", "book", A)], [BOOK_A, BOOK_A]),
    "the id null": ([part(0, "null", "book", A), part(1, "null", "book", B)], [BOOK_A, BOOK_B]),
    "a new id on each fragment": (
        [part(0, "1", "book"), part(0, "2", None, A[:5]), part(0, "3", "book", A[5:])],
        [BOOK_A],
    ),
    "blank id and name later": ([part(0, "1", "book"), part(0, "", "", A), part(0, "", "", "")], [BOOK_A]),
    "name repeated": (
        [part(0, "1", "book", A[:5]), part(0, None, "book", A[5:]), part(0, "1", "book", "")],
        [BOOK_A],
    ),
    "name split": ([part(0, "1", "bo"), part(0, None, "ok"), more(A)], [BOOK_A]),
    "name cumulative": ([part(0, "1", "bo"), part(0, None, "book"), more(A)], [BOOK_A]),
    "name late": ([part(0, "1", "", A[:5]), part(0, None, "book", A[5:])], [BOOK_A]),
    "arguments as an object": ([part(0, "1", "book", {"room": "a"})], [BOOK_A]),
    "no arguments": (
        [part(0, "1", "rooms"), part(1, "2", "rooms", "null"), part(2, "3", "search", "")],
        [("rooms", {}), ("rooms", {}), ("search", {})],
    ),
    "placeholder first": ([part(0, "1", "book", "{}"), part(0, None, "book", A)], [BOOK_A]),
    "cumulative": ([part(0, "1", "book"), *(more(A[:end]) for end in range(1, len(A) + 1))], [BOOK_A]),
    "cumulative from a value's place": ([part(0, "1", "book", A[:9]), more(A)], [BOOK_A]),
    "sent again": ([part(0, "1", "book", A[:5]), more(A[5:]), more(A)], [BOOK_A]),
    "sent again in fragments": (
        [part(0, "1", "book", A), part(0, "1", "book", A[:5]), more(A[5:])],
        [BOOK_A],
    ),
    "sent again with other spacing": ([part(0, "1", "book", A), more(A.replace(" ", ""))], [BOOK_A]),
    "sent again as a message": ([part(0, "1", "book", A), message(entry(None, "1", "book", A))], [BOOK_A]),
    "a real repeat": (
        [part(0, "1", "search", '{"filter": '), more('{"filter": '), more("1}"), more("}")],
        [("search", {"filter": {"filter": 1}})],
    ),
    "an emoji in halves": (
        [part(0, "1", "book", '{"room": "\ud83d'), more('\ude00"}')],
        [("book", {"room": "😀"})],
    ),
    "not streamed, blank ids": (
        [message(entry(0, "", "book", A), entry(0, "", "book", A))],
        [BOOK_A, BOOK_A],
    ),
    "function_call": (
        [delta(function_call={"name": "book"}), delta(function_call={"arguments": A})],
        [BOOK_A],
    ),
    "arguments under another key": (
        [delta(tool_calls=[{"name": "book", "args": A}, {"name": "book", "parameters": {"room": "b"}}])],
        [BOOK_A, BOOK_B],
    ),
    "a message after a delta that held only the role": (
        [delta(role="assistant", content=""), message(entry(None, "1", "book", A))],
        [BOOK_A],
    ),
    "the choice twice in a chunk": (
        [{"choices": part(0, "1", "book", A)["choices"] + part(1, "2", "book", B)["choices"]}],
        [BOOK_A, BOOK_B],
    ),
    "one index, id and name": ([part(0, "1", "book", A), part(0, "1", "book", B)], [BOOK_A, BOOK_B]),
    "a bare delta": ([{"tool_calls": [entry(0, "1", "book", A)]}], [BOOK_A]),
    "another choice": (
        [
            part(0, "1", "book", A),
            {"choices": [{"index": 1, "delta": {"tool_calls": [entry(0, "2", "book", B)]}}]},
        ],
        [BOOK_A],
    ),
}


@pytest.mark.parametrize(("chunks", "calls"), WHOLE.values(), ids=WHOLE)
@pytest.mark.parametrize("finish", ["tool_calls", "stop"])
def test_whole_calls_come_out_with_distinct_ids(chunks, calls, finish):
    reply = parse_stream([*chunks, delta(finish), delta(finish)], TOOLS)
    assert made(reply) == calls
    assert reply.invalid_tool_calls == []
    assert reply.finish_reason == finish
    assert len({call.id for call in reply.tool_calls if call.id}) == len(calls)


INVALID = {
    "cut in a string": ([part(0, "1", "book", A[:-2])], "length", "cut off"),
    "cut, though called complete": ([part(0, "1", "book", A[:-1])], "tool_calls", "cut off"),
    "cut after the name": ([part(0, "1", "search", "")], "length", "cut off"),
    "cut after a name that may go on": ([part(0, "1", "rooms", "")], "length", "cut off"),
    "no finish after the name": ([part(0, "1", "search", "")], None, "cut off"),
    "cut after an early finish": ([delta("stop"), part(0, "1", "search", "")], None, "cut off"),
    "cut after a placeholder": ([part(0, "1", "search", "{}")], "content_filter", "content_filter"),
    "nothing for a tool that needs something": (
        [part(0, "1", "book", "")],
        "tool_calls",
        "required and missing",
    ),
    "cut where it looks re-sent": (
        [part(0, "1", "search", '{"filter": '), more('{"filter": {}}')],
        "stop",
        "cut off",
    ),
    "two different objects": ([part(0, "1", "book", A), more(B)], "stop", "several"),
    "more after the end, with the name again": (
        [part(0, "1", "book", A), part(0, "1", "book", ', "nights": 2}')],
        "stop",
        "not valid JSON",
    ),
    "more after the end, at the next index": (
        [part(0, "1", "book", A), more(', "nights": 2}', 1)],
        "stop",
        "not valid",
    ),
    "snapshots that the server closed": (
        [part(0, "1", "book", '{"room": "a"}'), part(0, "1", "book", '{"room": "ab"}')],
        "stop",
        "more than once",
    ),
    "cut, and then called complete": ([part(0, "1", "search", ""), delta("length")], "stop", "cut off"),
    "cut among plain strings": (["Let me see.", part(0, "1", "search", "")], None, "cut off"),
    "announced and not sent": ([], "tool_calls", "sent none"),
    "an array": ([part(0, "1", "book", [1])], "stop", "array"),
    "no name": ([part(0, "1", None, A)], "stop", "names no tool"),
    "a copy of a replayed invalid call": (
        [part(0, "1", "search", '{"__invalid__": "{"}')],
        "stop",
        "did not arrive whole",
    ),
}


@pytest.mark.parametrize(("chunks", "finish", "reason"), INVALID.values(), ids=INVALID)
def test_other_calls_are_invalid_and_say_why(chunks, finish, reason):
    reply = parse_stream([*chunks, delta(finish)], TOOLS)
    [invalid] = reply.invalid_tool_calls
    assert reply.tool_calls == []
    assert invalid.id
    assert reason in invalid.reason


@pytest.mark.parametrize(
    "parameters", [{"additionalProperties": True}, {"$ref": "#/$defs/a"}, {"anyOf": [{}]}]
)
def test_a_tool_without_listed_properties_may_still_take_some(parameters):
    reply = parse_stream([part(0, "1", "free", "")], [{"name": "free", "parameters": parameters}])
    assert reply.tool_calls == []
    assert len(reply.invalid_tool_calls) == 1


def test_a_placeholder_before_the_last_call_may_be_cut_too():
    reply = parse_stream([part(0, "1", "search", "{}"), part(1, "2", "search", "{}"), delta("length")], TOOLS)
    assert reply.tool_calls == []
    assert len(reply.invalid_tool_calls) == 2


@pytest.mark.parametrize(("written", "stays"), [(B, True), (A, False)])
def test_beside_a_structured_call_a_written_one_stays_text_unless_it_is_an_echo(written, stays):
    text = f'<tool_call>{{"name": "book", "arguments": {written}}}</tool_call>'
    reply = parse_stream([delta(content=text), part(0, "1", "book", A)], TOOLS, "hermes", leaked=True)
    assert made(reply) == [BOOK_A]
    assert (written in reply.content) == stays


def test_a_whole_call_survives_its_cut_sibling_which_keeps_its_text():
    reply = parse_stream([part(0, "1", "book", A), part(1, "2", "book", B[:7]), delta("length")], TOOLS)
    assert made(reply) == [BOOK_A]
    assert [call.raw for call in reply.invalid_tool_calls] == [B[:7]]
    assert [call["id"] for call in reply.to_dict()["tool_calls"]] == ["1"]


def test_repairs_are_recorded_on_the_call_and_the_message():
    reply = parse_stream([part(0, "1", "book", '{"room": "a", "nights": "3",}'), delta("stop")], TOOLS)
    assert made(reply) == [("book", {"room": "a", "nights": 3})]
    assert reply.to_message().response_metadata["repairs"] == {
        "1": ["removed a trailing comma", "read nights as integer, as its schema says"]
    }


def test_half_a_surrogate_pair_in_a_call_that_came_twice_can_be_stored():
    twice = [part(0, "1", "book", '{"room": "a"}'), part(0, "1", "book", '{"room": "a\udede')]
    [call] = parse_stream(twice).invalid_tool_calls
    assert call.raw.encode() == '{"room": "a\ufffd'.encode()
