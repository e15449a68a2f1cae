"""From a chat template to a format: a known family's if one fits, and else one made from the template."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from toolwire.core.errors import UsageError
from toolwire.formats.catalog import FAMILIES
from toolwire.formats.description import THINK, Format, Prompt, Thinking
from toolwire.formats.grammars import PastCall
from toolwire.formats.markers import has_tag, lead
from toolwire.formats.templates.blocks import Layout, described_layout, layouts
from toolwire.formats.templates.checking import Checker, Fit
from toolwire.formats.templates.samples import ASKED, NAME, TOOLS, TWO_STRINGS, Sampler, sampler_of_calls
from toolwire.formats.templates.sandbox import RenderingError, render
from toolwire.formats.templates.turns import (
    answer_markers,
    result_markup,
    thinking_of,
    tool_instructions,
    turn_tags,
)
from toolwire.formats.writing import dump, write_calls

_ADVICE = "Name a format instead, or describe one with register_format."


@lru_cache(maxsize=32)
def derive(source: str) -> Format:
    if not (sampler := sampler_of_calls(source)):
        return _from_instructions(source)
    habits, checker = _Habits(sampler), Checker(sampler)
    imperfect = []
    for candidate in _candidates(habits, checker):
        format = checker.with_silent_end(habits.added_to(candidate))
        fit = checker.fit(format)
        if fit is Fit.EXACT and checker.is_safe_when_cut(format):
            return format
        # Markup that is left over beside a known family's bare call is really the call's own.
        if fit is Fit.CALLS and (candidate.name == habits.name or not format.blocks[0].bare):
            imperfect.append(format)
    for format in imperfect:
        if checker.is_safe_when_cut(format):
            return format
    raise UsageError(
        f"The chat template's calls cannot be read back: {checker.plain.text[:200]!r}. {_ADVICE}"
    )


class _Habits:
    """What a template shows of its model, apart from the calls."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.name = "template-" + hashlib.sha256(sampler.source.encode(errors="replace")).hexdigest()[:8]
        self.thinking = thinking_of(sampler)
        self.before_answer, self.after_answer = answer_markers(sampler, self.thinking)

    @property
    def markers(self) -> set[str]:
        spans = [THINK, *filter(None, [self.thinking])]
        own = (marker for span in spans for marker in (span.open, *span.closers))
        return {*self.before_answer, *self.after_answer, *own}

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

    def _thinking_for(self, format: Format) -> tuple[Thinking, ...]:
        if not (own := self.thinking):
            return format.thinking
        first = next((span for span in format.thinking if span.open == own.open), own)
        return first, *(span for span in format.thinking if span != first)


def _candidates(habits: _Habits, checker: Checker) -> Iterator[Format]:
    yield from _known_families(checker)
    yield from map(habits.new_format, layouts(habits.sampler, habits.markers))


def _known_families(checker: Checker) -> list[Format]:
    """The families that read the template's call, the one that would write it most alike first."""
    text = checker.plain.prompt_tail + checker.plain.text
    scores: dict[Format, tuple[bool, ...]] = {}
    for family in FAMILIES:
        for block in family.blocks:
            if "".join(block.open.split()) not in "".join(text.split()):
                continue
            format = replace(family, blocks=tuple(dict.fromkeys((block, *family.blocks))))
            if checker.is_read_without_repair(format):
                number = 0 if block.forms[0].numbered_throughout else 1
                own = write_calls(format, [PastCall(NAME, TWO_STRINGS, "", number)], defused=False)
                is_alike = "".join(own.removesuffix(block.close).split()) in "".join(text.split())
                scores[format] = (bool(block.open), is_alike, format == family, own in text)
    return sorted(scores, key=scores.__getitem__, reverse=True)


def _from_instructions(source: str) -> Format:
    """SmolLM3's template never writes a call, but its prompt shows the model one."""
    try:
        render(source, messages=[ASKED], tools=TOOLS, add_generation_prompt=True)
    except RenderingError as error:
        raise UsageError(f"The chat template cannot be rendered: {error}. {_ADVICE}") from error
    if not (layout := described_layout(tool_instructions(source, dump(TOOLS)))):
        raise UsageError(f"The chat template writes no tool calls. {_ADVICE}")
    habits = _Habits(Sampler(source))
    format, call = habits.new_format(layout), [PastCall(NAME, TWO_STRINGS)]
    alike = (family for family in FAMILIES if write_calls(family, call) == write_calls(format, call))
    return habits.added_to(next(alike, format))
