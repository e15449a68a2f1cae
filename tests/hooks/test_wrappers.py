"""wrap_model_call and wrap_tool_call, where they differ from LangChain's."""

import asyncio
import threading
from contextvars import ContextVar

import pytest
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelResponse,
    wrap_model_call,
    wrap_tool_call,
)
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from pydantic import ValidationError

from tests.hooks.support import HELLO, THREAD, echo, texts
from toolwire.testing import ScriptedModel, call


def passing(name):
    return wrap_tool_call(lambda request, handler: handler(request), name=name)


def retrying(caught, catch=Exception):
    @wrap_tool_call
    def retry(request, handler):
        for _ in range(3):
            try:
                return handler(request)
            except catch as error:
                caught.append(error)
        return "gave up"

    return retry


def test_a_string_answers_the_call(build, run):
    seen = []
    outer = wrap_tool_call(lambda request, handler: seen.append(handler(request)) or seen[0], name="outer")
    inner = wrap_tool_call(lambda request, handler: "from the hook", name="inner")
    agent = build(ScriptedModel([call("echo", text="x"), "done"]), [echo], middleware=[outer, inner])
    _, asked, answer, _ = run(agent, HELLO)["messages"]
    assert isinstance(seen[0], ToolMessage)
    assert answer.text == "from the hook"
    assert answer.name == "echo"
    assert answer.tool_call_id == asked.tool_calls[0]["id"]


@pytest.mark.parametrize("catch", [Exception, BaseException])
def test_a_pause_passes_a_hook_that_retries(build, run, catch):
    started, caught = [], []

    @tool
    def ask() -> str:
        """Ask a person."""
        started.append(1)
        return interrupt("well?")

    stack = [retrying(caught, catch), passing("inner")]
    agent = build(ScriptedModel([call("ask"), "done"]), [ask], middleware=stack, checkpointer=InMemorySaver())
    assert run(agent, HELLO, THREAD)["__interrupt__"][0].value == "well?"
    assert len(started) == 1
    assert bool(caught) == (catch is BaseException)
    assert texts(run(agent, Command(resume="yes"), THREAD))[-2:] == ["yes", "done"]


async def test_a_pause_passes_an_async_model_hook_and_its_task_group(build):
    @wrap_model_call
    async def fall_back(request, handler):
        try:
            async with asyncio.TaskGroup() as group:
                task = group.create_task(handler(request))
            return task.result()
        except Exception:
            pytest.fail("the pause was caught")

    ask = wrap_model_call(lambda request, handler: interrupt("well?") and handler(request), name="ask")
    agent = build(ScriptedModel(["hi"]), middleware=[fall_back, ask], checkpointer=InMemorySaver())
    assert "__interrupt__" in await agent.ainvoke(HELLO, THREAD)
    assert texts(await agent.ainvoke(Command(resume="yes"), THREAD)) == ["hello", "hi"]


def test_a_malformed_approval_is_not_taken_for_a_failed_tool(build, run):
    stack = [retrying([]), HumanInTheLoopMiddleware({"echo": True}, interrupt_mode="per_call")]
    model = ScriptedModel([call("echo", text="x"), "done"])
    agent = build(model, [echo], middleware=stack, checkpointer=InMemorySaver())
    run(agent, HELLO, THREAD)
    with pytest.raises(ValidationError):
        run(agent, Command(resume={"type": "perhaps"}), THREAD)
    assert texts(run(agent, Command(resume={"type": "approve"}), THREAD))[-2:] == ["x", "done"]


@pytest.mark.sweep
async def test_200_calls_wait_in_sync_hooks_at_once(build):
    all_inside = threading.Barrier(200, timeout=30)

    @wrap_tool_call
    def meet(request, handler):
        all_inside.wait()
        return handler(request)

    @wrap_tool_call
    async def between(request, handler):
        return await handler(request)

    model = ScriptedModel([[call("echo", text=str(n)) for n in range(200)], "done"])
    result = await build(model, [echo], middleware=[meet, between, passing("inner")]).ainvoke(HELLO)
    assert texts(result)[2:-1] == [str(n) for n in range(200)]


async def test_a_sync_hook_passes_its_context_to_an_async_tool(build):
    user = ContextVar("user")

    @tool
    async def whoami() -> str:
        """Name the user."""
        return user.get()

    @wrap_tool_call
    def sign_in(request, handler):
        user.set("ada")
        return handler(request)

    result = await build(ScriptedModel([call("whoami"), "done"]), [whoami], middleware=[sign_in]).ainvoke(
        HELLO
    )
    assert texts(result)[2] == "ada"


async def test_cancelling_a_run_cancels_the_tool_behind_a_sync_hook(build):
    running, cancelled, hook_ended, caught = asyncio.Event(), asyncio.Event(), threading.Event(), []

    @tool
    async def slow() -> str:
        """Never end."""
        running.set()
        try:
            return await asyncio.Future()
        finally:
            cancelled.set()

    @wrap_tool_call
    def outer(request, handler):
        try:
            return handler(request)
        finally:
            hook_ended.set()

    agent = build(ScriptedModel([call("slow")]), [slow], middleware=[outer, retrying(caught)])
    task = asyncio.create_task(agent.ainvoke(HELLO))
    await running.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.wait_for(cancelled.wait(), 5)
    assert await asyncio.to_thread(hook_ended.wait, 5)
    assert caught == []


def test_a_response_may_hold_one_message_in_the_place_of_a_list(build, run):
    canned = wrap_model_call(lambda request, handler: ModelResponse(AIMessage("hi")), name="canned")
    assert texts(run(build(ScriptedModel(), middleware=[canned]), HELLO)) == ["hello", "hi"]
