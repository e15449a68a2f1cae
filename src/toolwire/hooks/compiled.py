"""The compiled graph of an agent with hooks, which takes care of its stored threads."""

import copy
import dataclasses
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from langchain_core.messages import ToolMessage
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from langchain_core.runnables.graph import Graph
from langgraph.channels import LastValue
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, Send, StateSnapshot

from toolwire.core.errors import UsageError
from toolwire.hooks.nodes import (
    SAVER_KEY,
    SCRATCHPAD_KEY,
    Builder,
    OverlapCheck,
    Target,
    Work,
    arun_steps,
    as_list,
    run_steps,
    saver_call,
)
from toolwire.hooks.pending_state import as_overwrite
from toolwire.hooks.phase import Phase
from toolwire.hooks.run_saver import Lease, RunSaver
from toolwire.hooks.state_view import as_messages, fields_of, with_field
from toolwire.middleware.messages import not_run, open_calls
from toolwire.middleware.steps import Steps

Agent = CompiledStateGraph[Any, Any, Any, Any]

# LangGraph's internal keys, in a run's config and in a checkpoint.
_DURABILITY_KEY = "__pregel_durability"
_RESUMING_KEY = "__pregel_resuming"
_ANSWERS_BY_ID_KEY = "__pregel_resume_map"
_CHECKPOINT_KEYS = ("thread_id", "checkpoint_ns", "checkpoint_id")
_NO_TASK = "00000000-0000-0000-0000-000000000000"
_ANSWER = "__resume__"
_NEXT_NODE = "branch:to:"
_SENDS = "__pregel_tasks"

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
    # From LangChain's node name for a hook, such as "review.after_model", to the shared node that
    # holds the hook and a runnable that starts at that hook.
    resume_points: dict[str, tuple[str, Runnable[Any, Any]]] = field(default_factory=dict)
    # From a prefix and a phase, such as ("", "before_model"), to the first node of that phase.
    first_nodes: dict[tuple[str, str], str] = field(default_factory=dict)
    # For a `Command(goto=...)` given as the input: from a model node to the first hook on the way to it.
    entries: dict[str, str] = field(default_factory=dict)
    # The same for `attach`, whose way in depends on the targets.
    redirects: list[Callable[[list[Target]], list[Target]]] = field(default_factory=list)
    undrawn_edge: tuple[str, str] | None = None
    overlap: OverlapCheck = field(default_factory=OverlapCheck)

    def add_phase(
        self, phase: Phase, prefix: str, as_node: Callable[[str, Phase], Runnable[Any, Any]]
    ) -> None:
        """Register a phase's node, and a resume point for each hook that shares it."""
        node, hooks = phase.node, phase.node.hooks
        # For each hook, the rest of the phase from that hook on.
        rests = {prefix + hook.label: phase.starting_at(hook) for hook in hooks if hook.label != node.name}
        for name, rest in rests.items():
            self.resume_points[name] = (prefix + node.name, as_node(name, rest))
        self.first_nodes.setdefault((prefix, node.kind), prefix + node.name)
        if node.kind == "after_model":
            self.after_model_nodes |= {prefix + node.name, *rests}
            self.may_leave_calls_waiting = True

    def through_hooks(self, command: Command[Any]) -> Command[Any]:
        """The input `command`, with its `goto` led through the hooks that come before its targets."""
        targets: list[Target] = []
        for target in as_list(command.goto):
            if not isinstance(target, Send):
                target = self.entries.get(target, target)  # noqa: PLW2901
            elif self.entries.get(target.node, target.node) != target.node:
                raise UsageError(
                    f"A Send to {target.node!r} as the input would take its payload past the hooks. "
                    f"Use Command(goto={target.node!r}, update=...)."
                )
            targets.append(target)
        for redirect in self.redirects:
            targets = redirect(targets) or targets
        return dataclasses.replace(command, goto=targets)

    def restart_of(self, lost_node: str) -> str | None:
        """The node to run in place of a hook node that the graph lacks, since its middleware has changed.

        That is the first node of the same phase. Of several loops, the one with the longest matching prefix
        wins.
        """
        fitting = [
            (len(prefix), first)
            for (prefix, kind), first in self.first_nodes.items()
            if lost_node.startswith(prefix) and lost_node.endswith(f".{kind}")
        ]
        return max(fitting)[1] if fitting else None


