from itertools import count, cycle, islice

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from tests.hooks.support import HELLO, THREAD, attached, echo, hand_built, texts
from toolwire import UsageError, create_agent
from toolwire.middleware import LoopGuard, ResultLimit, ToolLoopError
from toolwire.testing import ScriptedModel, call


def noted(model):
    return ["[Note:" in str(request.messages[-1]) for request in model.requests]


@pytest.mark.parametrize("length", [1, 2, pytest.param(3, marks=pytest.mark.sweep)])
def test_a_cycle_gets_a_note_and_is_then_stopped(build, run, length):
    model = ScriptedModel(islice(cycle(call("echo", text=text) for text in "abc"[:length]), 50))
    with pytest.raises(ToolLoopError, match="echo 5 times"):
        run(build(model, [echo], middleware=[LoopGuard()]), HELLO)
    assert noted(model) == [False] * 3 * length + [True] * 2 * length


def test_a_model_that_heeds_the_note_finishes_and_the_note_is_not_stored(build):
    model = ScriptedModel([call("echo", text="a")] * 3 + ["done"])
    assert texts(build(model, [echo], middleware=[LoopGuard()]).invoke(HELLO))[-2:] == ["a", "done"]
    assert noted(model)[-1]


def test_the_order_of_calls_and_of_keys_hides_no_loop(build):
    def add(a: int, b: int) -> int:
        """Add."""
        return a + b

    one = [call("add", a=1, b=2), call("echo", text="x")]
    other = [call("echo", text="x"), call("add", b=2, a=1)]
    with pytest.raises(ToolLoopError, match="add, echo"):
        build(ScriptedModel([one, other, other, one, other]), [add, echo], middleware=[LoopGuard()]).invoke(
            HELLO
        )


def test_polling_goes_on_even_if_the_change_is_hidden_from_the_model(build):
    percent = count()

    def status() -> str:
        """Give the job's status."""
        return f"the job is at {next(percent):3} percent, please wait"

    model = ScriptedModel([[call("status"), call("echo", text="same")]] * 8 + ["done"])
    build(model, [status, echo], middleware=[ResultLimit(10), LoopGuard()]).invoke(HELLO)
    assert noted(model) == [False] * 9


def test_other_arguments_with_the_same_result_are_no_loop(build):
    def save(row: int) -> str:
        """Save a row."""
        return "ok"

    model = ScriptedModel([*(call("save", row=row) for row in range(8)), "done"])
    build(model, [save], middleware=[LoopGuard()]).invoke(HELLO)
    assert noted(model) == [False] * 9


def test_a_stopped_thread_goes_on_with_the_next_message(build):
    model = ScriptedModel([call("echo", text="a")] * 4 + ["done"])
    agent = build(model, [echo], middleware=[LoopGuard(warn_at=2, stop_at=3)], checkpointer=InMemorySaver())
    with pytest.raises(ToolLoopError):
        agent.invoke(HELLO, THREAD)
    assert texts(agent.invoke(HELLO, THREAD))[-1] == "done"
    assert noted(model) == [False, False, True, False, False]


@pytest.mark.parametrize("options", [{"warn_at": 1}, {"stop_at": 3}])
def test_bad_bounds_are_named(options):
    with pytest.raises(UsageError, match="warn_at"):
        LoopGuard(**options)


@pytest.mark.parametrize("form", [create_agent, hand_built, attached])
def test_a_loop_stops_with_no_option_set(form):
    model = ScriptedModel([call("echo", text="x")] * 100)
    with pytest.raises(ToolLoopError):
        form(model, [echo]).invoke(HELLO)
    assert len(model.requests) == 50


def test_polling_goes_on_unremarked_with_no_option_set():
    model = ScriptedModel([*[call("echo", text="pending")] * 19, "ready"])
    assert create_agent(model, [echo]).invoke(HELLO)["messages"][-1].text == "ready"
    assert model.requests[-1].messages[-1]["content"] == "pending"
