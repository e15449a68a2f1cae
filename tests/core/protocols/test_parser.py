import json
from dataclasses import asdict
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessageChunk
from openai.types.chat import ChatCompletionChunk

from tests.support.streams import TOOLS, call_reply, delta, entry, made, part
from tests.support.values import OBJECTS, TEXTS
from toolwire import (
    CallProgress,
    LimitError,
    Limits,
    ReasoningDelta,
    StreamError,
    StreamParser,
    TextDelta,
    UsageError,
    aparse_stream,
    parse_stream,
)


def test_events_come_as_chunks_do():
    parser = StreamParser(TOOLS)
    assert parser.feed(delta(reasoning_content="hm", content="Hi")) == [ReasoningDelta("hm"), TextDelta("Hi")]
    assert parser.feed(part(5, "1", "book", '{"ro')) == [CallProgress(0, "book", '{"ro', "1", 1, '{"ro')]
    with pytest.raises(UsageError, match="end"):
        _ = parser.reply


async def test_dicts_sdk_objects_and_async_streams_give_one_reply():
    chunks = [delta(role="assistant", reasoning="hm"), *call_reply("book", {"room": "é"})]
    sdk = [ChatCompletionChunk.model_validate(chunk) for chunk in chunks]
    plain = json.loads(json.dumps(chunks), object_hook=lambda fields: SimpleNamespace(**fields))

    async def stream():
        for chunk in sdk:
            yield chunk

    reply = parse_stream(chunks)
    assert reply.reasoning == "hm"
    assert made(reply) == [("book", {"room": "é"})]
    assert reply == parse_stream(sdk) == parse_stream(plain) == await aparse_stream(stream())


def detail(text):
    return [{"type": "reasoning.text", "index": 0, "format": "f1", "text": text}]


@pytest.mark.parametrize(
    "write",
    [
        lambda text: {"reasoning_content": text},
        lambda text: {"reasoning": text},
        lambda text: {"reasoning": text, "reasoning_content": text},
        lambda text: {"reasoning_details": detail(text)},
        lambda text: {"reasoning": text, "reasoning_details": detail(text)},
        lambda text: {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]},
    ],
)
def test_reasoning_is_read_once_from_any_field(write):
    reply = parse_stream([delta(**write("ha")), delta(**write("ha")), delta(content="Yes.")])
    assert reply.reasoning == "haha"
    assert reply.content == "Yes."


def test_opaque_fields_are_kept_and_repeats_stand_once():
    secret = {"type": "reasoning.encrypted", "index": 0, "data": "xyz"}
    signed = {"google": {"thought_signature": "sig"}}
    reply = parse_stream(
        [
            delta(reasoning_details=detail("a"), channel="final"),
            delta(reasoning_details=[*detail("a"), secret], channel="final"),
            part(0, "1", "rooms", "{", extra_content=signed),
            part(0, arguments="}", extra_content=signed),
        ]
    )
    assert reply.provider_fields == {"reasoning_details": [*detail("aa"), secret], "channel": "final"}
    assert reply.to_dict()["tool_calls"][0]["extra_content"] == signed


def test_halves_of_a_character_meet_before_any_event():
    parser = StreamParser()
    events = [
        event for text in ("a\ud83d", "\ude00b", "\ud83d") for event in parser.feed(delta(content=text))
    ]
    assert [event.text for event in events + parser.end()] == ["a", "😀b", "\ufffd"]


COUNTS = {"prompt_tokens": 10, "completion_tokens": 4}
USAGE = {"input_tokens": 10, "output_tokens": 4, "total_tokens": 14}


@pytest.mark.parametrize(
    ("chunks", "usage"),
    [
        ([{"choices": [], "usage": COUNTS}], USAGE),
        ([{"usage": {**COUNTS, "completion_tokens": 1}}, {"usage": COUNTS}], USAGE),
        ([{"choices": [{"usage": COUNTS}]}], USAGE),
        ([{"choices": [], "x_groq": {"usage": COUNTS}}], USAGE),
        (
            [{"usage": {**COUNTS, "prompt_cache_hit_tokens": 6}}],
            {**USAGE, "input_token_details": {"cache_read": 6}},
        ),
        (
            [{"usage": {**COUNTS, "total_tokens": 20}}],
            {**USAGE, "output_tokens": 10, "total_tokens": 20, "output_token_details": {"reasoning": 6}},
        ),
        ([{"choices": [], "prompt_filter_results": []}], None),
    ],
)
def test_usage_is_found_wherever_it_stands(chunks, usage):
    assert parse_stream([delta(content="x"), *chunks]).usage == usage


@pytest.mark.parametrize(
    "chunk",
    [
        {"error": {"message": "gone"}},
        {"object": "error", "message": "gone"},
        {"choices": [{"error": {"message": "gone"}}]},
        {"choices": None, "base_resp": {"status_code": 1002, "status_msg": "gone"}},
        delta("insufficient_system_resource"),
        {"choices": [{"delta": {"tool_calls": [5]}}]},
        {"choices": "many"},
        delta(content=[5]),
    ],
)
def test_an_error_or_a_malformed_chunk_raises_and_no_call_outlives_it(chunk):
    parser = StreamParser()
    parser.feed(part(0, "1", "rooms", "{}"))
    for step in (lambda: parser.feed(chunk), parser.end, lambda: parser.reply):
        with pytest.raises(StreamError):
            step()


