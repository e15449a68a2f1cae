"""A request as prompt text: by the model's own chat template where that handles tools, else by its format."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from toolwire.client.request import wanted_schema
from toolwire.core.conversation import Media, Message, Request, Text, Thinking, ToolCall
from toolwire.core.errors import UsageError
from toolwire.core.protocols.chat import encode_messages
from toolwire.core.providers import Provider
from toolwire.formats import Format, format_from_template
from toolwire.formats.prompts import (
    demand_for_a_call,
    prompted_tools,
    write_prompt,
)
from toolwire.formats.registry import resolve_format
from toolwire.formats.scanner import TextScanner
from toolwire.formats.templates.sandbox import UnsafeTemplateError
from toolwire.formats.writing import defuse, defuse_strings, defuse_text, dump
from toolwire.local.template import PROBE_TOOL, ChatTemplate


class Prompter:
    """Writes one model's prompts.

    Args:
        format: The format that the user asked for.
        guess: The format that the model's name suggests. A fine-tune's template may say otherwise.
    """

    def __init__(self, tokenizer: Any, format: Format | None = None, guess: Format | None = None) -> None:
        derived = None if format else _derived_format(tokenizer)
        self._template = ChatTemplate(tokenizer)
        sample = self._template.sample_call
        if format is None:
            # A name can say more than a template: Qwen2.5-Coder leaves out the tags that its template has.
            knows_more = guess and derived and guess.blocks != derived.blocks and _reads(guess, sample)
            format = (guess if knows_more else derived) or guess or resolve_format("hermes")
        self.format = format
        self._template_writes_calls = _reads(format, sample)
        # SmolLM3's template lists tools and describes their calls, but drops the calls of earlier turns.
        drops_calls = PROBE_TOOL["function"]["name"] not in sample
        describes_calls = drops_calls and self._template.shows_tools and bool(format.prompt.template)
        self._template_lists_tools = self._template_writes_calls or describes_calls
        self._guarded = replace(format, reserved=(*format.reserved, *self._template.markers))

    def write(self, request: Request, provider: Provider) -> str:
        messages = [_as_text(message) for message in request.messages]
        if (schema := wanted_schema(request)) is not None:
            _add_to_question(messages, f"Answer with just a JSON value that fits this schema: {dump(schema)}")
        request = replace(request, messages=messages)
        if self._template_lists_tools:
            with suppress(UsageError):  # A template may fail on a schema that it did not foresee.
                return self._write_by_template(request, provider)
        turns = encode_messages(write_prompt(self._guarded, request), provider)
        return self._template.render(turns, thinking=request.options.get("thinking"))

    def _write_by_template(self, request: Request, provider: Provider) -> str:
        guarded = self._guarded
        tools = defuse_strings(guarded, prompted_tools(request))
        if self._template_writes_calls:
            messages = [defuse(guarded, message) for message in request.messages]
        else:
            messages = write_prompt(guarded, Request(request.messages))
        if request.must_call:
            _add_to_question(messages, defuse_text(guarded, demand_for_a_call(request.allowed_tools)))
        turns = encode_messages(messages, provider)
        return self._template.render(turns, tools, request.options.get("thinking"))


def _derived_format(tokenizer: Any) -> Format | None:
    try:
        return format_from_template(tokenizer.get_chat_template(tools=[PROBE_TOOL]))
    except UnsafeTemplateError:
        raise  # transformers would render it without limits.
    except UsageError:
        return None


def _reads(format: Format, sample_call: str) -> bool:
    scanner = TextScanner(
        format, {PROBE_TOOL["function"]["name"]: PROBE_TOOL["function"]["parameters"]}, leaked=True
    )
    scanner.feed(sample_call)
    scanner.end("stop")
    return any(call.args for call in scanner.calls)


def _as_text(message: Message) -> Message:
    if media := [part.kind for part in message.parts if isinstance(part, Media)]:
        raise UsageError(
            f"The embedded model reads only text, and a message holds a part of type {media[0]}."
        )
    others = [part for part in message.parts if isinstance(part, Thinking | ToolCall)]
    return replace(message, parts=[Text(message.text), *others], as_list=False)


def _add_to_question(messages: list[Message], text: str) -> None:
    if questions := [at for at, message in enumerate(messages) if message.role == "user"]:
        question = messages[questions[-1]]
        messages[questions[-1]] = replace(question, parts=[Text(f"{question.text}\n\n{text}")])
