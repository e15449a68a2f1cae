"""`ThreadLock`, with which the callers of a thread take turns, across processes."""

import asyncio
import hashlib
import math
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from toolwire.core.errors import ToolwireError, UsageError

_RETRY_SECONDS = 0.05
# "host=db dbname=app" must not pass for a file name, which would lock only this machine.
_POSTGRES_KEYWORDS = re.compile(r"\s*(host|hostaddr|port|dbname|user|password|service|sslmode)\s*=")


class ThreadBusyError(ToolwireError):
    """Another run is writing this thread or has taken it over, or another caller holds its `ThreadLock`."""

    @classmethod
    def of(cls, thread: str) -> "ThreadBusyError":
        return cls(f"Thread {thread!r} is in use by another run. Try again when that run has ended.")


class PoolerError(UsageError):
    """`ThreadLock` was given the address of a connection pooler."""


class _LockTable(Protocol):
    """Takes locks in the name of a whole process. `_ProcessLocks` tells the callers within it apart."""

    @property
    def database(self) -> str:
        """The same for every address of one database."""

    def try_lock(self, thread: str) -> bool: ...

    def unlock(self, thread: str) -> None: ...

    def close(self) -> None: ...


def is_postgres_url(location: str) -> bool:
    return location.startswith(("postgres://", "postgresql://"))


def _table_address(location: str) -> str:
    """A Postgres connection string as it is, or a SQLite file's absolute path."""
    if is_postgres_url(location) or _POSTGRES_KEYWORDS.match(location):
        return location
    if "://" in location or not location.strip():
        raise UsageError("ThreadLock takes the path of a SQLite file, or a postgresql:// URL.")
    return str(Path(location).resolve())


def _open_table(address: str) -> _LockTable:
    return _LockFile(address) if Path(address).is_absolute() else _AdvisoryLocks(address)


class _LockFile:
    """Locks in one empty file beside the database. A thread's lock is a byte-range lock at its hash."""

    def __init__(self, database: str) -> None:
        self.database = database
        Path(database).parent.mkdir(parents=True, exist_ok=True)
        self._file = os.open(f"{database}-lock", os.O_RDWR | os.O_CREAT, 0o666)

    def try_lock(self, thread: str) -> bool:
        try:
            self._set(thread, locked=True)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, thread: str) -> None:
        self._set(thread, locked=False)

    def close(self) -> None:
        os.close(self._file)

    def _set(self, thread: str, *, locked: bool) -> None:
        byte = int.from_bytes(hashlib.sha256(thread.encode(errors="surrogatepass")).digest()[:5])
        if sys.platform == "win32":
            import msvcrt

            os.lseek(self._file, byte, os.SEEK_SET)
            msvcrt.locking(self._file, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)
        else:
            import fcntl

            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN, 1, byte)


