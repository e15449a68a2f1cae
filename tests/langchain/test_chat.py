"""Every way of consuming a reply gives the same message, and none gives a runnable part of a call."""

import json
import operator
from functools import reduce
from itertools import accumulate

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.graph import START, MessagesState, StateGraph

from tests.support.agents import booking_tool
from tests.support.streams import TOOLS, call_reply, delta, made, mock_model, part, text_reply
from toolwire import ChatToolwire, ReasoningDelta, TextDelta, UsageError, to_openai
from toolwire.core.history.reading import invalid_calls
from toolwire.langchain.listeners import live_chunk

SIGNED = {"google": {"thought_signature": "sig"}}
MIXED = [
    delta(role="assistant", reasoning="Let me "),
    delta(reasoning="see.", reasoning_details=[{"type": "reasoning.encrypted", "format": "f1", "data": "x"}]),
    delta(content="One "),
    delta(content="moment."),
    part(0, "1", "book", '{"room": "/da', extra_content=SIGNED),
    part(0, arguments='ta"}'),
    part(1, "2", "cancel", '{"room": "/da'),
    delta("length"),
    {**delta("length"), "usage": {"prompt_tokens": 3, "completion_tokens": 2}},
]


def in_graph(model):
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_edge(START, "model")
    items = graph.compile().stream({"messages": ["Go"]}, stream_mode=["messages", "values"])
    return list(items)[-1][1]["messages"][-1]


async def summed_async(model):
    return reduce(operator.add, [chunk async for chunk in model.astream("Go")])


async def from_events(model):
    return [event async for event in model.astream_events("Go", version="v2")][-1]["data"]["output"]


WAYS = {
    "invoke": lambda model: model.invoke("Go"),
    "ainvoke": lambda model: model.ainvoke("Go"),
    "sum": lambda model: reduce(operator.add, model.stream("Go")),
    "async sum": summed_async,
    "events v2": from_events,
    "events v3": lambda model: model.stream_events("Go", version="v3").output,
    "graph messages": in_graph,
}


async def consume(way, model):
    result = WAYS[way](model)
    return await result if hasattr(result, "__await__") else result


@pytest.mark.parametrize("output_version", ["v0", "v1"])
@pytest.mark.parametrize("way", WAYS)
async def test_every_way_of_consuming_gives_the_same_turn(way, output_version):
    message = await consume(way, mock_model(MIXED, output_version=output_version).bind_tools(TOOLS))
    [invalid] = invalid_calls(message)
    assert message.text == "One moment."
    assert made(message) == [("book", {"room": "/data"})]
    assert invalid.raw == '{"room": "/da'
    assert ("cut off" in invalid.reason) is True
    assert message.additional_kwargs["reasoning_content"] == "Let me see."
    assert message.response_metadata["finish_reason"] == "length"
    assert message.usage_metadata["total_tokens"] == 5
    assert to_openai([message]) == to_openai([mock_model(MIXED).invoke("Go")])


def test_a_message_summed_inside_a_graph_has_its_invalid_calls_text_and_reason():
    [invalid] = in_graph(mock_model(MIXED)).invalid_tool_calls
    assert invalid["args"] == '{"room": "/da'
    assert ("cut off" in invalid["error"]) is True


ARGUMENTS = json.dumps({"room": 'a\\"}', "nights": 12})


@pytest.mark.parametrize("way", ["sum", "events v3", "graph messages"])
async def test_no_cut_is_runnable(way):
    for end in range(len(ARGUMENTS)):
        message = await consume(
            way, mock_model(call_reply("book", ARGUMENTS[:end], "length"), reask=0).bind_tools(TOOLS)
        )
        assert message.tool_calls == []
        assert len(message.invalid_tool_calls) == 1


def test_a_consumer_that_stops_early_holds_whole_calls_or_none():
    fragments = [part(0, arguments=character) for character in ARGUMENTS]
    model = mock_model([delta(content="Hi"), part(0, "1", "book"), *fragments, delta("stop")])
    held = [made(so_far) for so_far in accumulate(model.stream("Go"))]
    assert held[0] == []
    assert all(calls == [("book", json.loads(ARGUMENTS))] for calls in held[1:])


def test_langchain_still_completes_a_cut_call_which_is_why_calls_enter_whole():
    chunk = AIMessageChunk(
        "", tool_call_chunks=[{"id": "1", "name": "book", "args": '{"room": "/da', "index": 0}]
    )
    assert made(chunk) == [("book", {"room": "/da"})]


def test_content_blocks_hold_reasoning_text_and_calls():
    blocks = mock_model(MIXED).invoke("Go").content_blocks
    assert [block["type"] for block in blocks] == ["reasoning", "text", "tool_call"]


def test_listeners_hear_text_and_provisional_progress_during_invoke():
    tokens, progress = [], []

    class Listener(BaseCallbackHandler):
        def on_llm_new_token(self, token, **kwargs):
            tokens.append(token)

    mock_model(MIXED, streaming=True, on_progress=progress.append).invoke("Go", {"callbacks": [Listener()]})
    assert "".join(tokens) == "One moment."
    assert [(event.index, event.name) for event in progress if not event.error] == [
        (0, "book"),
        (0, "book"),
        (1, "cancel"),
    ]


