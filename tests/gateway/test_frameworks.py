"""Other frameworks finish a tool loop through the gateway, with a server that leaks, cuts and is empty.

The Python ones need the dependency group `clients`. The others are opt-in: docs/architecture.md says how.
"""

import json
import os
import subprocess
from pathlib import Path

import openai
import pytest

from tests.support.gateway import misbehaving

NODE_FOLDER = os.environ.get("TOOLWIRE_TEST_NODE_FOLDER")
needs_node = pytest.mark.skipif(not NODE_FOLDER, reason="needs TOOLWIRE_TEST_NODE_FOLDER")
both_ways = pytest.mark.parametrize("is_streamed", [True, False])
pytestmark = pytest.mark.sweep


@pytest.fixture
def url(gateway, server):
    server.replies = misbehaving("chat")
    return gateway()


@pytest.fixture
def book():
    def book(room: str) -> str:
        """Book a room."""
        book.rooms.append(room)
        return "booked"

    book.rooms = []
    return book


@both_ways
@pytest.mark.parametrize("kind", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
async def test_the_openai_agents_sdk(url, book, kind, is_streamed):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)  # Otherwise it sends traces to OpenAI.
    model = getattr(agents, kind)("m", openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0))
    agent = agents.Agent("clerk", model=model, tools=[agents.function_tool(book)])
    if is_streamed:
        result = agents.Runner.run_streamed(agent, "Go")
        assert [event async for event in result.stream_events()]
    else:
        result = await agents.Runner.run(agent, "Go")
    assert book.rooms == ["/data/a"]
    assert result.final_output == "Booked."


@both_ways
async def test_pydantic_ai(url, book, api, is_streamed):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "messages":
        model = AnthropicModel("m", provider=AnthropicProvider(base_url=url[:-3], api_key="none"))
    else:
        kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
        model = kind("m", provider=OpenAIProvider(base_url=url, api_key="none"))

    async def read_events(context, events):
        async for _ in events:
            pass

    result = await pydantic_ai.Agent(model, tools=[book]).run(
        "Go", event_stream_handler=read_events if is_streamed else None
    )
    assert book.rooms == ["/data/a"]
    assert result.output == "Booked."


@needs_node
def test_vercels_ai_sdk(url, api):
    script = Path(__file__).with_name("vercel.mjs").read_text("utf-8")
    printed = subprocess.check_output(
        ["node", "--input-type=module", "-", api, url], input=script, cwd=NODE_FOLDER, text=True, timeout=120
    )
    assert json.loads(printed) == {"rooms": ["/data/a"], "text": "Booked."}
