"""A request as prompt text: by the model's own chat template where that handles tools, else by its format."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from toolwire.client.request import wanted_schema
from toolwire.core.conversation import Json, Media, Message, Request, Text, Thinking, ToolCall
from toolwire.core.errors import UsageError
from toolwire.core.protocols.chat import encode_messages
from toolwire.core.providers import Provider
from toolwire.formats import Format, format_from_template
from toolwire.formats.prompts import demand_for_a_call, prompted_tools, write_prompt
from toolwire.formats.registry import resolve_format
from toolwire.formats.scanner import TextScanner
from toolwire.formats.templates.sandbox import UnsafeTemplateError
from toolwire.formats.writing import defuse, defuse_strings, defuse_text, dump

PROBE_TOOL: Json = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe description",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}
_SYSTEM = {"role": "system", "content": "probe rules"}
_QUESTION = {"role": "user", "content": "probe question"}
_ANSWER = {"role": "assistant", "content": "probe answer"}
_TAG = re.compile(r"</?[^\s<>]+>|\[/?[A-Z_]+\]")
_STARTED_TAG = re.compile(r"[<\[][^<>\[\]]*\Z")


class ChatTemplate:
    """A model's chat template. Templates differ in what they take, so each is probed once."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        if _QUESTION["content"] not in self._render_or_empty([_QUESTION]):
            raise UsageError(
                f"The chat template of {tokenizer.name_or_path!r} does not take plain text. "
                "Use an instruction-tuned text model."
            )
        self._takes_system = _SYSTEM["content"] in self._render_or_empty([_SYSTEM, _QUESTION])
        both = self._render_or_empty([_QUESTION, *_probe_turn(2)], [PROBE_TOOL])
        self.shows_tools = "probe description" in self._render_or_empty([_QUESTION], [PROBE_TOOL])
        self._takes_parallel_calls = "probe value 0" in both and "probe value 1" in both

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The special tokens, and the tags that mark turns."""
        system = [_SYSTEM] if self._takes_system else []
        turns = self._render_or_empty([*system, _QUESTION, _ANSWER, _QUESTION])
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return tuple(dict.fromkeys(text for text in (*special, *_TAG.findall(turns)) if text.strip()))

    @cached_property
    def sample_call(self) -> str:
        """The template's text for a call to `PROBE_TOOL`; "" unless it also shows tools and results."""
        history = [_QUESTION, *_probe_turn(1)]
        question = self._render_or_empty(history[:1], [PROBE_TOOL])
        call = self._render_or_empty(history[:2], [PROBE_TOOL], reply=False)
        if not self.shows_tools or "probe result" not in self._render_or_empty(history, [PROBE_TOOL]):
            return ""
        pairs = enumerate(zip(question, call, strict=False))
        shared = call[: next((index for index, (ours, theirs) in pairs if ours != theirs), len(question))]
        # The common start may end inside a tag: "<t" is shared by the prompt's "<think>" and the call's
        # "<tool_call>". That piece belongs to the call.
        return call[len(_STARTED_TAG.sub("", shared)) :]

    def render(self, messages: list[Json], tools: list[Json] | None = None, thinking: Any = None) -> str:
        """The prompt for the next reply. Raises `UsageError` if the template refuses the history."""
        if not self._takes_system:
            messages = _without_system_turn(messages)
        if not self._takes_parallel_calls:
            messages = _one_call_a_turn(messages)
        # Some templates fail on a tool that has no description.
        described = [
            {**tool, "function": {**tool["function"], "description": tool["function"].get("description", "")}}
            for tool in tools or ()
        ]
        prompt = self._apply(messages, described or None, reply=True, **_thinking_variables(thinking))
        # A template that never mentions thinking belongs to a model that does not think, so False needs no
        # switch.
        needs_switch = thinking or (thinking is False and "think" in str(self._tokenizer.chat_template))
        if needs_switch and prompt == self._apply(
            messages, described or None, reply=True, **_thinking_variables(not thinking)
        ):
            raise UsageError("The model's chat template has no switch for thinking. Leave thinking= out.")
        return prompt

    def _render_or_empty(
        self, messages: list[Json], tools: list[Json] | None = None, *, reply: bool = True
    ) -> str:
        try:
            return self._apply(messages, tools, reply=reply)
        except UsageError:
            return ""

    def _apply(self, messages: list[Json], tools: list[Json] | None, *, reply: bool, **variables: Any) -> str:
        decoded = [_with_decoded_arguments(message) for message in messages]
        apply = self._tokenizer.apply_chat_template
        try:
            return str(apply(decoded, tools=tools, add_generation_prompt=reply, tokenize=False, **variables))
        except (TemplateError, TypeError) as error:
            raise UsageError(f"The model's chat template refuses this history: {error}") from error


