"""Stands between a run and the user's checkpointer, and decides which of two runs may write a thread.

A run *claims* the thread's latest checkpoint by storing a pending write on it. Claims are numbered, and two
runs that want the same number use the same task id. The checkpointer keeps the first of the two writes, so
reading the checkpoint back shows who won. The run with the highest claim owns the thread.

Reading a checkpoint at every step would be slow. So a claim, and each new checkpoint, is good for a short
time: its *lease*. A new run waits that long before it takes over a thread whose last run has not ended. No
run can keep a thread, so a killed process or an abandoned stream blocks nobody.

A lease is longer where the checkpointer answers slowly. If it ran out during every write, a busy worker
would check after each one, and get busier still.
"""

import asyncio
import copy
import inspect
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, Self, TypeVar
from uuid import NAMESPACE_OID, uuid4, uuid5

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, ChannelVersions, Checkpoint, CheckpointTuple

from toolwire.hooks.long_thread import read_stored_history
from toolwire.hooks.nodes import Work, arun_steps, list_checkpoints, run_steps, saver_call
from toolwire.hooks.thread_lock import ThreadBusyError
from toolwire.middleware.steps import Steps

# No channel has this name and no task a claim's id, so LangGraph passes over the claims.
_CLAIM = "toolwire_claim_v1"
# In a claim, and in the metadata of a checkpoint whose lease is longer than the shortest.
_LEASE = "toolwire_lease_seconds"
_SHORTEST_LEASE, _LONGEST_LEASE = 0.2, 5.0
_CALLS_IN_A_LEASE = 20  # A lease lasts as long as so many calls to the checkpointer.
_MOST_WAITS = 10
# For this long after an approved call has started, another answer is taken for a double click.
_DOUBLE_CLICK_SECONDS = 30
_T = TypeVar("_T")
_Writes = Sequence[tuple[str, Any]]


