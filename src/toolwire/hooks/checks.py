"""Mistakes in hooks that LangChain lets through, each reported with its fix."""

import inspect
import operator
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from langgraph.channels import BaseChannel, LastValue

from toolwire.errors import UsageError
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

    def report(self, hook: Hook, problem: str) -> None:
        self.warn(f"{hook.label} {problem}")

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
        if target not in _TARGETS:
            return "the targets are 'end', 'model' and 'tools'. Use one of these strings."
        if target == "tools" and not self._has_tools:
            return "the agent has no tools. Give it some, or remove the jump."
        if target == "model" and (hook,) == self._plan.hooks["before_model"][:1]:
            return "'model' leads to the first before_model hook, which is this one. Return no jump to go on."
        return None

    def _approval_skipped_by(self, hook: Hook) -> str | None:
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
