"""A schema's regular expressions. A stranger may have written them, so their cost is bounded."""

import math
import re
from functools import lru_cache
from time import thread_time

import regex

_SECONDS = 0.2
_SECONDS_A_CHARACTER = 1e-6
_SECONDS_A_SEARCH = 5e-5
_LONGEST = 4000
_MOST_UNROLLED = 50_000
_MOST_UNROLLED_IF_KEPT = 1000
_REPEAT = re.compile(r"([\w\].]?)\{(\d+)")
# With the flag x, "{1 000}" is a count too.
_VERBOSE = re.compile(r"\(\?[\w-]*x")


class Patterns:
    """Searches with patterns, all within one allowance of time that grows with the texts."""

    def __init__(self) -> None:
        self._seconds = _SECONDS
        self._compiled: dict[str, regex.Pattern[str] | None] = {}

    def allow_for(self, texts: int, characters: int) -> None:
        self._seconds += texts * _SECONDS_A_SEARCH + characters * _SECONDS_A_CHARACTER

    def finds(self, pattern: str, text: str) -> bool | None:
        """None if the pattern cannot be read, or takes too long."""
        if self._seconds <= 0:
            return None
        started = thread_time()
        try:
            if pattern not in self._compiled:
                self._compiled[pattern] = _affordable(pattern)
            compiled = self._compiled[pattern]
            return bool(compiled.search(text, timeout=self._seconds / 2)) if compiled else None
        except (TimeoutError, MemoryError):
            self._compiled[pattern] = None
            return None
        finally:
            self._seconds -= thread_time() - started


def _affordable(pattern: str) -> regex.Pattern[str] | None:
    """Compiling has no timeout, and writes each repeat out: "(a{1000}){1000}" takes a million steps."""
    if len(pattern) > _LONGEST or _VERBOSE.search(pattern):
        return None
    repeats = [(bool(atom), max(int(count), 1)) for atom, count in _REPEAT.findall(pattern)]
    of_groups = math.prod(count for is_of_atom, count in repeats if not is_of_atom)
    unrolled = of_groups * (len(pattern) + sum(count for is_of_atom, count in repeats if is_of_atom))
    if unrolled > _MOST_UNROLLED:
        return None
    return _kept(pattern) if unrolled <= _MOST_UNROLLED_IF_KEPT else _compile(pattern)


def _compile(pattern: str) -> regex.Pattern[str] | None:
    try:
        return regex.compile(pattern, cache_pattern=False)
    except Exception:  # The package raises many kinds of error for a pattern that it cannot read.
        return None


_kept = lru_cache(maxsize=512)(_compile)
