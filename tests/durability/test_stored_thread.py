"""How threads are stored.

paused_threads.sql is from toolwire 0.1.0, and delta_threads.sql from 0.2.0 on LangGraph 1.3.6. Never write
either again: add a file for a new layout.
"""

import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random
from uuid import uuid4

import pytest
from langchain.agents import create_agent as stock_agent
from langchain.agents.middleware import after_model
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command

from tests.durability.worker import START, build, config, entries, open_saver
from tests.hooks.support import HELLO, THREAD, echo, texts
from tests.support.databases import execute
from toolwire import HistoryError, create_agent
from toolwire.hooks import LongThreadState
from toolwire.testing import ScriptedModel, call


@pytest.fixture
def saver(request):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        connection.executescript(Path(__file__).with_name(request.param).read_text())
        # This serialiser rebuilds only the types that LangGraph itself allows.
        yield SqliteSaver(connection, serde=JsonPlusSerializer(allowed_msgpack_modules=None))


@pytest.mark.parametrize(
    ("saver", "thread"),
    [("paused_threads.sql", "plain"), ("paused_threads.sql", "long"), ("delta_threads.sql", "paused")],
    indirect=["saver"],
)
def test_it_opens_and_resumes(saver, thread, tmp_path, caplog):
    ledger = tmp_path / "ledger"
    agent = build(saver, ledger, approval=True)
    paused = agent.get_state(config(thread))
    assert paused.interrupts[0].value["action_requests"][0]["args"] == {"number": 0}

    result = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config(thread))
    assert [message.text for message in result["messages"]] == [
        "[This message was withheld.]",
        "Sorry, I can't help with that.",
        *("pay them all", "", "paid 0", "all paid"),
    ]
    assert build(saver, ledger).get_state(config(thread)).values["messages"] == result["messages"]
    assert entries(ledger) == [f"tool 0 {paused.values['messages'][-1].tool_calls[0]['id']}", "model 1"]
    assert caplog.messages == []


@pytest.mark.parametrize("saver", ["delta_threads.sql"], indirect=True)
def test_a_stored_call_that_was_cut_off_needs_a_new_approval(saver, tmp_path):
    [pause] = build(saver, tmp_path / "ledger", approval=True).invoke(None, config("cut off"))[
        "__interrupt__"
    ]
    assert "may have run" in pause.value["action_requests"][0]["description"]


def stored_bytes(rounds, **options):
    model = ScriptedModel(
        [*(call("echo", text=f"{number} " + "x" * 200) for number in range(rounds)), "done"]
    )
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        create_agent(model, [echo], checkpointer=SqliteSaver(connection), **options).invoke(HELLO, THREAD)
        return len(connection.serialize())


def test_a_long_thread_grows_with_its_text():
    assert stored_bytes(60, state_schema=LongThreadState) < 4.5 * stored_bytes(
        15, state_schema=LongThreadState
    )


def test_a_thread_of_langchains_agent_goes_on_whole(database):
    thread = config(uuid4().hex)
    with open_saver(database) as saver:
        for form in (
            stock_agent,
            create_agent,
            create_agent,
            stock_agent,
        ):
            state = form(ScriptedModel(["hi"]), checkpointer=saver).invoke(HELLO, thread)
    assert texts(state) == ["hello", "hi"] * 4


def keep_newest(database, thread, count, tables=("checkpoints", "writes")):
    """The usual clean-up job."""
    own = f"thread_id = '{thread}'"
    newest = f"SELECT checkpoint_id FROM checkpoints WHERE {own} ORDER BY 1 DESC LIMIT {count}"
    for table in tables:
        name = "checkpoint_writes" if table == "writes" and database.startswith("postgres") else table
        execute(database, f"DELETE FROM {name} WHERE {own} AND checkpoint_id NOT IN ({newest})")


def chat(saver, thread, turns, build=create_agent, **options):
    agent = build(ScriptedModel(["ok"] * 9), checkpointer=saver, **options)
    for text in turns:
        agent.invoke({"messages": text}, config(thread))
    return agent


def test_checkpoints_are_those_of_langchains_agent():
    def stored(build):
        chat(saver := InMemorySaver(), "t", "ab", build)
        values = (own.checkpoint["channel_values"] for own in saver.list(None))
        return [(sorted(own), texts({"messages": []} | own)) for own in values]

    assert stored(create_agent) == stored(stock_agent)


