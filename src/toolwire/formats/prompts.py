"""A conversation with tools, rewritten as plain turns for a model that only reads and writes text."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from toolwire.core.conversation import (
    Json,
    Media,
    Message,
    Part,
    Request,
    Text,
    Thinking,
    Tool,
    ToolCall,
    text_message,
)
from toolwire.core.errors import UsageError
from toolwire.core.tools import tool_dict
from toolwire.formats.description import Format
from toolwire.formats.grammars import KeyValue
from toolwire.formats.markers import fill, lead
from toolwire.formats.writing import (
    PastCall,
    defuse,
    defuse_strings,
    defuse_text,
    dump,
    write_calls,
    write_tools,
)


def write_prompt(format: Format, request: Request) -> list[Message]:
    """System, user and assistant turns, with the request's tools, calls and results written in them."""
    tools = prompted_tools(request)
    if not format.blocks and (tools or any(message.calls for message in request.messages)):
        raise UsageError(f"The format {format.name!r} has no way to write calls. Try format='hermes'.")
    turns = _Turns(format)
    for is_result, run in groupby(request.messages, lambda message: message.role == "tool"):
        if is_result:
            turns.add_results(list(run))
        else:
            for message in run:
                turns.add(message)
    if tools:
        demand = demand_for_a_call(request.allowed_tools) if request.must_call else ""
        turns.add_instructions(_instructions(format, tools, defuse_text(format, demand)))
    return turns.written


def demand_for_a_call(tools: Sequence[Tool]) -> str:
    """The sentence that asks for a call in the prompt, where `tool_choice` cannot force one."""
    which = tools[0].name if len(tools) == 1 else "at least one of the functions"
    return f"Your next reply has to be a call to {which}."


def prompted_tools(request: Request) -> list[Json]:
    """The tools to list in a prompt. A server's built-in tool, such as web search, is refused."""
    tools = request.allowed_tools
    if others := [tool.name for tool in tools if not tool.is_function]:
        raise UsageError(f"Only function tools can be written into a prompt, so leave {others[0]!r} out.")
    return list(map(tool_dict, tools))


def _instructions(format: Format, tools: list[Json], demand: str) -> str:
    prompt, block = format.prompt, format.blocks[0]
    listed = _in_templates_words(format, tools)
    if listed and (lead(block.open) or lead(block.forms[0].head)) in listed:
        return f"{listed}\n{demand}".rstrip()  # The template itself shows how to call.
    number = 0 if block.forms[0].numbered_throughout else 1
    example = write_calls(format, [PastCall("function_name", {"argument_name": "value"}, "call_id", number)])
    listed = listed or fill(prompt.tools, tools=write_tools(format, tools))
    return f"{listed}\n\n{fill(prompt.calling, example=example)}\n{demand or prompt.advice}"


def _in_templates_words(format: Format, tools: list[Json]) -> str:
    """The list of tools as the model's chat template words it; "" if there is no template."""
    if not format.prompt.template:
        return ""
    from toolwire.formats.templates.turns import tool_instructions  # Jinja loads only when needed.

    return tool_instructions(format.prompt.template, dump(defuse_strings(format, tools)))


class _Turns:
    """The turns so far. Neighbouring user turns are merged, since many chat templates insist on it."""

    def __init__(self, format: Format) -> None:
        self.written: list[Message] = []
        self._format = format
        self._user_turn_indexes: list[int] = []
        self._last_user_text = ""
        self._calls: dict[str, PastCall] = {}
        self._call_count = 0

    def add(self, message: Message) -> None:
        calls = [part for part in message.parts if isinstance(part, ToolCall)]
        others: list[Part] = [part for part in message.parts if not isinstance(part, ToolCall)]
        role = "system" if message.role == "developer" else message.role
        turn = defuse(self._format, replace(message, role=role, parts=others))
        if calls:
            written = text_message(role, write_calls(self._format, self._number_calls(calls)))
            turn = _joined(turn, written, "\n" if self._format.trims else "")
        if role == "user":
            self._last_user_text = _text_of(turn)
            self._add_user_turn(turn)
            self._user_turn_indexes.append(len(self.written) - 1)
        else:
            self.written.append(turn)

    def add_results(self, results: list[Message]) -> None:
        """`results` are in the order of their calls, by which most formats match them."""
        prompt = self._format.prompt
        joined = prompt.separator.join(map(self._write_result, results))
        turn = text_message("user", fill(prompt.results, results=joined, question=self._last_user_text))
        media = [part for result in results for part in result.parts if isinstance(part, Media)]
        self._add_user_turn(replace(turn, parts=[*turn.parts, *media], as_list=bool(media)))

    def add_instructions(self, text: str) -> None:
        place, written = self._format.prompt.place, self.written
        if place != "system" and self._user_turn_indexes:
            index = self._user_turn_indexes[0]
            written[index] = _joined(replace(written[index], parts=[Text(text)]), written[index])
        elif written and written[0].role == "system":
            written[0] = _joined(written[0], text_message("system", text))
        else:
            written.insert(0, text_message("system", text))

    def _add_user_turn(self, turn: Message) -> None:
        if self.written and self.written[-1].role == "user":
            turn = _joined(self.written.pop(), turn)
        self.written.append(turn)

    def _number_calls(self, tool_calls: list[ToolCall]) -> list[PastCall]:
        first = self._call_count if self._format.blocks[0].forms[0].numbered_throughout else 1
        calls = [
            PastCall(call.name, call.args, call.id, number) for number, call in enumerate(tool_calls, first)
        ]
        self._calls = {call.id: call for call in calls}
        self._call_count += len(calls)
        return calls

    def _write_result(self, result: Message) -> str:
        format = self._format
        call = self._calls.get(result.call_id) or PastCall(result.name or "function", {}, result.call_id)
        content = defuse_text(format, _text_of(result))
        if format.prompt.quoting:
            content = (dump if format.prompt.quoting == "json" else KeyValue().spell)(content)
        name, call_id = defuse_text(format, call.name), defuse_text(format, call.id)
        return fill(format.prompt.result, content=content, name=name, id=call_id, index=call.number)


def _text_of(message: Message) -> str:
    return "\n".join(part.text for part in message.parts if isinstance(part, Text))


def _joined(first: Message, second: Message, gap: str = "\n\n") -> Message:
    """One message with the parts of both. Plain texts are joined into one, with `gap` between them."""
    if first.as_list or second.as_list or not all(type(part) in (Text, Thinking) for part in first.parts):
        return replace(first, parts=first.parts + second.parts, as_list=first.as_list or second.as_list)
    thinking = [part for part in first.parts if isinstance(part, Thinking)]
    return replace(first, parts=[*thinking, Text(gap.join(filter(None, (first.text, second.text))))])
