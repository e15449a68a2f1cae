"""A model's chat template, and what it can take. Templates differ, so each is tried out once."""

import json
import re
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from toolwire.core.conversation import Json
from toolwire.core.errors import UsageError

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
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        if _QUESTION["content"] not in self._try([_QUESTION]):
            raise UsageError(
                f"The chat template of {tokenizer.name_or_path!r} does not take plain text. "
                "Use an instruction-tuned text model."
            )
        self._takes_system = _SYSTEM["content"] in self._try([_SYSTEM, _QUESTION])
        both = self._try([_QUESTION, *_probe_turn(2)], [PROBE_TOOL])
        self.shows_tools = "probe description" in self._try([_QUESTION], [PROBE_TOOL])
        self._takes_parallel_calls = "probe value 0" in both and "probe value 1" in both

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The special tokens, and the tags that mark turns."""
        turns = self._try([*([_SYSTEM] if self._takes_system else []), _QUESTION, _ANSWER, _QUESTION])
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return tuple(dict.fromkeys(text for text in (*special, *_TAG.findall(turns)) if text.strip()))

    @cached_property
    def sample_call(self) -> str:
        """How it writes a call to `PROBE_TOOL`; empty unless it also shows the tools and the result."""
        history = [_QUESTION, *_probe_turn(1)]
        question = self._try(history[:1], [PROBE_TOOL])
        call = self._try(history[:2], [PROBE_TOOL], reply=False)
        if not self.shows_tools or "probe result" not in self._try(history, [PROBE_TOOL]):
            return ""
        pairs = enumerate(zip(question, call, strict=False))
        shared = call[: next((at for at, (ours, theirs) in pairs if ours != theirs), len(question))]
        # The prompt may go on to open thinking, whose tag starts as a call's does.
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
        prompt = self._apply(messages, described or None, reply=True, **_switches(thinking))
        # A template that never speaks of thinking is that of a model that does not think.
        needs_switch = thinking or (thinking is False and "think" in str(self._tokenizer.chat_template))
        if needs_switch and prompt == self._apply(
            messages, described or None, reply=True, **_switches(not thinking)
        ):
            raise UsageError("The model's chat template has no switch for thinking. Leave thinking= out.")
        return prompt

    def _try(self, messages: list[Json], tools: list[Json] | None = None, *, reply: bool = True) -> str:
        try:
            return self._apply(messages, tools, reply=reply)
        except UsageError:
            return ""

    def _apply(self, messages: list[Json], tools: list[Json] | None, *, reply: bool, **switches: Any) -> str:
        decoded = [_with_decoded_arguments(message) for message in messages]
        apply = self._tokenizer.apply_chat_template
        try:
            return str(apply(decoded, tools=tools, add_generation_prompt=reply, tokenize=False, **switches))
        except (TemplateError, TypeError) as error:
            raise UsageError(f"The model's chat template refuses this history: {error}") from error


def _switches(thinking: Any) -> dict[str, Any]:
    """Templates have different names for the switch."""
    if thinking is None:
        return {}
    effort = {"reasoning_effort": thinking} if isinstance(thinking, str) else {}
    return {"enable_thinking": bool(thinking), "thinking": bool(thinking), **effort}


def _probe_turn(size: int) -> list[Json]:
    calls: list[Json] = []
    results = []
    for number in range(size):
        call_id = f"probe000{number}"  # Mistral's templates insist on nine characters.
        function = {"name": "probe_tool", "arguments": json.dumps({"key": f"probe value {number}"})}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, "content": "probe result"})
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


def _without_system_turn(messages: list[Json]) -> list[Json]:
    if not messages or messages[0]["role"] != "system":
        return messages
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [{**system, "role": "user"}, *rest]


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Llama 3's template refuses a second call in a turn, and gpt-oss's leaves it out without a word."""
    turns = []
    waiting: dict[str, Json] = {}
    for message in messages:
        if len(calls := message.get("tool_calls") or ()) > 1:
            for at, call in enumerate(calls):
                rest = {"role": "assistant", "content": ""} if at else message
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