class HookedGraph(Agent):
    """A compiled graph whose runs write through a `RunSaver`, and store each step before the next begins.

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
        graph.layout = layout
        graph._resume_nodes = _ResumeNodes(compiled.builder, layout)
        hooked: Self = graph
        return hooked

    def copy(self, update: dict[str, Any] | None = None) -> Self:
        graph = super().copy(update)
        graph.layout, graph._resume_nodes = self.layout, self._resume_nodes
        return graph

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        run = _ThreadAccess(self, config, input)
        held_back: list[Any] = []
        options = run.with_durability(options)
        try:
            input = run_steps(run.prepare(input))
            events: Any = CompiledStateGraph.stream(run.graph, input, run.config, **options)
            with closing(events):
                for event in events:
                    if run.lease and (held_back or _reports_pause(event)):
                        held_back.append(event)
                    else:
                        yield event
        except Exception:
            run_steps(run.release())
            raise
        # Not in a `finally`: the garbage collector may close a stream while the checkpointer is in use.
        run_steps(run.release())
        yield from held_back  # The caller may answer a pause at once, so the run ends first.

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        run = _ThreadAccess(self, config, input)
        held_back: list[Any] = []
        options = run.with_durability(options)
        try:
            input = await arun_steps(run.prepare(input))
            events: Any = CompiledStateGraph.astream(run.graph, input, run.config, **options)
            async with aclosing(events):
                async for event in events:
                    if run.lease and (held_back or _reports_pause(event)):
                        held_back.append(event)
                    else:
                        yield event
        except Exception:
            await arun_steps(run.release())
            raise
        await arun_steps(run.release())
        for event in held_back:
            yield event

    def bulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        update = _ThreadAccess(self, config)
        try:
            return CompiledStateGraph.bulk_update_state(update.graph, update.config, supersteps)
        finally:
            run_steps(update.release())

    async def abulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        update = _ThreadAccess(self, config)
        try:
            return await CompiledStateGraph.abulk_update_state(update.graph, update.config, supersteps)
        finally:
            await arun_steps(update.release())

    def get_state(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        read = _ThreadAccess(self, config, only_reads=True)
        return CompiledStateGraph.get_state(read.resumable(), read.config, subgraphs=subgraphs)

    async def aget_state(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        read = _ThreadAccess(self, config, only_reads=True)
        return await CompiledStateGraph.aget_state(read.resumable(), read.config, subgraphs=subgraphs)

    def get_state_history(self, config: RunnableConfig, **options: Any) -> Iterator[StateSnapshot]:
        read = _ThreadAccess(self, config, only_reads=True)
        return CompiledStateGraph.get_state_history(read.graph, read.config, **options)

    def aget_state_history(self, config: RunnableConfig, **options: Any) -> AsyncIterator[StateSnapshot]:
        read = _ThreadAccess(self, config, only_reads=True)
        return CompiledStateGraph.aget_state_history(read.graph, read.config, **options)

    def get_graph(self, config: RunnableConfig | None = None, *, xray: int | bool = False) -> Graph:
        return self._as_drawn(super().get_graph(config, xray=xray))

    async def aget_graph(self, config: RunnableConfig | None = None, *, xray: int | bool = False) -> Graph:
        return self._as_drawn(await super().aget_graph(config, xray=xray))

    def _as_drawn(self, drawing: Graph) -> Graph:
        drawing.edges = [edge for edge in drawing.edges if edge[:2] != self.layout.undrawn_edge]
        return drawing


class _ThreadAccess:
    """One run, update or read of a thread: the graph and the config that LangGraph is given for it."""

    def __init__(
        self,
        graph: HookedGraph,
        config: RunnableConfig | None,
        input: Any = None,
        *,
        only_reads: bool = False,
    ) -> None:
        self.graph = copy.copy(graph)
        self.config: RunnableConfig = config or {}
        self.lease: Lease | None = None  # None if nothing is stored, or if it is a parent's or a server's job
        self._layout = graph.layout
        self._settings = settings = _settings_of(graph.config, config)
        self._is_subgraph = SCRATCHPAD_KEY in settings and SAVER_KEY in settings
        self._saver: Any = None
        saver = settings.get(SAVER_KEY, graph.checkpointer)
        if graph.checkpointer is False or not isinstance(saver, BaseCheckpointSaver):
            return
        self._saver = saver
        if isinstance(saver, RunSaver):
            lease, saver = saver.lease, saver.saver
        elif SAVER_KEY in settings and not self._is_subgraph:
            return  # LangGraph's server has lent its checkpointer, and queues the runs of a thread itself.
        else:
            lease = self._lease_of_caller(saver)
            if lease is None and not only_reads:
                lease = self.lease = Lease(saver, is_answer=self._is_answer(input))
        self._saver = RunSaver(saver, lease, graph.channels, None if SAVER_KEY in settings else "")
        if SAVER_KEY in settings:
            self.config = {
                **self.config,
                "configurable": self.config.get("configurable", {}) | {SAVER_KEY: self._saver},
            }
        else:
            self.graph.checkpointer = self._saver

    def with_durability(self, options: dict[str, Any]) -> dict[str, Any]:
        """Default to `durability="sync"`.

        LangGraph's default stores a step while the next one runs, so a crash can lose a finished step.
        """
        is_chosen = options.get("durability") or "checkpoint_during" in options
        if not self._saver or is_chosen or _DURABILITY_KEY in self._settings:
            return options
        return options | {"durability": "sync"}

    def prepare(self, input: Any) -> Steps[Any]:
        """Make the graph ready for the stored thread, and return the input to run it with."""
        if isinstance(input, Command) and input.goto:
            input = self._layout.through_hooks(input)
        if not self._saver or self._settings.get("thread_id") is None:
            return input
        if self._is_subgraph:  # Only LangGraph knows which checkpoint it will load.
            if self._settings.get(_RESUMING_KEY):
                self.graph = self.resumable()
                self._saver.on_load = lambda stored: self._restarts(stored, may_restart=False)
            return input
        place = {
            key: self._settings[key] for key in ("thread_id", "checkpoint_id") if self._settings.get(key)
        }
        config: RunnableConfig = {"configurable": place | {"thread_id": str(self._settings["thread_id"])}}
        if input is None or isinstance(input, Command):
            self.graph = self.resumable()
            if stored := (yield from saver_call(self._saver, "get_tuple", config)):
                if restarts := self._restarts(stored, may_restart=True):
                    self.graph = _with_nodes_of(self.graph._resume_nodes.with_restarts(restarts), self.graph)
                yield from self._forget_old_answer(stored)
        elif self.lease and self._layout.may_leave_calls_waiting:
            reader = self.resumable()
            thread = yield Work(
                lambda: CompiledStateGraph.get_state(reader, config),
                lambda: CompiledStateGraph.aget_state(reader, config),
            )
            return self._with_waiting_calls_answered(input, thread)
        return input

    def release(self) -> Steps[None]:
        if self.lease:
            yield from self.lease.release()

    def resumable(self) -> HookedGraph:
        """The graph, with a node for each hook that shares one."""
        if not self._layout.resume_points:
            return self.graph
        return _with_nodes_of(self.graph._resume_nodes.graph, self.graph)

    def _lease_of_caller(self, saver: BaseCheckpointSaver[Any]) -> Lease | None:
        """An agent that a tool runs on its caller's own thread is part of the caller's run."""
        outer = ensure_config()["configurable"].get(SAVER_KEY)
        lease = outer.active_lease() if isinstance(outer, RunSaver) else None
        if lease and lease.checkpointer is saver and lease.thread == str(self._settings.get("thread_id")):
            return lease
        return None

    def _is_answer(self, input: Any) -> bool:
        """Whether this run resumes the thread with an answer to an interrupt."""
        if self._is_subgraph:
            answer = self._settings[SCRATCHPAD_KEY].get_null_resume(False)
            return answer is not None or bool(self._settings.get(_ANSWERS_BY_ID_KEY))
        return isinstance(input, Command) and input.resume is not None

    def _restarts(self, stored: CheckpointTuple, *, may_restart: bool) -> dict[str, str]:
        """Map each node that the thread waits at, but the graph lacks, to the node to run in its place.

        Without this, LangGraph would find nothing to run, and end the run without an answer.
        """
        values = stored.checkpoint["channel_values"]
        waiting = [key.removeprefix(_NEXT_NODE) for key in values if key.startswith(_NEXT_NODE)]
        waiting += [send.node for send in values.get(_SENDS, ()) if isinstance(send, Send)]
        # An answer is meant for the hook that asked, and must not reach another one.
        has_question = any(write[1] == "__interrupt__" for write in stored.pending_writes or ())
        restarts = {}
        for name in (name for name in waiting if name not in self.graph.nodes):
            if not may_restart or has_question or (restart := self._layout.restart_of(name)) is None:
                raise UsageError(
                    f"Thread {self._settings['thread_id']!r} waits at the node {name!r}, which this graph "
                    "does not have: its middleware or its nodes have changed. Finish the run with the "
                    "earlier ones, or send a new message."
                )
            restarts[name] = restart
        return restarts

    def _forget_old_answer(self, stored: CheckpointTuple) -> Steps[None]:
        """Clear an earlier resume's answer, which LangGraph would also give to the step's next interrupt."""
        writes = stored.pending_writes or ()
        has_answer = any(
            task == _NO_TASK and key == _ANSWER and value is not None for task, key, value in writes
        )
        if self.lease and has_answer:
            yield from saver_call(self._saver, "put_writes", stored.config, [(_ANSWER, None)], _NO_TASK)

    def _with_waiting_calls_answered(self, input: Any, thread: StateSnapshot) -> Any:
        """Add to a new input an error result for each call that the stored thread left waiting."""
        keys = (key for key in self._layout.history_keys if thread.values.get(key))
        key = next(keys, None)
        if not thread.next or key is None:
            return input
        new = fields_of(input).get(key, [])
        if as_overwrite(new) or isinstance(self.graph.channels[key], LastValue):
            return input  # the input replaces the history
        calls = open_calls(as_messages(thread.values[key]))
        text = _NEVER_STARTED
        if not self._layout.after_model_nodes.issuperset(thread.next):
            asked = [pause.value for task in thread.tasks if not task.error for pause in task.interrupts]
            waiting = {value.get("tool_call_id") for value in asked if _asks_approval(value)}
            calls = [call for call in calls if call["id"] in waiting]
            text = _NO_DECISION
        given = as_messages(new) if calls else []
        answered = {message.tool_call_id for message in given if isinstance(message, ToolMessage)}
        answers = [not_run(call["id"], call["name"], text) for call in calls if call["id"] not in answered]
        if not answers:
            return input
        # An input may repeat the stored history, and the answers have to follow their reply.
        stored = {message.id for message in as_messages(thread.values[key])} - {None}
        repeated = max(
            (position for position, message in enumerate(given, 1) if message.id in stored), default=0
        )
        return with_field(input, key, [*given[:repeated], *answers, *given[repeated:]])


def _settings_of(*configs: RunnableConfig | None) -> dict[str, Any]:
    """A run's `configurable` settings. As in LangGraph, a run that names no thread inherits its caller's."""
    settings: dict[str, Any] = {}
    for config in filter(None, configs):
        settings |= dict(config) | config.get("configurable", {})
    if any(settings.get(key) is not None for key in _CHECKPOINT_KEYS):
        return settings
    return ensure_config()["configurable"] | settings


def _with_nodes_of(other: Agent, graph: HookedGraph) -> HookedGraph:
    """A copy of `graph` that also has the nodes and channels of `other`."""
    extended = copy.copy(graph)
    extended.nodes = other.nodes | graph.nodes
    extended.channels = other.channels | graph.channels
    return extended.validate()


def _reports_pause(event: Any) -> bool:
    """Whether a stream's event reports an interrupt.

    By stream mode and version, an event is `data`, `(mode, data)` or `{"type": ..., "data": ...}`.
    """
    data = event[-1] if isinstance(event, tuple) else event
    if not isinstance(data, dict):
        return False
    return (
        "__interrupt__" in data
        or bool(data.get("interrupts"))
        or ("ns" in data and _reports_pause(data.get("data")))
    )


def _asks_approval(interrupt_value: object) -> bool:
    return isinstance(interrupt_value, dict) and interrupt_value.get("type") == "tool_approval"


class _ResumeNodes:
    """The graph with a node for each resume point. It is compiled on first use."""

    def __init__(self, builder: Builder, layout: HookLayout) -> None:
        self._builder = copy_of(builder)
        self._points = dict(layout.resume_points)

    @cached_property
    def graph(self) -> Agent:
        return self._compiled(self._points)

    def with_restarts(self, restarts: dict[str, str]) -> Agent:
        nodes: Any = self._builder.nodes
        return self._compiled({name: (first, nodes[first].runnable) for name, first in restarts.items()})

    def _compiled(self, points: dict[str, tuple[str, Runnable[Any, Any]]]) -> Agent:
        builder = copy_of(self._builder)
        # Compiling adds the graph's default error handler, and refuses to do so twice.
        builder.nodes.pop("__default_error_handler__", None)
        for name, (shared, rest) in points.items():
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
        factories = [*self.layout.transformers, *(transformers or ())]
        distinct = list({id(factory): factory for factory in factories}.values())
        compiled = type(self.builder).compile(self.builder, *args, transformers=distinct, **options)
        compiled.config = self.layout.config or None
        return HookedGraph.of(compiled, self.layout)


def hook_layout_of(builder: Builder) -> HookLayout:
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
        vars(copied)["compile"] = _Compile(copied, _with_copied_attributes(hook_layout_of(builder)))
    result: Builder = copied
    return result


def _with_copied_attributes(original: Any) -> Any:
    """A copy that goes one level deep: its containers and dataclasses are copied too."""
    copied = copy.copy(original)
    for name, value in vars(original).items():
        if isinstance(value, dict | set | list) or (
            dataclasses.is_dataclass(value) and not isinstance(value, type)
        ):
            setattr(copied, name, copy.copy(value))
    return copied
