"""Records which hooks ran and what each did, for a `Trace` and for LangChain's callbacks."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langgraph.config import get_config, get_stream_writer
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from typing_extensions import TypedDict

from toolwire.hooks.plan import Hook

if TYPE_CHECKING:
    from rich.tree import Tree

_ERROR_WIDTH = 200
_T = TypeVar("_T")
_ids = count(1)


class HookRun(TypedDict):
    """One run of one hook, as plain data."""

    id: int
    """Rises in the order in which runs start."""
    parent: int | None
    """The `id` of the wrapper around this one."""
    depth: int
    """How many wrappers are around this one."""
    step: int
    node: str
    middleware: str
    hook: str
    tool: str | None
    """The tool's name, for `wrap_tool_call`."""
    seconds: float
    """The hook's own time, without the time inside its handler."""
    calls: int
    """How often a wrapper called its handler."""
    changed: list[str]
    """The state keys that it wrote."""
    jump: str | None
    paused: bool
    error: str | None


class Trace(BaseCallbackHandler):
    """Records the hooks of the runs that it is given to: `agent.invoke(..., {"callbacks": [trace]})`.

    Args:
        on_run: Called with each `HookRun` as it ends, in the thread that ran the hook.
        stream: Also write each one to the graph's `custom` stream, as `{"hook_run": run}`.
    """

    # The hooks call `add` directly, so LangChain need not dispatch anything here.
    run_inline = True
    ignore_chain = ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = True

    def __init__(self, on_run: Callable[[HookRun], object] | None = None, *, stream: bool = False) -> None:
        self.stream = stream
        self._on_run = on_run
        self._runs: list[HookRun] = []

    @property
    def runs(self) -> list[HookRun]:
        """The runs that have ended, in the order in which they started."""
        return sorted(self._runs, key=lambda run: run["id"])

    def add(self, run: HookRun) -> None:
        """Record a run, such as one read from the stream of a remote agent."""
        self._runs.append(run)
        if self._on_run:
            self._on_run(run)

    def tree(self) -> "Tree":
        """The runs as a Rich tree. Printing the trace itself with Rich shows the same."""
        return _draw(self.runs)

    def __rich__(self) -> "Tree":
        return self.tree()


def _draw(runs: Iterable[HookRun]) -> "Tree":
    """A branch for each graph step, with wrappers nested as they ran."""
    # Rich is slow to import, and most runs never draw.
    from rich.text import Text
    from rich.tree import Tree

    root = step_branch = Tree(Text("hooks", style="bold"), guide_style="dim")
    branches: dict[int | None, Tree] = {}
    step = None
    for run in runs:
        parent = branches.get(run["parent"])
        if parent is None and step != (run["step"], run["node"]):
            step = (run["step"], run["node"])
            step_branch = root.add(Text(f"step {run['step']}: {_visible(run['node'])}", style="dim"))
        line = Text("  ").join(Text(_visible(text), style=style) for text, style in _styled_parts(run))
        branches[run["id"]] = (parent or step_branch).add(line)
    return root


def _styled_parts(run: HookRun) -> list[tuple[str, str]]:
    parts = [(f"{run['middleware']}.{run['hook']}", "bold")]
    if run["tool"]:
        parts.append((run["tool"], "cyan"))
    parts.append((f"{run['seconds'] * 1000:.2f} ms", "dim"))
    if run["hook"].startswith("wrap") and run["calls"] != 1:
        parts.append(
            (f"called its handler {run['calls']} times" if run["calls"] else "no handler call", "yellow")
        )
    if run["changed"]:
        parts.append((f"changed {', '.join(run['changed'])}", "green"))
    if run["jump"]:
        parts.append((f"jumped to {run['jump']}", "magenta"))
    if run["paused"]:
        parts.append(("paused", "yellow"))
    if error := run["error"]:
        parts.append((error if len(error) <= _ERROR_WIDTH else f"{error[:_ERROR_WIDTH]}…", "red"))
    return parts


