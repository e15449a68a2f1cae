"""Connections, retries and copies of a model, and the details of a fault."""

import asyncio
import copy
import subprocess
import sys
import threading
import time

import httpx2
import pytest
from langchain_core import exceptions as lc
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from tests.support.agents import booking_tool, tool_loop
from tests.support.protocols import refusal
from tests.support.server import Answer, json_answer
from tests.support.streams import TOOLS, call_reply, delta, events, mock_model, part, text_reply
from toolwire import ChatToolwire, LimitError, Limits, UsageError, to_langchain


def test_calls_without_an_id_get_new_ones_each_time():
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "book", "arguments": "{}"}}]}
    model = mock_model([part(0, None, "rooms", "{}"), delta("stop")])
    ids = [
        reply.tool_calls[0]["id"] for _ in range(2) for reply in (*to_langchain([turn]), model.invoke("Go"))
    ]
    assert len(set(ids)) == 4


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_after_a_fork_no_connection_is_shared_and_no_loop_complains(server):
    server.respond = lambda body: text_reply("Hi")
    script = f"""
import asyncio, gc, os, toolwire
model = toolwire.ChatToolwire(model="m", base_url="{server.url}")
model.invoke("Go")
for _ in range(2):
    if not os.fork():
        model.invoke("Go")
        os._exit(0)
    os.wait()
for _ in range(2):
    asyncio.run(model.ainvoke("Go"))
gc.collect()
"""
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", "-c", script], capture_output=True, check=True
    )
    assert len(server.client_ports) == 5
    assert (b"Event loop is closed" in done.stderr) is False


def test_new_models_share_a_connection_and_no_cookie(server):
    server.respond = lambda body: Answer([events(text_reply("Hi"))], headers={"set-cookie": "who=a"})
    for _ in range(3):
        ChatToolwire(model="m", base_url=server.url).invoke("Go")
    assert (len(server.client_ports) < 3) is True
    assert server.headers[-1]["cookie"] is None


def test_a_built_model_keeps_its_address(server, monkeypatch):
    server.respond = lambda body: text_reply("Hi")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    model = ChatToolwire(model="m", api_key="own")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/elsewhere")
    for each in (model, model.model_copy(update={"timeout": 9})):
        each.invoke("Go")
    assert server.paths == ["/v1/chat/completions"] * 2


def test_a_used_model_can_be_copied_deeply(server):
    server.respond = lambda body: text_reply("Hi")
    for settings in ({}, {"http_client": httpx2.Client()}):
        model = ChatToolwire(model="m", base_url=server.url, **settings)
        model.invoke("Go")
        assert copy.deepcopy(model).invoke("Go").text == model.model_copy(deep=True).invoke("Go").text == "Hi"


def test_a_function_keeps_its_provider_when_a_call_is_demanded_again():
    seen = []

    def call_model(messages, tools):
        seen.append(messages)
        return call_reply("rooms", {}) if len(seen) > 1 else text_reply("No.")

    ChatToolwire.from_stream(call_model, provider="deepseek").bind_tools(TOOLS, tool_choice="any").invoke(
        "Go"
    )
    assert seen[1][-2] == {"role": "assistant", "content": "No.", "reasoning_content": " "}


def test_statuses_and_broken_streams_share_one_budget(server, monkeypatch):
    monkeypatch.setattr("toolwire.client.retry._FIRST_WAIT_SECONDS", 0)
    server.replies = [json_answer({}, 503), [{"error": "gone"}]] * 5
    with pytest.raises(lc.ModelAPIError):
        ChatToolwire(model="m", base_url=server.url, max_retries=2).invoke("Go")
    assert len(server.bodies) == 3


@pytest.mark.parametrize(
    "answer",
    [
        refusal("pay", 429, code="insufficient_quota"),
        refusal("maximum context length", 500),
        refusal("later", 429, {"retry-after": "300"}),
        refusal("never", 500, {"x-should-retry": "false"}),
    ],
)
def test_a_fault_that_cannot_pass_is_not_retried(answer):
    requests = []
    with pytest.raises(lc.ModelError):
        mock_model(answer, requests=requests, max_retries=2).invoke("Go")
    assert len(requests) == 1


def endless(piece):
    for _ in range(2000):
        time.sleep(0.005)
        yield piece


IDLE = [
    events([delta()], done=False),
    events([part(0, arguments="")], done=False),
    b'data: {"type": "ping"}\n\n',
]


@pytest.mark.parametrize("piece", IDLE)
def test_pings_and_empty_deltas_count_against_the_timeout_and_the_limits(server, piece):
    server.respond = lambda body: Answer(endless(piece))
    with pytest.raises(lc.ModelTimeoutError):
        ChatToolwire(model="m", base_url=server.url, timeout=0.3, max_retries=0).invoke("Go")
    with pytest.raises(LimitError):
        ChatToolwire(model="m", base_url=server.url, limits=Limits(event_bytes=500)).invoke("Go")


@pytest.mark.parametrize("setting", [{"timeout": 0.3}, {"limits": Limits(event_bytes=50)}])
def test_the_endless_body_of_a_failure_is_given_up(server, setting):
    sent = endless(b"denied ")
    server.replies = [Answer(sent, 403, "text/plain")]
    with pytest.raises(lc.ModelPermissionDeniedError, match="denied"):
        ChatToolwire(model="m", base_url=server.url, **setting).invoke("Go")
    assert server.client_left.wait(5)
    assert next(sent)


