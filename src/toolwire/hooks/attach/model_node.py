"""Runs a model node of the user's inside the `wrap_model_call` hooks."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.runtime import get_runtime
from langgraph.types import Command

from toolwire.errors import UsageError
from toolwire.hooks.attach.model_calls import Changed, applied
from toolwire.hooks.attach.node_model import ModelNeeded, NodeModel
from toolwire.hooks.attach.request_changes import RequestChanges
from toolwire.hooks.attach.routes import SENT, Detour
from toolwire.hooks.chain import WrapperChain
from toolwire.hooks.checks import Checks, StrictError
from toolwire.hooks.nodes import (
    ROUTE_KEY,
    Work,
    arun_steps,
    goto_targets,
    invoked,
    join_output,
    run_steps,
    split_output,
)
from toolwire.hooks.pending_state import Writes, join_messages
from toolwire.hooks.results import as_model_result
from toolwire.hooks.state_view import StateView, fields_of, with_field
from toolwire.middleware.invalid_calls import with_checked_calls
from toolwire.middleware.messages import answered_ids, last_reply, not_run
from toolwire.middleware.screening import masked_by_screens
from toolwire.middleware.steps import Steps


class _ModelFound(BaseException):
    """Ends a node at its model call. It is no `Exception`, so the node cannot swallow it."""


@dataclass
class _NodeRun:
    """One run of the node. A wrapper that retries causes several, and the last one counts."""

    response: ModelResponse[Any] | None = None
    messages: list[Any] = field(default_factory=list)
    writes: Writes = field(default_factory=list)
    other_writes: Writes = field(default_factory=list)
    moves: list[Command[Any]] = field(default_factory=list)
    saw_stored_history: bool = False


class AttachedModel:
    """The user's node is the wrappers' handler: it gets their messages, and they get its reply."""

    def __init__(
        self,
        name: str,
        node: Any,
        *,
        view: StateView,
        chain: WrapperChain,
        checks: Checks,
        after_model: Detour,
        node_tools: Mapping[str, BaseTool],
        middleware_tools: Sequence[BaseTool],
    ) -> None:
        self._name = name
        self._node = node
        self._view = view
        self._chain = chain
        self._checks = checks
        self._after_model = after_model
        self._node_tools = node_tools
        self._tools = [*middleware_tools, *node_tools.values()]
        self._model = NodeModel(step=repr)
        self._wrappers_use_model = False

    def steps(self, given: dict[str, Any], config: RunnableConfig) -> Steps[Any]:
        state = fields_of(given[SENT]) if SENT in given else given
        seen = self._view.for_hooks(state)
        history = seen["messages"]
        messages = _with_invalid_calls_answered(history)
        read_by_node = state if SENT in given else self._view.keys_read(self._node.input_schema)
        model = self._model.reading({key: state.get(key) for key in read_by_node}, self._view.key)
        first: ModelRequest[Any] = ModelRequest(
            model=model,
            messages=list(messages),
            tools=list(self._tools),
            state=seen,  # type: ignore[arg-type]
            runtime=get_runtime(),
        )
        last = _NodeRun()

        def input_for(request: ModelRequest[Any]) -> tuple[Any, list[Any]]:
            now = state if request.state is seen else self._view.from_hooks(request.state)
            unchanged = _same(request.messages, history)
            shown = list(state.get(self._view.key) or () if unchanged else request.messages)
            if SENT not in given:
                return self._view.for_node(
                    self._node.input_schema, {**now, self._view.key: list(shown)}
                ), shown
            return given[SENT] if unchanged else with_field(given[SENT], self._view.key, list(shown)), shown

        def ask(request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
            nonlocal last
            last = _NodeRun()
            input, shown = input_for(request)
            writes, moves = split_output((yield from self._run(input, request, first, model)))
            unchanged = _same(request.messages, history)
            new, other_writes = self._view.added_by_node(writes, shown)
            other_writes = [(key, masked_by_screens(value)) for key, value in other_writes]
            last = _NodeRun(ModelResponse(list(new)), new, writes, other_writes, moves, unchanged)
            assert last.response
            return with_checked_calls(request, last.response)

        wrappers = Work(
            lambda: self._chain.run(first, lambda request: run_steps(ask(request))),
            lambda: self._chain.arun(first, lambda request: arun_steps(ask(request))),
        )
        if self._wrappers_use_model:
            yield from self._find_model(model, input_for(first)[0])
        try:
            wrapped = yield wrappers
        except ModelNeeded:
            self._wrappers_use_model = True
            yield from self._find_model(model, input_for(first)[0])
            wrapped = yield wrappers
        untouched = _same(wrapped.answer.result, last.messages) and wrapped.answer is last.response
        if untouched and last.saw_stored_history and not wrapped.commands:
            writes = last.writes
        else:
            writes = _writes_of(as_model_result(wrapped, self._checks.channels), last, history, messages)
            writes = self._view.stored(join_messages(writes, self._checks.channels), state)
        # A node that returns, say, [reply, tool result] has run its calls itself, and keeps its own route.
        own_ending = untouched and not (last.messages and isinstance(last.messages[-1], AIMessage))
        if (targets := goto_targets(last.moves)) or own_ending:
            writes = [*writes, (ROUTE_KEY, [self._after_model.mark(targets, own_ending=own_ending)])]
        return join_output(writes, [move for move in last.moves if move.graph])

    def _find_model(self, model: NodeModel, input: Any) -> Steps[None]:
        """Run the node up to its first model call, which is not made."""

        def stop(called: BaseChatModel, prompt: Any, settings: dict[str, Any]) -> NoReturn:
            model.found = called
            raise _ModelFound

        with suppress(_ModelFound), applied(stop):
            yield from invoked(self._node.runnable, input, get_config())
        if model.found is None:
            raise StrictError(
                f"A middleware uses request.model, but the node {self._name!r} calls no LangChain chat "
                "model. Give that middleware a model of its own."
            )

    def _run(
        self, input: Any, request: ModelRequest[Any], first: ModelRequest[Any], model: NodeModel
    ) -> Steps[Any]:
        changes = RequestChanges(request, first, self._node_tools)

        def change(called: BaseChatModel, prompt: Any, settings: dict[str, Any]) -> Changed | None:
            model.found = model.found or called
            return changes.applied_to(called, prompt, settings) if changes.exist else None

        try:
            with applied(change):
                # Not the task's own config: a wrapper may have changed the callbacks.
                output = yield from invoked(self._node.runnable, input, get_config())
        except GraphBubbleUp:
            raise
        except Exception:
            self._report(changes)
            raise
        self._report(changes)
        return output

    def _report(self, changes: RequestChanges) -> None:
        if changes.missed:
            self._checks.warn(
                f"A middleware changed the {' and the '.join(changes.missed)}, but this did not reach a "
                f"model in the node {self._name!r}. Call a LangChain chat model there "
                "(ChatToolwire.from_stream makes one of your function), or let Hooks.add_loop call the model."
            )
        if changes.unseen_tools:
            self._checks.warn(
                f"A middleware chose among the tools, but was not shown {changes.unseen_tools}, which the "
                f"node {self._name!r} binds. They stay bound. Run them in a ToolNode, and name it in "
                "attach(tools=...)."
            )


def _writes_of(result: Any, last: _NodeRun, history: list[Any], patched: list[Any]) -> Writes:
    response = result
    command: Command[Any] = Command()
    if isinstance(result, ExtendedModelResponse):
        response, command = result.model_response, result.command or command
    if command.goto or command.resume or command.graph:
        raise UsageError(
            "A Command from wrap_model_call can only update the state. To jump, use an after_model hook."
        )
    appended = _same(patched[: len(history)], history)
    patch = patched[len(history) :] if appended else [RemoveMessage(REMOVE_ALL_MESSAGES), *patched]
    writes = [*last.other_writes, ("messages", [*patch, *response.result])]
    if response.structured_response is not None:
        writes.append(("structured_response", response.structured_response))
    return [*writes, *split_output(command)[0]]


def _with_invalid_calls_answered(history: list[Any]) -> list[Any]:
    """LangChain's model node does the same, and `AnswerInvalidCalls` then fills in the reasons."""
    reply, following = last_reply(history)
    if reply is None or not reply.invalid_tool_calls:
        return history
    answered = answered_ids(following)
    calls = [call for call in reply.invalid_tool_calls if call["id"] and call["id"] not in answered]
    answers = [not_run(call["id"], call["name"], "Not run: the call was invalid.") for call in calls]
    after_results = len(history) - len(following) + len(answered)
    return [*history[:after_results], *answers, *history[after_results:]]


def _same(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))
