"""Call ids: made up where a server gives none, and rewritten where a provider would refuse them."""

import hashlib
import os
import re

from toolwire.core.providers.description import IdRule

_ALPHABET = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
_SHAPES = {
    "any": re.compile(r"[^\ud800-\udfff]+"),
    # OpenAI's length, and the characters that Anthropic's models take behind a gateway.
    "short": re.compile(r"[a-zA-Z0-9_-]{1,40}"),
    "nine": re.compile(r"[a-zA-Z0-9]{9}"),
}


def fresh_id() -> str:
    """Nine letters or digits, which every rule but Kimi's accepts."""
    return _nine(os.urandom(9))


class IdRewriter:
    """Gives a history's calls, taken in order, distinct ids that obey a rule.

    An id depends only on the calls before it, so a longer history starts as the shorter one did.
    """

    def __init__(self, rule: IdRule) -> None:
        self._shape = _SHAPES.get(rule)
        self._used: set[str] = set()

    def rewrite(self, call_id: str, name: str) -> str:
        if self._shape is None:
            call_id = f"functions.{name}:{len(self._used)}"
        else:
            while call_id in self._used or not self._shape.fullmatch(call_id):
                seed = f"{len(self._used)}:{call_id}".encode(errors="surrogatepass")
                call_id = _nine(hashlib.sha256(seed).digest())
        self._used.add(call_id)
        return call_id


def _nine(random: bytes) -> str:
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in random[:9])
