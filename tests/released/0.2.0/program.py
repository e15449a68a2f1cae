"""An agent whose threads hold each kind of write that format 2 has. It uses only public names of 0.2.0."""

from langchain.agents.middleware import HumanInTheLoopMiddleware, before_model
from langchain_core.messages import RemoveMessage
from langgraph.types import Overwrite

from toolwire import create_agent
from toolwire.testing import ScriptedModel


@before_model
def tidy(state, runtime):
    messages = state["messages"]
    if messages[-1].text == "forget":
        return {"messages": [RemoveMessage(id=message.id) for message in messages[:2]]}
    if messages[-1].text == "secret":
        return {"messages": [messages[-1].model_copy(update={"content": "***"})]}
    if messages[-1].text == "start over":
        return {"messages": Overwrite(messages[-1:])}
    return None


def agent(saver, replies, on_pay=print, mode="batched", **options):
    def look(number: int) -> str:
        """Look something up."""
        return f"saw {number}"

    def pay() -> str:
        """Pay."""
        on_pay("paid")
        return "paid"

    middleware = [tidy, HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)]
    return create_agent(
        ScriptedModel(replies), [look, pay], middleware=middleware, checkpointer=saver, **options
    )
