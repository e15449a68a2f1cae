"""Sends HTTP requests, sync or async, through the user's own client or through shared connections."""

import asyncio
import contextvars
import functools
import inspect
import json
import os
import ssl
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from http.cookiejar import CookieJar, DefaultCookiePolicy
from queue import SimpleQueue
from typing import Any
from urllib.request import getproxies
from weakref import WeakSet

import httpx
import httpx2
import msgspec

from toolwire.core.conversation import Json, Tracking
from toolwire.core.errors import UsageError

# A sync stream for async callers, and an async stream for sync ones.

_END = object()
_MOST_IDLE_THREADS = 4
_Inbox = SimpleQueue[tuple[Callable[[], object], Future[Any]]]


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


async def in_own_thread(function: Callable[[], Any]) -> Any:
    """Call `function` in a thread. It never waits for a free one, as it could in the loop's shared pool."""
    return await asyncio.wrap_future(_start_in_thread(partial(contextvars.copy_context().run, function)))


def run_briefly(work: Callable[[], object], seconds: float) -> None:
    """Wait at most `seconds` for `work`, whose result and errors do not matter."""
    with suppress(Exception):
        _start_in_thread(work).result(seconds)


def _start_in_thread(work: Callable[[], Any]) -> Future[Any]:
    """Start `work` in an idle thread, or else in a new one.

    Starting a thread is a large part of a short request's cost, so idle ones are kept. They are daemons,
    unlike an executor's, because the work may never end.
    """
    idle, future = _idle_threads(os.getpid()), Future[Any]()
    future.set_running_or_notify_cancel()  # A caller that is cancelled stops waiting, and the work goes on.
    try:
        inbox = idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox, idle), name="toolwire-work", daemon=True).start()
    inbox.put((work, future))
    return future


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    is_kept = True
    while is_kept:
        work, future = inbox.get()
        try:
            report = partial(future.set_result, work())
        except BaseException as error:
            report = partial(future.set_exception, error)
        # The thread is idle before it reports, so that the caller's next work finds it.
        is_kept = len(idle) < _MOST_IDLE_THREADS
        if is_kept:
            idle.append(inbox)
        report()
        del work, future, report  # An idle thread must not keep a request in memory.


@functools.cache
def _idle_threads(process: int) -> list[_Inbox]:
    return []


@functools.cache
def _shared_loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for the life of a process, because an async client's connections belong to their loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="toolwire-loop", daemon=True).start()
    return loop


# The HTTP clients that all models of a process share.

Environment = tuple[str | None, ...]
"""The variables that a client reads when it is made."""
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", *_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES))
# A client looks at all its connections for each request, so one client's cost for a burst is quadratic.
_REQUESTS_A_CLIENT = 32

NewTransport = Callable[[ssl.SSLContext], httpx2.AsyncBaseTransport]
ASYNC_TRANSPORT: ContextVar[NewTransport | None] = ContextVar("async_transport", default=None)
"""Makes what the shared async clients send through, in place of httpx2's own. Not used with a proxy."""


def current_environment() -> Environment:
    return tuple(map(os.environ.get, _VARIABLES))


@cache
def shared_client(process: int, environment: Environment) -> httpx2.Client:
    """One for each process: after a fork, a shared socket would give a child another's reply."""
    return httpx2.Client(**_settings(environment))


class _AsyncClient(httpx2.AsyncClient):
    """Knows how many of its requests are open."""

    def __init__(self, environment: Environment, new_transport: NewTransport | None) -> None:
        is_direct = not (new_transport and getproxies().keys() & {"http", "https", "all"})
        transport = new_transport(_ssl_context(environment)) if new_transport and is_direct else None
        super().__init__(**_settings(environment), transport=transport)
        self.waiting = 0
        self.responses: WeakSet[httpx2.Response] = WeakSet()  # Weak, since each holds its request's body.

    def has_room(self) -> bool:
        if self.waiting + len(self.responses) >= _REQUESTS_A_CLIENT:
            self.responses -= {response for response in self.responses if response.is_closed}
        return self.waiting + len(self.responses) < _REQUESTS_A_CLIENT


