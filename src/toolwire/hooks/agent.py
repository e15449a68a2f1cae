"""`create_agent`, with LangChain's arguments."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, AgentState, InputAgentState, OutputAgentState
from langchain.agents.middleware.types import ResponseT
from langchain.agents.structured_output import ResponseFormat
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import SystemMessage
from langchain_core.tools import BaseTool
from langgraph.cache.base import BaseCache
from langgraph.graph.state import CompiledStateGraph
from langgraph.store.base import BaseStore
from langgraph.types import Checkpointer
from langgraph.typing import ContextT

from toolwire.hooks.compiled import HookedGraph, HookLayout
from toolwire.hooks.plan import Plan
from toolwire.hooks.stand_ins import StandIns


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
        # LangChain adds this edge for any wrapper. Ours never takes it, so the drawing stays LangChain's.
        layout.undrawn_edge = ("model", stand_ins.first_node_of_round)
    return HookedGraph.of(agent, layout)
