"""Wrote stored/ on release 0.2.0. It needs an empty database in TOOLWIRE_TEST_POSTGRES_URL."""

import os
import signal
import sqlite3
import subprocess
import tempfile
from pathlib import Path

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from program import agent

from toolwire.testing import call

STORED = Path(__file__).with_name("stored")
TURNS = {
    "window": ["one", "secret", "forget", "four"],
    "overwritten": ["one", "start over", "three"],
}


def config(thread):
    return {"configurable": {"thread_id": thread}}


def write(connect):
    with connect() as saver:
        saver.setup()
        for thread, turns in TURNS.items():
            for text in turns:
                agent(saver, ["ok"]).invoke({"messages": text}, config(thread))
        calls = [call("look", number=number) for number in range(4)]
        agent(saver, [calls, "ok"]).invoke({"messages": [("user", "look")]}, config("parallel"))
        for thread, mode in [("paused", "batched"), ("batched", "batched"), ("per_call", "per_call")]:
            agent(saver, [call("pay")], mode=mode).invoke({"messages": "pay"}, config(thread))
    for mode, answer in [
        ("batched", {"decisions": [{"type": "approve"}]}),
        ("per_call", {"type": "approve"}),
    ]:
        if not os.fork():  # This process is killed inside the approved call.
            with connect() as saver:
                dying = agent(saver, [], lambda _: os.kill(os.getpid(), signal.SIGKILL), mode)
                dying.invoke(Command(resume=answer), config(mode))
        os.wait()


with tempfile.TemporaryDirectory() as folder:
    write(lambda: SqliteSaver.from_conn_string(f"{folder}/threads.db"))
    (STORED / "threads.sqlite.sql").write_text(
        "\n".join(sqlite3.connect(f"{folder}/threads.db").iterdump()) + "\n"
    )

url = os.environ["TOOLWIRE_TEST_POSTGRES_URL"]
write(lambda: PostgresSaver.from_conn_string(url))
command = ["pg_dump", "--data-only", "--column-inserts", "--exclude-table=checkpoint_migrations", url]
dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
rows = [line.replace("INTO public.", "INTO ") for line in dump.splitlines() if line.startswith("INSERT")]
(STORED / "threads.postgres.sql").write_text("\n".join(rows) + "\n")