_by_loop: dict[tuple[asyncio.AbstractEventLoop, Environment, object], tuple[list[_AsyncClient], object]] = {}


async def send_in_loop(
    environment: Environment, send: Callable[[httpx2.AsyncClient], Awaitable[httpx2.Response]]
) -> httpx2.Response:
    """Send with a client of the running loop, since connections belong to their loop."""
    clients = await _clients_of_loop(environment)
    if (client := next(filter(_AsyncClient.has_room, clients), None)) is None:
        client = _AsyncClient(environment, ASYNC_TRANSPORT.get())
        clients.append(client)
    client.waiting += 1
    try:
        response = await send(client)
    finally:
        client.waiting -= 1
    client.responses.add(response)
    return response


async def _clients_of_loop(environment: Environment) -> list[_AsyncClient]:
    key = (asyncio.get_running_loop(), environment, ASYNC_TRANSPORT.get())
    if key not in _by_loop:
        for ended in [other for other in list(_by_loop) if other[0].is_closed()]:
            _by_loop.pop(ended, None)
        clients: list[_AsyncClient] = []
        closer = _close_with_loop(clients)
        _by_loop[key] = clients, closer
        await anext(closer)
    return _by_loop[key][0]


async def _close_with_loop(clients: list[_AsyncClient]) -> AsyncGenerator[None, None]:
    """Close the clients when their loop ends. `asyncio.run` closes open generators just before that."""
    try:
        yield
    finally:
        for client in clients:
            await client.aclose()


def _settings(environment: Environment) -> Json:
    return {
        "verify": _ssl_context(environment),
        "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=100),
        "cookies": CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # Models with other keys share it.
        "headers": {"user-agent": "toolwire"},
    }


@cache
def _ssl_context(environment: Environment) -> ssl.SSLContext:
    """A shared SSL context, because loading the certificates is most of what a new client costs."""
    return httpx2.create_ssl_context()


# Sends HTTP requests, through the user's own client or through connections that all models share.

TRACKING = "toolwire_tracking"
"""The extension of an HTTP request under which `record` and `replay` find its `Tracking`."""
ON_NO_RESPONSE = "toolwire_on_no_response"
"""The extension under which `record` leaves a function to call if the request gets no response."""
NO_RESPONSE = 0
"""The status of the stand-in response that a recorder then gets. Its text names the error."""
# A user's client may be from httpx or from httpx2.
TIMEOUTS = (TimeoutError, httpx2.TimeoutException, httpx.TimeoutException)
BREAKS = (httpx2.RequestError, httpx.RequestError, OSError)
_REFUSED = (httpx2.ConnectError, httpx.ConnectError)
# Seconds to connect, read, write and wait for the pool. On a busy event loop, even connecting is slow.
_DEFAULT_TIMEOUT = (20.0, 600.0, 600.0, 600.0)
_LONGEST_DOCUMENT_BYTES = 8_000_000
_UNSET_TIMEOUT = httpx2.Timeout(5.0).as_dict()


@dataclass(frozen=True, repr=False)
class HttpRequest:
    """A POST of `body`, or a GET if there is none. `path` starts at the host."""

    path: str
    body: Json | None
    headers: Mapping[str, str]
    query: Mapping[str, Any] = field(default_factory=dict)
    timeout: Any = None
    tracking: Tracking | None = None


