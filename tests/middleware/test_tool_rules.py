"""`ToolRules`: no reply gets a call past a rule, and no run ends before the rules let it."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent as langchain_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool, ToolException
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel
from starlette.testclient import TestClient

from tests.support.agents import tool_loop
from tests.support.protocols import bodies
from tests.support.streams import delta, mock_model, part, schema, text_reply
from toolwire import Hooks, InvalidToolCallsError, UsageError, create_agent
from toolwire.gateway import create_app
from toolwire.middleware import ToolRules

NAMES = ["find", "check", "pay", "close"]
GO, THREAD = {"messages": ["Go"]}, {"configurable": {"thread_id": "1"}}


def tools(ran, failing=(), **fields):
    def tool(name):
        def run():
            if name in failing:
                raise ToolException("It is down.")
            ran.append(name)
            return f"did {name}"

        return StructuredTool.from_function(
            run, name=name, description=name, handle_tool_error=True, **fields.get(name, {})
        )

    return list(map(tool, NAMES))


def scripted(*script, requests=None):
    """Each reply is the names that it calls, with spaces between them, or "" for an answer."""

    def reply(at, names):
        calls = [part(n, f"c{at}-{n}", name, "{}") for n, name in enumerate(names.split())]
        return [*calls, delta("tool_calls")] if calls else text_reply("Done.")

    return mock_model(*(reply(*each) for each in enumerate(script)), requests=requests, provider="vllm")


def attached(model, offered, middleware):
    return Hooks(middleware).attach(tool_loop(model, offered).builder, model="model", tools="tools").compile()


@pytest.fixture(params=[create_agent, langchain_agent, attached], ids=["toolwire", "langchain", "attach"])
def build(request):
    return request.param


async def test_a_call_waits_for_its_prerequisites_which_are_forced_in_order(build):
    ran, requests = [], []
    rules = ToolRules(after={"pay": ["check"], "check": "find"})
    model = scripted("pay", "find", "pay", "check", "pay", "", requests=requests)
    await build(model, tools(ran), middleware=[rules]).ainvoke(GO)
    assert ran == ["find", "check", "pay"]
    forced = [body.get("tool_choice", {}).get("function", {}).get("name") for body in bodies(requests)]
    assert forced == [None, "find", None, "check", None, None]
    assert "only after check has succeeded" in bodies(requests)[1]["messages"][-2]["content"]


def test_words_do_not_end_a_run_that_has_a_final_tool(build):
    ran = []
    rules = ToolRules(required=["find"], final=["close", "pay"])
    state = build(scripted("", "find", "", "close", "pay"), tools(ran), middleware=[rules]).invoke(GO)
    assert ran == ["find", "close"]
    assert [message.text for message in state["messages"]] == ["Go", "", "did find", "", "did close"]
    assert state["messages"][1].response_metadata["asked_again"][0]["cause"] == "broken_rule"


def test_a_step_that_keeps_failing_ends_in_an_error(build):
    model = scripted(*["", "find"] * 9)
    with pytest.raises(InvalidToolCallsError, match="find"):
        build(model, tools([], failing=["find"]), middleware=[ToolRules(required="find")]).invoke(GO)


@pytest.mark.parametrize("reply", ["", "pay", "check pay"])
def test_a_model_that_will_not_comply_ends_in_an_error(build, reply):
    requests, rules = [], ToolRules(required=["find"], after={"pay": ["find"]})
    with pytest.raises(InvalidToolCallsError, match="find"):
        build(scripted(*[reply] * 20, requests=requests), tools([]), middleware=[rules]).invoke(GO)
    assert len(requests) <= 6


def test_any_call_that_keeps_the_rules_is_taken_in_place_of_the_one_that_was_asked_for(build):
    ran = []
    build(
        scripted("", "check", "find", ""), tools(ran), middleware=[ToolRules(required=["find", "check"])]
    ).invoke(GO)
    assert ran == ["check", "find"]


def test_other_calls_do_not_put_off_a_required_step_for_ever(build):
    requests = []
    with pytest.raises(InvalidToolCallsError, match="find"):
        build(
            scripted(*["", "check"] * 20, requests=requests),
            tools([]),
            middleware=[ToolRules(required="find")],
        ).invoke(GO)
    assert len(requests) == 9


def test_a_step_counts_only_in_its_own_turn():
    ran, rules = [], ToolRules(after={"pay": ["find"]})
    model = scripted("find", "", "pay", "find", "pay", "")
    agent = create_agent(model, tools(ran), middleware=[rules], checkpointer=InMemorySaver())
    agent.invoke(GO, THREAD)
    agent.invoke(GO, THREAD)
    assert ran == ["find", "find", "pay"]


@pytest.mark.parametrize("order", [1, -1])
def test_only_a_call_that_keeps_the_rules_is_shown_and_it_runs_after_a_resume(order):
    ran, stack = [], [ToolRules(after={"pay": ["find"]}), HumanInTheLoopMiddleware({"pay": True})][::order]
    agent = create_agent(
        scripted("pay find", "pay", ""), tools(ran), middleware=stack, checkpointer=InMemorySaver()
    )
    assert agent.invoke(GO, THREAD)["__interrupt__"]
    assert ran == ["find"]
    agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert ran == ["find", "pay"]


def test_an_edit_does_not_get_past_a_rule():
    ran, stack = [], [HumanInTheLoopMiddleware({"check": True}), ToolRules(after={"pay": ["find"]})]
    agent = langchain_agent(scripted("check", ""), tools(ran), middleware=stack, checkpointer=InMemorySaver())
    agent.invoke(GO, THREAD)
    agent.invoke(
        Command(resume={"decisions": [{"type": "edit", "edited_action": {"name": "pay", "args": {}}}]}),
        THREAD,
    )
    assert ran == []


def test_a_tool_that_returns_directly_waits_for_the_required_steps():
    ran = []
    offered = tools(ran, close={"return_direct": True})
    create_agent(scripted("close", "find", "close"), offered, middleware=[ToolRules(required="find")]).invoke(
        GO
    )
    assert ran == ["find", "close"]


def test_structured_output_waits_for_the_required_steps():
    class Report(BaseModel):
        """The end."""

    ran, model = [], scripted("Report", "find", "Report")
    agent = create_agent(
        model, tools(ran), middleware=[ToolRules(required="find")], response_format=ToolStrategy(Report)
    )
    assert agent.invoke(GO)["structured_response"] == Report()
    assert ran == ["find"]


def test_behind_the_gateway_the_client_gets_only_calls_that_keep_the_rules():
    rules = ToolRules(after={"close": ["find"]}, final="close")
    messages, offered = [{"role": "user", "content": "Go"}], list(map(schema, NAMES))
    app = create_app(scripted("close", "find", "close", "pay"), middleware=[rules])
    with TestClient(app, base_url="http://localhost/v1") as client:
        for _ in range(3):
            response = client.post("/chat/completions", json={"messages": messages, "tools": offered})
            messages.append(reply := response.raise_for_status().json()["choices"][0]["message"])
            for call in reply.get("tool_calls") or ():
                messages.append(
                    {"role": "tool", "tool_call_id": call["id"], "content": call["function"]["name"]}
                )
    assert [message["content"] for message in messages if message["role"] == "tool"] == ["find", "close"]
    assert messages[-1]["content"] == "close"


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"after": {"pay": ["pay"]}}, "pay after pay"),
        ({"after": {"pay": ["find"], "find": ["check"], "check": ["pay"]}}, "cannot be met"),
        ({"after": {"pay": ["close"]}, "final": "close"}, "ends the run"),
        ({"required": ["pay", "close"], "final": ["pay", "close"]}, "cannot be met"),
        ({"after": ["pay"]}, "takes a dict"),
        ({"required": [print]}, "names of tools"),
    ],
)
def test_rules_that_cannot_be_met_are_refused(rules, words):
    with pytest.raises(UsageError, match=words):
        ToolRules(**rules)


def test_a_name_that_is_no_tool_is_refused_before_the_model_is_asked(build):
    requests = []
    with pytest.raises(UsageError, match="'fnid'"):
        build(scripted("", requests=requests), tools([]), middleware=[ToolRules(required=["fnid"])]).invoke(
            GO
        )
    assert requests == []


CALLS = st.lists(st.sampled_from(NAMES), max_size=3).map(" ".join)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(CALLS, max_size=10),
    st.sets(st.sampled_from(NAMES), max_size=1),
    st.sampled_from([create_agent, langchain_agent]),
)
def test_no_script_gets_a_call_past_a_rule(script, failing, build):
    ran, state = [], None
    rules = ToolRules(required=["check"], after={"pay": ["find", "check"]}, final="close")
    with suppress(InvalidToolCallsError):
        state = build(scripted(*script, ""), tools(ran, failing), middleware=[rules]).invoke(GO)
    for at, name in enumerate(ran):
        assert {"pay": {"find", "check"}, "close": {"check"}}.get(name, set()) <= set(ran[:at])
    if state:
        last = next(message for message in reversed(state["messages"]) if isinstance(message, AIMessage))
        assert "close" in [call["name"] for call in last.tool_calls]
