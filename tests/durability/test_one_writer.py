"""Runs that meet on one thread: one of them goes on, and the other raises."""

import asyncio
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import islice
from types import SimpleNamespace
from uuid import uuid4

import pytest
from langchain.agents import create_agent as stock_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from tests.durability.worker import config, open_saver
from tests.hooks.support import HELLO, THREAD, attached, echo, hand_built, texts
from toolwire import create_agent
from toolwire.hooks import LongThreadState, ThreadBusyError, ThreadLock
from toolwire.hooks.run_saver import Lease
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
@pytest.mark.parametrize("overtaker", ["run", "update", "langchain"])
def test_an_overtaken_run_raises_and_leaves_the_others_turn(build, overtaker):
    agent = talker(saver := InMemorySaver(), build)
    first = agent.stream(HELLO, THREAD, stream_mode="values")
    next(first)
    if overtaker == "update":
        agent.update_state(THREAD, {"messages": "second"}, "model")
    elif overtaker == "run":
        agent.invoke({"messages": "second"}, THREAD)
    else:
        time.sleep(0.2)  # LangChain's agent does not wait for the lease.
        talker(saver, stock_agent).invoke({"messages": "second"}, THREAD)
    stored = texts(agent.get_state(THREAD).values)
    with pytest.raises(ThreadBusyError, match="taken over"):
        list(first)
    assert texts(agent.get_state(THREAD).values) == stored
    assert "second" in stored


@pytest.mark.parametrize("schema", [None, LongThreadState])
@pytest.mark.parametrize("durability", [None, "async", "exit"])
def test_a_slow_run_is_overtaken_from_another_connection(database, schema, durability):
    thread, started, finish = config(uuid4().hex), threading.Event(), threading.Event()

    def slow() -> str:
        """Work."""
        started.set()
        finish.wait(30)
        return "late"

    with open_saver(database) as one, open_saver(database) as other, ThreadPoolExecutor(1) as pool:
        first = create_agent(
            ScriptedModel([call("slow"), "late"]), [slow], state_schema=schema, checkpointer=one
        )
        second = create_agent(ScriptedModel(["quick"]), state_schema=schema, checkpointer=other)
        running = pool.submit(first.invoke, HELLO, thread, durability=durability)
        started.wait(30)
        # With "async" the tool can start before the thread is stored. The next test is about that.
        while durability == "async" and len(second.get_state(thread).values.get("messages", ())) < 2:
            assert not running.done()
            time.sleep(0.01)
        returned = second.invoke({"messages": "second"}, thread)
        finish.set()
        with pytest.raises(ThreadBusyError):
            running.result()
        assert texts(first.get_state(thread).values) == texts(returned)


def test_a_run_that_loaded_a_thread_before_its_first_write_landed_gives_way():
    is_writing, has_loaded, has_landed = threading.Event(), threading.Event(), threading.Event()

    class Lagging(InMemorySaver):
        def put(self, *arguments):
            is_writing.set()
            has_loaded.wait(30)
            stored = super().put(*arguments)
            has_landed.set()
            return stored

        def get_tuple(self, config):
            stored = super().get_tuple(config)
            if threading.current_thread() is threading.main_thread():
                has_loaded.set()
                has_landed.wait(30)
            return stored

    saver = Lagging()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(talker(saver).invoke, HELLO, THREAD, durability="async")
        is_writing.wait(30)
        with pytest.raises(ThreadBusyError, match="taken over"):
            talker(saver).invoke({"messages": "second"}, THREAD)
        assert texts(first.result()) == texts(talker(saver).get_state(THREAD).values) == ["hello", "one"]


@pytest.mark.parametrize("is_new", [True, False])
def test_of_runs_that_start_together_each_one_that_returns_is_in_the_thread(database, is_new):
    def run(thread, text, together):
        with open_saver(database) as saver, suppress(ThreadBusyError):
            agent = talker(saver)
            together.wait(30)
            agent.invoke({"messages": text}, thread)
            return text

    with open_saver(database) as saver, ThreadPoolExecutor(3) as pool:
        for thread in (config(uuid4().hex) for _ in range(10)):
            if not is_new:
                talker(saver).invoke(HELLO, thread)
            together = threading.Barrier(3)
            returned = set(pool.map(run, [thread] * 3, "abc", [together] * 3)) - {None}
            assert returned <= set(texts(talker(saver).get_state(thread).values))
            assert returned


