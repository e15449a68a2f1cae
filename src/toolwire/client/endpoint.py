"""A server as a source: one HTTP request, and its body as deltas."""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast
from urllib.parse import parse_qsl, urlsplit

import httpx2
import msgspec

from toolwire.client.faults import Fault, HttpFaults, advised, error_body
from toolwire.client.http import (
    BREAKS,
    NO_RESPONSE,
    ON_NO_RESPONSE,
    HttpRequest,
    Transport,
    in_loop,
    in_own_thread,
    in_thread,
    is_sdk,
    run_briefly,
)
from toolwire.client.model import AsyncDeltas, Deltas, Source, Workaround, remember
from toolwire.client.ollama import ModelContext, ServerFacts, Sizing, check_read_whole, read_facts
from toolwire.client.request import is_omitted, request_body
from toolwire.client.target import Target, caller_digest, public, without_secrets
from toolwire.core.conversation import Api, Json, Request, to_json
from toolwire.core.deltas import CallPiece, Delta, Ending
from toolwire.core.errors import StreamError
from toolwire.core.limits import Limits
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.base import ReportedError
from toolwire.core.protocols.events import AnyDecoder, EventReader, LineReader
from toolwire.core.protocols.saved import DONE, is_event_stream, read_chunks
from toolwire.core.providers import UNKNOWN, Provider, is_home, provider_behind

# A response's body as deltas, with no I/O: events or one document, by its content type.

_decode = msgspec.json.Decoder().decode
_LONGEST_ERROR_BYTES = 1_000_000
_READERS = {"text/event-stream": EventReader, "application/x-ndjson": LineReader}


class Body:
    """Reads one response.

    Args:
        idle_timeout: The seconds that may pass while nothing is added to the reply. Pings add nothing.
        is_error: The status is a failure, so the body is only collected.
        on_start: Sees what the first event says of the reply, before any delta is delivered.

    Attributes:
        is_over: No more has to be read.
    """

    def __init__(
        self,
        content_type: str,
        limits: Limits,
        idle_timeout: float | None,
        *,
        is_error: bool,
        on_start: Callable[[Ending], None] | None = None,
    ) -> None:
        self._content_type = content_type
        self._limits = limits
        self._idle_timeout = math.inf if idle_timeout is None else idle_timeout
        self._is_error = is_error
        reader = None if is_error else _READERS.get(content_type.partition(";")[0].strip().lower())
        self._events = reader(limits) if reader else None
        self._on_start = on_start
        self._decoder = AnyDecoder()
        self._document = bytearray()
        self._progressed_at = time.monotonic()
        self._idle_bytes = 0
        self._saw_done = self.is_over = False

    def feed(self, piece: bytes) -> Iterator[list[Delta]]:
        """What `piece` completes. Deltas that come before an error are delivered before it is raised."""
        if self._events is None:
            self._collect(piece)
            return
        deltas: list[Delta] = []
        try:
            for kind, data in self._events.feed(piece):
                if kind == b"error":
                    raise ReportedError(error_body(data.decode(errors="replace")))
                try:
                    event = _decode(data)
                except (msgspec.DecodeError, ValueError, RecursionError):
                    event = _unusual_event(kind, data.decode(errors="replace").strip())
                if type(event) is dict:
                    deltas += self._first(event) if self._on_start else self._decoder.decode(event)
                if event is DONE or self._decoder.decoder.is_over:
                    self._saw_done, self.is_over = event is DONE, True
                    break
        finally:
            if deltas:
                yield deltas
        for delta in deltas:
            if type(delta) is not CallPiece or delta.arguments:
                self._progressed_at, self._idle_bytes = time.monotonic(), 0
                return
        self._count_idle(piece)

    def end(self) -> list[Delta]:
        deltas = self._last_line(self._events.rest()) if self._events else self._whole()
        deltas += self._decoder.end(saw_done=self._saw_done)
        self._decoder.decoder.ending.signals_finish = True
        return deltas

    def error(self) -> Any:
        """The body of a failure: its JSON, or its text."""
        return error_body(self._document[:_LONGEST_ERROR_BYTES].decode("utf-8-sig", "replace"))

    def _first(self, event: Json) -> list[Delta]:
        deltas = self._decoder.decode(event)
        if on_start := self._on_start:
            self._on_start = None
            on_start(self._decoder.decoder.ending)
        return deltas

    def _last_line(self, line: bytes) -> list[Delta]:
        """Decode a last line that has no line end. One that is not JSON was cut off, and is ignored."""
        event = None if self.is_over or not line else error_body(line.decode(errors="replace"))
        return self._first(event) if isinstance(event, dict) else []

    def _collect(self, piece: bytes) -> None:
        self._document += piece
        if self._is_error:  # The status says enough, so a body that is endless or slow is only cut short.
            is_long = len(self._document) > min(_LONGEST_ERROR_BYTES, self._limits.event_bytes)
            self.is_over = is_long or time.monotonic() - self._progressed_at > self._idle_timeout
        elif len(self._document) > self._limits.event_bytes:
            raise self._limits.passed("event_bytes")
        elif piece.isspace():
            self._count_idle(piece)
        else:
            self._progressed_at = time.monotonic()

    def _count_idle(self, piece: bytes) -> None:
        """Raise if the server has sent only pings or empty deltas for too long, or too many bytes of them.

        They reset the connection's own read timeout, so that would never fire.
        """
        if self.is_over:
            return
        self._idle_bytes += len(piece)
        if self._idle_bytes > self._limits.event_bytes:
            raise self._limits.passed("event_bytes")
        if time.monotonic() - self._progressed_at > self._idle_timeout:
            raise TimeoutError

    def _whole(self) -> list[Delta]:
        text = self._document.decode("utf-8-sig", "replace")
        try:
            events = read_chunks(text)
        except StreamError:
            raise StreamError(
                f"The reply ({self._content_type}) is cut off or is not JSON; check base_url. It is: {text!r}"
            ) from None
        if not all(event is DONE or isinstance(event, dict) for event in events):
            raise StreamError(f"The reply is not a model's; check base_url. It is: {text!r}")
        # One JSON document that parses is whole, whether or not it names a finish reason.
        self._saw_done = DONE in events or (len(events) == 1 and not is_event_stream(text))
        return [delta for event in events if event is not DONE for delta in self._first(event)]


