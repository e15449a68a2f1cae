"""Adds the approval middleware, and checks that it would pause on the calls that a thread waits for."""

from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import BaseMessage
from langgraph.types import Interrupt

from toolwire.cli.approval import allowed_decisions, is_per_call, waiting_calls
from toolwire.errors import UsageError
from toolwire.middleware.messages import last_reply


def with_approval(
    middleware: list[Any], approve: list[str], messages: list[BaseMessage], pauses: list[Interrupt]
) -> list[Any]:
    """The middleware, with approval for the tools in `approve` and for the calls that are paused."""
    waiting = [call["name"] for call in waiting_calls(pauses)]
    if _approvers(middleware):
        if approve:
            raise UsageError(
                "Your middleware asks for approval already: name the tools there, not in --approve."
            )
    elif watched := [*approve, *waiting]:
        mode: Any = "per_call" if any(map(is_per_call, pauses)) else "batched"
        # First in the list, it is the last to see a reply, so a person approves what will really run.
        middleware = [
            HumanInTheLoopMiddleware(dict.fromkeys(watched, True), interrupt_mode=mode),
            *middleware,
        ]

    reply, _ = last_reply(messages)
    called = {call["name"] for call in reply.tool_calls} if reply else set()
    for pause in pauses:
        # On a resume the middleware runs again. If it no longer asked about a rejected call, that would run.
        if waiting_calls([pause]) and not any(
            _would_pause_the_same(own, pause, called) for own in _approvers(middleware)
        ):
            raise UsageError(
                f"This thread waits for a decision on {waiting}, but these options would apply "
                "the decision to other calls. "
                "Give the --approve and --middleware that it paused with."
            )
    return middleware


def _approvers(middleware: list[Any]) -> list[HumanInTheLoopMiddleware[Any, Any, Any]]:
    return [item for item in middleware if isinstance(item, HumanInTheLoopMiddleware)]


def _would_pause_the_same(
    approver: HumanInTheLoopMiddleware[Any, Any, Any], pause: Interrupt, called: set[str]
) -> bool:
    rules = approver.interrupt_on
    waiting = {call["name"] for call in waiting_calls([pause])}
    if not waiting <= rules.keys() or (approver.interrupt_mode == "per_call") != is_per_call(pause):
        return False
    if is_per_call(pause):
        return True
    asks_more = any(name in rules and not rules[name].get("when") for name in called - waiting)
    return not asks_more and all(
        set(allowed_decisions(pause, name)) <= set(rules[name]["allowed_decisions"]) for name in waiting
    )
