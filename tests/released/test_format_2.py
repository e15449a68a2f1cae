"""The threads of deltas that release 0.2.0 stored open whole, and go on as whole checkpoints."""

import runpy
from pathlib import Path

import pytest
from langgraph.types import Command

from tests.durability.test_stored_thread import keep_newest
from tests.durability.worker import config, open_saver
from tests.released.test_stored import restore_sqlite, texts
from tests.support.databases import execute
from tests.support.streams import text_reply
from toolwire import HistoryError
from toolwire.hooks import LongThreadState

RELEASE = Path(__file__).with_name("0.2.0")
agent = runpy.run_path(str(RELEASE / "program.py"))["agent"]
HISTORIES = {
    "window": ["***", "ok", "forget", "ok", "four", "ok"],
    "overwritten": ["start over", "ok", "three", "ok"],
    "parallel": ["look", "", "saw 0", "saw 1", "saw 2", "saw 3", "ok"],
}


@pytest.fixture
def saver(database):
    if not database.startswith("postgres"):
        restore_sqlite(database, RELEASE / "stored/threads.sqlite.sql")
    with open_saver(database) as saver:
        saver.setup()
        if database.startswith("postgres"):
            execute(database, (RELEASE / "stored/threads.postgres.sql").read_text("utf-8"))
        yield saver


@pytest.mark.parametrize("schema", [None, LongThreadState])
@pytest.mark.parametrize("thread", HISTORIES)
def test_a_thread_opens_whole_and_goes_on(saver, database, thread, schema):
    today = agent(saver, ["ok"], state_schema=schema)
    assert texts(today.get_state(config(thread)).values) == HISTORIES[thread]
    today.invoke({"messages": "more"}, config(thread))
    if schema is None:
        keep_newest(database, thread, 1)
    assert texts(today.get_state(config(thread)).values) == [*HISTORIES[thread], "more", "ok"]


def test_a_step_that_adds_no_message_stores_the_whole_history_too(saver, database):
    today = agent(saver, [])
    today.update_state(config("window"), None, "tidy.before_model")
    keep_newest(database, "window", 1)
    assert texts(today.get_state(config("window")).values) == HISTORIES["window"]


def test_a_thread_that_was_pruned_as_deltas_is_an_error(saver, database, toolwire):
    keep_newest(database, "window", 5)
    with pytest.raises(HistoryError, match="have been deleted"):
        agent(saver, ["ok"]).invoke({"messages": "more"}, config("window"))
    assert "have been deleted" in toolwire("threads", "window").err


def test_a_command_goes_on_with_a_thread(saver, toolwire, server, at):
    server.respond = lambda body: text_reply("ok")
    for text in ("five", "six"):
        assert toolwire("run", text, "--thread", "window", *at).code == 0
    assert [own["content"] for own in server.bodies[-1]["messages"]] == [
        *HISTORIES["window"],
        "five",
        "ok",
        "six",
    ]


def test_a_paused_call_runs_once(saver):
    paid = []
    for _ in range(2):
        state = agent(saver, ["ok"], paid.append).invoke(approval("batched"), config("paused"))
    assert (texts(state), paid) == (["pay", "", "paid", "ok"], ["paid"])


def approval(mode):
    return Command(resume={"decisions": [{"type": "approve"}]} if mode == "batched" else {"type": "approve"})


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize("is_answer_repeated", [False, True])
def test_a_call_that_was_started_and_killed_needs_a_new_approval(saver, mode, is_answer_repeated):
    paid = []
    today = agent(saver, ["ok"], paid.append, mode)
    paused = today.invoke(approval(mode) if is_answer_repeated else None, config(mode))
    assert "may have run" in repr(paused["__interrupt__"])
    assert paid == []
    assert texts(today.invoke(approval(mode), config(mode)))[-2:] == ["paid", "ok"]
    assert paid == ["paid"]