def _unusual_event(kind: bytes, data: str) -> Any:
    if data == DONE:
        return DONE
    if not data or kind in (b"ping", b"keepalive") or (kind not in (b"", b"message") and data[0] != "{"):
        return None
    try:
        return json.loads(data, strict=False)  # Unlike msgspec, it takes half a surrogate pair.
    except (ValueError, RecursionError):
        raise StreamError(f"An event of the stream is not JSON: {data!r}") from None


# How long the end of a body may take after its last event, before its connection is given up.
_GRACE_SECONDS = 0.1
_FACTS_SECONDS = 5.0
# A prompt this short cannot overflow: a token is at least one byte, and this is Ollama's smallest context.
_SURELY_FITTING_BYTES = 4096
# Who has turned out to serve a model at an address. Each change between Ollama's two protocols can reload the
# model, so a program that builds a model object for each request has to find out only once.
_RECOGNISED: dict[str, Provider] = {}


class Exchange:
    """One attempt's body, and the checks that the server has read all of it.

    Attributes:
        sizing: Sizes the context, where the protocol lets a request do so.
        truncates: The server may drop what does not fit, and only its usage shows that.
    """

    def __init__(self, request: Request, provider: Provider, context: ModelContext | None) -> None:
        self.request, self.api, self.truncates = request, provider.api, provider.truncates
        body = request_body(request, provider)
        self.sizing = Sizing(context, request, body) if context else None
        self.sent = self.sizing.body if self.sizing else body
        self._started_at = time.time()

    def show(self, response: httpx2.Response) -> None:
        """Let a recorder see the response before it is read."""
        tracking = self.request.tracking
        if tracking.on_response:
            tracking.on_response(response, self.sent, self._started_at, tracking)

    @contextmanager
    def showing_failure(self) -> Iterator[None]:
        """Let a recorder see a request that gets no response, since the server is down or too slow."""
        try:
            yield
        except BREAKS as error:
            with suppress(AttributeError, RuntimeError):  # Not every error knows its request.
                request = cast("httpx2.RequestError", error).request
                stand_in = httpx2.Response(
                    NO_RESPONSE, text=f"{type(error).__name__}: {error}", request=request
                )
                request.extensions.get(ON_NO_RESPONSE, self.show)(stand_in)
            raise

    @property
    def surely_fits(self) -> bool:
        return len(to_json(self.sent).encode(errors="replace")) <= _SURELY_FITTING_BYTES

    def unless_truncated(self, last: list[Delta]) -> list[Delta]:
        """A reply's last deltas. Raises if the context has cut the prompt or the reply."""
        ending = last[-1]
        assert isinstance(ending, Ending)
        if self.sizing:
            self.sizing.check_end(ending)
        elif self.truncates:
            check_read_whole(self.request, ending)
        return last

    def after(self, fault: Fault) -> Fault:
        return self.sizing.after(fault) if self.sizing else fault


