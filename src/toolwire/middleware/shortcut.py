"""Sends a recognised request straight to a tool."""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import BaseTool

from toolwire.core.errors import UsageError
from toolwire.core.history.repair import fresh_id
from toolwire.middleware.messages import is_from_user, last_reply
from toolwire.middleware.steps import BlockingCall, ModelWrapper, Steps

# `HumanInTheLoopMiddleware` puts a note with these words before the result of an edited call.
_EDITED = " Executed instead: "


class Shortcut(ModelWrapper):
    """Calls a tool, without asking the model, when the user's text meets a rule.

    The call takes the place of the model's reply, so approval and every other hook still see it.

    Args:
        rule: A pattern that the whole text has to match, whose named groups are the arguments. Or a
            function of the text, sync or async, that returns the arguments or None.
        tool: The tool, or its name.
        direct: Give the tool's result as the answer. Otherwise the model writes the answer from the
            result. It always does if the call fails, is edited or is rejected.
        name: Tells two shortcuts to one tool apart.
    """

    def __init__(
        self,
        rule: str | re.Pattern[str] | Callable[[str], Any],
        tool: str | BaseTool | Callable[..., Any],
        *,
        direct: bool = False,
        name: str | None = None,
    ) -> None:
        self._rule = rule if callable(rule) else _rule_from_pattern(rule)
        if isinstance(tool, str):
            self._tool = tool
        else:
            self._tool = tool.name if isinstance(tool, BaseTool) else tool.__name__
        self._direct = direct
        self._name = name

    @property
    def name(self) -> str:
        return self._name or f"{super().name}[{self._tool}]"

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        if self._direct and (result := self._direct_result(request.messages)):
            return ModelResponse([AIMessage(result.text)])
        if (text := _new_user_text(request)) is not None:
            arguments = yield BlockingCall(self._rule, text)
            if arguments is not None and arguments is not False and self._is_offered(request):
                return ModelResponse([self._call(arguments)])
        response: ModelResponse[Any] = yield request
        return response

    def _call(self, arguments: object) -> AIMessage:
        if not isinstance(arguments, Mapping):
            raise UsageError(f"The rule of {self.name} has to return a dict or None, not {arguments!r}.")
        call = {"name": self._tool, "args": dict(arguments), "id": fresh_id()}
        return AIMessage("", tool_calls=[call], response_metadata={"shortcut": self.name})

    def _direct_result(self, messages: list[Any]) -> ToolMessage | None:
        """The result of this shortcut's call, if that ends the history, succeeded and was not edited."""
        reply, following = last_reply(messages)
        if reply and reply.response_metadata.get("shortcut") == self.name and len(following) == 1:
            result = following[0]
            if isinstance(result, ToolMessage) and result.status == "success" and _EDITED not in result.text:
                return result
        return None

    def _is_offered(self, request: ModelRequest[Any]) -> bool:
        """If another middleware has hidden the tool from the model, the shortcut must not call it."""
        offered = [tool.name for tool in request.tools if isinstance(tool, BaseTool)]
        if self._tool not in offered:
            warnings.warn(
                f"{self.name} matched, but {self._tool!r} is not among the tools on offer, {offered}. "
                "The model is asked instead.",
                stacklevel=1,
            )
        return self._tool in offered


def _new_user_text(request: ModelRequest[Any]) -> str | None:
    """The user's latest text, or None if a reply follows it in the thread or in this request."""
    stored = request.state["messages"]
    if not stored or not is_from_user(stored[-1]):
        return None
    for message in reversed(request.messages):
        if isinstance(message, AIMessage):
            break
        if is_from_user(message) and message.id == stored[-1].id:
            return str(message.text)
    return None


def _rule_from_pattern(pattern: str | re.Pattern[str]) -> Callable[[str], dict[str, str] | None]:
    """Make a rule from a pattern: if the whole text matches, its named groups are the arguments."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UsageError(f"The rule {pattern!r} is not a valid pattern: {error}.") from error

    def rule(text: str) -> dict[str, str] | None:
        match = compiled.fullmatch(text.strip())
        if not match:
            return None
        return {key: value for key, value in match.groupdict().items() if value is not None}

    return rule