class Transport:
    """Gives responses whose bodies are still to be read. No redirect is followed: it could take a key away.

    Args:
        origins: Tried in order, while nothing listens.
        user_clients: The user's clients: HTTP clients or those of OpenAI's or Anthropic's SDK, sync or async.
    """

    def __init__(self, origins: Sequence[str], user_clients: Sequence[Any]) -> None:
        self._origins = origins
        self._sync = next((client for client in user_clients if not _is_async(client)), None)
        self._async = next(filter(_is_async, user_clients), None)
        self._environment = current_environment()
        self.has_sync = bool(self._sync or not user_clients)
        self.has_async = bool(self._async or not user_clients)

    def send(self, request: HttpRequest) -> httpx2.Response:
        client = self._sync or shared_client(os.getpid(), self._environment)
        for origin in self._origins:
            with self._unless_last(origin), _unwrapped() as refused:
                response: httpx2.Response = _send(client, origin, request)
                return response
            if refused:
                break
        return refused[0]

    async def asend(self, request: HttpRequest) -> httpx2.Response:
        for origin in self._origins:
            with self._unless_last(origin), _unwrapped() as refused:
                send = partial(_send, origin=origin, request=request)
                response: httpx2.Response = await (
                    send(self._async) if self._async else send_in_loop(self._environment, send)
                )
                return response
            if refused:
                break
        return refused[0]

    def fetch(self, request: HttpRequest, loop: asyncio.AbstractEventLoop | None = None) -> Any:
        """A small JSON document; `{}` for a 404, and None for any other failure.

        `loop` runs the request if the user's only client is async.
        """
        with suppress(Exception):
            if not self.has_sync:
                return wait_for(self._afetch(request), loop)
            with closing(self.send(request)) as response:
                return _document(response, response.read() if _is_small_json(response) else b"")
        return None

    async def _afetch(self, request: HttpRequest) -> Any:
        async with aclosing(await self.asend(request)) as response:
            return _document(response, await response.aread() if _is_small_json(response) else b"")

    def _unless_last(self, origin: str) -> suppress:
        return suppress(*(_REFUSED if origin != self._origins[-1] else ()))


def is_sdk(client: Any) -> bool:
    return hasattr(client, "chat") or hasattr(client, "messages")


def _is_async(client: Any) -> bool:
    return inspect.iscoroutinefunction(client.post)


def _send(client: Any, origin: str, request: HttpRequest) -> Any:
    """The response, or an awaitable of it."""
    url = origin + request.path
    if is_sdk(client):
        options = {"headers": request.headers, "params": request.query, "max_retries": 0}
        options |= {"follow_redirects": False} | ({"timeout": request.timeout} if request.timeout else {})
        # Azure's client finds its deployment only from a path below its base.
        path = url.removeprefix(str(client.base_url).partition("?")[0].rstrip("/"))
        if request.body is None:
            return client.get(path, cast_to=httpx2.Response, stream=True, options=options)
        return client.post(path, cast_to=httpx2.Response, stream=True, body=request.body, options=options)
    has_timeout = client.timeout.as_dict() != _UNSET_TIMEOUT
    built = client.build_request(
        "GET" if request.body is None else "POST",
        url,
        content=None if request.body is None else _as_json(request.body),
        headers={"content-type": "application/json", "accept": "application/json", **request.headers},
        params=request.query or None,
        timeout=request.timeout or (client.timeout if has_timeout else _DEFAULT_TIMEOUT),
        extensions={TRACKING: request.tracking} if request.tracking else None,
    )
    return client.send(built, stream=True, follow_redirects=False)


def _is_small_json(response: httpx2.Response) -> bool:
    is_json = response.is_success and "json" in response.headers.get("content-type", "")
    return is_json and int(response.headers.get("content-length", 0)) <= _LONGEST_DOCUMENT_BYTES


def _document(response: httpx2.Response, content: bytes) -> Any:
    return {} if response.status_code == 404 else msgspec.json.decode(content)


def _as_json(body: Json) -> bytes:
    try:
        return msgspec.json.encode(body, enc_hook=as_builtin)
    except (TypeError, RecursionError) as error:
        raise UsageError(f"The request cannot be written as JSON ({error}).") from None


def as_builtin(value: Any) -> Any:
    """Convert a value that msgspec cannot encode, such as a subclass of `str` or a numpy float."""
    if isinstance(value, (str, int, float)):
        return json.loads(json.dumps(value))
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


@contextmanager
def _unwrapped() -> Iterator[list[httpx2.Response]]:
    """Gives the response in an SDK's error, or raises the network's error behind it."""
    refused: list[httpx2.Response] = []
    try:
        yield refused
    except Exception as error:
        if hasattr(error, "status_code") and (response := getattr(error, "response", None)) is not None:
            refused.append(response)
        elif not isinstance(error, BREAKS) and isinstance(error.__cause__, BREAKS):
            raise error.__cause__ from None
        else:
            raise