class Lease:
    """One run's right to write one thread. `is_answer` says that the run answers an interrupt."""

    def __init__(self, saver: BaseCheckpointSaver[Any], *, is_answer: bool) -> None:
        self.checkpointer = saver
        self.saver = saver  # the same, or a copy that may load more types
        self.thread: str | None = None  # known once the run has loaded its thread
        self._running_calls: list[str] = []  # the approved calls that are in their tools now
        self.has_ended = False
        self._is_answer = is_answer
        self._run = uuid4().hex
        self._namespace = ""
        self._own_checkpoints: set[str] = set()
        self._latest = ""  # the id of the checkpoint that the run stands at; empty in a new thread
        self._last_sent = ""  # the same, or the next one while that is being stored
        self._claim_numbers: dict[str, int] = {}  # the highest on each checkpoint
        self._claim_has_call = False
        self._call_seconds: deque[float] = deque(maxlen=3)  # how long the checkpointer's last calls took
        self._renewed = 0.0
        self._seconds = _SHORTEST_LEASE  # how long the lease lasts from then
        self._took_over_at = 0.0  # by the wall clock, as a checkpoint's own time is
        self._is_lost = False

    def take(self, config: RunnableConfig) -> Steps[CheckpointTuple | None]:
        """Take the thread over, and return its latest checkpoint."""
        self.thread = str(config["configurable"]["thread_id"])
        self._namespace = config["configurable"].get("checkpoint_ns", "")
        latest = yield from self._read()
        for _ in range(_MOST_WAITS):
            if latest is None:
                return None
            earlier = latest
            if not _last_claim(earlier).get("has_ended"):
                self._refuse_double_click(earlier)
                latest = yield from self._read_after_a_lease(earlier)
            if latest and _is_unchanged(earlier, latest):
                self._stand_at(latest)
                latest = yield from self._take_over()
                if not latest or not self._is_foreign(latest):
                    return latest
                self._renewed = 0.0  # The claim came too late, so there is nothing to release.
            if self._is_answer:  # The other run has moved on, and may ask a different question next.
                break
        raise ThreadBusyError.of(self.thread)

    def renew(self) -> Steps[None]:
        """Claim the thread again. Raises `ThreadBusyError` if another run has taken it over."""
        latest = yield from self._claim()
        if latest and self._is_foreign(latest):
            if not self._is_late_write(latest):
                self._lose()
            self._stand_at(latest)  # A third run would look for claims there.
            yield from self.renew()

    def calling(self, call_id: str, tool: Steps[Any]) -> Steps[Any]:
        """Run an approved call's `tool`, once the checkpointer confirms that this run owns the thread."""
        self._running_calls.append(call_id)
        try:
            yield from self.renew()
            yield from self.before_write()  # Another task's claim may have taken the same number.
            return (yield from tool)
        finally:
            self._running_calls.remove(call_id)

    def before_write(self) -> Steps[None]:
        # Half of the lease is left for the write itself.
        is_stale = time.monotonic() - self._renewed > self._seconds / 2
        if self._is_lost or is_stale or self._claim_has_call != bool(self._running_calls):
            yield from self.renew()

    def storing(
        self, config: RunnableConfig, checkpoint: str, put: Callable[[dict[str, float]], Steps[Any]]
    ) -> Steps[Any]:
        """Store a new checkpoint with `put(more_metadata)`, unless the run has been overtaken."""
        yield from self.before_write()
        place = config["configurable"]
        if (str(place["thread_id"]), place.get("checkpoint_ns", "")) != (self.thread, self._namespace):
            return (yield from put({}))  # a subgraph's checkpoint
        parent, expires = self._latest, self._renewed + self._seconds
        started, seconds = time.monotonic(), self._next_lease()
        self._own_checkpoints.add(checkpoint)
        self._last_sent = max(self._last_sent, checkpoint)
        stored = yield from self._timed(put({_LEASE: seconds} if seconds > _SHORTEST_LEASE else {}))
        self._latest = max(self._latest, checkpoint)
        self._renewed, self._seconds, self._claim_has_call = started, seconds, False
        if not parent:
            yield from self._settle_new_thread()
        elif time.monotonic() > expires:  # Another run may have taken over during the write.
            for recent in (yield from self._newest_two(parent)):
                if self._is_foreign(recent) or self._is_claimed_by_another(recent):
                    self._lose()
        return stored

    def release(self) -> Steps[None]:
        """Say that the run has ended, so that the next one need not wait."""
        self.has_ended = True
        if not self._is_lost and self._renewed:
            with suppress(Exception):  # The run's own result or error matters more than the next one's wait.
                yield from self._store_claim(self._latest, has_ended=True)

    def _refuse_double_click(self, latest: CheckpointTuple) -> None:
        call_started = _last_claim(latest).get("call_started")
        if self._is_answer and call_started and time.time() - call_started < _DOUBLE_CLICK_SECONDS:
            raise ThreadBusyError(
                f"Another run has just started an approved call in thread {self.thread!r}. "
                "If that run has died, go on with None as the input."
            )

    def _settle_new_thread(self) -> Steps[None]:
        """A new thread has no checkpoint to claim. Of two runs that start it, the later checkpoint wins."""
        newest = yield from self._newest_two()
        if rivals := [stored for stored in newest if stored.checkpoint["id"] not in self._own_checkpoints]:
            latest: CheckpointTuple | None = newest[0]
            if not self._is_foreign(newest[0]):  # The other run may have gone on without seeing this one.
                latest = yield from self._read_after_a_lease(rivals[0])
            if latest and not self._is_foreign(latest):
                latest = yield from self._take_over()
            if latest and self._is_foreign(latest):
                self._lose()

    def _stand_at(self, stored: CheckpointTuple) -> None:
        self._latest = stored.checkpoint["id"]
        self._claim_numbers[self._latest] = _last_claim(stored).get("number", 0)

    def _take_over(self) -> Steps[CheckpointTuple | None]:
        started = time.time()
        latest = yield from self._claim()
        self._took_over_at = started
        return latest

    def _claim(self) -> Steps[CheckpointTuple | None]:
        """Claim the checkpoint that the run stands at, and return the thread's latest."""
        if self._is_lost:
            self._lose()
        started, checkpoint = time.monotonic(), self._latest
        facts = {_LEASE: self._next_lease(), "call_started": time.time() if self._running_calls else None}
        number = yield from self._store_claim(checkpoint, **facts)
        latest = yield from self._read()
        is_outbid = latest and not self._is_foreign(latest) and self._is_claimed_by_another(latest)
        if is_outbid or self._is_lost:  # Another task of this run may have found that out meanwhile.
            self._lose()
        self._claim_numbers[checkpoint] = max(number, self._claim_numbers.get(checkpoint, 0))
        self._renewed, self._seconds = started, _lease_of(latest) if latest else _SHORTEST_LEASE
        self._claim_has_call = bool(latest and _last_claim(latest).get("call_started"))
        return latest

    def _next_lease(self) -> float:
        # The quickest of the last calls, so that one stall does not make the next run wait.
        seconds = _CALLS_IN_A_LEASE * min(self._call_seconds, default=0)
        return min(max(seconds, _SHORTEST_LEASE), _LONGEST_LEASE)

    def _store_claim(self, checkpoint: str, **facts: Any) -> Steps[int]:
        number = self._claim_numbers.get(checkpoint, 0) + 1
        if checkpoint:
            claim = {"number": number, "run": self._run, **facts}
            task = str(uuid5(NAMESPACE_OID, f"{_CLAIM} {number}"))
            yield from saver_call(self.saver, "put_writes", self._config(checkpoint), [(_CLAIM, claim)], task)
        return number

    def _read(self, checkpoint: str | None = None) -> Steps[CheckpointTuple | None]:
        return self._timed(saver_call(self.saver, "get_tuple", self._config(checkpoint)))

    def _newest_two(self, parent: str = "") -> Steps[list[CheckpointTuple]]:
        with suppress(NotImplementedError):  # A checkpointer need not be able to list.
            return list((yield from list_checkpoints(self.saver, self._config(), limit=2)))
        stored = yield from self._read(parent)
        return [stored] if stored else []

    def _read_after_a_lease(self, other: CheckpointTuple) -> Steps[CheckpointTuple | None]:
        """The latest checkpoint, once the lease of the run that stands at `other` has run out."""
        seconds = _lease_of(other)
        yield Work(lambda: time.sleep(seconds), lambda: asyncio.sleep(seconds))
        return (yield from self._read())

    def _timed(self, call: Steps[_T]) -> Steps[_T]:
        started = time.monotonic()
        result = yield from call
        self._call_seconds.append(time.monotonic() - started)
        return result

    def _config(self, checkpoint: str | None = None) -> RunnableConfig:
        place = {"thread_id": self.thread, "checkpoint_ns": self._namespace}
        return {"configurable": place | {"checkpoint_id": checkpoint} if checkpoint else place}

    def _is_foreign(self, stored: CheckpointTuple) -> bool:
        """Whether another run has stored this after ours, even one that is on its way. Ids rise with time."""
        return stored.checkpoint["id"] > max(self._latest, self._last_sent)

    def _is_late_write(self, stored: CheckpointTuple) -> bool:
        """Whether this was already on its way to the checkpointer when this run took the thread over.

        Its run then sees our claim and stops, so this one need not. An approved call takes no such chance.
        """
        created = datetime.fromisoformat(stored.checkpoint["ts"]).timestamp()
        may_run_a_call = self._is_answer or self._running_calls
        return created < self._took_over_at and not may_run_a_call and not _last_claim(stored)

    def _is_claimed_by_another(self, stored: CheckpointTuple) -> bool:
        claim = _last_claim(stored)
        is_new = claim.get("number", 0) > self._claim_numbers.get(stored.checkpoint["id"], 0)
        return bool(is_new and claim["run"] != self._run)

    def _lose(self) -> NoReturn:
        self._is_lost = True
        raise ThreadBusyError(f"Another run has taken over thread {self.thread!r}, so this run has stopped.")


