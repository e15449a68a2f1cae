"""Asks the model again when its answer fails a check."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, HumanMessage

from toolwire.core.conversation import WRITTEN_BY
from toolwire.core.errors import UsageError
from toolwire.core.rules.asking import AskingPolicy, Flaw
from toolwire.middleware.messages import last_reply, since_user_spoke
from toolwire.middleware.steps import BlockingCall, ModelWrapper, Steps


class Reask(ModelWrapper):
    """Checks each final answer, and gives the model feedback on one that fails.

    Failed answers and their feedback stay in the thread.

    Args:
        check: A function of the `AIMessage`, sync or async. It returns the feedback, or None to accept.
        max_retries: How often the model is asked again for one user message.
        fallback: The answer to give if the last try fails too. Without it, the last try is the answer.
            Both have the feedback in `response_metadata["failed_check"]`.
        name: Tells two checks of one agent apart.
    """

    def __init__(
        self,
        check: Callable[[AIMessage], str | Awaitable[str | None] | None],
        *,
        max_retries: int = 2,
        fallback: str | None = None,
        name: str | None = None,
    ) -> None:
        if max_retries < 0:
            raise UsageError(f"max_retries cannot be negative, and is {max_retries}.")
        self._check = check
        self.max_retries = max_retries
        self._fallback = fallback
        self._name = name

    @property
    def name(self) -> str:
        return self._name or super().name

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        if self._fallback is not None and request.response_format is not None:
            raise UsageError(
                f"The fallback of {self.name} is text, which cannot stand for structured output. "
                "Leave it out, and look for 'failed_check' in the reply's response_metadata."
            )
        policy = AskingPolicy(self.max_retries, raise_on_failure=False)
        added: list[Any] = []
        while True:
            response = yield request.override(messages=[*request.messages, *added])
            added += response.result
            answer = _final_answer(response)
            if answer is None:
                break
            verdict = yield BlockingCall(self._check, answer)
            feedback = self._as_feedback(verdict)
            if not feedback:
                break
            earlier = self._earlier_tries([*request.messages, *added])
            if policy.next_step(Flaw("failed_check", feedback), earlier) == "ask":
                added.append(HumanMessage(feedback, response_metadata={WRITTEN_BY: self.name}))
                continue
            if self._fallback is not None:
                answer = AIMessage(self._fallback)
                added.append(answer)
            answer.response_metadata["failed_check"] = feedback
            break
        return ModelResponse(added, response.structured_response)

    def _as_feedback(self, verdict: object) -> str | None:
        if verdict is None or isinstance(verdict, str):
            return verdict
        raise UsageError(f"The check of {self.name} has to return the feedback or None, not {verdict!r}.")

    def _earlier_tries(self, messages: Sequence[Any]) -> list[str]:
        """One entry for each time that this check has failed since the user's last message.

        They are counted in the history, so that the limit holds when the model calls tools between tries.
        """
        writers = (message.response_metadata.get(WRITTEN_BY) for message in since_user_spoke(messages))
        return ["failed_check" for writer in writers if writer == self.name]


def _final_answer(response: ModelResponse[Any]) -> AIMessage | None:
    """The reply, if it is an answer to check: not one that calls tools, or that a guard has blocked."""
    reply, _ = last_reply(response.result)
    if reply is None or "blocked_by" in reply.response_metadata:
        return None
    has_calls = reply.tool_calls or reply.invalid_tool_calls
    return reply if response.structured_response is not None or not has_calls else None
