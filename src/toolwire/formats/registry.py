"""Finding a format by its name or by a model's, and adding one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from os import PathLike
from typing import Any

from toolwire.core.errors import UsageError
from toolwire.core.providers import Provider
from toolwire.core.providers.catalog import closed_maker_at, family_of, plain_name
from toolwire.formats.catalog import AS_WRITTEN, AUTO, FORMATS, LM_STUDIO_BLOCK, VARIANTS
from toolwire.formats.description import THINK, Block, CallForm, Format, Prompt, ThinkingMarkup
from toolwire.formats.grammars import Grammar, JsonArguments, JsonCall, PythonArguments, Tagged
from toolwire.formats.markers import FIELD, lead
from toolwire.formats.templates.derivation import is_on_disk, read_template

# The models whose chat template writes "<think>" itself, so that their text holds only the closing tag.
#
# The evidence is the templates in llama.cpp and the prompts of canitoolcall.

_ALWAYS_THINKS = re.compile(r"deepseek.*r1|qwq|(?<!non-)thinking|minimax-?m2|olmo.*think")
_THINKS_BY_DEFAULT = re.compile(
    r"qwen-?(3[.p-][5-9]\b(?![\d.]*b\b|-bit)|[4-9](?![\d.]*b\b|\d))(?!.*(coder|instruct|[:-](0\.8|2)b\b))"
    r"|glm-?(4[.p-][7-9]|[5-9])\b|kimi-?k(2[.p-][5-9]\b|3)|nemotron-?3\b|nemotron-nano.*v2"
    r"|step(fun)?-?3[.p-][5-9]\b|lfm-?3\b|(?<![a-z])(laguna|ling-?3|spark-?x?2[.p-]5)"
)
_THINKS_ON_REQUEST = re.compile(r"deepseek.*v(3[.p-][1-9]\b|[4-9])|qwen-?3[.p-][5-9]\b")
_NEVER_THINKS = re.compile(
    r"qwen-?3-?coder|qwen-?2|instruct-2507|(?<![a-z])llama-?[234]|gemma-?[23]|kimi-k2-instruct|mixtral"
    r"|(code|dev)stral|smollm-?2"
)
# Fine-tunes that think although their base model does not, such as DeepSeek-R1-Distill-Llama.
_TUNED_TO_THINK = re.compile(r"think|reason|r1|cot|distill|nemotron|hermes|cogito|marco|o1")
_THINKING_OPTIONS = ("thinking", "enable_thinking", "think", "reasoning_effort")


def as_opened_by(model: str, format: Format) -> Format:
    """`format`, marked with whether the model's chat template opens the thinking by default."""
    name = plain_name(model)
    if _ALWAYS_THINKS.search(name):
        return _always_thinking(format)
    return opening(format, True) if _THINKS_BY_DEFAULT.search(name) else format


@lru_cache(maxsize=256)
def _always_thinking(format: Format) -> Format:
    return replace(format, prompt_opens_thinking=True, always_thinks=True)


def never_thinks(model: str) -> bool:
    """Whether the model is known to write no thinking, so that "<think>" in its text is just text."""
    name = plain_name(model)
    return bool(_NEVER_THINKS.search(name)) and not _TUNED_TO_THINK.search(name)


def as_asked(format: Format, options: Mapping[str, Any]) -> Format:
    """`format`, adjusted for a request whose options turn the thinking on or off."""
    model = plain_name(str(options.get("model", "")))
    if not (format.prompt_opens_thinking or _THINKS_ON_REQUEST.search(model)):
        return format
    is_on = None if format.always_thinks else _thinking_setting(options)
    return format if is_on is None else opening(format, is_on)


@lru_cache(maxsize=256)
def opening(format: Format, opens: bool) -> Format:
    """`format` with `prompt_opens_thinking` set to `opens`."""
    return format if format.prompt_opens_thinking == opens else replace(format, prompt_opens_thinking=opens)


