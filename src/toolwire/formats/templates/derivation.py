"""From a chat template to a format: a known family's if one fits, and else one made from the template."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from functools import cached_property, lru_cache
from os import PathLike, fspath
from pathlib import Path
from typing import NamedTuple

from toolwire.core.errors import UsageError
from toolwire.core.events import ReasoningDelta, TextDelta
from toolwire.formats.blocks import ScannedCall
from toolwire.formats.catalog import FAMILIES
from toolwire.formats.description import THINK, Format, Prompt, ThinkingMarkup
from toolwire.formats.grammars import PastCall
from toolwire.formats.markers import has_tag, lead
from toolwire.formats.scanner import TextScanner
from toolwire.formats.templates.blocks import Layout, described_layout, layouts
from toolwire.formats.templates.samples import (
    ANSWER,
    KEYS,
    MARKER,
    NAME,
    NUMBER,
    PARAMETERS,
    THOUGHT,
    TOOLS,
    TWO_STRINGS,
    USER_MESSAGE,
    Arguments,
    Sample,
    Sampler,
    sampler_of_calls,
)
from toolwire.formats.templates.sandbox import RenderingError, render
from toolwire.formats.templates.turns import (
    answer_markers,
    result_markup,
    thinking_of,
    tool_instructions,
    turn_tags,
)
from toolwire.formats.writing import dump, write_calls

# Finding the chat template in a .jinja file, a tokenizer's configuration or a model's folder.

# Where transformers saves a template, the one for tools first.
_IN_A_FOLDER = (
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "tokenizer_config.json",
    "chat_template.json",
)
# A tokenizer's configuration lists its added tokens too, which can run to a few megabytes.
_MOST_BYTES = 32_000_000


def is_on_disk(location: str) -> bool:
    try:
        return Path(location).expanduser().exists()
    except (OSError, RuntimeError):  # A name that is too long for a path, or an unknown user's "~".
        return False


def read_template(location: str | PathLike[str]) -> str:
    path = Path(location).expanduser() if is_on_disk(fspath(location)) else Path(location)
    files = [path / name for name in _IN_A_FOLDER if (path / name).is_file()] if path.is_dir() else [path]
    for file in files:
        text = _read(file)
        if template := (_from_configuration(file, text) if file.suffix.lower() == ".json" else text):
            return template
    raise UsageError(f"There is no chat template in {path}.")


def _read(file: Path) -> str:
    try:
        if not file.is_file() or file.stat().st_size > _MOST_BYTES:
            raise UsageError(
                f"{file} is {'too large for a chat template' if file.is_file() else 'not a file'}."
            )
        content = file.read_bytes()
        return content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read a chat template from {file}: {error}") from error


def _from_configuration(file: Path, text: str) -> str:
    try:
        configuration = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not valid JSON: {error}") from error
    template = configuration.get("chat_template") if isinstance(configuration, dict) else None
    if isinstance(template, list):
        template = {
            str(entry.get("name")): entry.get("template") for entry in template if isinstance(entry, dict)
        }
    if isinstance(template, dict):
        template = template.get("tool_use") or template.get("default")
    if not template and (beside := file.with_name("chat_template.jinja")).is_file():
        return _read(beside)
    return template if isinstance(template, str) else ""


# Testing a format on what the template writes, so that no format is returned which misreads it.

_TYPED: Arguments = {KEYS[0]: "1042", "count": NUMBER, "flag": True, "list": ["Åsa", "李"]}
# Some templates write these arguments ambiguously. A format may then report the call as invalid, but must not
# return other arguments.
_EDGE_CASES: list[Arguments] = [{}, {"map": {"count": 2}}, {KEYS[0]: 'a < b & "c",\n  isn\'t {d}'}]
# `is_safe_when_cut` reads every prefix of a reply up to this length. A call is a few hundred characters.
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
    """Holds the sample replies that one template writes, and tests how well a format reads them."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._whole = [sampler.reply([TWO_STRINGS] * size) for size in (1, 2)]
        self.plain = self._sample([TWO_STRINGS])

    def is_read_without_repair(self, format: Format) -> bool:
        """Whether the format reads the reply with one call, or the reply with two, with no repair.

        Either is enough, because DeepSeek V3's template closes the block only when it holds two calls.
        """
        for sample in self._whole:
            found = [(call.name, call.args, call.repairs) for call in _scan(format, sample).calls]
            if found == [(NAME, TWO_STRINGS, ())] * len(sample.calls):
                return True
        return False

    def with_silent_end(self, format: Format) -> Format:
        """The format, with the markers that end a turn of calls, such as "<|eom_id|>", added as silent."""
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
            content, reasoning = scanned.content.strip(), scanned.reasoning.strip()
            if content not in ("", ANSWER) or reasoning not in ("", THOUGHT, ANSWER):
                fit = Fit.CALLS
        if any(_misreads_a_call(format, sample) for sample in self._edge_cases):
            return Fit.WRONG
        return fit

    def is_safe_when_cut(self, format: Format) -> bool:
        """Whether no truncated reply gives a call with part of its arguments."""
        sample = self._pair or self._sample([_TYPED])
        ends = range(1, min(len(sample.text), _LONGEST_CUT))
        cuts = (sample._replace(text=sample.text[:end]) for end in ends)
        return not any(_misreads_a_call(format, cut, "length") for cut in cuts)

    @cached_property
    def _pair(self) -> Sample | None:
        """A reply with two calls; None if the template takes only one call in a reply."""
        pair = self._sample([_TYPED, TWO_STRINGS])
        return pair if str(NUMBER) in pair.text and KEYS[1] in pair.text else None

    @cached_property
    def _required(self) -> list[Sample]:
        """The replies whose calls a format has to read exactly."""
        others = [self._sample([TWO_STRINGS], ANSWER), self._sample([TWO_STRINGS], thought=THOUGHT)]
        answers = [self._sample([], ANSWER), self._sample([], ANSWER, THOUGHT)]
        written = [sample for sample in others if KEYS[0] in sample.text]
        return [self.plain, self._sample([_TYPED]), *filter(None, [self._pair]), *written, *answers]

    @cached_property
    def _edge_cases(self) -> list[Sample]:
        return [self._sample([arguments]) for arguments in _EDGE_CASES]

    def _sample(self, calls: list[Arguments], content: str = "", thought: str = "") -> Sample:
        sample = self._sampler.reply(calls, content, thought)
        return sample._replace(text=self._sampler.without_end_of_turn(sample.text, thought))


