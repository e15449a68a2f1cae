"""The servers behind the gateway: which model a name chooses, the connections, and counting tokens."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

import aiohttp
import httpx2
from aiohttp.http import HttpProcessingError
from yarl import URL

from toolwire.client.endpoint import Endpoint
from toolwire.client.http import in_own_thread
from toolwire.client.model import Model, Workaround
from toolwire.client.request import fit_request, request_body
from toolwire.core.conversation import Request
from toolwire.core.errors import UsageError
from toolwire.core.history.repair import unreported
from toolwire.gateway.errors import ErrorResponse
from toolwire.gateway.middleware import HookedModel
from toolwire.gateway.writer import UNNAMED
from toolwire.hooks.plan import Middleware
from toolwire.langchain.chat import ChatToolwire
from toolwire.langchain.settings import core_of

# The gateway's connections to its servers, on aiohttp.
#
# A gateway reads one delta at a time, which costs over twice as much through httpx2's own transport.

_IDLE_SECONDS = 4.0  # Uvicorn, and so vLLM, closes an idle connection after 5.


class AiohttpTransport(httpx2.AsyncBaseTransport):
    """Only moves bytes. Headers, cookies, redirects and decoding stay with the client that holds it."""

    def __init__(self, verify: ssl.SSLContext) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=verify, keepalive_timeout=_IDLE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_field_size=65_536,
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        seconds = request.extensions.get("timeout", {})
        connect, read = seconds.get("connect"), seconds.get("read")
        try:
            # aiohttp's timeouts do not cover the time in which a server does not read the request's body.
            async with asyncio.timeout(read + (connect or 0) if read else read):
                response = await self._session.request(
                    request.method,
                    URL(str(request.url.copy_with(userinfo=b"")), encoded=True),
                    headers=request.headers.multi_items(),
                    data=request.content or None,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(connect=connect, sock_read=read),
                )
        except TimeoutError:
            raise httpx2.ReadTimeout("timed out") from None
        except aiohttp.ClientConnectorError as error:
            raise httpx2.ConnectError(str(error)) from None
        except (aiohttp.ClientError, ValueError) as error:
            raise httpx2.ReadError(_error_message(error)) from None
        return httpx2.Response(response.status, headers=response.raw_headers, stream=_Body(response))

    async def aclose(self) -> None:
        await self._session.close()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while piece := await self._response.content.readany():
                yield piece
        except TimeoutError:
            raise
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise httpx2.ReadError(_error_message(error)) from None

    async def aclose(self) -> None:
        """A connection whose body was not read to its end is closed, which stops the server."""
        self._response.release()


def _error_message(error: Exception) -> str:
    """An error's description without the URL, whose query may hold a key."""
    return error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)


# The models behind the gateway, and which of them a request's name chooses.

_DEFAULT_TIMEOUT = 600.0


class Upstream:
    """One model, with its own server, key and settings."""

    def __init__(self, model: ChatToolwire, middleware: Sequence[Middleware]) -> None:
        if not isinstance(model, ChatToolwire):
            raise UsageError(f"The gateway serves a ChatToolwire, not {type(model).__name__}.")
        # A server's status and retry delay go to the client, which has retries of its own.
        if model.max_retries is None:
            model = model.model_copy(update={"max_retries": 0})
        self.model = core_of(model)
        self.timeout = model.timeout or _DEFAULT_TIMEOUT
        self.hooked = HookedModel(model, middleware) if middleware else None


class Upstreams:
    """The gateway's models by name. If it has only one, given without a name, that answers to any name.

    Attributes:
        any_model: Each request's name is passed on to the lone model's server.
    """

    def __init__(
        self,
        models: ChatToolwire | Mapping[str, ChatToolwire],
        middleware: Sequence[Middleware],
        any_model: bool,
    ) -> None:
        self.any_model = any_model
        self._is_lone = not isinstance(models, Mapping)
        named = models if isinstance(models, Mapping) else {"*": models}
        if not named or not all(isinstance(name, str) and name for name in named):
            raise UsageError('The gateway takes a model, or a dict of them by name: {"large": model, ...}.')
        if any_model and not self._is_lone:
            raise UsageError(
                "any_model passes names on to one server, so it cannot go with a dict of models."
            )
        self._by_name = {name: Upstream(model, middleware) for name, model in named.items()}
        self.longest_timeout = max(upstream.timeout for upstream in self._by_name.values())

    def chosen_by(self, name: str) -> Upstream:
        if self.any_model and not name:
            raise UsageError("`model` is missing.")
        for pattern, upstream in self._by_name.items():
            if name == pattern or fnmatchcase(name, pattern):  # A name such as "opus[1m]" is no glob.
                return upstream
        message = f"There is no model {name[:100]!r}. Choose from: {', '.join(self._by_name)}."
        raise ErrorResponse(404, message, "unknown_model", "model_not_found")

    async def names(self) -> list[str]:
        if not self._is_lone:
            return list(self._by_name)
        model = self._by_name["*"].model
        if not (self.any_model and isinstance(model.source, Endpoint)):
            return [model.name or UNNAMED]
        listed = await in_own_thread(partial(model.source.listed_models, asyncio.get_running_loop()))
        if not (isinstance(listed, dict) and "data" in listed):
            raise ErrorResponse(502, "The server behind the gateway did not list its models.", "server")
        return [entry["id"] for entry in listed["data"] or () if isinstance(entry, dict) and "id" in entry]


# A request's tokens as its server counts them.

_COUNTING_PATHS = {"messages": "/count_tokens", "responses": "/input_tokens"}
# These servers count tokens at the Messages endpoint, whichever protocol is used for their replies.
_COUNT_IN_MESSAGES = ("vllm", "sglang", "llamacpp")
_COUNTED_FIELDS = (
    *("model", "messages", "system", "input", "instructions", "tools", "tool_choice"),
    *("thinking", "context_management", "output_config"),
)


async def count_at_server(model: Model, request: Request) -> int | None:
    """Ask the model's server to count the request's tokens. None if it cannot, or fails."""
    source, provider = model.source, model.setup(request.model or model.name).provider
    api = "messages" if provider.name in _COUNT_IN_MESSAGES else provider.api
    if not isinstance(source, Endpoint) or api not in _COUNTING_PATHS:
        return None
    request, setup = model.prepare(replace(request, live=False), Workaround(api=api))
    sent = fit_request(request, source, setup, unreported).request
    body = {
        name: value for name, value in request_body(sent, setup.provider).items() if name in _COUNTED_FIELDS
    }
    answer = await source.post_below(api, _COUNTING_PATHS[api], body, sent.options.get("extra_headers", {}))
    count = answer.get("input_tokens") if isinstance(answer, dict) else None
    return count if type(count) is int and count > 0 else None
