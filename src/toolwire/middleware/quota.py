"""Ends a conversation that has grown too long."""

from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse, hook_config
from langchain_core.messages import AIMessage, SystemMessage, ToolMessage

from toolwire.core.errors import UsageError
from toolwire.middleware.messages import answered_ids, ending, last_reply, not_run, with_text_added
from toolwire.middleware.steps import ModelWrapper, Steps


class MessageQuota(ModelWrapper):
    """Ends the run with a fixed reply, instead of calling the model, once the thread is full.

    Args:
        max_messages: The number of messages, of any kind, at which the model is no longer asked.
        warn_at: The number from which `warning` is added to the system prompt. It is not stored.
        reply: What the user is told.
        warning: What the model is told.
    """

    def __init__(
        self,
        max_messages: int,
        *,
        warn_at: int | None = None,
        reply: str = "This conversation has reached its length limit. Please start a new one.",
        warning: str = "This conversation is getting long and will soon end. Finish your work and answer.",
    ) -> None:
        if max_messages < 1:
            raise UsageError(f"max_messages has to be at least 1, not {max_messages}.")
        if warn_at is not None and warn_at >= max_messages:
            raise UsageError(f"warn_at ({warn_at}) has to be below max_messages ({max_messages}).")
        self.max_messages = max_messages
        self.warn_at = warn_at
        self._reply = reply
        self._warning = warning

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        if len(state["messages"]) < self.max_messages:
            return None
        return ending(state, [*_close_open_calls(state["messages"]), AIMessage(self._reply)])

    async def abefore_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return self.before_model(state, runtime)

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        if self.warn_at is not None and len(request.state["messages"]) >= self.warn_at:
            system = request.system_message
            warned = with_text_added(system, self._warning) if system else SystemMessage(self._warning)
            request = request.override(system_message=warned)
        response: ModelResponse[Any] = yield request
        return response


def _close_open_calls(messages: list[Any]) -> list[ToolMessage]:
    """An error result for each unanswered call of the last reply, since providers demand a result."""
    reply, following = last_reply(messages)
    if reply is None:
        return []
    done = answered_ids(following)
    calls: list[Any] = [*reply.tool_calls, *reply.invalid_tool_calls]
    return [
        not_run(call["id"], call["name"], "Not run: the conversation has reached its length limit.")
        for call in calls
        if call["id"] and call["id"] not in done
    ]
