"""Checks what a hook returned, and converts it to state writes, a model response or a tool result."""

import dataclasses
import inspect
import json
from typing import Any, NamedTuple

from langchain.agents.middleware import ExtendedModelResponse, ModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langgraph.types import Command

from toolwire.hooks.checks import Checks, StrictError
from toolwire.hooks.nodes import output_items
from toolwire.hooks.pending_state import Channels, Writes, as_writes, join_messages
from toolwire.hooks.plan import Hook


class Wrapped(NamedTuple):
    """What a wrapper gave: its answer, and the commands from it and the layers inside it."""

    answer: Any
    commands: tuple[Command[Any], ...] = ()


def read_update(hook: Hook, result: object, checks: Checks) -> tuple[Writes, list[Command[Any]]]:
    """The writes of a before- or after-hook, and its commands that lead somewhere."""
    writes: Writes = []
    moves: list[Command[Any]] = []
    for item in output_items(result):
        if isinstance(item, Command) and item.graph == Command.PARENT:
            moves.append(item)
            continue
        if isinstance(item, Command) and item.goto:
            checks.report(
                hook,
                "returned Command(goto=...), which runs that node beside the next one and not in its place. "
                "Return {'jump_to': ...} and declare it with can_jump_to.",
            )
            moves.append(Command(goto=item.goto))
        update = item.update if isinstance(item, Command) else item
        if (pairs := as_writes(update)) is None:
            _report_type(hook, update, checks, "is ignored", "a dict such as {'messages': [...]}, or None")
        writes += checks.declared(hook, pairs or ())
    return writes, moves


def read_model_result(hook: Hook, result: object, inner: Wrapped | None, checks: Checks) -> Wrapped:
    """What `wrap_model_call` returned. `inner` is what its handler last gave it."""
    commands = inner.commands if inner else ()
    if isinstance(result, ExtendedModelResponse):
        if result.command is not None:
            checks.declared(hook, as_writes(result.command.update) or ())
            commands += (result.command,)
        result = result.model_response
    if isinstance(result, AIMessage):
        result = ModelResponse([result])
    if isinstance(result, ModelResponse):
        return Wrapped(with_listed_result(result), commands)

    wanted = "handler(request), a ModelResponse or an AIMessage"
    if isinstance(result, str):
        _report_type(hook, result, checks, "is taken as the text of the reply", wanted)
        return Wrapped(ModelResponse([AIMessage(result)]), commands)
    return _fall_back(hook, result, inner, checks, wanted)


def with_listed_result(response: ModelResponse[Any]) -> ModelResponse[Any]:
    """LangChain lets `ModelResponse(message)` through, but the wrappers around it expect a list."""
    messages: Any = response.result
    return response if isinstance(messages, list) else dataclasses.replace(response, result=[messages])


def read_tool_result(
    hook: Hook, result: object, inner: Wrapped | None, checks: Checks, request: ToolCallRequest
) -> Wrapped:
    """What `wrap_tool_call` returned. `inner` is what its handler last gave it."""
    call = request.tool_call
    if isinstance(result, dict) and "tool_call_id" in result:
        result = convert_to_messages([result])[0]
    if isinstance(result, ToolMessage) and result.tool_call_id != call["id"]:
        checks.report(
            hook,
            f"answered the call {result.tool_call_id!r}, which leaves {call['id']!r} unanswered. "
            "Set tool_call_id to request.tool_call['id'], or return a string.",
        )
    items = result if isinstance(result, list) else [result]
    if items and all(isinstance(item, ToolMessage | Command) for item in items):
        for item in items:
            if isinstance(item, Command) and item.graph is None:
                checks.declared(hook, as_writes(item.update) or ())
        return Wrapped(result)

    wanted = "handler(request), a ToolMessage, a Command or a string"
    if result is None or inspect.iscoroutine(result):
        return _fall_back(hook, result, inner, checks, wanted)
    if not isinstance(result, str):
        _report_type(hook, result, checks, "answers the call as text", wanted)
    return Wrapped(ToolMessage(_as_text(result), tool_call_id=call["id"], name=call["name"]))


def written_keys(result: object) -> list[str]:
    """The state keys that a wrapper's own result writes."""
    command = result.command if isinstance(result, ExtendedModelResponse) else result
    return [key for key, _ in as_writes(command.update) or ()] if isinstance(command, Command) else []


def as_model_result(wrapped: Wrapped, channels: Channels) -> Any:
    """Merge the commands of all wrappers, because LangChain sees one wrapper and takes one command."""
    if not wrapped.commands:
        return wrapped.answer
    for command in wrapped.commands:
        if command.goto or command.resume or command.graph:
            return ExtendedModelResponse(wrapped.answer, command)  # LangChain raises the error for it
    writes = join_messages([pair for c in wrapped.commands for pair in as_writes(c.update) or ()], channels)
    by_key = dict(writes)
    return ExtendedModelResponse(
        wrapped.answer, Command(update=by_key if len(by_key) == len(writes) else writes)
    )


def _as_text(result: object) -> str:
    if isinstance(result, str):
        return result
    if isinstance(result, BaseMessage):
        return str(result.text)
    return json.dumps(result, ensure_ascii=False, default=str, skipkeys=True)


def _fall_back(hook: Hook, result: object, inner: Wrapped | None, checks: Checks, wanted: str) -> Wrapped:
    if inner is None:
        raise StrictError(f"{hook.label} returned {_type_of(result)} and has no answer. Return {wanted}.")
    _report_type(hook, result, checks, "is replaced by the handler's answer", wanted)
    return inner


def _report_type(hook: Hook, result: object, checks: Checks, effect: str, wanted: str) -> None:
    checks.report(hook, f"returned {_type_of(result)}, which {effect}. Return {wanted}.")


def _type_of(result: object) -> str:
    if inspect.iscoroutine(result):
        result.close()
        return "a coroutine that was never awaited"
    return "None" if result is None else f"a value of type {type(result).__name__}"