def _thinking_setting(fields: Any) -> bool | None:
    """Whether a request's options turn thinking on or off; None if they do not say."""
    if not isinstance(fields, Mapping):
        return None
    for name in ("extra_body", "chat_template_kwargs"):
        if (is_on := _thinking_setting(fields.get(name))) is not None:
            return is_on
    for value in map(fields.get, _THINKING_OPTIONS):
        if value is not None:
            return value not in (False, "none", {"type": "disabled"})
    return None


_BUILT_IN = {format.name: format for format in FORMATS}
_SERVER_BLOCKS = {"lmstudio": LM_STUDIO_BLOCK}
_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json")
_registered: dict[str, tuple[Format, tuple[str, ...]]] = {}


def format_names() -> list[str]:
    """The names of all formats, built in and registered."""
    return [*_BUILT_IN, *_registered]


def resolve_format(format: Format | str | PathLike[str]) -> Format:
    """The format of that name, or of the chat template at that path. A `Format` is returned as it is."""
    if isinstance(format, Format):
        return format
    name = format.strip().lower() if isinstance(format, str) else ""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    if name in _registered:
        return _registered[name][0]
    if isinstance(format, PathLike) or name.endswith(_TEMPLATE_SUFFIXES) or (name and is_on_disk(format)):
        return format_from_template(read_template(format))
    raise UsageError(
        f"There is no format called {format!r}. Use one of {', '.join(format_names())}; the path of a "
        "chat template; or toolwire.format_for(model) if that is a model's name."
    )


def format_from_template(text: str) -> Format:
    """The format in which a model writes calls and thinking, derived from its Jinja chat template.

    The template is rendered in a sandbox, and the format is checked by reading back what it writes.

    Raises:
        UsageError: If the template writes no calls, writes calls that cannot be read back, is not
            valid Jinja, or passes a limit on its size, time or output.
    """
    from toolwire.formats.templates.derivation import derive  # Jinja loads only when needed.

    if not isinstance(text, str):
        raise UsageError(f"format_from_template takes a template's text, not a {type(text).__name__}.")
    return derive(text.removeprefix("\ufeff").replace("\r\n", "\n"))


def format_for(model: str | PathLike[str]) -> Format | None:
    """The text format of a hub id, an Ollama tag, a GGUF file or a folder; None if it is not known."""
    whole = plain_name(str(model))
    for format, fragments in reversed(_registered.values()):
        if any(fragment in whole for fragment in fragments):
            return format
    name = family_of(str(model)).format
    return as_opened_by(str(model), VARIANTS.get(name) or _BUILT_IN[name]) if name else None


def leak_format(model: str, provider: Provider, prompt_tail: str = "") -> Format:
    """The format by which an endpoint's text is read, in case it holds a call or thinking."""
    format = format_for(model)
    if format is None:
        return AS_WRITTEN if closed_maker_at(provider, model) else as_opened_by(model, AUTO)
    if never_thinks(model) and not prompt_tail:
        format = replace(format, thinking=())
    if format.channels or not format.blocks:
        return format
    return _with_other_blocks(format, _SERVER_BLOCKS.get(provider.name))


@lru_cache(maxsize=64)
def _with_other_blocks(format: Format, server_block: Block | None) -> Format:
    """Add other families' call markup, since a fine-tuned model may not write what its name suggests."""
    known_blocks = (*format.blocks, server_block) if server_block else format.blocks
    taken = {block.identity for block in known_blocks}
    foreign = (
        replace(block, forms=tuple(replace(form, foreign=True) for form in block.forms))
        for block in AUTO.blocks
        if block.identity not in taken
    )
    return replace(format, blocks=(*known_blocks, *foreign))


