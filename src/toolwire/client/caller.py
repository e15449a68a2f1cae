"""A digest of what tells a server who is calling: keys and headers, also those on the user's own clients."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from uuid import uuid4

from toolwire.client.faults import is_placeholder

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
    found = {own for name, value in settings for own in _marks(name, value)}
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
        yield from () if is_placeholder(value) else [f"{name}: {value}"]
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
    kept = {name: own for name, own in vars(client).items() if name == "_client" or _CREDENTIAL.search(name)}
    for name, value in (public | kept).items():
        yield from _marks(name, value)
