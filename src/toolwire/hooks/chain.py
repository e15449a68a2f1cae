"""Runs `wrap_model_call` or `wrap_tool_call` hooks, nested with the first outermost.

In an async run, sync hooks run in a thread, and go no further once the run is cancelled.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from threading import Event
from time import perf_counter
from typing import Any, NoReturn, TypeVar

from langchain.agents.middleware import ToolCallRequest
from langgraph.errors import GraphBubbleUp, is_invalid_resume

from toolwire.hooks.checks import (
    Checks,
    StrictError,
    Wrapped,
    read_model_result,
    read_tool_result,
    written_keys,
)
from toolwire.hooks.plan import Hook
from toolwire.hooks.trace import RunningHook, Watch, current_watch

_Inner = Callable[[Any, RunningHook | None], Wrapped]
_AsyncInner = Callable[[Any, RunningHook | None], Awaitable[Wrapped]]
_T = TypeVar("_T")
_cancelled: ContextVar[Event | None] = ContextVar("toolwire_cancelled", default=None)


class _CarriedPause(BaseException):
    """Carries a pause out of a wrapper. It is no `Exception`, so `except Exception` cannot swallow it."""


class WrapperChain:
    """All the model wrappers, or all the tool wrappers, of a stack."""

    def __init__(self, hooks: tuple[Hook, ...], checks: Checks) -> None:
        self.hooks = hooks
        self._checks = checks

    def run(self, request: Any, handler: Callable[[Any], Any]) -> Wrapped:
        def innermost(request: Any, _: RunningHook | None) -> Wrapped:
            return Wrapped(handler(request))

        return self._nest(self.hooks, innermost, current_watch(), request, None)

    async def arun(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Wrapped:
        async def innermost(request: Any, _: RunningHook | None) -> Wrapped:
            return Wrapped(await handler(request))

        return await self._anest(self.hooks, innermost, current_watch(), request, None)

    def _nest(
        self,
        hooks: tuple[Hook, ...],
        innermost: _Inner,
        watch: Watch | None,
        request: Any,
        outer: RunningHook | None,
    ) -> Wrapped:
        if not hooks:
            return innermost(request, outer)
        layer = _Layer(hooks[0], request, partial(self._nest, hooks[1:], innermost, watch), self._checks)
        return watch.run(hooks[0], _running(request, outer), layer.call) if watch else layer.call()

    async def _anest(
        self,
        hooks: tuple[Hook, ...],
        innermost: _AsyncInner,
        watch: Watch | None,
        request: Any,
        outer: RunningHook | None,
    ) -> Wrapped:
        if not hooks:
            return await innermost(request, outer)
        # The leading hooks that have no async form share one thread.
        sync_count = next((index for index, hook in enumerate(hooks) if hook.async_), len(hooks))
        rest = partial(self._anest, hooks[max(sync_count, 1) :], innermost, watch)
        if sync_count:
            return await call_in_new_thread(
                lambda on_loop: self._nest(hooks[:sync_count], on_loop, watch, request, outer), rest
            )
        layer = _Layer(hooks[0], request, rest, self._checks)
        return await (watch.arun(hooks[0], _running(request, outer), layer.acall) if watch else layer.acall())


class _Layer:
    """One call of one wrapper, and the handler that it is given.

    Once the handler has raised a pause, the wrapper cannot undo it: further calls of the handler run
    nothing, and the pause is raised again whatever the wrapper returns.
    """

    __slots__ = ("_checks", "_hook", "_inner", "_last", "_pause", "_request", "_running")

    def __init__(self, hook: Hook, request: Any, inner: Callable[..., Any], checks: Checks) -> None:
        self._hook = hook
        self._request = request
        self._inner = inner
        self._checks = checks
        self._running: RunningHook | None = None
        self._last: Wrapped | None = None
        self._pause: Exception | None = None

    @property
    def leads_to_model(self) -> bool:
        """Whether the handler calls the model with no wrapper in between. `ResponseCache` reads this."""
        return self._hook.leads_to_model

    def call(self, running: RunningHook | None = None) -> Wrapped:
        self._running = running
        # With no sync form, LangChain's base method raises the error that explains it.
        method = self._hook.sync or getattr(self._hook.middleware, self._hook.kind)
        try:
            result = method(self._request, self._handle)
        except (_CarriedPause, Exception, BaseExceptionGroup):
            if self._pause is None:
                raise
            result = None
        return self._read(result)

    async def acall(self, running: RunningHook | None = None) -> Wrapped:
        self._running = running
        assert self._hook.async_
        try:
            result = await self._hook.async_(self._request, self._ahandle)
        except (_CarriedPause, Exception, BaseExceptionGroup):
            if self._pause is None:
                raise
            result = None
        return self._read(result)

    def _handle(self, request: Any) -> Any:
        started = self._enter()
        try:
            self._last = last = self._inner(request, self._running)
        except Exception as error:
            self._fail(error)
        finally:
            if self._running:
                self._running.count_call(started)
        return last.answer

    async def _ahandle(self, request: Any) -> Any:
        started = self._enter()
        try:
            self._last = last = await self._inner(request, self._running)
        except Exception as error:
            self._fail(error)
        finally:
            if self._running:
                self._running.count_call(started)
        return last.answer

    def _enter(self) -> float:
        """Start a call of the handler, and return the time."""
        stop_if_cancelled()
        if self._pause:
            raise _CarriedPause from self._pause
        self._last = None  # only the last attempt's commands count
        return perf_counter()

    def _fail(self, error: Exception) -> NoReturn:
        """Raise the handler's error. If it is a pause, or must not be swallowed, remember and wrap it."""
        if isinstance(error, GraphBubbleUp | StrictError) or is_invalid_resume(error):
            self._pause = error
            raise _CarriedPause from error
        raise error

    def _read(self, result: object) -> Wrapped:
        """Check what the wrapper returned, unless a pause has to be raised in its place."""
        if self._pause:
            raise self._pause
        last = self._last
        if last and result is last.answer:
            return last
        if self._running:
            self._running.changed = written_keys(result)
        if self._hook.kind == "wrap_model_call":
            return read_model_result(self._hook, result, last, self._checks)
        return read_tool_result(self._hook, result, last, self._checks, self._request)


