"""A state whose checkpoints hold only the new messages."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin, get_type_hints
from uuid import NAMESPACE_OID, uuid5

from langchain.agents.middleware import AgentState
from langchain_core.messages import AnyMessage, RemoveMessage, convert_to_messages
from langgraph.channels import DeltaChannel
from langgraph.graph import add_messages

from toolwire.hooks.nodes import typed_dict
from toolwire.hooks.saver_address import is_one_of

# These keep every checkpoint. Another saver may keep only the latest, and would lose the history.
_WHOLE_SAVERS = ("InMemorySaver", "SqliteSaver", "AsyncSqliteSaver", "PostgresSaver", "AsyncPostgresSaver")
_STOCK_MESSAGES = Annotated[list[AnyMessage], add_messages]


def _add_batches(history: Any, batches: Sequence[Any]) -> Any:
    """`add_messages`, with the same ids every time.

    The history is rebuilt from its writes whenever a thread opens, and a write such as `("user", "hi")`
    is stored without an id. With a random id, a later write that replaces that message would not find it.
    Stored threads depend on how these ids are made, so do not change it.
    """
    added: list[Any] = []  # merged in one go, or opening a thread would take quadratic time
    for batch in batches:
        messages: Any = convert_to_messages(batch if isinstance(batch, list) else [batch])
        if all(message.id and not isinstance(message, RemoveMessage) for message in messages):
            added += messages
            continue
        history, added = add_messages(history, added), []
        previous = history[-1].id if history else None
        for message in messages:
            if message.id is None:
                message.id = str(uuid5(NAMESPACE_OID, ascii((previous, len(history), message.content))))
            previous = message.id
        history = add_messages(history, messages)
    return add_messages(history, added) if added else history


# Each snapshot is a copy of the whole history. LangGraph still takes one every 5,000 steps.
_Messages = Annotated[list[AnyMessage], DeltaChannel(_add_batches, snapshot_frequency=sys.maxsize)]


class LongThreadState(AgentState[Any]):
    """`AgentState` on LangGraph's `DeltaChannel`: a checkpoint stores what is new, not the whole history.

    `create_agent` stores threads this way by itself. Use this class as the state of a graph of your own.
    """

    messages: Required[_Messages]


def state_for(checkpointer: object, schema: type[Any] | None) -> type[Any] | None:
    """The agent's state, with its history stored as in `LongThreadState` wherever that loses nothing."""
    if not (
        is_one_of(checkpointer, *_WHOLE_SAVERS) and getattr(checkpointer, "keeps_every_checkpoint", True)
    ):
        return schema
    fields = get_type_hints(schema or AgentState, include_extras=True)
    declared = fields.get("messages", _STOCK_MESSAGES)
    while get_origin(declared) in (Required, NotRequired):
        (declared,) = get_args(declared)
    if get_args(declared)[1:] != (add_messages,):  # a reducer of the user's own
        return schema
    return typed_dict("AgentState", fields | {"messages": Required[_Messages]})
