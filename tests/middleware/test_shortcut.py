import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from tests.hooks.support import HELLO, THREAD, echo, texts
from toolwire import UsageError
from toolwire.middleware import Reask, Shortcut
from toolwire.testing import ScriptedModel

SAY = {"messages": [{"role": "user", "content": [{"type": "text", "text": "/say hi "}]}]}
RULE = r"/say (?P<text>.+)"


def test_the_tool_runs_before_the_model_is_asked(build, run):
    model = ScriptedModel(["it said hi", "plain"])
    agent = build(model, [echo], middleware=[Shortcut(RULE, "echo")])
    assert texts(run(agent, SAY))[1:] == ["", "hi", "it said hi"]
    assert texts(run(agent, HELLO)) == ["hello", "plain"]


@pytest.mark.parametrize(("decision", "answer"), [("approve", "hi"), ("reject", "as you wish")])
def test_a_direct_shortcut_goes_through_approval(build, run, decision, answer):
    stack = [Shortcut(RULE, echo, direct=True), HumanInTheLoopMiddleware({"echo": True})]
    agent = build(ScriptedModel(["as you wish"]), [echo], middleware=stack, checkpointer=InMemorySaver())
    assert "__interrupt__" in run(agent, SAY, THREAD)
    assert texts(run(agent, Command(resume={"decisions": [{"type": decision}]}), THREAD))[-1] == answer


async def test_a_rule_can_be_a_function(build):
    async def shout(text):
        return {"text": text.upper()}

    agent = build(ScriptedModel(), [echo], middleware=[Shortcut(shout, echo, direct=True)])
    assert texts(await agent.ainvoke(HELLO))[-1] == "HELLO"
    with pytest.raises(UsageError, match="ainvoke"):
        agent.invoke(HELLO)


def test_feedback_is_not_taken_for_the_users_text(build):
    stack = [Reask(lambda answer: "/say hi" if answer.text == "bad" else None), Shortcut(RULE, echo)]
    agent = build(ScriptedModel(["bad", "good"]), [echo], middleware=stack)
    assert texts(agent.invoke(HELLO)) == ["hello", "bad", "/say hi", "good"]


def test_a_tool_that_is_not_on_offer_is_not_called(build):
    agent = build(ScriptedModel(["plain"]), [echo], middleware=[Shortcut(RULE, "ecko")])
    with pytest.warns(UserWarning, match="'ecko' is not among"):
        assert texts(agent.invoke(SAY))[1:] == ["plain"]


def test_a_bad_rule_is_named(build):
    with pytest.raises(UsageError, match="not a valid pattern"):
        Shortcut("(", echo)
    with pytest.raises(UsageError, match="a dict or None"):
        build(ScriptedModel(), [echo], middleware=[Shortcut(str.upper, echo)]).invoke(HELLO)


def test_the_note_on_an_edited_call_is_not_given_as_the_answer(build, run):
    stack = [Shortcut(RULE, echo, direct=True), HumanInTheLoopMiddleware({"echo": True})]
    agent = build(ScriptedModel(["it said ho"]), [echo], middleware=stack, checkpointer=InMemorySaver())
    run(agent, SAY, THREAD)
    edit = {"type": "edit", "edited_action": {"name": "echo", "args": {"text": "ho"}}}
    assert texts(run(agent, Command(resume={"decisions": [edit]}), THREAD))[-1] == "it said ho"