async def test_functions_that_block_all_run_at_once():
    everyone = threading.Barrier(40, timeout=20)

    def blocks(messages, tools):
        everyone.wait()
        return ["Hi"]

    model = ChatToolwire.from_stream(blocks)
    assert {reply.text for reply in await asyncio.gather(*(model.ainvoke("Go") for _ in range(40)))} == {"Hi"}


def test_text_before_a_call_is_one_turn_where_roles_alternate():
    requests, model = [], {"model": "gemma-3-27b"}
    call = mock_model(call_reply("rooms", {})).invoke("Go")
    mock_model(text_reply("Hi"), requests=requests, **model).invoke(["Go", ("assistant", "Wait."), call])
    assert requests[0].content.count(b'"role":"assistant"') == 1


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_inner_models_tokens_are_streamed_once(is_async):
    inner = GenericFakeChatModel(messages=iter(["All done."]))
    model = ChatToolwire.from_stream(lambda m, tools: inner.astream(m) if is_async else inner.stream(m))
    chunks = tool_loop(model, [booking_tool([])]).astream({"messages": ["Go"]}, stream_mode="messages")
    assert "".join([chunk.text async for chunk, _ in chunks]) == "All done."


def test_a_fault_carries_the_servers_details():
    metadata = {"raw": '{"error": "the real cause"}'}
    answer = refusal(
        "Provider returned error",
        429,
        {"x-request-id": "req_1", "retry-after": "7"},
        code="busy",
        metadata=metadata,
    )
    with pytest.raises(lc.ModelRateLimitError, match="the real cause") as raised:
        mock_model(answer).invoke("Go")
    fault = raised.value
    assert fault.code == "busy"
    assert fault.request_id == "req_1"
    assert fault.retry_after == 7
    assert fault.detail["error"]["metadata"] == metadata


def test_a_delay_in_the_body_is_read():
    body = [{"error": {"code": 429, "message": "quota", "details": [{"retryDelay": "38s"}]}}]
    with pytest.raises(lc.ModelRateLimitError) as raised:
        mock_model(httpx2.Response(429, json=body)).invoke("Go")
    assert raised.value.retry_after == 38


def minimax(code):
    return httpx2.Response(200, json={"base_resp": {"status_code": code, "status_msg": "no"}})


MISTRAL = {"detail": [{"loc": ["body", "seed"], "msg": "Extra inputs are not permitted"}]}


@pytest.mark.parametrize(
    ("provider", "answer", "kind", "words"),
    [
        ("dashscope", refusal("quota", 429, code="insufficient_quota"), lc.ModelRateLimitError, "Wait"),
        ("dashscope", refusal("Access denied", code="Arrearage"), lc.ModelPermissionDeniedError, "credit"),
        ("zhipu", refusal("余额不足", 429, code="1113"), lc.ModelPermissionDeniedError, "credit"),
        ("zhipu", refusal("超长", code="1261"), lc.ContextOverflowError, "Shorten"),
        ("minimax", minimax(1004), lc.ModelAuthenticationError, "key"),
        ("minimax", minimax(2013), lc.ModelInvalidRequestError, "no"),
        ("minimax", minimax(1002), lc.ModelRateLimitError, "Wait"),
        ("groq", refusal("full", 498, code="capacity_exceeded"), lc.ModelAPIError, "Try again"),
        ("groq", refusal("Request too large", 413), lc.ModelInvalidRequestError, "shorter"),
        ("vllm", refusal("This model's maximum prompt length is 9"), lc.ContextOverflowError, "Shorten"),
        ("vllm", refusal("input and max_tokens exceed context limit"), lc.ContextOverflowError, "Shorten"),
        (
            "vllm",
            refusal("`inputs` tokens + `max_new_tokens` must be <= 9", 422),
            lc.ContextOverflowError,
            "Sh",
        ),
        ("mistral", httpx2.Response(422, json=MISTRAL), lc.ModelInvalidRequestError, r"body\.seed"),
        (
            "openai",
            refusal("Please use /v1/responses instead"),
            lc.ModelInvalidRequestError,
            "api='responses'",
        ),
        (
            "openai",
            refusal("temperature must be 1"),
            lc.ModelInvalidRequestError,
            r"must be 1\. Change that setting",
        ),
    ],
)
def test_faults_are_sorted_and_advised_by_their_cause(provider, answer, kind, words):
    with pytest.raises(kind, match=words):
        mock_model(answer, provider=provider, api_key="own").invoke("Go")


def test_subclasses_of_text_and_numbers_can_be_sent_and_other_objects_are_named():
    class Warmth(float): ...

    requests = []
    model = mock_model(text_reply("Hi"), requests=requests)
    model.invoke("Go", extra_body={"note": AIMessage("Hi").text, "warmth": Warmth(0.5)})
    assert b'"note":"Hi","warmth":0.5' in requests[0].content
    with pytest.raises(UsageError, match="type object"):
        model.invoke("Go", extra_body={"note": object()})


async def test_a_burst_is_all_open_at_once_and_its_connections_are_reused(server):
    everyone = threading.Barrier(40, timeout=30)
    server.socket.listen(128)
    server.respond = lambda body: text_reply(str(everyone.wait()))
    model = ChatToolwire(model="m", base_url=server.url, max_retries=0)
    for _ in range(2):
        replies = await asyncio.gather(*(model.ainvoke("Go") for _ in range(40)))
        assert len({reply.text for reply in replies}) == 40
    assert len(server.client_ports) < 80
