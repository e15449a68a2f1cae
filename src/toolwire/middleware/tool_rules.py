"""Holds a model to the user's rules for its tools: their order, and where their values come from."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langchain.agents.middleware import ModelRequest, ModelResponse, ToolCallRequest, hook_config
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from toolwire.core.conversation import FEEDBACK_OPENING, WRITTEN_BY, Tool, to_json
from toolwire.core.errors import InvalidToolCallsError, UsageError
from toolwire.core.history.reading import invalid_calls, read_history
from toolwire.core.rules.asking import ASKED_AGAIN, DEMANDED, AskingPolicy, Flaw, causes_behind
from toolwire.core.rules.tool_rules import Evidence, ToolOrder, UnknownValue, has_argument
from toolwire.core.tools import read_tools
from toolwire.formats.prompts import demand_for_a_call
from toolwire.langchain.guard import invalidate, name_of
from toolwire.langchain.tools import bound_dict
from toolwire.middleware.messages import (
    answered_ids,
    ending,
    is_from_user,
    last_reply,
    not_run,
    since_user_spoke,
)
from toolwire.middleware.model_runs import answering_run, watching_model_runs
from toolwire.middleware.steps import ModelWrapper, Steps

_POLICY = AskingPolicy()
_MAX_FAILURES = 3
_MAX_BROKEN_REPLIES = 3
# Keys of a reply's metadata. `_PROGRESS` stores the `_Progress` from before that reply, since a summary may
# later remove the messages that it was read from. `_POSTPONED` stores a call of that reply that was refused
# until a look-up (a tool named in `known=`) has supplied its value.
_PROGRESS = "rules_progress"
_POSTPONED = "postponed_call"
# Without it, a small model tends to send the final tool a title in place of its answer.
_COPY_THE_ANSWER = "Copy your whole answer, word for word, into its arguments."


@dataclass
class _Progress:
    """What has happened since the user last spoke. `broken_replies` counts since the last new step."""

    succeeded: set[str] = field(default_factory=set)
    failures: Counter[str] = field(default_factory=Counter)
    broken_replies: int = 0

    @property
    def tried(self) -> set[str]:
        return self.succeeded | self.failures.keys()

    def stored(self) -> dict[str, Any]:
        return {
            "succeeded": sorted(self.succeeded),
            "failures": dict(self.failures),
            "broken": self.broken_replies,
        }


class _Violation(NamedTuple):
    """Why the run cannot go on with a reply.

    Attributes:
        steps: The model has to call one of these next. With none, it may also answer in text.
        postponed: The tool whose call waits for a look-up, and its argument.
    """

    reason: str
    steps: Sequence[str] = ()
    postponed: Mapping[str, Any] = {}


class ToolRules(ModelWrapper):
    """Says which tools have to run, in which order, which one ends the run, and where values come from.

    A call that breaks a rule never runs and is never shown for approval. The model is told what is
    missing, and has to call that next. A step counts only if it has succeeded since the user's last message.
    List this before any middleware that hides tools from the model.

    Args:
        required: Each has to succeed before the run may end.
        after: A tool may be called only once all those listed for it have succeeded.
        final: The run ends when one of these succeeds, and never with an answer in words.
        known: Such as `{"refund": {"order": "find_order"}}`. The argument's value has to stand in a message
            of the user, in the system prompt, or in a successful result of a tool that is named for it.

    Raises:
        UsageError: The rules cannot be met or, when a run starts, name no tool or argument of the agent.
        InvalidToolCallsError: In a run, the model has gone on breaking the rules, or a step
            that they demand has failed three times.
    """

    def __init__(
        self,
        required: str | Iterable[str] = (),
        after: Mapping[str, str | Iterable[str]] | None = None,
        final: str | Iterable[str] | None = None,
        known: Mapping[str, Mapping[str, str | Iterable[str]]] | None = None,
    ) -> None:
        if not isinstance(after, Mapping | None):
            raise UsageError("ToolRules: after= takes a dict, such as {'refund': ['lookup_order']}.")
        earlier = {_names(name)[0]: _names(names) for name, names in (after or {}).items()}
        self._order = ToolOrder(_names(required), earlier, _names(final))
        self._known = _read_known(known)
        look_ups = {name for rule in self._known.values() for names in rule.values() for name in names}
        self._names = self._order.names | self._known.keys() | look_ups

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        is_over = not _progress_in(state["messages"]).succeeded.isdisjoint(self._order.final)
        return ending(state, []) if is_over else None

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return self._refusal(request) or handler(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        return self._refusal(request) or await handler(request)

    def _refusal(self, request: ToolCallRequest) -> ToolMessage | None:
        """An error result if the call comes too early, or None if it may run.

        A person's edit or another middleware can put in a call that the model did not make.
        Such a call has to keep the order too. Its values are not the model's, so they are not checked.
        """
        call, messages = request.tool_call, request.state["messages"]
        # Calls of one reply run in parallel, so the results of the last reply do not count.
        _, results = last_reply(messages)
        succeeded = _progress_in(messages[: len(messages) - len(results)]).succeeded
        if missing := self._order.missing_for_call(call["name"], succeeded):
            return not_run(
                call["id"], call["name"], f"{FEEDBACK_OPENING} {self._too_early(missing, succeeded)}."
            )
        return None

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        history = request.state["messages"]
        tools = {name_of(tool): tool for tool in request.tools}
        self._check_names(tools, is_first_request=not history or is_from_user(history[-1]))
        progress = _progress_in(history)
        # `owed` is the violation of a postponed call, for as long as the model still has to make up for it.
        next_request, owed = _after_postponed_call(request, progress)
        tries: list[dict[str, str]] = []
        while True:
            try:
                with watching_model_runs() as runs:
                    response: ModelResponse[Any] = yield next_request
            except InvalidToolCallsError as error:
                if tries:
                    raise _gave_up(f"{tries[-1]['reason']}. {error}") from None
                raise error from None
            reply, answers = last_reply(response.result)
            if reply is None:
                return response
            run = answering_run(runs, reply)
            system: list[Any] = [request.system_message] if request.system_message else []
            if run:
                system += run.system
            refused = self._refuse_calls(reply, progress, tools, [*system, *history])
            if refused and refused.postponed:
                owed = refused
            elif owed and any(call["name"] == owed.postponed["tool"] for call in reply.tool_calls):
                owed = None  # The model has made that call now, with a known value.
            # A call that has its answer already is structured output, which ends the run as text does.
            has_calls_to_run = reply.tool_calls and not answers
            violation = None
            if not has_calls_to_run:
                violation = refused or owed or self._unfinished(progress)
            broken = violation or refused
            if broken and progress.broken_replies >= _MAX_BROKEN_REPLIES:
                raise _gave_up(broken.reason)
            if violation is None:
                break
            flaw = Flaw("broken_rule", violation.reason)
            keeps_failing = violation.steps and all(
                progress.failures[step] >= _MAX_FAILURES for step in violation.steps
            )
            if keeps_failing or _POLICY.next_step(flaw, [tried["cause"] for tried in tries]) != "ask":
                raise _gave_up(violation.reason)
            tries.append(flaw.record())
            next_request = self._asked_again(next_request, response, violation)
        metadata = reply.response_metadata
        if tries:
            metadata[ASKED_AGAIN] = [*tries, *metadata.get(ASKED_AGAIN, ())]
        if progress.tried:
            metadata[_PROGRESS] = progress.stored()
        if owed:
            metadata[_POSTPONED] = dict(owed.postponed)
        return response

    def _check_names(self, tools: Mapping[str, Any], *, is_first_request: bool) -> None:
        """Raise `UsageError` if the rules name a tool or an argument that the agent does not have."""
        if unknown := sorted(self._names - tools.keys()):
            raise UsageError(f"ToolRules names {unknown[0]!r}, which is none of the tools {list(tools)}.")
        if not is_first_request:  # A schema is costly to build, so arguments are checked once for each run.
            return
        for name, rule in self._known.items():
            schema = read_tools([bound_dict(tools[name])])[0].parameters or {}
            if unknown := [path for path in rule if not has_argument(schema, path, schema)]:
                raise UsageError(f"ToolRules names the argument {unknown[0]!r}, which {name} does not have.")

    def _refuse_calls(
        self, reply: AIMessage, progress: _Progress, tools: Mapping[str, Any], history: list[Any]
    ) -> _Violation | None:
        """Invalidate each call that breaks a rule, and return the violation of the last one."""
        violation, evidence = None, None
        for call in list(reply.tool_calls):
            name = call["name"]
            ends_run = getattr(tools.get(name), "return_direct", False)
            if missing := self._order.missing_for_call(name, progress.succeeded, ends_run=ends_run):
                feedback = self._too_early(missing, progress.succeeded)
                step = self._order.next_step(missing, progress.succeeded)
                violation = _Violation(f"{name} was called too early: {feedback}", [step])
                invalidate(reply, call, feedback, "broken_rule")
            elif name in self._known:
                evidence = evidence or Evidence(read_history(history), progress.tried)
                if unknown := evidence.unknown_values(call["args"], self._known[name]):
                    violation = self._unknown_values_violation(name, unknown, progress)
                    invalidate(reply, call, violation.reason, "broken_rule")
        return violation

    def _too_early(self, missing: Sequence[str], succeeded: set[str]) -> str:
        step = self._order.next_step(missing, succeeded)
        return f"it may be called only after {_listed(missing)} succeeded. Call {step} first"

    def _unknown_values_violation(
        self, name: str, unknown: list[UnknownValue], progress: _Progress
    ) -> _Violation:
        """The violation of a call whose values have no known source.

        If a look-up that could supply one has not been tried, it is demanded and the call is postponed.
        """
        wrong = ", and ".join(map(_described, unknown))
        untried = next(
            (each for each in unknown if each.look_ups and progress.tried.isdisjoint(each.look_ups)), None
        )
        if untried is None:
            places = " or ".join(dict.fromkeys(tool for each in unknown for tool in each.look_ups))
            advice = "Ask"
            if places:
                advice = f"Use the value that {places} has returned, if there is one. Otherwise ask"
            return _Violation(f"{wrong}. {advice} the user for it")
        # A look-up may itself have to wait for another step.
        steps = list(
            dict.fromkeys(self._order.next_step([tool], progress.succeeded) for tool in untried.look_ups)
        )
        reason = f"{wrong}. Get the real {untried.argument} from {' or '.join(untried.look_ups)} first"
        postponed = {
            "tool": name,
            "argument": untried.argument,
            "look_ups": list(untried.look_ups),
            "steps": steps,
        }
        return _Violation(reason, steps, postponed)

    def _unfinished(self, progress: _Progress) -> _Violation | None:
        """Why the run may not end now."""
        order, succeeded = self._order, progress.succeeded
        if missing := order.missing_for_answer(succeeded):
            reason = f"the task is not done until {_listed(missing)} succeeded"
            return _Violation(reason, [order.next_step(missing, succeeded)])
        if not order.final:
            return None
        steps = dict.fromkeys(order.next_step([name], succeeded) for name in order.final)
        return _Violation(f"the task ends only with a call to {' or '.join(order.final)}", list(steps))

    def _asked_again(
        self, request: ModelRequest[Any], response: ModelResponse[Any], violation: _Violation
    ) -> ModelRequest[Any]:
        """The next request: it adds the rejected reply, the reason, and a demand for the missing step."""
        reply, answers = last_reply(response.result)
        assert reply
        unanswered = {call["id"] for call in reply.tool_calls} - answered_ids(answers)
        feedback = [
            *(not_run(call.id, call.name, call.feedback) for call in invalid_calls(reply)),
            *(not_run(call_id, None, f"{FEEDBACK_OPENING} {violation.reason}.") for call_id in unanswered),
        ]
        messages: list[Any] = [*request.messages, *response.result, *feedback]
        request = request.override(messages=messages)
        if not violation.steps:
            return request
        reason = "" if feedback else f"{violation.reason[0].upper()}{violation.reason[1:]}."
        is_final = reply.text.strip() and set(violation.steps) <= set(self._order.final)
        return _demanding(request, violation, before=reason, after=_COPY_THE_ANSWER if is_final else "")


def _demanding(
    request: ModelRequest[Any], violation: _Violation, *, before: str = "", after: str = ""
) -> ModelRequest[Any]:
    """The request with a forced call to one of the violation's steps."""
    steps = list(violation.steps)
    text = f"{before} {demand_for_a_call([Tool(' or '.join(steps))])} {after}".strip()
    demand = HumanMessage(text, response_metadata={WRITTEN_BY: "ToolRules", DEMANDED: steps})
    # "any" accepts every call that keeps the rules, and a `ChatToolwire` still constrains decoding to
    # `steps`. A look-up is forced by name, because under "any" other models would repeat the postponed call.
    choice = steps[0] if violation.postponed and len(steps) == 1 else "any"
    return request.override(messages=[*request.messages, demand], tool_choice=choice, response_format=None)


