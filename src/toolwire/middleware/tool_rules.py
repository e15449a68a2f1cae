"""Holds a model to the order that the user has given its tools."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse, ToolCallRequest, hook_config
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from toolwire.conversation import FEEDBACK_OPENING, Tool
from toolwire.errors import InvalidToolCallsError, UsageError
from toolwire.formats.prompts import demand_for_a_call
from toolwire.history.reading import invalid_calls
from toolwire.langchain.guard import invalidate, name_of
from toolwire.middleware.messages import answered_ids, ending, is_from_user, last_reply, not_run
from toolwire.middleware.steps import ModelWrapper, Steps
from toolwire.rules.asking import ASKED_AGAIN, DEMANDED, causes_behind
from toolwire.rules.order import ToolOrder

_MOST_TRIES = 3
_MOST_BROKEN_REPLIES = 3
# Without it, a small model tends to send the final tool a title in place of its answer.
_COPY_THE_ANSWER = "Copy your whole answer, word for word, into its arguments."
_TOO_EARLY = "it may be called only after"


@dataclass
class _Turn:
    """What has happened since the user last spoke. `broken_replies` counts since the last new step."""

    succeeded: set[str] = field(default_factory=set)
    failures: Counter[str] = field(default_factory=Counter)
    broken_replies: int = 0


class ToolRules(ModelWrapper):
    """Says which tools have to run, in which order, and which one ends the run.

    A call that breaks a rule never runs and is never shown for approval. The model is told what is
    missing, and has to call that next. A step counts only if it has succeeded since the user's last message.
    List this before any middleware that hides tools from the model.

    Args:
        required: Each has to succeed before the run may end.
        after: A tool may be called only once all those listed for it have succeeded.
        final: The run ends when one of these succeeds, and never with an answer in words.

    Raises:
        UsageError: The rules cannot be met or, when a run starts, name no tool of the agent.
        InvalidToolCallsError: In a run, the model has gone on breaking the rules, or a step
            that they demand has failed three times.
    """

    def __init__(
        self,
        required: str | Iterable[str] = (),
        after: Mapping[str, str | Iterable[str]] | None = None,
        final: str | Iterable[str] | None = None,
    ) -> None:
        if not isinstance(after, Mapping | None):
            raise UsageError("ToolRules: after= takes a dict, such as {'refund': ['lookup_order']}.")
        earlier = {_names(name)[0]: _names(names) for name, names in (after or {}).items()}
        self._order = ToolOrder(_names(required), earlier, _names(final))

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        is_over = not _turn_of(state["messages"]).succeeded.isdisjoint(self._order.final)
        return ending(state, []) if is_over else None

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return self._stopped(request) or handler(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        return self._stopped(request) or await handler(request)

    def _stopped(self, request: ToolCallRequest) -> ToolMessage | None:
        """A person's edit or another middleware can put in a call that the model did not make."""
        call, messages = request.tool_call, request.state["messages"]
        # Calls of one reply run side by side, so none of them is before another.
        succeeded = _turn_of(messages[: len(messages) - len(last_reply(messages)[1])]).succeeded
        missing = self._order.missing_for_call(call["name"], succeeded)
        return (
            not_run(call["id"], call["name"], f"{FEEDBACK_OPENING} {_reason(missing)}.") if missing else None
        )

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        tools = {name_of(tool): tool for tool in request.tools}
        if unknown := sorted(self._order.names - tools.keys()):
            raise UsageError(f"ToolRules names {unknown[0]!r}, which is none of the tools {list(tools)}.")
        turn, asked = _turn_of(request.state["messages"]), request
        tries: list[dict[str, str]] = []
        while True:
            try:
                response: ModelResponse[Any] = yield asked
            except InvalidToolCallsError as error:
                raise _gave_up(f"{tries[-1]['reason']}. {error}") if tries else error from None
            reply, answers = last_reply(response.result)
            if reply is None or not (breach := self._breach(reply, answers, turn, tools)):
                break
            reason, steps = breach
            failures = min(turn.failures[step] for step in steps)
            if max(len(tries) + 1, failures) >= _MOST_TRIES or turn.broken_replies >= _MOST_BROKEN_REPLIES:
                raise _gave_up(reason)
            tries.append({"cause": "broken_rule", "reason": reason})
            hint = _COPY_THE_ANSWER if reply.text.strip() and set(steps) <= set(self._order.final) else ""
            asked = _asked_again(asked, response, reason, steps, hint)
        if reply and tries:
            reply.response_metadata[ASKED_AGAIN] = [*tries, *reply.response_metadata.get(ASKED_AGAIN, ())]
        return response

    def _breach(
        self, reply: AIMessage, answers: Sequence[Any], turn: _Turn, tools: Mapping[str, Any]
    ) -> tuple[str, list[str]] | None:
        """Make the calls invalid that break a rule. If the run cannot go on, why, and what may be called."""
        order, missing = self._order, []
        for call in list(reply.tool_calls):
            ends_run = getattr(tools.get(call["name"]), "return_direct", False)
            if needs := order.missing_for_call(call["name"], turn.succeeded, ends_run=ends_run):
                invalidate(reply, call, _reason(needs), "broken_rule")
                missing, reason = needs, f"{call['name']} was called too early: {_reason(needs)}"
        if missing and turn.broken_replies >= _MOST_BROKEN_REPLIES:
            raise _gave_up(reason)
        # A call that has its answer already is structured output, which ends the run as words do.
        if reply.tool_calls and not answers:
            return None
        if not missing and (missing := order.missing_for_answer(turn.succeeded)):
            reason = f"the task is not done until {_listed(missing)} succeeded"
        if missing:
            return reason, [order.next_step(missing, turn.succeeded)]
        if not order.final:
            return None
        steps = dict.fromkeys(order.next_step([name], turn.succeeded) for name in order.final)
        return f"the task ends only with a call to {' or '.join(order.final)}", list(steps)


