"""The gateway as something that is left running: access, limits, middleware, records and the command."""

import io
import itertools
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import httpx2
import openai
import pytest
from langchain.agents import middleware as stock
from langgraph.cache.memory import InMemoryCache
from starlette.applications import Starlette
from starlette.routing import Mount

from tests.support.gateway import PATHS, SdkClient, minimal, misbehaving, serving
from tests.support.protocols import EVENTS, as_sse, stream
from tests.support.server import Answer
from tests.support.streams import delta, mock_model, text_reply
from toolwire import ChatToolwire, UsageError
from toolwire.gateway import create_app
from toolwire.middleware import Audit, LoopGuard, ResponseCache, WordGuard
from toolwire.testing import ScriptedModel

GO = minimal("chat")


def post(url, body=GO, **options):
    return httpx2.post(f"{url}/chat/completions", json=body, **options)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "other.test"}, 403),
        ({"origin": "https://other.test"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:1", "origin": "http://localhost:3000"}, 200),
    ],
)
def test_a_foreign_host_or_origin_is_refused(gateway, server, headers, status):
    server.replies, url = [text_reply("Hi")], gateway()
    assert (
        post(url, headers=headers).status_code
        == httpx2.get(f"{url}/models", headers=headers).status_code
        == status
    )


def test_a_key_is_needed_if_one_is_set_and_never_goes_upstream(gateway, server):
    server.respond, url = lambda body: text_reply("Hi"), gateway(key="callers-key", hosts=None)
    given = [
        {},
        {"authorization": "Bearer no"},
        {"authorization": "Bearer callers-key"},
        {"x-api-key": "callers-key"},
    ]
    assert [post(url, headers=headers).status_code for headers in given] == [401, 401, 200, 200]
    assert [httpx2.get(url[:-3] + path).status_code for path in ("/health", "/metrics", "/v1/models")] == [
        200,
        401,
        401,
    ]
    assert "callers-key" not in "".join(map(str, server.headers))


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"[" * 900, 400),
        (b" " * 2000, 413),
        (iter([b" " * 600] * 3), 413),
    ],
)
def test_a_bad_or_long_body_is_refused(gateway, monkeypatch, content, status):
    monkeypatch.setattr("toolwire.gateway.access.LONGEST_BODY_BYTES", 1000)
    assert httpx2.post(f"{gateway()}/chat/completions", content=content).status_code == status


def test_a_request_can_name_its_own_model():
    listed = httpx2.Response(200, json={"data": [{"id": "a"}, {"id": "b"}]})
    requests = []
    with serving(create_app(mock_model(listed, text_reply("Hi"), requests=requests), any_model=True)) as url:
        assert [entry["id"] for entry in httpx2.get(f"{url}/models").json()["data"]] == ["a", "b"]
        assert post(url).status_code == 200
        assert post(url, {"messages": GO["messages"]}).status_code == 400
    assert json.loads(requests[1].content)["model"] == "asked-for"


def test_it_mounts_in_another_app_and_serves_a_function(api):
    app = create_app(ChatToolwire.from_stream(lambda messages, tools: ["Hi"]))
    with serving(Starlette(routes=[Mount("/llm", app)])) as url:
        assert SdkClient(api, f"{url[:-3]}/llm/v1", True).ask() == ("Hi", [])


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_disconnect_stops_the_server(gateway, server, is_streamed):
    def endless():
        for _ in range(2000):
            time.sleep(0.01)
            yield as_sse([delta(tool_calls=[{"index": 0, "function": {"arguments": " "}}])])

    server.replies = [Answer(endless())]
    with pytest.raises(httpx2.ReadTimeout):
        post(gateway(), {**GO, "stream": is_streamed}, timeout=0.5)
    assert server.client_left.wait(5)


@pytest.mark.sweep
def test_a_slow_reader_slows_the_server_and_fills_no_memory(gateway, server):
    sent = itertools.count()
    server.replies = [
        Answer(as_sse([delta(content="x" * 10_000)]) for _ in zip(range(6000), sent, strict=False))
    ]
    with httpx2.stream("POST", f"{gateway()}/chat/completions", json={**GO, "stream": True}):
        time.sleep(3)
        assert next(sent) < 3000  # What the sockets' own buffers hold.


def test_the_log_and_the_counters_say_what_was_done_and_hold_no_content(gateway, server, caplog):
    caplog.set_level(logging.INFO, "toolwire.gateway")
    server.replies, url = misbehaving("chat"), gateway()
    SdkClient("chat", url, False).ask()
    counters = httpx2.get(f"{url[:-3]}/metrics").text
    [line] = [message for message in caplog.messages if "leaked_call" in message]
    assert line.startswith("chat 'qwen3' 200 ")
    assert line.endswith(" asked_again_empty=1 asked_again_invalid_calls=1 leaked_call=1")
    assert 'toolwire_faults_total{kind="leaked_call",model="qwen3"} 1.0' in counters


@pytest.mark.parametrize("is_streamed", [True, False])
def test_middleware_serves_every_client(gateway, server, api, is_streamed):
    records = io.StringIO()
    middleware = [
        WordGuard(["secret"], reply="No.", output="mask"),
        stock.PIIMiddleware("email"),
        Audit(records),
        ResponseCache(InMemoryCache()),
    ]
    booking = ("call", "c1", "book", '{"room": "a"}')
    server.replies = [EVENTS["chat"]([("text", text), booking]) for text in ("A secret.", "A room.")]
    url, answers = gateway(middleware=middleware), []
    for question in (*["I am a@b.example"] * 3, "Tell a secret"):
        client = SdkClient(api, url, is_streamed)
        client.history[0]["content"] = question
        answers.append(client.ask())
    booked = [("book", {"room": "a"})]
    assert answers == [("A ***.", booked), ("A room.", booked), ("A room.", booked), ("No.", [])]
    assert [body["messages"][0]["content"] for body in server.bodies] == ["I am [REDACTED_EMAIL]"] * 2
    assert records.getvalue().count("\n") == 3