def _after_postponed_call(
    request: ModelRequest[Any], progress: _Progress
) -> tuple[ModelRequest[Any], _Violation | None]:
    """The first request after a reply in which a call had to wait for a look-up, and what is still owed.

    The look-up is demanded if it has not run, as when the other calls of that reply ran instead. If it has
    succeeded, the model is reminded of its call, which the thread does not hold.
    """
    reply, _ = last_reply(since_user_spoke(request.state["messages"]))
    if reply is None or not (postponed := reply.response_metadata.get(_POSTPONED)):
        return request, None
    tool, argument, look_ups = postponed["tool"], postponed["argument"], postponed["look_ups"]
    if progress.tried.isdisjoint([*look_ups, *postponed["steps"]]):
        owed = _Violation(
            f"{tool} needs a {argument} from {' or '.join(look_ups)}", postponed["steps"], postponed
        )
        return _demanding(request, owed), owed
    if progress.succeeded.isdisjoint(look_ups):
        return request, None
    text = f"Now call {tool} with the right {argument} from this result. If it has none, say so."
    reminder = HumanMessage(text, response_metadata={WRITTEN_BY: "ToolRules"})
    return request.override(messages=[*request.messages, reminder]), None


def _progress_in(messages: Sequence[Any]) -> _Progress:
    """Read which tools have succeeded or failed since the user's last message."""
    progress, names = None, {}
    for message in since_user_spoke(messages):
        if isinstance(message, AIMessage):
            if progress is None or not progress.tried:
                stored = message.response_metadata.get(_PROGRESS)
                if stored:
                    progress = _restored(stored)
                elif progress is None:
                    progress = _Progress()
            names = {call["id"]: call["name"] for call in message.tool_calls}
            was_asked_again = "broken_rule" in causes_behind(message.response_metadata)
            was_refused = any(call.kind == "broken_rule" for call in invalid_calls(message))
            progress.broken_replies += was_asked_again or was_refused
        elif progress and isinstance(message, ToolMessage) and message.tool_call_id in names:
            name = message.name or names[message.tool_call_id]  # A person may have changed the tool.
            if message.status == "error" or message.text.startswith(FEEDBACK_OPENING):
                progress.failures[name] += 1
            elif name not in progress.succeeded:
                progress.succeeded.add(name)
                progress.broken_replies = 0
    return progress or _Progress()


