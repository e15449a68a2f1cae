"""A conversation with tools, rewritten as plain turns for a model that only reads and writes text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from toolwire.errors import UsageError
from toolwire.formats.defusing import ChatDict, defuse, defuse_content, defuse_strings, defuse_text
from toolwire.formats.description import Format
from toolwire.formats.grammars import KeyValue
from toolwire.formats.markers import fill, lead
from toolwire.formats.registry import resolve_format
from toolwire.formats.writing import PastCall, Schema, dump, write_calls, write_tools

ToolChoice = str | Mapping[str, Any] | None


def write_prompt(
    format: Format | str,
    messages: Iterable[Mapping[str, Any]],
    tools: Sequence[Schema] | None,
    tool_choice: ToolChoice = None,
) -> list[ChatDict]:
    """OpenAI messages as system, user and assistant turns, with tools, calls and results written in them."""
    format = resolve_format(format)
    messages = list(messages)
    offered = offered_tools(tools or (), tool_choice)
    require_functions(offered)
    if not format.blocks and (offered or any(message.get("tool_calls") for message in messages)):
        raise UsageError(f"The format {format.name!r} has no way to write calls. Try format='hermes'.")
    turns = _Turns(format)
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            turns.add_results(list(run))
        else:
            for message in run:
                turns.add(message)
    if offered:
        turns.add_instructions(_instructions(format, offered, is_forced(tool_choice)))
    return turns.written


def is_forced(tool_choice: ToolChoice) -> bool:
    """Whether the model has to call a tool."""
    return tool_choice not in (None, "auto", "none")


def offered_tools(tools: Sequence[Schema], tool_choice: ToolChoice) -> list[Schema]:
    """The tools that `tool_choice` leaves to the model."""
    if not isinstance(tool_choice, Mapping):
        return [] if tool_choice == "none" else list(tools)
    name = tool_choice["function"]["name"]
    if chosen := [tool for tool in tools if tool_name(tool) == name]:
        return chosen
    raise UsageError(f"tool_choice names {name!r}, which is not one of the bound tools.")


def demand_for_a_call(tools: Sequence[Schema]) -> str:
    """The sentence that stands for a forced `tool_choice`."""
    which = tool_name(tools[0]) if len(tools) == 1 else "at least one of the functions"
    return f"Your next reply has to be a call to {which}."


def require_functions(tools: Sequence[Schema]) -> None:
    """Refuse a provider's built-in tools, which no prompt can stand in for."""
    if others := [tool_name(tool) for tool in tools if "function" not in tool]:
        raise UsageError(f"Only function tools can be written into a prompt, so leave {others[0]!r} out.")


def tool_name(tool: Schema) -> str:
    return str(tool["function"]["name"] if "function" in tool else tool.get("type"))


def _instructions(format: Format, tools: Sequence[Schema], forced: bool) -> str:
    prompt, block = format.prompt, format.blocks[0]
    demand = defuse_text(format, demand_for_a_call(tools)) if forced else ""
    listed = _in_templates_words(format, tools)
    if listed and (lead(block.open) or lead(block.forms[0].head)) in listed:
        return f"{listed}\n{demand}".rstrip()  # The template itself shows how to call.
    number = 0 if block.forms[0].numbered_throughout else 1
    example = write_calls(format, [PastCall("function_name", {"argument_name": "value"}, "call_id", number)])
    listed = listed or fill(prompt.tools, tools=write_tools(format, tools))
    return f"{listed}\n\n{fill(prompt.calling, example=example)}\n{demand or prompt.advice}"


def _in_templates_words(format: Format, tools: Sequence[Schema]) -> str:
    if not format.prompt.template:
        return ""
    from toolwire.formats.templates.wording import tool_instructions  # Jinja loads only when needed.

    return tool_instructions(format.prompt.template, dump(defuse_strings(format, tools)))


class _Turns:
    """The turns so far. Neighbours of one role are merged, since many chat templates insist on it."""

    def __init__(self, format: Format) -> None:
        self.written: list[ChatDict] = []
        self._format = format
        self._questions: list[ChatDict] = []
        self._question = ""
        self._calls: dict[str, PastCall] = {}
        self._call_count = 0

    def add(self, message: Mapping[str, Any]) -> None:
        [turn] = defuse(self._format, [{key: value for key, value in message.items() if key != "tool_calls"}])
        turn["role"] = "system" if turn["role"] == "developer" else turn["role"]
        turn["content"] = turn.get("content") or ""
        if message.get("tool_calls"):
            calls = write_calls(self._format, self._remember(message["tool_calls"]))
            turn["content"] = _join(turn["content"], calls, "\n" if self._format.trims else "")
        if turn["role"] == "user":
            self._question = _text_of(turn["content"])
            self._questions.append(self._add_user_turn(turn))
        else:
            self.written.append(turn)

    def add_results(self, results: list[Mapping[str, Any]]) -> None:
        # Most formats match results to calls by their order alone.
        order = {call_id: position for position, call_id in enumerate(self._calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id", ""), len(order)))
        prompt = self._format.prompt
        joined = prompt.separator.join(map(self._write_result, results))
        text = fill(prompt.results, results=joined, question=self._question)
        media = [part for result in results for part in _parts(result.get("content")) if "text" not in part]
        self._add_user_turn({"role": "user", "content": _join(text, media)})

    def add_instructions(self, text: str) -> None:
        place = self._format.prompt.place
        if place != "system" and self._questions:
            turn = self._questions[0 if place == "first user" else -1]
            turn["content"] = _join(text, turn["content"])
        elif self.written and self.written[0]["role"] == "system":
            self.written[0]["content"] = _join(self.written[0]["content"], text)
        else:
            self.written.insert(0, {"role": "system", "content": text})

    def _add_user_turn(self, turn: ChatDict) -> ChatDict:
        if self.written and self.written[-1]["role"] == "user":
            self.written[-1]["content"] = _join(self.written[-1]["content"], turn["content"])
        else:
            self.written.append(turn)
        return self.written[-1]

    def _remember(self, tool_calls: Sequence[Mapping[str, Any]]) -> list[PastCall]:
        first = self._call_count if self._format.blocks[0].forms[0].numbered_throughout else 1
        calls = []
        for number, call in enumerate(tool_calls, first):
            function = call["function"]
            calls.append(
                PastCall(function["name"], json.loads(function["arguments"] or "{}"), call["id"], number)
            )
        self._calls = {call.id: call for call in calls}
        self._call_count += len(calls)
        return calls

    def _write_result(self, result: Mapping[str, Any]) -> str:
        format, call_id = self._format, result.get("tool_call_id", "")
        call = self._calls.get(call_id) or PastCall(result.get("name") or "function", {}, call_id)
        content = defuse_content(format, _text_of(result.get("content")))
        if format.prompt.quoting:
            content = (dump if format.prompt.quoting == "json" else KeyValue().spell)(content)
        name, call_id = defuse_text(format, call.name), defuse_text(format, call.id)
        return fill(format.prompt.result, content=content, name=name, id=call_id, index=call.number)


def _parts(content: Any) -> list[Any]:
    parts = content if isinstance(content, list) else [content] if content else []
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _text_of(content: Any) -> str:
    return "\n".join(part["text"] for part in _parts(content) if "text" in part)


def _join(first: Any, second: Any, gap: str = "\n\n") -> Any:
    if not (first and second):
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + gap + second
    return _parts(first) + _parts(second)