def register_format(
    name: str,
    *,
    call: str,
    argument: str | None = None,
    section: str | None = None,
    result: str | None = None,
    thinking: str | None = None,
    models: Iterable[str] = (),
) -> Format:
    """Add a format, described by templates of the model's own text.

    Args:
        name: What `format=` will take. Registering a name again replaces it.
        call: One call. It holds `{json}`, an object with "name" and "arguments"; or `{python}`, a list
            like `[f(a=1)]`; or `{name}` and `{arguments}`, which are JSON unless `argument` is given.
        argument: One argument whose value is raw text, with `{key}` and `{value}`.
        section: Markup around all the `{calls}` of a reply, if there is any.
        result: A tool's result in the prompt, with `{content}` and perhaps `{name}` and `{id}`.
        thinking: Markup around the `{reasoning}`, if not `<think>`.
        models: Parts of model names, in any letter case, for which `format_for` returns this format.
    """
    name = name.strip().lower()
    if not name or name in _BUILT_IN:
        raise UsageError(f"A format needs a name of its own, and {name!r} is not one.")
    block = _describe_calls(call, argument, section)
    prompt = Prompt()
    if result is not None:
        _split("result", result, "{content}", enclosed=False)
        prompt = replace(prompt, result=result)
    spans = (THINK,)
    if thinking is not None:
        opener, closer = _split("thinking", thinking, "{reasoning}")
        spans = (ThinkingMarkup(opener.strip(), (closer.strip(),)),)
    format = Format(name, (block,), spans, prompt)
    fragments = [models] if isinstance(models, str) else models
    _registered[name] = format, tuple(plain_name(fragment) for fragment in fragments if fragment)
    return format


def _describe_calls(call: str, argument: str | None, section: str | None) -> Block:
    bodies = [body for body in ("{json}", "{python}", "{arguments}") if body in call]
    if len(bodies) != 1 or (argument is not None and bodies != ["{arguments}"]):
        raise UsageError(
            "call= needs exactly one of {json}, {python} and {arguments}, and argument= goes only "
            f"with the last. It is {call!r}."
        )
    [body] = bodies
    head, tail = _split("call", call, body, enclosed=argument is not None)
    names_expected = 1 if body == "{arguments}" else 0
    if not lead(head) or head.count("{name}") != names_expected:
        raise UsageError(
            "call= has to start with a marker, such as <call>, and to have {name} before {arguments} "
            f"and nowhere else. It is {call!r}."
        )
    if argument is not None:
        before, _ = _split("argument", argument, "{value}")
        if before.count("{key}") != 1 or not lead(before) or before.rstrip().endswith("{key}"):
            raise UsageError(
                f"argument= needs {{key}} between markers, before {{value}}. It is {argument!r}."
            )
    if body == "{python}":
        if section is not None:
            raise UsageError("A {python} list holds all the calls of a reply, so leave section= out.")
        return Block(head, (CallForm("{name}", PythonArguments()),), tail, holds="list", separator=", ")
    grammar: Grammar = JsonArguments()
    if body == "{json}":
        grammar = JsonCall()
    elif argument:
        grammar = Tagged(argument)
    if section is not None:
        start, end = _split("section", section, "{calls}")
        return Block(start, (CallForm(head, grammar, tail),), end, holds="all", separator="\n")
    start = head.partition("{name}")[0]
    return Block(start, (CallForm(head[len(start) :], grammar),), tail, separator="\n")


def _split(parameter: str, template: str, field: str, *, enclosed: bool = True) -> tuple[str, str]:
    """The text before and after `field` in a user's template. With `enclosed`, neither may be blank."""
    before, _, after = template.partition(field)
    if template.count(field) != 1 or (enclosed and not (before.strip() and after.strip())):
        where = ", between two markers" if enclosed else ""
        raise UsageError(f"{parameter}= needs {field} once{where}. It is {template!r}.")
    if parameter != "result" and FIELD.search(after):
        raise UsageError(f"{parameter}= can have no field after {field}. It is {template!r}.")
    return before, after
