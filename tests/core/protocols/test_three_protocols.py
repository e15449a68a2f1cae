"""What holds in chat completions, Responses and Messages alike."""

import json
import operator
from functools import reduce

import anthropic
import httpx2
import openai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRefusalMiddleware
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ModelError, ModelRateLimitError, ModelRefusalError
from langchain_core.messages import HumanMessage, ToolMessage, messages_from_dict, messages_to_dict
from pydantic import BaseModel

from tests.support.agents import booking_tool, tool_loop
from tests.support.protocols import APIS, EVENTS, as_sse, bodies, document, model_speaking, stream
from tests.support.server import Answer
from tests.support.streams import TOOLS, delta, made, mock_model, part, text_reply
from toolwire import ChatToolwire, LimitError, Limits, StreamError, parse_stream
from toolwire.testing import record, replay

BOOK = ("call", "c1", "book", '{"room": "/data/a", "nights": 12}')
BOOKED = [("book", {"room": "/data/a", "nights": 12})]
REPLY = [("thinking", "Let me see.", "SIGNED-1"), ("text", "One moment."), BOOK]
DONE = [("text", "Done.")]
OWN = {
    "messages": {
        "type": "server_tool_use",
        "id": "srv_1",
        "name": "web_search",
        "input": {"query": "OWN-ITEM"},
    },
    "responses": {
        "type": "web_search_call",
        "id": "ws_1",
        "status": "completed",
        "action": {"query": "OWN-ITEM"},
    },
}


class Booking(BaseModel):
    room: str


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_reply_reads_alike(api, streaming):
    answer = REPLY if streaming else httpx2.Response(200, json=document(api, REPLY))
    model = model_speaking(api, answer, streaming=streaming).bind_tools(TOOLS)
    for message in (model.invoke("Go"), await model.ainvoke("Go"), reduce(operator.add, model.stream("Go"))):
        assert message.text == "One moment."
        assert made(message) == BOOKED
        assert message.additional_kwargs["reasoning_content"] == "Let me see."
        assert message.usage_metadata["total_tokens"] == 7
        assert bool(message.response_metadata["id"]) is True


def test_parse_stream_and_from_stream_know_the_protocol_by_its_events(api):
    events = EVENTS[api](REPLY)
    assert made(parse_stream(events)) == made(parse_stream(document(api, REPLY))) == BOOKED
    assert made(ChatToolwire.from_stream(lambda messages, tools: events).invoke("Go")) == BOOKED


@pytest.mark.parametrize(
    "event", [{"candidates": [{"content": {}}]}, {"type": "content-delta", "delta": {"message": {}}}]
)
def test_another_shape_raises(event):
    with pytest.raises(StreamError, match="chat completions, Responses, Messages or Ollama"):
        parse_stream([event])
    with pytest.raises(StreamError):
        ChatToolwire.from_stream(lambda messages, tools: [event]).invoke("Go")


@pytest.mark.sweep
def test_a_connection_cut_at_any_byte_gives_the_whole_calls_or_an_error(api):
    second = ("call", "c2", "cancel", '{"room": "b"}')
    body, outcomes = stream(api, [*REPLY, second]), set()
    for end in range(len(body) + 1):
        try:
            outcomes.add(str(made(model_speaking(api, body[:end]).bind_tools(TOOLS).invoke("Go"))))
        except ModelError as error:
            outcomes.add(error.is_retryable)
    assert outcomes == {True, str([*BOOKED, ("cancel", {"room": "b"})])}


def test_arguments_cut_at_any_character_never_run(api):
    for end in range(len(BOOK[3])):
        cut = [(*BOOK[:3], BOOK[3][:end])]
        reply = parse_stream(EVENTS[api](cut, cut=True), TOOLS)
        assert reply.tool_calls == []
        assert len(reply.invalid_tool_calls) == 1
        assert parse_stream(EVENTS[api](cut), TOOLS).tool_calls == []


