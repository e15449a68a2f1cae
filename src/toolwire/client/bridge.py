"""A sync stream for async callers, and an async stream for sync ones."""

import asyncio
import contextvars
import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from queue import SimpleQueue
from typing import Any

_END = object()
_MOST_IDLE_THREADS = 4
_Inbox = SimpleQueue[tuple[Callable[[], object], threading.Event]]


async def in_thread(chunks: Generator[Any, None, None]) -> AsyncGenerator[Any, None]:
    # A thread of its own: the loop's shared pool may be full of tools, and close() must queue behind next().
    thread = ThreadPoolExecutor(1, "toolwire-stream")
    context = contextvars.copy_context()
    loop = asyncio.get_running_loop()
    step = functools.partial(next, chunks, _END)
    try:
        while (chunk := await loop.run_in_executor(thread, lambda: context.run(step))) is not _END:
            yield chunk
    finally:
        thread.submit(context.run, chunks.close)
        thread.shutdown(wait=False)


async def in_own_thread(function: Callable[[], Any]) -> Any:
    thread = ThreadPoolExecutor(1, "toolwire-call")
    try:
        return await asyncio.wrap_future(thread.submit(contextvars.copy_context().run, function))
    finally:
        thread.shutdown(wait=False)


def in_loop(chunks: AsyncGenerator[Any, None]) -> Generator[Any, None, None]:
    loop = _shared_loop(os.getpid())
    # One task runs the whole stream, as timeouts and cancel scopes inside it require.
    wanted = asyncio.Semaphore(0)
    arrived: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    async def pump() -> None:
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    arrived.put((chunk, None))
                    await wanted.acquire()
        except BaseException as error:
            arrived.put((_END, error))
        else:
            arrived.put((_END, None))

    running = asyncio.run_coroutine_threadsafe(pump(), loop)
    try:
        while True:
            chunk, error = arrived.get()
            if error is not None:
                raise error
            if chunk is _END:
                return
            yield chunk
            loop.call_soon_threadsafe(wanted.release)
    finally:
        running.cancel()


def wait_for(result: Awaitable[Any], loop: asyncio.AbstractEventLoop | None = None) -> Any:
    """Block until `result` is there. It is awaited in `loop`, which has to run in another thread."""

    async def awaited() -> Any:
        return await result

    return asyncio.run_coroutine_threadsafe(awaited(), loop or _shared_loop(os.getpid())).result()


def run_briefly(work: Callable[[], object], seconds: float) -> None:
    """Wait at most `seconds` for `work`, whose result and errors do not matter.

    Starting a thread costs as much as the rest of a short request, so idle ones are kept. They are daemons,
    unlike an executor's, because the work may never end.
    """
    idle, done = _idle_threads(os.getpid()), threading.Event()
    try:
        inbox = idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_work, args=(inbox, idle), name="toolwire-drain", daemon=True).start()
    inbox.put((work, done))
    done.wait(seconds)


def _work(inbox: _Inbox, idle: list[_Inbox]) -> None:
    while True:
        work, done = inbox.get()
        with suppress(Exception):
            work()
        del work
        if is_kept := len(idle) < _MOST_IDLE_THREADS:
            idle.append(inbox)
        done.set()
        if not is_kept:
            return


@functools.cache
def _idle_threads(process: int) -> list[_Inbox]:
    return []


@functools.cache
def _shared_loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for the life of a process, because an async client's connections belong to their loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="toolwire-loop", daemon=True).start()
    return loop
