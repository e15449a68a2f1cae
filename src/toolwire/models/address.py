"""Where requests go, and which key may go there."""

import os
from urllib.parse import parse_qsl, urlencode, urlsplit

from toolwire.errors import UsageError
from toolwire.models.faults import AuthenticationFault
from toolwire.models.secrets import names_a_secret
from toolwire.wire.catalog import PROVIDERS, is_home, provider_at
from toolwire.wire.providers import Provider


def locate(provider: str | Provider | None, base_url: str | None) -> tuple[Provider, str]:
    """The provider and its address, from either or both."""
    if isinstance(provider, str):
        provider = Provider.named(provider)
    if provider is None:
        ambient = os.environ.get("OPENAI_API_BASE") or os.environ.get("OPENAI_BASE_URL")  # As ChatOpenAI.
        address = _tidy(base_url or ambient or str(PROVIDERS["openai"].base_url))
        provider = provider_at(address)
    elif given := base_url or provider.base_url:
        address = _tidy(given)
    else:
        raise UsageError(f"The provider {provider.name!r} has no fixed address: give base_url=.")
    return provider, address


def public(address: str) -> str:
    """An address without the parts that can hold a secret."""
    parts = urlsplit(address)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def without_secrets(address: str) -> str:
    """`public(address)`, with the parameters that a server may need, such as `api-version`."""
    kept = [pair for pair in parse_qsl(urlsplit(address).query) if not names_a_secret(pair[0])]
    return f"{public(address)}?{urlencode(kept)}" if kept else public(address)


def find_key(provider: Provider, address: str, given: str | None) -> str | None:
    """The key to send: the one given, or the provider's own from the environment."""
    at_home = is_home(provider, address)
    # "openai" is also what people call any compatible server, so its key needs its address too.
    variables = [name for name in provider.key_variables if name != "OPENAI_API_KEY" or is_openai(address)]
    key = given if given is not None else next(filter(None, map(os.environ.get, variables)), "")
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise AuthenticationFault(
            "The API key holds a line break or a character outside ASCII. Copy it again."
        )
    if not key and at_home and variables and not provider.self_hosted:
        other = " For another provider, pass provider= or base_url=." if is_openai(address) else ""
        raise AuthenticationFault(f"No key for {provider.name}: set {variables[0]}, or pass api_key=.{other}")
    return key or None


def is_openai(address: str) -> bool:
    return address.startswith("https://") and is_home(PROVIDERS["openai"], address)


def _tidy(base_url: str) -> str:
    try:
        parts = urlsplit(base_url.strip())
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError("base_url must be an http:// or https:// address, such as http://localhost:8000/v1.")
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions")).geturl()
