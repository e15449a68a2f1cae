"""The compiled graph of an agent with hooks, which takes care of its stored threads."""

import copy
import dataclasses
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from langchain_core.messages import ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.graph import Graph
from langgraph.channels import LastValue
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, StateSnapshot

from toolwire.hooks.nodes import Builder, OverlapCheck, Work, arun_steps, run_steps
from toolwire.hooks.pending_state import as_overwrite
from toolwire.hooks.phase import Phase
from toolwire.hooks.state_view import as_messages, fields_of, with_field
from toolwire.hooks.writer import SAVER_KEY, Writer
from toolwire.middleware.messages import not_run, open_calls
from toolwire.middleware.steps import Steps

Agent = CompiledStateGraph[Any, Any, Any, Any]

_DURABILITY_KEY = "__pregel_durability"
_NEVER_STARTED = "Not run: the conversation moved on before this call was approved."
# This text does not say "not run": a worker that died just after an approval leaves the same checkpoint.
_NO_DECISION = "This call was waiting for approval, and no decision was recorded."


@dataclass
class HookLayout:
    """What the loops of one graph need from its compiled form."""

    transformers: list[Any] = field(default_factory=list)
    config: RunnableConfig = field(default_factory=RunnableConfig)
    history_keys: list[str] = field(default_factory=list)
    # A thread that waits at one of these nodes has started none of its last reply's calls.
    after_model_nodes: set[str] = field(default_factory=set)
    may_leave_calls_waiting: bool = False
    # From LangChain's node name for a hook, such as "review.after_model", to the shared node that now
    # holds the hook and a runnable that starts at that hook.
    resume_points: dict[str, tuple[str, Runnable[Any, Any]]] = field(default_factory=dict)
    undrawn_edge: tuple[str, str] | None = None
    overlap: OverlapCheck = field(default_factory=OverlapCheck)

    def add_phase(
        self, phase: Phase, prefix: str, as_node: Callable[[str, Phase], Runnable[Any, Any]]
    ) -> None:
        node, hooks = phase.node, phase.node.hooks
        rests = {prefix + hook.label: phase.starting_at(hook) for hook in hooks if hook.label != node.name}
        self.resume_points |= {
            name: (prefix + node.name, as_node(name, rest)) for name, rest in rests.items()
        }
        if node.kind == "after_model":
            self.after_model_nodes |= {prefix + node.name, *rests}
            self.may_leave_calls_waiting = True


