"""Ollama's own protocol: what a request holds, and how a reply is read."""

import httpx2
import pytest
from langchain_core.exceptions import ModelError
from langchain_core.messages import HumanMessage, ToolMessage
from starlette.testclient import TestClient

from tests.support.gateway import PATHS, minimal
from tests.support.ollama import Ollama, as_lines, call, line, ndjson
from tests.support.protocols import APIS
from tests.support.streams import TOOLS, made
from toolwire import UsageError, parse_stream
from toolwire.gateway import create_app

BOOKING = [line(thinking="Hm."), line(content="Now."), call("book", {"room": "é 12"}), line("stop")]
SCHEMA = {"title": "Count", "type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def own(*replies, **settings):
    server = Ollama(*replies)
    return server.model(provider="ollama", **settings), server.bodies


def test_a_reply_has_its_reasoning_text_calls_and_usage():
    reply = own(BOOKING)[0].bind_tools(TOOLS).invoke("Go")
    assert reply.additional_kwargs["reasoning_content"] == "Hm."
    assert reply.text == "Now."
    assert made(reply) == [("book", {"room": "é 12"})]
    assert reply.response_metadata["finish_reason"] == "tool_calls"
    assert reply.usage_metadata == {"input_tokens": 5, "output_tokens": 2, "total_tokens": 7}


def test_a_history_goes_back_with_thinking_calls_and_named_results():
    model, bodies = own(BOOKING)
    reply = model.bind_tools(TOOLS).invoke("Go")
    model.bind_tools(TOOLS).invoke(["Go", reply, ToolMessage("ok", tool_call_id="call_1")])
    function = {"index": 0, "name": "book", "arguments": {"room": "é 12"}}
    assert bodies[1]["messages"][1:] == [
        {
            "role": "assistant",
            "content": "Now.",
            "thinking": "Hm.",
            "tool_calls": [{"id": "call_1", "function": function}],
        },
        {"role": "tool", "content": "ok", "tool_call_id": "call_1", "tool_name": "book"},
    ]


def test_an_image_goes_as_its_data_and_an_address_is_refused():
    model, bodies = own()
    model.invoke([HumanMessage(["See.", {"type": "image", "base64": "QUJD", "mime_type": "image/png"}])])
    assert bodies[0]["messages"] == [{"role": "user", "content": "See.", "images": ["QUJD"]}]
    with pytest.raises(UsageError, match="base64"):
        model.invoke([HumanMessage([{"type": "image", "url": "https://a.test/p.png"}])])


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({}, {"options": {}, "truncate": False, "shift": False, "think": None}),
        (
            {"temperature": 0, "max_tokens": 9, "stop": "x"},
            {"options": {"temperature": 0, "num_predict": 9, "stop": ["x"]}},
        ),
        ({"thinking": False}, {"think": False}),
        ({"thinking": "low", "model": "qwen3"}, {"think": "low"}),
        ({"thinking": True}, {"think": True}),
        ({"extra_body": {"reasoning": False, "num_gpu": 0}}, {"think": False, "options": {"num_gpu": 0}}),
        ({"thinking": "max", "model": "gpt-oss:20b"}, {"think": "high"}),
        ({"streaming": False}, {"stream": False}),
        ({"extra_body": {"reasoning_effort": "none", "top_k": 3}}, {"think": False, "options": {"top_k": 3}}),
        (
            {"seed": 1, "extra_body": {"options": {"num_gpu": 0}, "keep_alive": 9}},
            {"options": {"seed": 1, "num_gpu": 0}, "keep_alive": 9},
        ),
    ],
)
def test_settings_go_out_in_ollamas_words(settings, fields):
    model, bodies = own(**settings)
    model.invoke("Go")
    assert {name: bodies[0].get(name) for name in fields} == fields


def test_a_schema_is_the_format():
    model, bodies = own([line(content='{"n": 3}'), line("stop")])
    assert model.with_structured_output(SCHEMA, method="json_schema").invoke("Go") == {"n": 3}
    assert bodies[0]["format"]["required"] == ["n"]


def test_an_unstreamed_reply_is_read():
    whole = httpx2.Response(200, json={**line("stop"), "message": call("rooms", {})["message"]})
    assert made(own(whole, streaming=False)[0].bind_tools(TOOLS).invoke("Go")) == [("rooms", {})]


def test_an_error_in_the_stream_is_raised():
    with pytest.raises(ModelError, match="runner has stopped"):
        own([call("rooms", {}), {"error": "the runner has stopped"}])[0].bind_tools(TOOLS).invoke("Go")


def test_the_last_call_before_the_cap_does_not_run():
    reply = (
        own([call("rooms", {}), call("book", {"room": "1"}), line("length")])[0]
        .bind_tools(TOOLS)
        .invoke("Go")
    )
    assert made(reply) == [("rooms", {})]


def test_no_cut_at_any_byte_makes_a_call_runnable():
    whole = as_lines(BOOKING)
    for end in range(len(whole) - 1):
        with pytest.raises(ModelError):
            own(ndjson(whole[:end]))[0].bind_tools(TOOLS).invoke("Go")


@pytest.mark.parametrize("ending", [b"", b"\n", b"\r\n\r\n"])
def test_a_stream_reads_the_same_byte_by_byte_and_with_any_last_line_end(ending):
    whole = as_lines(BOOKING).rstrip() + ending
    reply = own(ndjson(iter([bytes([byte]) for byte in whole])))[0].bind_tools(TOOLS).invoke("Go")
    assert made(reply) == [("book", {"room": "é 12"})]


def test_the_parser_knows_the_protocol_by_its_events():
    assert made(parse_stream(BOOKING, TOOLS)) == [("book", {"room": "é 12"})]
    assert made(parse_stream(BOOKING[:-1], TOOLS)) == []


@pytest.mark.parametrize("api", APIS)
def test_the_gateway_reads_a_long_prompt_whole(api):
    text = "apple " * 7000
    history = {"input": text} if api == "responses" else {"messages": [{"role": "user", "content": text}]}
    with TestClient(create_app(Ollama().model()), base_url="http://localhost/v1") as client:
        assert ('"7000"' in client.post(PATHS[api], json=minimal(api, **history)).text) is True
