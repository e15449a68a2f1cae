"""Finds listed words in text, whatever their case or width."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from toolwire.errors import UsageError

# Thai, Lao, Myanmar, Khmer, Korean, Japanese and Chinese put no space around a word.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u11ff\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_LETTER = rf"[^\W_{_UNSPACED}]"
_INVISIBLE = re.compile(r"[\u00ad\u034f\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff]")


class WordList:
    """Words, which match as whole words unless told otherwise, and compiled patterns."""

    def __init__(self, words: Iterable[str | re.Pattern[str]], *, whole_words: bool) -> None:
        listed = [words] if isinstance(words, str | re.Pattern) else list(words)
        self._given = [
            re.compile(w.pattern, w.flags | re.IGNORECASE) for w in listed if isinstance(w, re.Pattern)
        ]
        self._patterns = list(self._given)
        plain = [word for word in listed if not isinstance(word, re.Pattern)]
        for word in plain:
            if not isinstance(word, str) or not _fold(word).strip():
                raise UsageError(f"{word!r} is neither a word nor a compiled pattern.")
        if plain:
            self._patterns.append(_any_of({_fold(word).strip() for word in plain}, whole_words))

    def found_in(self, text: str) -> bool:
        folded = _fold(text)
        # A pattern may spell out what folding changes, such as ß or a full-width digit.
        return any(p.search(folded) for p in self._patterns) or any(p.search(text) for p in self._given)

    def masked(self, text: str, mask: str) -> str:
        """The text with each match replaced, and all else as it was written."""
        if not self.found_in(text):
            return text
        pieces, origins = [], []
        for start, end in _clusters(text):
            pieces.append(_fold(text[start:end]))
            origins += [(start, end)] * len(pieces[-1])
        folded = "".join(pieces)
        spans = [match.span() for pattern in self._given for match in pattern.finditer(text) if match[0]]
        for pattern in self._patterns:
            spans += [
                (origins[m.start()][0], origins[m.end() - 1][1]) for m in pattern.finditer(folded) if m[0]
            ]

        kept, position = [], 0
        for start, end in sorted(spans):
            if start >= position:
                kept += [text[position:start], mask]
            position = max(position, end)
        return "".join([*kept, text[position:]])


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).casefold()


def _any_of(words: set[str], whole_words: bool) -> re.Pattern[str]:
    def alternatives(words: Iterable[str]) -> str:
        longest_first = sorted(words, key=len, reverse=True)
        return "|".join(r"\s+".join(map(re.escape, word.split())) for word in longest_first)

    # Words are grouped by the edges that need a boundary, which keeps a long list quick to compile.
    groups: dict[tuple[str, str], list[str]] = {}
    for word in words:
        opens = f"(?<!{_LETTER})" if whole_words and re.match(_LETTER, word[0]) else ""
        closes = f"(?!{_LETTER})" if whole_words and re.match(_LETTER, word[-1]) else ""
        groups.setdefault((opens, closes), []).append(word)
    return re.compile(
        "|".join(
            f"{opens}(?:{alternatives(group)}){closes}" for (opens, closes), group in sorted(groups.items())
        )
    )


def _clusters(text: str) -> Iterator[tuple[int, int]]:
    """The spans of each character with the marks that fold into it."""
    start = 0
    for index in range(1, len(text)):
        if not unicodedata.combining(unicodedata.normalize("NFKD", text[index])[0]):
            yield start, index
            start = index
    yield start, len(text)