class _AdvisoryLocks:
    """Postgres's advisory locks, all on one connection, so that many locks use up no connections."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._connection = self._connect()
        info = self._connection.info
        self._schema = self._connection.execute("SELECT current_schema()").fetchone()[0]
        self.database = f"{info.hostaddr or info.host}:{info.port}/{info.dbname}/{self._schema}"

    def try_lock(self, thread: str) -> bool:
        import psycopg

        # A blocking pg_advisory_lock would deadlock with CREATE INDEX CONCURRENTLY in a saver's setup().
        query = "SELECT pg_try_advisory_lock(hashtextextended(%s, 0))"
        try:
            return bool(self._connection.execute(query, [self._name(thread)]).fetchone()[0])
        except psycopg.OperationalError:  # The server has restarted, and its locks are gone.
            self._connection.close()
            self._connection = self._connect()
            return bool(self._connection.execute(query, [self._name(thread)]).fetchone()[0])

    def unlock(self, thread: str) -> None:
        import psycopg

        with suppress(psycopg.OperationalError):
            self._connection.execute(
                "SELECT pg_advisory_unlock(hashtextextended(%s, 0))", [self._name(thread)]
            )

    def close(self) -> None:
        self._connection.close()

    def _name(self, thread: str) -> str:
        """The lock's name. All schemas of a database, and the user's code, share its advisory locks."""
        return f"toolwire {self._schema} {thread}"

    def _connect(self) -> Any:
        import psycopg

        connection = psycopg.connect(self._address, autocommit=True, prepare_threshold=None)
        # A pooler makes up the process id that it tells its client.
        if connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,):
            connection.close()
            raise PoolerError(
                "ThreadLock cannot work through a connection pooler such as PgBouncer, because a lock keeps "
                "one of the pool's connections for as long as it is held. Give it the address of the "
                "Postgres server itself, or leave it out: runs are safe without it."
            )
        # The server must not close the connection of a lock that is held for long.
        connection.execute(
            "SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout'"
        )
        return connection


class _ProcessLocks:
    """The locks that this process holds. A table is open while it has any."""

    def __init__(self) -> None:
        self._mutex = threading.RLock()  # The garbage collector may end a `with` block at any point.
        self._tables: dict[str, _LockTable] = {}
        self._users: Counter[str] = Counter()
        self._held: set[tuple[str, str]] = set()

    def take(self, address: str, thread: str) -> Callable[[], None] | None:
        """The function that gives the lock back, or None if it is taken."""
        with self._mutex:
            if address not in self._tables:
                self._tables[address] = _open_table(address)
            self._users[address] += 1
            try:
                table = self._tables[address]
                if (table.database, thread) in self._held or not table.try_lock(thread):
                    return None
                self._held.add((table.database, thread))
                self._users[address] += 1
                return lambda: self._unlock(address, thread)
            finally:
                self._leave(address)

    def _unlock(self, address: str, thread: str) -> None:
        with self._mutex:
            table = self._tables[address]
            self._held.remove((table.database, thread))
            table.unlock(thread)
            self._leave(address)

    def _leave(self, address: str) -> None:
        self._users[address] -= 1
        if not self._users[address]:
            del self._users[address]
            self._tables.pop(address).close()


_locks: dict[int, _ProcessLocks] = {}  # by process, since a fork inherits no lock


class _Attempts:
    """One caller's attempts at a thread's lock."""

    def __init__(self, address: str, thread: str) -> None:
        self._address_and_thread = (address, thread)
        self._unlock: Callable[[], None] | None = None

    def try_take(self) -> bool:
        self._unlock = _locks.setdefault(os.getpid(), _ProcessLocks()).take(*self._address_and_thread)
        return self._unlock is not None

    def release(self) -> None:
        unlock, self._unlock = self._unlock, None
        if unlock:
            unlock()

    async def atry_take(self) -> bool:
        attempt = asyncio.get_running_loop().run_in_executor(None, self.try_take)
        try:
            return await asyncio.shield(attempt)
        except asyncio.CancelledError:  # The attempt goes on in its thread, and may still get the lock.
            attempt.add_done_callback(lambda _: self.release())
            raise

    async def arelease(self) -> None:
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self.release))


class ThreadLock:
    """Lets the callers of a thread take turns. Use `with` or `async with`.

    A run takes no lock by itself, so this keeps out only the other callers that use `ThreadLock`.
    A process that dies leaves no stale lock.

    Args:
        database: The checkpointer's SQLite file or Postgres connection string. It has to lead to the
            server itself: a pooler such as PgBouncer is refused with a `UsageError`.
        thread_id: The thread to lock.
        wait: How many seconds to wait for another holder before raising `ThreadBusyError`.
            `None` waits without a limit.
    """

    def __init__(
        self, database: str | os.PathLike[str], thread_id: object, *, wait: float | None = 0
    ) -> None:
        self._thread = str(thread_id)  # as checkpointers store it
        self._address = _table_address(os.fspath(database))
        self._wait = math.inf if wait is None else wait
        self._held: _Attempts | None = None

    def __enter__(self) -> None:
        attempts, deadline = self._start()
        while not attempts.try_take():
            time.sleep(self._next_pause(deadline))
        self._held = attempts

    def __exit__(self, *exception: object) -> None:
        attempts, self._held = self._held, None
        if attempts:
            attempts.release()

    async def __aenter__(self) -> None:
        attempts, deadline = self._start()
        while not await attempts.atry_take():
            await asyncio.sleep(self._next_pause(deadline))
        self._held = attempts

    async def __aexit__(self, *exception: object) -> None:
        attempts, self._held = self._held, None
        if attempts:
            await attempts.arelease()

    def _start(self) -> tuple[_Attempts, float]:
        if self._held:
            raise UsageError("This ThreadLock is in use. Make a new one for each run.")
        return _Attempts(self._address, self._thread), time.monotonic() + self._wait

    def _next_pause(self, deadline: float) -> float:
        if time.monotonic() >= deadline:
            raise ThreadBusyError.of(self._thread)
        return _RETRY_SECONDS
