"""Tells the model about calls that could not run, and asks it again."""

from collections.abc import Sequence
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, ToolMessage

from toolwire.errors import UsageError
from toolwire.middleware.messages import answered_ids, last_reply, refusal
from toolwire.middleware.steps import ModelWrapper, Steps
from toolwire.wire.ids import fresh_id
from toolwire.wire.invalid import gave_up, invalid_calls


class AnswerInvalidCalls(ModelWrapper):
    """Answers each invalid tool call with its reason, so that a run never ends silently on one.

    If a reply has only invalid calls, the model is asked again. In a mixed reply the valid calls run.
    toolwire's agents have this middleware unless you list one yourself.

    Args:
        max_attempts: The number of replies in a row with only invalid calls that raises
            `InvalidToolCallsError`.
    """

    def __init__(self, max_attempts: int = 3) -> None:
        if max_attempts < 1:
            raise UsageError(f"max_attempts has to be at least 1, not {max_attempts}.")
        self.max_attempts = max_attempts

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        _explain_mixed_reply(request)
        earlier: list[Any] = []
        attempts = 0
        while True:
            response = yield (
                request.override(messages=[*request.messages, *earlier]) if earlier else request
            )
            reply, answered = last_reply(response.result)
            if reply is None or not reply.invalid_tool_calls:
                break
            answers = _answers(reply, answered)
            if reply.tool_calls:
                if answered:  # structured output, so there may be no next request
                    response = ModelResponse([*response.result, *answers], response.structured_response)
                break
            attempts += 1
            if attempts == self.max_attempts:
                raise gave_up(invalid_calls(reply), attempts)
            earlier += [*response.result, *answers]
        return (
            ModelResponse([*earlier, *response.result], response.structured_response) if earlier else response
        )


def _answers(reply: AIMessage, following: Sequence[Any]) -> list[ToolMessage]:
    for call in reply.invalid_tool_calls:
        call["id"] = call.get("id") or fresh_id()  # an answer has to name its call
    done = answered_ids(following)
    return [
        refusal(call.id, call.name, call.feedback) for call in invalid_calls(reply) if call.id not in done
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
