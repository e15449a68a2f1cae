"""Stored conversations: LangGraph's checkpointers, on SQLite or Postgres."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Interrupt
from platformdirs import user_data_path

from toolwire.errors import ToolwireError, UsageError
from toolwire.hooks import LongThreadState

Saver = BaseCheckpointSaver[Any]


@dataclass
class StoredThread:
    name: str
    updated: str
    messages: list[BaseMessage]
    pauses: list[Interrupt]


@asynccontextmanager
async def open_saver(database: str | None, *, create: bool = True) -> AsyncIterator[Saver]:
    is_postgres = (database or "").startswith(("postgres://", "postgresql://"))
    async with _postgres(database or "") if is_postgres else _sqlite(database or "", create) as saver:
        yield saver


async def read_thread(saver: Saver, name: str) -> StoredThread | None:
    """A thread as its checkpoint has it, so that reading needs neither its model nor its tools."""
    stored = await saver.aget_tuple({"configurable": {"thread_id": name}})
    if stored is None:
        return None
    writes = stored.pending_writes or []
    finished = {task for task, channel, _ in writes if channel == "messages"}
    # A task that failed after its answer keeps that answer, and would follow it whatever is decided next.
    answered, failed = (
        {task for task, channel, _ in writes if channel == name} for name in ("__resume__", "__error__")
    )
    finished |= answered & failed
    pauses = [
        item
        for task, _, value in writes
        for item in (value if isinstance(value, (list, tuple)) else [value])
        if isinstance(item, Interrupt) and task not in finished
    ]
    messages = stored.checkpoint["channel_values"].get("messages")
    if not isinstance(messages, list):
        messages = await _replayed_messages(saver, stored.config)
    return StoredThread(name, stored.checkpoint["ts"], messages, pauses)


async def _replayed_messages(saver: Saver, checkpoint: RunnableConfig) -> list[BaseMessage]:
    """A `DeltaChannel` stores its writes, which only a graph can put together."""
    reader = StateGraph(LongThreadState).add_edge(START, END).compile(saver)
    return list((await reader.aget_state(checkpoint)).values.get("messages", ()))


async def thread_names(saver: Saver) -> set[str]:
    inputs = saver.alist(None, filter={"source": "input"})
    return {stored.config["configurable"]["thread_id"] async for stored in inputs}


@asynccontextmanager
async def _sqlite(database: str, create: bool) -> AsyncIterator[Saver]:
    if "://" in database and not database.startswith("sqlite:///"):
        raise UsageError("--db takes a SQLite file or a postgresql:// URL.")
    if database:
        path = Path(database.removeprefix("sqlite:///")).expanduser()
        if not (create or path.exists()):
            raise UsageError(f"There is no database {path}.")
    else:
        path = user_data_path("toolwire", appauthor=False) / "threads.sqlite"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        async with AsyncSqliteSaver.from_conn_string(str(path)) as saver:
            await saver.setup()
            yield saver
    except sqlite3.Error as error:
        raise ToolwireError(f"Cannot use {path} as a database of threads: {error}.") from error


@asynccontextmanager
async def _postgres(url: str) -> AsyncIterator[Saver]:
    try:
        import psycopg
        from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    except ImportError:
        raise UsageError(
            "Postgres needs the extra 'postgres': "
            'run `uv run --extra postgres ...` or `pip install ".[postgres]"` in the checkout.'
        ) from None
    try:
        async with AsyncPostgresSaver.from_conn_string(url) as saver:
            await saver.setup()
            yield saver
    except psycopg.OperationalError as error:
        raise ToolwireError(f"Cannot use the Postgres server: {error} Check --db.") from None
    except psycopg.ProgrammingError as error:
        # Its complaint about a malformed URL quotes the password.
        cause = error if error.sqlstate else "the URL is malformed"
        raise ToolwireError(f"Cannot use the Postgres server: {cause}. Check --db.") from None
