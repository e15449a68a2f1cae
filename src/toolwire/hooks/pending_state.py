"""The state as it stands between two hooks of one node.

LangGraph applies a node's writes only when the node ends. `PendingState` applies them at once, to
copies, so that the next hook sees them. It then gives the writes that bring LangGraph to the same state.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias
from uuid import uuid4

from langchain.agents.middleware import ModelResponse
from langchain_core.messages import BaseMessage, RemoveMessage, convert_to_messages
from langgraph.channels import AnyValue, BaseChannel, DeltaChannel, EphemeralValue, LastValue, UntrackedValue
from langgraph.graph.message import add_messages
from langgraph.types import Overwrite
from pydantic import BaseModel

Channels: TypeAlias = Mapping[str, BaseChannel[Any, Any, Any]]
Writes: TypeAlias = list[tuple[str, Any]]

_LAST_WRITE_WINS = (LastValue, EphemeralValue, UntrackedValue, AnyValue)
_OVERWRITE = "__overwrite__"


class PendingState:
    """Collects the writes of one node's hooks.

    `reduced_twice` says that a conditional edge follows the node. LangGraph runs the reducers once
    more for that edge, which applies an in-place reducer, such as `operator.iadd`, twice.
    """

    def __init__(self, state: Mapping[str, Any], channels: Channels, *, reduced_twice: bool) -> None:
        self.state = dict(state)
        self._start = state
        self._channels = channels
        self._reduced_twice = reduced_twice
        self._writes: dict[str, list[Any]] = {}
        self._replaced: set[str] = set()
        stores_writes = isinstance(channels.get("messages"), DeltaChannel)
        self._snapshot = _Snapshot(state["messages"]) if stores_writes and state.get("messages") else None
        self._ephemeral = [key for key in state if type(channels.get(key)) is EphemeralValue]

    def apply(self, writes: Writes) -> None:
        """Take in what one hook wrote, as if a graph step had ended."""
        while self._ephemeral:
            expired = self._ephemeral.pop()
            self.state.pop(expired, None)
            self._writes.pop(expired, None)
        for key, value in writes:
            channel = self._channels[key]
            if isinstance(channel, _LAST_WRITE_WINS):
                self.state[key] = value
                self._writes[key] = [value]
                if isinstance(channel, EphemeralValue):
                    self._ephemeral.append(key)
            else:
                self._reduce(key, value, channel)

    def writes(self) -> Writes:
        """What the node has to write."""
        writes: Writes = []
        # A `DeltaChannel` stores only writes. A message that a hook has changed in place, as by a redaction,
        # has to be written too, or the change would be lost.
        if self._snapshot and "messages" not in self._replaced:
            written = {
                id(message) for value in self._writes.get("messages", ()) for message in _listed(value)
            }
            if changed := [message for message in self._snapshot.changed() if id(message) not in written]:
                writes.append(("messages", changed))
        for key, values in self._writes.items():
            if key not in self._replaced:
                writes += [(key, value) for value in values]
            elif key in self._start:
                writes.append((key, Overwrite(self.state[key])))
            else:  # an empty channel takes its first write as it is, even an Overwrite
                writes.append((key, self.state[key]))
        return join_messages(writes, self._channels)

    def _reduce(self, key: str, value: Any, channel: BaseChannel[Any, Any, Any]) -> None:
        """Apply one write to a key that has a reducer."""
        written = self._writes.setdefault(key, [])
        if overwrite := as_overwrite(value):
            # An Overwrite beats every other write of its step, even those that come after it.
            self.state[key] = overwrite.value
            self._replaced.add(key)
            return
        if key == "messages" or _adds_messages(channel):
            value = _with_ids(value, keep_dicts=not _adds_messages(channel))
        written.append(value)
        if _adds_messages(channel):
            self.state[key] = add_messages(self.state.get(key, []), value)
            return

        before = self.state.get(key)
        given = _detached(before)
        scratch = channel.from_checkpoint(given) if key in self.state else channel.copy()
        scratch.update([_detached(value)])
        self.state[key] = scratch.get()
        # The reducer has changed its input in place. Write an Overwrite, which is safe to apply twice.
        if self._reduced_twice and _differ(given, before):
            self._replaced.add(key)


class _Snapshot:
    """Notices a new value in any message's field, and any change at all in the last message."""

    def __init__(self, messages: list[BaseMessage]) -> None:
        self._messages = list(messages)
        self._fields = [vars(message).copy() for message in messages[:-1]]
        self._last = repr(vars(messages[-1]))

    def changed(self) -> list[BaseMessage]:
        *earlier, last = self._messages
        changed = [
            message for message, fields in zip(earlier, self._fields, strict=True) if vars(message) != fields
        ]
        return changed if repr(vars(last)) == self._last else [*changed, last]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_writes(update: Any) -> Writes | None:
    """An update in any form that LangGraph takes, as pairs of key and value. None if it is no update."""
    if update is None:
        return []
    if isinstance(update, Mapping):
        return list(update.items())
    if isinstance(update, list | tuple):
        is_pairs = all(isinstance(pair, tuple) and len(pair) == 2 for pair in update)
        return list(update) if is_pairs else None
    if isinstance(update, BaseModel) and not isinstance(update, BaseMessage):
        return [(key, value) for key, value in update if value is not None or key in update.model_fields_set]
    if dataclasses.is_dataclass(update) and not isinstance(update, type | ModelResponse):
        return [(field.name, getattr(update, field.name)) for field in dataclasses.fields(update)]
    return None


