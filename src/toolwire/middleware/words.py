"""Finds listed words in text, whatever their case or width, and takes them out of a message."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ahocorasick import Automaton
from langchain_core.messages import BaseMessage

from toolwire.core.errors import UsageError

# Thai, Lao, Myanmar, Khmer, Korean, Japanese and Chinese put no space around a word.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u11ff\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_LETTER = rf"[^\W_{_UNSPACED}]"
_INSIDE_A_WORD = re.compile(f"(?<={_LETTER})(?={_LETTER})")
# Characters that can hide inside a word: the soft hyphen, zero-width and direction marks, variation
# selectors.
_INVISIBLE = re.compile(r"[\u00ad\u034f\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff]")
_MAX_CLEAN_TEXTS = 100_000

_Span = tuple[int, int]


class WordList:
    """Plain words and compiled patterns. The time of a search does not depend on the number of words."""

    def __init__(self, words: Iterable[str | re.Pattern[str]], *, whole_words: bool) -> None:
        self._whole_words = whole_words
        self._patterns: list[re.Pattern[str]] = []
        self._words = Automaton()
        for word in [words] if isinstance(words, str | re.Pattern) else words:
            if isinstance(word, re.Pattern):
                self._patterns.append(re.compile(word.pattern, word.flags | re.IGNORECASE))
            elif isinstance(word, str) and (folded := _single_spaced(_fold(word))):
                self._words.add_word(folded, len(folded))
            else:
                raise UsageError(f"{word!r} is neither a word nor a compiled pattern.")
        self._words.make_automaton()
        self._clean_digests: set[bytes] = set()

    def found_in(self, text: str) -> bool:
        # The history is checked again on every turn, so clean texts are remembered. They are keyed by digest
        # and not by message id, because a client can reuse an id for another text.
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
        if digest in self._clean_digests:
            return False
        if self._search(text):
            return True
        if len(self._clean_digests) >= _MAX_CLEAN_TEXTS:
            self._clean_digests.clear()
        self._clean_digests.add(digest)
        return False

    def masked(self, text: str, mask: str) -> str:
        """The text with each match replaced, and all else as it was written."""
        if not self.found_in(text):
            return text
        # Matches are found in the folded text, whose length may differ: "ß" folds to "ss". `origins` maps
        # each folded character back to its span in `text`.
        pieces, origins = [], []
        for start, end in _clusters(text):
            pieces.append(_fold(text[start:end]))
            origins += [(start, end)] * len(pieces[-1])
        folded = "".join(pieces)
        in_folded = [*self._pattern_spans(folded), *self._longest_word_spans(folded)]
        spans = [(origins[start][0], origins[end - 1][1]) for start, end in in_folded]

        kept, position = [], 0
        for start, end in sorted([*spans, *self._pattern_spans(text)]):
            if start >= position:
                kept += [text[position:start], mask]
            position = max(position, end)
        return "".join([*kept, text[position:]])

    def _search(self, text: str) -> bool:
        folded = _fold(text)
        # A pattern may spell out what folding changes, such as ß or a full-width digit.
        return any(self._word_spans(_single_spaced(folded))) or any(
            pattern.search(folded) or pattern.search(text) for pattern in self._patterns
        )

    def _pattern_spans(self, text: str) -> list[_Span]:
        return [match.span() for pattern in self._patterns for match in pattern.finditer(text) if match[0]]

    def _word_spans(self, single_spaced: str) -> Iterator[_Span]:
        if not len(self._words):  # An automaton with no words cannot be searched.
            return
        for last, length in self._words.iter(single_spaced):
            span = (last + 1 - length, last + 1)
            if not (self._whole_words and any(_INSIDE_A_WORD.match(single_spaced, edge) for edge in span)):
                yield span

    def _longest_word_spans(self, folded: str) -> Iterator[_Span]:
        """From left to right, without overlaps: "top secret" wins over "top" and over "secret"."""
        # Where each character of the single-spaced text stands in `folded`.
        places = [index for run in re.finditer(r"\S+\s?", folded) for index in range(*run.span())]
        position = 0
        for start, end in sorted(
            self._word_spans(_single_spaced(folded)), key=lambda span: (span[0], -span[1])
        ):
            if start >= position:
                position = end
                yield places[start], places[end - 1] + 1


def _fold(text: str) -> str:
    """Normalise text for comparison: no invisible characters, no full-width forms, no case."""
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold()


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _clusters(text: str) -> Iterator[_Span]:
    """The span of each character together with its combining marks, such as "e" and U+0301 for "é"."""
    start = 0
    for index in range(1, len(text)):
        if not unicodedata.combining(unicodedata.normalize("NFKD", text[index])[0]):
            yield start, index
            start = index
    yield start, len(text)


# Takes listed words out of every copy that a message holds of its text and its reasoning.

_MessageT = TypeVar("_MessageT", bound=BaseMessage)
Mask = Callable[[str], str]

# The values of these keys are never masked.
# A pattern may match inside an id or a signature, and a changed argument would change what a tool does.
_VERBATIM = frozenset(
    {
        *("type", "id", "call_id", "tool_call_id", "tool_use_id", "name", "model_name", "origin"),
        *("signature", "thought_signature", "encrypted_content", "data", "base64"),
        *("args", "arguments", "input", "partial_json"),
    }
)
_REASONING_BLOCKS = ("thinking", "reasoning", "reasoning_content")
_REASONING_TEXTS = ("text", "thinking", "reasoning", "summary", "reasoning_content")


def masked_message(message: _MessageT, mask: Mask) -> _MessageT:
    """A copy with `mask` applied. Reasoning that was edited loses the provider's signed form of it."""
    content = message.content
    kwargs = dict(message.additional_kwargs)
    if isinstance(content, list):
        content = _without_unmaskable_reasoning(content, mask)
    if _needs_masking([kwargs.get("reasoning_content"), kwargs.get("reasoning_details")], mask):
        details = kwargs.pop("reasoning_details", None) or ()
        if without_text := [detail for detail in details if not _text_in(detail)]:
            kwargs["reasoning_details"] = without_text
        if layout := kwargs.get("toolwire", {}).get("layout"):
            kwargs["toolwire"] = kwargs["toolwire"] | {"layout": list(map(_unsigned, layout))}
    fields = {"content": content, "additional_kwargs": kwargs, "response_metadata": message.response_metadata}
    return message.model_copy(update=masked_value(fields, mask))


