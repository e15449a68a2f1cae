"""The HTTP clients that all models of a process share."""

import asyncio
import os
import ssl
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import ContextVar
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from urllib.request import getproxies
from weakref import WeakSet

import httpx2

from toolwire.core.conversation import Json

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
        clients.append(client := _AsyncClient(environment, ASYNC_TRANSPORT.get()))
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
    """`asyncio.run` closes the generators that are still open before it closes its loop."""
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
    """Loading the certificates is most of what a new client costs."""
    return httpx2.create_ssl_context()
