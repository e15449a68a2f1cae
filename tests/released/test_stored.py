"""What release 0.1.0 stored still opens, and its threads go on."""

import importlib
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from langgraph.cache.sqlite import SqliteCache
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command

from tests.durability.worker import config, open_saver
from tests.support.databases import execute
from tests.support.streams import text_reply
from toolwire import ChatToolwire, create_agent
from toolwire.testing import replay

RELEASE = Path(__file__).with_name("0.1.0")
PROGRAM = str(RELEASE / "program.py")
LIBRARY_THREADS = ["agent", "unfused", "long", "own-hook", "loop"]
REFUNDED = ["Refund A7", "", "refunded A7", "Done."]


@pytest.fixture
def program(monkeypatch):
    """Imported by name, because a cache entry names its `Order` class."""
    monkeypatch.syspath_prepend(RELEASE)
    return importlib.import_module("program")


@pytest.fixture(params=["0.1.0", "0.1.0-last"])
def stored(request):
    return RELEASE.with_name(request.param) / "stored"


def restore_sqlite(path, dump):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(dump.read_text("utf-8"))


@pytest.fixture
def threads(database, server, stored):
    server.respond = lambda body: text_reply("Done.")
    if database.startswith("postgres"):
        with open_saver(database) as saver:
            saver.setup()
        execute(database, (stored / "threads.postgres.sql").read_text("utf-8"))
    else:
        restore_sqlite(database, stored / "threads.sqlite.sql")
    return database


def texts(state):
    return [message.text for message in state["messages"]]


def test_every_thread_is_listed(threads, toolwire):
    listed = {own["thread"]: (own["messages"], own["paused"]) for own in toolwire("threads", "--json").json}
    paused = dict.fromkeys(["paused", "per-call", *LIBRARY_THREADS], (2, True))
    assert listed == {"answered": (6, False), "cut-off": (4, False), **paused}


def test_an_answered_thread_opens_whole_and_goes_on(threads, toolwire, server, at):
    assert "thinking A greeting.\nanswer   你好!" in toolwire("threads", "answered").out
    for text in ("Thanks", "Bye"):
        assert toolwire("run", text, "--thread", "answered", *at).out == "Done.\n"
    sent = [message["content"] or "" for message in server.bodies[-1]["messages"]]
    assert sent == ["Hello", "你好!", *REFUNDED, "Thanks", "Done.", "Bye"]


def test_a_thread_with_an_invalid_call_goes_on(threads, toolwire, server, at):
    assert 'invalid  refund {"order": "A' in toolwire("threads", "cut-off").out
    assert toolwire("run", "Thanks", "--thread", "cut-off", *at).out == "Done.\n"
    roles = [message["role"] for message in server.bodies[0]["messages"]]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]


@pytest.mark.parametrize("thread", ["paused", "per-call"])
@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_a_paused_command_is_decided(threads, toolwire, server, at, thread, decision):
    report = toolwire("run", "--decide", decision, "--thread", thread, "--tools", PROGRAM, "--json", *at).json
    [call] = report["tool_calls"]
    assert report["answer"] == "Done."
    assert len(server.bodies) == 1
    assert (call["result"] == "refunded A7") == (decision == "approve")


def test_paused_agents_and_graphs_resume(program, threads, server):
    with open_saver(threads) as saver:
        agents = program.agents(ChatToolwire(model="m", base_url=server.url), saver)
        for thread in LIBRARY_THREADS:
            approval = Command(resume={"decisions": [{"type": "approve"}]})
            assert texts(agents[thread].invoke(approval, config(thread))) == REFUNDED, thread
    assert len(server.bodies) == len(LIBRARY_THREADS)


@pytest.mark.parametrize("name", ["plain", "scoped", "provider", "settings", "format", "structured"])
def test_cache_entries_hit(program, name, stored):
    restore_sqlite("cache.db", stored / "cache.sqlite.sql")
    agents = program.cached_agents(lambda request: pytest.fail("a miss"), SqliteCache(path="cache.db"))
    state = agents[name].invoke({"messages": "Refund A7"})
    if name == "structured":
        assert state["structured_response"].order == "A7"
    else:
        assert texts(state) == REFUNDED


def test_the_recording_replays_and_parses(program, toolwire, stored):
    recording = stored / "recording.jsonl"
    state = create_agent(replay(recording), program.tools).invoke({"messages": "Refund A7"})
    assert texts(state) == REFUNDED
    assert state["messages"][1].additional_kwargs["reasoning_content"] == "Pay it."
    parsed = toolwire("parse", recording)
    assert parsed.code == 0
    assert ('"order": "A7"' in parsed.out) is True
    assert ("Done." in parsed.out) is True


def test_a_reply_that_a_state_held_is_still_a_reply():
    [reply] = JsonPlusSerializer().loads_typed(("msgpack", (RELEASE / "reply.msgpack").read_bytes()))
    message = reply.to_message()
    assert message.text == "Hi"
    assert message.tool_calls[0]["id"] == "a"
    assert message.invalid_tool_calls[0]["args"] == "{"
