import pytest
from langgraph.checkpoint.memory import InMemorySaver

from tests.hooks.support import HELLO, THREAD, echo, texts
from toolwire import UsageError
from toolwire.middleware import Reask
from toolwire.testing import ScriptedModel, call


def wants_a_number(answer):
    return None if answer.text.isdigit() else "digits"


def test_the_model_gets_feedback(build, run):
    model = ScriptedModel(["four", "4"])
    assert texts(run(build(model, middleware=[Reask(wants_a_number)]), HELLO)) == [
        "hello",
        "four",
        "digits",
        "4",
    ]
    assert model.requests[1].messages[-1] == {"role": "user", "content": "digits"}


def test_the_bound_holds_across_tool_calls_and_starts_anew_each_turn(build):
    model = ScriptedModel(["a", call("echo", text="x"), "b", "c", "5"])
    agent = build(
        model, [echo], middleware=[Reask(wants_a_number, max_retries=1)], checkpointer=InMemorySaver()
    )
    last = agent.invoke(HELLO, THREAD)["messages"][-1]
    assert last.text == "b"
    assert last.response_metadata["failed_check"] == "digits"
    assert texts(agent.invoke(HELLO, THREAD))[-3:] == ["c", "digits", "5"]


async def test_an_async_check_and_a_fallback(build):
    async def never(answer):
        return "again"

    agent = build(ScriptedModel(["a", "b", "c"]), middleware=[Reask(never, fallback="sorry")])
    assert texts(await agent.ainvoke(HELLO)) == ["hello", "a", "again", "b", "again", "c", "sorry"]


def test_a_check_that_returns_a_bool_is_told_what_to_return(build):
    with pytest.raises(UsageError, match="the feedback or None"):
        build(ScriptedModel(["a"]), middleware=[Reask(lambda answer: False)]).invoke(HELLO)


def test_a_fallback_is_refused_where_a_failed_structured_answer_would_stand(build):
    schema = {"title": "Count", "type": "object", "properties": {}}
    agent = build(ScriptedModel(), middleware=[Reask(wants_a_number, fallback="?")], response_format=schema)
    with pytest.raises(UsageError, match="cannot stand for structured output"):
        agent.invoke(HELLO)
