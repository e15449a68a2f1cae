"""A user's program: the same definitions store data on release 0.1.0 and open it later."""

import httpx2
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelCallLimitMiddleware, after_model
from langgraph.graph import START
from langgraph.types import interrupt
from pydantic import BaseModel

import toolwire
from toolwire.hooks import LongThreadState, pausing
from toolwire.middleware import MessageQuota, ResponseCache, WordGuard


def refund(order: str) -> str:
    """Pay an order back."""
    return f"refunded {order}"


tools = [refund]
per_call = HumanInTheLoopMiddleware({"refund": True}, interrupt_mode="per_call")


@pausing
@after_model
def review(state, runtime):
    if state["messages"][-1].tool_calls:
        interrupt("Go on?")


def agents(model, saver):
    """Each pauses before `refund` runs."""
    stack = [WordGuard(["password"]), MessageQuota(100), ModelCallLimitMiddleware(thread_limit=100)]
    approval = HumanInTheLoopMiddleware({"refund": True})
    hooks = toolwire.Hooks([*stack, approval])
    graph = hooks.graph()
    graph.add_edge(START, hooks.add_loop(graph, model, tools, prefix="desk."))

    def agent(pauser, **options):
        return toolwire.create_agent(model, tools, middleware=[*stack, pauser], checkpointer=saver, **options)

    return {
        "agent": agent(approval),
        "unfused": agent(approval, fuse=False),
        "long": agent(approval, state_schema=LongThreadState),
        "own-hook": agent(review),
        "loop": graph.compile(saver),
    }


class Order(BaseModel):
    order: str


def cached_agents(answer, cache):
    """`answer` is the handler of a mock transport, so no request leaves the process."""

    def agent(*, scope="", response_format=None, **settings):
        settings = {"model": "m", "base_url": "http://127.0.0.1/v1", "api_key": "none", **settings}
        client = httpx2.Client(transport=httpx2.MockTransport(answer))
        return toolwire.create_agent(
            toolwire.ChatToolwire(**settings, http_client=client),
            [] if response_format else tools,
            system_prompt="Be brief.",
            response_format=response_format,
            middleware=[ResponseCache(cache, scope=scope)],
        )

    return {
        "plain": agent(),
        "scoped": agent(scope="ada"),
        "provider": agent(provider="deepseek", model="deepseek-chat", base_url=None),
        "settings": agent(temperature=0.2, max_tokens=50, extra_body={"top_k": 20}),
        "format": agent(format="hermes"),
        "structured": agent(response_format=Order),
    }