def _last_claim(stored: CheckpointTuple) -> dict[str, Any]:
    claims = [value for _, channel, value in stored.pending_writes or () if channel == _CLAIM]
    return max(claims, key=lambda claim: claim["number"], default={})


def _lease_of(stored: CheckpointTuple) -> float:
    metadata: Mapping[str, Any] = stored.metadata or {}
    return float(_last_claim(stored).get(_LEASE) or metadata.get(_LEASE, _SHORTEST_LEASE))


def _is_unchanged(earlier: CheckpointTuple, latest: CheckpointTuple) -> bool:
    return earlier.checkpoint["id"] == latest.checkpoint["id"] and _last_claim(earlier) == _last_claim(latest)


class RunSaver(BaseCheckpointSaver[Any]):
    """Passes each call on. It refuses the writes of an overtaken run, and checks a history of deltas.

    Args:
        lease: None for a saver that only reads.
        channels: Those of the graph that uses this saver.
        namespace: That graph's `checkpoint_ns`, since its subgraphs use this saver too. With None, it is
            that of the first checkpoint to be loaded.
    """

    def __init__(
        self,
        saver: BaseCheckpointSaver[Any],
        lease: Lease | None,
        channels: Mapping[str, Any],
        namespace: str | None,
    ) -> None:
        self.serde = saver.serde
        self.saver = saver
        self.lease = lease
        self.on_load: Callable[[CheckpointTuple], object] | None = None  # gets the first checkpoint loaded
        self._channels = channels
        self._namespace = namespace
        self._rebuilt: set[str] = set()

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return run_steps(self._get_tuple(config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await arun_steps(self._get_tuple(config))

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: ChannelVersions
    ) -> RunnableConfig:
        return run_steps(self._put(config, checkpoint, metadata, new_versions))

    async def aput(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: ChannelVersions
    ) -> RunnableConfig:
        return await arun_steps(self._put(config, checkpoint, metadata, new_versions))

    def put_writes(self, config: RunnableConfig, writes: _Writes, task_id: str, task_path: str = "") -> None:
        run_steps(self._put_writes(config, writes, task_id, task_path))

    async def aput_writes(
        self, config: RunnableConfig, writes: _Writes, task_id: str, task_path: str = ""
    ) -> None:
        await arun_steps(self._put_writes(config, writes, task_id, task_path))

    def get_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        return run_steps(self._history(config, channels))

    async def aget_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        return await arun_steps(self._history(config, channels))

    def get_transcript(self, *args: Any, **options: Any) -> Any:
        return self.saver.get_transcript(*args, **options)

    async def aget_transcript(self, *args: Any, **options: Any) -> Any:
        return await self.saver.aget_transcript(*args, **options)

    def list(self, *args: Any, **options: Any) -> Iterator[CheckpointTuple]:
        return self.saver.list(*args, **options)

    def alist(self, *args: Any, **options: Any) -> AsyncIterator[CheckpointTuple]:
        return self.saver.alist(*args, **options)

    def delete_thread(self, thread_id: str) -> None:
        self.saver.delete_thread(thread_id)

    async def adelete_thread(self, thread_id: str) -> None:
        await self.saver.adelete_thread(thread_id)

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self.saver.get_next_version(current, channel)

    def with_allowlist(self, extra_allowlist: Any) -> Self:
        clone = copy.copy(self)
        clone.saver = self.saver.with_allowlist(extra_allowlist)
        clone.serde = clone.saver.serde
        if self.lease:
            self.lease.saver = self.lease.saver.with_allowlist(extra_allowlist)
        return clone

    def _get_tuple(self, config: RunnableConfig) -> Steps[CheckpointTuple | None]:
        if self._namespace is None:
            self._namespace = config["configurable"].get("checkpoint_ns", "")
        is_loaded = False
        if self.lease and self.lease.thread is None:
            stored = yield from self.lease.take(config)
            is_loaded = not config["configurable"].get("checkpoint_id")
        if not is_loaded:
            stored = yield from saver_call(self.saver, "get_tuple", config)
        on_load, self.on_load = self.on_load, None
        if stored and on_load:
            on_load(stored)
        return stored

    def _put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: ChannelVersions
    ) -> Steps[RunnableConfig]:
        if self._is_own(config):
            # Postgres stores only the values that have a new version, and a rebuilt history may have none.
            rebuilt = self._rebuilt & checkpoint["channel_values"].keys()
            new_versions = {**new_versions, **{key: checkpoint["channel_versions"][key] for key in rebuilt}}
            self._rebuilt -= rebuilt

        def put(more_metadata: dict[str, float]) -> Steps[RunnableConfig]:
            return saver_call(self.saver, "put", config, checkpoint, metadata | more_metadata, new_versions)

        lease = self.active_lease()
        return lease.storing(config, checkpoint["id"], put) if lease else put({})

    def _put_writes(self, config: RunnableConfig, writes: _Writes, task: str, path: str) -> Steps[None]:
        if lease := self.active_lease():
            yield from lease.before_write()
        paths = [path] if self._takes_task_path else []
        yield from saver_call(self.saver, "put_writes", config, writes, task, *paths)

    def _history(self, config: RunnableConfig, keys: Sequence[str]) -> Steps[Any]:
        channels = self._channels if self._is_own(config) else {}
        self._rebuilt |= channels.keys() & set(keys)
        return read_stored_history(self.saver, config, keys, channels)

    def _is_own(self, config: RunnableConfig) -> bool:
        return bool(self._namespace == config["configurable"].get("checkpoint_ns", ""))

    def active_lease(self) -> Lease | None:
        lease = self.lease
        return lease if lease and lease.thread is not None and not lease.has_ended else None

    @cached_property
    def _takes_task_path(self) -> bool:
        """Older checkpointers lack this parameter."""
        methods = (self.saver.put_writes, self.saver.aput_writes)
        return all("task_path" in inspect.signature(method).parameters for method in methods)
