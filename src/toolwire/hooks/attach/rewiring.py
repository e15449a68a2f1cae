"""Builds a copy of the user's graph that has the hook nodes, and whose edges lead through them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, get_type_hints

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.graph import END, START
from langgraph.prebuilt import ToolNode

from toolwire.core.errors import UsageError
from toolwire.hooks.attach.model_node import AttachedModel
from toolwire.hooks.attach.routes import HOLD, SENT, Detour, Routes
from toolwire.hooks.attach.tools_node import AttachedTools
from toolwire.hooks.checks import Checks
from toolwire.hooks.compiled import Agent, copy_of, hook_layout_of
from toolwire.hooks.nodes import (
    ROUTE_KEY,
    Builder,
    NodeBody,
    RouteState,
    Target,
    invoked,
    join_output,
    node_of,
    split_output,
    typed_dict,
)
from toolwire.hooks.phase import Phase
from toolwire.hooks.plan import Plan
from toolwire.hooks.state_view import StateView, history_key
from toolwire.middleware.steps import Steps

_Body = Callable[[Any, RunnableConfig], Steps[Any]]


@dataclass
class HookNode:
    """One node of a detour. `model` is the model node that its jumps refer to."""

    name: str
    phase: Phase
    detour: Detour
    model: str
    routes: Routes
    view: StateView

    @property
    def router_reads_state(self) -> bool:
        return bool(self.phase.jumps) or (self.phase.node.kind == "after_model" and not self._following)

    def steps(self, state: dict[str, Any], config: RunnableConfig) -> Steps[Any]:
        if HOLD in state:
            return {ROUTE_KEY: [self.detour.mark(state[HOLD], starting=True)]}
        writes, moves = split_output((yield from self.phase.steps(self.view.for_hooks(state))))
        writes = self.view.stored(writes, state)
        if marks := self.detour.marks(state):
            writes.append((ROUTE_KEY, [mark | {"starting": False} for mark in marks]))
        return join_output(writes, moves)

    def route(self, state: dict[str, Any], config: RunnableConfig) -> Steps[list[Target]]:
        """The router after this node: to a jump's target, to the detour's next node, or out of the detour."""
        routes, kind, targets = self.routes, self.phase.node.kind, self.detour.targets(state)
        if any(mark.get("starting") for mark in self.detour.marks(state)):
            return [self.name]
        if jump := state.get("jump_to"):
            if (kind, jump) == ("after_agent", "end"):
                return self.detour.towards(targets)
            entered = [node for node in map(node_of, targets) if node in routes.before_model]
            model = entered[0] if kind == "before_agent" and entered else self.model
            return (yield from routes.jump(jump, model, state, config))
        if self._following:
            return [self._following[0]]
        if kind == "after_model":
            return (yield from routes.after_reply(self.model, state, config))
        return routes.within(targets) if kind == "before_agent" else targets

    def drawn_targets(self) -> list[str]:
        """The nodes that a drawing of the graph shows as following this one."""
        routes, model = self.routes, self.model
        targets: dict[str, Sequence[Target]] = {
            "before_agent": routes.within(routes.region.crossings(inwards=True) or [model]),
            "before_model": [model],
            "after_model": routes.drawn_after(model),
            "after_agent": routes.region.crossings(inwards=False),
            "model": routes.within([model]),
            "tools": routes.tools,
            "end": routes.drawn(model, routes.after_agent.usual),
        }
        usual = self._following[:1] or targets[self.phase.node.kind]
        return [
            *map(node_of, usual),
            *(node_of(target) for jump in self.phase.jumps for target in targets[jump]),
        ]

    @property
    def _following(self) -> list[str]:
        return self.detour.nodes[self.detour.nodes.index(self.name) + 1 :]


class _AnyTarget(dict[Hashable, str]):
    """A path map that lists the targets to draw, and lets every other one through."""

    def __missing__(self, target: str) -> str:
        return target


class Rewiring:
    """One call of `Hooks.attach`.

    Args:
        template: The agent that LangChain builds from the same middleware. Its state schema, tools,
            trace policies and stream transformers are taken over.
    """

    def __init__(
        self,
        original: Builder,
        plan: Plan,
        template: Agent,
        *,
        models: list[str],
        tools: list[str],
        llms: Mapping[str, Any],
        messages_key: str | None,
        strict: bool,
    ) -> None:
        self._original = original = copy_of(original)  # routers read it long after this call
        self._graph = copy_of(original)
        self._layout = hook_layout_of(self._graph)
        self._plan = plan
        self._template = template
        self._models = models
        self._tools = tools
        self._llms = llms
        self._schema = _whole_state(original, template.builder.state_schema)
        # A builder learns of new state keys only from a node or an edge. `build` removes this edge again.
        self._add_router(START, lambda state, config: _returning([]), None, self._schema, name=ROUTE_KEY)
        self._view = StateView(self._graph, messages_key or history_key(original))
        self._checks = Checks(plan, strict=strict, has_tools=bool(tools), has_output_tools=False)
        self._routes = Routes(original, self._view, self._checks, plan, models, tools)

    def build(self) -> Builder:
        graph, routes = self._graph, self._routes
        self._check()
        graph.edges.clear()
        graph.branches.clear()
        hook_nodes = self._plan_hook_nodes()
        self._wrap_named_nodes()
        for node in hook_nodes:
            self._add_hook_node(node)
        for model in self._models:
            if after := routes.after_model[model].nodes:
                graph.add_edge(model, after[0])
            else:
                route = partial(routes.after_reply, model)
                self._add_router(model, route, routes.drawn_after(model), self._schema)
        for source in (START, *self._original.nodes):
            if source not in self._models:
                self._reroute(source)
        graph.waiting_edges = {
            (tuple(map(self._last_node_of, starts)), node_of(routes.within([end])[0]))
            for starts, end in graph.waiting_edges
        }
        self._checks.channels = self._view.channels
        self._layout.redirects.append(routes.from_input)
        self._layout.history_keys.append(self._view.key)
        self._layout.transformers += self._template.stream_transformers
        self._layout.may_leave_calls_waiting |= self._routes.call_by_call
        return graph

    def _check(self) -> None:
        self._checks.check_stack()
        if not self._tools and (middleware_tools := self._middleware_tools()):
            raise UsageError(
                f"The middleware brings the tool {middleware_tools[0].name!r}, and no node could run it. "
                "Add a ToolNode to the graph, and name it with tools=."
            )
        if self._plan.hooks["after_model"] or self._plan.hooks["wrap_tool_call"]:
            following = {
                target for model in self._models for target in self._routes.region.known_targets(model)
            }
            for name in sorted(following.intersection(tool_nodes_of(self._original)).difference(self._tools)):
                self._checks.warn(
                    f"The ToolNode {name!r} follows a model node but is not named, so it would also run "
                    "a call that a hook has rejected or edited. Add it to tools=.",
                    is_unsafe=any(hook.approver for hook in self._plan.hooks["after_model"]),
                )

    def _middleware_tools(self) -> list[BaseTool]:
        node = self._template.builder.nodes.get("tools")
        return (
            list(node.runnable.tools_by_name.values()) if node and isinstance(node.runnable, ToolNode) else []
        )

    def _plan_hook_nodes(self) -> list[HookNode]:
        """Name the hook nodes and add them to their detours. Model hooks get nodes for each model node."""
        routes, planned = self._routes, []
        taken = any(node.name in self._original.nodes for node in self._plan.nodes)
        for node in self._plan.nodes:
            is_per_model = node.kind in ("before_model", "after_model")
            models = self._models if is_per_model else self._models[:1]
            for model in models:
                detour = {
                    "before_agent": routes.before_agent,
                    "before_model": routes.before_model[model],
                    "after_model": routes.after_model[model],
                    "after_agent": routes.after_agent,
                }[node.kind]
                has_prefix = taken or (len(models) > 1)
                name = f"{model}.{node.name}" if has_prefix else node.name
                if name in self._original.nodes:
                    raise UsageError(
                        f"The graph already has a node {name!r}. Attach all middleware in one call."
                    )
                detour.nodes.append(name)
                detour.prefix = name.removesuffix(node.name)
                detour.kind = node.kind
                planned.append(HookNode(name, Phase(node, self._checks), detour, model, routes, self._view))
        return planned

    def _wrap_named_nodes(self) -> None:
        nodes, middleware_tools = self._original.nodes, self._middleware_tools()
        node_tools: dict[str, BaseTool] = {}
        for name in self._tools:
            tools = AttachedTools(
                name,
                nodes[name],
                view=self._view,
                hooks=self._plan.hooks["wrap_tool_call"],
                checks=self._checks,
                middleware_tools=middleware_tools,
                call_by_call=self._routes.call_by_call,
            )
            node_tools |= tools.tools
            self._replace_body(
                name, self._redirecting(name, self._refusing_overlap("the tools", tools.steps)), self._schema
            )
        for name in self._models:
            model = AttachedModel(
                name,
                nodes[name],
                view=self._view,
                llm=self._llms.get(name),
                plan=self._plan,
                checks=self._checks,
                after_model=self._routes.after_model[name],
                node_tools=node_tools,
                middleware_tools=middleware_tools,
            )
            self._replace_body(name, self._refusing_overlap(name, model.steps), self._schema)
            self._graph.nodes[name].ends = ()

    def _replace_body(self, name: str, steps: _Body, schema: type[Any]) -> None:
        node = self._original.nodes[name]
        body = NodeBody(name, steps, around=node.runnable)  # type: ignore[arg-type]
        ends = tuple(self._routes.drawn(name, node.ends)) if node.ends else ()
        self._graph.nodes[name] = replace(node, runnable=body, input_schema=schema, ends=ends)

    def _add_hook_node(self, node: HookNode) -> None:
        planned = node.phase.node

        def as_node(name: str, phase: Phase) -> NodeBody:
            steps: _Body = replace(node, phase=phase).steps
            return NodeBody(
                name, self._refusing_overlap(node.model, steps) if planned.kind == "after_model" else steps
            )

        node.phase.has_conditional_edge = node.router_reads_state
        self._graph.add_node(
            node.name,
            as_node(node.name, node.phase),
            input_schema=self._schema,
            trace_policy=self._template.builder.nodes[planned.name].trace_policy,
            # The hooks before a deferred node have to wait for the other branches too.
            defer=planned.kind == "before_model" and self._original.nodes[node.model].defer,
        )
        self._layout.add_phase(node.phase, node.name.removesuffix(planned.name), as_node)
        reads = self._schema if node.router_reads_state else RouteState
        self._add_router(node.name, node.route, node.drawn_targets(), reads)

    def _reroute(self, source: str) -> None:
        """Lead the edges and commands of a node, other than a model node, through the detours."""
        routes, node = self._routes, self._original.nodes.get(source)
        if node and source not in self._tools:
            owners = (
                name for name, other in self._original.nodes.items() if other.error_handler_node == source
            )
            run = partial(self._run_unnamed, node)
            self._replace_body(
                source, self._redirecting(source, run, failed=next(owners, None)), node.input_schema
            )

        static = routes.region.static_targets(source)
        branches = self._original.branches.get(source, {})
        if static:
            targets = routes.redirect(source, static, may_leave=not branches) or [END]
            if all(isinstance(target, str) for target in targets):
                self._graph.edges |= {(source, node_of(target)) for target in targets}
            else:
                self._add_router(
                    source, lambda state, config: _returning(targets), map(node_of, targets), RouteState
                )
        may_leave = routes.region.nodes.isdisjoint(static)
        for name, branch in branches.items():
            route = partial(routes.by_branch, source, branch, may_leave=may_leave)
            drawn = routes.drawn(source, branch.ends.values()) if branch.ends else None
            reads = branch.input_schema or (node.input_schema if node and source in self._tools else None)
            self._add_router(source, route, drawn, reads, name=name)

    def _run_unnamed(self, node: Any, given: Any, config: RunnableConfig) -> Steps[Any]:
        """Run a node that is neither a model node nor a tools node."""
        if node.is_error_handler and isinstance(given, dict):  # it gets the input of the node that failed
            given = given[SENT] if SENT in given else self._view.for_node(node.input_schema, given)
        return (yield from invoked(node.runnable, given, config))

    def _redirecting(self, source: str, body: _Body, failed: str | None = None) -> _Body:
        """Wrap a node's body, so that its `Command(goto=...)` leads through the hooks.

        For an error handler, `failed` names the node whose errors it handles.
        """

        def steps(given: Any, config: RunnableConfig) -> Steps[Any]:
            output = yield from body(given, config)
            return self._routes.redirect_commands(failed or source, output, follows_edges=not failed)

        return steps

    def _refusing_overlap(self, owner: str, body: _Body) -> _Body:
        """Refuse to run beside another model's nodes, since hooks could mix up the two replies."""
        if len(self._models) == 1 or not self._plan.hooks["after_model"]:
            return body

        def steps(given: Any, config: RunnableConfig) -> Steps[Any]:
            self._layout.overlap.enter(owner, rereads_reply=True)
            return body(given, config)

        return steps

    def _add_router(
        self,
        source: str,
        steps: _Body,
        drawn: Iterable[str] | None,
        reads: type[Any] | None,
        name: str = "hooks",
    ) -> None:
        """Add a conditional edge. `drawn` lists the targets to draw, and `reads` is its input state."""
        self._graph.add_conditional_edges(source, NodeBody(name, steps, reads=reads))
        if drawn is not None:
            branches = self._graph.branches[source]
            branches[name] = branches[name]._replace(
                ends=_AnyTarget({target: target for target in drawn or [END]})
            )

    def _last_node_of(self, name: str) -> str:
        """The node that a join has to wait for: the last `after_model` node of `name`, or `name` itself."""
        detour = self._routes.after_model.get(name)
        return detour.nodes[-1] if detour and detour.nodes else name


def tool_nodes_of(graph: Builder) -> list[str]:
    return [name for name, node in graph.nodes.items() if isinstance(node.runnable, ToolNode)]


def named_nodes(graph: Builder, argument: str, names: Any) -> list[str]:
    listed = list(names) if isinstance(names, list | tuple | set) else [names]
    for name in listed:
        if not isinstance(name, str) or name not in graph.nodes:
            raise UsageError(f"{argument}= takes names of nodes, {list(graph.nodes)}, not {name!r:.80}.")
    return list(dict.fromkeys(listed))


def _returning(targets: list[Target]) -> Steps[list[Target]]:
    """A router's steps that only return fixed targets."""
    yield from ()
    return targets


def _whole_state(graph: Builder, agent_state: type[Any]) -> type[Any]:
    """Every key of the graph and of the middleware. A key typed `Any` keeps the reducer that it has."""
    added = get_type_hints(agent_state, include_extras=True) | get_type_hints(RouteState, include_extras=True)
    del added["messages"]
    managed = {key: Annotated[Any, value] for key, value in graph.managed.items()}
    return typed_dict("WholeState", added | dict.fromkeys(graph.channels, Any) | managed)
