"""A request as prompt text: by the model's own chat template where that handles tools, else by its format."""

import json
import re
from typing import Any

from jinja2 import TemplateError

from toolwire.formats import Format, TextScanner, defuse, detect_format, resolve_format, write_prompt
from toolwire.formats.defusing import defuse_strings, escape_first
from toolwire.formats.prompts import demand_for_a_call, is_forced, offered_tools
from toolwire.formats.writing import dump
from toolwire.models.source import Request
from toolwire.wire.content import text_of

Message = dict[str, Any]

# A turn with a tool, to see what a template makes of it.
_PROBE_TOOL: Message = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe description",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
    },
}
_PROBE_CALL = {"name": "probe_tool", "arguments": '{"key": "probe value"}'}
_PROBE: list[Message] = [
    {"role": "user", "content": "probe question"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "probecall", "type": "function", "function": _PROBE_CALL}],
    },
    {"role": "tool", "tool_call_id": "probecall", "name": "probe_tool", "content": "probe result"},
]


class Prompter:
    """Writes one model's prompts.

    Attributes:
        format: The one that was given, else the one that the template writes, else `hermes`.
    """

    def __init__(self, tokenizer: Any, format: Format | None) -> None:
        self._tokenizer = tokenizer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        written = self._probe()
        self.format = format or detect_format(written, [_PROBE_TOOL]) or resolve_format("hermes")
        scanner = TextScanner(self.format, [_PROBE_TOOL], leaked=True)
        scanner.feed(written)
        scanner.end("stop")
        self._template_handles_tools = any(call.args for call in scanner.calls)

    def write(self, request: Request) -> str:
        messages = [self._plain(message) for message in request.messages]
        if (schema := answer_schema(request)) is not None:
            _add_to_question(messages, f"Answer with just a JSON value that fits this schema: {dump(schema)}")
        if self._template_handles_tools:
            try:
                return self._write_by_template(messages, request)
            except TemplateError:
                pass  # Some refuse an ordinary history: Llama 3's takes only one call a turn.
        return self._render(write_prompt(self.format, messages, request.tools, request.tool_choice))

    def _write_by_template(self, messages: list[Message], request: Request) -> str:
        tools = offered_tools(request.tools or (), request.tool_choice)
        messages = defuse(self.format, messages)
        if tools and is_forced(request.tool_choice):
            _add_to_question(messages, demand_for_a_call(tools))
        return self._render(messages, defuse_strings(self.format, tools) or None)

    def _plain(self, message: Message) -> Message:
        """A message with text for content, and none of this tokenizer's special tokens in it."""
        plain = {**message, "content": text_of(message.get("content") or "")}
        if message["role"] != "system":
            plain["content"] = self._special.sub(lambda token: escape_first(token[0]), plain["content"])
        return plain

    def _render(self, messages: list[Message], tools: list[Any] | None = None, *, reply: bool = True) -> str:
        decoded = [_with_decoded_arguments(message) for message in messages]
        template = self._tokenizer.apply_chat_template
        return str(template(decoded, tools=tools, add_generation_prompt=reply, tokenize=False))

    def _probe(self) -> str:
        """How the template writes a call; empty unless it also shows the tools and the result."""
        try:
            question = self._render(_PROBE[:1], [_PROBE_TOOL])
            call = self._render(_PROBE[:2], [_PROBE_TOOL], reply=False)
            result = self._render(_PROBE, [_PROBE_TOOL])
        except TemplateError:
            return ""
        if "probe description" not in question or "probe result" not in result:
            return ""
        # The prompt may go on to open thinking, whose tag starts as a call's does.
        pairs = enumerate(zip(question, call, strict=False))
        shared = call[: next((at for at, (ours, theirs) in pairs if ours != theirs), len(question))]
        return call[len(re.sub(r"[<\[][^<>\[\]]*\Z", "", shared)) :]


def answer_schema(request: Request) -> dict[str, Any] | None:
    """The schema that `response_format` sets for the answer, if any."""
    wanted = request.options.get("response_format") or {}
    if wanted.get("type") not in ("json_object", "json_schema"):
        return None
    return wanted.get("json_schema", {}).get("schema") or {"type": "object"}


def _add_to_question(messages: list[Message], text: str) -> None:
    if questions := [message for message in messages if message["role"] == "user"]:
        questions[-1]["content"] += "\n\n" + text


def _with_decoded_arguments(message: Message) -> Message:
    """Chat templates take a call's arguments as an object, not as JSON text."""
    if not message.get("tool_calls"):
        return message
    calls = [
        {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}