def _restored(stored: Mapping[str, Any]) -> _Progress:
    return _Progress(set(stored["succeeded"]), Counter(stored["failures"]), stored["broken"])


def _read_known(known: Any) -> dict[str, dict[str, tuple[str, ...]]]:
    if known is None:
        return {}
    if not (
        isinstance(known, Mapping) and all(isinstance(rule, Mapping) and rule for rule in known.values())
    ):
        raise UsageError(
            "ToolRules: known= takes a dict of dicts, such as {'refund': {'order': 'find_order'}}."
        )
    return {
        _names(tool)[0]: {_names(path)[0]: tuple(_names(look_ups)) for path, look_ups in rule.items()}
        for tool, rule in known.items()
    }


def _names(given: Any) -> list[str]:
    """Read a setting that is None, one name or several, as a list without duplicates."""
    if given is None:
        return []
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"ToolRules takes the names of tools, not {given!r:.100}.")
    return list(dict.fromkeys(names))


def _described(unknown: UnknownValue) -> str:
    value = to_json(unknown.value)[:100]
    if unknown.is_users_word:
        return f"{value} is only a name, and may not be the real {unknown.argument}"
    return f"the {unknown.argument} {value} is made up"


def _listed(names: Sequence[str]) -> str:
    """The names as a subject with its verb: "a has", or "a and b have"."""
    return f"{' and '.join(names)} {'has' if len(names) == 1 else 'have'}"


def _gave_up(reason: str) -> InvalidToolCallsError:
    return InvalidToolCallsError(f"The model did not keep to the ToolRules: {reason.rstrip('.')}.")
