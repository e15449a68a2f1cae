"""The two forms of an agent, and the two ways of running one."""

import asyncio
from typing import get_type_hints

from langchain.agents.middleware import AgentMiddleware, AgentState
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from typing_extensions import TypedDict

import toolwire

HELLO = {"messages": [("user", "hello")]}
THREAD = {"configurable": {"thread_id": "1"}}


@tool
def echo(text: str) -> str:
    """Give the text back."""
    return text


def hand_built(model, tools=(), *, middleware=(), checkpointer=None, system_prompt=None, **options):
    hooks = toolwire.Hooks(middleware, **options)
    graph = hooks.graph()
    graph.add_edge(START, hooks.add_loop(graph, model, tools, system_prompt=system_prompt))
    return graph.compile(checkpointer)


def attached(model, tools=(), *, middleware=(), checkpointer=None, state_schema=None, **options):
    """An ordinary graph, with the hooks attached. It declares the keys that it wants in its output."""
    bound = model.bind_tools(tools) if tools else model
    schemas = (AgentState, *(item.state_schema for item in middleware), state_schema or AgentState)
    fields = {k: v for schema in schemas for k, v in get_type_hints(schema, include_extras=True).items()}
    state = TypedDict("State", {k: v for k, v in fields.items() if "OmitFromSchema" not in repr(v)})
    graph = StateGraph(state)
    graph.add_node("model", lambda state: {"messages": [bound.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return toolwire.Hooks(middleware, **options).attach(graph, model="model", llm=model).compile(checkpointer)


def invoke(agent, *args, **kwargs):
    return agent.invoke(*args, **kwargs)


def ainvoke(agent, *args, **kwargs):
    return asyncio.run(agent.ainvoke(*args, **kwargs))


def middleware(name, **members):
    return type(name, (AgentMiddleware,), members)()


def idle(name):
    """A middleware that makes its neighbours share their nodes."""
    kinds = ("before_agent", "before_model", "after_model", "after_agent")
    return middleware(name, **dict.fromkeys(kinds, lambda self, state, runtime: None))


def texts(state):
    return [message.text for message in state["messages"]]


def broken_reply(*valid_calls, call_id="bad"):
    invalid = {"name": "echo", "args": '{"text": "cut', "id": call_id, "error": "it was cut off"}
    return AIMessage("", tool_calls=list(valid_calls), invalid_tool_calls=[invalid])
