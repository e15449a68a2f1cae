"""The user's own function, or another LangChain model, as a source."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig

from toolwire.errors import UsageError
from toolwire.models.bridge import in_loop, in_thread
from toolwire.models.fingerprint import fingerprint
from toolwire.models.source import Request, Source
from toolwire.wire.calls import still_invalid
from toolwire.wire.catalog import UNKNOWN
from toolwire.wire.content import split_parts, text_of
from toolwire.wire.langchain import to_langchain
from toolwire.wire.parser import as_chunks

# The inner model's raw text, markup and all, must not reach the graph's stream or be counted twice.
_UNWATCHED: RunnableConfig = {"callbacks": BaseCallbackManager([]), "tags": ["nostream"]}


class Function(Source):
    """`fn(messages, tools)`, which also gets those of the request's settings that it has a parameter for."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        try:
            signature = inspect.signature(fn)
            signature.bind([], [])
        except TypeError as error:
            raise UsageError(f"from_stream takes a function of (messages, tools): {error}.") from None
        self._fn = fn
        parameters = list(signature.parameters.values())
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._keywords = {parameter.name for parameter in parameters[2:]}
        self._is_async = inspect.isasyncgenfunction(fn) or inspect.iscoroutinefunction(fn)
        self._token = fingerprint(fn)
        if not (self._takes_all or "tool_choice" in self._keywords):
            self.provider = replace(UNKNOWN, tool_choices=())

    def identity(self) -> dict[str, Any]:
        return {
            "function": getattr(self._fn, "__qualname__", type(self._fn).__name__),
            "instance": self._token,
        }

    def stream(self, request: Request) -> Generator[Any, None, None]:
        return _chunks(self._call(request))

    async def astream(self, request: Request) -> AsyncGenerator[Any, None]:
        # A plain function may block on its request before it returns a stream.
        result = self._call(request) if self._is_async else await asyncio.to_thread(self._call, request)
        async with aclosing(_achunks(result)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _call(self, request: Request) -> Any:
        settings = {
            **request.options,
            **({"tool_choice": request.tool_choice} if request.tool_choice else {}),
        }
        taken = {name: value for name, value in settings.items() if self._takes_all or name in self._keywords}
        if "response_format" in settings.keys() - taken.keys():
            raise UsageError(
                "The request has a response_format, and the function has no parameter of that name. "
                "Add one, or give create_agent response_format=ToolStrategy(schema)."
            )
        return self._fn(request.messages, request.tools, **taken)


class Model(Source):
    """A LangChain model that only writes text."""

    def __init__(self, llm: Runnable[Any, Any]) -> None:
        if not isinstance(llm, Runnable):
            raise UsageError(
                f"from_model takes a LangChain model, not {type(llm).__name__}; try from_stream."
            )
        self._llm = llm
        self._token = fingerprint(llm)

    def identity(self) -> dict[str, Any]:
        return {"wrapped": type(self._llm).__name__, "instance": self._token}

    def stream(self, request: Request) -> Generator[Any, None, None]:
        return _chunks(self._llm.stream(to_langchain(request.messages), _UNWATCHED, **_settings(request)))

    def astream(self, request: Request) -> AsyncGenerator[Any, None]:
        return _achunks(self._llm.astream(to_langchain(request.messages), _UNWATCHED, **_settings(request)))


def _settings(request: Request) -> dict[str, Any]:
    return {name: value for name, value in request.options.items() if name != "parallel_tool_calls"}


def _chunks(result: Any) -> Generator[Any, None, None]:
    if inspect.isawaitable(result) or (
        isinstance(result, AsyncIterable) and not isinstance(result, Iterable)
    ):
        yield from in_loop(_achunks(result))
        return
    convert = _Converter()
    try:
        yield from map(convert, as_chunks(result))
    finally:
        if hasattr(result, "close"):
            result.close()


async def _achunks(result: Any) -> AsyncGenerator[Any, None]:
    if inspect.isawaitable(result):
        result = await result
    if not isinstance(result, AsyncIterable):
        result = in_thread(_chunks(result))
    convert = _Converter()
    try:
        async for chunk in result:
            yield convert(chunk)
    finally:
        close = getattr(result, "aclose", None) or getattr(result, "close", None)
        if close and inspect.isawaitable(closed := close()):
            await closed


class _Converter:
    """LangChain's message chunks as OpenAI's. Their usage adds up, where OpenAI's replaces."""

    def __init__(self) -> None:
        self._usage = {"input_tokens": 0, "output_tokens": 0}

    def __call__(self, chunk: Any) -> Any:
        if not isinstance(chunk, BaseMessage):
            return chunk
        parts, thinking = split_parts(chunk.content if isinstance(chunk.content, list) else [chunk.content])
        # A chunk's own tool_calls are completed guesses; only its raw fragments are to be trusted.
        calls = getattr(chunk, "tool_call_chunks", None)
        if calls is None:
            calls = [*getattr(chunk, "tool_calls", ())]
            for invalid in getattr(chunk, "invalid_tool_calls", ()):
                calls.append({**invalid, "args": still_invalid(invalid["args"] or "")})
        delta = {
            "content": text_of(parts),
            "reasoning_content": chunk.additional_kwargs.get("reasoning_content") or thinking,
            "tool_calls": [
                {
                    "index": call.get("index"),
                    "id": call["id"],
                    "name": call["name"],
                    "arguments": call["args"],
                }
                for call in calls
            ],
        }
        metadata = chunk.response_metadata
        reasons = (metadata.get(key) for key in ("finish_reason", "stop_reason", "done_reason"))
        converted: dict[str, Any] = {
            "choices": [{"delta": delta, "finish_reason": next(filter(None, reasons), None)}]
        }
        if usage := getattr(chunk, "usage_metadata", None):
            self._usage = {name: count + usage.get(name, 0) for name, count in self._usage.items()}
            converted["usage"] = self._usage
        return converted
