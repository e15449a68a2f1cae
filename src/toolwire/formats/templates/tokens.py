"""Comparing rendered texts tag by tag, so that no comparison ends in the middle of a marker."""

import re
from collections.abc import Sequence

# MiniMax M3 puts "]<]minimax[>[" before each of its tags.
TAG = r"(?:\]<\]\w+\[>\[)?(?:<[^<>\n]{1,80}>|\[/?[A-Za-z][\w ]{0,40}\]|[«⟦【〈][^«⟦【〈\n]{1,40}?[»⟧】〉])"
# "<|close|>think<|sep|>", "<|start|>assistant" and "to=user<|message|>" are one marker each.
# The words of the samples, which start with "zq", are never part of one.
MARKER = re.compile(rf"(?:to=[\w{{}}]+)?{TAG}(?:assistant|(?!assistant|[Zz]q)\w{{1,40}}{TAG})?")
_TOKEN = re.compile(rf"{MARKER.pattern}|\{{\w+\}}|\w+|`+|.", re.DOTALL)


def tokens(text: str) -> list[str]:
    return _TOKEN.findall(text)


def is_marker(token: str) -> bool:
    return bool(MARKER.fullmatch(token))


def common_start(first: str, second: str) -> str:
    return "".join(_shared(tokens(first), tokens(second)))


def common_end(first: str, second: str) -> str:
    return "".join(_shared(tokens(first)[::-1], tokens(second)[::-1])[::-1])


def _shared(first: Sequence[str], second: Sequence[str]) -> Sequence[str]:
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))]
