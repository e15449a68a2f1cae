"""On how many of the strict servers of the tests a tool loop gets to its answer."""

import asyncio

import openai
from langchain_openai import ChatOpenAI

from benchmarks.measure import Row, show
from tests.support.agents import booking_tool, tool_loop
from tests.support.mcp_tools import survives_mcp_tools
from tests.support.strict import RULES, StrictServer
from toolwire import ChatToolwire, ToolwireError

LOOP = asyncio.new_event_loop()  # ChatOpenAI keeps its async client from one model to the next.


def five_rounds(model):
    ran = []
    state = tool_loop(model, [booking_tool(ran)]).invoke({"messages": [("system", "Rule"), "Go"]})
    return len(set(ran)) == 10 and state["messages"][-1].text == "Finished."


def survives(loop, provider, kind):
    with StrictServer(provider, refuse_silent=False) as server:
        own = {"provider": provider, "api": "chat"} if kind is ChatToolwire else {}
        try:
            return loop(
                kind(model="m", base_url=server.url, api_key="k", streaming=True, max_retries=0, **own)
            )
        except (openai.BadRequestError, ToolwireError):
            return False


def case(name, loop):
    own, peer = (
        sum(survives(loop, provider, kind) for provider in RULES) for kind in (ChatToolwire, ChatOpenAI)
    )
    return Row(name, f"survived, of {len(RULES)}", own, {"ChatOpenAI": peer})


def run():
    return [
        case("five rounds with reasoning and parallel calls", five_rounds),
        case("a loop with real MCP tools", lambda model: LOOP.run_until_complete(survives_mcp_tools(model))),
    ]


if __name__ == "__main__":
    show(run())
