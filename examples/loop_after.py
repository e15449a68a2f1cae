"""loop_before.py on ToolNode. The request stays your own; toolwire converts on both sides of it.

It needs `pip install openai`.
"""

import os

from langchain_core.tools import tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from openai import OpenAI

from toolwire import parse_stream, route_tools, to_openai

client = OpenAI()


@tool
def multiply(a: int, b: int) -> int:
    """Multiply two integers exactly."""
    return a * b


TOOLS = [convert_to_openai_tool(multiply)]


def ask(state):
    messages = to_openai(state["messages"])
    stream = client.chat.completions.create(
        model=os.environ["MODEL"], messages=messages, tools=TOOLS, stream=True
    )
    return {"messages": [parse_stream(stream, TOOLS).to_message()]}


graph = StateGraph(MessagesState)
graph.add_node("model", ask)
graph.add_node("tools", ToolNode([multiply]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", route_tools)
graph.add_edge("tools", "model")

state = graph.compile().invoke({"messages": [("user", "What is 1234 times 5678?")]})
print(state["messages"][-1].text)