def test_it_drives_stock_create_agent_and_sends_reasoning_back():
    ran, requests = [], []
    first = [delta(reasoning_content="hm"), *call_reply("book", {"room": "a"})]
    agent = create_agent(mock_model(first, text_reply("Done."), requests=requests), [booking_tool(ran)])
    assert agent.invoke({"messages": ["Go"]})["messages"][-1].text == "Done."
    assert ran == [("a", 1)]
    assert json.loads(requests[1].content)["messages"][1]["reasoning_content"] == "hm"


def test_settings_and_extras_reach_the_request():
    requests = []
    model = mock_model(
        text_reply("Hi"),
        requests=requests,
        provider="openai",
        api_key="k",
        max_tokens=9,
        temperature=0,
        extra_body={"a": 1},
        default_headers={"X-Team": "t"},
    )
    model.invoke(
        "Go",
        stop=["x"],
        user="u",
        parallel_tool_calls=False,
        extra_body={"b": 2},
        extra_headers={"X-Run": "r"},
    )
    assert json.loads(requests[0].content) == {
        "model": "m",
        "messages": [{"role": "user", "content": "Go"}],
        "max_completion_tokens": 9,
        "temperature": 0,
        "stop": ["x"],
        "user": "u",
        "stream": True,
        "stream_options": {"include_usage": True},
        "a": 1,
        "b": 2,
    }
    assert requests[0].headers["x-team"] == "t"
    assert requests[0].headers["x-run"] == "r"


def test_dicts_with_broken_arguments_can_be_sent():
    requests, repairs = [], []
    broken = {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "book", "arguments": "{"}}],
    }
    mock_model(text_reply("Hi"), requests=requests, on_repair=repairs.append).invoke(["Go", broken])
    assert "cut off" in json.loads(requests[0].content)["messages"][2]["content"]
    assert [repair.kind for repair in repairs] == ["invalid_call"]


def test_a_copy_goes_to_its_own_address():
    requests = []
    model = mock_model(text_reply("Hi"), requests=requests)
    for each in (model, model.model_copy(update={"base_url": "http://other.test/v1"}), model):
        each.invoke("Go")
    assert [request.url.host for request in requests] == ["mock.test", "other.test", "mock.test"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({}, "model="),
        ({"model": "m", "provider": "nobody"}, "deepseek"),
        ({"model": "m", "provider": "azure"}, "base_url"),
        ({"model": "m", "base_url": "localhost:8000"}, "http://"),
        ({"model": "m", "format": "nothing"}, "hermes"),
        ({"model": "m", "client": object()}, "openai.OpenAI"),
    ],
)
def test_a_wrong_setting_is_named_at_once(settings, named):
    with pytest.raises(UsageError, match=named):
        ChatToolwire(**settings)


LEAK = '<tool_call>\n{"name": "book", "arguments": {"room": "a"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("settings", "tools", "text", "calls"),
    [
        ({"model": "qwen3:8b"}, TOOLS, LEAK, 1),
        ({"model": "alias", "leaked_calls": "hermes"}, TOOLS, LEAK, 1),
        ({"model": "alias"}, TOOLS, LEAK, 1),
        ({"model": "alias"}, TOOLS, '{"name": "book", "arguments": {"room": "a"}}', 0),
        ({"model": "qwen3:8b", "leaked_calls": False}, TOOLS, LEAK, 0),
        ({"model": "qwen3:8b"}, [], LEAK, 0),
        ({"model": "qwen3:8b"}, TOOLS, f"Like this:\n```\n{LEAK}\n```", 0),
        ({"model": "qwen3:8b"}, TOOLS, '{"name": "book", "arguments": {"room": "a"}}', 0),
        ({"model": "llama3.1:8b"}, TOOLS, '{"name": "book", "parameters": {"room": "a"}}', 1),
    ],
)
def test_a_leaked_call_is_read_only_in_the_models_format_and_for_bound_tools(settings, tools, text, calls):
    message = mock_model(text_reply(text), **settings).bind_tools(tools).invoke("Go")
    assert made(message) == [("book", {"room": "a"})] * calls
    assert message.text == ("" if calls else text)


def test_structured_calls_beat_their_leaked_twin_and_thinking_is_split_off():
    chunks = [delta(content=f"<think>hm</think>{LEAK}"), *call_reply("book", {"room": "a"})]
    message = mock_model(chunks, model="qwen3:8b").bind_tools(TOOLS).invoke("Go")
    assert len(message.tool_calls) == 1
    assert message.additional_kwargs["reasoning_content"] == "hm"


def test_live_chunks_equal_validated_ones_and_share_nothing():
    first, second = live_chunk(TextDelta("a")), live_chunk(ReasoningDelta("b"))
    assert first == ChatGenerationChunk(message=AIMessageChunk("a"))
    assert second == ChatGenerationChunk(
        message=AIMessageChunk("", additional_kwargs={"reasoning_content": "b"})
    )
    for name, value in first.message:
        assert not isinstance(value, (list, dict)) or value is not getattr(second.message, name)