def test_a_run_whose_write_outlasts_its_lease_does_not_return():
    stalled, go_on = threading.Event(), threading.Event()

    class Stalling(InMemorySaver):
        def put(self, config, checkpoint, *others):
            if texts({"messages": []} | checkpoint["channel_values"]) == ["hello", "one"]:
                stalled.set()
                go_on.wait(30)
            return super().put(config, checkpoint, *others)

    agent = talker(Stalling())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(agent.invoke, HELLO, THREAD)
        stalled.wait(30)
        returned = agent.invoke({"messages": "second"}, THREAD)
        go_on.set()
        with pytest.raises(ThreadBusyError):
            first.result()
    assert agent.get_state(THREAD).values == returned


class Connection(InMemorySaver):
    """One run's way to a shared store. A test can act before each of its calls, and they are counted."""

    def __init__(self, store, before=lambda method, what: None):
        super().__init__()
        self.storage, self.writes, self.blobs = store.storage, store.writes, store.blobs
        self.before, self.calls = before, Counter()

    def _note(self, method, what=None):
        self.calls[method] += 1
        self.before(method, what)

    def get_tuple(self, config):
        self._note("read")
        return super().get_tuple(config)

    def list(self, config, **options):
        self._note("read")
        return super().list(config, **options)

    def put(self, config, checkpoint, *others):
        self._note("put", texts({"messages": []} | checkpoint["channel_values"]))
        return super().put(config, checkpoint, *others)

    def put_writes(self, config, writes, *others):
        self._note("claim" if "claim" in writes[0][0] else "put_writes")
        super().put_writes(config, writes, *others)


@contextmanager
def stalled_in_its_last_write(store, text="hello"):
    """Starts a run, and yields a function that lets the write go on and returns the run's error."""
    stalled, go_on = threading.Event(), threading.Event()

    def stall(method, what):
        if what == [text, "one"]:
            stalled.set()
            go_on.wait(30)

    def finish():
        go_on.set()
        return running.exception()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(talker(Connection(store, stall)).invoke, {"messages": text}, THREAD)
        stalled.wait(30)
        try:
            yield finish
        finally:
            go_on.set()


@pytest.mark.parametrize("lands", ["before the claim", "before its read", "after its read"])
def test_a_stalled_write_that_lands_during_a_takeover_does_not_stop_both_runs(lands):
    store, seen, errors = InMemorySaver(), [], []
    moment = {
        "before the claim": ["read", "read", "claim"],
        "before its read": ["read", "read", "claim", "read"],
        "after its read": ["read", "read", "claim", "read", "claim"],
    }[lands]

    def before(method, what):
        seen.append(method)
        if seen == moment:
            errors.append(finish())
        if seen == ["read", "read", "claim", "read"]:
            time.sleep(0.3)  # The lease runs out, so the run claims the thread again before it writes.

    with stalled_in_its_last_write(store) as finish:
        returned = talker(Connection(store, before)).invoke({"messages": "second"}, THREAD)
    [error] = errors
    assert talker(store).get_state(THREAD).values == returned
    if lands == "before the claim":
        assert error is None
        assert texts(returned) == ["hello", "one", "second", "one"]
    else:
        assert isinstance(error, ThreadBusyError)


def test_of_two_runs_that_start_a_thread_the_one_whose_write_stalls_does_not_return():
    store, order = InMemorySaver(), {name: threading.Event() for name in ("empty", "stalled", "go on")}
    errors = []

    def first_run(method, what):
        if method == "put" and not what:
            order["empty"].wait(30)
        if method == "put" and what == ["hello"]:
            order["stalled"].set()
            order["go on"].wait(30)

    def second_run(method, what):
        if method == "put" and not what:  # Both runs have found the thread empty.
            order["empty"].set()
            order["stalled"].wait(30)
        if method == "put" and what == ["second"]:
            order["go on"].set()
            errors.append(running.exception())

    with ThreadPoolExecutor(1) as pool:
        first = Connection(store, first_run)
        running = pool.submit(talker(first).invoke, HELLO, THREAD)
        while not first.calls["put"]:  # So the second run's first checkpoint is the later one.
            time.sleep(0.01)
        returned = talker(Connection(store, second_run)).invoke({"messages": "second"}, THREAD)
    assert [type(error) for error in errors] == [ThreadBusyError]
    assert talker(store).get_state(THREAD).values == returned


def slowly(method, what):
    time.sleep(0.12)


