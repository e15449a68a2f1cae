"""Keeps listed words from the model, and from its answers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from langchain.agents.middleware import ModelRequest, ModelResponse, hook_config
from langchain_core.messages import AIMessage, BaseMessage
from pydantic import TypeAdapter

from toolwire.core.errors import UsageError
from toolwire.middleware.messages import ending, has_user_role, is_from_user, last_reply
from toolwire.middleware.screening import Screen, screened
from toolwire.middleware.steps import ModelWrapper, Steps
from toolwire.middleware.words import WordList, masked_message

_WITHHELD = "[This message was withheld.]"
_ANY: TypeAdapter[Any] = TypeAdapter(Any)


class WordGuard(ModelWrapper):
    """Ends the run with a fixed reply when the user's input holds a listed word or pattern.

    The blocked message is replaced in the thread, so no later request holds it either.

    Args:
        words: Words, phrases and compiled patterns. Case and full-width forms make no difference.
        reply: What the user is told.
        check_input: False checks only the output.
        output: "block" replaces an answer that contains a listed word with `reply`, and "mask" replaces
            only the word with `mask`. Streams and callbacks get the answer whole, once it is checked.
        mask: The text that replaces a masked word.
        whole_words: False also finds a word inside a longer one.
        name: Tells two guards of one agent apart.
    """

    def __init__(
        self,
        words: Iterable[str | re.Pattern[str]],
        *,
        reply: str = "Sorry, I can't help with that.",
        check_input: bool = True,
        output: Literal["block", "mask"] | None = None,
        mask: str = "***",
        whole_words: bool = True,
        name: str | None = None,
    ) -> None:
        if output not in ("block", "mask", None):
            raise UsageError(f"output has to be 'block', 'mask' or None, not {output!r}.")
        self._words = WordList(words, whole_words=whole_words)
        self._reply = reply
        self._check_input = check_input
        self._output = output
        self._mask = mask
        self._name = name

    @property
    def name(self) -> str:
        return self._name or super().name

    @hook_config(can_jump_to=["end"])
    def before_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        # The whole history, since a client that keeps it may send a blocked message again.
        return self._screen(state, state["messages"])

    @hook_config(can_jump_to=["end"])
    def before_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        reply, new = last_reply(state["messages"])
        if reply and not new and reply.response_metadata.get("blocked_by") == self.name:
            return {"jump_to": "end"}  # Otherwise an agent with response_format would keep asking the model.
        return self._screen(state, new)

    def _screen(self, state: Any, messages: Sequence[Any]) -> dict[str, Any] | None:
        """The update that replaces each user message that holds a listed word.

        If the model has not answered that message yet, the update also ends the run with the fixed reply.
        """
        if not self._check_input:
            return None
        found = [
            message
            for message in messages
            if has_user_role(message) and message.content != _WITHHELD and self._holds_word(message)
        ]
        if not found:
            return None
        replacements = list(map(self._replacement, found))
        unanswered = {id(message) for message in last_reply(messages)[1] if is_from_user(message)}
        if unanswered.isdisjoint(map(id, found)):
            return {"messages": replacements}
        return ending(state, [*replacements, self._blocked_reply()])

    def _replacement(self, message: BaseMessage) -> BaseMessage:
        # A summary is masked, not skipped, because a client can make its own message look like one.
        if not is_from_user(message) and not self._holds_word(masked := self._masked(message)):
            return masked
        return message.model_copy(update={"content": _WITHHELD, "additional_kwargs": {}})

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        if self._output is None:
            response: ModelResponse[Any] = yield request
            return response
        with screened(Screen(self._checked, self._masked_text)):
            response = yield request
        return self._checked(response)

    def _checked(self, response: ModelResponse[Any]) -> ModelResponse[Any]:
        """The response as it may be shown: with listed words masked, or replaced by the fixed reply."""
        written = [message for message in response.result if not has_user_role(message)]
        may_mask = self._output == "mask" and response.structured_response is None
        # Check parsed values too: a word may be escaped, as in "\u0068ack", or be only in a call's arguments.
        values = _leaves(_ANY.dump_python(response.structured_response, fallback=str))
        if may_mask or not (any(map(self._holds_word, written)) or any(map(self._words.found_in, values))):
            masked = [
                message if has_user_role(message) else self._masked(message) for message in response.result
            ]
            # A word that is split over two parts, as in ["ha", "ck"], cannot be masked, so it blocks.
            if not any(self._holds_word(message) for message in masked if not has_user_role(message)):
                return ModelResponse(masked, response.structured_response)
        reply, _ = last_reply(response.result)
        blocked = self._blocked_reply()
        if reply:  # It was paid for, and callbacks count usage by the model's name.
            blocked.id, blocked.usage_metadata = reply.id, reply.usage_metadata
            if model := reply.response_metadata.get("model_name"):
                blocked.response_metadata["model_name"] = model
        return ModelResponse([blocked])

    def _blocked_reply(self) -> AIMessage:
        return AIMessage(self._reply, response_metadata={"blocked_by": self.name})

    def _holds_word(self, message: BaseMessage) -> bool:
        parts = [message.content] if isinstance(message.content, str) else message.content
        found = (part if isinstance(part, str) else part.get("text") for part in parts)
        texts = [text for text in found if isinstance(text, str)]
        # Providers join parts with or without a newline: ["ha", "ck"] and ["top", "secret"] both count.
        return any(map(self._words.found_in, {"\n".join(texts), "".join(texts)}))

    def _masked(self, message: BaseMessage) -> BaseMessage:
        """Reasoning is shown to users too. A word there is masked, and never blocks the answer."""
        return masked_message(message, self._masked_text)

    def _masked_text(self, text: str) -> str:
        return self._words.masked(text, self._mask)


def _leaves(value: object) -> Iterator[str]:
    """Every key and scalar of a nested value, as a string."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield str(value)


def checks_output(guard: WordGuard) -> bool:
    return guard._output is not None
