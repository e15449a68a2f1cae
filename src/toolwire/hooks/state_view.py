"""Translates between a graph's own state and the dict with `messages` that hooks expect."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin
from uuid import NAMESPACE_OID, uuid5

from langchain_core.messages import BaseMessage, HumanMessage, RemoveMessage
from langgraph.channels import BaseChannel, BinaryOperatorAggregate, LastValue
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages
from langgraph.types import Overwrite
from pydantic import BaseModel
from typing_extensions import is_typeddict

from toolwire.core.errors import UsageError
from toolwire.hooks.nodes import ROUTE_KEY, Builder, as_list
from toolwire.hooks.pending_state import Channels, Writes, as_overwrite, as_writes, join_messages
from toolwire.langchain.messages import to_langchain

_WRAPPING_TYPES = (Annotated, Required, NotRequired, Union, UnionType)


class StateView:
    """The state of one graph, whose history is under `key`.

    Hooks replace and remove messages by id. If the history has no reducer, or one that cannot do that,
    such as `operator.add`, the view computes the new list itself.
    """

    def __init__(self, graph: Builder, key: str) -> None:
        if key not in graph.channels:
            raise UsageError(f"messages_key={key!r} is none of the state's keys, {list(graph.channels)}.")
        self.key = key
        self.has_reducer = not isinstance(graph.channels[key], LastValue)
        self._graph = graph
        self._edits_by_id = _edits_by_id(graph.channels[key])

    @property
    def channels(self) -> Channels:
        """The state's channels, as hooks see them."""
        channels = {self._swapped(key): channel for key, channel in self._graph.channels.items()}
        if not self._edits_by_id:
            channels["messages"] = BinaryOperatorAggregate(list, add_messages)
        return channels

    def history(self, state: Mapping[str, Any]) -> list[Any]:
        """The history as messages with ids, which hooks need in order to replace or remove one."""
        stored = state.get(self.key) or []
        if self._edits_by_id:
            return stored
        return [_with_id(message, position) for position, message in enumerate(as_messages(stored))]

    def for_hooks(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The state as hooks see it: with its defaults filled in, and with the history under `messages`."""
        state = _defaults(self._graph.state_schema, state) | dict(state)
        hook_state = {self._swapped(key): value for key, value in state.items() if key != ROUTE_KEY}
        return hook_state | {"messages": self.history(state)}

    def from_hooks(self, hook_state: Mapping[str, Any]) -> dict[str, Any]:
        """The reverse of `for_hooks`: the state under the graph's keys."""
        return dict(self.renamed(list(hook_state.items())))

    def keys_read(self, schema: type[Any]) -> Iterable[str]:
        return self._graph.schemas[schema]

    def for_node(self, schema: type[Any], state: Mapping[str, Any]) -> Any:
        """The state as LangGraph would give it to a node or a router that reads `schema`."""
        values = {key: state[key] for key in self.keys_read(schema) if key in state}
        return schema(**values) if is_object_schema(schema) else values

    def renamed(self, writes: Writes) -> Writes:
        """Swap the history's key with `messages`. The same swap translates in both directions."""
        return [(self._swapped(key), value) for key, value in writes]

    def stored(self, writes: Writes, state: Mapping[str, Any]) -> Writes:
        """The hooks' writes, in the form that the graph's reducers need."""
        changes = [value for key, value in writes if key == "messages"]
        if self._edits_by_id or not changes:
            return self.renamed(writes)
        before = after = self.history(state)
        for change in changes:
            overwrite = as_overwrite(change)
            after = as_messages(overwrite.value) if overwrite else as_list(add_messages(after, change))
        added = after[len(before) :]
        written_count = sum(len(as_list(change)) for change in changes)
        only_adds = after[: len(before)] == before and len(added) == written_count
        if self.has_reducer:
            value = added if only_adds else Overwrite(after)
        else:
            value = [*(state.get(self.key) or ()), *added] if only_adds else after
        return [(self.key, value), *self.renamed([write for write in writes if write[0] != "messages"])]

    def added_by_node(self, writes: Writes, given: Sequence[Any]) -> tuple[list[Any], Writes]:
        """Split a node's writes into its new messages and the rest, under the hooks' names.

        `given` is the history that the node got. A node may return it again, as `[*history, reply]`.
        """
        writes = self.renamed(writes)
        rest = [write for write in writes if write[0] != "messages"]
        new: list[Any] = []
        for value in (value for key, value in writes if key == "messages"):
            overwrite = as_overwrite(value)
            items = overwrite.value if overwrite else value
            items = items if isinstance(items, list) else [items]
            if given and items[: len(given)] == list(given):
                new += as_messages(items[len(given) :])
                continue
            if overwrite or not self.has_reducer:
                repeated = [item for item in items if item in given]
                kept = [RemoveMessage(REMOVE_ALL_MESSAGES), *as_messages(repeated)]
                rest.append(("messages", kept))
                items = [item for item in items if item not in given]
            known = {message.id: message for message in given if isinstance(message, BaseMessage)}
            for message in as_messages(items):
                if not isinstance(message, RemoveMessage) and not (message.id and message.id in known):
                    new.append(message)
                elif message != known.get(message.id):
                    rest.append(("messages", [message]))
        return new, join_messages(rest, {"messages": BinaryOperatorAggregate(list, add_messages)})

    def _swapped(self, key: str) -> str:
        if key == self.key:
            return "messages"
        return self.key if key == "messages" else key


def history_key(graph: Builder) -> str:
    """The one key of the state that holds its history."""
    if not (is_typeddict(graph.state_schema) or is_object_schema(graph.state_schema)):
        raise UsageError(
            f"The state has to be a TypedDict, a Pydantic model or a dataclass, not {graph.state_schema!r}."
        )
    possible = {
        key: channel for key, channel in graph.channels.items() if not _holds_only_scalars(channel.ValueType)
    }
    if "messages" in possible:
        return "messages"
    lists = [key for key, channel in possible.items() if _is_list(channel.ValueType)]
    lists_with_reducer = [key for key in lists if not isinstance(possible[key], LastValue)]
    keys = history_keys(graph) or lists_with_reducer or lists  # The surest sign first.
    if len(keys) != 1:
        raise UsageError(
            f"Which of {keys or list(graph.channels)} holds the history? Name it with messages_key=."
        )
    return keys[0]


def history_keys(graph: Builder) -> list[str]:
    """The keys, other than `messages`, whose reducer or type says that they hold messages."""
    others = {key: channel for key, channel in graph.channels.items() if key != "messages"}
    by_reducer = [
        key
        for key, channel in others.items()
        if getattr(getattr(channel, "operator", None), "__name__", "") in ("add_messages", "_add_messages")
    ]
    return by_reducer or [key for key, channel in others.items() if _lists_messages(channel.ValueType)]


def is_object_schema(schema: type[Any]) -> bool:
    return isinstance(schema, type) and (issubclass(schema, BaseModel) or dataclasses.is_dataclass(schema))


def fields_of(state: Any) -> Mapping[str, Any]:
    """A state, or the payload of a `Send`, as a dict."""
    return state if isinstance(state, Mapping) else dict(as_writes(state) or ())


def with_field(state: Any, key: str, value: Any) -> Any:
    """A copy of a dict, a Pydantic model or a dataclass with one value replaced."""
    if isinstance(state, Mapping):
        return {**state, key: value}
    changed = copy.copy(state)
    object.__setattr__(changed, key, value)  # it may be frozen
    return changed


def as_messages(items: Any) -> list[Any]:
    items = items if isinstance(items, list) else [items]
    return items if all(isinstance(item, BaseMessage) for item in items) else to_langchain(items)


def _is_list(annotation: Any) -> bool:
    if get_origin(annotation) in _WRAPPING_TYPES:
        return _is_list(get_args(annotation)[0])
    return getattr(annotation, "__name__", "") in ("list", "List", "Sequence")


def _holds_only_scalars(annotation: Any) -> bool:
    """True for `int` and `list[str]`, and False for `list` and `list[dict]`."""
    parts = get_args(annotation)
    if get_origin(annotation) is Annotated:
        parts = parts[:1]  # The others are metadata, such as a reducer.
    return all(map(_holds_only_scalars, parts)) if parts else annotation in (str, int, float, bool, NoneType)


def _lists_messages(annotation: Any, *, inside_list: bool = False) -> bool:
    """Whether the type is a list of messages, such as `Sequence[BaseMessage] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseMessage):
        return inside_list
    inside_list = inside_list or _is_list(annotation)
    return any(_lists_messages(part, inside_list=inside_list) for part in get_args(annotation))


def _edits_by_id(channel: BaseChannel[Any, Any, Any]) -> bool:
    """Whether the channel's reducer can remove messages by id, as `add_messages` does.

    This is tried on a copy of the channel, since the reducer may be a user's function that wraps it.
    """
    if isinstance(channel, LastValue):
        return False
    trial = channel.from_checkpoint([HumanMessage("old", id="1")])
    try:
        trial.update([[RemoveMessage(REMOVE_ALL_MESSAGES), HumanMessage("new", id="2")]])
        return [message.id for message in trial.get()] == ["2"]
    except Exception:  # a reducer that does not know RemoveMessage may fail in any way
        return False


def _with_id(message: BaseMessage, position: int) -> BaseMessage:
    """Derive a missing id from the position and content, so that every node computes the same one."""
    if message.id:
        return message
    return message.model_copy(update={"id": str(uuid5(NAMESPACE_OID, ascii((position, message.content))))})


def _defaults(schema: type[Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of the fields that `state` lacks. LangGraph stores no value until one is written."""
    defaults: dict[str, Any] = {}
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        for key, info in schema.model_fields.items():
            if key not in state and not info.is_required():
                defaults[key] = info.get_default(
                    call_default_factory=True, validated_data={**defaults, **state}
                )
    elif dataclasses.is_dataclass(schema):
        for field in (field for field in dataclasses.fields(schema) if field.name not in state):
            if field.default_factory is not dataclasses.MISSING:
                defaults[field.name] = field.default_factory()
            elif field.default is not dataclasses.MISSING:
                defaults[field.name] = field.default
    return defaults
