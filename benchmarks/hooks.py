"""The cost of an agent's round (a model call and a tool call), beside LangChain's create_agent.

The model answers at once, so what is left is the cost of the graph, its hooks and its checkpoints.
"""

import sqlite3
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

from langchain.agents import create_agent as stock_agent
from langchain.agents import middleware as stock
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import toolwire
from benchmarks.measure import Row, cpu_seconds, show
from toolwire.hooks import Trace

STOCK = "langchain create_agent"
BARE = "bare two-node graph"


@tool
def echo(text: str) -> str:
    """Give the text back."""
    return text


class Caller(BaseChatModel):
    """Calls the tool for a number of rounds, then answers."""

    rounds: int
    seconds: float = 0

    @property
    def _llm_type(self):
        return "caller"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        if self.seconds:
            time.sleep(self.seconds)
        done = (len(messages) - 1) // 2
        call = {"name": "echo", "args": {"text": f"hi {done}"}, "id": f"call_{done}"}
        calls = [call] if done < self.rounds else []
        return ChatResult(generations=[ChatGeneration(message=AIMessage("ok", tool_calls=calls))])


def ten(*, wrappers=False):
    """Ten middleware that do nothing, each before and after the model, and around both calls if asked."""
    hooks = dict.fromkeys(("before_model", "after_model"), lambda self, state, runtime: None)
    if wrappers:
        hooks |= dict.fromkeys(
            ("wrap_model_call", "wrap_tool_call"), lambda self, request, call: call(request)
        )
    return [type(f"Idle{number}", (stock.AgentMiddleware,), hooks)() for number in range(10)]


def six_of_langchains():
    return [
        stock.PIIMiddleware("email"),
        stock.SummarizationMiddleware(Caller(rounds=0), trigger=("messages", 10_000)),
        stock.ModelCallLimitMiddleware(run_limit=10_000),
        stock.ToolCallLimitMiddleware(run_limit=10_000),
        stock.ToolRetryMiddleware(),
        stock.HumanInTheLoopMiddleware({"send_email": True}),
    ]


def two_nodes(model, tools):
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    return graph.add_edge("tools", "model")


def bare_graph(model, tools, *, checkpointer, **_):
    return two_nodes(model, tools).compile(checkpointer)


def attached_graph(model, tools, *, checkpointer, middleware):
    hooks = toolwire.Hooks(middleware)
    return hooks.attach(two_nodes(model, tools), model="model", tools="tools").compile(checkpointer)


def four_node_graph(model, tools, *, checkpointer, **_):
    """The bare graph with an empty node on each side of the model: the floor of one node per phase."""
    graph = StateGraph(MessagesState)
    graph.add_sequence(
        [
            ("before", lambda state: None),
            ("model", lambda state: {"messages": [model.invoke(state["messages"])]}),
            ("after", lambda state: None),
        ]
    )
    graph.add_node("tools", ToolNode(tools))
    graph.add_edge(START, "before")
    graph.add_conditional_edges("after", tools_condition)
    graph.add_edge("tools", "before")
    return graph.compile(checkpointer)


@contextmanager
def sqlite_saver():
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(sqlite3.connect(Path(folder) / "threads.db", check_same_thread=False)) as connection,
    ):
        yield SqliteSaver(connection)


def stored_bytes(saver):
    sizes = (
        "SELECT TOTAL(LENGTH(checkpoint) + LENGTH(metadata)) FROM checkpoints",
        "SELECT TOTAL(LENGTH(value)) FROM writes",
    )
    return sum(saver.conn.execute(query).fetchone()[0] for query in sizes)


def one_run(build, rounds, saver, callbacks=(), seconds=0, **options):
    """The CPU seconds of one thread."""
    agent = build(Caller(rounds=rounds, seconds=seconds), [echo], checkpointer=saver, **options)
    config = {"configurable": {"thread_id": "1"}, "recursion_limit": 100_000, "callbacks": list(callbacks)}

    def converse():
        assert len(agent.invoke({"messages": [("user", "go")]}, config)["messages"]) == 2 * rounds + 2

    return cpu_seconds(converse)


def compare(case, *, rounds=20, sqlite=False, repeats=15, peers=None, own=toolwire.create_agent, **options):
    builders = {"toolwire": own, STOCK: stock_agent} | (peers or {})
    cpu, size = {name: [] for name in builders}, {}
    for _ in range(repeats):  # in turns, so that a busy spell of the machine hits every side
        for name, build in builders.items():
            if not sqlite:
                cpu[name].append(one_run(build, rounds, None, **options))
                continue
            with sqlite_saver() as saver:
                cpu[name].append(one_run(build, rounds, saver, **options))
                size[name] = stored_bytes(saver) / 1e6
    per_round = {name: median(times) * 1000 / rounds for name, times in cpu.items()}
    case = f"{case}, {rounds} rounds{', SQLite' * sqlite}"
    yield Row(case, "CPU ms a round", per_round.pop("toolwire"), per_round)
    if sqlite:
        yield Row(case, "MB stored", size.pop("toolwire"), size)


def traced_agent(*args, **kwargs):
    return toolwire.create_agent(*args, **kwargs).with_config(callbacks=[Trace()])


def attach_rows():
    options = {"own": attached_graph, "peers": {BARE: bare_graph}}
    yield from compare("attach, ten middleware", middleware=ten(), **options)
    yield from compare("attach, ten with wrappers too", middleware=ten(wrappers=True), **options)
    yield from compare("attach, ten middleware", sqlite=True, middleware=ten(), **options)


def run():
    bare = {BARE: bare_graph}
    others = {"bare graph with two empty nodes": four_node_graph, "toolwire, traced": traced_agent}
    return [
        *compare("no middleware", repeats=40, peers=bare),
        *compare("ten middleware", repeats=25, peers=bare | others, middleware=ten()),
        *compare("ten with wrappers too", peers=bare, middleware=ten(wrappers=True)),
        *compare("ten middleware", sqlite=True, peers=bare, middleware=ten()),
        next(compare("ten middleware, slow model", sqlite=True, repeats=5, seconds=0.11, middleware=ten())),
        *attach_rows(),
        *compare("six of LangChain's", middleware=six_of_langchains()),
        *compare("six of LangChain's", sqlite=True, middleware=six_of_langchains()),
    ]


if __name__ == "__main__":
    show(run())
