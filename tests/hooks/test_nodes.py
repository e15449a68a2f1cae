"""Hooks that share a node: their writes, their pauses and the graph that they make."""

import asyncio
import operator
import threading
from typing import Annotated

import pytest
from langchain.agents import create_agent as stock_agent
from langchain.agents.middleware import (
    AgentState,
    HumanInTheLoopMiddleware,
    after_model,
    before_model,
    wrap_tool_call,
)
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

import toolwire
from tests.hooks.support import HELLO, THREAD, echo, idle, middleware, texts
from toolwire.hooks import HookWarning, LongThreadState, pausing
from toolwire.middleware import WordGuard
from toolwire.testing import ScriptedModel, call

APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


def test_each_phase_is_one_node_and_approval_has_its_own(build):
    stack = [idle("a"), idle("b"), HumanInTheLoopMiddleware({"echo": True}), idle("c"), idle("d")]
    assert set(build(ScriptedModel(), [echo], middleware=stack).nodes) == {
        *("__start__", "model", "tools", "hooks.before_agent", "hooks.before_model", "hooks.after_agent"),
        *("hooks_2.after_model", "HumanInTheLoopMiddleware.after_model", "hooks.after_model"),
    }


@pytest.mark.parametrize(
    "stack",
    [
        [],
        [before_model(lambda state, runtime: None, name="only", can_jump_to=["end"])],
        [wrap_tool_call(lambda request, handler: handler(request), name="wrap")],
        [idle("a"), idle("b")],
    ],
)
@pytest.mark.parametrize("direct", [False, True])
def test_unfused_graph_is_langchains(stack, direct):
    tools = [echo.model_copy(update={"return_direct": direct})]
    ours = toolwire.create_agent(ScriptedModel(), tools, middleware=stack, fuse=False)
    theirs = stock_agent(ScriptedModel(), tools, middleware=stack)
    assert ours.get_graph().draw_mermaid() == theirs.get_graph().draw_mermaid()


def test_a_middleware_may_be_called_hooks(build):
    agent = build(ScriptedModel(["hi"]), middleware=[idle("hooks"), idle("other")])
    assert texts(agent.invoke(HELLO)) == ["hello", "hi"]


def test_a_breakpoint_can_name_a_hook():
    agent = toolwire.create_agent(
        ScriptedModel(["hi"]),
        middleware=[idle("a"), idle("b"), idle("c")],
        interrupt_before=["b.before_model"],
        checkpointer=InMemorySaver(),
    )
    agent.invoke(HELLO, THREAD)
    assert agent.get_state(THREAD).next == ("b.before_model",)


def test_a_state_edited_as_the_tools_node_goes_on_to_the_model(build):
    saver, stack = InMemorySaver(), [HumanInTheLoopMiddleware({"echo": True}), idle("a"), idle("b")]
    agent = build(
        ScriptedModel([call("echo", text="x"), "done"]), [echo], middleware=stack, checkpointer=saver
    )
    call_id = agent.invoke(HELLO, THREAD)["messages"][-1].tool_calls[0]["id"]
    answer = {"role": "tool", "content": "by hand", "tool_call_id": call_id}
    agent.update_state(THREAD, {"messages": [answer]}, as_node="tools")
    assert texts(agent.invoke(None, THREAD))[-2:] == ["by hand", "done"]


def extend_in_place(left, right):
    left.extend(right)
    return left


def extend_nested(left, right):
    left.setdefault("all", []).extend(right["all"])
    return dict(left)


def test_a_reducer_that_changes_its_argument_is_applied_once(build, run):
    class State(AgentState):
        flat: Annotated[list, extend_in_place]
        nested: Annotated[dict, extend_nested]

    def writer(name):
        def hook(self, state, runtime):
            return {"flat": [f"{name}{len(state['flat'])}"], "nested": {"all": [name]}}

        return middleware(name, state_schema=State, before_model=hook, after_model=hook)

    result = run(build(ScriptedModel(["hi"]), [echo], middleware=[writer("a"), writer("b")]), HELLO)
    assert result["flat"] == ["a0", "b1", "b2", "a3"]
    assert result["nested"] == {"all": ["a", "b", "b", "a"]}


def test_a_reducer_without_a_starting_value(build):
    class State(AgentState):
        total: Annotated[int | None, operator.add]

    def adder(name):
        return before_model(
            lambda state, runtime: {"total": 1 + state.get("total", 0)}, state_schema=State, name=name
        )

    assert build(ScriptedModel(["hi"]), middleware=[adder("a"), adder("b")]).invoke(HELLO)["total"] == 3


def test_messages_from_several_hooks_stream_as_one_update(build):
    stack = [before_model(lambda s, r, n=n: {"messages": [HumanMessage(n)]}, name=n) for n in "ab"]
    first = next(build(ScriptedModel(["hi"]), middleware=stack).stream(HELLO, stream_mode="updates"))
    assert texts(first["hooks.before_model"]) == ["a", "b"]


def test_a_hook_gets_the_arguments_that_it_names(run):
    store, seen = InMemoryStore(), []
    stack = [
        middleware("bare", before_model=lambda self, state: seen.append(len(state["messages"]))),
        middleware(
            "more", before_model=lambda self, state, config, store: seen.extend([config["tags"], store])
        ),
    ]
    run(toolwire.create_agent(ScriptedModel(["hi"]), middleware=stack, store=store), HELLO, {"tags": ["t"]})
    assert seen == [1, ["t"], store]


