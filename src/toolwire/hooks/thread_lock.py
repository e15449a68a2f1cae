"""One writer at a time for a stored thread, across processes."""

import asyncio
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from toolwire.errors import ToolwireError, UsageError
from toolwire.hooks.lock_tables import LockTable, open_table, table_address

_RETRY_SECONDS = 0.05


class ThreadBusyError(ToolwireError):
    """Another run is writing this thread, or holds its `ThreadLock`."""

    @classmethod
    def of(cls, thread: str) -> "ThreadBusyError":
        return cls(f"Thread {thread!r} is in use by another run. Try again when that run has ended.")


@dataclass
class _Hold:
    """This process's lock on one thread. A run may share it with the `ThreadLock` around that run."""

    address: str
    roles: set[str] = field(default_factory=set)


class _Holds:
    """The locks that this process has in databases. A table is open while it has any."""

    def __init__(self) -> None:
        self._mutex = threading.RLock()  # The garbage collector may end an abandoned run at any point.
        self._tables: dict[str, LockTable] = {}
        self._users: Counter[str] = Counter()
        self._holds: dict[Hashable, _Hold] = {}

    def take(self, address: str, thread: str, role: str) -> Callable[[], None] | None:
        """The function that gives the lock back, or None if it is taken."""
        with self._mutex:
            if address not in self._tables:
                self._tables[address] = open_table(address)
            self._users[address] += 1
            try:
                table = self._tables[address]
                key = (table.database, thread)
                if key not in self._holds and table.try_lock(thread):
                    self._holds[key] = _Hold(address)
                    self._users[address] += 1
                if key not in self._holds or self._holds[key].roles & {role, "run"}:
                    return None
                self._holds[key].roles.add(role)
                return lambda: self._give_back(key, thread, role)
            finally:
                self._leave(address)

    def _give_back(self, key: Hashable, thread: str, role: str) -> None:
        with self._mutex:
            hold = self._holds[key]
            hold.roles.remove(role)
            if not hold.roles:
                del self._holds[key]
                self._tables[hold.address].unlock(thread)
                self._leave(hold.address)

    def _leave(self, address: str) -> None:
        self._users[address] -= 1
        if not self._users[address]:
            del self._users[address]
            self._tables.pop(address).close()


_holds: dict[int, _Holds] = {}  # by process, since a fork inherits no lock


class Claim:
    """One attempt after another at a thread's lock, for a run or for a caller."""

    def __init__(self, address: str, thread: str, role: str) -> None:
        self._wanted = (address, thread, role)
        self._give_back: Callable[[], None] | None = None

    def try_take(self) -> bool:
        self._give_back = _holds.setdefault(os.getpid(), _Holds()).take(*self._wanted)
        return self._give_back is not None

    def release(self) -> None:
        give_back, self._give_back = self._give_back, None
        if give_back:
            give_back()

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
    """Holds a thread for longer than one run, or waits for it. Use `with` or `async with`.

    Every run locks its thread by itself. While this lock is held, the runs of this process go on, one at a
    time, and those of other processes get `ThreadBusyError`. A process that dies leaves no stale lock.

    Args:
        database: The checkpointer's SQLite file or Postgres connection string.
        thread_id: The thread to lock.
        wait: How many seconds to wait for another holder before raising `ThreadBusyError`.
            `None` waits without a limit.
    """

    def __init__(
        self, database: str | os.PathLike[str], thread_id: object, *, wait: float | None = 0
    ) -> None:
        self._thread = str(thread_id)  # as checkpointers store it
        self._address = table_address(os.fspath(database))
        self._wait = math.inf if wait is None else wait
        self._held: Claim | None = None

    def __enter__(self) -> None:
        claim, deadline = self._start()
        while not claim.try_take():
            time.sleep(self._next_pause(deadline))
        self._held = claim

    def __exit__(self, *exception: object) -> None:
        claim, self._held = self._held, None
        if claim:
            claim.release()

    async def __aenter__(self) -> None:
        claim, deadline = self._start()
        while not await claim.atry_take():
            await asyncio.sleep(self._next_pause(deadline))
        self._held = claim

    async def __aexit__(self, *exception: object) -> None:
        claim, self._held = self._held, None
        if claim:
            await claim.arelease()

    def _start(self) -> tuple[Claim, float]:
        if self._held:
            raise UsageError("This ThreadLock is in use. Make a new one for each run.")
        return Claim(self._address, self._thread, "caller"), time.monotonic() + self._wait

    def _next_pause(self, deadline: float) -> float:
        if time.monotonic() >= deadline:
            raise ThreadBusyError.of(self._thread)
        return _RETRY_SECONDS
