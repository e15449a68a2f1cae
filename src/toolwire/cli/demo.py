"""`toolwire demo`: a hand-built graph with LangGraph's own `ToolNode`."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from langchain.agents.middleware import ToolRetryMiddleware, before_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from toolwire.cli.options import ModelChoice
from toolwire.cli.shop import TOOLS, Shop
from toolwire.cli.terminal import as_json, console
from toolwire.cli.transcript import Transcript
from toolwire.core.errors import ToolwireError
from toolwire.hooks import Hooks, Trace
from toolwire.langchain.routing import route_tools
from toolwire.middleware import WordGuard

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
