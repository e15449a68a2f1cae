"""Shows each try of a turn to callbacks as a model run of its own.

The caller's run ends with the last try. An earlier one becomes a run inside it, with that try's raw text and
tokens, so that tracers and cost meters see every request that was paid for.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

from langchain_core.callbacks import AsyncCallbackManager, CallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import TAG_NOSTREAM

from toolwire.core.conversation import Message
from toolwire.langchain.messages import to_ai_message

# LangChain hands `_stream` neither the run's callbacks nor its id.
_CALL_CONFIG: ContextVar[RunnableConfig | None] = ContextVar("toolwire_call_config", default=None)


@contextmanager
def called_with(config: RunnableConfig) -> Iterator[None]:
    """The config of the model call that starts inside. `invoke` and `generate` each know a part of it."""
    token = _CALL_CONFIG.set({**(_CALL_CONFIG.get() or {}), **config})
    try:
        yield
    finally:
        _CALL_CONFIG.reset(token)


def thread_of_call() -> str:
    """The LangGraph thread that the model call belongs to, or ""."""
    configs = (_CALL_CONFIG.get() or {}, var_child_runnable_config.get() or {})
    places = (config.get(key) or {} for config in configs for key in ("metadata", "configurable"))
    return next((str(place["thread_id"]) for place in cast("Any", places) if "thread_id" in place), "")


class TryReporter:
    """Reports the earlier tries of one model call.

    Each is shown with the call's own messages. What a later try adds to them is in the earlier try's output,
    where a guard such as `WordGuard` checks it.
    """

    def __init__(
        self, model: BaseChatModel, messages: list[BaseMessage], describe: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._model, self._messages, self._describe = model, messages, describe
        self._config = _CALL_CONFIG.get()

    def report(self, reply: Message) -> None:
        for run in self._manager(CallbackManager).on_chat_model_start(**self._start()):
            run.on_llm_end(_result(reply))

    async def areport(self, reply: Message) -> None:
        for run in await self._manager(AsyncCallbackManager).on_chat_model_start(**self._start()):
            await run.on_llm_end(_result(reply))

    def _manager(self, kind: Any) -> Any:
        model, config = self._model, self._config or ensure_config()
        manager = kind.configure(
            config.get("callbacks"),
            model.callbacks,
            model.verbose,
            config.get("tags"),
            [*(model.tags or ()), TAG_NOSTREAM],  # A graph's stream of messages gets only the last try.
            {**(config.get("metadata") or {}), **self._describe()},
            model.metadata,
        )
        manager.parent_run_id = config.get("run_id") or manager.parent_run_id
        return manager

    def _start(self) -> dict[str, Any]:
        name = self._model.get_name()
        return {
            "serialized": {"id": [name], "name": name},
            "messages": [self._messages],
            "invocation_params": {"model": self._describe().get("ls_model_name")},
            "name": f"{name} (earlier try)",
        }


def _result(reply: Message) -> LLMResult:
    return LLMResult(generations=[[ChatGeneration(message=to_ai_message(reply))]])
