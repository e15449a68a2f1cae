"""Runs sync hooks in an async run: in a thread, and no further once the run is cancelled."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from threading import Event
from typing import Any, TypeVar

_T = TypeVar("_T")
_cancelled: ContextVar[Event | None] = ContextVar("toolwire_cancelled", default=None)


def stop_if_cancelled() -> None:
    """A thread cannot be cancelled, so the code in it calls this before it starts the next hook."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise asyncio.CancelledError


async def call_in_thread(function: Callable[..., _T], *args: Any) -> _T:
    cancelled = Event()

    def work() -> _T:
        _cancelled.set(cancelled)  # in the thread's own copy of the context
        return function(*args)

    try:
        return await asyncio.to_thread(work)
    except asyncio.CancelledError:
        cancelled.set()
        raise


async def call_in_own_thread(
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
        if abandoned.is_set():  # since the check above
            future.cancel()
        try:
            return future.result()
        except CancelledError:
            # This one is an Exception, which a hook that retries would catch.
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
