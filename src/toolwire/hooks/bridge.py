"""Lets sync code that wraps async code run without blocking the event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

_T = TypeVar("_T")


async def call_in_own_thread(
    outer: Callable[[Callable[..., _T]], _T], inner: Callable[..., Coroutine[Any, Any, _T]]
) -> _T:
    """Call `outer` in a new thread, giving it a blocking form of `inner`, which runs on this loop.

    No pool of fixed size will do. The thread waits for work that may need a pool thread itself,
    as a sync tool does, so enough calls at once would deadlock.
    """
    loop = asyncio.get_running_loop()
    started: list[Future[_T]] = []
    abandoned = False

    def on_loop(*args: Any) -> _T:
        if abandoned:
            raise asyncio.CancelledError
        future = asyncio.run_coroutine_threadsafe(inner(*args), loop)
        started.append(future)
        if abandoned:  # since the check above
            future.cancel()
        try:
            return future.result()
        except CancelledError:
            # This one is an Exception, which a hook that retries would catch.
            raise asyncio.CancelledError from None

    def work() -> _T:
        try:
            return outer(on_loop)
        except StopIteration as error:  # asyncio cannot put it in a future, and would wait for ever
            raise RuntimeError("a hook raised StopIteration") from error

    thread = ThreadPoolExecutor(1, thread_name_prefix="toolwire-hook")
    try:
        return await loop.run_in_executor(thread, copy_context().run, work)
    finally:
        abandoned = True
        for future in started:
            future.cancel()
        thread.shutdown(wait=False)
