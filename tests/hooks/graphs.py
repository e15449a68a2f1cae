"""An ordinary graph, written with no thought of middleware, in each kind of state."""

import operator
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, TypedDict

from langchain_core.messages import AnyMessage, HumanMessage, SystemMessage
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import BaseModel


class DictState(TypedDict):
    question: str
    history: Annotated[list[AnyMessage], add_messages]
    turns: Annotated[int, operator.add]
    report: str


class ModelState(BaseModel):
    question: str
    history: Annotated[list[AnyMessage], add_messages] = []
    turns: Annotated[int, operator.add] = 0
    report: str = ""


@dataclass
class DataState:
    question: str
    history: Annotated[list[AnyMessage], operator.add] = field(default_factory=list)
    turns: Annotated[int, operator.add] = 0
    report: str = ""


STATES = [DictState, ModelState, DataState]


def support_graph(schema, model, tools):
    """START → prepare → chat ⇄ act, and chat → finish."""
    bound = model.bind_tools(tools)

    def read(state, key):
        assert isinstance(state, dict if schema is DictState else schema)
        return state[key] if schema is DictState else getattr(state, key)

    def chat(state):
        return {"history": [bound.invoke([SystemMessage("own prompt"), *read(state, "history")])], "turns": 1}

    graph = StateGraph(schema)
    graph.add_node("prepare", lambda state: {"history": [HumanMessage(read(state, "question"))]})
    graph.add_node("chat", chat)
    graph.add_node("act", ToolNode(tools, messages_key="history"))
    graph.add_node("finish", lambda state: {"report": read(state, "history")[-1].text})
    graph.add_edge(START, "prepare").add_edge("prepare", "chat").add_edge("act", "chat").add_edge(
        "finish", END
    )
    graph.add_conditional_edges(
        "chat", partial(tools_condition, messages_key="history"), {"tools": "act", END: "finish"}
    )
    return graph
