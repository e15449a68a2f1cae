"""`create_agent`, and the stand-in middleware from which LangChain builds the agent's graph.

LangChain keeps the model call, structured output and all routing. In place of the user's middleware
it gets one stand-in for each name that owns graph nodes. The first stand-in runs all the wrappers.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, Self
from uuid import uuid4

from langchain.agents import create_agent as langchain_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    InputAgentState,
    ModelRequest,
    ModelResponse,
    OutputAgentState,
    ToolCallRequest,
    TracePolicy,
    hook_config,
    omit_payload,
)
from langchain.agents.middleware.types import ResponseT
from langchain.agents.structured_output import ProviderStrategy, ResponseFormat
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.tools import BaseTool
from langgraph.cache.base import BaseCache
from langgraph.graph.state import CompiledStateGraph
from langgraph.store.base import BaseStore
from langgraph.types import Checkpointer
from langgraph.typing import ContextT
from pydantic import Field
from typing_extensions import TypedDict

from toolwire.core.errors import HistoryError, UsageError
from toolwire.hooks.approval import ReviewState, ToolTask
from toolwire.hooks.chain import WrapperChain
from toolwire.hooks.checks import Checks, as_model_result, with_listed_result
from toolwire.hooks.compiled import Agent, HookedGraph, HookLayout
from toolwire.hooks.nodes import arun_steps, handled, run_steps
from toolwire.hooks.phase import Phase
from toolwire.hooks.plan import WRAPPERS, Hook, Middleware, Plan
from toolwire.langchain.messages import to_langchain
from toolwire.middleware.cache import run_settings
from toolwire.middleware.invalid_calls import with_checked_calls
from toolwire.middleware.steps import BlockingCall, Steps

_NO_PAYLOAD = TracePolicy(process_inputs=omit_payload, process_outputs=omit_payload)


def create_agent(
    model: str | BaseChatModel,
    tools: Sequence[BaseTool | Callable[..., Any] | dict[str, Any]] | None = None,
    *,
    system_prompt: str | SystemMessage | None = None,
    middleware: Sequence[AgentMiddleware[Any, Any, Any]] = (),
    response_format: ResponseFormat[ResponseT] | type[ResponseT] | dict[str, Any] | None = None,
    state_schema: type[Any] | None = None,
    context_schema: type[ContextT] | None = None,
    checkpointer: Checkpointer | None = None,
    store: BaseStore | None = None,
    interrupt_before: list[str] | None = None,
    interrupt_after: list[str] | None = None,
    debug: bool = False,
    name: str | None = None,
    cache: BaseCache[Any] | None = None,
    transformers: Sequence[Any] | None = None,
    fuse: bool = True,
    strict: bool = False,
) -> CompiledStateGraph[AgentState[ResponseT], ContextT, InputAgentState, OutputAgentState[ResponseT]]:
    """Build an agent as `langchain.agents.create_agent` does, with its hooks checked and traceable.

    The hooks of a phase share one graph node, and so one checkpoint. A hook gets a node of its own if
    its middleware asks for human approval or is marked with `pausing`, or if `interrupt_before` or
    `interrupt_after` names it. Invalid tool calls are answered, as by `AnswerInvalidCalls()`.

    Every argument but these two is LangChain's.

    Args:
        fuse: False gives every hook a node of its own, as in LangChain's graph.
        strict: Raise `UsageError` for a mistake in a hook, instead of a `HookWarning`.
    """
    breakpoints = {*(interrupt_before or ()), *(interrupt_after or ())}
    plan = Plan(middleware, fuse=fuse and "*" not in breakpoints, apart=breakpoints)
    stand_ins = StandIns(plan, tools, response_format, strict=strict)
    stand_ins.checks.check_stack()
    agent = stand_ins.build(
        model,
        system_prompt=system_prompt,
        state_schema=state_schema,
        context_schema=context_schema,
        checkpointer=checkpointer,
        store=store,
        interrupt_before=interrupt_before,
        interrupt_after=interrupt_after,
        debug=debug,
        name=name,
        cache=cache,
        transformers=transformers,
    )
    layout = HookLayout(history_keys=["messages"], may_leave_calls_waiting=stand_ins.wraps_tools)
    layout.entries["model"] = stand_ins.first_node
    for phase in stand_ins.phases:
        layout.add_phase(phase, "", lambda name, rest: rest.as_node(name))
    reviewers = (*plan.hooks["wrap_model_call"], *plan.hooks["after_model"])
    if not response_format and all(hook.middleware not in middleware for hook in reviewers):
        # LangChain adds this edge for any wrapper. The default wrappers never take it, so it is not drawn.
        layout.undrawn_edge = ("model", stand_ins.first_node_of_round)
    return HookedGraph.of(agent, layout)


class _NoState(TypedDict):
    pass


class StandIns:
    """The stand-in middleware of one agent loop, and the wrapper chains that they run."""

    def __init__(
        self, plan: Plan, tools: Sequence[Any] | None, response_format: Any, *, strict: bool
    ) -> None:
        self._plan = plan
        self._tools = list(tools or ())
        self._response_format = response_format
        runnable = [tool for tool in self._tools if not isinstance(tool, dict)]
        runnable += [tool for middleware in plan.middleware for tool in getattr(middleware, "tools", ())]
        self.wraps_tools = bool(plan.hooks["wrap_tool_call"])
        self._has_approver = any(hook.approver for hook in plan.hooks["wrap_tool_call"])
        self.checks = Checks(
            plan,
            strict=strict,
            has_tools=bool(runnable) or self.wraps_tools,
            has_output_tools=not isinstance(response_format, ProviderStrategy | None),
        )
        self.phases = [Phase(node, self.checks) for node in plan.nodes]
        self.first_node_of_round = next(
            (node.name for node in plan.nodes if node.kind == "before_model"), "model"
        )
        entries = (node.name for node in plan.nodes if node.kind == "before_agent")
        self.first_node = next(entries, self.first_node_of_round)
        self._model_chain = WrapperChain(plan.hooks["wrap_model_call"], self.checks)
        self._tool_chain = WrapperChain(plan.hooks["wrap_tool_call"], self.checks)

    def build(self, model: Any, **options: Any) -> Agent:
        """The agent's graph. `options` go to LangChain's `create_agent`."""
        stand_ins = [self._stand_in(name, middleware) for name, middleware in self._plan.owners]
        agent: Agent = langchain_agent(
            model, self._tools, middleware=stand_ins, response_format=self._response_format, **options
        )
        self.checks.channels = agent.builder.channels
        return agent

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        def ask(request: ModelRequest[Any]) -> Any:
            step = request.model if type(request.model) is OwnStep else None
            response = step.answer(request) if step else handler(request)
            return with_checked_calls(request, response, knows_tools=not step)

        return as_model_result(self._model_chain.run(_with_step_state(request), ask), self.checks.channels)

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        async def ask(request: ModelRequest[Any]) -> Any:
            step = request.model if type(request.model) is OwnStep else None
            response = await (step.aanswer(request) if step else handler(request))
            return with_checked_calls(request, response, knows_tools=not step)

        return as_model_result(
            await self._model_chain.arun(_with_step_state(request), ask), self.checks.channels
        )

    def _start_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        """`awrap_model_call` as a plain function, which returns the coroutine.

        LangChain traces an `async def` wrapper in the event loop's thread pool, even with tracing off. An
        agent without wrappers would then wait for the sync tools of other runs, as LangChain's does not.
        """
        return self.awrap_model_call(request, handler)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        if not self._has_approver:
            return self._tool_chain.run(request, handler).answer
        return run_steps(self._approved_once(request, handler))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        if not self._has_approver:
            return (await self._tool_chain.arun(request, handler)).answer
        return await arun_steps(self._approved_once(request, handler))

    def _approved_once(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Steps[Any]:
        """Run one call through the tool wrappers, so that it runs at most once for each approval."""
        task = ToolTask(self._tool_chain.hooks, self.checks, [request.tool_call], request.state)
        return task.around(task.call(request, partial(handled, handler)))

    def _stand_in(self, name: str, middleware: Middleware | None) -> Middleware:
        """Make the middleware that LangChain gets for the owner `name`, which several may share."""
        members: dict[str, Any] = {"name": name, "state_schema": _NoState}
        hooks: list[Hook] = []
        for phase in self.phases:
            if phase.node.owner == name:
                members |= _node_methods(phase)
                hooks += phase.node.hooks
        if name == self._plan.shared_owner:
            members["state_schema"] = ReviewState if self._has_approver else AgentState
            for kind in filter(self._plan.hooks.get, WRAPPERS):
                members |= {method: _with_signature(getattr(self, method)) for method in (kind, f"a{kind}")}
                hooks += self._plan.hooks[kind]
            if not self._plan.has_listed_model_wrapper:
                members["awrap_model_call"] = _with_signature(self._start_model_call)
        if middleware is None:
            members["trace_policy"] = shared_trace_policy(hooks)
        else:
            for attribute in ("state_schema", "tools", "transformers", "trace_policy"):
                members[attribute] = getattr(middleware, attribute, ())
        stand_in: Middleware = type(type(middleware or self).__name__, (AgentMiddleware,), members)()
        return stand_in


def _with_step_state(request: ModelRequest[Any]) -> ModelRequest[Any]:
    """If the model is a user's function, give its placeholder the state, for a cache's key."""
    model = request.model
    return request.override(model=model.with_state(request.state)) if type(model) is OwnStep else request


def _node_methods(phase: Phase) -> dict[str, Any]:
    """A stand-in's sync and async hook methods, which run the whole phase."""
    jumps: Any = phase.jumps

    @hook_config(can_jump_to=jumps)
    def run(_: object, state: Any, runtime: Any) -> Any:
        return phase.run(state, runtime)

    return {phase.node.kind: run, f"a{phase.node.kind}": staticmethod(phase.arun)}


