"""The openai SDK's clients for one endpoint: the user's own, or ones made when first needed."""

import asyncio
import os
from base64 import b64encode
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import openai

from toolwire.models.address import find_key, is_openai, public
from toolwire.models.secrets import secrets_among
from toolwire.wire.providers import Provider


@dataclass(repr=False)
class Clients:
    """`own` holds what the user gave: SDK clients and HTTP clients, sync or async."""

    provider: Provider
    address: str
    api_key: str | None
    headers: dict[str, str]
    own: tuple[Any, ...]
    _by_loop: dict[asyncio.AbstractEventLoop, openai.AsyncOpenAI] = field(default_factory=dict, compare=False)

    @property
    def has_sync(self) -> bool:
        return not self.own or any(not _is_async(client) for client in self.own)

    @property
    def has_async(self) -> bool:
        return not self.own or any(_is_async(client) for client in self.own)

    @property
    def are_users(self) -> bool:
        """Whether the user's own SDK client, with its own key and settings, is in use."""
        return any(isinstance(client, (openai.OpenAI, openai.AsyncOpenAI)) for client in self.own)

    @cached_property
    def sync(self) -> openai.OpenAI:
        own = next((client for client in self.own if not _is_async(client)), None)
        return own if isinstance(own, openai.OpenAI) else openai.OpenAI(**self._settings(), http_client=own)

    def for_running_loop(self) -> openai.AsyncOpenAI:
        own = next((client for client in self.own if _is_async(client)), None)
        if isinstance(own, openai.AsyncOpenAI):
            return own
        loop = asyncio.get_running_loop()
        if (client := self._by_loop.get(loop)) is None:  # Pooled connections die with their loop.
            client = openai.AsyncOpenAI(**self._settings(), http_client=own)
            living = {other: kept for other, kept in self._by_loop.copy().items() if not other.is_closed()}
            self._by_loop = {**living, loop: client}
        return client

    def request_headers(self) -> dict[str, Any]:
        """The SDK wants to be told on each request that there is no key."""
        has_own = self.are_users or any(name.lower() == "authorization" for name in self.headers)
        return (
            {} if has_own or self._key or urlsplit(self.address).password else {"Authorization": openai.omit}
        )

    def secrets(self) -> list[str]:
        parts = urlsplit(self.address)
        keys = [self.__dict__.get("_key"), parts.password, *(getattr(c, "api_key", None) for c in self.own)]
        named = [*self.headers.items(), *parse_qsl(parts.query), *(("key", key) for key in keys if key)]
        return secrets_among(named)

    @cached_property
    def _key(self) -> str | None:
        return find_key(self.provider, self.address, self.api_key)

    def _settings(self) -> dict[str, Any]:
        headers: dict[str, Any] = {}
        if not is_openai(self.address):
            # The SDK fills these in from OPENAI_* variables, whatever the address.
            ambient = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
            names = [
                "OpenAI-Organization",
                "OpenAI-Project",
                *(line.partition(":")[0].strip() for line in ambient),
            ]
            headers = dict.fromkeys(filter(None, names), openai.omit)
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
            if self.provider.key_header:
                headers[self.provider.key_header] = self._key
        parts = urlsplit(self.address)
        if parts.password:
            credentials = f"{unquote(parts.username or '')}:{unquote(parts.password)}"
            headers["Authorization"] = f"Basic {b64encode(credentials.encode()).decode()}"
        given = {name.lower() for name in self.headers}
        return {
            "api_key": self._key or "none",
            "admin_api_key": "",
            "base_url": public(self.address),
            "default_query": dict(parse_qsl(parts.query)),
            "default_headers": {k: v for k, v in headers.items() if k.lower() not in given} | self.headers,
        }


def _is_async(client: Any) -> bool:
    return isinstance(client, openai.AsyncOpenAI) or hasattr(client, "aclose")