def _running(request: object, outer: RunningHook | None) -> RunningHook:
    return RunningHook(
        outer, tool=request.tool_call["name"] if isinstance(request, ToolCallRequest) else None
    )


def stop_if_cancelled() -> None:
    """Call this before each hook: a thread cannot be cancelled from outside, so it has to stop itself."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise asyncio.CancelledError


async def call_in_thread(function: Callable[..., _T], *args: Any) -> _T:
    """`asyncio.to_thread`, with a cancellation passed on to `stop_if_cancelled`."""
    cancelled = Event()

    def work() -> _T:
        _cancelled.set(cancelled)  # in the thread's own copy of the context
        return function(*args)

    try:
        return await asyncio.to_thread(work)
    except asyncio.CancelledError:
        cancelled.set()
        raise


async def call_in_new_thread(
    outer: Callable[[Callable[..., _T]], _T], inner: Callable[..., Coroutine[Any, Any, _T]]
) -> _T:
    """Call `outer` in a new thread, giving it a blocking form of `inner`, which runs on this loop.

    No pool of fixed size will do. The thread waits for work that may need a pool thread itself,
    as a sync tool does, so enough calls at once would deadlock.
    """
    loop = asyncio.get_running_loop()
    started: list[Future[_T]] = []
    abandoned = Event()

    def on_loop(*args: Any) -> _T:
        if abandoned.is_set():
            raise asyncio.CancelledError
        future = asyncio.run_coroutine_threadsafe(inner(*args), loop)
        started.append(future)
        if abandoned.is_set():  # It may have been set since the check above.
            future.cancel()
        try:
            return future.result()
        except CancelledError:
            # The `CancelledError` of `concurrent.futures` is an Exception, so a hook that retries would
            # catch it. That of asyncio is not.
            raise asyncio.CancelledError from None

    def work() -> _T:
        _cancelled.set(abandoned)
        try:
            return outer(on_loop)
        except StopIteration as error:  # asyncio cannot put it in a future, and would wait for ever
            raise RuntimeError("a hook raised StopIteration") from error

    thread = ThreadPoolExecutor(1, thread_name_prefix="toolwire-hook")
    try:
        return await loop.run_in_executor(thread, copy_context().run, work)
    finally:
        abandoned.set()
        for future in started:
            future.cancel()
        thread.shutdown(wait=False)
