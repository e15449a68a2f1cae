"""Checks hooks and what they return, and reports each mistake together with its fix."""

import dataclasses
import inspect
import json
import operator
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from langchain.agents.middleware import ExtendedModelResponse, ModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langgraph.channels import BaseChannel, LastValue
from langgraph.types import Command

from toolwire.core.errors import UsageError
from toolwire.hooks.nodes import output_items
from toolwire.hooks.pending_state import Channels, Writes, as_writes, join_messages
from toolwire.hooks.plan import PHASES, Hook, Plan
from toolwire.middleware.messages import open_calls

_TARGETS = ("end", "model", "tools")


class HookWarning(UserWarning):
    """A hook does something that cannot have the effect its author meant."""


class StrictError(UsageError):
    """What `strict=True` raises instead of a `HookWarning`."""


class Checks:
    """Checks the hooks of one agent loop, when it is built and while it runs."""

    def __init__(self, plan: Plan, *, strict: bool, has_tools: bool, has_output_tools: bool) -> None:
        self._plan = plan
        self._strict = strict
        self._has_tools = has_tools
        # LangChain routes from the last after_model hook itself, and obeys any jump that it finds there.
        routed = plan.hooks["after_model"] if has_tools or has_output_tools else ()
        self.router = routed[-1] if routed else None
        self.channels: Mapping[str, BaseChannel[Any, Any, Any]] = {}  # known once the graph is built

    def report(self, hook: Hook, message: str) -> None:
        self.warn(f"{hook.label} {message}")

    def check_stack(self) -> None:
        """Report what can be known before anything runs."""
        for hooks in self._plan.hooks.values():
            for hook in hooks:
                if inspect.iscoroutinefunction(hook.sync):
                    self.report(hook, f"is `async def`, so nothing awaits it. Name it a{hook.kind}.")
                if hook.kind in PHASES:
                    self._check_declared_jumps(hook)

    def check_message_reducer(self) -> None:
        channel = self.channels["messages"]
        fix = "Declare it as Annotated[list, add_messages], or leave it out of your state."
        if isinstance(channel, LastValue):
            raise UsageError(f"'messages' has no reducer, so each reply would replace the history. {fix}")
        if getattr(channel, "operator", None) in (operator.add, operator.iadd):
            self.warn(f"'messages' can only grow, but middleware replaces and removes messages by id. {fix}")

    def possible_jumps(self, hook: Hook) -> list[str]:
        return [target for target in hook.declared_jumps if not self._obstacle(hook, target)]

    def allows_jump(self, hook: Hook, target: object, state: Mapping[str, Any]) -> bool:
        """Whether a jump that a hook has returned takes place."""
        if obstacle := self._obstacle(hook, target):
            self.report(hook, f"jumped to {target!r}, which is ignored: {obstacle}")
            return False
        if target not in hook.declared_jumps:
            effect = "works only while it is listed first" if hook is self.router else "is ignored"
            self.report(
                hook,
                f"jumped to {target!r} without declaring it, which {effect}. "
                f"Add can_jump_to=[{target!r}] to its decorator, or to @hook_config on the method.",
            )
            if hook is not self.router:
                return False
        if target == "tools" and not open_calls(state["messages"]):
            self.report(
                hook,
                "jumped to 'tools' with no call to run, which is ignored. "
                "Return an AIMessage with tool_calls under 'messages' together with the jump.",
            )
            return False
        if target == "end" and hook.kind == "after_agent":
            self.report(hook, "jumped to 'end', which starts the after_agent hooks again. Remove the jump.")
        return True

    def declared(self, hook: Hook, writes: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
        """The writes whose keys a state schema declares. The others are reported and dropped."""
        kept = []
        for key, value in writes:
            if key in self.channels:
                kept.append((key, value))
            else:
                self.report(
                    hook,
                    f"returned the key {key!r}, which no state schema declares, so it is dropped. "
                    "Add it to the middleware's state_schema.",
                )
        return kept

    def warn(self, message: str, *, is_unsafe: bool = False) -> None:
        """`is_unsafe` says that a call could run without its approval, which is always an error."""
        if self._strict or is_unsafe:
            raise StrictError(message)
        warnings.warn(message, HookWarning, stacklevel=_first_outside_frame())

    def _check_declared_jumps(self, hook: Hook) -> None:
        for target in hook.declared_jumps:
            if obstacle := self._obstacle(hook, target):
                self.report(hook, f"declares a jump to {target!r}, which cannot happen: {obstacle}")
            elif target == "tools" and (approval := self._approval_skipped_by(hook)):
                order = f", or list it before {approval}" if hook.kind == "after_model" else ""
                raise UsageError(
                    f"{hook.label} can jump to 'tools', which would skip the pause of {approval}. "
                    f"Return the call from wrap_model_call instead{order}."
                )

    def _obstacle(self, hook: Hook, target: object) -> str | None:
        """Why this jump is impossible, with the fix, or None if it is possible."""
        if target not in _TARGETS:
            return "the targets are 'end', 'model' and 'tools'. Use one of these strings."
        if target == "tools" and not self._has_tools:
            return "the agent has no tools. Give it some, or remove the jump."
        before_model = self._plan.hooks["before_model"]
        if target == "model" and before_model and hook is before_model[0]:
            return "'model' leads to the first before_model hook, which is this one. Return no jump to go on."
        return None

    def _approval_skipped_by(self, hook: Hook) -> str | None:
        """The name of a pausing middleware that a jump from this hook to "tools" would skip."""
        later = self._plan.hooks["after_model"]
        if hook in later:
            later = later[later.index(hook) + 1 :]
        # For HumanInTheLoopMiddleware, the tools node asks about any call that got past its hook.
        return next((other.middleware.name for other in later if other.pauses and not other.approver), None)


def _first_outside_frame() -> int:
    """The `stacklevel` that makes a warning at build time point at the user's line."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith("toolwire.hooks."):
        frame, level = frame.f_back, level + 1
    return level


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

    expected = "handler(request), a ModelResponse or an AIMessage"
    if isinstance(result, str):
        _report_type(hook, result, checks, "is taken as the text of the reply", expected)
        return Wrapped(ModelResponse([AIMessage(result)]), commands)
    return _fall_back(hook, result, inner, checks, expected)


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

    expected = "handler(request), a ToolMessage, a Command or a string"
    if result is None or inspect.iscoroutine(result):
        return _fall_back(hook, result, inner, checks, expected)
    if not isinstance(result, str):
        _report_type(hook, result, checks, "answers the call as text", expected)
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
    writes = join_messages(
        [pair for command in wrapped.commands for pair in as_writes(command.update) or ()], channels
    )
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


def _fall_back(hook: Hook, result: object, inner: Wrapped | None, checks: Checks, expected: str) -> Wrapped:
    """Use the handler's answer in place of a wrapper's unusable result. Raise if there is none."""
    if inner is None:
        raise StrictError(f"{hook.label} returned {_type_of(result)} and has no answer. Return {expected}.")
    _report_type(hook, result, checks, "is replaced by the handler's answer", expected)
    return inner


def _report_type(hook: Hook, result: object, checks: Checks, effect: str, expected: str) -> None:
    checks.report(hook, f"returned {_type_of(result)}, which {effect}. Return {expected}.")


def _type_of(result: object) -> str:
    if inspect.iscoroutine(result):
        result.close()
        return "a coroutine that was never awaited"
    return "None" if result is None else f"a value of type {type(result).__name__}"
