"""Makes a run the one writer of its thread."""

import asyncio
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.checkpoint.base import BaseCheckpointSaver

from toolwire.hooks.nodes import Work
from toolwire.hooks.saver_address import aaddress_of, address_of, is_one_of
from toolwire.hooks.thread_lock import Claim, ThreadBusyError
from toolwire.middleware.steps import Steps

# LangGraph's own names: for the saver and the answers in a task's config, and for a stored answer.
SAVER_KEY = "__pregel_checkpointer"
SCRATCHPAD_KEY = "__pregel_scratchpad"
_PLACE = ("thread_id", "checkpoint_ns", "checkpoint_id")
_NO_TASK = "00000000-0000-0000-0000-000000000000"
_ANSWER = "__resume__"
# After a `break`, asyncio closes a stream only some turns of the loop later.
_TURNS_TO_NOTICE = 20
_SECONDS_TO_END = 5

_writers: dict[Hashable, "Writer"] = {}


class Writer:
    """One run on one stored thread."""

    def __init__(self, saver: BaseCheckpointSaver[Any], settings: dict[str, Any], run: object) -> None:
        """`run` is the same for writers that may share the lock."""
        self.config: RunnableConfig = {"configurable": settings}
        self.is_ending = False
        self._saver = saver
        self._thread = str(settings["thread_id"])
        self._name = "|".join(filter(None, [self._thread, settings.get("checkpoint_ns")]))
        self._run = run or self
        self._task: asyncio.Task[Any] | None = None
        outer = ensure_config()["configurable"]
        self._is_nested = run is not None or (
            SAVER_KEY in outer and str(outer.get("thread_id")) == self._thread
        )

    @classmethod
    def of(cls, checkpointer: object, *configs: RunnableConfig | None) -> "Writer | None":
        """None if the run stores nothing, or if a server has given it its checkpointer."""
        given: dict[str, Any] = {}
        for config in filter(None, configs):
            given |= dict(config) | config.get("configurable", {})
        if not any(given.get(key) is not None for key in _PLACE):  # As in LangGraph, it then inherits.
            given = ensure_config()["configurable"] | given
        saver, parents_task = given.get(SAVER_KEY, checkpointer), given.get(SCRATCHPAD_KEY)
        is_stored = checkpointer is not False and isinstance(saver, BaseCheckpointSaver)
        if not is_stored or given.get("thread_id") is None or (SAVER_KEY in given and not parents_task):
            return None
        return cls(saver, {key: given[key] for key in _PLACE if given.get(key) is not None}, parents_task)

    @contextmanager
    def holding(self) -> Iterator[None]:
        address = address_of(self._saver)
        with self._in_process(address) as claim:
            if claim and not claim.try_take():
                raise ThreadBusyError.of(self._thread)
            try:
                yield
            finally:
                if claim:
                    claim.release()

    @asynccontextmanager
    async def aholding(self) -> AsyncIterator[None]:
        self._task = asyncio.current_task()
        address = await aaddress_of(self._saver)
        key = (self._store(address), self._name)
        if not self._is_nested and (other := _writers.get(key)):
            await self._wait_if_abandoned(other, key)
        with self._in_process(address) as claim:
            if claim and not await claim.atry_take():
                raise ThreadBusyError.of(self._thread)
            try:
                yield
            finally:
                if claim:
                    await claim.arelease()

    def forget_old_answer(self) -> Steps[None]:
        """LangGraph keeps a resume's answer, and would give it to the next question of the same step too."""
        saver = self._saver
        stored = yield Work(lambda: saver.get_tuple(self.config), lambda: saver.aget_tuple(self.config))
        writes = stored.pending_writes or () if stored else ()
        if any((task, key) == (_NO_TASK, _ANSWER) and value is not None for task, key, value in writes):
            erasure = (stored.config, [(_ANSWER, None)], _NO_TASK)
            yield Work(lambda: saver.put_writes(*erasure), lambda: saver.aput_writes(*erasure))

    def _store(self, address: str | None) -> Any:
        """Two objects of a class that is not known here may well share one database."""
        if is_one_of(self._saver, "InMemorySaver", "SqliteSaver", "AsyncSqliteSaver"):
            return address or id(getattr(self._saver, "conn", None) or getattr(self._saver, "storage", None))
        return address or type(self._saver)

    @contextmanager
    def _in_process(self, address: str | None) -> Iterator[Claim | None]:
        """Keeps out this process's other runs, and gives the claim that keeps out other processes.

        A sub-agent needs no lock if its parent holds the thread. Under a plain graph it locks its own part.
        """
        store = self._store(address)
        is_covered = self._is_nested and (store, self._thread) in _writers
        holder = None if is_covered else _writers.setdefault((store, self._name), self)
        if holder is not self:
            if holder and holder._run is not self._run:
                raise ThreadBusyError.of(self._thread)
            yield None
            return
        try:
            yield Claim(address, self._name, "run") if address else None
        finally:
            del _writers[store, self._name]

    async def _wait_if_abandoned(self, other: "Writer", key: Hashable) -> None:
        for _ in range(_TURNS_TO_NOTICE):
            if other.is_ending or (other._task and other._task.cancelling()):
                break
            await asyncio.sleep(0)
        else:
            raise ThreadBusyError.of(self._thread)
        for _ in range(_SECONDS_TO_END * 100):
            if _writers.get(key) is not other:
                return
            await asyncio.sleep(0.01)