def _misreads_a_call(format: Format, sample: Sample, finish_reason: str = "stop") -> bool:
    """Whether the format finds a valid call that the sample does not make."""
    valid = [call for call in _scan(format, sample, finish_reason).calls if call.args is not None]
    return any(call.name != NAME or call.args not in sample.calls for call in valid)


def _scan(format: Format, sample: Sample, finish_reason: str = "stop") -> _Scanned:
    tail = sample.prompt_tail
    # For empty thinking, some templates write only the opener or only the closer, where a model would write
    # both. The prompt's tail is set so that it supplies the missing tag.
    for span in format.thinking:
        if sample.text.lstrip().startswith(span.closers[0]):
            tail = span.open
        elif tail.rstrip().endswith(span.open) and span.closers[0] not in sample.text:
            tail = span.closers[0]
    scanner = TextScanner(format, {NAME: PARAMETERS}, tail)
    events = scanner.feed(sample.text) + scanner.end(finish_reason)
    content, reasoning = (
        "".join(event.text for event in events if isinstance(event, kind))
        for kind in (TextDelta, ReasoningDelta)
    )
    return _Scanned(scanner.calls, content, reasoning)


_ADVICE = "Name a format instead, or describe one with register_format."


@lru_cache(maxsize=32)
def derive(source: str) -> Format:
    """The first format, known or newly built, that reads the template's sample replies correctly."""
    if not (sampler := sampler_of_calls(source)):
        return _from_instructions(source)
    traits, checker = _TemplateTraits(sampler), Checker(sampler)
    imperfect = []
    for candidate in _candidates(traits, checker):
        format = checker.with_silent_end(traits.added_to(candidate))
        fit = checker.fit(format)
        if fit is Fit.EXACT and checker.is_safe_when_cut(format):
            return format
        # If a known family reads the call as bare JSON and leaves markup over, that markup belongs to the
        # call, so the family is the wrong one.
        if fit is Fit.CALLS and (candidate.name == traits.name or not format.blocks[0].bare):
            imperfect.append(format)
    for format in imperfect:
        if checker.is_safe_when_cut(format):
            return format
    raise UsageError(
        f"The chat template's calls cannot be read back: {checker.plain.text[:200]!r}. {_ADVICE}"
    )


