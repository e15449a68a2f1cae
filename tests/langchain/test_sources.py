import asyncio
import json
import subprocess
import sys
import threading

import httpx
import httpx2
import openai
import pytest
from langchain_core.exceptions import ModelAPIError
from langchain_core.language_models import FakeListLLM, GenericFakeChatModel
from langchain_core.messages import AIMessage, AIMessageChunk

from tests.support.agents import booking_tool, tool_loop
from tests.support.server import json_answer
from tests.support.streams import TOOLS, call_reply, delta, entry, made, text_reply
from toolwire import ChatToolwire, UsageError

CALL = call_reply("book", {"room": "a"})
BOOKED = [("book", {"room": "a"})]
HERMES = '<think>hm</think><tool_call>{"name": "book", "arguments": {"room": "a"}}</tool_call>'


def generator(messages, tools):
    yield from CALL


async def async_generator(messages, tools):
    for chunk in CALL:
        await asyncio.sleep(0)
        yield chunk


async def coroutine(messages, tools):
    return async_generator(messages, tools)


def not_streamed(messages, tools):
    return {"choices": [{"message": {"tool_calls": [entry(None, "1", "book", '{"room": "a"}')]}}]}


def langchain_chunks(messages, tools):
    for name, args in (("book", '{"room"'), (None, ': "a"}')):
        yield AIMessageChunk("", tool_call_chunks=[{"index": 0, "id": None, "name": name, "args": args}])


def returns_an_async_generator(messages, tools):
    return async_generator(messages, tools)


@pytest.mark.parametrize(
    "fn",
    [
        generator,
        async_generator,
        coroutine,
        not_streamed,
        langchain_chunks,
        returns_an_async_generator,
    ],
)
async def test_any_function_serves_sync_and_async_callers(fn):
    model = ChatToolwire.from_stream(fn).bind_tools(TOOLS)
    assert made(model.invoke("Go")) == made(await model.ainvoke("Go")) == BOOKED


def test_a_function_gets_openai_shapes_and_the_settings_that_it_names():
    seen = []

    def call_model(messages, tools, temperature=None, tool_choice=None):
        seen.append((messages, tools, temperature, tool_choice))
        return CALL

    ChatToolwire.from_stream(call_model, temperature=0.5, top_p=1).bind_tools(
        TOOLS, tool_choice="any"
    ).invoke("Go")
    assert seen == [([{"role": "user", "content": "Go"}], TOOLS, 0.5, "required")]
    with pytest.raises(UsageError, match="messages, tools"):
        ChatToolwire.from_stream(lambda messages: [])


def test_a_text_only_function_drives_toolnode():
    ran, seen = [], []

    def text_model(messages, tools):
        seen.append((messages, tools))
        yield from HERMES if len(seen) == 1 else "Done."

    state = tool_loop(ChatToolwire.from_stream(text_model, "hermes"), [booking_tool(ran)]).invoke(
        {"messages": ["Go"]}
    )
    messages, tools = seen[1]
    assert ran == [("a", 1)]
    assert state["messages"][-1].text == "Done."
    assert tools == []
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]
    assert "booked a" in messages[-1]["content"]


def test_a_wrapped_model_gets_tools_and_its_markup_stays_out_of_the_graphs_stream():
    inner = GenericFakeChatModel(messages=iter([AIMessage(HERMES), AIMessage("All done.")]))
    graph = tool_loop(ChatToolwire.from_model(inner, format="hermes"), [booking_tool([])])
    streamed = [message.text for message, _ in graph.stream({"messages": ["Go"]}, stream_mode="messages")]
    assert "".join(streamed) == "booked aAll done."


async def test_a_completion_model_can_be_wrapped_too():
    model = ChatToolwire.from_model(FakeListLLM(responses=[HERMES]), format="hermes")
    assert made(await model.bind_tools(TOOLS).ainvoke("Go")) == BOOKED


@pytest.mark.parametrize("is_async", [False, True])
def test_leaving_a_stream_closes_the_function(is_async):
    closed = threading.Event()

    def endless(messages, tools):
        try:
            while True:
                yield "more "
        finally:
            closed.set()

    async def async_endless(messages, tools):
        try:
            while True:
                yield "more "
        finally:
            closed.set()

    stream = ChatToolwire.from_stream(async_endless if is_async else endless).stream("Go")
    next(stream)
    stream.close()
    assert closed.wait(5)


async def test_a_sync_function_does_not_block_the_loop():
    loop_ran = threading.Event()

    def waits_for_the_loop(messages, tools):
        yield str(loop_ran.wait(5))

    asyncio.get_running_loop().call_later(0.05, loop_ran.set)
    assert (await ChatToolwire.from_stream(waits_for_the_loop).ainvoke("Go")).text == "True"


