"""Copies the agent loop that LangChain built into a graph of the user's."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, get_type_hints

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.graph import END, START
from langgraph.prebuilt import ToolNode
from langgraph.types import Send

from toolwire.errors import UsageError
from toolwire.hooks.agent import StandIns
from toolwire.hooks.compiled import Agent, layout_of
from toolwire.hooks.nodes import (
    ROUTE_KEY,
    Builder,
    NodeBody,
    RouteState,
    goto_targets,
    invoked,
    join_output,
    node_of,
    split_output,
    typed_dict,
)
from toolwire.hooks.state_view import StateView, history_keys
from toolwire.middleware.steps import Steps

# Added to a call that is sent to the tools node, whose task gets no state to find the history in.
_HISTORY_TAG = "toolwire_history_key"


class CopiedLoop:
    """One loop in the user's graph.

    A tool leaves the loop by returning `Command(goto=...)`. The other calls of the same reply run as
    tasks of their own and still lead to the loop's first node, so that node is told to do nothing.
    """

    def __init__(self, graph: Builder, agent: Agent, stand_ins: StandIns, prefix: str) -> None:
        self._graph = graph
        self._agent = agent
        self._loop = agent.builder
        self._stand_ins = stand_ins
        self._prefix = prefix
        self._layout = layout_of(graph)
        self._views: list[StateView] = []
        self._left = {"left": prefix}
        self._idle = {"idle": prefix}
        tools = self._loop.nodes["tools"].runnable if "tools" in self._loop.nodes else None
        self._tools = list(tools.tools_by_name.values()) if isinstance(tools, ToolNode) else None
        phases = stand_ins.phases
        self._after_tools = stand_ins.first_node_of_round
        self._rereads_reply = any(phase.node.kind == "after_model" for phase in phases) or any(
            tool.return_direct for tool in self._tools or ()
        )

    def add(self, then: str, tool_options: Mapping[str, Any], messages_key: str | None) -> str:
        """Add the nodes and edges, and return the name of the first node."""
        graph, layout = self._graph, self._layout
        if fixed := sorted(
            tool_options.keys() & {"name", "messages_key", "wrap_tool_call", "awrap_tool_call"}
        ):
            raise UsageError(f"tool_options cannot set {fixed}: the loop does. Wrap calls with a middleware.")
        fields = get_type_hints(self._loop.state_schema, include_extras=True)
        schema = typed_dict("LoopState", fields | get_type_hints(RouteState, include_extras=True))
        for name, node in self._loop.nodes.items():
            action: Any = node.runnable
            body = self._tools_node(tool_options) if name == "tools" else self._node(name, action)
            graph.add_node(self._prefix + name, body, input_schema=schema, trace_policy=node.trace_policy)

        keys = [messages_key] if messages_key else ["messages", *history_keys(graph)]
        self._views = [StateView(graph, key) for key in keys]
        self._stand_ins.checks.channels = graph.channels
        layout.history_keys += keys
        layout.entries[self._prefix + "model"] = self._prefix + self._stand_ins.first_node
        layout.transformers += self._agent.stream_transformers
        layout.config["recursion_limit"] = (self._agent.config or {})["recursion_limit"]
        layout.may_leave_calls_waiting |= self._stand_ins.wraps_tools
        for phase in self._stand_ins.phases:
            layout.add_phase(phase, self._prefix, lambda name, rest: self._node(name, rest.as_node(name)))
        return self._copy_edges(then, schema)

    def _view_of(self, state: Mapping[str, Any]) -> StateView:
        """`messages` is the history unless it is empty and another key holds messages."""
        if state.get(self._views[0].key):
            return self._views[0]
        used = [view for view in self._views if state.get(view.key)]
        if len(used) == 1 and used[0].has_reducer:
            return used[0]
        found = [view.key for view in used] or [key for key, value in state.items() if _is_history(value)]
        if found:
            raise UsageError(
                f"{self._views[0].key!r} is empty, and there are messages under {found}. Declare the history "
                "as Annotated[list, add_messages], and name it with add_loop(messages_key=...)."
            )
        return self._views[0]

    def _node(self, name: str, action: Runnable[Any, Any]) -> NodeBody:
        def steps(state: dict[str, Any], config: RunnableConfig) -> Steps[Any]:
            if name == self._after_tools and self._left in state.get(ROUTE_KEY, ()):
                return {ROUTE_KEY: [self._idle]}
            self._layout.overlap.enter(self._prefix + name, rereads_reply=self._rereads_reply)
            view = self._view_of(state)
            if view.key == "messages":
                return (yield from invoked(action, _without_route(state), config))
            writes, moves = split_output((yield from invoked(action, view.for_hooks(state), config)))
            return join_output(view.stored(writes, state), moves)

        return NodeBody(self._prefix + name, steps)

    def _tools_node(self, options: Mapping[str, Any]) -> NodeBody:
        name = self._prefix + "tools"
        tool_nodes = {"messages": self._tool_node("messages", options)}

        def steps(given: Any, config: RunnableConfig) -> Steps[Any]:
            self._layout.overlap.enter(name, rereads_reply=self._rereads_reply)
            key = "messages"
            if isinstance(given, dict) and "tool_call" not in given:  # reached by an edge of the user's
                key = self._view_of(given).key
            elif isinstance(given, list) and isinstance(given[0], dict) and _HISTORY_TAG in given[0]:
                given = [dict(given[0])]
                key = given[0].pop(_HISTORY_TAG)
            if key not in tool_nodes:
                tool_nodes[key] = self._tool_node(key, options)
            output = yield from invoked(tool_nodes[key], given, config)
            if key == "messages" and isinstance(output, dict):
                return output
            writes, moves = split_output(output)
            writes = [(key if written == "messages" else written, value) for written, value in writes]
            if targets := goto_targets(moves):
                stays = self._prefix + self._after_tools in map(node_of, targets)
                writes.append((ROUTE_KEY, [self._idle if stays else self._left]))
            return join_output(writes, moves)

        return NodeBody(name, steps)

    def _tool_node(self, key: str, options: Mapping[str, Any]) -> ToolNode:
        def seen_by(wrap: Callable[..., Any]) -> Any:
            def wrap_with_history(request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
                return wrap(request.override(state=request.state | {"messages": request.state[key]}), handler)

            return (
                None if not self._stand_ins.wraps_tools else wrap if key == "messages" else wrap_with_history
            )

        return ToolNode(
            self._tools or [],
            name=self._prefix + "tools",
            messages_key=key,
            wrap_tool_call=seen_by(self._stand_ins.wrap_tool_call),
            awrap_tool_call=seen_by(self._stand_ins.awrap_tool_call),
            **options,
        )

    def _copy_edges(self, then: str, schema: type[Any]) -> str:
        def moved(name: str) -> str:
            return then if name == END else self._prefix + name

        for source, target in self._loop.edges:
            if source == self._after_tools and self._tools is not None:
                router = self._router(source, target, RouteState)
                self._graph.add_conditional_edges(moved(source), router, {target: moved(target)})
            elif source != START:
                self._graph.add_edge(moved(source), moved(target))
        for source, branches in self._loop.branches.items():
            for branch in branches.values():
                targets: dict[Hashable, str] = {key: moved(name) for key, name in (branch.ends or {}).items()}
                self._graph.add_conditional_edges(
                    moved(source), self._router(source, branch.path, schema), targets
                )
        return next(moved(target) for source, target in self._loop.edges if source == START)

    def _router(self, source: str, route: str | Runnable[Any, Any], reads: type[Any]) -> NodeBody:
        def steps(state: dict[str, Any], config: RunnableConfig) -> Steps[Any]:
            if any(mark in (self._left, self._idle) for mark in state.get(ROUTE_KEY, ())):
                return []
            if isinstance(route, str):
                return route
            view = self._view_of(state)
            tag = {} if view.key == "messages" else {_HISTORY_TAG: view.key}
            target = yield from invoked(route, view.for_hooks(state) if tag else state, config)
            if not isinstance(target, list):
                return target
            # A Send names its node directly, where other routes go through the edge's table.
            return [Send(self._prefix + send.node, [call | tag for call in send.arg]) for send in target]

        return NodeBody(f"after {source}", steps, reads=reads)


def _without_route(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key != ROUTE_KEY}


def _is_history(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[-1], BaseMessage) or (isinstance(value[-1], dict) and "role" in value[-1])
