"""Lets the user's own function stand in for a chat model."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn, Self
from uuid import uuid4

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from pydantic import Field

from toolwire.errors import HistoryError, UsageError
from toolwire.hooks.results import with_listed_result
from toolwire.langchain.messages import to_langchain
from toolwire.middleware.cache_key import run_settings
from toolwire.middleware.steps import BlockingCall


class OwnStep(BaseChatModel):
    """The placeholder in `request.model`. If a wrapper replaces it with a chat model, that is called."""

    step: Callable[..., Any]
    identity: str = Field(default_factory=lambda: uuid4().hex)
    other_state: dict[str, Any] | None = None

    def reading(self, state: Mapping[str, Any], history_key: str = "messages") -> Self:
        return self.model_copy(update={"other_state": {k: v for k, v in state.items() if k != history_key}})

    def answer(self, request: ModelRequest[Any]) -> ModelResponse[Any]:
        return _as_response(BlockingCall(self.step, request).run())

    async def aanswer(self, request: ModelRequest[Any]) -> ModelResponse[Any]:
        return _as_response(await BlockingCall(self.step, request).arun())

    @property
    def _llm_type(self) -> str:
        return "own-step"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """The user's code may read its state, context and config, so a cache's key has to cover them."""
        return {"identity": self.identity, "state": self.other_state, **run_settings()}

    def _generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "request.model cannot be called: the model is inside a step or a node of your own. "
            "Give the code that calls it a chat model."
        )


def _as_response(reply: Any) -> ModelResponse[Any]:
    if isinstance(reply, ModelResponse):
        return with_listed_result(reply)
    if isinstance(reply, str):
        return ModelResponse([AIMessage(reply)])
    with suppress(HistoryError):
        if isinstance(message := to_langchain([reply])[0], AIMessage):
            return ModelResponse([message])
    raise UsageError(
        f"The model step returned {reply!r:.200}, which is not a reply. "
        "Return an AIMessage, an assistant dict, a Reply, a string or a ModelResponse."
    )