def test_a_functions_own_error_is_left_alone_and_an_error_chunk_raises():
    with pytest.raises(ZeroDivisionError):
        ChatToolwire.from_stream(lambda messages, tools: 1 / 0).invoke("Go")
    with pytest.raises(ModelAPIError, match="gone"):
        ChatToolwire.from_stream(lambda messages, tools: [*CALL[:2], {"error": "gone"}]).invoke("Go")


def test_only_the_same_function_has_the_same_identity():
    def text_message(text):
        return lambda messages, tools: [text]

    def identity(fn):
        return repr(ChatToolwire.from_stream(fn))

    assert (
        len(
            {
                identity(fn)
                for fn in (text_message("a"), text_message("b"), generator, generator, not_streamed)
            }
        )
        == 4
    )
    code = "import json, toolwire; print(repr(toolwire.ChatToolwire.from_stream(json.dump)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == identity(json.dump)


@pytest.mark.parametrize(
    "settings",
    [
        lambda url: {"client": openai.OpenAI(base_url=url, api_key="own")},
        lambda url: {"client": openai.AsyncOpenAI(base_url=url, api_key="own")},
        lambda url: {"base_url": url, "api_key": "own", "http_client": httpx2.Client()},
        lambda url: {"base_url": url, "api_key": "own", "http_client": httpx.Client()},
        lambda url: {"base_url": f"{url}/chat/completions/ ", "api_key": " own\n"},
    ],
)
def test_an_endpoint_through_any_client(server, settings):
    server.respond = lambda body: CALL
    model = ChatToolwire(model="m", **settings(server.url))
    assert made(model.invoke("Go")) == BOOKED
    assert server.paths == ["/v1/chat/completions"]
    assert server.headers[0]["authorization"] == "Bearer own"


def test_azures_dated_client_reaches_its_deployment(server):
    server.replies = [CALL]
    client = openai.AzureOpenAI(azure_endpoint=server.url[:-3], api_key="own", api_version="2025-01-01")
    ChatToolwire(model="mine", client=client, provider="azure").invoke("Go")
    assert server.paths == ["/openai/deployments/mine/chat/completions?api-version=2025-01-01"]


def test_one_model_serves_one_event_loop_after_another(server):
    server.respond = lambda body: CALL
    model = ChatToolwire(model="m", base_url=server.url, max_retries=0)
    assert [made(asyncio.run(model.ainvoke("Go"))) for _ in range(2)] == [BOOKED] * 2


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_reply_is_read_by_its_content_type(server, streaming):
    server.replies = [json_answer(not_streamed([], [])), text_reply("Hi")]
    model = ChatToolwire(model="m", base_url=server.url, streaming=streaming)
    assert made(await model.ainvoke("Go")) == BOOKED
    assert model.invoke("Go").text == "Hi"
    assert server.bodies[0]["stream"] is streaming


@pytest.mark.parametrize("raw", [None, "", "{}", '{"room": "a"}', '{"room": "a",}', '{"room": "a'])
def test_a_call_that_a_functions_message_calls_invalid_stays_invalid(raw):
    invalid = {"id": "1", "name": "rooms", "args": raw, "error": "cut off"}
    model = ChatToolwire.from_stream(
        lambda messages, tools: AIMessage("", invalid_tool_calls=[invalid]), reask=0
    )
    reply = model.bind_tools(TOOLS).invoke("Go")
    assert made(reply) == []
    assert [call["name"] for call in reply.invalid_tool_calls] == ["rooms"]


def test_a_function_may_yield_the_events_of_the_sdks_stream_helper(server):
    server.replies = [[delta(role="assistant", content="On it."), *CALL]]
    client = openai.OpenAI(base_url=server.url, api_key="own")

    def call_model(messages, tools):
        with client.chat.completions.stream(model="m", messages=messages) as stream:
            yield from stream

    reply = ChatToolwire.from_stream(call_model).bind_tools(TOOLS).invoke("Go")
    assert reply.text == "On it."
    assert made(reply) == BOOKED


def test_a_response_format_is_never_dropped_in_silence():
    wanted = {"type": "json_object"}
    model = ChatToolwire.from_stream(
        lambda messages, tools, **settings: json.dumps(settings["response_format"])
    )
    assert json.loads(model.invoke("Go", response_format=wanted).text) == wanted
    with pytest.raises(UsageError, match="ToolStrategy"):
        ChatToolwire.from_stream(generator).invoke("Go", response_format=wanted)
