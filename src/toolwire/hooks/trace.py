"""The record of which hooks ran and what each did, and its drawing as a tree."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from langchain_core.callbacks import BaseCallbackHandler
from typing_extensions import TypedDict

if TYPE_CHECKING:
    from rich.tree import Tree

_ERROR_WIDTH = 200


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
    """Tool names and errors come from outside, and must not reach the terminal as escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
