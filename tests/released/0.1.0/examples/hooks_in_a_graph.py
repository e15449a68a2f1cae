"""A guard, a retry and human approval around the agent loop of a hand-built graph. Runs offline."""

from typing import NotRequired, TypedDict

from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware, dynamic_prompt
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START
from langgraph.types import Command
from rich.console import Console

import toolwire
from toolwire.hooks import Trace
from toolwire.middleware import WordGuard
from toolwire.testing import ScriptedModel, call


class Ticket(TypedDict):
    policy: NotRequired[str]
    report: NotRequired[str]


def refund(order: str) -> str:
    """Pay an order back."""
    return f"Order {order} is refunded."


@dynamic_prompt
def with_policy(request):
    return f"Follow this policy: {request.state['policy']}"


hooks = toolwire.Hooks(
    [WordGuard(["password"]), with_policy, HumanInTheLoopMiddleware({"refund": True}), ToolRetryMiddleware()],
    state_schema=Ticket,
)
model = ScriptedModel([call("refund", order="A7"), "You will have your money in three days."])

graph = hooks.graph()
graph.add_node("retrieve", lambda state: {"policy": "Refund anything that arrived broken."})
graph.add_node("report", lambda state: {"report": f"Closed after {len(state['messages'])} messages."})
graph.add_edge(START, "retrieve")
graph.add_edge("retrieve", hooks.add_loop(graph, model, [refund], then="report"))
app = graph.compile(InMemorySaver())

if __name__ == "__main__":
    trace = Trace()
    config = {"configurable": {"thread_id": "ticket-1"}, "callbacks": [trace]}
    paused = app.invoke({"messages": "Order A7 arrived broken."}, config)
    print("Approving:", paused["__interrupt__"][0].value["action_requests"][0]["args"])
    print(app.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config)["report"])
    Console().print(trace)
