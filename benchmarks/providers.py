"""On how many of the strict servers of the tests a five-round tool loop gets to its answer."""

import openai
from langchain_openai import ChatOpenAI

from benchmarks.measure import Row, show
from tests.support.agents import booking_tool, tool_loop
from tests.support.strict import RULES, StrictServer
from toolwire import ChatToolwire, ToolwireError


def survives(provider, kind):
    ran = []
    with StrictServer(provider, refuse_silent=False) as server:
        own = {"provider": provider} if kind is ChatToolwire else {}
        model = kind(model="m", base_url=server.url, api_key="k", streaming=True, max_retries=0, **own)
        try:
            state = tool_loop(model, [booking_tool(ran)]).invoke({"messages": [("system", "Rule"), "Go"]})
        except (openai.BadRequestError, ToolwireError):
            return False
    return len(set(ran)) == 10 and state["messages"][-1].text == "Finished."


def run():
    own, peer = (sum(survives(provider, kind) for provider in RULES) for kind in (ChatToolwire, ChatOpenAI))
    return [
        Row("a five-round loop on strict servers", f"survived, of {len(RULES)}", own, {"ChatOpenAI": peer})
    ]


if __name__ == "__main__":
    show(run())
