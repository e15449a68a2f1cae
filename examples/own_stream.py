"""Your own streaming call drives LangGraph's ToolNode. It needs `pip install openai`.

OPENAI_BASE_URL=http://localhost:11434/v1 OPENAI_API_KEY=none MODEL=qwen3 python examples/own_stream.py
"""

import os

from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from openai import OpenAI

from toolwire import ChatToolwire, route_tools

client = OpenAI()


def my_stream(messages, tools):
    return client.chat.completions.create(
        model=os.environ["MODEL"], messages=messages, tools=tools, stream=True
    )


@tool
def multiply(a: int, b: int) -> int:
    """Multiply two integers exactly."""
    return a * b


model = ChatToolwire.from_stream(my_stream).bind_tools([multiply])

graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([multiply]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", route_tools)
graph.add_edge("tools", "model")

state = graph.compile().invoke({"messages": [("user", "What is 1234 times 5678?")]})
print(state["messages"][-1].text)
