"""A state whose checkpoints hold only the new messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Required
from uuid import NAMESPACE_OID, uuid5

from langchain.agents.middleware import AgentState
from langchain_core.messages import AnyMessage, convert_to_messages
from langgraph.channels import DeltaChannel
from langgraph.graph import add_messages


def _add_batches(history: Any, batches: Sequence[Any]) -> Any:
    """`add_messages`, with the same ids every time.

    The history is rebuilt from its writes whenever a thread opens, and a write such as `("user", "hi")`
    is stored without an id. With a random id, a later write that replaces that message would not find it.
    Stored threads depend on how these ids are made, so do not change it.
    """
    for batch in batches:
        messages: Any = convert_to_messages(batch if isinstance(batch, list) else [batch])
        previous = history[-1].id if history else None
        for message in messages:
            if message.id is None:
                message.id = str(uuid5(NAMESPACE_OID, ascii((previous, len(history), message.content))))
            previous = message.id
        history = add_messages(history, messages)
    return history


class LongThreadState(AgentState[Any]):
    """`AgentState` on LangGraph's `DeltaChannel`: a checkpoint stores what is new, not the whole history."""

    messages: Required[Annotated[list[AnyMessage], DeltaChannel(_add_batches)]]
