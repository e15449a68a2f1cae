"""Which calls a person has approved, as `HumanInTheLoopMiddleware` asks for it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NotRequired, TypeAlias

from langchain.agents.middleware import AgentState, HumanInTheLoopMiddleware
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import ToolMessage
from langgraph.errors import GraphInterrupt
from langgraph.runtime import get_runtime

from toolwire.hooks.pending_state import Writes
from toolwire.middleware.messages import last_reply, up_to_reply

Approver: TypeAlias = HumanInTheLoopMiddleware[Any, Any, Any]
Action: TypeAlias = dict[str, Any]  # a call's `name` and `args`

EDITS_KEY = "hitl_edited_tool_calls"  # where LangChain keeps a reviewer's edits, by call id
MAY_HAVE_RUN = "This call was approved before and then cut off, so it may have run already."
_REVIEWED_KEY = "toolwire_reviewed"


class ReviewState(AgentState[Any]):
    toolwire_reviewed: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]


def action_of(call: Mapping[str, Any]) -> Action:
    return {"name": call["name"], "args": copy.deepcopy(call["args"])}


def review_writes(approver: Approver, state: Mapping[str, Any]) -> Writes:
    """Note the calls as they stand now that the approver's `after_model` has seen them."""
    reply, _ = last_reply(state["messages"])
    calls = [call for call in reply.tool_calls if call["name"] in approver.interrupt_on] if reply else []
    if not (reply and calls) or approver.interrupt_mode == "per_call":
        return []
    seen = {"reply": reply.id, "calls": _as_decided(calls, state.get(EDITS_KEY) or {})}
    return [(_REVIEWED_KEY, {**state.get(_REVIEWED_KEY, {}), approver.name: seen})]


def reviewed_calls(approver: Approver, state: Mapping[str, Any]) -> dict[str, Action]:
    """The calls of the last reply that the approver has let through."""
    reply, _ = last_reply(state["messages"])
    seen = (state.get(_REVIEWED_KEY) or {}).get(approver.name)
    return dict(seen["calls"]) if reply and seen and seen["reply"] == reply.id else {}


def ask(
    approver: Approver, calls: Sequence[Any], state: Mapping[str, Any]
) -> tuple[dict[str, Action], dict[str, Action], list[ToolMessage]]:
    """Pause as the approver's own hook does. Returns what it let through, the edits and the rejections."""
    shown: Any = {**state, "messages": up_to_reply(state["messages"], calls)}
    update = approver.after_model(shown, get_runtime()) or {}
    edits = update.get(EDITS_KEY, {})
    answers = [message for message in update.get("messages", ()) if isinstance(message, ToolMessage)]
    return _as_decided(calls, edits), edits, answers


def covers(approver: Approver, approved: Action | None, call: Mapping[str, Any]) -> bool:
    """A wrapper may add an argument, such as a user's id, unless arguments decide what needs approval."""
    if (rule := approver.interrupt_on.get(call["name"])) is None:
        return True
    if approved is None or approved["name"] != call["name"]:
        return False
    args = (
        call["args"] if rule.get("when") else {k: v for k, v in call["args"].items() if k in approved["args"]}
    )
    return bool(args == approved["args"])


def say_may_have_run(pause: GraphInterrupt, tools: set[str]) -> None:
    for question in (own.value for own in pause.args[0] if isinstance(own.value, dict)):
        for action in question.get("action_requests", [question]):
            if action.get("name") in tools and "args" in action:
                action["description"] = f"{MAY_HAVE_RUN}\n\n{action.get('description', '')}".strip()


def _as_decided(calls: Sequence[Any], edits: Mapping[str, Action]) -> dict[str, Action]:
    """An edit into another tool approves nothing: that tool has a rule of its own."""
    decided = {}
    for call in calls:
        edit = edits.get(call["id"], call)
        decided[call["id"]] = action_of(edit if edit["name"] == call["name"] else call)
    return decided
