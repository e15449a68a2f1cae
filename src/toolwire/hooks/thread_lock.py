"""One writer at a time for a stored thread, across processes."""

import asyncio
import hashlib
import math
import re
import time
from contextlib import suppress
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from toolwire.errors import ToolwireError, UsageError

_RETRY_SECONDS = 0.05
# "host=db dbname=app" must not pass for a file name, which would lock only this machine.
_POSTGRES_KEYWORDS = re.compile(r"\s*(host|hostaddr|port|dbname|user|password|service|sslmode)\s*=")


class ThreadBusyError(ToolwireError):
    """Another run holds the `ThreadLock` of this thread."""


class ThreadLock:
    """Keeps two runs from writing one thread at once. Use `with` or `async with`, and one lock for each run.

    The operating system or Postgres releases the lock when its process dies, so no stale lock is left.

    Args:
        database: The checkpointer's SQLite file or Postgres connection string.
        thread_id: The thread to lock.
        wait: How many seconds to wait for another holder before raising `ThreadBusyError`.
            `None` waits without a limit.
    """

    def __init__(self, database: str | PathLike[str], thread_id: object, *, wait: float | None = 0) -> None:
        location = fspath(database)
        self._thread_id = str(thread_id)  # as checkpointers store it
        self._wait = math.inf if wait is None else wait
        is_postgres = is_postgres_url(location) or _POSTGRES_KEYWORDS.match(location)
        backend = _AdvisoryLock if is_postgres else _LockFile
        self._lock = backend(location, self._thread_id)
        self._is_held = False

    def __enter__(self) -> None:
        deadline = self._start()
        try:
            while not self._lock.try_acquire():
                time.sleep(self._next_pause(deadline))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self._lock.release()
        finally:
            self._is_held = False

    async def __aenter__(self) -> None:
        deadline = self._start()
        loop = asyncio.get_running_loop()
        try:
            while not await asyncio.shield(attempt := loop.run_in_executor(None, self._lock.try_acquire)):
                await asyncio.sleep(self._next_pause(deadline))
        except BaseException:
            if attempt.done():
                await self.__aexit__()
            else:  # After a cancel, the attempt goes on in its thread and may still get the lock.
                attempt.add_done_callback(lambda _: self.__exit__())
            raise

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self.__exit__))

    def _start(self) -> float:
        if self._is_held:
            raise UsageError("This ThreadLock is in use. Make a new one for each run.")
        self._is_held = True
        return time.monotonic() + self._wait

    def _next_pause(self, deadline: float) -> float:
        if time.monotonic() >= deadline:
            raise ThreadBusyError(
                f"Thread {self._thread_id!r} is in use by another run. Try again when that run has ended."
            )
        return _RETRY_SECONDS


def is_postgres_url(location: str) -> bool:
    return location.startswith(("postgres://", "postgresql://"))


class _LockFile:
    """An empty file for each thread, in a folder beside the database."""

    def __init__(self, database: str, thread_id: str) -> None:
        if "://" in database or not database.strip():
            raise UsageError("ThreadLock takes the path of a SQLite file, or a postgresql:// URL.")
        name = hashlib.sha256(thread_id.encode(errors="surrogatepass")).hexdigest()[:32]
        self._file = FileLock(f"{Path(database).resolve()}-locks/{name}", thread_local=False)

    def try_acquire(self) -> bool:
        try:
            self._file.acquire(blocking=False)
        except Timeout:
            return False
        return True

    def release(self) -> None:
        self._file.release()


class _AdvisoryLock:
    """A session-level advisory lock, on a connection of its own."""

    def __init__(self, url: str, thread_id: str) -> None:
        self._url = url
        self._thread_id = thread_id
        self._connection: Any = None

    def try_acquire(self) -> bool:
        import psycopg

        self._connection = self._connection or psycopg.connect(self._url, autocommit=True)
        # A blocking pg_advisory_lock would deadlock with CREATE INDEX CONCURRENTLY in a saver's setup().
        query = "SELECT pg_try_advisory_lock(hashtextextended(%s, 0))"
        return bool(self._connection.execute(query, [self._thread_id]).fetchone()[0])

    def release(self) -> None:
        import psycopg

        connection, self._connection = self._connection, None
        if connection is not None:
            # Closing frees the lock too, but later: a run that follows at once would be refused.
            with connection, suppress(psycopg.OperationalError):
                connection.execute("SELECT pg_advisory_unlock_all()")
