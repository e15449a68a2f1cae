"""Pauses on the calls that need approval, and asks a person about them."""

from collections.abc import Callable
from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import BaseMessage
from langgraph.types import Command, Interrupt

from toolwire.cli.terminal import as_json, console, safe
from toolwire.core.arguments import Unreadable, read_arguments
from toolwire.core.errors import UsageError
from toolwire.hooks.approval import MAY_HAVE_RUN
from toolwire.middleware.messages import last_reply

# Asks a person about the calls that a paused thread waits on.

_LABELS = {"approve": "[a]pprove", "edit": "[e]dit", "reject": "[r]eject", "respond": "[w]rite its result"}
_USUAL_DECISIONS = ["approve", "edit", "reject"]
_DECISION_ALIASES = {
    "y": "approve",
    "yes": "approve",
    "n": "reject",
    "no": "reject",
    "w": "respond",
    "write": "respond",
}


def waiting_calls(pauses: list[Interrupt]) -> list[dict[str, Any]]:
    """The calls, each with `name` and `args`, that `HumanInTheLoopMiddleware` has paused on."""
    return [call for pause in pauses for call in _calls(pause)]


def is_per_call(pause: Interrupt) -> bool:
    return isinstance(pause.value, dict) and pause.value.get("type") == "tool_approval"


def allowed_decisions(pause: Interrupt, tool: str) -> list[str]:
    """The decisions that a pause allows for a tool.

    A per-call pause lists none, so the usual three are offered. LangGraph rejects one that is not allowed.
    """
    configs = pause.value.get("review_configs", ())
    return next(
        (config["allowed_decisions"] for config in configs if config["action_name"] == tool), _USUAL_DECISIONS
    )


def decide_all(pauses: list[Interrupt], decision: str) -> Command[Any]:
    if not all(_calls(pause) for pause in pauses):
        raise UsageError("This thread waits for a free answer, not for an approval. Use `toolwire chat`.")

    def decide(call: dict[str, Any], allowed: list[str]) -> dict[str, Any]:
        if decision not in allowed:
            raise UsageError(f"{call['name']!r} takes only {allowed}. Use `toolwire chat`.")
        return {"type": decision}

    return Command(resume={pause.id: _resume(pause, decide) for pause in pauses})


def ask_person(pauses: list[Interrupt]) -> Command[Any]:
    """Raises `EOFError` or `KeyboardInterrupt` if the person leaves; the thread then stays paused."""
    return Command(
        resume={
            pause.id: _resume(pause, _ask_about) if _calls(pause) else _ask_freely(pause) for pause in pauses
        }
    )


def _calls(pause: Interrupt) -> list[dict[str, Any]]:
    if is_per_call(pause):
        return [pause.value]
    return list(pause.value.get("action_requests", ())) if isinstance(pause.value, dict) else []


def _resume(
    pause: Interrupt, decide: Callable[[dict[str, Any], list[str]], dict[str, Any]]
) -> dict[str, Any]:
    """The value that resumes a pause, with a decision from `decide` for each of its calls."""
    decisions = [decide(call, allowed_decisions(pause, call["name"])) for call in _calls(pause)]
    return {"decisions": decisions} if "action_requests" in pause.value else decisions[0]


def _ask_about(call: dict[str, Any], allowed: list[str]) -> dict[str, Any]:
    if MAY_HAVE_RUN in str(call.get("description")):
        console(stderr=True).print(MAY_HAVE_RUN, style="red")
    # Never shortened: the person has to see all that they approve.
    console(stderr=True).print(f"Run {as_json(call['name'])} with {as_json(call['args'])}?", style="yellow")
    offered = [choice for choice in _USUAL_DECISIONS if choice in allowed]
    if "respond" in allowed and "approve" not in allowed:
        offered.append("respond")
    # For example, "[a]pprove, [e]dit or [r]eject".
    prompt = " or ".join(", ".join(_LABELS[choice] for choice in offered).rsplit(", ", 1))
    while True:
        typed = _input(f"{prompt}: ").strip().lower()
        choice = _DECISION_ALIASES.get(typed) or next(
            (decision for decision in _USUAL_DECISIONS if typed and decision.startswith(typed)), None
        )
        if choice not in offered:
            continue
        if choice in ("approve", "reject"):
            return {"type": choice}
        if choice == "respond":
            return {"type": choice, "message": _input("Its result: ")}
        try:
            args, _ = read_arguments(_input("New arguments, as JSON: "))
            return {"type": "edit", "edited_action": {"name": call["name"], "args": args}}
        except Unreadable as reason:
            console(stderr=True).print(safe(f"Not changed: {reason}."), style="red")


def _ask_freely(pause: Interrupt) -> str:
    console(stderr=True).print(as_json(pause.value), style="yellow")
    return _input("Your answer: ")


def _input(prompt: str) -> str:
    """The prompt goes to standard error, so that standard output holds only the answer."""
    console(stderr=True).print(prompt, end="")
    return input()


# Adds the approval middleware, and checks that it would pause on the calls that a thread waits for.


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
        # A resume runs the middleware again. Unless it asks about the same calls, a rejected call could run.
        if waiting_calls([pause]) and not any(
            _would_pause_the_same(approver, pause, called) for approver in approvers_in(middleware)
        ):
            raise UsageError(
                f"This thread waits for a decision on {waiting}, but these options would apply "
                "the decision to other calls. "
                "Give the --approve and --middleware that it paused with."
            )
    asked_about = {name for approver in approvers_in(middleware) for name in approver.interrupt_on}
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
    """Whether the approver would ask about exactly this pause's calls. `called` names the reply's tools."""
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
