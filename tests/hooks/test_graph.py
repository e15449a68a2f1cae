"""Hooks in a graph of the user's own."""

import operator
import runpy
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NotRequired, TypedDict

import pytest
from langchain.agents.middleware import (
    AgentState,
    ModelCallLimitMiddleware,
    ModelFallbackMiddleware,
    before_model,
    dynamic_prompt,
)
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic import BaseModel

import toolwire
from tests.hooks.support import HELLO, echo, hand_built, idle, texts
from toolwire import Hooks, UsageError
from toolwire.hooks import HookWarning
from toolwire.testing import ScriptedModel, call


class Research(TypedDict):
    notes: NotRequired[str]
    report: NotRequired[str]


@before_model(can_jump_to=["end"])
def needs_notes(state, runtime):
    return None if state["notes"] else {"messages": [AIMessage("no notes")], "jump_to": "end"}


def research_graph(notes, model):
    hooks = Hooks([needs_notes, idle("other")], state_schema=Research)
    graph = StateGraph(hooks.state_schema)
    graph.add_node("retrieve", lambda state: {"notes": notes})
    graph.add_node("report", lambda state: {"report": state["messages"][-1].text.upper()})
    graph.add_edge(START, "retrieve")
    graph.add_edge("retrieve", hooks.add_loop(graph, model, [echo], then="report"))
    return graph.compile()


@pytest.mark.parametrize(("notes", "report"), [("some", "DONE"), ("", "NO NOTES")])
def test_the_loop_runs_between_the_users_nodes(run, notes, report):
    assert (
        run(research_graph(notes, ScriptedModel([call("echo", text="x"), "done"])), HELLO)["report"] == report
    )


def test_the_drawn_graph_has_every_route():
    edges = {(edge.source, edge.target) for edge in research_graph("", ScriptedModel()).get_graph().edges}
    assert edges == {
        ("__start__", "retrieve"),
        ("retrieve", "other.before_agent"),
        ("other.before_agent", "hooks.before_model"),
        ("hooks.before_model", "model"),
        ("hooks.before_model", "other.after_agent"),
        ("model", "other.after_model"),
        ("other.after_model", "tools"),
        ("other.after_model", "hooks.before_model"),
        ("other.after_model", "other.after_agent"),
        ("tools", "hooks.before_model"),
        ("other.after_agent", "report"),
        ("report", "__end__"),
    }


def test_tokens_stream():
    stream = research_graph("some", ScriptedModel(["one two"])).stream(HELLO, stream_mode="messages")
    assert [(m.text, where["langgraph_node"]) for m, where in stream if m.text] == [
        ("one", "model"),
        (" two", "model"),
    ]


def test_private_state_stays_out_of_input_and_output():
    agent = hand_built(ScriptedModel(["hi"]), middleware=[ModelCallLimitMiddleware(thread_limit=1)])
    result = agent.invoke(HELLO | {"thread_model_call_count": 5})
    assert list(result) == ["messages"]
    assert texts(result) == ["hello", "hi"]


def test_two_loops_in_a_graph_with_its_own_state(run):
    class Counted(AgentState):
        count: Annotated[int, operator.add]

    count = before_model(lambda state, runtime: {"count": 1}, state_schema=Counted, name="count")
    stop = before_model(
        lambda state, runtime: {"messages": f"count {state['count']}"}, state_schema=Counted, name="say"
    )
    graph = StateGraph(MessagesState)
    second = Hooks([stop]).add_loop(graph, ScriptedModel(["second"]), [echo])
    model = ScriptedModel([call("echo", text="x"), "first"])
    with pytest.raises(UsageError, match="prefix"):
        Hooks([count]).add_loop(graph, model, [echo])
    graph.add_edge(START, Hooks([count]).add_loop(graph, model, [echo], then=second, prefix="draft."))
    assert texts(run(graph.compile(), HELLO)) == ["hello", "", "x", "first", "count 2", "second"]


