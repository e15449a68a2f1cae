"""The user's own function as a source."""

import hashlib
import inspect
import sys
import uuid
import weakref
from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from toolwire.client.http import in_loop, in_own_thread, in_thread
from toolwire.client.model import AsyncDeltas, ChatRequest, Deltas, Source
from toolwire.client.request import request_body
from toolwire.core.conversation import Json, Request
from toolwire.core.errors import UsageError
from toolwire.core.protocols.events import AnyDecoder, as_chunks
from toolwire.core.providers import UNKNOWN, Provider
from toolwire.core.providers.description import FUNCTION

# Identifying the user's functions and models in cache keys.

_TOKENS: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def fingerprint(thing: Any) -> str:
    """The same in every process for a function defined at the top of a module.

    Closures, methods and objects can differ in state that cannot be seen, so theirs is random.
    """
    if not inspect.isfunction(thing):
        return uuid.uuid4().hex
    is_top_level = getattr(sys.modules.get(thing.__module__), thing.__qualname__, None) is thing
    if is_top_level and not thing.__closure__:
        with suppress(OSError):  # Typed at a prompt, it has no source.
            described = (
                inspect.getfile(thing),
                inspect.getsource(thing),
                thing.__defaults__,
                thing.__kwdefaults__,
            )
            return hashlib.sha256(repr(described).encode()).hexdigest()[:32]
    return _TOKENS.setdefault(thing, uuid.uuid4().hex)


_PROVIDER = replace(UNKNOWN, name=FUNCTION, schema_rules=(), unsigned_thinking=True, constraint=None)
# Settings that change the answer's meaning, so a function that would drop one is refused.
_NEEDED = {
    "response_format": "Add one, or give create_agent response_format=ToolStrategy(schema).",
    "system": "The Messages protocol has its system prompt there.",
    "thinking": "Add one, or leave thinking= out.",
}


class Function(Source):
    """`fn(messages, tools)`, which also gets those of the request's settings that it has a parameter for."""

    decoder: Callable[[], AnyDecoder] = AnyDecoder

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__()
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
        takes_choice = self._takes_all or "tool_choice" in self._keywords
        self.provider = _PROVIDER if takes_choice else replace(_PROVIDER, tool_choices=())

    def identity(self) -> Json:
        return {
            "function": getattr(self._fn, "__qualname__", type(self._fn).__name__),
            "instance": self._token,
        }

    def stream(self, request: Request, provider: Provider) -> Deltas:
        yield from decoded(self._call(request, provider), self.decoder())

    async def astream(self, request: Request, provider: Provider) -> AsyncDeltas:
        if self._is_async:
            result = self._call(request, provider)
        else:  # It may block before it returns a stream, and the loop's own pool has few threads.
            result = await in_own_thread(partial(self._call, request, provider))
        async with aclosing(adecoded(result, self.decoder())) as arriving:
            async for deltas in arriving:
                yield deltas

    def _call(self, request: Request, provider: Provider) -> Any:
        if provider.api == "chat":
            chat = ChatRequest.of(request, provider)
            messages, tools = chat.messages, chat.tools
            settings = dict(chat.options)
            if chat.tool_choice:
                settings["tool_choice"] = chat.tool_choice
        else:
            settings = request_body(request, provider)
            messages = settings.pop("input", None) or settings.pop("messages", [])
            tools = settings.pop("tools", [])
        taken = {name: value for name, value in settings.items() if self._takes_all or name in self._keywords}
        if lost := [name for name in _NEEDED if name in settings and name not in taken]:
            name = lost[0]
            raise UsageError(
                f"The request has a {name}, and the function has no parameter of that name. {_NEEDED[name]}"
            )
        return self._fn(messages, tools, **taken)


def decoded(result: Any, decoder: AnyDecoder) -> Deltas:
    """The deltas in whatever a function returned: a stream, sync or async, or one whole reply."""
    if inspect.isawaitable(result) or (
        isinstance(result, AsyncIterable) and not isinstance(result, Iterable)
    ):
        yield from in_loop(adecoded(result, decoder))
        return
    try:
        yield from map(decoder.decode_any, as_chunks(result))
    finally:
        if hasattr(result, "close"):
            result.close()
    yield decoder.end()


async def adecoded(result: Any, decoder: AnyDecoder) -> AsyncDeltas:
    if inspect.isawaitable(result):
        result = await result
    if not isinstance(result, AsyncIterable):
        async with aclosing(in_thread(decoded(result, decoder))) as arriving:
            async for deltas in arriving:
                yield deltas
        return
    try:
        async for chunk in result:
            yield decoder.decode_any(chunk)
    finally:
        close = getattr(result, "aclose", None) or getattr(result, "close", None)
        if close and inspect.isawaitable(closed := close()):
            await closed
    yield decoder.end()