def _visible(text: str) -> str:
    """Escape unprintable characters. Tool names and errors come from outside, and could steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@dataclass(slots=True)
class RunningHook:
    """What is learned about a hook while it runs."""

    outer: "RunningHook | None" = None
    tool: str | None = None
    id: int = field(default_factory=_ids.__next__)
    changed: list[str] = field(default_factory=list)
    jump: str | None = None
    calls: int = 0
    handler_seconds: float = 0.0

    @property
    def depth(self) -> int:
        return self.outer.depth + 1 if self.outer else 0

    def count_call(self, started: float) -> None:
        self.calls += 1
        self.handler_seconds += perf_counter() - started


class Watch:
    """Reports the hook runs of one graph task: to each `Trace`, and as spans to LangChain's callbacks.

    A span holds the names of the changed keys and no values. The state stays in the node's span,
    where LangChain's trace policies decide what is recorded.
    """

    def __init__(self, config: RunnableConfig, traces: list[Trace], *, spans: bool) -> None:
        self._metadata = config.get("metadata", {})
        self._traces = traces
        self._spans = spans

    def run(self, hook: Hook, running: RunningHook, body: Callable[[RunningHook], _T]) -> _T:
        results = []

        def spanned(_: object) -> dict[str, Any]:
            with self._recording(hook, running):
                results.append(body(running))
            return {"changed": running.changed, "jump": running.jump}

        if self._spans:
            RunnableLambda(spanned, name=hook.label).invoke({})
        else:
            spanned({})
        return results[0]

    async def arun(
        self, hook: Hook, running: RunningHook, body: Callable[[RunningHook], Awaitable[_T]]
    ) -> _T:
        results = []

        async def spanned(_: object) -> dict[str, Any]:
            with self._recording(hook, running):
                results.append(await body(running))
            return {"changed": running.changed, "jump": running.jump}

        await (RunnableLambda(spanned, name=hook.label).ainvoke({}) if self._spans else spanned({}))
        return results[0]

    @contextmanager
    def _recording(self, hook: Hook, running: RunningHook) -> Iterator[None]:
        error: BaseException | None = None
        started = perf_counter()
        try:
            yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._publish(hook, running, perf_counter() - started, error)

    def _publish(self, hook: Hook, running: RunningHook, seconds: float, error: BaseException | None) -> None:
        failed = error is not None and not isinstance(error, GraphBubbleUp)
        run = HookRun(
            id=running.id,
            parent=running.outer.id if running.outer else None,
            depth=running.depth,
            step=self._metadata.get("langgraph_step", 0),
            node=self._metadata.get("langgraph_node", ""),
            middleware=hook.middleware.name,
            hook=hook.kind,
            tool=running.tool,
            seconds=max(seconds - running.handler_seconds, 0.0),  # handler calls may overlap
            calls=running.calls,
            changed=list(dict.fromkeys(running.changed)),
            jump=running.jump,
            paused=isinstance(error, GraphInterrupt),
            error=f"{type(error).__name__}: {error}" if failed else None,
        )
        for trace in self._traces:
            trace.add(run)
        if any(trace.stream for trace in self._traces):
            get_stream_writer()({"hook_run": run})


def current_watch(*, spans: bool = True) -> Watch | None:
    """The `Watch` for the running task, or None if nothing listens."""
    config = get_config()
    callbacks = config.get("callbacks")
    handlers: Any = getattr(callbacks, "handlers", callbacks)
    if not handlers:
        return None
    traces = [handler for handler in handlers if isinstance(handler, Trace)]
    # LangGraph streams through handlers of its own, which have no use for spans.
    spans = spans and any(
        not isinstance(handler, Trace) and not type(handler).__module__.startswith("langgraph.")
        for handler in handlers
    )
    return Watch(config, traces, spans=spans) if traces or spans else None
