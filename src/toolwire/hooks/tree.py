"""Draws a trace with Rich."""

from collections.abc import Iterable

from rich.text import Text
from rich.tree import Tree

from toolwire.hooks.trace import HookRun

_ERROR_WIDTH = 200


def draw(runs: Iterable[HookRun]) -> Tree:
    """A branch for each graph step, with wrappers nested as they ran."""
    root = step_branch = Tree(Text("hooks", style="bold"), guide_style="dim")
    branches: dict[int | None, Tree] = {}
    step = None
    for run in runs:
        parent = branches.get(run["parent"])
        if parent is None and step != (run["step"], run["node"]):
            step = (run["step"], run["node"])
            step_branch = root.add(Text(f"step {run['step']}: {_visible(run['node'])}", style="dim"))
        branches[run["id"]] = (parent or step_branch).add(_line(run))
    return root


def _line(run: HookRun) -> Text:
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
    return Text("  ").join(Text(_visible(text), style=style) for text, style in parts)


def _visible(text: str) -> str:
    """Tool names and errors come from outside, and must not reach the terminal as escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
