"""Which values of a request are secrets, and text without them."""

import re
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

_Json = TypeVar("_Json")

_SECRET_NAME = re.compile(
    r"(?<!cache.)key(?!word)|auth(?!or(?!i[sz]))|token(?!iz)|secret|cookie|passw|credential"
    r"|(?<![a-z])sig|signature",
    re.IGNORECASE,
)
# Dummy keys are no secrets, and hiding them would garble ordinary words. Most are short, like "EMPTY".
_SHORTEST_SECRET = 8
_STAND_INS = frozenset(
    {"", "none", "empty", "ollama", "dummy", "lm-studio", "not-needed", "placeholder", "sk-no-key-required"}
)
# The conversation and its schemas, where a field called "key" is data.
_CONTENT_FIELDS = frozenset(
    {"messages", "input", "system", "tools", "response_format", "text", "output_config"}
)


def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_placeholder(key: str) -> bool:
    """Whether this is what people give to a server that needs no key."""
    return key.strip().lower() in _STAND_INS


def secrets_among(named: Iterable[tuple[str, Any]]) -> list[str]:
    """The secrets among headers, parameters or a body's fields, without a scheme such as "Bearer"."""
    found = (
        secret
        for field, value in named
        if field not in _CONTENT_FIELDS
        for name, text in _texts(field, value)
        if names_a_secret(name)
        for secret in _credentials(text)
    )
    return [secret for secret in found if len(secret) >= _SHORTEST_SECRET and secret not in _STAND_INS]


def hide(value: _Json, secrets: Iterable[str], mask: Callable[[str], str] = lambda _: "[key]") -> _Json:
    """A text or a JSON value without `secrets`, also where JSON or an address has escaped them."""
    for secret in secrets:
        value = _replaced(value, re.compile("".join(map(_spellings, secret))), mask(secret))
    return value


def may_hold_any(text: bytes, secrets: Iterable[str]) -> bool:
    """A quick test. However a secret is escaped, its longest run of letters and digits stays as it is."""
    runs = (max(re.findall("[A-Za-z0-9]+", secret), key=len, default="") for secret in secrets)
    return any(run.encode() in text for run in runs)


def _replaced(value: Any, secret: re.Pattern[str], mask: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _replaced(item, secret, mask) for name, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, secret, mask) for item in value]
    return secret.sub(mask, value) if isinstance(value, str) else value


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping):
        for inner, item in value.items():
            yield from _texts(str(inner), item)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(name, item)


def _credentials(text: str) -> Iterator[str]:
    scheme, _, credentials = text.rpartition(" ")
    yield credentials
    if scheme == "Basic":
        with suppress(ValueError):
            yield b64decode(credentials).decode().partition(":")[2]


def _spellings(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    return rf"(?:\\?{re.escape(character)}|(?i:\\u{ord(character):04x}|%{ord(character):02x}))"
