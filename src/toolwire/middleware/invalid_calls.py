"""Tells the model about calls that could not run, or about an empty reply, and asks it again."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from uuid import uuid4

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph.message import push_message

from toolwire.core.conversation import Request, Tool
from toolwire.core.errors import UsageError
from toolwire.core.finish import finish_meaning, finish_reason_in
from toolwire.core.history.reading import invalid_calls, read_history, read_message
from toolwire.core.history.repair import fresh_id
from toolwire.core.rules.asking import (
    ASKED_AGAIN,
    AskingPolicy,
    Flaw,
    causes_behind,
    feedback_turn,
    gave_up,
    judge,
)
from toolwire.langchain.chat import ChatToolwire
from toolwire.langchain.guard import check_message, invalidate_cut_calls, name_of
from toolwire.middleware.messages import answered_ids, last_reply, not_run
from toolwire.middleware.steps import ModelWrapper, Steps


class AnswerInvalidCalls(ModelWrapper):
    """Keeps a run from ending silently on an invalid tool call or an empty reply.

    Each invalid call is answered with its reason. If a reply has only invalid calls, the model is asked
    again; in a mixed reply the valid calls run. After an empty reply it is asked again once,
    unless it is GPT or Claude. A truncated
    call of any LangChain model counts as invalid, wherever its message shows the truncation.
    toolwire's agents have this middleware unless you list one yourself.

    Args:
        max_attempts: The number of unusable replies in a row that raises `InvalidToolCallsError`. A
            `ChatToolwire` asks again itself, by its own `reask`, before a reply gets here.
    """

    _validates = True

    def __init__(self, max_attempts: int = 3) -> None:
        if max_attempts < 1:
            raise UsageError(f"max_attempts has to be at least 1, not {max_attempts}.")
        self.max_attempts = max_attempts

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        _explain_mixed_reply(request)
        policy = AskingPolicy(self.max_attempts - 1)
        kept: list[Any] = []  # The failed replies that the thread stores, and their answers.
        nudge: list[Any] = []  # The feedback on an empty reply. It is sent once, and not stored.
        tries: list[dict[str, Any]] = []
        while True:
            added = [*kept, *nudge]
            response = yield (request.override(messages=[*request.messages, *added]) if added else request)
            if self._validates:
                response = with_checked_calls(request, response)
            response = _without_cut_calls(response)
            reply, answered = last_reply(response.result)
            if reply is None:
                if not kept:
                    return response
                return ModelResponse([*kept, *response.result], response.structured_response)
            flaw = None if response.structured_response is not None else _flaw_of(reply, request)
            earlier = [*(tried["cause"] for tried in tries), *causes_behind(reply.response_metadata)]
            answers = _answers(reply, answered) if reply.invalid_tool_calls else []
            if not flaw or (step := policy.next_step(flaw, earlier)) == "accept":
                break
            if step == "give_up":
                raise gave_up(flaw, earlier)
            tries.append(flaw.record())
            metadata = feedback_turn(flaw).metadata
            nudge = [HumanMessage(flaw.feedback, response_metadata=metadata)] if flaw.feedback else []
            if not nudge:  # An empty reply is not stored.
                _stream_now(answers)
                kept += [*response.result, *answers]
        if tries:
            reply.response_metadata[ASKED_AGAIN] = [*tries, *reply.response_metadata.get(ASKED_AGAIN, ())]
        # The invalid calls of a mixed reply are answered on the next request, by `_explain_mixed_reply`.
        # After structured output there may be no next request, so they are answered here.
        if not answered:
            answers = []
        if not (kept or answers):
            return response
        return ModelResponse([*kept, *response.result, *answers], response.structured_response)


def default_answerer() -> AnswerInvalidCalls:
    """The default `AnswerInvalidCalls`. It skips validation, which toolwire's hooks have done already."""
    middleware = AnswerInvalidCalls()
    middleware._validates = False
    return middleware


