"""What a client of `ag-ui-langgraph` receives."""

import json

import pytest
from ag_ui_langgraph import LangGraphAgent, add_langgraph_fastapi_endpoint
from fastapi import FastAPI
from langchain.agents import create_agent as stock_agent
from langgraph.checkpoint.memory import InMemorySaver

from tests.hooks.support import attached
from tests.support.streams import delta, part, text_reply
from toolwire import ChatToolwire, create_agent

pytestmark = pytest.mark.filterwarnings("ignore:`get_config_jsonschema` is deprecated")

ROOMS = ["A", '北 "B"', "C"]
ARGUMENTS = [json.dumps({"room": room}) for room in ROOMS]
REPLIES = {
    "in pieces": [
        *(
            chunk
            for at, text in enumerate(ARGUMENTS)
            for chunk in (
                part(at, f"c{at}", "book", ""),
                part(at, arguments=text[:5]),
                part(at, arguments=text[5:]),
            )
        ),
        delta("tool_calls"),
    ],
    "whole, after text": [
        delta(reasoning_content="Three rooms."),
        delta(content="Booking."),
        *(part(at, f"c{at}", "book", text) for at, text in enumerate(ARGUMENTS)),
        delta("tool_calls"),
    ],
    "leaked as text": text_reply(
        "".join(f'<tool_call>{{"name": "book", "arguments": {text}}}</tool_call>' for text in ARGUMENTS)
    ),
}


def book(room: str) -> str:
    """Book a room."""
    return f"booked {room}"


@pytest.mark.parametrize(
    "build", [create_agent, stock_agent, attached], ids=["toolwire", "langchain", "attach"]
)
@pytest.mark.parametrize("reply", REPLIES)
def test_every_calls_arguments_arrive(serve, server, build, reply):
    server.replies = [REPLIES[reply], text_reply("Done.")]
    graph = build(ChatToolwire(model="qwen3", base_url=server.url), [book], checkpointer=InMemorySaver())
    app = FastAPI()
    add_langgraph_fastapi_endpoint(app, LangGraphAgent(name="desk", graph=graph))
    asked = {"threadId": "t", "runId": "r", "messages": [{"id": "1", "role": "user", "content": "Book."}]}
    body = (
        serve(app)
        .post("/", json=asked | {"state": {}, "tools": [], "context": [], "forwardedProps": {}})
        .text
    )
    events = [json.loads(line[6:]) for line in body.split("\n") if line.startswith("data: ")]

    def of(kind):
        return [event for event in events if event["type"] == kind]

    ids = [event["toolCallId"] for event in of("TOOL_CALL_START")]
    texts = ["".join(own["delta"] for own in of("TOOL_CALL_ARGS") if own["toolCallId"] == id) for id in ids]
    assert [json.loads(text) for text in texts] == [{"room": room} for room in ROOMS]
    assert [event["toolCallId"] for event in of("TOOL_CALL_END")] == ids
    results = {event["toolCallId"]: event["content"] for event in of("TOOL_CALL_RESULT")}
    assert results == {id: f"booked {room}" for id, room in zip(ids, ROOMS, strict=True)}
    progress = [event["value"] for event in of("CUSTOM") if event["name"] == "call_progress"]
    assert {own["id"] for own in progress} == set(ids)
    assert events[-1]["type"] == "RUN_FINISHED"
