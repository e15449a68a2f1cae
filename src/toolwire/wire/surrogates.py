"""Gateways written in JavaScript or Java cut text between the two halves of a surrogate pair."""

import re

has_surrogate = re.compile("[\ud800-\udfff]").search


def join_halves(text: str, lone_halves: str = "replace") -> str:
    """`text` with each pair made one character; `lone_halves` is a codec's `errors` for the rest."""
    if text.isascii() or not has_surrogate(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", lone_halves)


class HalfHolder:
    """Holds a trailing first half back until the next piece of a text brings the second."""

    def __init__(self) -> None:
        self.held = ""

    def mend(self, piece: str) -> str:
        text, self.held = self.held + piece, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self.held = text[:-1], text[-1]
        return join_halves(text)

    def flush(self) -> str:
        text, self.held = join_halves(self.held), ""
        return text
