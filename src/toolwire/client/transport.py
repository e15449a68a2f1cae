"""Sends HTTP requests, through the user's own client or through connections that all models share."""

import asyncio
import inspect
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import httpx
import httpx2
import msgspec

from toolwire.client.bridge import wait_for
from toolwire.client.connections import current_environment, send_in_loop, shared_client
from toolwire.core.conversation import Json, Tracking
from toolwire.core.errors import UsageError

TRACKING = "toolwire_tracking"
"""The extension of an HTTP request under which `record` and `replay` find its `Tracking`."""
# A user's client may be of either library.
TIMEOUTS = (TimeoutError, httpx2.TimeoutException, httpx.TimeoutException)
BREAKS = (httpx2.RequestError, httpx.RequestError, OSError)
_REFUSED = (httpx2.ConnectError, httpx.ConnectError)
# Connect, read, write and pool. A busy loop is slow to connect.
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
        own: The user's clients: HTTP clients or those of OpenAI's or Anthropic's SDK, sync or async.
    """

    def __init__(self, origins: Sequence[str], own: Sequence[Any]) -> None:
        self._origins = origins
        self._sync = next((client for client in own if not _is_async(client)), None)
        self._async = next(filter(_is_async, own), None)
        self._environment = current_environment()
        self.has_sync = bool(self._sync or not own)
        self.has_async = bool(self._async or not own)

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
    """msgspec takes no subclasses, such as the `text` of a LangChain message or numpy's floats."""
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