def join_messages(writes: Writes, channels: Channels) -> Writes:
    """Make one write of several lists of messages, so that a streamed update stays one dict."""
    lists = [value for key, value in writes if key == "messages"]
    if len(lists) < 2 or not _adds_messages(channels["messages"]) or not all(map(_only_adds, lists)):
        return writes
    joined = [message for messages in lists for message in messages]
    return [("messages", joined), *((key, value) for key, value in writes if key != "messages")]


def _only_adds(messages: object) -> bool:
    return isinstance(messages, list) and all(
        isinstance(message, BaseMessage) and not isinstance(message, RemoveMessage) for message in messages
    )


def _adds_messages(channel: BaseChannel[Any, Any, Any]) -> bool:
    """True for `add_messages`, and for `LongThreadState`'s reducer, which works like it."""
    reducer_module = getattr(getattr(channel, "reducer", None), "__module__", None)
    return (
        getattr(channel, "operator", None) is add_messages or reducer_module == "toolwire.hooks.long_thread"
    )


def as_overwrite(value: object) -> Overwrite | None:
    """The value as an `Overwrite`, if it is one or one of its two dict forms."""
    match value:
        case Overwrite():
            return value
        case {"type": "__overwrite__", "value": inner}:
            return Overwrite(inner)
        case dict() if len(value) == 1 and _OVERWRITE in value:
            return Overwrite(value[_OVERWRITE])
    return None


def _with_ids(value: Any, *, keep_dicts: bool) -> Any:
    """Give messages their ids now, so that the next hook sees the ids that will be stored.

    `keep_dicts` leaves dicts unconverted, for a custom reducer that may expect them.
    """
    messages: list[Any] = []
    for item in _listed(value):
        if keep_dicts and isinstance(item, dict):
            messages.append(item if item.get("id") else item | {"id": str(uuid4())})
            continue
        try:
            (message,) = convert_to_messages([item])
        except (ValueError, NotImplementedError):
            return value  # not messages, so the reducer decides
        if message.id is None:
            message.id = str(uuid4())
        messages.append(message)
    return messages


def _detached(value: Any) -> Any:
    """A copy that a reducer may change. Messages are shared, which keeps a long history cheap."""
    if isinstance(value, str | int | float | BaseMessage | None):
        return value
    if type(value) is list:
        return [_detached(item) for item in value]
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    try:
        return copy.deepcopy(value)
    except TypeError:  # a lock, a socket or the like
        return value


def _differ(left: Any, right: Any) -> bool:
    try:
        return left is not right and bool(left != right)
    except ValueError:  # arrays do not compare to one truth value
        return True
