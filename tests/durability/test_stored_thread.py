"""How threads are stored.

paused_threads.sql is from toolwire 0.1.0, and delta_threads.sql from 0.2.0 on LangGraph 1.3.6. Never write
either again: add a file for a new layout.
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from uuid import uuid4

import pytest
from langchain.agents import AgentState
from langchain.agents import create_agent as stock_agent
from langchain.agents.middleware import after_model
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import MessagesState
from langgraph.types import Command

from tests.durability.worker import build, config, entries, open_saver
from tests.hooks.support import HELLO, THREAD, echo, texts
from toolwire import create_agent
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


class Notes(AgentState):
    notes: str


@pytest.mark.parametrize("schema", [None, Notes, MessagesState])
def test_a_thread_grows_with_its_text(schema):
    assert stored_bytes(60, state_schema=schema) < 4.5 * stored_bytes(15, state_schema=schema)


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


def test_a_saver_that_keeps_only_the_latest_checkpoint_gets_the_whole_history():
    class Latest(InMemorySaver):
        keeps_every_checkpoint = False

    saver = Latest()
    create_agent(ScriptedModel(["hi"]), checkpointer=saver).invoke(HELLO, THREAD)
    assert texts(saver.get(THREAD)["channel_values"]) == ["hello", "hi"]


def test_a_change_that_a_hook_makes_in_place_is_stored():
    @after_model
    def redact(state, runtime):
        question, answer = state["messages"]
        question.content = "***"
        answer.additional_kwargs["checked"] = True

    agent = create_agent(ScriptedModel(["hi"]), middleware=[redact], checkpointer=InMemorySaver())
    agent.invoke(HELLO, THREAD)
    question, answer = agent.get_state(THREAD).values["messages"]
    assert question.text == "***"
    assert answer.additional_kwargs == {"checked": True}
