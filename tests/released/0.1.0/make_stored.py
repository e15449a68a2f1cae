"""Wrote `stored/`. It ran in this folder, with release 0.1.0's `src` and root on PYTHONPATH.

Its argument is the URL of an empty Postgres database.
"""

import json
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx2
import program
from langgraph.cache.sqlite import SqliteCache
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from tests.support.server import Server
from tests.support.streams import call_reply, delta, events, text_reply

from toolwire import ChatToolwire, create_agent
from toolwire.testing import record


def respond(body):
    said = body["messages"][-1]["content"]
    if said == "Hello":
        return [delta(reasoning_content="A greeting."), *text_reply("你好!")]
    if said == "Refund A7, cut off":
        return call_reply("refund", '{"order": "A', "length")
    if said != "Refund A7":
        return text_reply("Done.")
    if "tools" not in body:
        return text_reply('<tool_call>{"name": "refund", "arguments": {"order": "A7"}}</tool_call>')
    name = body["tools"][0]["function"]["name"]
    return [delta(reasoning_content="Pay it."), *call_reply(name, {"order": "A7"})]


def store_threads(server, database, saver):
    def run(thread, text, *options):
        place = ["--base-url", server.url, "--model", "m", "--db", database, "--thread", thread]
        command = [sys.executable, "-m", "toolwire", "run", text, "--tools", "program.py", *place, *options]
        assert subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode in (0, 3)

    run("answered", "Hello")
    run("answered", "Refund A7")
    run("cut-off", "Refund A7, cut off")
    run("paused", "Refund A7", "--approve", "refund")
    run("per-call", "Refund A7", "--middleware", "program.py:per_call")
    model = ChatToolwire(model="m", base_url=server.url)
    for thread, agent in program.agents(model, saver).items():
        agent.invoke({"messages": "Refund A7"}, {"configurable": {"thread_id": thread}})


def dump(database, name):
    Path("stored", name).write_text("\n".join(sqlite3.connect(database).iterdump()) + "\n", "utf-8")


def answer(request):
    body = events(respond(json.loads(request.content)))
    return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body)


with Server(respond) as server, tempfile.TemporaryDirectory() as folder:
    with SqliteSaver.from_conn_string(f"{folder}/threads.db") as saver:
        store_threads(server, f"{folder}/threads.db", saver)
    dump(f"{folder}/threads.db", "threads.sqlite.sql")

    with PostgresSaver.from_conn_string(sys.argv[1]) as saver:
        store_threads(server, sys.argv[1], saver)
    options = ["--data-only", "--column-inserts", "--exclude-table=checkpoint_migrations"]
    lines = subprocess.check_output(["pg_dump", *options, sys.argv[1]], text=True).splitlines(keepends=True)
    inserts = (line.replace(" public.", " ", 1) for line in lines if line.startswith("INSERT"))
    Path("stored/threads.postgres.sql").write_text("".join(inserts), "utf-8")

    for agent in program.cached_agents(answer, SqliteCache(path=f"{folder}/cache.db")).values():
        agent.invoke({"messages": "Refund A7"})
    dump(f"{folder}/cache.db", "cache.sqlite.sql")

    client = record("stored/recording.jsonl", transport=httpx2.MockTransport(answer))
    model = ChatToolwire(model="m", base_url="http://127.0.0.1/v1", http_client=client)
    create_agent(model, program.tools).invoke({"messages": "Refund A7"})
