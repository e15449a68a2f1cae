"""Adds the approval middleware, and checks that it would pause on the calls that a thread waits for."""

from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import BaseMessage
from langgraph.types import Interrupt

from toolwire.cli.approval import allowed_decisions, is_per_call, waiting_calls
from toolwire.core.errors import UsageError
from toolwire.middleware.messages import last_reply


def with_approval(
    middleware: list[Any], watched: list[str], messages: list[BaseMessage], pauses: list[Interrupt]
) -> list[Any]:
    """The middleware, with approval for the tools in `watched` and for the calls that are paused."""
    waiting = [call["name"] for call in waiting_calls(pauses)]
    if not approvers_in(middleware) and (watched or waiting):
        mode: Any = "per_call" if any(map(is_per_call, pauses)) else "batched"
        # First in the list, it is the last to see a reply, so a person approves what will really run.
        middleware = [
            HumanInTheLoopMiddleware(dict.fromkeys([*watched, *waiting], True), interrupt_mode=mode),
            *middleware,
        ]

    reply, _ = last_reply(messages)
    called = {call["name"] for call in reply.tool_calls} if reply else set()
    for pause in pauses:
        # On a resume the middleware runs again. If it no longer asked about a rejected call, that would run.
        if waiting_calls([pause]) and not any(
            _would_pause_the_same(own, pause, called) for own in approvers_in(middleware)
        ):
            raise UsageError(
                f"This thread waits for a decision on {waiting}, but these options would apply "
                "the decision to other calls. "
                "Give the --approve and --middleware that it paused with."
            )
    asked_about = {name for own in approvers_in(middleware) for name in own.interrupt_on}
    if missed := [name for name in watched if name not in asked_about]:
        raise UsageError(
            f"{missed[0]!r} needs approval in this thread, but your middleware does not ask about it. "
            f"Name it there, or pass --no-approve {missed[0]}."
        )
    return middleware


def approvers_in(middleware: list[Any]) -> list[HumanInTheLoopMiddleware[Any, Any, Any]]:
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
