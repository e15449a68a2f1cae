"""Runs a model node of the user's inside the `wrap_model_call` hooks, and finds the node's own model call."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any
from uuid import UUID

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, SystemMessage
from langchain_core.runnables import RunnableBinding, RunnableConfig, RunnableWithFallbacks
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import register_configure_hook
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.runtime import get_runtime
from langgraph.types import Command

from toolwire.core.errors import UsageError
from toolwire.hooks.agent import OwnStep
from toolwire.hooks.attach.model_calls import Changed, RequestChanges, applied, messages_of, tool_name
from toolwire.hooks.attach.routes import SENT, Detour
from toolwire.hooks.chain import WrapperChain
from toolwire.hooks.checks import Checks, StrictError, as_model_result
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
from toolwire.hooks.plan import Hook, Plan
from toolwire.hooks.state_view import StateView, as_messages, fields_of, with_field
from toolwire.middleware.invalid_calls import with_checked_calls
from toolwire.middleware.messages import answered_ids, last_reply, not_run
from toolwire.middleware.screening import masked_by_screens
from toolwire.middleware.steps import Steps

# The attributes that only a real model can serve. On a `NodeModel` they raise `ModelNeeded`.
_MODEL_ATTRIBUTES = frozenset(
    {
        *("invoke", "ainvoke", "stream", "astream", "batch", "abatch", "generate", "agenerate"),
        *("bind_tools", "with_structured_output", "profile", "_get_ls_params", "_default_config"),
        *("get_num_tokens", "get_num_tokens_from_messages", "get_token_ids"),
    }
)
_NAME_THE_MODEL = "Name the node's own model with attach(llm=...)."


class ModelNeeded(BaseException):
    """A wrapper has used a `request.model` that is not known. No `except Exception` swallows this."""


class NodeModel(OwnStep):
    """Stands for a node's model in `request.model`, where `llm=` has not named it."""

    def __getattribute__(self, name: str) -> Any:
        # `other_state` is unset while LangChain builds the object, and reads its profile.
        if name in _MODEL_ATTRIBUTES and self.other_state is not None:
            raise ModelNeeded
        return super().__getattribute__(name)


def chat_models_in(llm: Any) -> list[BaseChatModel]:
    """The chat models behind `llm`, which may have been given tools, retries, fallbacks or settings."""
    if isinstance(llm, BaseChatModel):
        return [llm]
    if isinstance(llm, RunnableWithFallbacks):
        return [model for runnable in llm.runnables for model in chat_models_in(runnable)]
    if (bound := getattr(llm, "bound", None)) is not None:
        return chat_models_in(bound)
    raise UsageError(f"llm= takes the chat model that the node calls, not a {type(llm).__name__}.")


