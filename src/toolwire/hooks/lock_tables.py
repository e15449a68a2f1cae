"""Where the locks of stored threads are kept, so that other processes see them.

A table takes locks in the name of its whole process. `thread_lock` tells the runs of one process apart.
"""

import hashlib
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from toolwire.errors import UsageError

# "host=db dbname=app" must not pass for a file name, which would lock only this machine.
_POSTGRES_KEYWORDS = re.compile(r"\s*(host|hostaddr|port|dbname|user|password|service|sslmode)\s*=")


class LockTable(Protocol):
    @property
    def database(self) -> str:
        """The same for every address of one database."""

    def try_lock(self, thread: str) -> bool: ...

    def unlock(self, thread: str) -> None: ...

    def close(self) -> None: ...


def is_postgres_url(location: str) -> bool:
    return location.startswith(("postgres://", "postgresql://"))


def table_address(location: str) -> str:
    """A Postgres connection string as it is, or a SQLite file's absolute path."""
    if is_postgres_url(location) or _POSTGRES_KEYWORDS.match(location):
        return location
    if "://" in location or not location.strip():
        raise UsageError("ThreadLock takes the path of a SQLite file, or a postgresql:// URL.")
    return str(Path(location).resolve())


def open_table(address: str) -> LockTable:
    return _LockFile(address) if Path(address).is_absolute() else _AdvisoryLocks(address)


class _LockFile:
    """One empty file beside the database. Each thread's lock is on a byte of its own, past the file's end."""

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
    """Postgres's advisory locks, all on one connection, so that many runs use up no connections."""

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
        import psycopg

        with suppress(psycopg.OperationalError):  # A pooler can then use the session again.
            self._connection.execute("ROLLBACK")
        self._connection.close()

    def _name(self, thread: str) -> str:
        """A database has one set of locks, for all its schemas and for the user's own locks on thread ids."""
        return f"toolwire {self._schema} {thread}"

    def _connect(self) -> Any:
        import psycopg

        # An open transaction keeps a pooler from lending the session out. With plain queries, and at this
        # level of isolation, it holds no snapshot that would stall a vacuum or an index.
        connection = psycopg.connect(self._address, autocommit=True, cursor_factory=psycopg.ClientCursor)
        connection.prepare_threshold = None
        connection.execute(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = 0"
        )
        return connection