def masked_value(value: Any, mask: Mask) -> Any:
    """A copy of a value with `mask` applied to its strings.

    Log probabilities are removed: they spell a word in pieces, and name words that the model nearly wrote.
    """
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, BaseMessage):
        return masked_message(value, mask)
    if isinstance(value, list):
        return [masked_value(item, mask) for item in value]
    if isinstance(value, dict):
        return {
            key: item if key in _VERBATIM else masked_value(item, mask)
            for key, item in value.items()
            if key != "logprobs"
        }
    return value


def _without_unmaskable_reasoning(blocks: list[Any], mask: Mask) -> list[Any]:
    """The blocks without the reasoning, if that holds a listed word and cannot be masked.

    A server refuses a signed block that was edited, and a word split over two blocks cannot be masked.
    """
    thoughts = [
        block for block in blocks if isinstance(block, dict) and block.get("type") in _REASONING_BLOCKS
    ]
    if not _needs_masking(thoughts, mask):
        return blocks
    is_signed = any(block.keys() & {"signature", "encrypted_content", "extras"} for block in thoughts)
    if is_signed or _needs_masking(masked_value(thoughts, mask), mask):
        return [block for block in blocks if block not in thoughts]
    return blocks


def _unsigned(entry: dict[str, Any]) -> dict[str, Any]:
    """An entry of a message's layout, without the server's signed copy if it is a thinking block."""
    return {key: item for key, item in entry.items() if entry["type"] != "thinking" or key != "native"}


def _needs_masking(reasoning: list[Any], mask: Mask) -> bool:
    """Whether `mask` would change the reasoning, either in one of its blocks or in all of them joined."""
    return any(mask(text) != text for text in {_text_in(reasoning), *map(_text_in, reasoning)})


def _text_in(value: Any) -> str:
    if isinstance(value, dict):
        value = [value.get(key) for key in _REASONING_TEXTS]
    if isinstance(value, list):
        return "".join(map(_text_in, value))
    return value if isinstance(value, str) else ""
