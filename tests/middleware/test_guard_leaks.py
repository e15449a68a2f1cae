"""A word that the guard blocks or masks reaches no listener and no stored reply."""

import asyncio
import io

import httpx2
import pytest
from langchain.agents.middleware import wrap_model_call
from langchain.agents.structured_output import ToolStrategy
from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler, UsageMetadataCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.cache.memory import InMemoryCache
from langgraph.graph import MessagesState

import toolwire
from tests.hooks.support import HELLO, THREAD, texts
from tests.hooks.test_attach import attach, loop
from tests.support.streams import call_reply, delta, mock_model
from toolwire.middleware import Audit, ResponseCache, WordGuard

WORD = "swordfish"
PIECES = [delta(content="It is sword"), delta(content="fish."), delta("stop")]


@pytest.fixture(params=["block", "mask"])
def guard(request):
    return WordGuard([WORD], output=request.param, reply="It is ***.")


def events_of(agent, **options):
    async def read():
        return [event async for event in agent.astream_events(HELLO, THREAD, **options)]

    return asyncio.run(read())


def test_astream_events_gets_the_checked_answer_alone(build, guard, caplog):
    events = events_of(build(mock_model(PIECES), middleware=[guard]))
    assert "sword" not in repr(events)
    streamed = [event["data"]["chunk"].text for event in events if event["event"] == "on_chat_model_stream"]
    assert streamed == ["It is ***."]
    assert caplog.messages == []


def test_a_chain_inside_an_attached_node_leaks_nothing(guard):
    chain = mock_model(PIECES) | StrOutputParser()

    async def chat(state):
        return {"messages": [AIMessage("".join([text async for text in chain.astream(state["messages"])]))]}

    events = events_of(attach(loop(chat), guard))
    assert "sword" not in repr([event for event in events if event["event"].endswith("_stream")])
    assert WORD not in repr(events)


@pytest.mark.parametrize("base", [BaseCallbackHandler, AsyncCallbackHandler])
def test_callbacks_get_the_checked_answer_alone(build, run, guard, base):
    heard = []

    class Listener(base):
        def on_llm_new_token(self, token, **_):
            heard.append(token)

        def on_llm_end(self, response, **_):
            heard.append(response.generations[0][0].text)

    tracer = RunCollectorCallbackHandler()
    run(
        build(mock_model(PIECES, streaming=True), middleware=[guard]),
        HELLO,
        {"callbacks": [Listener(), tracer]},
    )
    assert set(heard) == {"It is ***."}
    assert "sword" not in repr(
        [vars(span) for own in tracer.traced_runs[0].child_runs for span in own.child_runs]
    )


def test_usage_still_reaches_a_callback(build, guard):
    usage = delta() | {"usage": {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}}
    counter = UsageMetadataCallbackHandler()
    build(mock_model([*PIECES, usage]), middleware=[guard]).invoke(HELLO, {"callbacks": [counter]})
    assert counter.usage_metadata["served"]["total_tokens"] == 7


@pytest.mark.parametrize("mode", ["values", "updates", "messages", "custom", "debug"])
def test_the_graphs_streams_leak_nothing(build, guard, mode):
    assert "sword" not in repr(
        list(build(mock_model(PIECES), middleware=[guard]).stream(HELLO, stream_mode=mode))
    )


@pytest.mark.parametrize("step", [1, -1])
def test_a_cache_stores_no_guarded_word(guard, step):
    store, sent = InMemoryCache(), []
    stack = [guard, ResponseCache(store)][::step]
    agent = toolwire.create_agent(mock_model(PIECES, requests=sent), middleware=stack)
    assert [texts(agent.invoke(HELLO))[-1] for _ in range(2)] == ["It is ***."] * 2
    assert len(sent) == 2


def test_reasoning_details_lose_their_text_and_keep_what_is_encrypted(build, guard):
    details = [
        {"type": "reasoning.text", "text": "It is sword", "index": 0, "signature": "c2ln"},
        {"type": "reasoning.text", "text": "fish.", "index": 1},
        {"type": "reasoning.encrypted", "data": "AAAA", "index": 2},
    ]
    chunks = [delta(reasoning=f"It is {WORD}.", reasoning_details=details), delta("stop", content="No.")]
    reply = build(mock_model(chunks, provider="openrouter", api_key="k"), middleware=[guard]).invoke(HELLO)[
        "messages"
    ][-1]
    assert reply.additional_kwargs["reasoning_content"] == "It is ***."
    assert reply.additional_kwargs["reasoning_details"] == details[2:]


def test_signed_thinking_is_dropped_when_it_is_edited(build, guard):
    content = [{"type": "thinking", "thinking": WORD, "signature": "c2ln"}, {"type": "text", "text": "No."}]
    body = {"type": "message", "role": "assistant", "content": content, "stop_reason": "end_turn"}
    model = mock_model(httpx2.Response(200, json=body), api="messages")
    reply = build(model, middleware=[guard]).invoke(HELLO)["messages"][-1]
    assert reply.text == "No."
    assert WORD not in reply.model_dump_json()
    assert "c2ln" not in reply.model_dump_json()


@pytest.mark.parametrize(
    "fields",
    [
        {"content": [{"type": "thinking", "thinking": WORD, "signature": "c2ln"}, "No."]},
        {"content": [{"type": "reasoning", "summary": [{"type": "summary_text", "text": WORD}]}, "No."]},
        {"content": [*({"type": "reasoning", "reasoning": half} for half in ("sword", "fish")), "No."]},
        {"content": [{"type": "text", "text": "No.", "citations": [{"cited_text": WORD}]}]},
        {"additional_kwargs": {"reasoning": {"summary": [{"text": WORD}]}, "refusal": WORD}},
        {"response_metadata": {"logprobs": {"content": [{"token": "sword"}, {"token": "fish"}]}}},
    ],
)
def test_another_integrations_reply_keeps_no_copy(build, guard, fields):
    model = GenericFakeChatModel(messages=iter([AIMessage(**{"content": "No.", **fields})]))
    reply = build(model, middleware=[guard]).invoke(HELLO)["messages"][-1]
    assert reply.text == "No."
    assert "sword" not in reply.model_dump_json()


def test_an_attached_nodes_own_copy_of_the_answer_is_masked(guard):
    class State(MessagesState):
        answer: str

    def chat(state):
        reply = mock_model(PIECES).invoke(state["messages"])
        return {"messages": [reply], "answer": reply.text}

    assert attach(loop(chat, state=State), guard).invoke(HELLO, THREAD)["answer"] == "It is ***."


def test_a_wrapper_listed_before_the_guard_cannot_answer_past_it(guard):
    answer = wrap_model_call(lambda request, handler: AIMessage(f"It is {WORD}."), name="answer")
    assert (
        texts(toolwire.create_agent(mock_model(PIECES), middleware=[answer, guard]).invoke(HELLO))[-1]
        == "It is ***."
    )


def test_an_audit_inside_the_guard_logs_no_guarded_word(build, guard):
    log = io.StringIO()
    build(mock_model(PIECES), middleware=[guard, Audit(log, content=True)]).invoke(HELLO)
    assert "It is ***." in log.getvalue()


def test_blocked_structured_output_is_not_shown_while_it_is_written(build, guard):
    schema = {"title": "Answer", "type": "object", "properties": {"text": {"type": "string"}}}
    agent = build(
        mock_model(call_reply("Answer", {"text": WORD})),
        middleware=[guard],
        response_format=ToolStrategy(schema),
    )
    assert WORD not in repr(list(agent.stream(HELLO, stream_mode=["custom", "messages", "values"])))
