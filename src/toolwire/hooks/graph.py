"""`Hooks`: the agent loop and its middleware, inside a graph of the user's own."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar, cast, get_type_hints

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Send
from typing_extensions import is_typeddict

from toolwire.core.errors import UsageError
from toolwire.hooks.agent import OwnStep, StandIns
from toolwire.hooks.attach.rewiring import Rewiring, named_nodes, tool_nodes_of
from toolwire.hooks.compiled import Agent, hook_layout_of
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
from toolwire.hooks.plan import Plan
from toolwire.hooks.state_view import StateView, history_keys
from toolwire.middleware.steps import Steps

_BuilderT = TypeVar("_BuilderT", bound=Builder)
# Added to a call that is sent to the tools node, to name the history's key. A `Send` carries no state, so the
# node could not find that out by itself.
_HISTORY_TAG = "toolwire_history_key"


class Hooks:
    """A stack of middleware, ready to run in a `StateGraph` of your own.

    Args:
        middleware: As for `create_agent`: the first is outermost.
        state_schema: For `graph` and `add_loop`: your state, a `TypedDict`. It need not declare `messages`.
            `attach` takes the state from the graph.
        fuse: False gives every hook a node of its own.
        strict: Raise `UsageError` for a mistake in a hook, instead of a `HookWarning`.

    Attributes:
        state_schema: Your state together with that of the agent loop and of each middleware.
    """

    def __init__(
        self,
        middleware: Sequence[AgentMiddleware[Any, Any, Any]] = (),
        *,
        state_schema: type[Any] | None = None,
        fuse: bool = True,
        strict: bool = False,
    ) -> None:
        if state_schema is not None:
            _require_typed_dict(state_schema)
        self._plan = Plan(middleware, fuse=fuse)
        self._strict = strict
        # LangChain merges the schemas, and shows the result only on a graph that it has built.
        stand_ins = StandIns(self._plan, (), None, strict=strict)
        self._template = stand_ins.build(OwnStep(step=repr), state_schema=state_schema)
        self._schemas = self._template.builder
        self.state_schema: type[Any] = self._schemas.state_schema

    def graph(self, context_schema: type[Any] | None = None) -> Builder:
        """An empty graph on `state_schema` that keeps private state out of its input and output."""
        return StateGraph(
            self.state_schema,
            context_schema,
            input_schema=self._schemas.input_schema,
            output_schema=self._schemas.output_schema,
        )

    def order(self) -> str:
        """The order in which the hooks will run, as text to print."""
        return self._plan.describe()

    def attach(
        self,
        builder: _BuilderT,
        *,
        model: str | Sequence[str],
        tools: str | Sequence[str] | None = None,
        llm: Runnable[Any, Any] | Mapping[str, Runnable[Any, Any]] | None = None,
        messages_key: str | None = None,
    ) -> _BuilderT:
        """Return a copy of `builder` with the hooks around its model and tools nodes.

        The graph's nodes, routers and commands work as before. Its state may be a `TypedDict`, a Pydantic
        model or a dataclass.

        Args:
            builder: A `StateGraph` with all its nodes and edges. It is not changed.
            model: The name of the node that calls the model, or several names.
            tools: The name of the node that runs the tools, or several names. By default, every `ToolNode`.
            llm: The chat model that the model node calls, or one for each node's name. Wrappers see it as
                `request.model`, and change only its calls. By default they change the call that carries
                the conversation.
            messages_key: The state key of the history, needed only if several keys could hold it.
        """
        if not isinstance(builder, StateGraph):
            raise UsageError(
                f"attach takes a StateGraph before it is compiled, not a {type(builder).__name__}."
            )
        models = named_nodes(builder, "model", model)
        tool_nodes = tool_nodes_of(builder) if tools is None else named_nodes(builder, "tools", tools)
        if not models or set(models) & set(tool_nodes):
            raise UsageError("model= has to name at least one node, and none of the tools nodes.")
        llms = llm if isinstance(llm, Mapping) else dict.fromkeys(models, llm)
        if unknown := sorted(llms.keys() - set(models)):
            raise UsageError(f"llm= names {unknown}, and the model nodes are {models}.")
        rewiring = Rewiring(
            builder,
            self._plan,
            self._template,
            models=models,
            tools=tool_nodes,
            llms=llms,
            messages_key=messages_key,
            strict=self._strict,
        )
        return cast("_BuilderT", rewiring.build())

    def add_loop(
        self,
        graph: Builder,
        model: str | BaseChatModel | Callable[[ModelRequest[Any]], Any],
        tools: Sequence[BaseTool | Callable[..., Any] | dict[str, Any]] = (),
        *,
        then: str = END,
        system_prompt: str | SystemMessage | None = None,
        response_format: Any = None,
        tool_options: Mapping[str, Any] | None = None,
        prefix: str = "",
        messages_key: str | None = None,
    ) -> str:
        """Add the model, the tools and the hooks to `graph`, and return the name of the first node.

        Args:
            graph: The graph to add to.
            model: A chat model, or your own step: a function, sync or async, of the `ModelRequest`.
            tools: The tools, beside those that the middleware brings.
            then: Where the loop leads when it ends, by a final answer or by a jump to `end`.
            system_prompt: As for `create_agent`.
            response_format: As for `create_agent`; it needs a chat model.
            tool_options: Options for `ToolNode`, such as `handle_tool_errors`.
            prefix: Put before the name of each node, so that a graph can hold several loops.
            messages_key: The state key of the history. By default it is `messages`, or, while that is
                empty, the one other key that holds messages.
        """
        _require_typed_dict(graph.state_schema)
        if isinstance(tools, ToolNode):
            raise UsageError("add_loop builds the ToolNode. Pass its tools, and its options as tool_options.")
        if callable(model) and not isinstance(model, Runnable):
            if response_format is not None:
                raise UsageError("response_format needs a chat model. Parse the reply in your own step.")
            model = OwnStep(step=model)
        stand_ins = StandIns(self._plan, tools, response_format, strict=self._strict)
        stand_ins.checks.check_stack()
        schema = _merged(self.state_schema, graph.state_schema)
        agent = stand_ins.build(model, system_prompt=system_prompt, state_schema=schema)
        stand_ins.checks.check_message_reducer()
        if taken := sorted(graph.nodes.keys() & {prefix + name for name in agent.builder.nodes}):
            raise UsageError(f"The graph already has the nodes {taken}. Give add_loop a prefix.")

        return CopiedLoop(graph, agent, stand_ins, prefix).add(then, tool_options or {}, messages_key)


def _merged(first: type[Any], second: type[Any]) -> type[Any]:
    if first is second:
        return first
    fields = get_type_hints(first, include_extras=True) | get_type_hints(second, include_extras=True)
    return typed_dict("LoopState", fields)


def _require_typed_dict(schema: type[Any]) -> None:
    if not is_typeddict(schema):
        raise UsageError(
            f"For add_loop, {schema!r} has to be a TypedDict. Hooks(middleware).attach takes others too."
        )


class CopiedLoop:
    """One loop in the user's graph.

    A tool leaves the loop by returning `Command(goto=...)`. The other calls of the same reply run as
    separate tasks and still lead to the loop's first node. Two marks under `ROUTE_KEY` stop them:
    `_left_mark` makes that node do nothing, and either mark makes the routers lead nowhere.
    """

    def __init__(self, graph: Builder, agent: Agent, stand_ins: StandIns, prefix: str) -> None:
        self._graph = graph
        self._agent = agent
        self._loop = agent.builder
        self._stand_ins = stand_ins
        self._prefix = prefix
        self._layout = hook_layout_of(graph)
        self._views: list[StateView] = []
        self._left_mark = {"left": prefix}
        self._idle_mark = {"idle": prefix}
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
        """The view of the key that holds the history: `messages`, unless that is empty and another is not."""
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
        """Wrap a node of LangChain's loop, so that it works on the user's state."""

        def steps(state: dict[str, Any], config: RunnableConfig) -> Steps[Any]:
            if name == self._after_tools and self._left_mark in state.get(ROUTE_KEY, ()):
                return {ROUTE_KEY: [self._idle_mark]}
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
                writes.append((ROUTE_KEY, [self._idle_mark if stays else self._left_mark]))
            return join_output(writes, moves)

        return NodeBody(name, steps)

    def _tool_node(self, key: str, options: Mapping[str, Any]) -> ToolNode:
        """A `ToolNode` for the history under `key`. Its wrappers still find that history under `messages`."""

        def adapted(wrap: Callable[..., Any]) -> Any:
            def wrap_with_history(request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
                return wrap(request.override(state=request.state | {"messages": request.state[key]}), handler)

            if not self._stand_ins.wraps_tools:
                return None
            return wrap if key == "messages" else wrap_with_history

        return ToolNode(
            self._tools or [],
            name=self._prefix + "tools",
            messages_key=key,
            wrap_tool_call=adapted(self._stand_ins.wrap_tool_call),
            awrap_tool_call=adapted(self._stand_ins.awrap_tool_call),
            **options,
        )

    def _copy_edges(self, then: str, schema: type[Any]) -> str:
        """Copy the loop's edges, with END replaced by `then`, and return the name of its first node."""

        def name_in_graph(name: str) -> str:
            return then if name == END else self._prefix + name

        for source, target in self._loop.edges:
            if source == self._after_tools and self._tools is not None:
                router = self._router(source, target, RouteState)
                self._graph.add_conditional_edges(
                    name_in_graph(source), router, {target: name_in_graph(target)}
                )
            elif source != START:
                self._graph.add_edge(name_in_graph(source), name_in_graph(target))
        for source, branches in self._loop.branches.items():
            for branch in branches.values():
                targets: dict[Hashable, str] = {
                    key: name_in_graph(name) for key, name in (branch.ends or {}).items()
                }
                self._graph.add_conditional_edges(
                    name_in_graph(source), self._router(source, branch.path, schema), targets
                )
        return next(name_in_graph(target) for source, target in self._loop.edges if source == START)

    def _router(self, source: str, route: str | Runnable[Any, Any], reads: type[Any]) -> NodeBody:
        def steps(state: dict[str, Any], config: RunnableConfig) -> Steps[Any]:
            if any(mark in (self._left_mark, self._idle_mark) for mark in state.get(ROUTE_KEY, ())):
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
