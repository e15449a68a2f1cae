"""An agent that notes each model and tool call in a file, for tests to run in other processes."""

import json
import threading
import time
from pathlib import Path

from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelCallLimitMiddleware, before_agent
from langchain.tools import ToolRuntime
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from toolwire import ChatToolwire, create_agent
from toolwire.hooks import ThreadBusyError, ThreadLock
from toolwire.middleware import MessageQuota, WordGuard

START = {"messages": [("user", "pay them all")]}


def open_saver(location):
    if location.startswith("postgres"):
        from langgraph.checkpoint.postgres import PostgresSaver

        return PostgresSaver.from_conn_string(location)
    return SqliteSaver.from_conn_string(location)


def config(thread):
    return {"configurable": {"thread_id": thread}}


def build(saver, ledger, *, rounds=1, approval=False, seconds=0, more=()):
    def note(line):
        with Path(ledger).open("a") as file:
            file.write(f"{line}\n")

    def pay(number: int, runtime: ToolRuntime) -> str:
        """Pay an invoice."""
        note(f"tool {number} {runtime.tool_call_id}")
        time.sleep(seconds)
        return f"paid {number}"

    def model(messages, tools):
        number = sum(message["role"] == "tool" for message in messages)
        note(f"model {number}")
        if number == rounds:
            yield "all paid"
            return
        call = {"index": 0, "function": {"name": "pay", "arguments": json.dumps({"number": number})}}
        yield {"choices": [{"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}

    middleware = [WordGuard(["password"]), MessageQuota(100), ModelCallLimitMiddleware(thread_limit=100)]
    return create_agent(
        ChatToolwire.from_stream(model),
        [pay],
        middleware=[*middleware, *more, HumanInTheLoopMiddleware({"pay": approval})],
        checkpointer=saver,
    )


def work(database, ledger, thread, given, *, linger=False, **options):
    with open_saver(database) as saver:
        build(saver, ledger, **options).invoke(given, config(thread))
        if linger:
            threading.Event().wait(60)


def race(database, ledger, threads, given, start, refused):
    """For each thread, wait for the other worker, and then give the same input as it does."""
    with open_saver(database) as saver:
        for thread in threads:
            agent = build(saver, f"{ledger}{thread}", approval=True, seconds=0.02)
            start.wait(60)
            try:
                agent.invoke(given, config(thread))
            except ThreadBusyError:
                refused.put(thread)


def approve_all(database, ledger, thread, given, **options):
    with open_saver(database) as saver:
        agent = build(saver, ledger, approval=True, **options)
        while "__interrupt__" in agent.invoke(given, config(thread)):
            pass
        threading.Event().wait(60)


def serve_through_pooler(url, ledger, threads, together):
    """Take each thread through an approval. The workers wait for each other in the middle of a run."""
    import psycopg
    from langgraph.checkpoint.postgres import PostgresSaver

    @before_agent
    def meet(state, runtime):
        together.wait(60)

    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
        for thread in threads:
            agent = build(PostgresSaver(connection), f"{ledger}{thread}", approval=True, more=[meet])
            agent.invoke(START, config(thread))
            agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config(thread))


def hold_lock(database, thread, held):
    with ThreadLock(database, thread):
        held.set()
        threading.Event().wait(60)


def entries(ledger):
    return Path(ledger).read_text().splitlines() if Path(ledger).exists() else []
