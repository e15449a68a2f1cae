"""One client or one request does not hold up the others, and the SDKs can read what they get."""

import asyncio
import json
import socket
import threading

import openai
import pytest
import uvicorn
from starlette.testclient import TestClient

from tests.support.gateway import minimal, offering
from tests.support.ollama import Ollama
from tests.support.protocols import bodies
from tests.support.streams import call_reply, delta, mock_model, text_reply
from toolwire import ChatToolwire
from toolwire.client.attempt import Attempt
from toolwire.gateway import create_app
from toolwire.gateway.delivery import Connection


def client_of(models):
    return TestClient(create_app(models), base_url="http://127.0.0.1")


def events_of(reply):
    with client_of(mock_model(reply)) as client:
        text = client.post("/v1/responses", json=minimal("responses", stream=True)).text
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def test_a_large_request_is_fitted_and_its_call_is_checked_off_the_event_loop(monkeypatch):
    on_loop = {}

    def watched(name, method):
        def run(*args):
            on_loop[name] = not threading.current_thread().name.startswith("toolwire")
            return method(*args)

        monkeypatch.setattr(Attempt, name, run)

    watched("__init__", Attempt.__init__)
    watched("finish", Attempt.finish)
    body = {"messages": [{"role": "user", "content": "word " * 60_000}], **offering("chat")}
    with client_of(mock_model(call_reply("book", {"room": "/data/a"}))) as client:
        assert client.post("/v1/chat/completions", json=body).status_code == 200
    assert on_loop == {"__init__": False, "finish": False}


async def test_a_client_that_stops_reading_is_dropped_and_frees_its_model(monkeypatch):
    closed = asyncio.Event()

    async def endless(messages, tools):
        try:
            while True:
                yield "word " * 2000
                await asyncio.sleep(0)
        finally:
            closed.set()

    monkeypatch.setattr(Connection, "write_timeout", 0.2)
    app = create_app(ChatToolwire.from_stream(endless, timeout=0.2, leaked_calls=False))
    server = uvicorn.Server(uvicorn.Config(app, http=Connection, log_level="critical", lifespan="off"))
    body = json.dumps(minimal("chat", stream=True))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: {len(body)}\r\n\r\n"
    with (
        socket.create_server(("127.0.0.1", 0)) as port,
        socket.create_connection(port.getsockname()) as client,
    ):
        serving = asyncio.create_task(server.serve([port]))
        client.sendall((head + body).encode())
        await asyncio.wait_for(closed.wait(), 60)
        server.should_exit = True
        await asyncio.wait_for(serving, 60)  # It waits for every open connection.


@pytest.mark.parametrize(("name", "status"), [("org/large", 200), ("small-1", 200), ("other", 404)])
def test_one_model_can_be_looked_up(name, status):
    with client_of({"org/large": mock_model(), "small-*": mock_model()}) as client:
        found = client.get(f"/v1/models/{name}")
    assert (found.status_code, found.json().get("id", name)) == (status, name)


@pytest.mark.parametrize(("code", "sent"), [(None, "server_error"), (429, "rate_limit_exceeded")])
def test_a_failed_response_has_a_code_that_the_sdk_knows(code, sent):
    failed = events_of([delta(content="Hello there"), {"error": {"message": "x", "code": code}}])[-1]
    assert openai.types.responses.ResponseFailedEvent.model_validate(failed).response.error.code == sent


def test_a_refusal_has_its_events():
    events = events_of([delta(refusal="No."), delta("stop")])
    kinds = [event["type"].removeprefix("response.") for event in events if "content_index" in event]
    assert kinds == ["content_part.added", "refusal.delta", "refusal.done", "content_part.done"]
    assert events[-1]["response"]["output"][0]["content"] == [{"type": "refusal", "refusal": "No."}]


def test_a_sub_agent_of_codex_gets_its_task():
    requests = []
    content = [
        {"type": "input_text", "text": "Task:"},
        {"type": "encrypted_content", "encrypted_content": "Count."},
    ]
    with client_of(mock_model(text_reply("3"), requests=requests)) as client:
        client.post("/v1/responses", json={"input": [{"type": "agent_message", "content": content}]})
    [turn] = bodies(requests)[0]["messages"]
    assert turn["role"] == "user"
    assert "Count." in json.dumps(turn)


@pytest.mark.parametrize("stream", [False, True])
def test_a_server_tool_that_is_left_out_is_named_in_a_header(stream):
    with client_of(mock_model(text_reply("Hi"), text_reply("Hi"))) as client:
        replies = [
            client.post("/v1/responses", json=minimal("responses", stream=stream, tools=tools))
            for tools in ([{"type": "web_search"}], [])
        ]
    assert [reply.headers.get("x-toolwire-left-out") for reply in replies] == ["web_search", None]


def test_a_client_cannot_change_how_ollama_loads_the_model():
    server = Ollama(loaded=4096)
    with client_of(server.model(provider="ollama")) as client:
        client.post("/v1/chat/completions", json=minimal("chat", num_gpu=0, least_context=30000))
    assert [body["options"] for body in server.bodies] == [{}]
