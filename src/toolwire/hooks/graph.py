"""`Hooks`: the agent loop and its middleware, inside a graph of the user's own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast, get_type_hints

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import SystemMessage
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.graph import END, StateGraph
from langgraph.prebuilt import ToolNode
from typing_extensions import is_typeddict

from toolwire.errors import UsageError
from toolwire.hooks.agent import OwnStep, StandIns
from toolwire.hooks.attach.rewiring import Rewiring, named_nodes, tool_nodes_of
from toolwire.hooks.loop import CopiedLoop
from toolwire.hooks.nodes import Builder, typed_dict
from toolwire.hooks.plan import Plan

_BuilderT = TypeVar("_BuilderT", bound=Builder)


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
