"""Each try is a model run of its own, and the message is the same whoever listens."""

import asyncio

import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.callbacks import BaseCallbackHandler, get_usage_metadata_callback
from langchain_core.messages import message_chunk_to_message
from openinference.instrumentation.langchain import LangChainInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support.stacks import calling, ours, script, text
from toolwire import InvalidToolCallsError, create_agent
from toolwire.middleware import WordGuard

WRONG, RIGHT = calling("read", "Trying.", path=["the wrong one"]), calling("read", "Again.", path="a")


def read(path: str) -> str:
    """Read a file."""
    return "text"


class Runs(BaseCallbackHandler):
    def __init__(self):
        self.started, self.ended = [], []

    def on_chat_model_start(self, serialized, messages, *, run_id, parent_run_id, metadata, **kwargs):
        self.started.append((run_id, parent_run_id, metadata["ls_provider"], messages))

    def on_llm_end(self, response, **kwargs):
        self.ended.append(response.generations[0][0].message)


def summed(chunks):
    return message_chunk_to_message(sum(chunks[1:], chunks[0]))


async def astreamed(model, config):
    return summed([chunk async for chunk in model.astream("Go.", config)])


WAYS = {
    "invoke": lambda model, config: model.invoke("Go.", config),
    "ainvoke": lambda model, config: asyncio.run(model.ainvoke("Go.", config)),
    "stream": lambda model, config: summed(list(model.stream("Go.", config))),
    "astream": lambda model, config: asyncio.run(astreamed(model, config)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_a_discarded_try_is_a_run_inside_the_call(server, way, api):
    script(server, [("thinking", "First.", "s1"), *WRONG], [("thinking", "Second.", "s2"), *RIGHT])
    runs = Runs()
    reply = WAYS[way](ours(server, "qwen3", "vllm", api).bind_tools([read]), {"callbacks": [runs]})
    (call_id, _, provider, _), (_, parent_id, try_provider, _) = runs.started
    assert (parent_id, provider, try_provider) == (call_id, "vllm", "vllm")
    assert "the wrong one" in runs.ended[0].invalid_tool_calls[0]["args"]
    assert [message.usage_metadata["input_tokens"] for message in [*runs.ended, reply]] == [5, 5, 5]
    assert (reply.text, reply.additional_kwargs["reasoning_content"]) == (
        "Trying.\n\nAgain.",
        "First.\n\nSecond.",
    )


def test_signed_thinking_goes_back_unchanged_after_a_second_try(server):
    sent = script(
        server, [("thinking", "First.", "s1"), *WRONG], [("thinking", "Second.", "s2"), *RIGHT], text("Done.")
    )
    create_agent(ours(server, "claude-sonnet-4-5", "anthropic", "messages"), [read]).invoke(
        {"messages": "Go."}
    )
    assert sent[2]["messages"][1]["content"][0] == {
        "type": "thinking",
        "thinking": "Second.",
        "signature": "s2",
    }


def test_the_tokens_of_a_turn_that_raises_are_counted(server):
    sent = script(server, WRONG)
    with get_usage_metadata_callback() as meter, pytest.raises(InvalidToolCallsError):
        ours(server, "qwen3").bind_tools([read]).invoke("Go.")
    assert meter.usage_metadata["qwen3"]["input_tokens"] == 5 * len(sent) == 15


@pytest.mark.parametrize(("trigger", "is_summarised"), [(7, True), (1000, False)])
def test_a_summary_still_reads_the_reported_usage(server, trigger, is_summarised):
    script(server, text("Hi."))
    model = ours(server, "claude-sonnet-4-5", "anthropic", "messages")
    summary = SummarizationMiddleware(
        model, trigger=("tokens", trigger), keep=("messages", 1), token_counter=lambda _: 0
    )
    messages = create_agent(model, middleware=[summary]).invoke({"messages": ["a", model.invoke("a"), "b"]})[
        "messages"
    ]
    assert (messages[0].text != "a") == is_summarised


def test_a_guarded_word_in_a_discarded_try_reaches_no_callback(server):
    script(server, calling("read", "It is swordfish.", path=[]), RIGHT, text("Done."))
    runs, guard = Runs(), WordGuard(["swordfish"], output="mask")
    create_agent(ours(server, "qwen3"), [read], middleware=[guard]).invoke(
        {"messages": "Go."}, {"callbacks": [runs]}
    )
    assert len(runs.ended) == 3 and "swordfish" not in repr((runs.started, runs.ended))


def test_a_second_try_is_a_span_of_its_own_in_opentelemetry(server):
    script(server, WRONG, RIGHT)
    exporter, provider, instrumentor = InMemorySpanExporter(), TracerProvider(), LangChainInstrumentor()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentor.instrument(tracer_provider=provider)
    try:
        ours(server, "deepseek-chat", "deepseek").bind_tools([read]).invoke("Go.")
    finally:
        instrumentor.uninstrument()
    first, last = exporter.get_finished_spans()
    assert first.parent.span_id == last.context.span_id
    assert "the wrong one" in first.attributes["output.value"]
    for span in (first, last):
        assert span.attributes["openinference.span.kind"] == "LLM"
        assert (span.attributes["llm.provider"], span.attributes["llm.token_count.prompt"]) == ("deepseek", 5)


@pytest.mark.parametrize("asks", [False, True])
def test_the_custom_stream_has_progress_only_on_request(server, asks):
    script(server, RIGHT, text("Done."))
    agent = create_agent(ours(server, stream_progress=asks), [read])
    assert bool(list(agent.stream({"messages": "Go."}, stream_mode="custom"))) == asks