async def test_a_sync_hook_does_not_block_the_loop(build):
    loop, released = asyncio.get_running_loop(), threading.Event()

    @before_model
    def wait_for_the_loop(state, runtime):
        loop.call_soon_threadsafe(released.set)
        assert released.wait(5)

    result = await build(ScriptedModel(["hi"]), middleware=[wait_for_the_loop]).ainvoke(HELLO)
    assert texts(result) == ["hello", "hi"]


def test_an_async_hook_in_a_sync_run_names_the_fix(build):
    @before_model
    async def only_async(state, runtime): ...

    with pytest.raises(TypeError, match=r"only_async.*ainvoke"):
        build(ScriptedModel(["hi"]), middleware=[only_async]).invoke(HELLO)


def counter(runs):
    return after_model(lambda state, runtime: runs.append(1), name="counter")


def asker():
    return after_model(lambda state, runtime: {"messages": [AIMessage(interrupt("ok?"))]}, name="asker")


def test_a_marked_hook_pauses_without_repeating_others(build, run):
    runs, model = [], ScriptedModel(["hi"])
    agent = build(model, middleware=[pausing(asker()), counter(runs)], checkpointer=InMemorySaver())
    run(agent, HELLO, THREAD)
    assert texts(run(agent, Command(resume="yes"), THREAD)) == ["hello", "hi", "yes"]
    assert len(runs) == 1
    assert len(model.requests) == 1


def test_an_unmarked_hook_that_pauses_is_told_the_fix(build, run):
    model = ScriptedModel(["hi"])
    agent = build(model, middleware=[asker(), counter([])], checkpointer=InMemorySaver())
    with pytest.warns(HookWarning, match=r"asker\.after_model paused.*counter again.*pausing"):
        run(agent, HELLO, THREAD)
    assert texts(run(agent, Command(resume="yes"), THREAD)) == ["hello", "hi", "yes"]
    assert len(model.requests) == 1


def test_a_thread_that_langchain_paused_resumes(build, run):
    model = ScriptedModel([call("echo", text="approved"), "done"])
    options = {
        "middleware": [idle("a"), idle("b"), HumanInTheLoopMiddleware({"echo": True}), idle("c"), idle("d")],
        "checkpointer": InMemorySaver(),
    }
    stock_agent(model, [echo], **options).invoke(HELLO, THREAD)
    assert texts(run(build(model, [echo], **options), APPROVE, THREAD)) == ["hello", "", "approved", "done"]


@pytest.mark.parametrize("blocked", ["secret", ("user", "secret"), {"role": "user", "content": "secret"}])
def test_a_long_thread_keeps_a_change_to_a_message_that_came_without_an_id(build, blocked):
    model = ScriptedModel(["one", "two"])
    agent = build(
        model,
        middleware=[WordGuard(["secret"], reply="no")],
        state_schema=LongThreadState,
        checkpointer=InMemorySaver(),
    )
    for given in (blocked, "again", "again"):
        agent.invoke({"messages": [given]}, THREAD)
    stored = agent.get_state(THREAD).values
    assert texts(stored) == ["[This message was withheld.]", "no", "again", "one", "again", "two"]
    assert stored == agent.get_state(THREAD).values


def test_a_message_reducer_of_the_users_gets_a_dict_as_a_dict(build):
    class State(AgentState):
        messages: Annotated[list, toolwire.add_messages]

    reply, seen = {"role": "assistant", "content": "hi", "reasoning": "why"}, []
    stack = [
        before_model(lambda state, runtime: {"messages": [reply]}, name="writer"),
        before_model(lambda state, runtime: seen.append(state["messages"][-1]), name="reader"),
    ]
    stored = build(ScriptedModel(["done"]), middleware=stack, state_schema=State).invoke(HELLO)["messages"][1]
    assert stored.additional_kwargs == toolwire.to_langchain([reply])[0].additional_kwargs
    assert seen == [stored]


def test_an_agent_pauses_and_resumes_as_a_tool_of_another(build, run):
    approval = HumanInTheLoopMiddleware({"echo": True})
    inner = build(ScriptedModel([call("echo", text="x"), "inner"]), [echo], middleware=[approval])

    def delegate() -> str:
        """Ask the other agent."""
        return inner.invoke(HELLO)["messages"][-1].text

    passing = wrap_tool_call(lambda request, handler: handler(request), name="passing")
    model = ScriptedModel([call("delegate"), "done"])
    outer = build(model, [delegate], middleware=[passing], checkpointer=InMemorySaver())
    assert "__interrupt__" in run(outer, HELLO, THREAD)
    assert texts(run(outer, APPROVE, THREAD)) == ["hello", "", "inner", "done"]


def test_an_approval_outlives_a_change_to_the_stack(build):
    saver, approval = InMemorySaver(), HumanInTheLoopMiddleware({"echo": True})
    model = ScriptedModel([call("echo", text="x"), "done"])
    build(model, [echo], middleware=[approval], checkpointer=saver).invoke(HELLO, THREAD)
    later = build(model, [echo], middleware=[idle("a"), approval, idle("b"), idle("c")], checkpointer=saver)
    assert texts(later.invoke(APPROVE, THREAD)) == ["hello", "", "x", "done"]
