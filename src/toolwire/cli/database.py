"""Opens the database that `--db` names, and explains its errors."""

import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import aiosqlite
from platformdirs import user_data_path

from toolwire.cli.savers import PruningSaver, SqliteThreads, postgres_threads
from toolwire.cli.terminal import missing_extra
from toolwire.core.errors import ToolwireError, UsageError
from toolwire.hooks.thread_lock import PoolerError, ThreadLock, is_postgres_url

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
