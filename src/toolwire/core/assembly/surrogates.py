"""Gateways written in JavaScript or Java cut text between the two halves of a surrogate pair."""

import re
from typing import Any

has_surrogate = re.compile("[\ud800-\udfff]").search


def join_halves(text: str, lone_halves: str = "replace") -> str:
    """`text` with each pair made one character; `lone_halves` is a codec's `errors` for the rest."""
    if text.isascii() or not has_surrogate(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", lone_halves)


def join_halves_within(value: Any) -> Any:
    """A JSON value that can be encoded. One lone half would fail every later request of its thread."""
    if isinstance(value, dict):
        return {join_halves_within(key): join_halves_within(item) for key, item in value.items()}
    if isinstance(value, list):
        return [join_halves_within(item) for item in value]
    return join_halves(value) if isinstance(value, str) else value


class HalfHolder:
    """Holds a trailing first half back until the next piece of a text brings the second."""

    def __init__(self) -> None:
        self.held = ""

    def join_next(self, piece: str) -> str:
        text, self.held = self.held + piece, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self.held = text[:-1], text[-1]
        return join_halves(text)

    def flush(self) -> str:
        text, self.held = join_halves(self.held), ""
        return text