def _asked_again(
    request: ModelRequest[Any],
    response: ModelResponse[Any],
    reason: str,
    steps: list[str],
    hint: str,
) -> ModelRequest[Any]:
    """The discarded reply and why it was, and then a call to one of `steps` is forced."""
    reply, answers = last_reply(response.result)
    assert reply
    unanswered = {call["id"] for call in reply.tool_calls} - answered_ids(answers)
    told = [
        *(not_run(call.id, call.name, f"{FEEDBACK_OPENING} {call.reason}.") for call in invalid_calls(reply)),
        *(not_run(call_id, None, f"{FEEDBACK_OPENING} {reason}.") for call_id in unanswered),
    ]
    words = [] if told else [f"{reason[0].upper()}{reason[1:]}."]
    words += [demand_for_a_call([Tool(" or ".join(steps))]), hint]
    demand = HumanMessage(" ".join(words).rstrip(), response_metadata={DEMANDED: steps})
    messages: list[Any] = [*request.messages, *response.result, *told, demand]
    # A `ChatToolwire` has the server decode only `steps`. Any call that keeps the rules is taken.
    return request.override(messages=messages, tool_choice="any", response_format=None)


def _turn_of(messages: Sequence[Any]) -> _Turn:
    turn, names = _Turn(), {}
    for message in reversed(list(takewhile(lambda message: not is_from_user(message), reversed(messages)))):
        if isinstance(message, AIMessage):
            names = {call["id"]: call["name"] for call in message.tool_calls}
            was_asked_again = "broken_rule" in causes_behind(message.response_metadata)
            turn.broken_replies += was_asked_again or any(
                call.kind == "broken_rule" for call in invalid_calls(message)
            )
        elif isinstance(message, ToolMessage) and message.tool_call_id in names:
            name = message.name or names[message.tool_call_id]  # A person may have changed the tool.
            if message.status == "error" or message.text.startswith(FEEDBACK_OPENING):
                turn.failures[name] += 1
            elif name not in turn.succeeded:
                turn.succeeded.add(name)
                turn.broken_replies = 0
    return turn


def _names(given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if given is not None and not all(isinstance(name, str) for name in names):
        raise UsageError(f"ToolRules takes the names of tools, not {given!r:.100}.")
    return [] if given is None else list(dict.fromkeys(names))


def _listed(names: Sequence[str]) -> str:
    return f"{' and '.join(names)} {'has' if len(names) == 1 else 'have'}"


def _reason(missing: Sequence[str]) -> str:
    return f"{_TOO_EARLY} {_listed(missing)} succeeded"


def _gave_up(reason: str) -> InvalidToolCallsError:
    return InvalidToolCallsError(f"The model did not keep to the ToolRules: {reason.rstrip('.')}.")
