"""Stored threads: their size, their list, their lock and their deletion."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from langchain.agents import create_agent as stock_agent
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from tests.durability.worker import config, open_saver
from tests.support.databases import execute
from tests.support.streams import call_reply, text_reply
from toolwire.cli.database import Database
from toolwire.hooks import ThreadLock, create_agent
from toolwire.testing import ScriptedModel

TOOLWIRE = [sys.executable, "-m", "toolwire"]


def stored_bytes(database):
    if not database.startswith("postgres"):
        return Path(database).stat().st_size
    tables = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")
    sizes = (f"SELECT COALESCE(SUM(LENGTH(row::text)), 0) FROM {table} AS row" for table in tables)
    return sum(execute(database, query)[0][0] for query in sizes)


def store_with_the_library(database, thread, build=stock_agent):
    with open_saver(database) as saver:
        saver.setup()
        agent = build(ScriptedModel(["One.", "Two."]), checkpointer=saver)
        for text in ("hello", "again"):
            agent.invoke({"messages": text}, config(thread))
        return len(list(saver.list(config(thread))))


@pytest.mark.parametrize("shape", ["many turns", "one long turn"])
def test_a_thread_takes_room_in_proportion_to_its_text(toolwire, server, at, notes, database, shape):
    texts = [os.urandom(5000).hex() for _ in range(12)]
    if shape == "many turns":
        server.replies, said = [text_reply(text) for text in texts], b"Go on\n" * len(texts)
    else:
        server.replies = [*(call_reply("note", {"text": text[:5000]}) for text in texts), text_reply("Done.")]
        said = b"Go\n"
    toolwire("chat", "--thread", "t", "--tools", notes.tools, *at, stdin=said)

    assert execute(database, "SELECT COUNT(*) FROM checkpoints") == [(1,)]
    assert stored_bytes(database) < 5 * len("".join(texts))
    with open_saver(database) as saver:
        stored = create_agent(ScriptedModel(), checkpointer=saver).get_state(config("t")).values["messages"]
    assert len(stored) == (24 if shape == "many turns" else 26)


@pytest.mark.parametrize("build", [create_agent, stock_agent], ids=["toolwire", "langchain"])
def test_another_programs_thread_goes_on_and_keeps_its_checkpoints(toolwire, server, at, database, build):
    count = store_with_the_library(database, "t", build)
    server.replies = [text_reply("Three."), text_reply("Four.")]
    for text in ("more", "last"):
        toolwire("run", text, "--thread", "t", *at)
    sent = [message["content"] for message in server.bodies[-1]["messages"]]
    assert sent == ["hello", "One.", "again", "Two.", "more", "Three.", "last"]
    [listed] = toolwire("threads", "--json").json
    assert listed["messages"] == 8
    assert listed["first"] == "hello"
    with open_saver(database) as saver:
        earlier = list(saver.list(config("t")))[::-1]
    assert [own.metadata["step"] for own in earlier[:count]] == list(range(-1, count - 1))


def test_listing_decodes_no_checkpoint(toolwire, server, at, database, monkeypatch):
    server.respond = lambda body: text_reply("Hi.")
    toolwire("run", "你好", "--thread", "old", *at)
    toolwire("chat", "--thread", "new", *at, stdin=b"a\0b\nc\n")
    monkeypatch.setattr(JsonPlusSerializer, "loads_typed", None)
    listed = toolwire("threads", "--json").json
    assert [(own["thread"], own["messages"], own["first"]) for own in listed] == [
        ("new", 4, "a\0b"),
        ("old", 2, "你好"),
    ]


def test_a_damaged_thread_is_named_and_can_be_deleted(toolwire, database):
    for thread in ("good", "bad"):
        store_with_the_library(database, thread)
    place = "checkpoint_blobs SET blob" if database.startswith("postgres") else "checkpoints SET checkpoint"
    execute(database, f"UPDATE {place} = 'junk' WHERE thread_id = 'bad'")
    listed = toolwire("threads", "--json").json
    assert [(own["thread"], own["messages"], "error" in own) for own in listed] == [
        ("bad", 0, True),
        ("good", 4, False),
    ]
    assert "damaged" in toolwire("threads").out
    shown = toolwire("threads", "bad")
    assert shown.code == 1
    assert ("'bad' is damaged" in shown.err) is True

    assert toolwire("threads", "bad", "--delete").code == 0
    assert [own["thread"] for own in toolwire("threads", "--json").json] == ["good"]
    assert toolwire("threads", "bad", "--delete").code == 2
    assert toolwire("threads", "--delete").code == 2


def test_deleting_gives_the_room_back(toolwire, server, at, database):
    server.replies = [text_reply(os.urandom(100_000).hex())]
    toolwire("run", "Go", "--thread", "t", *at)
    toolwire("threads", "t", "--delete")
    assert stored_bytes(database) < 30_000


@pytest.mark.parametrize("table", ["orders", "checkpoints"])
@pytest.mark.parametrize(("words", "code"), [([], 0), (["t"], 2), (["t", "--delete"], 2)])
def test_an_unrelated_sqlite_file_is_left_as_it_was(toolwire, table, words, code):
    execute("shop.db", f"CREATE TABLE {table} (id)")
    before = Path("shop.db").read_bytes()
    assert toolwire("threads", *words, "--db", "shop.db").code == code
    assert Path("shop.db").read_bytes() == before
    assert list(Path().iterdir()) == [Path("shop.db")]


@pytest.mark.parametrize("name", ["", " "])
def test_an_empty_thread_name_is_refused(toolwire, server, at, name):
    result = toolwire("run", "Go", "--thread", name, *at)
    assert result.code == 2
    assert ("--thread is empty" in result.err) is True
    assert server.bodies == []


def test_a_thread_that_is_in_use_is_refused_but_can_be_read(toolwire, server, at, notes, database):
    server.replies = [call_reply("note", {"text": "milk"}), text_reply("Done.")]
    options = ["--thread", "t", "--tools", notes.tools, "--approve", "note", *at]
    toolwire("run", "Go", *options)
    with ThreadLock(database, "t"):
        for words in (
            ["run", "--decide", "approve", *options],
            ["chat", *options],
            ["threads", "t", "--delete"],
        ):
            result = toolwire(*words)
            assert result.code == 1
            assert ("'t' is in use" in result.err) is True
            assert notes.written() == []
        assert toolwire("threads", "t").code == 0
    assert toolwire("run", "--decide", "approve", *options).out == "Done.\n"
    assert notes.written() == ["milk"]


def test_first_starts_do_not_race_in_the_set_up(database):
    together = threading.Barrier(6)

    async def start():
        together.wait()
        async with Database(database, create=True).open() as saver:
            return await saver.has_tables()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda _: asyncio.run(start()), range(6))) == [True] * 6


@pytest.mark.sweep
def test_two_approvals_at_once_run_the_call_once(toolwire, server, at, notes, database):
    server.replies = [call_reply("note", {"text": "refund"}), text_reply("Done.")]
    options = ["--thread", "t", "--tools", str(notes.tools), "--approve", "note", *at]
    toolwire("run", "Go", *options)
    both = [subprocess.Popen([*TOOLWIRE, "run", "--decide", "approve", *options]) for _ in range(2)]
    assert sorted(process.wait() == 0 for process in both) == [False, True]
    assert notes.written() == ["refund"]


@pytest.mark.sweep
@pytest.mark.parametrize("redirection", ["<&-", ">&-", "<&- >&- 2>&-"])
@pytest.mark.parametrize("words", [["run", "Go", "--json"], ["chat"]])
def test_a_closed_stream_is_the_null_device(server, at, redirection, words):
    server.replies = [text_reply("Hi.")]
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *TOOLWIRE, *words, *at]
    done = subprocess.run(command, input="", capture_output=True, text=True, check=False)
    assert done.returncode == 0
    assert ("error" in done.stderr) is False
    assert len(server.bodies) == (words[0] == "run")
