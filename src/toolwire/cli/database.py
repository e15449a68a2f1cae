"""Opens the database that `--db` names, with the SQL that LangGraph's checkpointers lack."""

import json
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import aiosqlite
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, ChannelVersions, Checkpoint
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from platformdirs import user_data_path

from toolwire.cli.terminal import missing_extra
from toolwire.core.errors import ToolwireError, UsageError
from toolwire.hooks.thread_lock import PoolerError, ThreadLock, is_postgres_url

# LangGraph's checkpointers, with the SQL that their interface lacks: pruning and a cheap listing.
#
# This file is the only one that knows the layout of their tables.

# The metadata key of a checkpoint's summary. It also marks the checkpoint as one that may be pruned.
SUMMARY_KEY = "toolwire_summary_v1"


@dataclass
class LatestCheckpoint:
    thread: str
    summary: str | None
    has_interrupt: bool


def summarize(updated: str, messages: Sequence[BaseMessage]) -> dict[str, Any]:
    first = next((message.text for message in messages if message.type == "human"), "")
    return {"updated": updated, "messages": len(messages), "first": first}


class PruningSaver(BaseCheckpointSaver[str], ABC):
    """Keeps a thread's size in proportion to its conversation.

    Each checkpoint holds the whole history, so a new one replaces its parent. Checkpoints that
    another program or release 0.1.0 stored have no summary, and are never removed.
    """

    _checkpoint_writes_table: str
    _summary_column: str
    _tables_query: str

    @abstractmethod
    async def _execute(self, statement: str, *values: str) -> list[Sequence[Any]]:
        """Run and commit one statement, whose placeholders are question marks."""

    async def aput(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: ChannelVersions
    ) -> RunnableConfig:
        place = config["configurable"]
        # A middleware's own DeltaChannel is rebuilt from earlier checkpoints, so those have to stay.
        if metadata.get("counters_since_delta_snapshot") or place.get("checkpoint_ns"):
            return await super().aput(config, checkpoint, metadata, new_versions)
        summary = summarize(checkpoint["ts"], checkpoint["channel_values"].get("messages", ()))
        # As ASCII text, because Postgres's jsonb refuses a NUL or half a surrogate pair.
        metadata = {**metadata, SUMMARY_KEY: json.dumps(summary)}
        stored = await super().aput(config, checkpoint, metadata, new_versions)
        if parent := place.get("checkpoint_id"):
            await self._prune(place["thread_id"], parent)
        return stored

    async def _prune(self, thread: str, checkpoint_id: str) -> None:
        in_thread = "thread_id = ? AND checkpoint_ns = ''"
        await self._execute(
            f"""DELETE FROM checkpoints
            WHERE {in_thread} AND checkpoint_id = ? AND {self._summary_column} IS NOT NULL""",
            *(thread, checkpoint_id),
        )
        await self._execute(
            f"""DELETE FROM {self._checkpoint_writes_table} WHERE {in_thread} AND checkpoint_id <= ?
            AND checkpoint_id NOT IN (SELECT checkpoint_id FROM checkpoints WHERE {in_thread})""",
            *(thread, checkpoint_id, thread),
        )

    async def has_tables(self) -> bool:
        return len(await self._execute(self._tables_query)) == 2

    async def has_thread(self, thread: str) -> bool:
        return bool(await self._execute("SELECT 1 FROM checkpoints WHERE thread_id = ? LIMIT 1", thread))

    async def latest_checkpoints(self) -> list[LatestCheckpoint]:
        """One for each thread, the newest first. No message is read."""
        rows = await self._execute(
            f"""SELECT thread_id, {self._summary_column} AS summary, EXISTS (
                SELECT 1 FROM {self._checkpoint_writes_table} AS pending
                WHERE pending.thread_id = latest.thread_id AND pending.checkpoint_ns = ''
                AND pending.checkpoint_id = latest.checkpoint_id AND channel = '__interrupt__'
            ) AS has_interrupt
            FROM (
                SELECT thread_id, checkpoint_ns, MAX(checkpoint_id) AS checkpoint_id
                FROM checkpoints WHERE checkpoint_ns = '' GROUP BY thread_id, checkpoint_ns
            ) AS latest JOIN checkpoints USING (thread_id, checkpoint_ns, checkpoint_id)
            ORDER BY checkpoint_id DESC"""
        )
        return [LatestCheckpoint(*row) for row in rows]


class SqliteThreads(PruningSaver, AsyncSqliteSaver):
    _checkpoint_writes_table = "writes"
    _summary_column = f"""CASE WHEN json_valid(CAST(metadata AS TEXT))
        THEN json_extract(CAST(metadata AS TEXT), '$.{SUMMARY_KEY}') END"""
    _tables_query = """SELECT 1 FROM sqlite_master
        WHERE type = 'table' AND name IN ('checkpoints', 'writes') AND sql LIKE '%checkpoint_ns%'"""

    async def _execute(self, statement: str, *values: str) -> list[Sequence[Any]]:
        async with self.lock:
            rows = await self.conn.execute_fetchall(statement, values)
            await self.conn.commit()
        return list(rows)

    async def adelete_thread(self, thread_id: str) -> None:
        await super().adelete_thread(thread_id)
        with suppress(sqlite3.OperationalError):  # While others write, the file keeps its size.
            await self._execute("VACUUM")


