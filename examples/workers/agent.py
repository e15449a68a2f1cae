"""One agent definition for any number of workers, or for LangGraph's own server.

Set AGENT_PROVIDER and AGENT_MODEL to use a real model. Without them a stand-in answers.
"""

import json
import os
from dataclasses import dataclass

from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime

import toolwire
from toolwire.middleware import MessageQuota, ResponseCache, WordGuard


@dataclass
class Context:
    user: str = "guest"


def refund(order: str, runtime: ToolRuntime[Context]) -> str:
    """Pay an order back."""
    # If a worker dies in here, the call needs a new approval. It keeps its id, which a real tool gives to
    # the payment service as the idempotency key.
    return f"Refunded {order} to {runtime.context.user}, receipt {runtime.tool_call_id}."


def stand_in(messages, tools):
    last = messages[-1]
    if last["role"] == "tool":
        yield last["content"]
    elif last["content"].startswith("refund "):
        function = {"name": "refund", "arguments": json.dumps({"order": last["content"].split()[-1]})}
        delta = {"tool_calls": [{"index": 0, "function": function}]}
        yield {"choices": [{"delta": delta, "finish_reason": "tool_calls"}]}
    else:
        yield "Say 'refund ORDER'."


def choose_model():
    if "AGENT_MODEL" in os.environ:
        return toolwire.ChatToolwire(
            model=os.environ["AGENT_MODEL"], provider=os.environ.get("AGENT_PROVIDER")
        )
    return toolwire.ChatToolwire.from_stream(stand_in)


def build(checkpointer=None, cache=None):
    middleware = [WordGuard(["password"]), MessageQuota(200), HumanInTheLoopMiddleware({"refund": True})]
    if cache is not None:
        middleware.append(ResponseCache(cache, ttl=3600, scope=lambda request: request.runtime.context.user))
    return toolwire.create_agent(
        choose_model(), [refund], middleware=middleware, context_schema=Context, checkpointer=checkpointer
    )


graph = build()  # for langgraph.json: the server brings its own checkpointer