def test_earlier_results_that_a_client_sends_again_are_redacted_too(gateway, server):
    server.respond = lambda body: EVENTS["chat"]([("call", "", "book", '{"room": "a"}')])
    client = SdkClient(
        "chat", gateway(middleware=[stock.PIIMiddleware("email", apply_to_tool_results=True)]), False
    )
    for _ in range(3):
        client.ask()
        client.history[-1]["content"] = "by a@b.example"
    assert [m["content"] for m in server.bodies[-1]["messages"] if m["role"] == "tool"] == [
        "by [REDACTED_EMAIL]"
    ] * 2


@pytest.mark.parametrize(("thought", "is_signed"), [("Fine.", True), ("A secret.", False)])
def test_masked_reasoning_does_not_come_out_in_its_signed_item(gateway, server, thought, is_signed):
    server.replies = [Answer([stream("responses", [("thinking", thought, "SIGNED"), ("text", "Hi")])])]
    url = gateway("responses", middleware=[WordGuard(["secret"], output="mask")])
    text = httpx2.post(url + PATHS["responses"], json=minimal("responses")).text
    assert ("secret" in text) is False
    assert ("SIGNED" in text) == is_signed
    assert ("Hi" in text) is True


def test_middleware_that_stops_the_run_gives_a_400_with_its_reason(gateway, server):
    server.respond = lambda body: EVENTS["chat"]([("call", "", "book", '{"room": "a"}')])
    client = SdkClient("chat", gateway(middleware=[LoopGuard()]), False)
    with pytest.raises(openai.BadRequestError, match="book"):
        for _ in range(9):
            client.ask()


def test_text_still_streams_live_behind_middleware_that_cannot_change_it(gateway, server):
    seen = threading.Event()

    def slowly():
        yield as_sse([delta(content="First")])
        yield as_sse([delta("stop", content=str(seen.wait(5)))])

    server.replies = [Answer(slowly())]
    url = gateway(middleware=[WordGuard(["x"]), stock.PIIMiddleware("email"), ResponseCache(InMemoryCache())])
    with httpx2.stream("POST", f"{url}/chat/completions", json={**GO, "stream": True}) as response:
        lines = response.iter_lines()
        next(line for line in lines if "First" in line)
        seen.set()
        assert "True" in "".join(lines)


def test_a_wrapper_can_change_the_system_prompt_and_fall_back(gateway, server):
    @stock.dynamic_prompt
    def extended(request):
        return f"{request.system_message.text} Be brief."

    server.replies, spare = [Answer([], 500)], ScriptedModel(["Spare."])
    url = gateway(middleware=[extended, stock.ModelFallbackMiddleware(spare)])
    assert (
        "Spare."
        in httpx2.post(url + PATHS["responses"], json=minimal("responses", instructions="Rule.")).text
    )
    assert (
        spare.requests[0].messages[0]
        == server.bodies[0]["messages"][0]
        == {"role": "system", "content": "Rule. Be brief."}
    )


@pytest.mark.parametrize(
    ("middleware", "need"),
    [
        (stock.HumanInTheLoopMiddleware({"book": True}), "pause"),
        (stock.TodoListMiddleware(), "tools"),
        (stock.ToolRetryMiddleware(), "tools"),
        (stock.ModelCallLimitMiddleware(thread_limit=1), "stored state"),
    ],
)
def test_middleware_that_cannot_work_is_refused_by_name(middleware, need):
    with pytest.raises(UsageError, match=f"{middleware.name}, which needs.*{need}"):
        create_app(ScriptedModel(), middleware=[middleware])


def command(*arguments):
    return [sys.executable, "-m", "toolwire", "serve", *map(str, arguments)]


def test_another_address_than_loopback_needs_a_key(server):
    environment = {name: value for name, value in os.environ.items() if name != "TOOLWIRE_SERVE_KEY"}
    done = subprocess.run(
        command("--base-url", server.url, "--host", "192.0.2.1"),
        capture_output=True,
        env=environment,
        check=False,
    )
    assert done.returncode == 2
    assert (b"TOOLWIRE_SERVE_KEY" in done.stderr) is True


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
@pytest.mark.parametrize("workers", [1, 2])
def test_the_command_counts_across_workers_and_lets_a_stream_finish_after_sigterm(server, workers):
    def slowly():
        yield as_sse([delta(content="First")])
        time.sleep(2)
        yield as_sse([delta("stop", content="Last")])

    server.replies = [*[text_reply("Hi")] * 6, Answer(slowly())]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}/v1"
    with subprocess.Popen(
        command("--base-url", server.url, "--port", port, "--workers", workers), stderr=subprocess.PIPE
    ) as process:
        try:
            ready = (
                line
                for line in process.stderr
                if (b"startup complete" if workers > 1 else b"running on") in line
            )
            assert len(list(itertools.islice(ready, workers))) == workers
            assert [post(url).status_code for _ in range(6)] == [200] * 6
            assert 'model="asked-for",status="200"} 6.0' in httpx2.get(f"{url[:-3]}/metrics").text
            with httpx2.stream("POST", f"{url}/chat/completions", json={**GO, "stream": True}) as response:
                process.send_signal(signal.SIGTERM)
                assert "Last" in response.read().decode()
            assert process.communicate(timeout=30)[1].count(b"chat 'asked-for' 200") >= 1
        finally:
            process.terminate()