def with_checked_calls(
    request: ModelRequest[Any], response: ModelResponse[Any], *, knows_tools: bool = False
) -> ModelResponse[Any]:
    """The response, with its calls validated against the request's tools. `ChatToolwire` does that itself.

    Args:
        knows_tools: The model was given exactly those tools.
    """
    reply, following = last_reply(response.result)
    if reply is None or isinstance(request.model, ChatToolwire):
        return response
    # This comes first, so that a truncated call is reported as truncated and not as having wrong arguments.
    response = _without_cut_calls(response, _setting(request, "max_tokens"))
    parallel = _setting(request, "parallel_tool_calls")
    check_message(
        reply, request.tools, answered=answered_ids(following), are_all=knows_tools, parallel=parallel
    )
    return response


def _setting(request: ModelRequest[Any], name: str) -> Any:
    """A model setting, looked up in the request, then in the arguments of `bind`, then on the model."""
    model = request.model
    places = (request.model_settings, getattr(model, "kwargs", None), getattr(model, "model_kwargs", None))
    given = (place[name] for place in places if isinstance(place, dict) and name in place)
    return next(given, getattr(model, name, None))


def _without_cut_calls(response: ModelResponse[Any], token_cap: object = None) -> ModelResponse[Any]:
    """The response without another model's truncated calls, or the structured output made of one."""
    reply, answered = last_reply(response.result)
    if reply is None:
        return response
    if finish_meaning(finish_reason := finish_reason_in(reply.response_metadata)) == "context_exceeded":
        raise ContextOverflowError(f"The model's context is full (finish reason {finish_reason}).")
    cut_ids = set(invalidate_cut_calls(reply, token_cap))
    if cut_ids.isdisjoint(answered_ids(answered)):
        return response
    return ModelResponse(
        [message for message in response.result if getattr(message, "tool_call_id", None) not in cut_ids]
    )


def _flaw_of(reply: AIMessage, request: ModelRequest[Any]) -> Flaw | None:
    if reply.tool_calls:
        return None
    message = read_message(reply)
    if (flaw := judge(message)) and flaw.cause == "empty":  # Only now is the history worth reading.
        tools = [Tool(name_of(tool)) for tool in request.tools]
        stop = _setting(request, "stop")
        return judge(message, Request(read_history(request.messages), tools, options={"stop": stop}))
    return flaw


def _stream_now(answers: list[ToolMessage]) -> None:
    """Stream the error results of invalid calls at once.

    Otherwise a front end would get the retry's tokens first, and the errors only when the node ends.
    """
    for answer in answers:
        answer.id = str(uuid4())
        with suppress(RuntimeError, KeyError, UnboundLocalError):  # Outside a graph, or with no callbacks.
            push_message(answer, state_key=None)


def _answers(reply: AIMessage, following: Sequence[Any]) -> list[ToolMessage]:
    """An error result for each invalid call of the reply that has none among the `following` messages."""
    for call in reply.invalid_tool_calls:
        call["id"] = call.get("id") or fresh_id()  # an answer has to name its call
    done = answered_ids(following)
    return [
        not_run(call.id, call.name, call.feedback) for call in invalid_calls(reply) if call.id not in done
    ]


def _explain_mixed_reply(request: ModelRequest[Any]) -> None:
    """Give the invalid calls of a mixed reply their reasons, now that its valid calls have run.

    Answering them sooner would put a ToolMessage last, where after_model hooks look for the reply.
    By now LangChain has made a placeholder for each, which it stores once this request is answered.
    """
    reply, following = last_reply(request.state["messages"])
    if reply is None or not reply.invalid_tool_calls:
        return
    done = answered_ids(following)
    feedback = {call.id: call.feedback for call in invalid_calls(reply) if call.id not in done}
    for message in last_reply(request.messages)[1]:
        if isinstance(message, ToolMessage) and message.tool_call_id in feedback:
            message.content = feedback[message.tool_call_id]
