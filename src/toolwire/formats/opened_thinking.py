"""Whose chat template opens the thinking, so that the model's text holds only its closing tag.

The evidence is the templates in llama.cpp and the prompts of canitoolcall.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from toolwire.core.providers.catalog import plain_name
from toolwire.formats.description import Format

_ALWAYS = re.compile(r"deepseek.*r1|qwq|(?<!non-)thinking|minimax-?m2|olmo.*think")
_UNLESS_OFF = re.compile(
    r"qwen-?(3[.p-][5-9]\b(?![\d.]*b\b|-bit)|[4-9](?![\d.]*b\b|\d))(?!.*(coder|instruct|[:-](0\.8|2)b\b))"
    r"|glm-?(4[.p-][7-9]|[5-9])\b|kimi-?k(2[.p-][5-9]\b|3)|nemotron-?3\b|nemotron-nano.*v2"
    r"|step(fun)?-?3[.p-][5-9]\b|lfm-?3\b|(?<![a-z])(laguna|ling-?3|spark-?x?2[.p-]5)"
)
_ONLY_IF_ON = re.compile(r"deepseek.*v(3[.p-][1-9]\b|[4-9])|qwen-?3[.p-][5-9]\b")
_NEVER = re.compile(
    r"qwen-?3-?coder|qwen-?2|instruct-2507|(?<![a-z])llama-?[234]|gemma-?[23]|kimi-k2-instruct|mixtral"
    r"|(code|dev)stral|smollm-?2"
)
_TUNED_TO_THINK = re.compile(r"think|reason|r1|cot|distill|nemotron|hermes|cogito|marco|o1")
_SWITCHES = ("thinking", "enable_thinking", "think", "reasoning_effort")


@lru_cache(maxsize=256)
def as_opened_by(model: str, format: Format) -> Format:
    """The format of a model, with what its template does when nothing is set."""
    name = plain_name(model)
    if _ALWAYS.search(name):
        return replace(format, prompt_opens_thinking=True, always_thinks=True)
    return opening(format, True) if _UNLESS_OFF.search(name) else format


def never_thinks(model: str) -> bool:
    """Whether the model is known to write no thinking, so that "<think>" in its text is just text."""
    name = plain_name(model)
    return bool(_NEVER.search(name)) and not _TUNED_TO_THINK.search(name)


def as_asked(format: Format, options: Mapping[str, Any]) -> Format:
    """The format for one request, which may turn the thinking on or off."""
    model = plain_name(str(options.get("model", "")))
    if not (format.prompt_opens_thinking or _ONLY_IF_ON.search(model)):
        return format
    is_on = None if format.always_thinks else _switch(options)
    return format if is_on is None else opening(format, is_on)


@lru_cache(maxsize=256)
def opening(format: Format, opens: bool) -> Format:
    return format if format.prompt_opens_thinking == opens else replace(format, prompt_opens_thinking=opens)


def _switch(fields: Any) -> bool | None:
    if not isinstance(fields, Mapping):
        return None
    for name in ("extra_body", "chat_template_kwargs"):
        if (is_on := _switch(fields.get(name))) is not None:
            return is_on
    for value in map(fields.get, _SWITCHES):
        if value is not None:
            return value not in (False, "none", {"type": "disabled"})
    return None
