"""What a front end sees of a call while it is written, and when it is whole."""

import asyncio
import json
from itertools import accumulate

import pytest

from tests.support.agents import booking_tool, tool_loop
from tests.support.protocols import model_speaking
from tests.support.streams import TOOLS, made
from toolwire import create_agent

ARGUMENTS = json.dumps({"room": "a" * 4000})
WHOLE = [("call", "", "book", ARGUMENTS)]
CUT = [("call", "c1", "book", '{"room": "/data')]
DONE = [("text", "Done.")]
GO = {"messages": ["Go"]}


def test_progress_reaches_the_runs_custom_stream_with_the_final_id():
    agent = tool_loop(model_speaking("chat", WHOLE, DONE, stream_progress=True), [booking_tool([])])
    items = list(agent.stream(GO, stream_mode=["custom", "values"]))
    events = [item["call_progress"] for mode, item in items if mode == "custom"]
    assert {event.id for event in events} == {items[-1][1]["messages"][1].tool_calls[0]["id"]}
    assert [event.arguments for event in events] == list(accumulate(event.text for event in events))
    assert events[-1].arguments == ARGUMENTS
    assert 10 < len(events) < len(ARGUMENTS) / 8  # Fewer than the deltas, as the call grows.


async def test_progress_reaches_the_runs_events():
    agent = tool_loop(model_speaking("chat", WHOLE, DONE), [booking_tool([])])
    events = [event["data"] async for event in agent.astream_events(GO) if event["name"] == "call_progress"]
    assert events[-1]["name"] == "book"
    assert events[-1]["arguments"] == ARGUMENTS


@pytest.mark.parametrize("reask", [0, 1])
def test_a_rejection_comes_before_the_next_attempt(reask):
    model = model_speaking("chat", CUT, [("text", "Again."), *WHOLE], DONE, reask=reask, stream_progress=True)
    seen = []
    for mode, item in create_agent(model, [booking_tool([])]).stream(GO, stream_mode=["custom", "messages"]):
        event = item["call_progress"] if mode == "custom" else None
        mark = (event.attempt, bool(event.error)) if event else item[0].type if item[0].text else None
        seen += [mark] if mark and mark not in seen[-1:] else []
    told = [] if reask else ["tool"]
    assert seen == [(1, False), (1, True), *told, "AIMessageChunk", (2, False), "tool", "AIMessageChunk"]


async def test_an_async_on_progress_is_awaited():
    heard = []

    async def on_progress(event):
        await asyncio.sleep(0)
        heard.append(event.text)

    model = model_speaking("chat", CUT, on_progress=on_progress, reask=0).bind_tools(TOOLS)
    await model.ainvoke("Go")
    model.invoke("Go")
    assert "".join(heard) == CUT[0][3] * 2


def test_in_a_graph_a_calls_name_comes_ahead_of_its_arguments_and_no_part_can_run():
    agent = tool_loop(model_speaking("chat", WHOLE, DONE), [booking_tool([])])
    chunks = [
        chunk
        for chunk, _ in agent.stream(GO, stream_mode="messages")
        if getattr(chunk, "tool_call_chunks", 0)
    ]
    assert [(c.tool_call_chunks[0]["name"], c.tool_call_chunks[0]["args"].strip()) for c in chunks] == [
        ("book", ""),
        (None, ARGUMENTS),
    ]
    assert [made(so_far) for so_far in accumulate(chunks)] == [[], [("book", json.loads(ARGUMENTS))]]


@pytest.mark.parametrize(
    ("model", "text"),
    [
        ("qwen3", '<tool_call>{"name": "book", "arguments": {"room": "a"}}</tool_call>'),
        (
            "kimi-k2",
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.book:0<|tool_call_argument_begin|>"
            '{"room": "a"}<|tool_call_end|><|tool_calls_section_end|>',
        ),
    ],
)
def test_the_progress_of_a_call_in_the_text_has_its_final_id(model, text):
    events = []
    reply = (
        model_speaking("chat", [("text", text)], model=model, on_progress=events.append)
        .bind_tools(TOOLS)
        .invoke("Go")
    )
    assert {event.id for event in events} == {reply.tool_calls[0]["id"]}
    assert events[-1].arguments == "".join(event.text for event in events)
