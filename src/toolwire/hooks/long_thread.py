"""A state whose checkpoints hold only the new messages, and how its history is read back."""

import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Required, Self
from uuid import NAMESPACE_OID, uuid4, uuid5

from langchain.agents.middleware import AgentState
from langchain_core.messages import AnyMessage, RemoveMessage, convert_to_messages, message_chunk_to_message
from langchain_core.runnables import RunnableConfig
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages

from toolwire.core.errors import HistoryError
from toolwire.hooks.nodes import list_checkpoints, saver_call
from toolwire.hooks.pending_state import as_overwrite
from toolwire.middleware.steps import Steps

_BROKEN_CHAIN = (
    "is stored as deltas (LongThreadState, or toolwire 0.2.0), and earlier checkpoints or writes that hold "
    "its messages have been deleted. Restore them from a backup, or delete the thread."
)


class _UnknownMessageError(ValueError):
    """A `RemoveMessage` names an id that the history does not have."""


def _add_batches(history: Any, batches: Sequence[Any]) -> Any:
    """`add_messages` for many writes, in linear time and with the same ids every time.

    The history is rebuilt from its writes whenever a thread opens, and a write such as `("user", "hi")`
    is stored without an id. With a random id, a later write that replaces that message would not find it.
    Stored threads depend on how these ids are made, so do not change it.
    """
    by_id = {message.id: message for message in add_messages([], history)}  # type: ignore[union-attr]
    for batch in batches:
        messages = _as_messages(batch)
        previous = next(reversed(by_id), None)
        for message in messages:
            if message.id is None:
                message.id = str(uuid5(NAMESPACE_OID, ascii((previous, len(by_id), message.content))))
            previous = message.id
        _add_batch(by_id, messages)
    return list(by_id.values())


def _add_batch(by_id: dict[Any, Any], messages: list[Any]) -> None:
    removed = set()
    for message in map(message_chunk_to_message, messages):
        if not isinstance(message, RemoveMessage):
            by_id[message.id] = message
            removed.discard(message.id)
        elif message.id == REMOVE_ALL_MESSAGES:
            by_id.clear()
            removed.clear()
        elif message.id in by_id:
            removed.add(message.id)
        else:
            raise _UnknownMessageError(f"Cannot remove the message {message.id!r}: the history has none.")
    for message_id in removed:
        del by_id[message_id]


def _as_messages(batch: Any) -> list[Any]:
    return convert_to_messages(batch if isinstance(batch, list) else [batch])


class _MessageDeltas(DeltaChannel[Any]):
    """A `DeltaChannel` that stores the whole history whenever replaying the writes would change its ids.

    That happens in two cases. The first messages of a thread get random ids, so that threads differ. And a
    checkpointer may return parallel writes in another order, which would change the ids derived for them.
    """

    _stores_whole = False
    _has_seed = True  # whether some checkpoint of the thread holds a whole history

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = super().from_checkpoint(checkpoint)
        channel._has_seed = isinstance(checkpoint, list | tuple)  # LangGraph's own snapshot is a tuple.
        return channel

    def update(self, values: Sequence[Any]) -> bool:
        if values and not any(map(as_overwrite, values)):
            values = [_as_messages(batch) for batch in values]
            without_id = [message for batch in values for message in batch if message.id is None]
            starts_thread = not (self._has_seed and self.is_available() and self.get())
            if starts_thread or (without_id and len(values) > 1):
                self._stores_whole = self._has_seed = True
                for message in without_id:
                    message.id = str(uuid4())
        return super().update(values)

    def checkpoint(self) -> Any:
        stores_whole, self._stores_whole = self._stores_whole, False
        return self.get() if stores_whole else super().checkpoint()

    def replay_writes(self, writes: Sequence[Any]) -> None:
        """Raise `HistoryError` if writes are missing. Without a `RunSaver`, nothing else checks that."""
        if not self._has_seed and not writes:
            raise HistoryError(f"This thread {_BROKEN_CHAIN}")
        try:
            super().replay_writes(writes)
        except _UnknownMessageError as error:
            raise HistoryError(f"This thread {_BROKEN_CHAIN}") from error


# Each snapshot is a copy of the whole history. LangGraph still takes one every 5,000 steps.
_Messages = Annotated[list[AnyMessage], _MessageDeltas(_add_batches, snapshot_frequency=sys.maxsize)]


class LongThreadState(AgentState[Any]):
    """`AgentState` on LangGraph's `DeltaChannel`: a checkpoint stores what is new, not the whole history.

    Give it to `create_agent` as `state_schema`, or use it as the state of a graph of your own. The history
    is rebuilt from all of the thread's checkpoints.
    """

    messages: Required[_Messages]


def read_stored_history(
    saver: BaseCheckpointSaver[Any], config: RunnableConfig, keys: Sequence[str], channels: Mapping[str, Any]
) -> Steps[dict[str, Any]]:
    """Call `get_delta_channel_history`, and raise `HistoryError` if the chain of checkpoints is broken.

    LangGraph would take the break for the start of the thread, and silently lose the earlier messages.
    If a graph that stores whole checkpoints opens a thread of deltas, the messages are rebuilt here, because
    `add_messages` would give them other ids.
    """
    histories = dict(
        (yield from saver_call(saver, "get_delta_channel_history", config=config, channels=keys))
    )
    channel = channels.get("messages")
    stores_whole = getattr(channel, "operator", None) is add_messages
    if "messages" not in keys or not (stores_whole or isinstance(channel, _MessageDeltas)):
        return histories
    history = histories["messages"]
    yield from _check_chain(saver, config, history)
    if stores_whole:
        rebuilt = _MessageDeltas(_add_batches).from_checkpoint(history.get("seed"))
        rebuilt.replay_writes(history["writes"])
        histories["messages"] = {"seed": rebuilt.get(), "writes": []}
    return histories


def _check_chain(saver: BaseCheckpointSaver[Any], config: RunnableConfig, history: Any) -> Steps[None]:
    """Follow the checkpoints back to a whole history (the seed), or to the thread's first checkpoint."""
    stored = yield from saver_call(saver, "get_tuple", config)
    updates, _ = stored.metadata.get("counters_since_delta_snapshot", {}).get("messages", (0, 0))
    if "seed" in history and len(history["writes"]) >= updates - 1:  # The seed stands for one update.
        return
    thread_config = {key: stored.config["configurable"][key] for key in ("thread_id", "checkpoint_ns")}
    listed = yield from list_checkpoints(saver, {"configurable": thread_config})
    by_id: dict[str, CheckpointTuple] = {entry.checkpoint["id"]: entry for entry in listed}
    while stored.parent_config and "messages" not in stored.checkpoint["channel_values"]:
        parent = by_id.get(stored.parent_config["configurable"]["checkpoint_id"])
        was_updated = "messages" in (stored.checkpoint.get("updated_channels") or ())
        if parent is None or (
            was_updated and all(write[1] != "messages" for write in parent.pending_writes or ())
        ):
            raise HistoryError(f"Thread {thread_config['thread_id']!r} {_BROKEN_CHAIN}")
        stored = parent
