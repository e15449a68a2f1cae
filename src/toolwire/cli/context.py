"""Keeps each request of `chat` and `run` within the model's context. The stored thread stays whole."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse, ToolSearchMiddleware
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool

from toolwire.client.endpoint import Endpoint
from toolwire.client.ollama import listed_context
from toolwire.core.conversation import text_message
from toolwire.core.history.reading import read_history
from toolwire.core.history.tokens import estimate
from toolwire.core.tools import read_tools
from toolwire.langchain.chat import ChatToolwire
from toolwire.langchain.settings import core_of
from toolwire.middleware.messages import is_from_user
from toolwire.middleware.result_limit import shortened
from toolwire.middleware.steps import ModelWrapper, Steps


def context_size(model: ChatToolwire) -> int | None:
    """The context size in tokens: from the model's profile if it is hosted, else from its server."""
    source = core_of(model).source
    if (known := (model.profile or {}).get("max_input_tokens")) or not isinstance(source, Endpoint):
        return known
    return listed_context(source.listed_models(), model.model) or source.facts(model.model).context


# Only for a first guess at how far to shorten results. They are shortened further until the estimate fits.
_BYTES_PER_TOKEN = 3.3
_LONGEST_RESERVE = 8192
_SHORTEST_RESULT = 200  # characters


def fitting_middleware(context: int | None, reply_tokens: int | None, tools: list[BaseTool]) -> list[Any]:
    """The middleware that keeps requests within `context` tokens, with room left for the reply.

    If the tools would fill over half of a request, the model gets a tool to search for them instead.
    """
    if context is None:
        return [ContextFit(None)]
    reserve = reply_tokens or min(context // 5, _LONGEST_RESERVE)
    budget = context - min(reserve, context // 2)
    if sum(map(_tool_tokens, tools)) <= budget / 2:
        return [ContextFit(budget)]
    names = [tool.name for tool in tools]
    listed = (
        f" There are: {', '.join(names)}."
        if estimate([text_message("user", ", ".join(names))]) <= budget / 8
        else ""
    )
    description = f"Find tools by name or by what they do. You can call them after the search.{listed}"
    with warnings.catch_warnings(action="ignore"):  # LangChain says that it is in beta.
        search = ToolSearchMiddleware(searchable_tools=names, search_tool_description=description)
    return [search, ContextFit(budget, searchable=names)]


class ContextFit(ModelWrapper):
    """Shortens results, and leaves out the oldest messages and the found tools that were used longest ago.

    Args:
        budget: The tokens that a request may have. It shrinks whenever the server reports an overflow.
    """

    def __init__(self, budget: int | None, searchable: Iterable[str] = ()) -> None:
        self._budget: float | None = budget
        self._searchable = set(searchable)

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        budget = self._budget
        fitted = request if budget is None else self._fitted(request, budget)
        while True:
            try:
                response: ModelResponse[Any] = yield fitted
            except ContextOverflowError:
                refused = _request_tokens(fitted)
                budget = refused * 0.6
                fitted = self._fitted(request, budget)
                if _request_tokens(fitted) >= refused:
                    raise
            else:
                # Kept only after a success, since one oversized message says nothing of the context's size.
                self._budget = budget
                return response

    def _fitted(self, request: ModelRequest[Any], budget: float) -> ModelRequest[Any]:
        bare = request.override(tools=self._recent_tools(request, budget / 2), messages=[])
        room = budget - _request_tokens(bare)
        longest = max(room / 2 * _BYTES_PER_TOKEN, _SHORTEST_RESULT)
        while True:
            messages = [
                shortened(message, int(longest)) if isinstance(message, ToolMessage) else message
                for message in request.messages
            ]
            messages = _latest(messages, room)
            if sum(map(_message_tokens, messages)) <= room or longest < 2 * _SHORTEST_RESULT:
                return bare.override(messages=messages)
            longest /= 2

    def _recent_tools(self, request: ModelRequest[Any], room: float) -> list[Any]:
        """The request's tools, with only as many searchable ones as fit in `room`, the latest used first."""
        found = {
            tool.name: tool
            for tool in request.tools
            if isinstance(tool, BaseTool) and tool.name in self._searchable
        }
        dropped = set(found)
        for name in dict.fromkeys([*_newest_names(request.messages), *found]):
            if name not in found:
                continue
            room -= _tool_tokens(found[name])
            if room >= 0 or len(dropped) == len(found):  # The first is kept even if it does not fit.
                dropped.remove(name)
        return [tool for tool in request.tools if getattr(tool, "name", None) not in dropped]


def _newest_names(messages: Sequence[Any]) -> Iterator[str]:
    """The names of the tools that were called or that a search found, the newest first."""
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            yield from (call["name"] for call in message.tool_calls)
        elif isinstance(message, ToolMessage) and isinstance(message.artifact, list):
            yield from (name for name in message.artifact if isinstance(name, str))


def _latest(messages: list[Any], room: float) -> list[Any]:
    """The newest messages that fit in `room` tokens.

    The user's last message and the newest round always stay, and a reply stays with its results.
    """
    rounds: list[list[Any]] = []
    for message in messages:
        if isinstance(message, ToolMessage) and rounds:
            rounds[-1].append(message)
        else:
            rounds.append([message])
    sizes = [sum(map(_message_tokens, messages_of_round)) for messages_of_round in rounds]
    if sum(sizes) <= room:
        return messages
    is_question = [is_from_user(messages_of_round[0]) for messages_of_round in rounds]
    question = max((index for index, found in enumerate(is_question) if found), default=-1)
    # Messages are dropped in large steps, so that the prompt's start seldom changes and stays in the server's
    # prefix cache.
    step = max(room / 4, 1)
    excess = math.ceil((sum(sizes) - room) / step) * step
    first = 0
    # Beyond the excess, rounds are dropped until the history starts with a message of the user.
    while first < len(rounds) - 1 and (excess > 0 or (first < question and not is_question[first])):
        if first != question:
            excess -= sizes[first]
        first += 1
    return [
        message
        for index, kept in enumerate(rounds)
        if index >= first or index == question
        for message in kept
    ]


def _request_tokens(request: ModelRequest[Any]) -> float:
    messages = [request.system_message, *request.messages] if request.system_message else request.messages
    return sum(map(_message_tokens, messages)) + sum(map(_tool_tokens, request.tools))


def _message_tokens(message: BaseMessage) -> float:
    return estimate(read_history([message]))


def _tool_tokens(tool: Any) -> float:
    return estimate([], read_tools([tool if isinstance(tool, dict) else convert_to_openai_tool(tool)]))