class _TemplateTraits:
    """What a template shows of its model, apart from the calls."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.name = "template-" + hashlib.sha256(sampler.source.encode(errors="replace")).hexdigest()[:8]
        self.thinking = thinking_of(sampler)
        self.before_answer, self.after_answer = answer_markers(sampler, self.thinking)

    @property
    def markers(self) -> set[str]:
        spans = [THINK, *filter(None, [self.thinking])]
        span_markers = (marker for span in spans for marker in (span.open, *span.closers))
        return {*self.before_answer, *self.after_answer, *span_markers}

    def new_format(self, layout: Layout) -> Format:
        [form] = layout.block.forms
        result = result_markup(self.sampler)
        # Tags are escaped in any format. Markers such as "«call»" have to be listed.
        starts = map(lead, (form.head, form.tail, form.grammar.markup, form.grammar.last_marker()))
        reserved = tuple(text for text in starts if len(text) > 2 and not has_tag(text) and "`" not in text)
        prompt = Prompt(result=result) if result else Prompt()
        silent = layout.silent
        return Format(self.name, (layout.block,), (THINK,), prompt, silent, silent, reserved=reserved)

    def added_to(self, format: Format) -> Format:
        """`format` with the template's thinking, silent markers and wording of tools added."""
        source = self.sampler.source
        reserved = tuple(sorted({*format.reserved, *turn_tags(source)}))
        format = replace(format, reserved=reserved, prompt=replace(format.prompt, template=source))
        if format.channels:
            return format
        thinking = self._thinking_for(format)
        return replace(
            format,
            thinking=thinking,
            silent=tuple(dict.fromkeys((*format.silent, *self.before_answer, *self.after_answer))),
            before_calls=tuple(dict.fromkeys((*format.before_calls, *self.before_answer))),
            prompt_opens_thinking=self.sampler.prompt().rstrip().endswith(thinking[0].open),
        )

    def _thinking_for(self, format: Format) -> tuple[ThinkingMarkup, ...]:
        if not (markup := self.thinking):
            return format.thinking
        first = next((span for span in format.thinking if span.open == markup.open), markup)
        return first, *(span for span in format.thinking if span != first)


def _candidates(traits: _TemplateTraits, checker: Checker) -> Iterator[Format]:
    yield from _known_families(checker)
    yield from map(traits.new_format, layouts(traits.sampler, traits.markers))


def _known_families(checker: Checker) -> list[Format]:
    """The families that read the template's call, ordered by how closely they would reproduce it."""
    text = checker.plain.prompt_tail + checker.plain.text
    scores: dict[Format, tuple[bool, ...]] = {}
    for family in FAMILIES:
        for block in family.blocks:
            if "".join(block.open.split()) not in "".join(text.split()):
                continue
            format = replace(family, blocks=tuple(dict.fromkeys((block, *family.blocks))))
            if checker.is_read_without_repair(format):
                number = 0 if block.forms[0].numbered_throughout else 1
                written_calls = write_calls(format, [PastCall(NAME, TWO_STRINGS, "", number)], defused=False)
                is_alike = "".join(written_calls.removesuffix(block.close).split()) in "".join(text.split())
                scores[format] = (bool(block.open), is_alike, format == family, written_calls in text)
    return sorted(scores, key=scores.__getitem__, reverse=True)


def _from_instructions(source: str) -> Format:
    """Derive a format from the example call in the prompt. SmolLM3's template writes no other call."""
    try:
        render(source, messages=[USER_MESSAGE], tools=TOOLS, add_generation_prompt=True)
    except RenderingError as error:
        raise UsageError(f"The chat template cannot be rendered: {error}. {_ADVICE}") from error
    if not (layout := described_layout(tool_instructions(source, dump(TOOLS)))):
        raise UsageError(f"The chat template writes no tool calls. {_ADVICE}")
    traits = _TemplateTraits(Sampler(source))
    format, call = traits.new_format(layout), [PastCall(NAME, TWO_STRINGS)]
    alike = (family for family in FAMILIES if write_calls(family, call) == write_calls(format, call))
    return traits.added_to(next(alike, format))
