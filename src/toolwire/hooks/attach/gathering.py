"""Brings the calls of one reply together again, after each has gone through its own wrappers."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import Any

from langchain.agents.middleware import ToolCallRequest

from toolwire.hooks.nodes import Work
from toolwire.middleware.steps import Steps

_Waiting = tuple[ToolCallRequest, Future[Any]]


class Gathering:
    """`run` gets a batch once every call has either reached its handler or ended without it.

    Args:
        run: From the requests of a batch to the result of each, by call id.
    """

    def __init__(
        self, ids: list[str], run: Callable[[list[ToolCallRequest]], Steps[Mapping[str, Any]]]
    ) -> None:
        self._order = {call_id: place for place, call_id in enumerate(ids)}
        self._open = len(ids)
        self._run = run
        self._mutex = threading.Lock()
        self._waiting: list[_Waiting] = []

    def result_of(self, request: ToolCallRequest) -> Steps[Any]:
        result: Future[Any] = Future()
        with self._mutex:
            self._waiting.append((request, result))
        yield from self._run_if_ready()
        yield Work(lambda: wait([result]), lambda: _await(result))
        return result.result()

    def leave(self) -> Steps[None]:
        """A call's wrappers have ended."""
        with self._mutex:
            self._open -= 1
        yield from self._run_if_ready()

    def _run_if_ready(self) -> Steps[None]:
        with self._mutex:
            if not self._waiting or len(self._waiting) < self._open:
                return
            batch, self._waiting = self._waiting, []
        batch.sort(key=lambda waiting: self._order.get(waiting[0].tool_call["id"] or "", 0))
        try:
            results = yield from self._run([request for request, _ in batch])
        except BaseException as error:
            for _, result in batch:
                result.set_exception(error)
            if not isinstance(error, Exception):
                raise
        else:
            for request, result in batch:
                result.set_result(results[request.tool_call["id"] or ""])


async def _await(result: Future[Any]) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    result.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
    await done.wait()
