"""Testing a format on what the template writes, so that no format is returned which misreads it."""

from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from toolwire.core.events import ReasoningDelta, TextDelta
from toolwire.formats.calls import ScannedCall
from toolwire.formats.description import Format
from toolwire.formats.scanner import TextScanner
from toolwire.formats.templates.samples import (
    ANSWER,
    KEYS,
    MARKER,
    NAME,
    NUMBER,
    PARAMETERS,
    THOUGHT,
    TWO_STRINGS,
    Arguments,
    Sample,
    Sampler,
)

_TYPED: Arguments = {KEYS[0]: "1042", "count": NUMBER, "flag": True, "list": ["Åsa", "李"]}
# Some templates write these carelessly. A format may then refuse the call, but must not change it.
_AWKWARD: list[Arguments] = [{}, {"map": {"count": 2}}, {KEYS[0]: 'a < b & "c",\n  isn\'t {d}'}]
# A call is a few hundred characters, and each of its prefixes is read.
_LONGEST_CUT = 1_500


class Fit(IntEnum):
    """How well a format reads a template's replies."""

    WRONG = 0
    # The calls are right, but some of the markup comes out as content.
    CALLS = 1
    EXACT = 2


class _Scanned(NamedTuple):
    calls: list[ScannedCall]
    content: str
    reasoning: str


class Checker:
    """The replies that one template writes, and how a format does on them."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._whole = [sampler.reply([TWO_STRINGS] * size) for size in (1, 2)]
        self.plain = self._sample([TWO_STRINGS])

    def is_read_without_repair(self, format: Format) -> bool:
        """Of a reply with one call or one with two: DeepSeek V3's template closes only the second."""
        for sample in self._whole:
            found = [(call.name, call.args, call.repairs) for call in _scan(format, sample).calls]
            if found == [(NAME, TWO_STRINGS, ())] * len(sample.calls):
                return True
        return False

    def with_silent_end(self, format: Format) -> Format:
        """The format, taught the markers that end a turn with calls, such as "<|eom_id|>"."""
        rest = _scan(format, self.plain).content.strip()
        if rest and self.plain.text.rstrip().endswith(rest):
            return replace(format, silent=tuple(dict.fromkeys((*format.silent, *MARKER.findall(rest)))))
        return format

    def fit(self, format: Format) -> Fit:
        fit = Fit.EXACT
        for sample in self._required:
            scanned = _scan(format, sample)
            if [(call.name, call.args) for call in scanned.calls] != [(NAME, args) for args in sample.calls]:
                return Fit.WRONG
            # Cohere's templates write the text before a call as reasoning.
            if scanned.content.strip() not in ("", ANSWER) or scanned.reasoning.strip() not in (
                "",
                THOUGHT,
                ANSWER,
            ):
                fit = Fit.CALLS
        if any(_gives_other_call(format, sample) for sample in self._awkward):
            return Fit.WRONG
        return fit

    def is_safe_when_cut(self, format: Format) -> bool:
        """Whether no truncated reply gives a call with part of its arguments."""
        sample = self._pair or self._sample([_TYPED])
        ends = range(1, min(len(sample.text), _LONGEST_CUT))
        cuts = (sample._replace(text=sample.text[:end]) for end in ends)
        return not any(_gives_other_call(format, cut, "length") for cut in cuts)

    @cached_property
    def _pair(self) -> Sample | None:
        """None if the template takes only one call in a reply."""
        pair = self._sample([_TYPED, TWO_STRINGS])
        return pair if str(NUMBER) in pair.text and KEYS[1] in pair.text else None

    @cached_property
    def _required(self) -> list[Sample]:
        others = [self._sample([TWO_STRINGS], ANSWER), self._sample([TWO_STRINGS], thought=THOUGHT)]
        answers = [self._sample([], ANSWER), self._sample([], ANSWER, THOUGHT)]
        written = [sample for sample in others if KEYS[0] in sample.text]
        return [self.plain, self._sample([_TYPED]), *filter(None, [self._pair]), *written, *answers]

    @cached_property
    def _awkward(self) -> list[Sample]:
        return [self._sample([arguments]) for arguments in _AWKWARD]

    def _sample(self, calls: list[Arguments], content: str = "", thought: str = "") -> Sample:
        sample = self._sampler.reply(calls, content, thought)
        return sample._replace(text=self._sampler.without_end_of_turn(sample.text, thought))


def _gives_other_call(format: Format, sample: Sample, finish_reason: str = "stop") -> bool:
    valid = [call for call in _scan(format, sample, finish_reason).calls if call.args is not None]
    return any(call.name != NAME or call.args not in sample.calls for call in valid)


def _scan(format: Format, sample: Sample, finish_reason: str = "stop") -> _Scanned:
    tail = sample.prompt_tail
    # Templates leave out one half of thinking that is empty, where a model would write both.
    for span in format.thinking:
        if sample.text.lstrip().startswith(span.closers[0]):
            tail = span.open
        elif tail.rstrip().endswith(span.open) and span.closers[0] not in sample.text:
            tail = span.closers[0]
    scanner = TextScanner(format, {NAME: PARAMETERS}, tail)
    events = scanner.feed(sample.text) + scanner.end(finish_reason)
    content, reasoning = (
        "".join(e.text for e in events if isinstance(e, kind)) for kind in (TextDelta, ReasoningDelta)
    )
    return _Scanned(scanner.calls, content, reasoning)
