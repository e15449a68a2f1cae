"""Where requests go, which key may go there, and who the server takes the caller for."""

import hashlib
import json
import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit
from uuid import uuid4

from toolwire.client.faults import Fault, is_placeholder, names_a_secret
from toolwire.core.conversation import Api
from toolwire.core.errors import UsageError
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.base import for_protocol
from toolwire.core.providers import PROVIDERS, UNKNOWN, Provider, for_model, is_home, provider_at

# Where requests go, in which protocol, and which key may go there.

_VERSIONED = re.compile(r"/v\d\w*$")
_BELOW_ROOT = re.compile(r"/(v1|api)$")
_ANTHROPIC_BASE = re.compile(r"/anthropic(/v1)?$")
_AZURE_BASES = ("/openai", "/openai/v1")


@dataclass(frozen=True, repr=False)
class Target:
    """One server.

    Attributes:
        address: Its base URL, which may hold a password or a key.
        api: The protocol that the settings or the address name.
        is_exact: The address was given with the protocol's own path, such as `/v1/messages`.
    """

    provider: Provider
    address: str
    api: Api | None
    is_exact: bool

    def rules(self, model: str, api: Api | None = None) -> Provider:
        """The provider with the rules of the model's family and of the protocol."""
        provider = for_model(self.provider, model)
        return for_protocol(provider, PROTOCOLS[api or self.api or provider.api])

    @property
    def root(self) -> str:
        """The path below which the server has its own endpoints, such as `/props` or `/api/show`."""
        path = urlsplit(self.address).path
        return path if self.is_exact and self.api == "ollama" else _BELOW_ROOT.sub("", path)

    def origins(self) -> list[str]:
        """The scheme and host to connect to, and then those to try if nothing listens there."""
        is_usual = self.address == self.provider.base_url and self.provider.former_url
        addresses = [self.address, str(self.provider.former_url)] if is_usual else [self.address]
        return [public(urlsplit(address)._replace(path="").geturl()) for address in addresses]

    def path(self, api: Api) -> str:
        base, provider = urlsplit(self.address).path, self.provider
        usual_bases = ("", urlsplit(provider.base_url).path) if provider.base_url else ("", *_AZURE_BASES)
        if PROTOCOLS[api].is_at_root:
            base = self.root
        elif self.is_exact:
            pass
        elif api in provider.api_paths and base in usual_bases and is_home(provider, self.address):
            base = provider.api_paths[api]
        elif api == "messages" and not _VERSIONED.search(base):
            base += "/v1"  # Addresses for Anthropic's SDK are written without it.
        elif PROTOCOLS[provider.api].is_at_root and base in (self.root, f"{self.root}/api"):
            base = f"{self.root}/v1"
        return base + PROTOCOLS[api].path

    def credentials(self, api: Api, key: str | None) -> dict[str, str]:
        """The headers that authenticate a request, with lower-case names."""
        headers = _openai_account() if is_openai(self.address) else {}
        if key:
            protocol = PROTOCOLS[api]
            headers |= {name.lower(): key for name in (protocol.key_header, self.provider.key_header) if name}
            if for_protocol(self.provider, protocol).takes_bearer:
                headers["authorization"] = f"Bearer {key}"
        if (parts := urlsplit(self.address)).password:
            credentials = f"{unquote(parts.username or '')}:{unquote(parts.password)}"
            headers["authorization"] = f"Basic {b64encode(credentials.encode()).decode()}"
        return headers

    def find_key(self, given: str | None) -> str | None:
        """The key to send: the one given, or the provider's own from the environment."""
        provider, at_openai = self.provider, is_openai(self.address)
        # "openai" is also what people call any compatible server, so its key needs its address too.
        variables = [name for name in provider.key_variables if name != "OPENAI_API_KEY" or at_openai]
        key = (given if given is not None else next(filter(None, map(os.environ.get, variables)), "")).strip()
        if not (key.isascii() and key.isprintable()):
            message = "The API key holds a line break or a character outside ASCII. Copy it again."
            raise Fault(message, "authentication")
        if not key and variables and not provider.self_hosted and is_home(provider, self.address):
            other = " For another provider, pass provider= or base_url=." if at_openai else ""
            message = f"No key for {provider.name}: set {variables[0]}, or pass api_key=.{other}"
            raise Fault(message, "authentication")
        return key or None


def configured_addresses() -> dict[str, str]:
    """The addresses that the environment sets, by provider. These are the variables that LangChain reads."""
    found = {}
    for provider in PROVIDERS.values():
        if address := next(filter(None, map(os.environ.get, provider.address_variables)), None):
            found[provider.name] = whole_address(provider.name, address)
    return found


def whole_address(provider: str, address: str) -> str:
    """An address as the provider's own SDK takes it, as a base URL."""
    if provider == "ollama":
        return _ollama_host(address)
    lacks_path = provider == "groq" and not address.rstrip("/").endswith("/v1")
    return f"{address.rstrip('/')}/openai/v1" if lacks_path else address


def _ollama_host(address: str) -> str:
    """As Ollama reads OLLAMA_HOST: "0.0.0.0", ":11434", "[::1]", "box/ollama" or "https://box"."""
    address = address.strip().strip("\"'")
    scheme, has_scheme, rest = address.partition("://")
    if not has_scheme:
        scheme, rest = "https" if address == "ollama.com" else "http", address
    place, slash, path = rest.partition("/")
    if place.count(":") > 1 and "[" not in place and "@" not in place:  # A bare IPv6 address.
        place = f"[{place}]"
    place = place.removesuffix(":")
    if not place or place.startswith(":"):
        place = f"127.0.0.1{place}"
    if not has_scheme and scheme == "http" and not re.search(r":\d+$", place):
        place += ":11434"
    return f"{scheme}://{place}{slash}{path}"