class Endpoint(Source):
    """A server, for any of its models.

    Args:
        key: Left out, it is read from the provider's variable at the first request.
        user_clients: The user's own clients. Those of an SDK bring their own key.
    """

    is_server = True

    def __init__(
        self,
        target: Target,
        key: str | None,
        headers: Mapping[str, str],
        user_clients: Sequence[Any],
        timeout: float | None,
    ) -> None:
        super().__init__()
        self.target, self.provider = target, target.provider
        is_sure = is_home(target.provider, target.address) and not target.provider.self_hosted
        self.names_api = target.api is not None
        self.guesses_api = not (self.names_api or is_sure)
        self._given_key = key
        self._headers = {name.lower(): value for name, value in headers.items()}
        self._user_clients = user_clients
        self._timeout = timeout
        self._address, self._shown_address = public(target.address), without_secrets(target.address)
        self._query = dict(parse_qsl(urlsplit(target.address).query))
        self._transport = Transport(target.origins(), user_clients)
        self._faults = HttpFaults(self._address, target.provider.name, user_clients)
        self._facts: dict[str, ServerFacts] = {}
        self._contexts: dict[str, ModelContext] = {}
        self._routes: dict[Api, tuple[str, dict[str, str]]] = {}
        # With the user's own client, an address does not say which server it is.
        self._recognised = {} if user_clients else _RECOGNISED

    def identity(self) -> Json:
        described = {"base_url": self._shown_address, "provider": self.target.provider.name}
        sent: dict[str, str] = {}
        if not any(map(is_sdk, self._user_clients)):
            with suppress(Fault):  # A missing key is reported by the first request.
                sent = self.target.credentials("chat", self._key)
        settings = [("headers", sent | self._headers), ("query", self._query)]
        caller = caller_digest([*settings, *(("client", client) for client in self._user_clients)])
        return described | {"caller": caller} if caller else described

    def provider_of(self, model: str) -> Provider:
        """The provider that serves this model, which an earlier reply's fingerprint may have revealed.

        It is kept for each model, since a proxy may serve only some of its models from Ollama.

        The key stays that of `target`, so that a server cannot get another by posing as another provider.
        """
        found = self._recognised.get(f"{self._address} {model}")
        if found is None:
            return self.provider
        return found if self.provider is UNKNOWN else replace(self.provider, api=found.api, truncates=True)

    def rules(self, model: str, workaround: Workaround) -> Provider:
        return replace(self.target, provider=self.provider_of(model)).rules(model, workaround.api)

    def chat_template(self, model: str) -> str:
        return self._facts.get(model, ServerFacts()).template

    def facts(self, model: str, loop: asyncio.AbstractEventLoop | None = None) -> ServerFacts:
        """Ask the server about a model. `loop` is the caller's, if the caller is async."""
        return remember(self._facts, model, read_facts(partial(self._fetch, loop), model))

    def listed_models(self, loop: asyncio.AbstractEventLoop | None = None) -> Any:
        """The server's own answer at `/models`, or None."""
        api = self.target.api or self.provider.api
        api = "chat" if PROTOCOLS[api].is_at_root else api
        path, headers = self._route(api)
        path = path.removesuffix(PROTOCOLS[api].path) + "/models"
        return self._transport.fetch(HttpRequest(path, None, headers, self._query, _FACTS_SECONDS), loop)

    async def post_below(self, api: Api, below: str, body: Json, headers: Mapping[str, str]) -> Any:
        """The answer at a path below a protocol's own, such as "/count_tokens", or None."""
        path, route_headers = self._route(api)
        sent = HttpRequest(path + below, body, {**route_headers, **headers}, self._query, _FACTS_SECONDS)
        return await in_own_thread(partial(self._transport.fetch, sent, asyncio.get_running_loop()))

    def stream(self, request: Request, provider: Provider) -> Deltas:
        if not self._transport.has_sync:
            yield from in_loop(self.astream(request, provider))
            return
        if self._may_ignore_tools(request, provider):
            self._check_tools(request.model)
        if (context := self._context_of(request.model, provider)) and context.is_stale:
            context.refresh(partial(self._fetch, None))
        exchange = Exchange(request, provider, context)
        sent = self._http_request(exchange)
        with self._faults.raised(sent, None), exchange.showing_failure():
            response = self._transport.send(sent)
        exchange.show(response)
        with self._faults.raised(sent, response), closing(response):
            if self._may_ignore_tools(request, _provider_behind(response)):
                self._check_tools(request.model)
            if _shows_default(exchange, response) and context:
                context.read_default(partial(self._fetch, None))
            body, pieces = self._body(response, exchange), response.iter_bytes()
            with _only_if_whole(response):
                for piece in pieces:
                    yield from body.feed(piece)
                    if body.is_over:
                        _drain(pieces)
                        break
            if response.is_success:
                yield exchange.unless_truncated(body.end())
                return
        fault = exchange.after(self._faults.of_status(sent, response, body.error()))
        if fault.kind == "no_tools":
            self.facts(request.model)
        raise fault

    def astream(self, request: Request, provider: Provider) -> AsyncDeltas:
        if self._transport.has_async:
            return self._astream(request, provider)
        return in_thread(self.stream(request, provider))

    async def _astream(self, request: Request, provider: Provider) -> AsyncDeltas:
        # Not the loop's shared threads: a server that hangs would fill them, and so stall all others.
        loop = asyncio.get_running_loop()
        if self._may_ignore_tools(request, provider):
            await in_own_thread(partial(self._check_tools, request.model, loop))
        if (context := self._context_of(request.model, provider)) and context.is_stale:
            await in_own_thread(partial(context.refresh, partial(self._fetch, loop)))
        make = partial(Exchange, request, provider, context)
        exchange = await in_own_thread(make) if request.handling.is_large else make()
        sent = self._http_request(exchange)
        with self._faults.raised(sent, None), exchange.showing_failure():
            response = await self._transport.asend(sent)
        exchange.show(response)
        with self._faults.raised(sent, response):
            async with aclosing(response):
                if self._may_ignore_tools(request, _provider_behind(response)):
                    await in_own_thread(partial(self._check_tools, request.model, loop))
                if _shows_default(exchange, response) and context:
                    await in_own_thread(partial(context.read_default, partial(self._fetch, loop)))
                body, pieces = self._body(response, exchange), response.aiter_bytes()
                with _only_if_whole(response):
                    async for piece in pieces:
                        for deltas in body.feed(piece):
                            yield deltas
                        if body.is_over:
                            await _adrain(pieces)
                            break
            if response.is_success:
                yield exchange.unless_truncated(body.end())
                return
        fault = exchange.after(self._faults.of_status(sent, response, body.error()))
        if fault.kind == "no_tools":
            await in_own_thread(partial(self.facts, request.model, loop))
        raise fault

    def _fetch(self, loop: asyncio.AbstractEventLoop | None, path: str, body: Json | None) -> Any:
        sent = HttpRequest(self.target.root + path, body, self._route("chat")[1], self._query, _FACTS_SECONDS)
        return self._transport.fetch(sent, loop)

    def _context_of(self, model: str, provider: Provider) -> ModelContext | None:
        if not PROTOCOLS[provider.api].sizes_context:
            return None
        return self._contexts.get(model) or remember(self._contexts, model, ModelContext(model))

    def _body(self, response: httpx2.Response, exchange: Exchange) -> Body:
        if exchange.sizing and response.is_success:
            exchange.sizing.check_start()
        return Body(
            response.headers.get("content-type", ""),
            exchange.request.limits,
            response.request.extensions.get("timeout", {}).get("read"),
            is_error=not response.is_success,
            on_start=None if exchange.truncates or exchange.sizing else partial(self._recognise, exchange),
        )

    def _recognise(self, exchange: Exchange, ending: Ending) -> None:
        """A server that turns out to truncate is asked in its own protocol from now on."""
        found = provider_behind(ending.metadata.get("system_fingerprint"))
        if not (found and found.truncates):
            return
        remember(self._recognised, f"{self._address} {exchange.request.model}", found)
        exchange.truncates = True
        if self.guesses_api and not exchange.surely_fits:
            message = f"{self._address} is {found.name}, which may have truncated the prompt."
            raise Fault(message, "overflow", cure={})

    def _may_ignore_tools(self, request: Request, provider: Provider | None) -> bool:
        known = self._facts.get(request.model)
        is_possible = bool(provider and provider.may_ignore_tools and request.tools)
        return is_possible and (known is None or known.takes_tools is False)

    def _check_tools(self, model: str, loop: asyncio.AbstractEventLoop | None = None) -> None:
        if (self._facts.get(model) or self.facts(model, loop)).takes_tools is False:
            raise advised(
                "no_tools", f"{self._address} says that the chat template of {model!r} ignores tools"
            )

    @cached_property
    def _key(self) -> str | None:
        return self.target.find_key(self._given_key)

    def _route(self, api: Api) -> tuple[str, dict[str, str]]:
        """The path and the headers of a protocol's requests."""
        if api not in self._routes:
            credentials = (
                {} if any(map(is_sdk, self._user_clients)) else self.target.credentials(api, self._key)
            )
            self._routes[api] = (
                self.target.path(api),
                {**PROTOCOLS[api].headers, **credentials, **self._headers},
            )
        return self._routes[api]

    def _http_request(self, exchange: Exchange) -> HttpRequest:
        options, (path, headers) = exchange.request.options, self._route(exchange.api)
        added = {name.lower(): value for name, value in options.get("extra_headers", {}).items()}
        return HttpRequest(
            path,
            exchange.sent,
            {name: value for name, value in (headers | added).items() if not is_omitted(value)},
            self._query | dict(options.get("extra_query", {})),
            options.get("timeout", self._timeout),
            exchange.request.tracking,
        )


def _shows_default(exchange: Exchange, response: httpx2.Response) -> bool:
    """Whether the model is now loaded at the server's own size. It is also loaded to refuse a long prompt."""
    is_loaded = response.is_success or response.status_code == httpx2.codes.BAD_REQUEST
    return bool(is_loaded and exchange.sizing and exchange.sizing.will_show_default)


def _provider_behind(response: httpx2.Response) -> Provider | None:
    server = response.headers.get("server")
    return provider_behind(server) if server and response.is_success else None


def _only_if_whole(response: httpx2.Response) -> suppress:
    """Suppress a broken connection while an error's body is read, so that its status is still reported."""
    return suppress(*(() if response.is_success else BREAKS))


def _drain(pieces: Iterator[bytes]) -> None:
    """Briefly wait for the end of the body, since only then can its connection be reused."""

    run_briefly(partial(next, pieces, None), _GRACE_SECONDS)


async def _adrain(pieces: AsyncIterator[bytes]) -> None:
    with suppress(Exception):
        await asyncio.wait_for(anext(pieces, None), _GRACE_SECONDS)