def _with_signature(method: Callable[..., Any]) -> Callable[..., Any]:
    """The method with `__signature__` set. Otherwise LangSmith's wrapper computes it twice in each call."""
    hook: Any = partial(method)
    hook.__signature__ = inspect.signature(method)
    return staticmethod(hook)


def shared_trace_policy(hooks: Iterable[Hook]) -> TracePolicy | None:
    """A shared node has one span. If any of its hooks has a trace policy, the span records no payload."""
    return _NO_PAYLOAD if any(hook.middleware.trace_policy for hook in hooks) else None


class OwnStep(BaseChatModel):
    """Stands in `request.model` for a model step that the user wrote as a function.

    If a wrapper replaces it with a chat model, that model is called instead.
    """

    step: Callable[..., Any]
    identity: str = Field(default_factory=lambda: uuid4().hex)
    other_state: dict[str, Any] | None = None

    def with_state(self, state: Mapping[str, Any], history_key: str = "messages") -> Self:
        """A copy that holds the rest of the state, which the user's function may read beside the history."""
        other_state = {key: value for key, value in state.items() if key != history_key}
        return self.model_copy(update={"other_state": other_state})

    def answer(self, request: ModelRequest[Any]) -> ModelResponse[Any]:
        return _as_response(BlockingCall(self.step, request).run())

    async def aanswer(self, request: ModelRequest[Any]) -> ModelResponse[Any]:
        return _as_response(await BlockingCall(self.step, request).arun())

    @property
    def _llm_type(self) -> str:
        return "own-step"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """The user's code may read its state, context and config, so a cache's key has to cover them."""
        return {"identity": self.identity, "state": self.other_state, **run_settings()}

    def _generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "request.model cannot be called: the model is inside a step or a node of your own. "
            "Give the code that calls it a chat model."
        )


def _as_response(reply: Any) -> ModelResponse[Any]:
    if isinstance(reply, ModelResponse):
        return with_listed_result(reply)
    if isinstance(reply, str):
        return ModelResponse([AIMessage(reply)])
    with suppress(HistoryError):
        if isinstance(message := to_langchain([reply])[0], AIMessage):
            return ModelResponse([message])
    raise UsageError(
        f"The model step returned {reply!r:.200}, which is not a reply. "
        "Return an AIMessage, an assistant dict, a Reply, a string or a ModelResponse."
    )
