"""The gateway's connections to its servers, on aiohttp.

A gateway reads one delta at a time, which costs over twice as much through httpx2's own transport.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator

import aiohttp
import httpx2
from aiohttp.http import HttpProcessingError
from yarl import URL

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
            # aiohttp's own clock does not run while a server refuses to take the body.
            async with asyncio.timeout(read and read + (connect or 0)):
                response = await self._session.request(
                    request.method,
                    URL(str(request.url.copy_with(userinfo=b"")), encoded=True),
                    headers=request.headers.multi_items(),
                    data=request.content or None,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(connect=connect, sock_read=read),
                )
        except TimeoutError:
            raise
        except aiohttp.ClientConnectorError as error:
            raise httpx2.ConnectError(str(error)) from None
        except (aiohttp.ClientError, ValueError) as error:
            raise httpx2.ReadError(_said(error)) from None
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
            raise httpx2.ReadError(_said(error)) from None

    async def aclose(self) -> None:
        """A connection whose body was not read to its end is closed, which stops the server."""
        self._response.release()


def _said(error: Exception) -> str:
    """The text of a response's error has the address with its query, which may hold a key."""
    return error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
