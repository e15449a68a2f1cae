"""Finds the database behind one of LangGraph's checkpointers."""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

from langgraph.checkpoint.base import BaseCheckpointSaver

from toolwire.hooks.lock_tables import table_address

_FILES = "PRAGMA database_list"
_sqlite_files: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def is_one_of(saver: object, *classes: str) -> bool:
    """By name, since the classes are in packages that may not be installed."""
    return any(kind.__name__ in classes for kind in type(saver).__mro__)


def address_of(saver: BaseCheckpointSaver[Any]) -> str | None:
    """The SQLite file or the Postgres connection string. None if other processes cannot be kept out."""
    own: Any = saver
    if is_one_of(saver, "SqliteSaver") and saver not in _sqlite_files:
        with own.lock:
            _sqlite_files[saver] = own.conn.execute(_FILES).fetchone()[2]
    elif is_one_of(saver, "AsyncSqliteSaver", "AsyncPostgresSaver", "AsyncShallowPostgresSaver"):
        # On the saver's own loop this would wait for ever. LangGraph raises the error for that.
        is_free = own.loop.is_running() and not _is_current(own.loop)
        return asyncio.run_coroutine_threadsafe(aaddress_of(saver), own.loop).result() if is_free else None
    elif is_one_of(saver, "BasePostgresSaver"):
        if hasattr(own.conn, "info"):
            return _connection_string(own.conn)
        with own.conn.connection() as borrowed:
            return _connection_string(borrowed)
    return _sqlite_file(saver)


async def aaddress_of(saver: BaseCheckpointSaver[Any]) -> str | None:
    own: Any = saver
    if is_one_of(saver, "AsyncSqliteSaver"):
        if saver not in _sqlite_files:
            await own.setup()  # It starts the connection.
            _sqlite_files[saver] = (await own.conn.execute_fetchall(_FILES))[0][2]
        return _sqlite_file(saver)
    if is_one_of(saver, "AsyncPostgresSaver", "AsyncShallowPostgresSaver"):
        if hasattr(own.conn, "info"):
            return _connection_string(own.conn)
        async with own.conn.connection() as borrowed:
            return _connection_string(borrowed)
    is_sync = is_one_of(saver, "SqliteSaver", "BasePostgresSaver")
    return await asyncio.to_thread(address_of, saver) if is_sync else None


def _sqlite_file(saver: object) -> str | None:
    file = _sqlite_files.get(saver) if is_one_of(saver, "SqliteSaver", "AsyncSqliteSaver") else None
    return table_address(file) if file else None  # A database in memory has no file.


def _connection_string(connection: Any) -> str:
    from psycopg.conninfo import make_conninfo

    info = connection.info
    reached = {"host": info.host, "hostaddr": info.hostaddr or None, "port": info.port, "dbname": info.dbname}
    return make_conninfo(info.dsn, password=info.password or None, **reached)


def _is_current(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False
