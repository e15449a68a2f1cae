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

# LangGraph's own names: for the saver in a task's config, and for the answer that a resume stores.
SAVER_KEY = "__pregel_checkpointer"
_NO_TASK = "00000000-0000-0000-0000-000000000000"
_ANSWER = "__resume__"
# After a `break`, asyncio closes a stream only some turns of the loop later.
_TURNS_TO_NOTICE = 20
_SECONDS_TO_END = 5

_writers: dict[Hashable, "Writer"] = {}


class Writer:
    """One run on one stored thread."""

    def __init__(self, saver: BaseCheckpointSaver[Any], settings: dict[str, Any]) -> None:
        self.config: RunnableConfig = {"configurable": settings}
        self.is_ending = False
        self._saver = saver
        self._thread = str(settings["thread_id"])
        self._task: asyncio.Task[Any] | None = None
        # A tool may run a sub-agent on the thread that its own run holds.
        outer = ensure_config().get("configurable", {})
        self._is_inside_holder = SAVER_KEY in outer and str(outer.get("thread_id")) == self._thread

    @classmethod
    def of(cls, checkpointer: object, *configs: RunnableConfig | None) -> "Writer | None":
        """None if the run stores nothing, or if its thread belongs to a parent graph or to a server."""
        given = {
            key: value
            for config in filter(None, configs)
            for key, value in (dict(config) | config.get("configurable", {})).items()
            if key in (SAVER_KEY, "thread_id", "checkpoint_ns", "checkpoint_id") and value is not None
        }
        if not isinstance(checkpointer, BaseCheckpointSaver) or SAVER_KEY in given:
            return None
        if "thread_id" not in given:
            outer = ensure_config().get("configurable", {})
            if SAVER_KEY in outer or "thread_id" not in outer:
                return None
            given["thread_id"] = outer["thread_id"]
        return cls(checkpointer, given)

    @contextmanager
    def holding(self) -> Iterator[None]:
        if self._is_inside_holder:
            yield
            return
        address = address_of(self._saver)
        claim = Claim(address, self._thread, "run") if address else None
        with self._in_process(address):
            if claim and not claim.try_take():
                raise ThreadBusyError.of(self._thread)
            try:
                yield
            finally:
                if claim:
                    claim.release()

    @asynccontextmanager
    async def aholding(self) -> AsyncIterator[None]:
        if self._is_inside_holder:
            yield
            return
        self._task = asyncio.current_task()
        address = await aaddress_of(self._saver)
        if other := _writers.get(self._key(address)):
            await self._wait_if_abandoned(other, self._key(address))
        claim = Claim(address, self._thread, "run") if address else None
        with self._in_process(address):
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

    def _key(self, address: str | None) -> Any:
        """Two objects of a class that is not known here may well share one database."""
        is_own_store = is_one_of(self._saver, "InMemorySaver", "SqliteSaver", "AsyncSqliteSaver")
        store = getattr(self._saver, "conn", self._saver)
        return address or (id(store) if is_own_store else type(self._saver)), self._thread

    @contextmanager
    def _in_process(self, address: str | None) -> Iterator[None]:
        key = self._key(address)
        if _writers.setdefault(key, self) is not self:
            raise ThreadBusyError.of(self._thread)
        try:
            yield
        finally:
            del _writers[key]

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