def test_repairs_leaks_and_limits(api):
    sloppy = model_speaking(api, [("call", "c1", "Book", "{'room': 'a', 'nights': '2',}")]).bind_tools(TOOLS)
    assert made(sloppy.invoke("Go")) == [("book", {"room": "a", "nights": 2})]
    leak = [("text", '<tool_call>{"name": "book", "arguments": {"room": "a"}}</tool_call>')]
    assert made(model_speaking(api, leak, model="qwen3").bind_tools(TOOLS).invoke("Go")) == [
        ("book", {"room": "a"})
    ]
    with pytest.raises(LimitError):
        model_speaking(api, REPLY, limits=Limits(argument_chars=9)).invoke("Go")


@pytest.mark.parametrize("api", OWN)
def test_signed_reasoning_and_own_items_go_back_in_order_also_from_a_stored_thread(api):
    parts = [REPLY[0], ("own", OWN[api]), ("thinking", "More.", "SIGNED-2"), BOOK]
    requests = []
    model = model_speaking(api, parts, DONE, requests=requests).bind_tools(TOOLS)
    [reply] = messages_from_dict(json.loads(json.dumps(messages_to_dict([model.invoke("Go")]))))
    model.invoke([HumanMessage("Go"), reply, ToolMessage("ok", tool_call_id="c1")])
    body = bodies(requests)[1]
    sent = body["messages"][1]["content"] if api == "messages" else body["input"][1:-1]
    whole = document(api, parts)["content" if api == "messages" else "output"]
    assert sent == whole
    assert api == "messages" or (body["store"] is False and "previous_response_id" not in body)


@pytest.mark.parametrize("then", APIS)
@pytest.mark.parametrize("provider", ["deepseek", "vllm"])
def test_a_thread_can_change_protocol_or_provider(api, then, provider):
    parts = [*REPLY[:2], *([("own", OWN[api])] if api in OWN else []), BOOK]
    first = model_speaking(api, parts, provider="vllm").invoke("Go")
    requests = []
    history = [HumanMessage("Go"), first, ToolMessage("RESULT", tool_call_id="c1")]
    model_speaking(then, DONE, requests=requests, provider=provider, api_key="k").invoke(history)
    sent = requests[0].content.decode()
    is_same = api == then != "chat" and provider == "vllm"
    assert ("SIGNED-1" in sent) == is_same
    assert ("OWN-ITEM" in sent) == is_same
    assert all(text in sent for text in ("Let me see.", "One moment.", "/data/a", "RESULT"))


def test_signatures_that_the_server_does_not_know_are_left_out():
    unknown = httpx2.Response(400, json={"error": {"message": "Invalid `signature` in `thinking` block"}})
    requests = []
    model = model_speaking("messages", REPLY[:2], unknown, DONE, requests=requests)
    assert model.invoke(["Go", model.invoke("Go"), "More"]).text == "Done."
    assert [b"SIGNED-1" in request.content for request in requests] == [False, True, False]


def test_an_interrupted_history_is_repaired(api):
    requests = []
    model = model_speaking(api, [BOOK], DONE, requests=requests)
    model.invoke(["Go", model.invoke("Go"), "Never mind"])
    assert b"No result was recorded" in requests[1].content


@pytest.mark.parametrize(
    ("api", "choice", "format_at"),
    [
        ("responses", {"type": "function", "name": "Booking"}, "text"),
        ("messages", {"type": "tool", "name": "Booking"}, "output_config"),
    ],
)
def test_forced_choices_and_structured_output(api, choice, format_at):
    requests, room = [], '{"room": "a"}'
    model = model_speaking(api, [("call", "c1", "Booking", room)], [("text", room)], requests=requests)
    for method in ("function_calling", "json_schema"):
        assert model.with_structured_output(Booking, method=method).invoke("Go") == Booking(room="a")
    forced, formatted = bodies(requests)
    assert forced["tool_choice"] == choice
    assert formatted[format_at]["format"]["type"] == "json_schema"