class ConversationCalls(BaseCallbackHandler):
    """Counts the model calls that carry the conversation, in one run of a node.

    It listens as a callback, so it also sees a run in which nothing is changed. That is how a fallback
    knows, before it sends anything, that the node has two such calls.
    """

    run_inline = True
    ignore_chain = ignore_agent = ignore_retriever = True

    def __init__(self, history: Sequence[Any]) -> None:
        self.has_overlapped = False  # whether one call came after another that had not failed
        self.unfailed: set[UUID] = set()  # the calls that have not failed
        self._history = history

    def is_carried_by(self, prompt: Sequence[BaseMessage], *, binds_graphs_tools: bool = False) -> bool:
        """Whether a prompt holds the history's last message, and not only a quotation of its text."""
        if not self._history:
            return True
        last = self._history[-1]
        last_id = getattr(last, "id", None)
        if any(message is last or (last_id and message.id == last_id) for message in prompt):
            return True
        # A node that converts its messages, to dicts for example, loses their ids.
        history, sent = _turns(as_messages(list(self._history))), _turns(prompt)
        if binds_graphs_tools:
            return bool(history) and history[-1] in sent
        # A single equal text is no proof if the node had a message object to pass. A side call such as
        # `judge.invoke(last.text)` sends the same text.
        return sent == history and (len(history) > 1 or not isinstance(last, BaseMessage))

    @contextmanager
    def listening(self) -> Iterator[None]:
        listener = _listener()
        token = listener.set(self)
        try:
            yield
        finally:
            listener.reset(token)

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **details: Any) -> None:
        if any(map(self.is_carried_by, messages)):
            self.has_overlapped |= bool(self.unfailed)
            self.unfailed.add(run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        self.unfailed.discard(run_id)


@cache
def _listener() -> ContextVar[BaseCallbackHandler | None]:
    """LangChain gives each run the handler that this variable holds."""
    variable: ContextVar[BaseCallbackHandler | None] = ContextVar("toolwire_model_listener", default=None)
    register_configure_hook(variable, inheritable=False)
    return variable


def _turns(messages: Collection[BaseMessage]) -> list[tuple[str, str]]:
    return [
        (message.type, str(message.text)) for message in messages if not isinstance(message, SystemMessage)
    ]


@dataclass
class _NodeRun:
    """One run of the node. A wrapper that retries causes several, and the last one counts."""

    response: ModelResponse[Any] | None = None
    messages: list[Any] = field(default_factory=list)
    writes: Writes = field(default_factory=list)
    other_writes: Writes = field(default_factory=list)
    moves: list[Command[Any]] = field(default_factory=list)
    saw_stored_history: bool = False
    # Kept from one run to the next: the node has made two calls that each carried the conversation.
    is_ambiguous: bool = False


class AttachedModel:
    """The user's node is the wrappers' handler: it gets their messages, and they get its reply."""

    def __init__(
        self,
        name: str,
        node: Any,
        *,
        view: StateView,
        llm: Any,
        plan: Plan,
        checks: Checks,
        after_model: Detour,
        node_tools: Mapping[str, BaseTool],
        middleware_tools: Sequence[BaseTool],
    ) -> None:
        self._name = name
        self._node = node
        self._view = view
        self._llm = llm
        self._named_models = [] if llm is None else chat_models_in(llm)
        self._hooks = plan.hooks["wrap_model_call"]
        self._may_change_calls = plan.has_listed_model_wrapper
        self._checks = checks
        self._after_model = after_model
        self._node_tools = node_tools
        self._tools = [*middleware_tools, *node_tools.values()]
        self._model = NodeModel(step=repr)

    def steps(self, given: dict[str, Any], config: RunnableConfig) -> Steps[Any]:
        state = fields_of(given[SENT]) if SENT in given else given
        hook_state = self._view.for_hooks(state)
        history = hook_state["messages"]
        messages = _with_invalid_calls_answered(history)
        read_by_node = state if SENT in given else self._view.keys_read(self._node.input_schema)
        stand_in = self._model.with_state({key: state.get(key) for key in read_by_node}, self._view.key)
        first: ModelRequest[Any] = ModelRequest(
            model=stand_in,
            messages=list(messages),
            tools=list(self._tools),
            state=hook_state,  # type: ignore[arg-type]
            runtime=get_runtime(),
        )
        last = _NodeRun()

        def input_for(request: ModelRequest[Any]) -> tuple[Any, list[Any]]:
            """The node's input for a request, and the history that it holds."""
            key = self._view.key
            unchanged = _same(request.messages, history)
            shown = list((state.get(key) or ()) if unchanged else request.messages)
            if SENT in given:
                payload = given[SENT] if unchanged else with_field(given[SENT], key, list(shown))
                return payload, shown
            current = state if request.state is hook_state else self._view.from_hooks(request.state)
            return self._view.for_node(self._node.input_schema, {**current, key: list(shown)}), shown

        def ask(request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
            nonlocal last
            last = _NodeRun(is_ambiguous=last.is_ambiguous)
            request = self._with_stand_in(request, stand_in)
            input, shown = input_for(request)
            changes = RequestChanges(request, first, self._node_tools)
            writes, moves = split_output((yield from self._run(input, shown, changes, last)))
            unchanged = _same(request.messages, history)
            new, other_writes = self._view.added_by_node(writes, shown)
            other_writes = [(key, masked_by_screens(value)) for key, value in other_writes]
            last = _NodeRun(
                ModelResponse(list(new)), new, writes, other_writes, moves, unchanged, last.is_ambiguous
            )
            assert last.response
            return with_checked_calls(request, last.response)

        chain = WrapperChain(tuple(self._hiding_llm(hook, stand_in) for hook in self._hooks), self._checks)
        start = first if self._llm is None else first.override(model=self._llm)
        try:
            wrapped = yield Work(
                lambda: chain.run(start, lambda request: run_steps(ask(request))),
                lambda: chain.arun(start, lambda request: arun_steps(ask(request))),
            )
        except ModelNeeded:
            raise StrictError(
                f"A middleware uses request.model, which is not known for the node {self._name!r}. "
                f"{_NAME_THE_MODEL}"
            ) from None
        untouched = _same(wrapped.answer.result, last.messages) and wrapped.answer is last.response
        if untouched and last.saw_stored_history and not wrapped.commands:
            writes = last.writes
        else:
            writes = _writes_of(as_model_result(wrapped, self._checks.channels), last, history, messages)
            writes = self._view.stored(join_messages(writes, self._checks.channels), state)
        # A node that returns, say, [reply, tool result] has run its calls itself, and keeps its own route.
        keeps_route = untouched and not (last.messages and isinstance(last.messages[-1], AIMessage))
        targets = goto_targets(last.moves)
        if targets or keeps_route:
            writes = [*writes, (ROUTE_KEY, [self._after_model.mark(targets, own_ending=keeps_route)])]
        return join_output(writes, [move for move in last.moves if move.graph])

    def _with_stand_in(self, request: ModelRequest[Any], stand_in: NodeModel) -> ModelRequest[Any]:
        """The request with the stand-in for `llm`, which means "whichever model the node calls"."""
        model: Any = request.model
        if self._llm is None:
            return request
        if model is self._llm:
            return request.override(model=stand_in)
        if isinstance(model, RunnableBinding) and model.bound is getattr(self._llm, "bound", self._llm):
            # A wrapper has called `request.model.bind(...)`. What it added becomes model settings.
            old = self._llm.kwargs if isinstance(self._llm, RunnableBinding) else {}
            added = {key: value for key, value in model.kwargs.items() if key not in old or old[key] != value}
            return request.override(model=stand_in, model_settings=added | request.model_settings)
        return request

    def _hiding_llm(self, hook: Hook, stand_in: NodeModel) -> Hook:
        """Give a cache the stand-in for `llm`, so that its key covers the state that the node reads."""
        if self._llm is None or not hook.leads_to_model:
            return hook

        def hiding(method: Any) -> Callable[..., Any]:
            return lambda request, handler: method(self._with_stand_in(request, stand_in), handler)

        return replace(hook, sync=hiding(hook.sync), async_=hiding(hook.async_))

    def _run(self, input: Any, history: list[Any], changes: RequestChanges, run: _NodeRun) -> Steps[Any]:
        """Run the node, with `changes` applied to its own model call."""
        calls = ConversationCalls(history)
        changed: list[BaseChatModel] = []
        side_calls: list[BaseChatModel] = []

        def change(called: BaseChatModel, prompts: list[Any], settings: dict[str, Any]) -> Changed | None:
            if not self._is_main_call(called, prompts, settings, calls):
                side_calls.append(called)
                return None
            # After a failed call, another model is the node's own fallback.
            run.is_ambiguous |= bool(calls.unfailed and changed and called is not changed[-1])
            self._refuse_if_ambiguous(run, changes)
            changed.append(called)
            return changes.applied_to(called, prompts, settings)

        self._refuse_if_ambiguous(run, changes)
        listens = self._llm is None and self._may_change_calls
        try:
            with (
                applied(change if changes.has_changes else None),
                calls.listening() if listens else nullcontext(),
            ):
                # Not the task's own config: a wrapper may have changed the callbacks.
                output = yield from invoked(self._node.runnable, input, get_config())
        except GraphBubbleUp:
            raise
        except Exception:
            if changed or not side_calls:  # If not, a side call may have failed before the node's own.
                self._report(changes)
            raise
        finally:
            run.is_ambiguous |= calls.has_overlapped and not changes.has_changes
        self._refuse_if_ambiguous(run, changes)  # The node may have caught the error.
        if changes.missed and side_calls and not changed and self._llm is None:
            raise StrictError(
                f"A middleware changed the request, but no model call in the node {self._name!r} carries "
                f"the conversation, so it is unclear which one to change. {_NAME_THE_MODEL}"
            )
        self._report(changes)
        return output

    def _is_main_call(
        self, called: BaseChatModel, prompts: list[Any], settings: dict[str, Any], calls: ConversationCalls
    ) -> bool:
        """Whether this is the node's main model call, and not a side call such as a judge's."""
        if self._llm is not None:
            return any(called is model for model in self._named_models)
        binds = any(tool_name(tool) in self._node_tools for tool in settings.get("tools") or ())
        return any(calls.is_carried_by(messages_of(prompt), binds_graphs_tools=binds) for prompt in prompts)

    def _refuse_if_ambiguous(self, run: _NodeRun, changes: RequestChanges) -> None:
        if run.is_ambiguous and changes.has_changes:
            raise StrictError(
                f"A middleware changed the request, but several model calls in the node {self._name!r} carry "
                f"the conversation, so it is unclear which one to change. {_NAME_THE_MODEL}"
            )

    def _report(self, changes: RequestChanges) -> None:
        """Warn about the changes that did not reach the model."""
        if changes.missed:
            model = "a LangChain chat model" if self._llm is None else "the very model that llm= names"
            self._checks.warn(
                f"A middleware changed the {' and the '.join(changes.missed)}, but this did not reach a "
                f"model in the node {self._name!r}. Call {model} there "
                "(ChatToolwire.from_stream makes one of your function), or let Hooks.add_loop call the model."
            )
        if changes.unseen_tools:
            self._checks.warn(
                f"A middleware chose among the tools, but was not shown {changes.unseen_tools}, which the "
                f"node {self._name!r} binds. They stay bound. Run them in a ToolNode, and name it in "
                "attach(tools=...)."
            )


def _writes_of(result: Any, last: _NodeRun, history: list[Any], patched: list[Any]) -> Writes:
    """The node's state writes after wrappers have changed its request or its reply.

    `patched` is `history` with results added for its invalid calls. Those results are stored too.
    """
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
    """Add a placeholder result for each unanswered invalid call of the last reply.

    LangChain's model node does the same, and `AnswerInvalidCalls` then fills in the reasons.
    """
    reply, following = last_reply(history)
    if reply is None or not reply.invalid_tool_calls:
        return history
    answered = answered_ids(following)
    calls = [call for call in reply.invalid_tool_calls if call["id"] and call["id"] not in answered]
    answers = [not_run(call["id"], call["name"], "Not run: the call was invalid.") for call in calls]
    after_results = len(history) - len(following) + len(answered)
    return [*history[:after_results], *answers, *history[after_results:]]


def _same(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Whether both hold the very same objects."""
    return len(left) == len(right) and all(map(operator.is_, left, right))
