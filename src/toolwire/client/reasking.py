"""When a whole reply is not good enough, and what the model is then told."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from toolwire.assembly.verdict import EMPTY_FEEDBACK, EMPTY_MARK, MOST_PAUSES, PAUSED, gave_up, judge
from toolwire.client.attempt import Attempt
from toolwire.client.faults import Fault
from toolwire.conversation import Json, Message, says
from toolwire.finish import ended_normally
from toolwire.formats.prompts import demand_for_a_call
from toolwire.reply import Reply, as_message

_MOST_DEMANDS = 3


@dataclass
class Reasking:
    """Counts the unusable replies of one turn.

    Attributes:
        reasks: How often the model is asked again after invalid calls or an empty reply.
        empty_reasks: How many of those times may be for an empty reply.
        after_breaks: A stream that breaks off counts as an unusable reply too.
        raise_if_no_call: A forced choice that is ignored every time raises. Otherwise the last reply stands.
        causes: How often it was asked again, for "invalid_calls", "empty", "broken", "no_call" and "paused".
    """

    reasks: int = 0
    empty_reasks: int = 1
    after_breaks: bool = False
    raise_if_no_call: bool = True
    causes: Counter[str] = field(default_factory=Counter)
    _discarded: list[Reply] = field(default_factory=list)
    _paused: list[Reply] = field(default_factory=list)

    def after_break(self, fault: Fault, attempt: Attempt) -> bool:
        """Whether to ask again. Not in the middle of a streamed answer, which would then start twice."""
        arrived = attempt.assembler
        is_break = fault.kind == "incomplete" or (
            fault.kind in ("connection", "malformed") and arrived.has_output
        )
        is_mid_answer = attempt.request.live and arrived.text and not arrived.has_calls
        if not (self.after_breaks and is_break and self._may_reask()) or is_mid_answer:
            return False
        self.causes["broken"] += 1
        return True

    def follow_up(self, reply: Reply, attempt: Attempt, *, is_scripted: bool) -> list[Message]:
        """What to add to the history before asking again; nothing if the reply stands.

        Raises:
            InvalidToolCallsError: The last allowed reply has only invalid calls too.
            Fault: The model never made the call that is forced.
        """
        if self.reasks and reply.finish_reason == PAUSED and len(self._paused) < MOST_PAUSES:
            self._paused.append(reply)
            return self._again("paused", reply)
        if attempt.request.must_call and not (reply.tool_calls or reply.invalid_tool_calls):
            return self._demand_call(reply, attempt, is_scripted)
        if not self.reasks:
            return []
        verdict = judge(as_message(reply))
        if verdict.problem == "invalid_calls":
            if not self._may_reask():
                raise gave_up(verdict.invalid_calls, self.causes["invalid_calls"] + 1)
            return self._again("invalid_calls", reply)  # History repair answers each call with its reason.
        if verdict.problem == "empty" and reply.finish_reason:
            if self._may_reask() and self.causes["empty"] < self.empty_reasks:
                return self._again("empty", reply, EMPTY_FEEDBACK)
            reply.metadata[EMPTY_MARK] = True
        return []

    def complete(self, reply: Reply) -> None:
        """Put the paused parts of the reply in front of it, and add the cost of every earlier reply."""
        for start in reversed(self._paused):
            reply.content, reply.reasoning = start.content + reply.content, start.reasoning + reply.reasoning
            reply.layout = start.layout + reply.layout
        for earlier in self._discarded:
            reply.usage = _summed(reply.usage, earlier.usage)
            if "cost" in earlier.metadata:
                reply.metadata["cost"] = reply.metadata.get("cost", 0) + earlier.metadata["cost"]

    def _may_reask(self) -> bool:
        return self.causes.total() - self.causes["no_call"] - self.causes["paused"] < self.reasks

    def _demand_call(self, reply: Reply, attempt: Attempt, is_scripted: bool) -> list[Message]:
        # A server's own tool, such as a web search, satisfies "required" too.
        used_own_tool = any(entry["type"] == "opaque" for entry in reply.layout)
        was_ignored = attempt.demands_in_words or (ended_normally(reply.finish_reason) and not is_scripted)
        if used_own_tool or reply.provider_fields.get("refusal") or not was_ignored:
            return []
        if self.causes["no_call"] + 1 < _MOST_DEMANDS:
            return self._again("no_call", reply, demand_for_a_call(attempt.request.allowed_tools))
        if not self.raise_if_no_call:
            return []
        raise Fault(
            f"The model was asked {_MOST_DEMANDS} times for a tool call and sent none. It wrote "
            f"{reply.content[:200]!r} (finish reason {reply.finish_reason}).",
            "no_call",
        )

    def _again(self, cause: str, reply: Reply, feedback: str = "") -> list[Message]:
        self.causes[cause] += 1
        self._discarded.append(reply)
        return [as_message(reply), *([says("user", feedback)] if feedback else [])]


def _summed(first: Any, second: Any) -> Any:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first + second if first and second else first or second
    both: Json = {**first, **second}
    return {name: _summed(first.get(name, 0), second.get(name, 0)) for name in both}