@pytest.mark.parametrize(
    ("api", "event"),
    [
        ("messages", {"type": "error", "error": {"type": "rate_limit_error", "message": "slow down"}}),
        ("responses", {"type": "error", "code": "rate_limit_exceeded", "message": "slow down"}),
        (
            "responses",
            {
                "type": "response.failed",
                "response": {"error": {"code": "rate_limit_exceeded", "message": "slow down"}},
            },
        ),
    ],
)
def test_an_error_in_the_stream_is_sorted(api, event):
    with pytest.raises(ModelRateLimitError, match="slow down"):
        model_speaking(api, as_sse([*EVENTS[api](REPLY)[:3], event])).invoke("Go")


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({"model": "claude-sonnet-5", "provider": "anthropic"}, "https://api.anthropic.com/v1/messages"),
        ({"model": "gpt-5.6", "provider": "openai"}, "https://api.openai.com/v1/responses"),
        ({"model": "gpt-4o", "provider": "openai"}, "https://api.openai.com/v1/chat/completions"),
        ({"model": "gpt-5.6"}, "http://mock.test/v1/chat/completions"),
        ({"provider": "deepseek", "api": "messages"}, "https://api.deepseek.com/anthropic/v1/messages"),
        ({"provider": "deepseek", "api": "responses"}, "https://api.deepseek.com/responses"),
        ({"base_url": "https://api.minimax.io/anthropic"}, "https://api.minimax.io/anthropic/v1/messages"),
        ({"base_url": "http://mock.test/x/responses/"}, "http://mock.test/x/responses"),
        ({"base_url": "http://mock.test", "api": "messages"}, "http://mock.test/v1/messages"),
    ],
)
def test_the_protocol_follows_the_provider_the_model_and_the_address(settings, url):
    requests = []
    mock_model(text_reply("Hi"), requests=requests, api_key="own-key", **settings).invoke("Go")
    assert str(requests[0].url) == url
    assert requests[0].headers.get("x-api-key") == ("own-key" if url.endswith("messages") else None)


@pytest.mark.parametrize(
    ("client", "api"),
    [
        (lambda url: anthropic.Anthropic(base_url=url[:-3], api_key="own"), "messages"),
        (lambda url: anthropic.AsyncAnthropic(base_url=url[:-3], api_key="own"), "messages"),
        (lambda url: openai.OpenAI(base_url=url, api_key="own"), "responses"),
    ],
)
def test_the_users_own_sdk_client(server, client, api):
    server.replies = [Answer([stream(api, REPLY)])]
    model = ChatToolwire(model="m", client=client(server.url), api=None if api == "messages" else api)
    assert made(model.invoke("Go")) == BOOKED
    assert server.paths == [f"/v1/{api}"]


def test_record_and_replay(api, server, tmp_path):
    server.replies = [Answer([stream(api, REPLY)]), Answer([stream(api, DONE)])]
    live = ChatToolwire(model="m", base_url=server.url, api=api, http_client=record(tmp_path / "file"))
    for model in (lambda: live, lambda: replay(tmp_path / "file")):
        ran = []
        state = tool_loop(model(), [booking_tool(ran)]).invoke({"messages": ["Go"]})
        assert ran == [("/data/a", 12)]
        assert state["messages"][-1].text == "Done."


def test_a_parts_unknown_fields_are_sent(api):
    requests, mark = [], {"cache_control": {"type": "ephemeral"}}
    history = [(role, [{"type": "text", "text": "Hi", **mark}]) for role in ("system", "user")]
    model_speaking(api, DONE, requests=requests).invoke(history)
    assert requests[0].content.count(b'"cache_control":{"type":"ephemeral"}') == 2


def test_cost_citations_logprobs_and_the_order_of_calls_are_kept():
    first = delta(content="Hi", annotations=[{"type": "url_citation"}])
    first["choices"][0]["logprobs"] = {"content": [{"token": "Hi"}]}
    calls = [part(0, "bad", "book", "{"), part(1, "good", "rooms", "{}")]
    requests = []
    model = mock_model([first, *calls, {**delta("stop"), "usage": {"cost": 0.25}}], requests=requests)
    message = model.invoke("Go")
    kept = [message.response_metadata[name] for name in ("id", "cost", "citations", "logprobs")]
    assert kept == ["r", 0.25, [{"type": "url_citation"}], {"content": [{"token": "Hi"}]}]
    model.invoke(["Go", message])
    assert [call["id"] for call in bodies(requests)[1]["messages"][1]["tool_calls"]] == ["bad", "good"]