class HookedGraph(Agent):
    """A compiled graph whose runs hold their thread's lock, and store each step before the next begins.

    LangChain has a node for each hook, so a thread that it paused may wait at a node that this graph has
    merged with others. Resumes and state reads therefore use a copy that has those nodes too.

    If a new message arrives while calls wait for approval, those calls are answered first. Otherwise
    the model would be told that they may have run.
    """

    layout: HookLayout
    _resume_nodes: "_ResumeNodes"

    @classmethod
    def of(cls, compiled: Agent, layout: HookLayout) -> Self:
        graph: Any = copy.copy(compiled)
        graph.__class__ = cls
        graph.layout, graph._resume_nodes = layout, _ResumeNodes(compiled.builder, layout)
        hooked: Self = graph
        return hooked

    def copy(self, update: dict[str, Any] | None = None) -> Self:
        graph = super().copy(update)
        graph.layout, graph._resume_nodes = self.layout, self._resume_nodes
        return graph

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        writer, options = Writer.of(self.checkpointer, self.config, config), self._durable(config, options)
        last: list[Any] = []
        with writer.holding() if writer else nullcontext():
            input = run_steps(self._prepared(input, writer))
            events: Any = CompiledStateGraph.stream(self._runner_of(input), input, config, **options)
            with closing(events):
                for event in events:
                    if writer and (last or _reports_pause(event)):
                        last.append(event)
                    else:
                        yield event
        yield from last  # The caller may answer a pause at once, so the lock is released first.

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        writer, options = Writer.of(self.checkpointer, self.config, config), self._durable(config, options)
        last: list[Any] = []
        async with writer.aholding() if writer else nullcontext():
            input = await arun_steps(self._prepared(input, writer))
            events: Any = CompiledStateGraph.astream(self._runner_of(input), input, config, **options)
            async with aclosing(events):
                async for event in events:
                    if writer and (last or _reports_pause(event)):
                        last.append(event)
                        continue
                    try:
                        yield event
                    except GeneratorExit:
                        if writer:
                            writer.is_ending = True
                        raise
        for event in last:
            yield event

    def bulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        writer = Writer.of(self.checkpointer, self.config, config)
        with writer.holding() if writer else nullcontext():
            return super().bulk_update_state(config, supersteps)

    async def abulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        writer = Writer.of(self.checkpointer, self.config, config)
        async with writer.aholding() if writer else nullcontext():
            return await super().abulk_update_state(config, supersteps)

    def get_state(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        return CompiledStateGraph.get_state(self._resumable(), config, subgraphs=subgraphs)

    async def aget_state(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        return await CompiledStateGraph.aget_state(self._resumable(), config, subgraphs=subgraphs)

    def get_graph(self, config: RunnableConfig | None = None, *, xray: int | bool = False) -> Graph:
        return self._as_drawn(super().get_graph(config, xray=xray))

    async def aget_graph(self, config: RunnableConfig | None = None, *, xray: int | bool = False) -> Graph:
        return self._as_drawn(await super().aget_graph(config, xray=xray))

    def _as_drawn(self, drawing: Graph) -> Graph:
        drawing.edges = [edge for edge in drawing.edges if edge[:2] != self.layout.undrawn_edge]
        return drawing

    def _runner_of(self, input: Any) -> Agent:
        return self._resumable() if input is None or isinstance(input, Command) else self

    def _resumable(self) -> Agent:
        if not self.layout.resume_points:
            return self
        graph = copy.copy(self)
        graph.nodes = self._resume_nodes.graph.nodes | self.nodes
        graph.channels = self._resume_nodes.graph.channels | self.channels
        return graph.validate()

    def _durable(self, config: RunnableConfig | None, options: dict[str, Any]) -> dict[str, Any]:
        """LangGraph's default stores a step while the next one runs, so a crash can lose a finished step."""
        settings = ensure_config(config).get("configurable", {}) | (self.config or {}).get("configurable", {})
        is_stored = self.checkpointer is not False and settings.get(SAVER_KEY, self.checkpointer)
        is_chosen = options.get("durability") or "checkpoint_during" in options or _DURABILITY_KEY in settings
        return options | {"durability": "sync"} if is_stored and not is_chosen else options

    def _prepared(self, input: Any, writer: Writer | None) -> Steps[Any]:
        if writer is None or writer.config["configurable"].get("checkpoint_ns"):
            return input
        if input is None or isinstance(input, Command):
            yield from writer.forget_old_answer()
        elif self.layout.may_leave_calls_waiting:
            thread = yield Work(lambda: self.get_state(writer.config), lambda: self.aget_state(writer.config))
            return self._with_answers(input, thread)
        return input

    def _with_answers(self, input: Any, thread: StateSnapshot) -> Any:
        keys = (key for key in self.layout.history_keys if thread.values.get(key))
        if not thread.next or (key := next(keys, None)) is None:
            return input
        new = fields_of(input).get(key, [])
        if as_overwrite(new) or isinstance(self.channels[key], LastValue):
            return input  # the input replaces the history
        calls = open_calls(as_messages(thread.values[key]))
        text = _NEVER_STARTED
        if not self.layout.after_model_nodes.issuperset(thread.next):
            asked = [pause.value for task in thread.tasks if not task.error for pause in task.interrupts]
            waiting = {v.get("tool_call_id") for v in asked if isinstance(v, dict) and _asks_approval(v)}
            calls, text = [call for call in calls if call["id"] in waiting], _NO_DECISION
        given = as_messages(new) if calls else []
        answered = {message.tool_call_id for message in given if isinstance(message, ToolMessage)}
        answers = [not_run(call["id"], call["name"], text) for call in calls if call["id"] not in answered]
        if not answers:
            return input
        # An input may repeat the stored history, and the answers have to follow their reply.
        stored = {message.id for message in as_messages(thread.values[key])} - {None}
        repeated = max((at for at, message in enumerate(given, 1) if message.id in stored), default=0)
        return with_field(input, key, [*given[:repeated], *answers, *given[repeated:]])


def _reports_pause(event: Any) -> bool:
    """For an event of any stream mode and version: `data`, `(mode, data)` or `{"type": ..., "data": ...}`."""
    data = event[-1] if isinstance(event, tuple) else event
    if not isinstance(data, dict):
        return False
    return (
        "__interrupt__" in data
        or bool(data.get("interrupts"))
        or ("ns" in data and _reports_pause(data.get("data")))
    )


def _asks_approval(pause: dict[str, Any]) -> bool:
    return pause.get("type") == "tool_approval"


class _ResumeNodes:
    """The graph with a node for each resume point. It is compiled on first use."""

    def __init__(self, builder: Builder, layout: HookLayout) -> None:
        self._builder = copy_of(builder)
        self._points = dict(layout.resume_points)

    @cached_property
    def graph(self) -> Agent:
        builder = copy_of(self._builder)
        # Compiling adds the graph's default error handler, and refuses to do so twice.
        builder.nodes.pop("__default_error_handler__", None)
        for name, (shared, rest) in self._points.items():
            builder.nodes.setdefault(name, dataclasses.replace(builder.nodes[shared], runnable=rest))
            builder.edges |= {(name, target) for source, target in builder.edges if source == shared}
            builder.branches[name] |= builder.branches[shared]
        return type(builder).compile(builder)


class _Compile:
    """Replaces one builder's `compile`, the only place to add stream transformers and a recursion limit."""

    def __init__(self, builder: Builder, layout: HookLayout) -> None:
        self.builder = builder
        self.layout = layout

    def __call__(self, *args: Any, transformers: Any = None, **options: Any) -> Agent:
        wanted = [*self.layout.transformers, *(transformers or ())]
        distinct = list({id(factory): factory for factory in wanted}.values())
        compiled = type(self.builder).compile(self.builder, *args, transformers=distinct, **options)
        compiled.config = self.layout.config or None
        return HookedGraph.of(compiled, self.layout)


def layout_of(builder: Builder) -> HookLayout:
    """The builder's layout. From the first call on, the builder compiles to a `HookedGraph`."""
    compile_graph = vars(builder).setdefault("compile", _Compile(builder, HookLayout()))
    layout: HookLayout = compile_graph.layout
    return layout


def copy_of(builder: Builder) -> Builder:
    """A builder that can be changed and compiled without any effect on this one."""
    copied = _with_copied_attributes(builder)
    copied.nodes = {name: copy.copy(node) for name, node in builder.nodes.items()}
    copied.branches.update({source: dict(branches) for source, branches in builder.branches.items()})
    copied.compiled = False
    if "compile" in vars(builder):
        vars(copied)["compile"] = _Compile(copied, _with_copied_attributes(layout_of(builder)))
    result: Builder = copied
    return result


def _with_copied_attributes(original: Any) -> Any:
    copied = copy.copy(original)
    for name, value in vars(original).items():
        if isinstance(value, dict | set | list) or (
            dataclasses.is_dataclass(value) and not isinstance(value, type)
        ):
            setattr(copied, name, copy.copy(value))
    return copied
