"""Steps into the calls of chat models that a node makes.

LangChain offers no way to do that. So when a wrapper first changes a request, the methods of `BaseChatModel`
that start a request are patched. They do as before, except inside a block of `applied`.
"""

import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, closing, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeAlias

from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import Runnable, RunnableBinding

from toolwire.hooks.nodes import Work, arun_steps, run_steps
from toolwire.middleware.steps import Steps

_RUN_SETTINGS = ("callbacks", "tags", "metadata", "run_name", "run_id")
Changed: TypeAlias = tuple[Runnable[Any, Any], list[Any]]
# From a call's model, prompts and settings to the model and prompts to use. None leaves the call as it is.
Change: TypeAlias = Callable[[BaseChatModel, list[Any], dict[str, Any]], Changed | None]

_active: ContextVar[Change | None] = ContextVar("toolwire_model_change", default=None)
_install_lock = threading.Lock()
_installed = False


@contextmanager
def applied(change: Change | None) -> Iterator[None]:
    """Apply `change` to each call of a chat model inside this block."""
    if change is not None and not _installed:
        _install()
    token = _active.set(change)
    try:
        yield
    finally:
        _active.reset(token)


def _install() -> None:
    global _installed  # noqa: PLW0603
    with _install_lock:
        if not _installed:
            for name, wrap in _PATCHES.items():
                original = getattr(BaseChatModel, name)
                setattr(BaseChatModel, name, wraps(original)(wrap(original)))
            _installed = True


# Each patch switches the changes off during the changed call, so that they are applied only once.


def _changed(
    model: BaseChatModel, prompts: list[Any], settings: dict[str, Any], *skipped: str
) -> Changed | None:
    """`skipped` names the settings that belong to the method, and not to the request."""
    change = _active.get()
    return change(model, prompts, {k: v for k, v in settings.items() if k not in skipped}) if change else None


def _generation(changed: Changed, settings: dict[str, Any]) -> Steps[LLMResult]:
    run = {key: settings.get(key) for key in _RUN_SETTINGS}
    stop = settings["stop"]
    target, prompts = changed
    bound: dict[str, Any] = {}
    while isinstance(target, RunnableBinding) and not target.config:
        bound = {**target.kwargs, **bound}
        target = target.bound
    with applied(None):
        if isinstance(chat := target, BaseChatModel):
            options: Any = {"stop": stop, **run, **bound}
            result: LLMResult = yield Work(
                lambda: chat.generate(prompts, **options), lambda: chat.agenerate(prompts, **options)
            )
            return result
        # A wrapper chose a runnable with no `generate`, such as `model.with_retry()`.
        config: Any = {key: value for key, value in run.items() if value}
        other = target.bind(**{"stop": stop, **bound})
        replies = yield Work(lambda: other.batch(prompts, config), lambda: other.abatch(prompts, config))
        return LLMResult(generations=[[ChatGeneration(message=reply)] for reply in replies])


def _generate(original: Callable[..., Any]) -> Callable[..., Any]:
    def generate(self: Any, messages: Any, stop: Any = None, callbacks: Any = None, **settings: Any) -> Any:
        settings |= {"stop": stop, "callbacks": callbacks}
        if not (changed := _changed(self, messages, settings, "stop", *_RUN_SETTINGS)):
            return original(self, messages, **settings)
        return run_steps(_generation(changed, settings))

    return generate


def _agenerate(original: Callable[..., Any]) -> Callable[..., Any]:
    async def agenerate(
        self: Any, messages: Any, stop: Any = None, callbacks: Any = None, **settings: Any
    ) -> Any:
        settings |= {"stop": stop, "callbacks": callbacks}
        if not (changed := _changed(self, messages, settings, "stop", *_RUN_SETTINGS)):
            return await original(self, messages, **settings)
        return await arun_steps(_generation(changed, settings))

    return agenerate


def _streaming(unchanged: Callable[[Any], Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def stream(self: BaseChatModel, input: Any, config: Any = None, **settings: Any) -> Any:
        if not (changed := _changed(self, [input], settings)):
            return original(self, input, config, **settings)
        model, [prompt] = changed
        with applied(None):
            return unchanged(getattr(model, original.__name__)(prompt, config))

    return stream


def _events(unchanged: Callable[[Any], Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def stream_events(self: BaseChatModel, input: Any, config: Any = None, **settings: Any) -> Any:
        # The older versions call `astream`.
        if settings.get("version") != "v3" or not (changed := _changed(self, [input], settings, "version")):
            return original(self, input, config, **settings)
        model, [prompt] = changed
        with applied(None):
            return unchanged(getattr(model, original.__name__)(prompt, config, version="v3"))

    return stream_events


def _chunks(chunks: Any) -> Iterator[Any]:
    with closing(chunks):
        while True:
            with applied(None):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk


async def _achunks(chunks: Any) -> AsyncIterator[Any]:
    async with aclosing(chunks):
        while True:
            with applied(None):
                chunk = await anext(chunks, None)
            if chunk is None:
                return
            yield chunk


async def _awaited(stream: Awaitable[Any]) -> Any:
    with applied(None):
        return await stream


# `invoke`, `batch` and the rest end in one of these.
_PATCHES: dict[str, Callable[[Any], Callable[..., Any]]] = {
    "generate": _generate,
    "agenerate": _agenerate,
    "stream": partial(_streaming, _chunks),
    "astream": partial(_streaming, _achunks),
    "stream_events": partial(_events, lambda stream: stream),
    "astream_events": partial(_events, _awaited),
}
