"""Markup compiled to patterns that can tell a match, no match, and "not yet" apart."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from typing import NamedTuple

FIELD = re.compile(r"\{(name|id|index|key|type|tag)\}")
# Models and proxies swap these for each other: "<|DSML|invoke" and "<｜｜DSML｜｜invoke" both occur.
BARS = "|｜‖│¦∣"
TAG = re.compile(r"<[^<>\n]{1,80}>|\[/?[A-Z][A-Z_ ]{0,40}\]")

# Every part of a marker has a maximum length. That limits how much text a possible marker can hold back.
_SPACE = r"\s{0,128}+"
# Splits a template into fields, white space, the gap between two tags, runs of bars and single characters.
_TOKEN = re.compile(rf"{FIELD.pattern}|\s+|(?<=>)(?=<)|[|｜]+|.", re.DOTALL)
_NOT_IN_KEY = r"<>\n"
_NOT_IN_NAME = r"\s<>\[\]{}()\"'`,"
_ANY_TAG = (r'[^\s<>\[\]{}()"]{1,48}+', r"[>\]]?+")
# The search for a marker uses only its first steps, so that a format with many markers compiles quickly.
_STEPS_SEARCHED = 7
# The letters of a tag that plainly announces a call: "toolcall", "functions", "tooluse", "call".
_CALL_WORDS = re.compile(r"(?:tool|function)s?(?:calls?|use)?|calls?")


def fill(template: str, **fields: object) -> str:
    """Put fields into a template in one pass, so that braces in their values stay text."""
    return re.sub(r"\{(\w+)\}", lambda found: str(fields.get(found[1], found[0])), template)


def lead(template: str) -> str:
    """The fixed text with which a template starts."""
    return FIELD.split(template)[0].strip()


def has_tag(template: str) -> bool:
    """Whether a template holds markup that ordinary text does not: "<call>" does, "Action:" does not."""
    return bool(TAG.search(template) or re.search(r"<\S", template))


def is_misspelt(tag: str, marker: str) -> bool:
    """Whether `tag` is a misspelling of `marker`, as "[tool_call]" is of "<tool_call>"."""
    written, words = "".join(_words(tag)), _words(marker)
    # "&lt;tool_call>" is a marker that was escaped on purpose.
    if not (written and words) or "&" in tag:
        return False
    if _CALL_WORDS.fullmatch(written) or _CALL_WORDS.fullmatch(written.removeprefix(words[0])):
        return True
    return SequenceMatcher(None, written, "".join(words)).ratio() >= 0.8


def _words(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower())


class _Step(NamedTuple):
    """One piece of a marker's regular expression, with the name of the field that it captures, if any."""

    pattern: str
    field: str = ""


def _steps(template: str) -> Iterator[_Step]:
    for token in _TOKEN.finditer(template):
        text, field = token[0], token[1]
        if field == "tag":
            yield from map(_Step, _ANY_TAG)
        elif field:
            following = re.escape(template[token.end() : token.end() + 1])
            excluded = _NOT_IN_KEY if field == "key" else _NOT_IN_NAME
            if token.start():
                yield _Step(_SPACE)
            yield _Step(f"[^{excluded}{following}]{{1,256}}+", field)
            yield _Step(_SPACE)
        elif not text.strip():
            yield _Step(_SPACE)
        elif text[0] in "|｜" and token.start() and token.end() < len(template):
            padding = [_Step(" ?+")] if text == "｜" else []
            yield from (*padding, _Step(f"[{BARS}]{{1,{len(text) + 1}}}+"), *padding)
        else:
            yield from (_Step("[▁_]" if char == "▁" else re.escape(char)) for char in text)


def _prefix_pattern(steps: list[_Step]) -> str:
    """Matches the steps, or as many of them as there are before the text ends."""
    first, *rest = (step.pattern for step in steps)
    return first + "".join(step if step == _SPACE else rf"(?:{step}|\Z)" for step in rest)


class Marker:
    """A piece of markup. `then` has to follow it, but is not part of it.

    White space in the template is optional, and one kind of bar matches any other, unless `exact`.
    """

    def __init__(self, template: str, then: str = "", *, exact: bool = False) -> None:
        self._template_steps = (
            [_Step(re.escape(char)) for char in template] if exact else list(_steps(template.strip()))
        )
        self._ahead = list(_steps(then.strip()))
        if self._template_steps and self._ahead:
            self._ahead.insert(0, _Step(_SPACE))
        text = template if exact else template.strip() or then.strip()
        self.first_char = "" if not exact and (FIELD.match(text) or text[0] == "▁") else text[0]
        self.searched = _prefix_pattern((self._template_steps + self._ahead)[:_STEPS_SEARCHED])

    @cached_property
    def whole(self) -> re.Pattern[str]:
        """Matches the complete marker. A field that occurs twice is captured at its last occurrence."""
        last = {step.field: index for index, step in enumerate(self._template_steps) if step.field}
        named_steps = (
            f"(?P<{field}>{pattern})" if last.get(field) == index else pattern
            for index, (pattern, field) in enumerate(self._template_steps)
        )
        return re.compile(f"{''.join(named_steps)}(?={''.join(step.pattern for step in self._ahead)})")

    @cached_property
    def prefix(self) -> re.Pattern[str]:
        """Matches the complete marker, or a start of it that runs to the end of the text."""
        return re.compile(_prefix_pattern(self._template_steps + self._ahead))


class Hit(NamedTuple):
    """A marker that was found."""

    marker: Marker
    size: int
    fields: dict[str, str]


class Markers:
    """Markers that are looked for together. Where several match, the first wins."""

    def __init__(self, *markers: Marker) -> None:
        self._markers = markers
        # A format can have a hundred markers that start with "<", and the next character rules out most.
        self._starting_with = lru_cache(maxsize=512)(self._filter)

    def _filter(self, start: str) -> list[Marker]:
        return [
            marker
            for marker in self._markers
            if marker.first_char in (start[0], "") and marker.prefix.match(start)
        ]

    @cached_property
    def search(self) -> re.Pattern[str]:
        """Finds each place where a marker may start."""
        return re.compile("|".join(dict.fromkeys(marker.searched for marker in self._markers)) or "(?!)")

    def at(self, text: str, position: int, ended: bool) -> Hit | bool:
        """The marker at `position`. If there is none: True if more text could still complete one."""
        if position == len(text):
            return not ended
        for marker in self._starting_with(text[position : position + 2]):
            if marker.prefix.match(text, position):
                if found := marker.whole.match(text, position):
                    return Hit(marker, found.end() - position, found.groupdict())
                if not ended:
                    return True
        return False
