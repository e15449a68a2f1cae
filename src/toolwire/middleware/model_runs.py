"""Shows a wrapper the model runs that really happen inside it.

A wrapper cannot tell them from its request: an inner wrapper may fall back on another model, and under
`attach` the user's node chooses the model and the system prompt.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook


@dataclass
class ModelRun:
    """One call of a chat model.

    `system` has the prompt's leading system message, if any. `seconds` is set only if the call has failed.
    """

    name: str
    system: list[BaseMessage] = field(default_factory=list)
    reply_id: str | None = None
    error: BaseException | None = None
    seconds: float = 0.0
    started_at: float = field(default_factory=perf_counter)

    def fail(self, error: BaseException) -> None:
        self.error, self.seconds = error, perf_counter() - self.started_at


class _Watcher(BaseCallbackHandler):
    """Adds each run to the lists of all the wrappers that are watching."""

    run_inline = True

    def __init__(self, lists: list[list[ModelRun]]) -> None:
        self.lists = lists
        self._runs: dict[UUID, ModelRun] = {}

    def add(self, run: ModelRun) -> ModelRun:
        for runs in self.lists:
            runs.append(run)
        return run

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        name = (kwargs.get("metadata") or {}).get("ls_model_name") or (serialized or {}).get("name") or ""
        prompt = messages[0]
        system = [prompt[0]] if prompt and prompt[0].type == "system" else []
        if run_id not in self._runs:  # `WordGuard` may have put a second handler in front of this one.
            self._runs[run_id] = self.add(ModelRun(name, system))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if run := self._runs.get(run_id):
            messages = (getattr(each, "message", None) for group in response.generations for each in group)
            run.reply_id = next((message.id for message in messages if message), None)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if run := self._runs.get(run_id):
            run.fail(error)


_WATCHER: ContextVar[_Watcher | None] = ContextVar("toolwire_model_runs", default=None)
register_configure_hook(_WATCHER, inheritable=True)


@contextmanager
def watching_model_runs() -> Iterator[list[ModelRun]]:
    """Yield a list that collects the model runs that start inside the block, in order."""
    runs: list[ModelRun] = []
    outer = _WATCHER.get()
    token = _WATCHER.set(_Watcher([*(outer.lists if outer else ()), runs]))
    try:
        yield runs
    finally:
        _WATCHER.reset(token)


@contextmanager
def model_run(name: str) -> Iterator[None]:
    """Report the block as a model run. The gateway needs this, since it bypasses LangChain's callbacks."""
    run = ModelRun(name)
    if watcher := _WATCHER.get():
        watcher.add(run)
    try:
        yield
    except Exception as error:
        run.fail(error)
        raise


def answering_run(runs: list[ModelRun], reply: BaseMessage | None) -> ModelRun | None:
    """The run that wrote this reply. A node may also have asked a side model, before or after it."""
    finished = [run for run in runs if run.error is None]
    with_same_id = [run for run in finished if reply and reply.id and run.reply_id == reply.id]
    return next(reversed(with_same_id or finished), None)
