"""Turns a plan into stand-in middleware, from which LangChain builds the agent's graph.

LangChain keeps the model call, structured output and all routing. In place of the user's middleware
it gets one stand-in for each name that owns graph nodes. The first stand-in runs all the wrappers.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    ModelRequest,
    ToolCallRequest,
    TracePolicy,
    hook_config,
    omit_payload,
)
from langchain.agents.structured_output import ProviderStrategy
from typing_extensions import TypedDict

from toolwire.hooks.approval import ReviewState, ToolTask
from toolwire.hooks.chain import WrapperChain
from toolwire.hooks.checks import Checks
from toolwire.hooks.compiled import Agent
from toolwire.hooks.nodes import arun_steps, handled, run_steps
from toolwire.hooks.own_step import OwnStep
from toolwire.hooks.phase import Phase
from toolwire.hooks.plan import WRAPPERS, Hook, Middleware, Plan
from toolwire.hooks.results import as_model_result
from toolwire.middleware.invalid_calls import with_checked_calls
from toolwire.middleware.steps import Steps

_NO_PAYLOAD = TracePolicy(process_inputs=omit_payload, process_outputs=omit_payload)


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
        self.first_node_of_round = next((n.name for n in plan.nodes if n.kind == "before_model"), "model")
        entries = (node.name for node in plan.nodes if node.kind == "before_agent")
        self.first_node = next(entries, self.first_node_of_round)
        self._model_chain = WrapperChain(plan.hooks["wrap_model_call"], self.checks)
        self._tool_chain = WrapperChain(plan.hooks["wrap_tool_call"], self.checks)

    def build(self, model: Any, **options: Any) -> Agent:
        """The agent's graph. `options` go to LangChain's `create_agent`."""
        stand_ins = [self._stand_in(name, middleware) for name, middleware in self._plan.owners]
        agent: Agent = create_agent(
            model, self._tools, middleware=stand_ins, response_format=self._response_format, **options
        )
        self.checks.channels = agent.builder.channels
        return agent

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        def ask(request: ModelRequest[Any]) -> Any:
            step = request.model if type(request.model) is OwnStep else None
            response = step.answer(request) if step else handler(request)
            return with_checked_calls(request, response, knows_tools=not step)

        return as_model_result(self._model_chain.run(_with_own_state(request), ask), self.checks.channels)

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        async def ask(request: ModelRequest[Any]) -> Any:
            step = request.model if type(request.model) is OwnStep else None
            response = await (step.aanswer(request) if step else handler(request))
            return with_checked_calls(request, response, knows_tools=not step)

        return as_model_result(
            await self._model_chain.arun(_with_own_state(request), ask), self.checks.channels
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
        task = ToolTask(self._tool_chain.hooks, self.checks, [request.tool_call], request.state)
        return task.around(task.call(request, partial(handled, handler)))

    def _stand_in(self, name: str, middleware: Middleware | None) -> Middleware:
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


def _with_own_state(request: ModelRequest[Any]) -> ModelRequest[Any]:
    model = request.model
    return request.override(model=model.reading(request.state)) if type(model) is OwnStep else request


def _node_methods(phase: Phase) -> dict[str, Any]:
    jumps: Any = phase.jumps

    @hook_config(can_jump_to=jumps)
    def run(_: object, state: Any, runtime: Any) -> Any:
        return phase.run(state, runtime)

    return {phase.node.kind: run, f"a{phase.node.kind}": staticmethod(phase.arun)}


def _with_signature(method: Callable[..., Any]) -> Callable[..., Any]:
    """LangSmith's wrapper works out a hook's signature twice in each call, unless it is given."""
    hook: Any = partial(method)
    hook.__signature__ = inspect.signature(method)
    return staticmethod(hook)


def shared_trace_policy(hooks: Iterable[Hook]) -> TracePolicy | None:
    """A shared node has one span. If any of its hooks has a trace policy, the span records no payload."""
    return _NO_PAYLOAD if any(hook.middleware.trace_policy for hook in hooks) else None