def _thinking_variables(thinking: Any) -> dict[str, Any]:
    """The template variables for `thinking`, under each name that templates use for it."""
    if thinking is None:
        return {}
    effort = {"reasoning_effort": thinking} if isinstance(thinking, str) else {}
    return {"enable_thinking": bool(thinking), "thinking": bool(thinking), **effort}


def _probe_turn(size: int) -> list[Json]:
    """An assistant's turn with `size` calls to `PROBE_TOOL`, followed by their results."""
    calls: list[Json] = []
    results = []
    for number in range(size):
        call_id = f"probe000{number}"  # Mistral's templates insist on nine characters.
        function = {"name": "probe_tool", "arguments": json.dumps({"key": f"probe value {number}"})}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, "content": "probe result"})
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _without_system_turn(messages: list[Json]) -> list[Json]:
    """The messages with the system prompt moved into the first user turn."""
    if not messages or messages[0]["role"] != "system":
        return messages
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [{**system, "role": "user"}, *rest]


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Split a turn with several calls into one turn for each call, followed by its result.

    Llama 3's template refuses a second call in a turn, and gpt-oss's silently drops it.
    """
    turns = []
    waiting: dict[str, Json] = {}
    for message in messages:
        if len(calls := message.get("tool_calls") or ()) > 1:
            for index, call in enumerate(calls):
                rest = {"role": "assistant", "content": ""} if index else message
                waiting[call["id"]] = {**rest, "tool_calls": [call]}
            continue
        if turn := waiting.pop(message.get("tool_call_id", ""), None):
            turns.append(turn)
        turns.append(message)
    return turns


def _with_decoded_arguments(message: Json) -> Json:
    """Chat templates take a call's arguments as an object, not as JSON text."""
    if not message.get("tool_calls"):
        return message
    calls = [
        {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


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
            # The name can tell more than the template: Qwen2.5-Coder omits the tags that its template writes.
            guess_is_better = (
                guess and derived and guess.blocks != derived.blocks and _reads_sample_call(guess, sample)
            )
            format = derived if derived and not guess_is_better else guess
            if format is None:
                format = resolve_format("hermes")
        self.format = format
        self._template_writes_calls = _reads_sample_call(format, sample)
        # SmolLM3's template lists tools and describes their calls, but drops the calls of earlier turns.
        drops_calls = PROBE_TOOL["function"]["name"] not in sample
        describes_calls = drops_calls and self._template.shows_tools and bool(format.prompt.template)
        self._template_lists_tools = self._template_writes_calls or describes_calls
        self._format_for_escaping = replace(format, reserved=(*format.reserved, *self._template.markers))

    def write(self, request: Request, provider: Provider) -> str:
        messages = [_as_text(message) for message in request.messages]
        if (schema := wanted_schema(request)) is not None:
            _add_to_question(messages, f"Answer with just a JSON value that fits this schema: {dump(schema)}")
        request = replace(request, messages=messages)
        if self._template_lists_tools:
            with suppress(UsageError):  # A template may fail on a schema that it did not foresee.
                return self._write_by_template(request, provider)
        turns = encode_messages(write_prompt(self._format_for_escaping, request), provider)
        return self._template.render(turns, thinking=request.options.get("thinking"))

    def _write_by_template(self, request: Request, provider: Provider) -> str:
        format = self._format_for_escaping
        tools = defuse_strings(format, prompted_tools(request))
        if self._template_writes_calls:
            messages = [defuse(format, message) for message in request.messages]
        else:
            messages = write_prompt(format, Request(request.messages))
        if request.must_call:
            _add_to_question(messages, defuse_text(format, demand_for_a_call(request.allowed_tools)))
        turns = encode_messages(messages, provider)
        return self._template.render(turns, tools, request.options.get("thinking"))


def _derived_format(tokenizer: Any) -> Format | None:
    try:
        return format_from_template(tokenizer.get_chat_template(tools=[PROBE_TOOL]))
    except UnsafeTemplateError:
        raise  # transformers would render it without limits.
    except UsageError:
        return None


def _reads_sample_call(format: Format, sample_call: str) -> bool:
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
    """Append `text` to the last user message, in place."""
    if questions := [index for index, message in enumerate(messages) if message.role == "user"]:
        question = messages[questions[-1]]
        messages[questions[-1]] = replace(question, parts=[Text(f"{question.text}\n\n{text}")])
