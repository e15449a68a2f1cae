"""The record of which hooks ran and what each did."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from langchain_core.callbacks import BaseCallbackHandler
from typing_extensions import TypedDict

if TYPE_CHECKING:
    from rich.tree import Tree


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

    # The engine calls `add` itself, so LangChain need not dispatch anything here.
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
        from toolwire.hooks.tree import draw  # Rich is slow to import, and most runs never draw

        return draw(self.runs)

    def __rich__(self) -> "Tree":
        return self.tree()
