"""Reports hook runs to whoever listens: a `Trace`, or LangChain's callbacks as spans."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig, RunnableLambda
from langgraph.config import get_config, get_stream_writer
from langgraph.errors import GraphBubbleUp, GraphInterrupt

from toolwire.hooks.plan import Hook
from toolwire.hooks.trace import HookRun, Trace

_T = TypeVar("_T")
_ids = count(1)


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
    """The listeners of one graph task.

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
    """The listeners of the running task, or None if it has none."""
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
