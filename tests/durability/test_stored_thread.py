"""paused_threads.sql was stored by toolwire 0.1.0. Never write it again: add a file for a new layout."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from tests.durability.worker import build, config, entries


@pytest.fixture
def saver():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        connection.executescript(Path(__file__).with_name("paused_threads.sql").read_text())
        # This serialiser rebuilds only the types that LangGraph itself allows.
        yield SqliteSaver(connection, serde=JsonPlusSerializer(allowed_msgpack_modules=None))


@pytest.mark.parametrize("thread", ["plain", "long"])
def test_it_opens_and_resumes(saver, thread, tmp_path, caplog):
    ledger = tmp_path / "ledger"
    agent = build(saver, ledger, approval=True, long_thread=thread == "long")
    paused = agent.get_state(config(thread))
    assert paused.interrupts[0].value["action_requests"][0]["args"] == {"number": 0}

    result = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config(thread))
    assert [message.text for message in result["messages"]] == [
        "[This message was withheld.]",
        "Sorry, I can't help with that.",
        *("pay them all", "", "paid 0", "all paid"),
    ]
    assert entries(ledger) == [f"tool 0 {paused.values['messages'][-1].tool_calls[0]['id']}", "model 1"]
    assert caplog.messages == []
