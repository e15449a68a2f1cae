"""`Hooks`: the agent loop and its middleware, inside a graph of the user's own."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, cast, get_type_hints

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import SystemMessage
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.graph import END, START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Send
from typing_extensions import TypedDict, is_typeddict

from toolwire.errors import UsageError
from toolwire.hooks.engine import Engine
from toolwire.hooks.own_step import OwnStep
from toolwire.hooks.plan import Plan

_Graph = StateGraph[Any, Any, Any, Any]


class Hooks:
    """A stack of middleware, ready to run in a `StateGraph` of your own.

    Args:
        middleware: As for `create_agent`: the first is outermost.
        state_schema: Your graph's state, a `TypedDict`. It need not declare `messages`.
        fuse: False gives every hook a node of its own.
        strict: Raise `UsageError` for a mistake in a hook, in the place of a `HookWarning`.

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
        engine = Engine(self._plan, (), None, strict=strict)
        self._schemas = engine.build(OwnStep(step=repr), state_schema=state_schema).builder
        self.state_schema: type[Any] = self._schemas.state_schema

    def graph(self, context_schema: type[Any] | None = None) -> _Graph:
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

    def add_loop(
        self,
        graph: _Graph,
        model: str | BaseChatModel | Callable[[ModelRequest[Any]], Any],
        tools: Sequence[BaseTool | Callable[..., Any] | dict[str, Any]] = (),
        *,
        then: str = END,
        system_prompt: str | SystemMessage | None = None,
        response_format: Any = None,
        tool_options: Mapping[str, Any] | None = None,
        prefix: str = "",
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
        """
        _require_typed_dict(graph.state_schema)
        if isinstance(tools, ToolNode):
            raise UsageError("add_loop builds the ToolNode. Pass its tools, and its options as tool_options.")
        if callable(model) and not isinstance(model, Runnable):
            if response_format is not None:
                raise UsageError("response_format needs a chat model. Parse the reply in your own step.")
            model = OwnStep(step=model)
        engine = Engine(self._plan, tools, response_format, strict=self._strict)
        engine.checks.check_stack()
        schema = _merged(self.state_schema, graph.state_schema)
        loop = engine.build(model, system_prompt=system_prompt, state_schema=schema).builder
        engine.checks.check_message_reducer()
        if taken := sorted(graph.nodes.keys() & {prefix + name for name in loop.nodes}):
            raise UsageError(f"The graph already has the nodes {taken}. Give add_loop a prefix.")

        for name, node in loop.nodes.items():
            action: Any = node.runnable
            if isinstance(action, ToolNode):
                action = _tool_node(action, engine, prefix + name, tool_options or {})
            graph.add_node(
                prefix + name, action, input_schema=loop.state_schema, trace_policy=node.trace_policy
            )
        engine.checks.channels = graph.channels
        return _copy_edges(loop, graph, prefix, then)


def _tool_node(built: ToolNode, engine: Engine, name: str, options: Mapping[str, Any]) -> ToolNode:
    if fixed := sorted(options.keys() & {"name", "messages_key", "wrap_tool_call", "awrap_tool_call"}):
        raise UsageError(f"tool_options cannot set {fixed}: the loop does. Wrap calls with a middleware.")
    return ToolNode(
        list(built.tools_by_name.values()),
        name=name,
        wrap_tool_call=engine.wrap_tool_call if engine.wraps_tools else None,
        awrap_tool_call=engine.awrap_tool_call if engine.wraps_tools else None,
        **options,
    )


def _copy_edges(loop: _Graph, graph: _Graph, prefix: str, then: str) -> str:
    def moved(name: str) -> str:
        return then if name == END else prefix + name

    for source, target in loop.edges:
        if source != START:
            graph.add_edge(moved(source), moved(target))
    for source, branches in loop.branches.items():
        for branch in branches.values():
            targets: dict[Hashable, str] = {key: moved(name) for key, name in (branch.ends or {}).items()}
            graph.add_conditional_edges(
                moved(source), _with_prefix(branch.path, prefix) if prefix else branch.path, targets
            )
    return next(moved(target) for source, target in loop.edges if source == START)


def _with_prefix(path: Runnable[Any, Any], prefix: str) -> Callable[[Any], Any]:
    """A `Send` names its node directly, where other routes go through the edge's table."""

    def route(state: Any) -> Any:
        target = path.invoke(state)
        return [Send(prefix + send.node, send.arg) for send in target] if isinstance(target, list) else target

    return route


def _merged(first: type[Any], second: type[Any]) -> type[Any]:
    if first is second:
        return first
    fields = get_type_hints(first, include_extras=True) | get_type_hints(second, include_extras=True)
    return cast("type[Any]", cast("Any", TypedDict)("LoopState", fields))


def _require_typed_dict(schema: type[Any]) -> None:
    if not is_typeddict(schema):
        raise UsageError(f"Middleware reads the state as a dict, so {schema!r} has to be a TypedDict.")
