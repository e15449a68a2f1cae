"""Runs the before- or after-hooks that share one graph node."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.runtime import Runtime, get_runtime
from langgraph.types import Command

from toolwire.hooks.approval import review_writes
from toolwire.hooks.chain import call_in_thread, stop_if_cancelled
from toolwire.hooks.checks import Checks, read_update
from toolwire.hooks.nodes import NodeBody, Work, join_output
from toolwire.hooks.pending_state import PendingState
from toolwire.hooks.plan import Hook, Node
from toolwire.hooks.trace import RunningHook, current_watch
from toolwire.middleware.steps import Steps

# What LangGraph gives a node that has a parameter of this name.
_INJECTED: dict[str, Callable[[Runtime[Any]], Any]] = {
    "runtime": lambda runtime: runtime,
    "config": lambda _: get_config(),
    "writer": lambda runtime: runtime.stream_writer,
    "store": lambda runtime: runtime.store,
    "previous": lambda runtime: runtime.previous,
}

_Caller = Callable[..., Any]


class Phase:
    """The body of one hook node: it runs the node's hooks in turn."""

    def __init__(self, node: Node, checks: Checks) -> None:
        self.node = node
        self.checks = checks
        self.jumps = list(
            dict.fromkeys(target for hook in node.hooks for target in checks.possible_jumps(hook))
        )
        self.has_conditional_edge = bool(self.jumps) or checks.router in node.hooks
        self._sync = [(hook, _caller(hook.sync) if hook.sync else _async_only(hook)) for hook in node.hooks]
        # Consecutive sync-only hooks run in one thread hop, not one each.
        self._async_groups = [
            (blocking, [(hook, _caller(hook.async_) if hook.async_ else call) for hook, call in group])
            for blocking, group in groupby(self._sync, lambda pair: pair[0].async_ is None)
        ]

    def starting_at(self, hook: Hook) -> "Phase":
        """The same node without the hooks that run before `hook`."""
        hooks = self.node.hooks
        rest = Phase(Node(self.node.owner, self.node.kind, hooks[hooks.index(hook) :]), self.checks)
        rest.has_conditional_edge = self.has_conditional_edge
        return rest

    def steps(self, state: Mapping[str, Any]) -> Steps[Any]:
        runtime = get_runtime()
        return (yield Work(partial(self.run, state, runtime), partial(self.arun, state, runtime)))

    def as_node(self, name: str) -> NodeBody:
        return NodeBody(name, lambda state, config: self.steps(state))

    def run(self, state: Mapping[str, Any], runtime: Runtime[Any]) -> Any:
        run = _Run(self, state, runtime)
        run.call(self._sync)
        return run.output()

    async def arun(self, state: Mapping[str, Any], runtime: Runtime[Any]) -> Any:
        run = _Run(self, state, runtime)
        for blocking, hooks in self._async_groups:
            if run.is_over:
                break
            await (call_in_thread(run.call, hooks) if blocking else run.acall(hooks))
        return run.output()


class _Run:
    """One pass through a node's hooks."""

    def __init__(self, phase: Phase, state: Mapping[str, Any], runtime: Runtime[Any]) -> None:
        self._hooks = phase.node.hooks
        self._checks = phase.checks
        self._runtime = runtime
        self._pending = PendingState(state, phase.checks.channels, reduced_twice=phase.has_conditional_edge)
        # A lone hook needs no span: the node's own span covers it.
        self._watch = current_watch(spans=len(self._hooks) > 1)
        self._moves: list[Command[Any]] = []
        self._jump: str | None = None
        self.is_over = False

    def call(self, hooks: Sequence[tuple[Hook, _Caller]]) -> None:
        for hook, call in hooks:
            stop_if_cancelled()
            if self._watch:
                self._watch.run(hook, RunningHook(), partial(self._call_one, hook, call))
            else:
                self._call_one(hook, call)
            if self.is_over:
                return

    async def acall(self, hooks: Sequence[tuple[Hook, _Caller]]) -> None:
        for hook, call in hooks:
            if self._watch:
                await self._watch.arun(hook, RunningHook(), partial(self._acall_one, hook, call))
            else:
                await self._acall_one(hook, call)
            if self.is_over:
                return

    def output(self) -> Any:
        writes = self._pending.writes()
        if self._jump:
            writes.append(("jump_to", self._jump))
        return join_output(writes, self._moves)

    def _call_one(self, hook: Hook, call: _Caller, running: RunningHook | None = None) -> None:
        try:
            result = call(self._pending.state.copy(), runtime=self._runtime)
        except GraphInterrupt:
            self._check_pause(hook)
            raise
        self._apply_result(hook, result, running)

    async def _acall_one(self, hook: Hook, call: _Caller, running: RunningHook | None = None) -> None:
        try:
            result = await call(self._pending.state.copy(), runtime=self._runtime)
        except GraphInterrupt:
            self._check_pause(hook)
            raise
        self._apply_result(hook, result, running)

    def _apply_result(self, hook: Hook, result: object, running: RunningHook | None) -> None:
        """Apply what a hook returned: its writes, its commands and its jump."""
        if result is None and not hook.approver:
            self._pending.apply([])
            return
        writes, moves = read_update(hook, result, self._checks)
        target = dict(writes).get("jump_to")
        writes = [(key, value) for key, value in writes if key != "jump_to"]
        self._pending.apply(writes)
        if hook.approver and hook.kind == "after_model":
            self._pending.apply(review_writes(hook.approver, self._pending.state))
        self._moves += moves
        if target and self._checks.allows_jump(hook, target, self._pending.state):
            self._jump = target
        self.is_over = bool(self._jump) or any(move.graph == Command.PARENT for move in moves)
        if running:
            running.changed = [key for key, _ in writes]
            running.jump = self._jump

    def _check_pause(self, hook: Hook) -> None:
        """Warn if a hook has paused after others in its node, since the resume will run those again."""
        if earlier := self._hooks[: self._hooks.index(hook)]:
            names = ", ".join(other.middleware.name for other in earlier)
            self._checks.report(
                hook,
                f"paused in a node that it shares, so the resume will run {names} again. "
                "Mark it with toolwire.hooks.pausing to give it a node of its own.",
            )


def _caller(method: _Caller) -> _Caller:
    """The hook as a function of `state, runtime=`, whichever of LangGraph's arguments it takes."""
    injected = [name for name in list(inspect.signature(method).parameters)[1:] if name in _INJECTED]
    if injected == ["runtime"]:
        return method
    return lambda state, runtime: method(state, **{name: _INJECTED[name](runtime) for name in injected})


def _async_only(hook: Hook) -> _Caller:
    def refuse(state: object, runtime: object) -> None:
        # The type and first words of LangGraph's own error, which callers may be catching.
        raise TypeError(
            f'No synchronous function provided to "a{hook.kind}" of {hook.middleware.name}. '
            f"Run the agent with ainvoke or astream, or write {hook.kind} too."
        )

    return refuse
