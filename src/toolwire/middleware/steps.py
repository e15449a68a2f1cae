"""One body for the sync and the async form of a wrapper.

The body is a generator. It yields a request to call the handler, or a `BlockingCall` to run something that
may block, and gets back the result or has the error raised at the `yield`.
"""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse

from toolwire.core.errors import UsageError

_T = TypeVar("_T")
Steps: TypeAlias = Generator[Any, Any, _T]


class BlockingCall:
    """A call of a function, sync or async, that must not block an event loop."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._function = function
        self._args = args

    def run(self) -> Any:
        result = self._function(*self._args)
        if inspect.iscoroutine(result):
            result.close()
            raise UsageError(f"{self._function!r} is async. Run the agent with ainvoke or astream.")
        return result

    async def arun(self) -> Any:
        if inspect.iscoroutinefunction(self._function):
            return await self._function(*self._args)
        result = await asyncio.to_thread(self._function, *self._args)
        return await result if inspect.iscoroutine(result) else result


def drive(steps: Steps[_T], handler: Callable[[Any], Any]) -> _T:
    """Run the generator to its end, and return its result. Each request that it yields goes to `handler`."""
    resume: Callable[[Any], Any] = steps.send
    outcome: Any = None
    while True:
        try:
            step = resume(outcome)
        except StopIteration as done:
            result: _T = done.value
            return result
        try:
            outcome = step.run() if isinstance(step, BlockingCall) else handler(step)
            resume = steps.send
        except BaseException as error:
            resume, outcome = steps.throw, error


async def adrive(steps: Steps[_T], handler: Callable[[Any], Any]) -> _T:
    """The async form of `drive`."""
    resume: Callable[[Any], Any] = steps.send
    outcome: Any = None
    while True:
        try:
            step = resume(outcome)
        except StopIteration as done:
            result: _T = done.value
            return result
        try:
            outcome = await (step.arun() if isinstance(step, BlockingCall) else handler(step))
            resume = steps.send
        except BaseException as error:
            resume, outcome = steps.throw, error


class ModelWrapper(AgentMiddleware[Any, Any, Any], ABC):
    """A middleware whose `wrap_model_call` is written once, as steps."""

    @abstractmethod
    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]: ...

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> ModelResponse[Any]:
        return drive(self._around_model(request), handler)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[..., Any]
    ) -> ModelResponse[Any]:
        return await adrive(self._around_model(request), handler)
