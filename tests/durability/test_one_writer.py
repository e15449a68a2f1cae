"""With no option set, a thread has one writer at a time."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from uuid import uuid4

import pytest
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from tests.durability.worker import config, hold_lock, open_saver
from tests.hooks.support import HELLO, THREAD, attached, echo, hand_built, texts
from toolwire import create_agent
from toolwire.hooks import ThreadBusyError, ThreadLock
from toolwire.testing import ScriptedModel, call

APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


def talker(saver, build=create_agent):
    return build(ScriptedModel(["one", "two", "three"]), checkpointer=saver)


def approving(saver):
    model = ScriptedModel([call("echo", text="x"), "done"])
    return create_agent(
        model, [echo], middleware=[HumanInTheLoopMiddleware({"echo": True})], checkpointer=saver
    )


@pytest.mark.parametrize("build", [create_agent, hand_built, attached])
def test_a_second_run_is_refused_and_changes_nothing(build):
    agent = talker(InMemorySaver(), build)
    first = agent.stream(HELLO, THREAD, stream_mode="values")
    next(first)
    with pytest.raises(ThreadBusyError):
        agent.invoke({"messages": "second"}, THREAD)
    with pytest.raises(ThreadBusyError):
        agent.update_state(THREAD, {"messages": "second"})
    assert texts(agent.invoke(HELLO, config("other"))) == ["hello", "one"]
    assert texts(list(first)[-1]) == ["hello", "two"]
    assert texts(agent.invoke(HELLO, THREAD)) == ["hello", "two", "hello", "three"]


def test_two_connections_to_one_database_share_their_threads(database):
    thread = config(uuid4().hex)
    with open_saver(database) as one, open_saver(database) as other:
        first = talker(one).stream(HELLO, thread)
        next(first)
        with pytest.raises(ThreadBusyError):
            talker(other).invoke(HELLO, thread)
        first.close()
        talker(other).invoke(HELLO, thread)


def test_two_stores_in_memory_share_nothing():
    first = talker(InMemorySaver()).stream(HELLO, THREAD)
    next(first)
    assert texts(talker(InMemorySaver()).invoke(HELLO, THREAD)) == ["hello", "one"]
    first.close()


@asynccontextmanager
async def async_saver(database):
    if not database.startswith("postgres"):
        async with AsyncSqliteSaver.from_conn_string(database) as saver:
            yield saver
        return
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from psycopg_pool import AsyncConnectionPool

    async with AsyncConnectionPool(database, min_size=1, kwargs={"autocommit": True}, open=False) as pool:
        yield AsyncPostgresSaver(pool)


async def test_a_double_click_on_approve_is_one_run(database):
    thread = config(uuid4().hex)
    async with async_saver(database) as saver:
        agent = approving(saver)
        await agent.ainvoke(HELLO, thread)
        both = await asyncio.gather(
            *(agent.ainvoke(APPROVE, thread) for _ in range(2)), return_exceptions=True
        )
        assert sorted(isinstance(own, ThreadBusyError) for own in both) == [False, True]
        assert texts((await agent.aget_state(thread)).values) == ["hello", "", "x", "done"]


@pytest.mark.sweep
async def test_a_lock_in_another_process_keeps_runs_out(database, processes):
    held, thread = processes.Event(), uuid4().hex
    holder = processes.Process(target=hold_lock, args=(database, thread, held))
    holder.start()
    try:
        assert held.wait(60)
        with open_saver(database) as saver, pytest.raises(ThreadBusyError):
            talker(saver).invoke(HELLO, config(thread))
        async with async_saver(database) as saver:
            with pytest.raises(ThreadBusyError):
                await talker(saver).ainvoke(HELLO, config(thread))
    finally:
        holder.kill()
        holder.join()


def test_a_caller_that_holds_the_lock_runs_in_any_of_its_threads(database):
    thread = uuid4().hex
    with open_saver(database) as saver, ThreadLock(database, thread), ThreadPoolExecutor(1) as pool:
        agent = talker(saver)
        agent.invoke(HELLO, config(thread))
        assert texts(pool.submit(agent.invoke, HELLO, config(thread)).result())[-1] == "two"


def test_a_lock_waits_for_a_run(database):
    thread = uuid4().hex
    with open_saver(database) as saver:
        running = talker(saver).stream(HELLO, config(thread))
        next(running)
        with pytest.raises(ThreadBusyError), ThreadLock(database, thread):
            pass
        finishing = threading.Thread(target=list, args=[running])
        finishing.start()
        with ThreadLock(database, thread, wait=30):
            finishing.join()


@pytest.mark.parametrize("options", [{}, {"stream_mode": ["updates", "messages"]}, {"version": "v2"}])
def test_a_pause_can_be_answered_inside_the_loop_that_reads_the_stream(options):
    agent = approving(InMemorySaver())
    events = agent.stream(HELLO, THREAD, **options)
    answers = [agent.invoke(APPROVE, THREAD) for event in events if "Interrupt(" in repr(event)]
    assert [texts(answer)[-1] for answer in answers] == ["done"]


@pytest.mark.parametrize("method", ["astream", "astream_events"])
async def test_a_stream_that_was_left_frees_its_thread(method):
    agent = talker(InMemorySaver())
    async for _ in getattr(agent, method)(HELLO, THREAD):
        break
    assert (await agent.ainvoke(HELLO, THREAD))["messages"][-1].type == "ai"


@pytest.mark.parametrize("way", ["inherited", "own saver", "own thread", "same thread"])
def test_sub_agents_go_on_working(way):
    saver = InMemorySaver()
    inner = talker({"inherited": None, "own saver": InMemorySaver()}.get(way, saver))

    def delegate(number: int, config: RunnableConfig) -> str:
        """Hand over."""
        own = {"own thread": {"configurable": {"thread_id": f"sub {number}"}}, "same thread": THREAD}
        return inner.invoke(HELLO, own.get(way, config))["messages"][-1].type

    model = ScriptedModel([[call("delegate", number=1), call("delegate", number=2)], "done"])
    assert texts(create_agent(model, [delegate], checkpointer=saver).invoke(HELLO, THREAD))[-3:] == [
        "ai",
        "ai",
        "done",
    ]


def test_an_agent_works_as_a_node_of_a_plain_graph():
    parent = StateGraph(MessagesState).add_node("agent", approving(None)).add_edge(START, "agent")
    graph = parent.compile(InMemorySaver())
    graph.invoke(HELLO, THREAD)
    assert texts(graph.invoke(APPROVE, THREAD)) == ["hello", "", "x", "done"]


async def test_a_double_click_on_a_plain_graph_around_an_agent_is_one_run():
    parent = StateGraph(MessagesState).add_node("agent", approving(None)).add_edge(START, "agent")
    graph = parent.compile(InMemorySaver())
    await graph.ainvoke(HELLO, THREAD)
    both = await asyncio.gather(*(graph.ainvoke(APPROVE, THREAD) for _ in range(2)), return_exceptions=True)
    assert sorted(isinstance(own, ThreadBusyError) for own in both) == [False, True]
    assert texts((await graph.aget_state(THREAD)).values) == ["hello", "", "x", "done"]


async def test_a_node_of_a_plain_graph_may_run_agents_side_by_side():
    agent = talker(None)

    async def both(state):
        await asyncio.gather(agent.ainvoke(HELLO), agent.ainvoke(HELLO))
        return {"messages": "joined"}

    graph = StateGraph(MessagesState).add_node(both).add_edge(START, "both").compile(InMemorySaver())
    assert texts(await graph.ainvoke(HELLO, THREAD)) == ["hello", "joined"]
