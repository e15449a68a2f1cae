from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

import toolwire
from toolwire.testing import ScriptedModel, call

payments = {}


def refund(order: str, runtime: ToolRuntime) -> str:
    """Pay an order back."""
    payments.setdefault(runtime.tool_call_id, order)  # a repeat of this call pays nothing more
    return f"Refunded {order}."


def serve(model, given):
    with SqliteSaver.from_conn_string("threads.db") as saver:
        approval = HumanInTheLoopMiddleware({"refund": True})
        agent = toolwire.create_agent(model, [refund], middleware=[approval], checkpointer=saver)
        return agent.invoke(given, {"configurable": {"thread_id": "ticket-1"}}, durability="sync")


paused = serve(ScriptedModel([call("refund", order="A7")]), {"messages": "Refund A7."})
assert paused["__interrupt__"] and not payments

serve(ScriptedModel(["Done."]), Command(resume={"decisions": [{"type": "approve"}]}))
assert list(payments.values()) == ["A7"]