@pytest.mark.parametrize("kept", [1, 5])
def test_a_thread_is_whole_after_its_old_checkpoints_are_deleted(database, kept):
    with open_saver(database) as saver:
        agent = chat(saver, thread := uuid4().hex, "abc")
        keep_newest(database, thread, kept)
        assert texts(agent.invoke({"messages": "d"}, config(thread)))[::2] == list("abcd")


def test_postgres_prunes_a_paused_thread(postgres_url, tmp_path):
    thread = uuid4().hex
    with open_saver(postgres_url) as saver:
        saver.setup()
        agent = build(saver, tmp_path / "ledger", approval=True)
        agent.invoke(START, config(thread))
        saver.prune([thread])
        assert len(list(saver.list(config(thread)))) == 1
        done = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config(thread))
    assert texts(done) == ["pay them all", "", "paid 0", "all paid"]


@pytest.mark.parametrize("reader", [None, LongThreadState])
@pytest.mark.parametrize("tables", [("checkpoints", "writes"), ("writes",)])
@pytest.mark.parametrize("kept", [1, 5])
def test_a_broken_chain_of_deltas_is_an_error(database, kept, tables, reader):
    with open_saver(database) as saver:
        chat(saver, thread := uuid4().hex, "abc", state_schema=LongThreadState)
        keep_newest(database, thread, kept, tables)
        agent = chat(saver, thread, "", state_schema=reader)
        for opening in (agent.get_state, partial(agent.invoke, HELLO)):
            with pytest.raises(HistoryError, match=f"{thread}.*have been deleted"):
                opening(config(thread))


def plain_graph(saver, *nodes):
    """Without hooks. Its nodes run side by side."""
    graph = StateGraph(LongThreadState)
    for name in nodes:
        graph.add_node(name, lambda state, name=name: {"messages": [("ai", name)]}).set_entry_point(name)
    return graph.compile(saver)


def test_a_graph_without_hooks_notices_that_no_message_is_left(database):
    with open_saver(database) as saver:
        graph = plain_graph(saver, "a")
        graph.invoke(HELLO, config(thread := uuid4().hex))
        keep_newest(database, thread, 1)
        with pytest.raises(HistoryError, match="have been deleted"):
            graph.get_state(config(thread))


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("nodes", ["a", "abcdef"])
def test_ids_of_a_long_thread_last_and_differ_between_threads(database, nodes, durability):
    ids = []
    with open_saver(database) as saver:
        graph = plain_graph(saver, *nodes)
        for thread in (config(uuid4().hex), config(uuid4().hex)):
            for _ in range(3):
                state = graph.invoke({"messages": "hello"}, thread, durability=durability)
                assert graph.get_state(thread).values == state
            ids += [message.id for message in state["messages"]]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("seed", range(5))
def test_deltas_merge_as_add_messages_does(seed):
    random, history, batches = Random(seed), [], []
    for number in range(60):
        known = [random.choice(history).id for _ in range(2)] if history else []
        choices = [HumanMessage(str(number), id=str(number)), *(AIMessage("edit", id=own) for own in known)]
        choices += [RemoveMessage(own) for own in known]
        batch = random.sample(choices, min(len(choices), 2))
        if number % 25 == 24:
            batch = [RemoveMessage(REMOVE_ALL_MESSAGES), choices[0]]
        batches.append(batch)
        history = add_messages(history, batch)
        assert StateGraph(LongThreadState).channels["messages"].reducer([], batches) == history


def test_a_change_that_a_hook_makes_in_place_is_stored_in_a_long_thread():
    @after_model
    def redact(state, runtime):
        question, answer = state["messages"]
        question.content = "***"
        answer.additional_kwargs["checked"] = True

    agent = create_agent(
        ScriptedModel(["hi"]), middleware=[redact], state_schema=LongThreadState, checkpointer=InMemorySaver()
    )
    agent.invoke(HELLO, THREAD)
    question, answer = agent.get_state(THREAD).values["messages"]
    assert question.text == "***"
    assert answer.additional_kwargs == {"checked": True}
