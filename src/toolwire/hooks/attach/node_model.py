"""Tells a node's own model call from its other ones, such as those of a judge or a summariser."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.runnables import RunnableWithFallbacks
from langchain_core.tracers.context import register_configure_hook

from toolwire.errors import UsageError
from toolwire.hooks.agent import OwnStep
from toolwire.hooks.state_view import as_messages

_OF_THE_MODEL = frozenset(
    {
        *("invoke", "ainvoke", "stream", "astream", "batch", "abatch", "generate", "agenerate"),
        *("bind_tools", "with_structured_output", "profile", "_get_ls_params", "_default_config"),
        *("get_num_tokens", "get_num_tokens_from_messages", "get_token_ids"),
    }
)


class ModelNeeded(BaseException):
    """A wrapper has used a `request.model` that is not known. No `except Exception` swallows this."""


class NodeModel(OwnStep):
    """Stands for a node's model in `request.model`, where `llm=` has not named it."""

    def __getattribute__(self, name: str) -> Any:
        # `other_state` is unset while LangChain builds the object, and reads its profile.
        if name in _OF_THE_MODEL and self.other_state is not None:
            raise ModelNeeded
        return super().__getattribute__(name)


def chat_models_in(llm: Any) -> list[BaseChatModel]:
    """The chat models behind `llm`, which may have been given tools, retries, fallbacks or settings."""
    if isinstance(llm, BaseChatModel):
        return [llm]
    if isinstance(llm, RunnableWithFallbacks):
        return [model for runnable in llm.runnables for model in chat_models_in(runnable)]
    if (bound := getattr(llm, "bound", None)) is not None:
        return chat_models_in(bound)
    raise UsageError(f"llm= takes the chat model that the node calls, not a {type(llm).__name__}.")


class ConversationCalls(BaseCallbackHandler):
    """Counts the model calls that carry the conversation, in one run of a node.

    It listens as a callback, so it also sees a run in which nothing is changed. That is how a fallback
    knows, before it sends anything, that the node has two such calls.
    """

    run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = True

    def __init__(self, history: Sequence[Any]) -> None:
        self.has_overlapped = False  # whether one call came after another that had not failed
        self.standing: set[UUID] = set()  # the calls that have not failed
        self._history = history

    def is_carried_by(self, prompt: Sequence[BaseMessage], *, binds_graphs_tools: bool = False) -> bool:
        """Whether a prompt holds the history's last message, and not only a quotation of its text."""
        if not self._history:
            return True
        last = self._history[-1]
        last_id = getattr(last, "id", None)
        if any(message is last or (last_id and message.id == last_id) for message in prompt):
            return True
        # A node that converts its messages, to dicts for example, loses their ids.
        history, sent = _turns(as_messages(list(self._history))), _turns(prompt)
        if binds_graphs_tools:
            return bool(history) and history[-1] in sent
        # One equal text proves nothing if the node had a message to pass: judge.invoke(last.text) gives that.
        return sent == history and (len(history) > 1 or not isinstance(last, BaseMessage))

    @contextmanager
    def listening(self) -> Iterator[None]:
        listener = _listener()
        token = listener.set(self)
        try:
            yield
        finally:
            listener.reset(token)

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **details: Any) -> None:
        if any(map(self.is_carried_by, messages)):
            self.has_overlapped |= bool(self.standing)
            self.standing.add(run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        self.standing.discard(run_id)


@cache
def _listener() -> ContextVar[BaseCallbackHandler | None]:
    """LangChain gives each run the handler that this variable holds."""
    variable: ContextVar[BaseCallbackHandler | None] = ContextVar("toolwire_model_listener", default=None)
    register_configure_hook(variable, inheritable=False)
    return variable


def _turns(messages: Collection[BaseMessage]) -> list[tuple[str, str]]:
    return [(own.type, str(own.text)) for own in messages if not isinstance(own, SystemMessage)]
