"""The user's checkpointer, as one run or one read of a thread sees it."""

import copy
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, ChannelVersions, Checkpoint, CheckpointTuple

from toolwire.hooks.lease import Lease
from toolwire.hooks.long_thread import read_history
from toolwire.hooks.nodes import arun_steps, run_steps, saver_call
from toolwire.middleware.steps import Steps

_Writes = Sequence[tuple[str, Any]]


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
        return read_history(self.saver, config, keys, channels)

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