@pytest.mark.parametrize(
    "as_reply",
    [
        str,
        AIMessage,
        lambda text: {"role": "assistant", "content": text},
        lambda t: toolwire.parse_stream([t]),
    ],
)
def test_an_own_step_gets_the_changed_request(run, as_reply):
    def step(request):
        return as_reply(f"{request.system_prompt} with {request.tools[0].name}")

    agent = hand_built(step, [echo], middleware=[dynamic_prompt(lambda request: "be brief")])
    assert texts(run(agent, HELLO)) == ["hello", "be brief with echo"]


async def test_an_async_own_step_has_its_broken_calls_answered():
    arguments = iter(['{"text": "cut', '{"text": "whole"}'])

    async def step(request):
        if request.messages[-1].text == "whole":
            return "done"
        function = {"name": "echo", "arguments": next(arguments)}
        return {
            "role": "assistant",
            "tool_calls": [{"id": f"c{len(request.messages)}", "function": function}],
        }

    result = await hand_built(step, [echo]).ainvoke(HELLO)
    assert [m.status for m in result["messages"] if m.type == "tool"] == ["error", "success"]


def test_a_fallback_model_takes_over_from_an_own_step(run):
    def step(request):
        raise ConnectionError

    agent = hand_built(step, middleware=[ModelFallbackMiddleware(ScriptedModel(["spare"]))])
    assert texts(run(agent, HELLO)) == ["hello", "spare"]


@pytest.mark.parametrize("reply", [None, {"messages": []}, {"role": "user", "content": "x"}])
def test_an_own_step_has_to_return_a_reply(reply):
    with pytest.raises(UsageError, match="which is not a reply"):
        hand_built(lambda request: reply).invoke(HELLO)


def test_tool_options_reach_the_tool_node():
    @tool
    def fail() -> str:
        """Fail."""
        raise OSError

    hooks = Hooks()
    graph = hooks.graph()
    model = ScriptedModel([call("fail"), "done"])
    with pytest.raises(UsageError, match="messages_key"):
        hooks.add_loop(hooks.graph(), model, [fail], tool_options={"messages_key": "chat"})
    graph.add_edge(START, hooks.add_loop(graph, model, [fail], tool_options={"handle_tool_errors": "oops"}))
    assert texts(graph.compile().invoke(HELLO))[2] == "oops"


def test_structured_output_and_context():
    class City(BaseModel):
        name: str

    @dataclass
    class Context:
        user: str

    hooks = Hooks([dynamic_prompt(lambda request: request.runtime.context.user)])
    graph, model = hooks.graph(Context), ScriptedModel([call("City", name="Oslo")])
    graph.add_edge(START, hooks.add_loop(graph, model, response_format=City))
    assert graph.compile().invoke(HELLO, context=Context("ada"))["structured_response"] == City(name="Oslo")
    assert model.requests[0].messages[0]["content"] == "ada"


def test_a_state_that_middleware_cannot_use_is_named():
    class Replaced(TypedDict):
        messages: list

    class Appended(TypedDict):
        messages: Annotated[list, operator.add]

    class Model(BaseModel):
        topic: str

    with pytest.raises(UsageError, match="no reducer"):
        hand_built(ScriptedModel(), state_schema=Replaced)
    with pytest.warns(HookWarning, match="add_messages"):
        hand_built(ScriptedModel(), state_schema=Appended)
    with pytest.raises(UsageError, match="TypedDict"):
        Hooks(state_schema=Model)


def test_a_ready_tool_node_is_refused():
    with pytest.raises(UsageError, match="tool_options"):
        hand_built(ScriptedModel(), ToolNode([echo]))


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/hooks_in_a_graph.py"), run_name="__main__")
    shown = capsys.readouterr().out
    assert shown.startswith("Approving: {'order': 'A7'}\nClosed after 4 messages.\n")
    assert "ToolRetryMiddleware.wrap_tool_call  refund" in shown
