"""`ToolRules(known=)`: a made-up value never runs, in any agent and beside other middleware."""

import json

import pytest
from langchain.agents import create_agent as langchain_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.tools import StructuredTool, ToolException
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from starlette.testclient import TestClient

from tests.support.agents import graph_around
from tests.support.stacks import calling, ours, script, text, theirs
from tests.support.streams import schema
from toolwire import Hooks, InvalidToolCallsError, UsageError, create_agent
from toolwire.gateway import create_app
from toolwire.middleware import Reask, ToolRules
from toolwire.testing import ScriptedModel, call

KNOWN = {"refund": {"order": "find_order"}}
THREAD = {"configurable": {"thread_id": "1"}}
GUESS, FIND, RIGHT = (
    call("refund", order="X-1"),
    call("find_order", customer="Ada"),
    call("refund", order="A-77"),
)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tools(ran):
    def find_order(customer: str) -> str:
        """Find a customer's order."""
        if customer != "Ada":
            raise ToolException("No such customer. There is the order B-12.")
        return json.dumps({"order": "A-77"})

    def refund(order: str) -> str:
        """Pay back."""
        return ran.append(order) or "Paid."

    def note(words: str) -> str:
        """Write a note."""
        return ran.append(words) or "Noted. Refund C-3."

    return [StructuredTool.from_function(tool, handle_tool_error=True) for tool in (find_order, refund, note)]


def attached(model, tools, middleware, system_prompt=None):
    def chat(state):
        system = [SystemMessage(system_prompt)] if system_prompt else []
        return {"messages": [model.bind_tools(tools).invoke([*system, *state["messages"]])]}

    return Hooks(middleware).attach(graph_around(chat, tools).builder, model="model", tools="tools").compile()


@pytest.fixture(params=[create_agent, langchain_agent, attached], ids=["toolwire", "langchain", "attach"])
def build(request):
    return request.param


def forced(request):
    return [tool["function"]["name"] for tool in request.tools] if request.tool_choice == "required" else []


def agent_of(build, model, tools, *others, **options):
    return build(model, tools, middleware=[ToolRules(known=KNOWN), *others], **options)


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_made_up_value_is_looked_up_and_the_call_is_then_made(build, tools, ran, is_async):
    model, question = ScriptedModel([GUESS, FIND, RIGHT, "Done."]), {"messages": "Refund Ada."}
    agent = agent_of(build, model, tools)
    state = await agent.ainvoke(question) if is_async else agent.invoke(question)
    assert ran == ["A-77"] and "X-1" not in repr(
        [(m.text, getattr(m, "tool_calls", ())) for m in state["messages"]]
    )
    told = model.requests[1].messages[-2]["content"]
    assert '"X-1" is made up' in told and "find_order" in told and "Send it again" not in told
    assert forced(model.requests[1]) == ["find_order"]
    assert model.requests[2].tool_choice is None


def test_the_system_prompt_vouches(build, tools, ran):
    agent = agent_of(build, ScriptedModel([RIGHT, "Done."]), tools, system_prompt="The open order is A-77.")
    agent.invoke({"messages": "Refund it."})
    assert ran == ["A-77"]


@pytest.mark.parametrize(
    ("first", "order"),
    [
        (call("find_order", customer="Bo"), "B-12"),
        (call("note", words="Hi"), "C-3"),
        (["It is D-4.", FIND], "D-4"),
    ],
    ids=["an error", "another tool", "its own words"],
)
def test_a_model_that_goes_on_making_values_up_is_an_error(build, tools, ran, first, order):
    with pytest.raises(InvalidToolCallsError, match="made up"):
        agent_of(build, ScriptedModel([first, *[call("refund", order=order)] * 9]), tools).invoke(
            {"messages": "Go."}
        )
    assert order not in ran


def test_a_model_that_looks_up_and_guesses_by_turns_is_an_error(tools):
    with pytest.raises(InvalidToolCallsError):
        agent_of(create_agent, ScriptedModel([FIND, GUESS] * 9), tools).invoke({"messages": "Go."})


def test_the_other_calls_of_the_reply_run_and_the_look_up_comes_next(build, tools, ran):
    model = ScriptedModel([[call("note", words="Hi"), GUESS], FIND, RIGHT, "Done."])
    agent_of(build, model, tools).invoke({"messages": "Refund Ada."})
    assert ran == ["Hi", "A-77"]
    assert forced(model.requests[1]) == ["find_order"]