@pytest.mark.parametrize("stream_mode", ["values", "messages"])
def test_a_refusal_is_the_block_that_langchain_reads(stream_mode):
    model = mock_model([delta(refusal="Not that."), delta("stop")])
    with pytest.raises(ModelRefusalError, match="Not that"):
        list(
            create_agent(model, middleware=[ModelRefusalMiddleware()]).stream(
                {"messages": "Go"}, stream_mode=stream_mode
            )
        )
    with pytest.raises(ModelRefusalError):
        model.with_structured_output(Booking).invoke("Go")


def test_signatures_on_langchains_chunks_go_back(server):
    server.replies = [Answer([stream("messages", REPLY)]), Answer([stream("messages", DONE)])]
    inner = ChatAnthropic(model="m", base_url=server.url[:-3], api_key="own")
    model = ChatToolwire.from_stream(lambda messages, tools: inner.bind_tools(tools).stream(messages))
    tool_loop(model, [booking_tool([])]).invoke({"messages": ["Go"]})
    assert server.bodies[1]["messages"][1]["content"] == document("messages", REPLY)["content"]


@pytest.mark.parametrize("api", OWN)
def test_a_function_gets_its_protocols_shapes_and_signatures(api):
    seen = []

    def call_model(messages, tools, system=None):
        seen.append((messages, tools))
        return EVENTS[api](DONE if len(seen) > 1 else REPLY)

    tool_loop(ChatToolwire.from_stream(call_model, api=api), [booking_tool([])]).invoke({"messages": ["Go"]})
    assert seen[0][1][0]["name"] == "book"
    assert ("SIGNED-1" in str(seen[1][0])) is True


def test_a_call_with_nothing_in_it_is_invalid_and_one_with_no_usable_index_is_an_error():
    assert len(parse_stream(EVENTS["responses"]([("call", "", "", "")])).invalid_tool_calls) == 1
    with pytest.raises(StreamError):
        mock_model([part({}, "c1", "rooms", "{}")]).invoke("Go")


def test_a_call_that_was_only_opened_or_parsed_from_a_truncation_does_not_run():
    opened, *_, completed = EVENTS["responses"]([("call", "c1", "search", "{}")])[1:]
    assert parse_stream([opened, {**completed, "response": {"status": "completed"}}], TOOLS).tool_calls == []
    for index in (0, None):
        parsed = part(index, "c1", "book", {"room": "/data"})
        assert [len(parse_stream([parsed, delta(end)]).tool_calls) for end in ("length", "stop")] == [0, 1]


def test_what_messages_would_refuse_is_rewritten():
    requests, notes = [], {"type": "file", "base64": "SGk=", "mime_type": "text/plain"}
    settings = {"provider": "anthropic", "api_key": "k", "model": "claude-sonnet-4-5", "temperature": 0}
    model = model_speaking("messages", DONE, requests=requests, thinking=True, max_tokens=4000, **settings)
    bounded = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}}
    wanted = {"type": "json_schema", "json_schema": {"schema": bounded}}
    model.invoke(
        [HumanMessage([notes])],
        response_format=wanted,
        reasoning_effort="minimal",
        top_p=openai.NOT_GIVEN,
        extra_headers={"a": openai.omit},
    )
    [body] = bodies(requests)
    assert body["thinking"]["budget_tokens"] == 2000
    assert body.keys() & {"temperature", "top_p"} == set()
    assert body["messages"][0]["content"][0]["source"]["data"] == "Hi"
    assert body["output_config"]["effort"] == "low"
    assert body["output_config"]["format"]["schema"]["properties"]["n"]["description"] == "(minimum: 1)"


def test_a_proxy_without_responses_gets_chat_completions_unless_the_protocol_was_named():
    requests, gone = [], httpx2.Response(404, json={"detail": "Not Found"})
    settings = {"model": "gpt-5.6", "provider": "openai", "base_url": "http://mock.test/v1"}
    model = mock_model(gone, text_reply("Hi"), requests=requests, **settings)
    assert model.invoke("Go").text == model.invoke("Go").text == "Hi"
    assert [request.url.path for request in requests] == ["/v1/responses", *["/v1/chat/completions"] * 2]
    with pytest.raises(ModelError):
        mock_model(gone, text_reply("Hi"), api="responses", **settings).invoke("Go")
