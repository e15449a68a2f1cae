"""Threads that were paused, cancelled or edited by hand."""

import asyncio
import threading

import pytest
from langchain.agents import create_agent as stock_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, after_model
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

import toolwire
from tests.hooks.support import HELLO, THREAD, echo, middleware, texts
from toolwire.testing import ScriptedModel, call


@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_thread_that_langchain_paused_in_a_custom_hook_resumes(build, run, place):
    ran = []

    @after_model
    def approval(state, runtime):
        if state["messages"][-1].tool_calls:
            ran.append(interrupt("ok?"))

    stack = [after_model(lambda state, runtime, n=name: ran.append(n), name=name) for name in "ab"]
    stack.insert(place, approval)
    model, saver = ScriptedModel([call("echo", text="x"), "done"]), InMemorySaver()
    stock_agent(model, [echo], middleware=stack, checkpointer=saver).invoke(HELLO, THREAD)

    agent = build(model, [echo], middleware=stack, checkpointer=saver).with_config(tags=["copied"])
    assert [pause.value for pause in agent.get_state(THREAD).interrupts] == ["ok?"]
    assert texts(run(agent, Command(resume="yes"), THREAD)) == ["hello", "", "x", "done"]
    assert sorted(ran) == ["a", "a", "b", "b", "yes"]


def test_a_paused_call_is_answered_through_update_state(run):
    model = ScriptedModel([call("echo", text="x"), "done"])
    agent = toolwire.create_agent(model, [echo], interrupt_before=["tools"], checkpointer=InMemorySaver())
    call_id = run(agent, HELLO, THREAD)["messages"][-1].tool_calls[0]["id"]
    agent.update_state(THREAD, {"messages": [ToolMessage("by hand", tool_call_id=call_id)]})
    assert texts(run(agent, None, THREAD)) == ["hello", "", "by hand", "done"]


@pytest.mark.parametrize("kind", ["before_model", "wrap_model_call"])
async def test_no_sync_hook_starts_after_a_cancel(build, kind):
    started, release, later, threads = threading.Event(), threading.Event(), [], []

    def slow(self, state, runtime):
        threads.append(threading.current_thread())
        started.set()
        release.wait(5)
        return runtime(state) if callable(runtime) else None

    stack = [
        middleware("slow", **{kind: slow}),
        middleware("next", **{kind: lambda s, state, runtime: later.append(1)}),
    ]
    task = asyncio.create_task(build(ScriptedModel(["hi"]), middleware=stack).ainvoke(HELLO))
    await asyncio.to_thread(started.wait, 5)
    task.cancel()
    await asyncio.wait([task])
    release.set()
    await asyncio.get_running_loop().shutdown_default_executor()
    threads[0].join(5)
    assert later == []


def results_seen(model):
    return [message["content"] for message in model.requests[-1].messages if message["role"] == "tool"]


@pytest.mark.parametrize(("mode", "told"), [("batched", "Not run"), ("per_call", "waiting for approval")])
def test_a_call_that_was_never_approved_is_reported_so(build, run, mode, told):
    model = ScriptedModel([call("echo", text="x"), "fine"])
    approval = HumanInTheLoopMiddleware({"echo": True}, interrupt_mode=mode)
    agent = build(model, [echo], middleware=[approval], checkpointer=InMemorySaver())
    run(agent, HELLO, THREAD)
    result = run(agent, {"messages": "never mind"}, THREAD)
    assert [message.type for message in result["messages"]] == ["human", "ai", "tool", "human", "ai"]
    assert told in results_seen(model)[0]


def test_an_answer_in_the_new_input_stands(build):
    model = ScriptedModel([call("echo", text="x"), "fine"])
    approval = HumanInTheLoopMiddleware({"echo": True})
    agent = build(model, [echo], middleware=[approval], checkpointer=InMemorySaver())
    call_id = agent.invoke(HELLO, THREAD)["messages"][-1].tool_calls[0]["id"]
    result = agent.invoke({"messages": [ToolMessage("mine", tool_call_id=call_id)]}, THREAD)
    assert texts(result) == ["hello", "", "mine", "fine"]


@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_an_approved_call_that_crashed_may_have_run(build, mode):
    def pay() -> str:
        """Pay."""
        raise OSError

    model = ScriptedModel([call("pay"), "fine"])
    approval = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    agent = build(model, [pay], middleware=[approval], checkpointer=InMemorySaver())
    agent.invoke(HELLO, THREAD)
    approve = {"type": "approve"}
    with pytest.raises(OSError):
        agent.invoke(Command(resume={"decisions": [approve]} if mode == "batched" else approve), THREAD)
    agent.invoke({"messages": "and now?"}, THREAD)
    assert "may or may not" in results_seen(model)[0]