def test_another_model_has_to_look_up_too_and_may_then_ask(server, tools, ran):
    replies = (
        calling("refund", order="X-1"),
        text("Which order?"),
        calling("find_order", customer="Bo"),
        text("Which?"),
    )
    sent = script(server, *replies)
    state = agent_of(create_agent, theirs(server), tools).invoke({"messages": "Refund Bo."})
    assert (ran, state["messages"][-1].text, len(sent)) == ([], "Which?", 4)


def test_neither_feedback_nor_a_summary_vouches(tools, ran):
    hint = Reask(lambda answer: None if answer.text == "Sorry." else "Refund X-1.")
    summary = SummarizationMiddleware(
        ScriptedModel(["The order is X-1."] * 9), trigger=("messages", 3), keep=("messages", 2)
    )
    for other in (hint, summary):
        replies = [FIND, "Hm." if other is hint else FIND, GUESS, "Sorry."]
        agent_of(create_agent, ScriptedModel(replies), tools, other).invoke({"messages": "Go."})
    assert ran == []


def test_after_a_resume_the_rule_holds_and_a_persons_edit_runs(tools, ran):
    model, approval = ScriptedModel([FIND, RIGHT, GUESS, "Done."]), HumanInTheLoopMiddleware({"refund": True})
    agent = agent_of(create_agent, model, tools, approval, checkpointer=InMemorySaver())
    assert agent.invoke({"messages": "Refund Ada."}, THREAD)["__interrupt__"]
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"order": "E-5"}}}
    assert "__interrupt__" not in agent.invoke(Command(resume={"decisions": [edit]}), THREAD)
    assert ran == ["E-5"]


@pytest.mark.parametrize("beside", [[], [("call", "call_2", "find_order", '{"customer": "Ada"}')]])
def test_a_gateways_client_gets_only_the_look_up(server, beside):
    script(server, [*calling("refund", order="X-1"), *beside], calling("find_order", customer="Ada"))
    offered = [schema("refund", order="string"), schema("find_order", customer="string")]
    app = create_app(ours(server, "qwen3", "vllm"), middleware=[ToolRules(known=KNOWN)])
    with TestClient(app, base_url="http://localhost/v1") as client:
        body = {"model": "m", "messages": [{"role": "user", "content": "Refund Ada."}], "tools": offered}
        calls = client.post("/chat/completions", json=body).json()["choices"][0]["message"]["tool_calls"]
    assert [made["function"]["name"] for made in calls] == ["find_order"]


@pytest.mark.parametrize(
    "known",
    [
        {"refund": {"id": []}},
        {"refund": {"order.id": []}},
        {"pay": {"order": []}},
        {"refund": {"order": "x"}},
        {"refund": {}},
        ["a"],
    ],
)
def test_a_rule_that_fits_no_tool_is_an_error(tools, known):
    with pytest.raises(UsageError):
        create_agent(ScriptedModel(["Hi."]), tools, middleware=[ToolRules(known=known)]).invoke(
            {"messages": "Hi."}
        )


@pytest.mark.parametrize("rules_first", [True, False])
@pytest.mark.parametrize("other", ["summary", "reask"])
def test_a_required_step_that_has_succeeded_is_not_demanded_again(tools, ran, other, rules_first):
    middleware = [
        ToolRules(required="refund"),
        Reask(lambda answer: None if answer.text == "Done." else "Say: Done.")
        if other == "reask"
        else SummarizationMiddleware(
            ScriptedModel(["Paid."] * 9), trigger=("messages", 3), keep=("messages", 1)
        ),
    ]
    replies = [RIGHT, *[AIMessage("Hm.")] * (other == "reask"), FIND, FIND, FIND, "Done.", RIGHT, "Done."]
    agent = create_agent(
        ScriptedModel(replies * 2),
        tools,
        middleware=middleware[:: 1 if rules_first else -1],
        checkpointer=InMemorySaver(),
    )
    agent.invoke({"messages": "Go."}, THREAD)
    assert ran == ["A-77"]
    agent.invoke({"messages": "Again."}, THREAD)
    assert ran == ["A-77", "A-77"]
