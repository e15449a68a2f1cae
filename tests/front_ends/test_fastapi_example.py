"""examples/fastapi_agent.py, over HTTP, with a model behind HTTP too."""

import json
import runpy
import threading
from pathlib import Path

import pytest

from tests.support.server import Answer, json_answer
from tests.support.streams import call_reply, delta, events, part, text_reply

EXAMPLE = Path(__file__).parents[2] / "examples/fastapi_agent.py"


@pytest.fixture
def client(serve, server, monkeypatch, tmp_path):
    settings = {"MODEL": "m", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none"}
    for name, value in {**settings, "THREADS_DB": str(tmp_path / "threads.db")}.items():
        monkeypatch.setenv(name, value)
    return serve(runpy.run_path(str(EXAMPLE))["app"])


def received(response):
    name = None
    for line in response.raise_for_status().iter_lines():
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield name, json.loads(line.removeprefix("data: "))


def post(client, path, **body):
    return list(received(client.post(f"/threads/t/{path}", json=body)))


@pytest.mark.parametrize("decision", ["approve", pytest.param("reject", marks=pytest.mark.sweep)])
def test_a_call_is_shown_while_it_is_written_and_then_decided(client, server, decision):
    seen = threading.Event()

    def first_reply():
        start = [
            delta(reasoning_content="Hm."),
            delta(content="Paying."),
            part(0, "c1", "refund", '{"order": "A'),
        ]
        yield events(start, done=False)
        if seen.wait(20):  # The call is finished only once the client has seen its start.
            yield events([part(0, arguments='7"}'), delta("tool_calls")])

    server.replies = [Answer(first_reply()), text_reply("Done.")]
    shown = []
    with client.stream("POST", "/threads/t/messages", json={"text": "Refund A7."}) as response:
        for name, data in received(response):
            shown.append((name, (data["id"], data["arguments"]) if name == "progress" else data))
            if name == "progress":
                seen.set()
    *live, (name, [waiting]), done = shown
    assert live == [
        ("reasoning", "Hm."),
        ("text", "Paying."),
        ("progress", ("c1", '{"order": "A')),
        ("progress", ("c1", '{"order": "A7"}')),
    ]
    assert name == "approval"
    assert waiting["args"] == {"order": "A7"}
    assert done == ("done", {})

    (name, result), *rest = post(client, "decision", type=decision)
    assert name == "result"
    assert result["id"] == "c1"
    assert rest == [("text", "Done."), ("done", {})]
    assert (result["text"] == "Order A7 is refunded.") == (decision == "approve")
    assert client.post("/threads/t/decision", json={"type": decision}).status_code == 409


def test_an_invalid_calls_rejection_comes_before_the_retry(client, server):
    server.replies = [call_reply("refund", '{"order": "A', "length"), text_reply("Sorry.")]
    shown = post(client, "messages", text="Refund A7.")
    rejected = next(at for at, (name, data) in enumerate(shown) if name == "progress" and data["error"])
    assert rejected < shown.index(("text", "Sorry."))
    assert "approval" not in dict(shown)


@pytest.mark.parametrize(
    "more", [b": still thinking\n\n", events([delta(content="x")], done=False)], ids=["silent", "talking"]
)
def test_a_disconnect_stops_the_model_and_frees_the_thread(client, server, more):
    def endless():
        yield events([delta(content="Well")], done=False)
        while not server.client_left.wait(0.005):
            yield more

    server.replies = [Answer(endless()), text_reply("Here.")]
    with client.stream("POST", "/threads/t/messages", json={"text": "One"}) as response:
        arriving = received(response)
        assert next(arriving) == ("text", "Well")
        if more.startswith(b":"):
            assert client.post("/threads/t/messages", json={"text": "Busy?"}).status_code == 409
        assert not server.client_left.is_set()
    assert server.client_left.wait(10)
    assert post(client, "messages", text="Two") == [("text", "Here."), ("done", {})]
    assert [message["content"] for message in server.bodies[1]["messages"]] == ["One", "Two"]


def test_a_failure_is_an_event(client, server):
    server.replies = [json_answer({"error": {"message": "No."}}, 400)]
    assert post(client, "messages", text="One") == [("error", "The run failed.")]
