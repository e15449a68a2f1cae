"""Long tool loops against a strict server for each provider."""

from contextlib import ExitStack

import pytest

from tests.support.agents import booking_tool, tool_loop
from tests.support.mcp_tools import survives_mcp_tools
from tests.support.strict import RULES, THINKS, StrictServer
from toolwire import ChatToolwire


def model_on(server):
    return ChatToolwire(
        model="m", provider=server.provider, api="chat", base_url=server.url, max_tokens=99, max_retries=0
    )


@pytest.mark.parametrize("provider", RULES)
def test_five_rounds_with_reasoning_and_parallel_calls(provider):
    ran = []
    with StrictServer(provider) as server:
        state = tool_loop(model_on(server), [booking_tool(ran)]).invoke(
            {"messages": [("system", "Rule"), "Go"]}
        )
    replies = [message for message in state["messages"] if message.type == "ai"]
    assert len(set(ran)) == 10
    assert len(ran) == 10
    assert replies[-1].text == "Finished."
    assert {reply.usage_metadata["total_tokens"] for reply in replies} == {12}
    thinking = {reply.additional_kwargs.get("reasoning_content") for reply in replies}
    assert thinking == {"Let me think." if provider in THINKS else None}
    for earlier, later in zip(server.bodies, server.bodies[1:], strict=False):
        assert later["messages"][: len(earlier["messages"])] == earlier["messages"]


@pytest.fixture(scope="module")
def loops():
    with ExitStack() as stack:
        servers = [stack.enter_context(StrictServer(provider, rounds=2)) for provider in RULES]
        yield {server.provider: tool_loop(model_on(server), [booking_tool([])]) for server in servers}


@pytest.mark.sweep
@pytest.mark.parametrize("first", RULES)
def test_a_thread_goes_on_with_any_other_provider(loops, first):
    started = loops[first].invoke({"messages": ["Go"]})["messages"]
    interrupted = started[:-2]
    for loop in loops.values():
        state = loop.invoke({"messages": [*interrupted, ("system", "A new rule"), "Go on"]})
        assert state["messages"][-1].text == "Finished."


@pytest.mark.parametrize("provider", RULES)
def test_forced_choices_and_structured_output_work_everywhere(provider):
    book = booking_tool([])
    with StrictServer(provider) as server:
        model = model_on(server)
        for choice in ("any", "book"):
            assert model.bind_tools([book], tool_choice=choice).invoke("Go").tool_calls
        model.model_copy(update={"reask": 0}).bind_tools([book], tool_choice="none").invoke("Go")
        assert model.with_structured_output(book.args_schema).invoke("Go").room == f"{provider} 0.0"


@pytest.mark.parametrize("provider", RULES)
async def test_a_loop_with_real_mcp_tools_survives(provider):
    with StrictServer(provider, rounds=2) as server:
        assert await survives_mcp_tools(model_on(server))
