"""Stands between a run and the user's checkpointer, and decides which of two runs may write a thread.

A run *claims* the thread's latest checkpoint by storing a pending write on it. Claims are numbered, and two
runs that want the same number use the same task id. The checkpointer keeps the first of the two writes, so
reading the checkpoint back shows who won. The run with the highest claim owns the thread.

Reading a checkpoint at every step would be slow. So a claim, and each new checkpoint, is good for
`_LEASE_SECONDS`. A new run waits that long before it takes over a thread whose last run has not ended. No
run can keep a thread, so a killed process or an abandoned stream blocks nobody.
"""

import asyncio
import copy
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn, Self
from uuid import NAMESPACE_OID, uuid4, uuid5

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, ChannelVersions, Checkpoint, CheckpointTuple

from toolwire.hooks.long_thread import read_stored_history
from toolwire.hooks.nodes import Work, arun_steps, list_checkpoints, run_steps, saver_call
from toolwire.hooks.thread_lock import ThreadBusyError
from toolwire.middleware.steps import Steps

# No channel has this name and no task a claim's id, so LangGraph passes over the claims.
_CLAIM = "toolwire_claim_v1"
_LEASE_SECONDS = 0.2
_MOST_WAITS = 10
# For this long after an approved call has started, another answer is taken for a double click.
_DOUBLE_CLICK_SECONDS = 30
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
        self._claim_numbers: dict[str, int] = {}  # the highest on each checkpoint
        self._claim_has_call = False
        self._renewed = 0.0
        self._is_lost = False

    def take(self, config: RunnableConfig) -> Steps[CheckpointTuple | None]:
        """Take the thread over, and return its latest checkpoint."""
        self.thread = str(config["configurable"]["thread_id"])
        self._namespace = config["configurable"].get("checkpoint_ns", "")
        latest = yield from self._wait_until_quiet()
        if latest is None:
            return None
        self._latest = latest.checkpoint["id"]
        self._claim_numbers[self._latest] = _last_claim(latest).get("number", 0)
        return (yield from self.renew())

    def renew(self) -> Steps[CheckpointTuple | None]:
        """Claim the thread again. Raises `ThreadBusyError` if another run has taken it over."""
        if self._is_lost:
            self._lose()
        started, checkpoint, has_call = time.monotonic(), self._latest, bool(self._running_calls)
        number = yield from self._store_claim(checkpoint, call_started=time.time() if has_call else None)
        latest = yield from self._read()
        if latest and (self._is_foreign(latest) or self._is_claimed_by_another(latest)):
            self._lose()
        self._claim_numbers[checkpoint] = max(number, self._claim_numbers.get(checkpoint, 0))
        self._renewed = started
        self._claim_has_call = bool(latest and _last_claim(latest).get("call_started"))
        return latest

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
        is_stale = time.monotonic() - self._renewed > _LEASE_SECONDS / 2
        if self._is_lost or is_stale or self._claim_has_call != bool(self._running_calls):
            yield from self.renew()

    def storing(self, config: RunnableConfig, checkpoint: str, put: Steps[Any]) -> Steps[Any]:
        """Run `put`, which stores a new checkpoint, unless the run has been overtaken."""
        yield from self.before_write()
        place = config["configurable"]
        if (str(place["thread_id"]), place.get("checkpoint_ns", "")) != (self.thread, self._namespace):
            return (yield from put)  # a subgraph's checkpoint
        parent, renewed, started = self._latest, self._renewed, time.monotonic()
        self._own_checkpoints.add(checkpoint)
        stored = yield from put
        self._latest = max(self._latest, checkpoint)
        if not parent:
            yield from self._settle_new_thread()
        elif time.monotonic() - renewed > _LEASE_SECONDS:  # The lease ran out during the write.
            old = yield from self._read(parent)
            if old and self._is_claimed_by_another(old):
                self._lose()
        self._renewed, self._claim_has_call = started, False
        return stored

    def release(self) -> Steps[None]:
        """Say that the run has ended, so that the next one need not wait."""
        self.has_ended = True
        if not self._is_lost and self._renewed:
            with suppress(Exception):  # The run's own result or error matters more than the next one's wait.
                yield from self._store_claim(self._latest, has_ended=True)

    def _wait_until_quiet(self) -> Steps[CheckpointTuple | None]:
        """The latest checkpoint, once its run has ended or has stored nothing for the time of a lease."""
        latest = yield from self._read()
        for _ in range(_MOST_WAITS):
            if latest is None or (claim := _last_claim(latest)).get("has_ended"):
                return latest
            call_started = claim.get("call_started")
            if self._is_answer and call_started and time.time() - call_started < _DOUBLE_CLICK_SECONDS:
                raise ThreadBusyError(
                    f"Another run has just started an approved call in thread {self.thread!r}. "
                    "If that run has died, go on with None as the input."
                )
            earlier = latest
            latest = yield from self._read_after_a_lease()
            if (
                latest
                and latest.checkpoint["id"] == earlier.checkpoint["id"]
                and _last_claim(latest) == claim
            ):
                return latest
            if self._is_answer:  # The other run has moved on, and may ask a different question next.
                break
        raise ThreadBusyError.of(str(self.thread))

    def _settle_new_thread(self) -> Steps[None]:
        """A new thread has no checkpoint to claim. Of two runs that start it, the later checkpoint wins."""
        with suppress(NotImplementedError):  # A checkpointer need not be able to list.
            newest = yield from list_checkpoints(self.saver, self._config(), limit=2)
            if any(stored.checkpoint["id"] not in self._own_checkpoints for stored in newest):
                latest = newest[0]
                if not self._is_foreign(latest):  # The other run may not have seen this checkpoint.
                    latest = yield from self._read_after_a_lease()
                if latest and self._is_foreign(latest):
                    self._lose()

    def _store_claim(self, checkpoint: str, **facts: Any) -> Steps[int]:
        number = self._claim_numbers.get(checkpoint, 0) + 1
        if checkpoint:
            claim = {"number": number, "run": self._run, **facts}
            task = str(uuid5(NAMESPACE_OID, f"{_CLAIM} {number}"))
            yield from saver_call(self.saver, "put_writes", self._config(checkpoint), [(_CLAIM, claim)], task)
        return number

    def _read(self, checkpoint: str | None = None) -> Steps[CheckpointTuple | None]:
        return saver_call(self.saver, "get_tuple", self._config(checkpoint))

    def _read_after_a_lease(self) -> Steps[CheckpointTuple | None]:
        yield Work(lambda: time.sleep(_LEASE_SECONDS), lambda: asyncio.sleep(_LEASE_SECONDS))
        return (yield from self._read())

    def _config(self, checkpoint: str | None = None) -> RunnableConfig:
        place = {"thread_id": self.thread, "checkpoint_ns": self._namespace}
        return {"configurable": place | {"checkpoint_id": checkpoint} if checkpoint else place}

    def _is_foreign(self, stored: CheckpointTuple) -> bool:
        """Whether another run has stored this checkpoint after ours. Ids rise with time."""
        return stored.checkpoint["id"] > self._latest and stored.checkpoint["id"] not in self._own_checkpoints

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
        put = saver_call(self.saver, "put", config, checkpoint, metadata, new_versions)
        lease = self.active_lease()
        return lease.storing(config, checkpoint["id"], put) if lease else put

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
