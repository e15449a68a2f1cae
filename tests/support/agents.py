"""A hand-built tool loop around stock `ToolNode`."""

from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from toolwire import route_tools


def booking_tool(ran):
    @tool
    def book(room: str, nights: int = 1) -> str:
        """Book a room."""
        ran.append((room, nights))
        return f"booked {room}"

    return book


def graph_around(node, tools, state=MessagesState):
    graph = StateGraph(state)
    graph.add_node("model", node)
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", route_tools)
    graph.add_edge("tools", "model")
    return graph.compile()


def tool_loop(model, tools):
    bound = model.bind_tools(tools)
    return graph_around(lambda state: {"messages": [bound.invoke(state["messages"])]}, tools)