def postgres_threads() -> Any:
    """The class for Postgres, made on demand because its base is in an extra."""
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver

    class PostgresThreads(PruningSaver, AsyncPostgresSaver):
        conn: Any
        _checkpoint_writes_table = "checkpoint_writes"
        _summary_column = f"metadata ->> '{SUMMARY_KEY}'"
        _tables_query = """SELECT 1 FROM unnest(ARRAY['checkpoints', 'checkpoint_writes']) AS name
            WHERE to_regclass(name) IS NOT NULL"""

        async def _execute(self, statement: str, *values: str) -> list[Sequence[Any]]:
            async with self.lock:
                cursor = await self.conn.execute(statement.replace("?", "%s"), values)
                return [list(row.values()) for row in await cursor.fetchall()] if cursor.description else []

        async def _prune(self, thread: str, checkpoint_id: str) -> None:
            await super()._prune(thread, checkpoint_id)
            await self._execute(
                """DELETE FROM checkpoint_blobs WHERE thread_id = ? AND checkpoint_ns = ''
                AND (channel, version) NOT IN (
                    SELECT key, value FROM checkpoints, jsonb_each_text(checkpoint -> 'channel_versions')
                    WHERE thread_id = ? AND checkpoint_ns = ''
                )""",
                *(thread, thread),
            )

    return PostgresThreads


# Opening the database, and explaining its errors.

_IN_MEMORY = ":memory:"
_BUSY_SECONDS = 60
# Locked like a thread, so that two first starts do not both create the tables.
_SETUP_LOCK = "\x01toolwire setup"


class Database:
    """A SQLite file or a Postgres server.

    With `create=False`, no file and no table is created.
    """

    def __init__(self, option: str | None, *, create: bool) -> None:
        self._create = create
        self._is_postgres = is_postgres_url(option or "")
        if option and self._is_postgres:
            if not (find_spec("psycopg") and find_spec("langgraph.checkpoint.postgres")):
                raise missing_extra("Postgres", "postgres")
            self._location = option
        else:
            self._location = _sqlite_file(option, create)

    @contextmanager
    def lock(self, thread: str, *, wait: float = 0) -> Iterator[None]:
        with ExitStack() as held:
            if self._location != _IN_MEMORY:
                # Errors are explained only here, since a tool may have database errors of its own.
                # Behind a pooler there is no lock, and the later of two runs takes the thread over.
                with self._explained_errors(), suppress(PoolerError):
                    held.enter_context(ThreadLock(self._location, thread, wait=wait))
            yield

    @asynccontextmanager
    async def open(self) -> AsyncIterator[PruningSaver]:
        with self._explained_errors():
            async with self._connect() as saver:
                if self._create:
                    with self.lock(_SETUP_LOCK, wait=_BUSY_SECONDS):
                        await saver.setup()
                yield saver

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[Any]:
        if self._is_postgres:
            async with postgres_threads().from_conn_string(self._location) as saver:
                yield saver
        else:
            async with aiosqlite.connect(self._location, timeout=_BUSY_SECONDS) as connection:
                yield SqliteThreads(connection)

    def _explained_errors(self) -> AbstractContextManager[None]:
        return _postgres_errors() if self._is_postgres else _sqlite_errors(self._location)


def _sqlite_file(option: str | None, create: bool) -> str:
    if option and "://" in option and not option.startswith("sqlite:///"):
        raise UsageError("--db takes a SQLite file or a postgresql:// URL.")
    default = user_data_path("toolwire", appauthor=False) / "threads.sqlite"
    path = Path(option.removeprefix("sqlite:///")).expanduser() if option else default
    if path.is_dir():
        raise UsageError(f"{path} is a folder. --db takes a SQLite file or a postgresql:// URL.")
    if create:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    elif not path.exists():
        if option:
            raise UsageError(f"There is no database {path}.")
        return _IN_MEMORY  # Nothing has been stored yet.
    return str(path)


@contextmanager
def _sqlite_errors(path: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise ToolwireError(f"Cannot use {path} as a database of threads: {error}.") from error


@contextmanager
def _postgres_errors() -> Iterator[None]:
    import psycopg

    try:
        yield
    except psycopg.OperationalError as error:
        raise ToolwireError(f"Cannot use the Postgres server: {error} Check --db.") from None
    except psycopg.ProgrammingError as error:
        # psycopg's message about a malformed URL quotes the password.
        cause = error if error.sqlstate else "the URL is malformed"
        raise ToolwireError(f"Cannot use the Postgres server: {cause}. Check --db.") from None
