"""`toolwire demo`: a hand-built graph with LangGraph's own `ToolNode`, on a small shop's database."""

import asyncio
import sqlite3
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from langchain.agents.middleware import ToolRetryMiddleware, before_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime

from toolwire.cli.options import ModelChoice
from toolwire.cli.terminal import as_json, console
from toolwire.cli.transcript import Transcript
from toolwire.core.errors import ToolwireError
from toolwire.hooks import Hooks, Trace
from toolwire.langchain.routing import route_tools
from toolwire.middleware import WordGuard

# The demo's database and tools. The connection reaches them by `ToolRuntime`, unseen by the model.

_ROWS = """
CREATE TABLE products (name TEXT PRIMARY KEY, price_euros INTEGER, in_stock INTEGER);
INSERT INTO products VALUES ('kettle', 34, 57), ('lamp', 49, 8), ('tent', 215, 13), ('backpack', 72, 96);
CREATE TABLE orders (number INTEGER PRIMARY KEY, product TEXT, quantity INTEGER, city TEXT, status TEXT);
INSERT INTO orders VALUES
    (1041, 'kettle', 2, 'Porto', 'delivered'),
    (1042, 'tent', 1, 'Tallinn', 'shipped'),
    (1043, 'lamp', 6, 'Chengdu', 'cancelled'),
    (1044, 'backpack', 3, 'Nairobi', 'packed'),
    (1045, 'lamp', 4, 'Osaka', 'shipped');
"""


@dataclass
class Shop:
    database: sqlite3.Connection

    @classmethod
    def open(cls) -> "Shop":
        # Tools run in threads, which must not share cached statements.
        database = sqlite3.connect(":memory:", check_same_thread=False, cached_statements=0)
        database.row_factory = sqlite3.Row
        database.executescript(_ROWS)
        return cls(database)

    def find(self, query: str, value: object) -> dict[str, Any] | None:
        row = self.database.execute(query, (value,)).fetchone()
        return dict(row) if row else None


@tool
def get_order(number: int, runtime: ToolRuntime[Shop]) -> dict[str, Any] | str:
    """Look up an order by its number: product, quantity, city and status."""
    return (
        runtime.context.find("SELECT * FROM orders WHERE number = ?", number)
        or f"There is no order {number}."
    )


@tool
def get_product(name: str, runtime: ToolRuntime[Shop]) -> dict[str, Any] | str:
    """Look up a product by its name: price and how many are in stock."""
    found = runtime.context.find("SELECT * FROM products WHERE instr(lower(?), name)", name)
    return found or f"There is no product {name!r}."


TOOLS = [get_order, get_product]


# The graph and the command.

_MOST_REPEATS = 3
_MOST_ROUNDS = 12


def plain_graph(model: BaseChatModel) -> Any:
    with_tools = model.bind_tools(TOOLS)

    async def ask(state: MessagesState) -> dict[str, Any]:
        _stop_if_looping(state["messages"])
        return {"messages": [await with_tools.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState, context_schema=Shop)
    graph.add_node("model", ask)
    graph.add_node("tools", ToolNode(TOOLS))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", route_tools)
    graph.add_edge("tools", "model")
    return graph.compile()


def hooked_graph(model: BaseChatModel) -> Any:
    @before_model
    def stop_repeats(state: Any, runtime: Any) -> None:
        _stop_if_looping(state["messages"])

    hooks = Hooks([WordGuard(["password"]), stop_repeats, ToolRetryMiddleware(max_retries=2)])
    graph = hooks.graph(Shop)
    graph.add_edge(START, hooks.add_loop(graph, model, TOOLS))
    return graph.compile()


def run_demo(question: str, choice: ModelChoice, *, trace: bool) -> None:
    transcript = Transcript(console())
    model = choice.build(on_progress=transcript.show_progress)
    graph = (hooked_graph if trace else plain_graph)(model)
    hook_runs = Trace()
    transcript.line("model", model.model)
    transcript.line("question", question)
    shop = Shop.open()
    with closing(shop.database), asyncio.Runner() as runner:
        asked = {"messages": [("user", question)]}
        runner.run(transcript.follow(graph, asked, {"callbacks": [hook_runs]}, context=shop))
    if trace:
        transcript.console.print(hook_runs)


def _stop_if_looping(messages: Sequence[BaseMessage]) -> None:
    replies = [message for message in messages if isinstance(message, AIMessage)]
    calls = Counter(
        made
        for reply in replies
        for made in {f"{call['name']} {as_json(call['args'])}" for call in reply.tool_calls}
    )
    advice = "Ask in other words, or give --model a stronger model."
    for call, times in calls.items():
        if times >= _MOST_REPEATS:
            raise ToolwireError(f"Stopped: the model called {call} {times} times without answering. {advice}")
    if len(replies) >= _MOST_ROUNDS:
        raise ToolwireError(
            f"Stopped: the model called tools for {len(replies)} rounds without answering. {advice}"
        )