def test_digits_that_come_as_numbers_are_text():
    assert parse_stream([delta(content=1), delta(content=0)]).content == "10"


def test_chunks_of_another_api_are_not_taken_for_an_empty_reply():
    with pytest.raises(StreamError, match="candidates"):
        parse_stream([{"candidates": [{"text": "hi"}]}])
    with pytest.raises(UsageError, match="not bytes"):
        parse_stream([b"data: {}"])


@pytest.mark.parametrize(
    ("limit", "chunk"),
    [
        ("reply_chars", lambda n: delta(content="x")),
        ("reply_chars", lambda n: delta(anything="x")),
        ("argument_chars", lambda n: part(0, None, "book", "x")),
        ("calls", lambda n: part(n, None, "rooms")),
    ],
)
def test_an_endless_stream_is_refused_as_it_passes_a_limit(limit, chunk):
    chunks = map(chunk, range(1000))
    with pytest.raises(LimitError, match=f"{limit}=10"):
        parse_stream(chunks, limits=Limits(**{limit: 10}))
    assert len(list(chunks)) == 989


def pieces(data, text):
    """`text` cut anywhere, even inside a surrogate pair."""
    units = text.encode("utf-16-le")
    cuts = sorted(data.draw(st.sets(st.integers(0, len(units) // 2), max_size=12)) | {0, len(units) // 2})
    return [units[2 * start : 2 * end].decode("utf-16-le", "surrogatepass") for start, end in pairwise(cuts)]


@given(TEXTS, TEXTS, st.lists(OBJECTS, max_size=3), st.booleans(), st.booleans(), st.data())
def test_any_split_gives_the_same_reply(reasoning, content, calls, numbered, names_repeat, data):
    chunks = [delta(reasoning=piece) for piece in pieces(data, reasoning)]
    chunks += [delta(content=piece) for piece in pieces(data, content)]
    for number, args in enumerate(calls):
        index = number if numbered else None
        chunks.append(part(index, f"c{number}", "tool"))
        for piece in pieces(data, json.dumps(args, ensure_ascii=False)):
            chunks.append(part(index, None, "tool" if names_repeat else None, piece))
    reply = parse_stream([*chunks, delta("stop")])
    assert reply.reasoning == reasoning
    assert reply.content == content
    assert reply.invalid_tool_calls == []
    assert made(reply) == [("tool", args) for args in calls]


@given(OBJECTS, st.sampled_from(["length", "tool_calls", None]), st.booleans(), st.data())
def test_no_proper_prefix_of_a_call_is_runnable(args, finish, nested, data):
    key = next(iter(args))
    text = json.dumps({key: args} if nested else args)
    tools = [{"name": "tool", "parameters": {"properties": {key: {}}, "required": [key]}}]
    for end in {data.draw(st.integers(0, len(text) - 1)), 0, len(text) - 1}:
        fragments = [part(0, arguments=piece) for piece in pieces(data, text[:end])]
        reply = parse_stream([part(0, "1", "tool"), *fragments, delta(finish)], tools)
        assert reply.tool_calls == []
        assert len(reply.invalid_tool_calls) == 1


@pytest.mark.parametrize(
    "chunk",
    [
        {**part(0, "c", "book", "{"), "model": "\ud83d"},
        {"choices": [{"delta": {"tool_calls": [entry(0, "c", "book", "{")]}, "finish_reason": "\ude00"}]},
        part(0, "c", "rooms", "{}", extra_content={"\ud83d": ["\ude00"]}),
        delta(reasoning_details=[{"type": "\ud83d"}], **{"\ude00": 1}),
    ],
)
def test_half_a_surrogate_pair_anywhere_leaves_a_reply_that_can_be_stored(chunk):
    assert "\ufffd" in json.dumps(asdict(parse_stream([chunk])), ensure_ascii=False).encode().decode()


def test_indexes_may_be_written_as_text():
    chunks = [{"choices": [{"index": index, "delta": {"content": index}}]} for index in "010"]
    assert parse_stream(chunks).content == "00"


@pytest.mark.parametrize(
    "error",
    [{"type": "error", "message": "No"}, {"code": "Blocked", "message": "No"}, {"code": 1301, "msg": "No"}],
)
def test_a_chunk_that_is_itself_an_error_raises(error):
    with pytest.raises(StreamError, match="No"):
        parse_stream([part(0, "1", "rooms"), error], finish_reason="stop")


def test_langchains_chunks_are_refused_since_their_calls_are_guesses():
    chunk = AIMessageChunk(
        "", tool_call_chunks=[{"name": "book", "args": '{"room": "a', "id": "1", "index": 0}]
    )
    with pytest.raises(UsageError, match="from_stream"):
        parse_stream([chunk])
