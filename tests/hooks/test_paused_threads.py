"""Threads that were paused, cancelled or edited by hand."""

import asyncio
import threading

import pytest
from langchain.agents import create_agent as stock_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, after_model
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

import toolwire
from tests.hooks.support import HELLO, THREAD, echo, idle, middleware, texts
from toolwire import UsageError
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


def flaky_stack(kind, names, crashes):
    def hook(self, state, runtime):
        if crashes and self.name == "flaky":
            raise crashes.pop()

    return [middleware(name, **{kind: hook}) for name in names]


@pytest.mark.parametrize("kind", ["before_agent", "before_model", "after_model", "after_agent"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["flaky"], ["other", "flaky"]),
        (["flaky", "other"], ["flaky"]),
        (["flaky"], ["other"]),
        (["flaky"], []),
    ],
)
def test_a_resume_after_the_middleware_has_changed_goes_on_or_is_an_error(build, run, kind, old, new):
    model, saver = ScriptedModel([call("echo", text="x"), "done"]), InMemorySaver()
    with pytest.raises(OSError, match="down"):
        stack = flaky_stack(kind, old, [OSError("down")])
        run(build(model, [echo], middleware=stack, checkpointer=saver), HELLO, THREAD)
    agent = build(model, [echo], middleware=flaky_stack(kind, new, []), checkpointer=saver)
    if new:
        assert texts(run(agent, None, THREAD)) == ["hello", "", "x", "done"]
    else:
        with pytest.raises(UsageError, match=f"waits at the node 'flaky.{kind}'"):
            run(agent, None, THREAD)


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_answer_to_an_approval_that_has_been_removed_is_an_error(build, run, is_nested):
    model, saver = ScriptedModel([call("echo", text="x"), "done"]), InMemorySaver()

    def graph(*stack):
        agent = build(
            model, [echo], middleware=[*stack, idle("a")], checkpointer=None if is_nested else saver
        )
        parent = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent")
        return parent.compile(saver) if is_nested else agent

    approval, approve = (
        HumanInTheLoopMiddleware({"echo": True}),
        Command(resume={"decisions": [{"type": "approve"}]}),
    )
    run(graph(approval), HELLO, THREAD)
    with pytest.raises(UsageError, match="middleware or its nodes have changed"):
        run(graph(), approve, THREAD)
    assert texts(run(graph(approval), approve, THREAD))[-2:] == ["x", "done"]


def test_a_route_that_is_stored_outlives_a_change_of_middleware(run):
    builder = StateGraph(MessagesState).add_node("chat", lambda state: {"messages": [("ai", "hi")]})
    for name in ("left", "right"):
        builder.add_node(name, lambda state, name=name: {"messages": [("ai", name)]})
    builder.add_edge(START, "chat").add_conditional_edges("chat", lambda state: "right", ["left", "right"])
    saver = InMemorySaver()

    def graph(names, crashes):
        return (
            toolwire.Hooks(flaky_stack("after_agent", names, crashes))
            .attach(builder, model="chat")
            .compile(saver)
        )

    with pytest.raises(OSError, match="down"):
        run(graph(["flaky", "other"], [OSError("down")]), HELLO, THREAD)
    assert texts(run(graph(["other"], []), None, THREAD)) == ["hello", "hi", "right"]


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