def test_a_slow_checkpointer_is_asked_no_more_often_than_a_quick_one():
    calls = []
    for saver in (Connection(InMemorySaver()), Connection(InMemorySaver(), slowly)):
        model = ScriptedModel([call("echo", text="x"), "done"])
        create_agent(model, [echo], checkpointer=saver).invoke(HELLO, THREAD)
        calls.append(saver.calls)
    quick, slow = calls
    # One more read, for a first write that outlasts the shortest lease. A check at each step would be 20.
    assert slow.total() <= quick.total() + 4


def test_a_longer_lease_is_waited_for(monkeypatch):
    store, waits = InMemorySaver(), []
    abandoned = talker(Connection(store, slowly)).stream(HELLO, THREAD, stream_mode="updates")
    next(abandoned)
    monkeypatch.setattr(
        "toolwire.hooks.run_saver.time", SimpleNamespace(**vars(time) | {"sleep": waits.append})
    )
    talker(store).invoke({"messages": "second"}, THREAD)
    assert 2 < waits[0] <= 5


@pytest.mark.parametrize("build", [create_agent, hand_built, attached])
@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_more_clicks_during_an_approved_call_disturb_nothing(build, mode):
    paid, started, finish = [], threading.Event(), threading.Event()

    def pay() -> str:
        """Pay."""
        paid.append(1)
        started.set()
        finish.wait(30)
        return "paid"

    approval = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode=mode)
    agent = build(
        ScriptedModel([call("pay"), "done"]), [pay], middleware=[approval], checkpointer=InMemorySaver()
    )
    click = APPROVE if mode == "batched" else Command(resume={"type": "approve"})
    agent.invoke(HELLO, THREAD)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(agent.invoke, click, THREAD)
        started.wait(30)
        for _ in range(3):
            with pytest.raises(ThreadBusyError, match="just started an approved call"):
                agent.invoke(click, THREAD)
        finish.set()
        assert texts(first.result())[-2:] == ["paid", "done"]
    assert paid == [1]


@pytest.mark.parametrize("events", [1, 2, 3])
def test_an_approval_whose_stream_was_abandoned_can_be_given_again(events):
    agent = approving(InMemorySaver())
    agent.invoke(HELLO, THREAD)
    abandoned = agent.stream(APPROVE, THREAD, stream_mode="updates")
    list(islice(abandoned, events))
    assert texts(agent.invoke(APPROVE, THREAD)) == ["hello", "", "x", "done"]


def test_a_run_that_has_ended_makes_the_next_one_wait_for_nothing(monkeypatch):
    monkeypatch.setattr(Lease, "_read_after_a_lease", lambda *args: pytest.fail("waited"))
    agent = approving(InMemorySaver())
    for given in (HELLO, APPROVE):
        agent.invoke(given, THREAD)
    agent.update_state(THREAD, {"messages": "more"})
    for _ in range(2):
        with pytest.raises(Exception, match=r"(?i)script"):
            agent.invoke(HELLO, THREAD)


def test_a_run_opens_no_file(tmp_path):
    with open_saver(str(tmp_path / "threads.db")) as saver:
        talker(saver).invoke(HELLO, THREAD)
    assert [file.name for file in tmp_path.iterdir()] == ["threads.db"]


def test_a_run_needs_no_connection_but_the_checkpointers(postgres_url, monkeypatch):
    with open_saver(postgres_url) as saver:
        saver.setup()
        monkeypatch.setattr("psycopg.connect", lambda *args, **options: pytest.fail("connected"))
        assert texts(talker(saver).invoke(HELLO, config(uuid4().hex))) == ["hello", "one"]


async def test_an_async_run_needs_no_thread_of_the_loops_pool():
    class Refusing(ThreadPoolExecutor):
        def submit(self, *args, **options):
            pytest.fail("used the pool")

    class Prompt(GenericFakeChatModel):
        async def _agenerate(self, *args, **options):
            return self._generate([])

    asyncio.get_running_loop().set_default_executor(Refusing())
    agent = create_agent(Prompt(messages=iter(["hi"])), checkpointer=InMemorySaver())
    assert texts(await agent.ainvoke(HELLO, THREAD)) == ["hello", "hi"]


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


def test_a_caller_that_holds_the_lock_runs_in_any_of_its_threads(database):
    thread = uuid4().hex
    with open_saver(database) as saver, ThreadLock(database, thread), ThreadPoolExecutor(1) as pool:
        agent = talker(saver)
        agent.invoke(HELLO, config(thread))
        assert texts(pool.submit(agent.invoke, HELLO, config(thread)).result())[-1] == "two"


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
