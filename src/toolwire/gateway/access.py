"""Who may use the gateway, and how much they may send."""

import hmac
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request

from toolwire.gateway.errors import ErrorResponse

LOOPBACK = ("localhost", "127.0.0.1", "::1")
LONGEST_BODY_BYTES = 32_000_000


def check_hosts(headers: Headers, hosts: Collection[str] | None) -> None:
    """Refuse a request whose `Host` or `Origin` header is not among `hosts`.

    A web page can reach localhost from the user's browser, but it cannot forge these two headers.
    """
    if hosts is None:
        return
    for name, address in (("Host", f"//{headers.get('host', '')}"), ("Origin", headers.get("origin"))):
        if address is not None and _host_of(address) not in hosts:
            raise ErrorResponse(403, f"This gateway does not serve that {name}.", "forbidden")


def check_key(headers: Headers, key: str | None) -> None:
    if key is None:
        return
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if not any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in given):
        raise ErrorResponse(
            401, "Give the gateway's key, as `Authorization: Bearer` or `x-api-key`.", "unauthorized"
        )


async def read_body(request: Request) -> bytearray:
    too_large = ErrorResponse(413, f"The body is longer than {LONGEST_BODY_BYTES:,} bytes.", "too_large")
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and (len(stated) > 20 or int(stated) > LONGEST_BODY_BYTES):
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > LONGEST_BODY_BYTES:
            raise too_large
    return body


def parse_body(body: bytearray) -> Any:
    try:
        return msgspec.json.decode(body.decode("utf-8-sig"))
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ErrorResponse(400, f"The body is not JSON in UTF-8: {error}", "bad_request") from None


def _host_of(address: str) -> str | None:
    try:
        return urlsplit(address).hostname
    except ValueError:
        return None