def locate(provider: str | Provider | None, base_url: str | None, api: Api | None = None) -> Target:
    """The server that a provider, an address or both stand for. With neither, it is OpenAI's."""
    described = Provider.named(provider) if isinstance(provider, str) else provider
    given = base_url or (described or PROVIDERS["openai"]).base_url
    if not given:
        raise UsageError(
            f"The provider {(described or Provider()).name!r} has no fixed address: give base_url=."
        )
    address, named = _split(given)
    path = urlsplit(address).path
    implied: Api | None = None
    if _ANTHROPIC_BASE.search(path):
        implied = "messages"
    elif "/deployments/" in path:  # Azure's dated API has only chat completions there.
        implied = "chat"
    is_exact, api = named is not None and api in (None, named), api or named or implied
    found = provider_at(address)
    if found is UNKNOWN and api in PROVIDERS:  # A protocol that only one server speaks has that one's name.
        found = PROVIDERS[api]
    return Target(described or found, address, api, is_exact)


def public(address: str) -> str:
    """An address without the parts that can hold a secret."""
    parts = urlsplit(address)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def without_secrets(address: str) -> str:
    """`public(address)`, with the parameters that a server may need, such as `api-version`."""
    kept = [pair for pair in parse_qsl(urlsplit(address).query) if not names_a_secret(pair[0])]
    return f"{public(address)}?{urlencode(kept)}" if kept else public(address)


def is_openai(address: str) -> bool:
    return address.startswith("https://") and is_home(PROVIDERS["openai"], address)


def _openai_account() -> dict[str, str]:
    """The headers that OpenAI's own SDK takes from the environment."""
    custom = (line.partition(":") for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines())
    headers = {
        "openai-organization": os.environ.get("OPENAI_ORG_ID", ""),
        "openai-project": os.environ.get("OPENAI_PROJECT_ID", ""),
        **{name.strip().lower(): value.strip() for name, _, value in custom},
    }
    return {name: value for name, value in headers.items() if name and value}


def _split(base_url: str) -> tuple[str, Api | None]:
    """`http://host/v1/responses/` as `http://host/v1` and "responses"."""
    try:
        parts = urlsplit(base_url.strip())
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError("base_url must be an http:// or https:// address, such as http://localhost:8000/v1.")
    path = parts.path.rstrip("/")
    named = next((protocol for protocol in PROTOCOLS.values() if path.endswith(protocol.path)), None)
    address = parts._replace(path=path.removesuffix(named.path if named else "")).geturl()
    return address, named.api if named else None


# A digest of what tells a server who is calling: keys and headers, also those on the user's own clients.

UNKNOWN_CALLER = "unknown "
"""Starts the digest of a caller whose credentials come from a function. It differs every time."""

_CREDENTIAL = re.compile(r"(key|token|secret|password|credentials?|auth)(_provider)?$")
_MAPS = re.compile(r"(headers|query|params|cookies|client_kwargs)$")
_SAME_FOR_ALL = re.compile(
    r"accept(-encoding)?|connection|content-type|user-agent|x-stainless-.*|anthropic-version"
)
_CLIENT_SETTINGS = ("default_headers", "default_query", "headers", "params", "auth")


def caller_digest(settings: Iterable[tuple[str, Any]]) -> str:
    """From named values, such as a model's fields. It is empty if none of them identifies a caller."""
    found = {mark for name, value in settings for mark in _marks(name, value)}
    if UNKNOWN_CALLER in found:
        return UNKNOWN_CALLER + uuid4().hex
    return hashlib.sha256(json.dumps(sorted(found)).encode()).hexdigest()[:32] if found else ""


def _marks(name: str, value: Any) -> Iterator[str]:
    if hasattr(value, "get_secret_value"):
        name, value = f"{name} key", value.get_secret_value()
    if not value:
        return
    if _CREDENTIAL.search(name):
        yield from _credential(name, value)
    elif _MAPS.search(name) and isinstance(value, Mapping):
        for key, item in value.items():
            if not isinstance(item, str):
                yield from _marks(key, item)
            elif not (_SAME_FOR_ALL.fullmatch(key.lower()) or is_placeholder(item.removeprefix("Bearer "))):
                yield f"{key.lower()}: {item}"
    elif hasattr(value, "post"):
        yield from _client_marks(value)


def _credential(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, str):
        if not is_placeholder(value):
            yield f"{name}: {value}"
    elif type(value).__name__ == "BasicAuth":
        yield from map(str, vars(value).values())
    elif not isinstance(value, int):
        yield UNKNOWN_CALLER


def _client_marks(client: Any) -> Iterator[str]:
    """An SDK's client or an HTTP client. An SDK keeps its HTTP client, and a key's function, privately."""
    if getattr(client, "event_hooks", {}).get("request"):  # Such a hook may add a header.
        yield UNKNOWN_CALLER
    for cookie in getattr(getattr(client, "cookies", None), "jar", ()):
        yield f"cookie {cookie.name}: {cookie.value}"
    public = {name: getattr(client, name, None) for name in _CLIENT_SETTINGS}
    kept = {
        name: attribute
        for name, attribute in vars(client).items()
        if name == "_client" or _CREDENTIAL.search(name)
    }
    for name, value in (public | kept).items():
        yield from _marks(name, value)
