"""Loops that share a graph with other loops, or with a history under another key."""

import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware, PIIMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import AnyMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.types import Command

import toolwire
from tests.hooks.support import HELLO, THREAD, echo, hand_built, idle, texts
from toolwire import Hooks, UsageError
from toolwire.testing import ScriptedModel, call


@pytest.mark.parametrize("delay", [0, 1, 2])
@pytest.mark.parametrize("approval", [[], [HumanInTheLoopMiddleware({"other": True})]])
def test_parallel_loops_that_could_act_on_each_others_reply_are_refused(run, delay, approval):
    paid = []

    def refund() -> str:
        """Pay back."""
        paid.append(1)
        return "paid"

    graph = StateGraph(MessagesState)
    first = Hooks([idle("a"), *approval]).add_loop(
        graph, ScriptedModel([call("echo", text="x"), "a"]), [echo, refund], prefix="a."
    )
    second = Hooks([HumanInTheLoopMiddleware({"refund": True})]).add_loop(
        graph, ScriptedModel([call("refund"), "b"]), [refund], prefix="b."
    )
    for number in range(delay):
        graph.add_node(f"wait{number}", lambda state: None).add_edge(f"wait{number}", second)
        second = f"wait{number}"
    graph.add_edge(START, first).add_edge(START, second)
    with pytest.raises(UsageError, match="in parallel on one history"):
        run(graph.compile(InMemorySaver()), HELLO, THREAD)
    assert paid == []


def test_parallel_loops_that_never_reread_a_reply_still_run(run):
    graph = StateGraph(MessagesState)
    for name in "ab":
        graph.add_edge(START, Hooks().add_loop(graph, ScriptedModel([name]), prefix=name))
    assert texts(run(graph.compile(), HELLO)) == ["hello", "a", "b"]


def handoff(target):
    def transfer(runtime: ToolRuntime) -> Command:
        """Hand over."""
        return Command(
            goto=target, update={"messages": [ToolMessage("over", tool_call_id=runtime.tool_call_id)]}
        )

    return transfer


@pytest.mark.parametrize("stack", [[], [idle("x"), idle("y")]])
@pytest.mark.parametrize("siblings", [[], [call("echo", text="x")]])
def test_a_tool_hands_over_to_another_loop_and_back(run, stack, siblings):
    graph, hooks = StateGraph(MessagesState), Hooks(stack)
    entry = "hooks.before_agent" if stack else "model"
    sales = ScriptedModel([[*siblings, call("transfer")], "sold"])
    support = ScriptedModel([[call("transfer"), *siblings]])
    graph.add_edge(START, hooks.add_loop(graph, sales, [echo, handoff(f"b.{entry}")], prefix="a."))
    hooks.add_loop(graph, support, [echo, handoff(f"a.{entry}")], prefix="b.")
    assert texts(run(graph.compile(), HELLO))[-1] == "sold"
    assert len(sales.requests) == 2
    assert len(support.requests) == 1
    assert len(sales.requests[1].messages) == 5 + 2 * len(siblings)


def test_a_tool_ends_the_run():
    agent = hand_built(ScriptedModel([call("transfer")]), [handoff(END)])
    assert list(agent.invoke(HELLO)) == ["messages"]


@pytest.mark.parametrize("reducer", [add_messages, operator.add])
@pytest.mark.parametrize("own_graph", [False, True])
def test_a_history_under_another_key(run, reducer, own_graph):
    class Chat(TypedDict):
        history: Annotated[list[AnyMessage], reducer]

    hooks = Hooks([PIIMiddleware("email"), HumanInTheLoopMiddleware({"echo": True})], state_schema=Chat)
    graph = StateGraph(Chat) if own_graph else hooks.graph()
    model = ScriptedModel([call("echo", text="x"), "done"])
    graph.add_edge(START, hooks.add_loop(graph, model, [echo], system_prompt="be brief"))
    agent = graph.compile(InMemorySaver())
    run(agent, {"history": [HumanMessage("a@example.com")]}, THREAD)
    result = run(agent, Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert [message.text for message in result["history"]] == ["[REDACTED_EMAIL]", "", "x", "done"]
    assert [message["content"] for message in model.requests[0].messages] == ["be brief", "[REDACTED_EMAIL]"]


def test_with_two_histories_messages_wins_and_a_doubt_is_named():
    class Two(TypedDict):
        chat: Annotated[list, add_messages]
        notes: Annotated[list, add_messages]

    def answer(given, **options):
        hooks = Hooks(state_schema=Two)
        graph = hooks.graph()
        graph.add_edge(START, hooks.add_loop(graph, ScriptedModel(["hi"]), **options))
        return {key: len(value) for key, value in graph.compile().invoke(given).items()}

    assert answer({"messages": "a", "notes": "b"}) == {"messages": 2, "notes": 1, "chat": 0}
    assert answer({"chat": "a", "notes": "b"}, messages_key="chat") == {"messages": 0, "notes": 1, "chat": 2}
    with pytest.raises(UsageError, match="messages_key"):
        answer({"chat": "a", "notes": "b"})


def test_the_graph_gets_the_settings_of_create_agent():
    stack = [PIIMiddleware("email", apply_to_output=True)]
    agent, graph = (build(ScriptedModel(), middleware=stack) for build in (toolwire.create_agent, hand_built))
    assert graph.stream_transformers == agent.stream_transformers != ()
    assert graph.config["recursion_limit"] == agent.config["recursion_limit"]
