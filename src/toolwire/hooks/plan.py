"""Which hooks a stack of middleware has, in what order they run, and which share a graph node."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias, TypeVar

from langchain.agents.middleware import AgentMiddleware, HumanInTheLoopMiddleware

from toolwire.core.errors import UsageError
from toolwire.middleware.cache import ResponseCache
from toolwire.middleware.guard import WordGuard, checks_output
from toolwire.middleware.invalid_calls import AnswerInvalidCalls, default_answerer
from toolwire.middleware.loop_guard import LoopGuard, default_loop_guard

Middleware: TypeAlias = AgentMiddleware[Any, Any, Any]
_Marked = TypeVar("_Marked", bound=Middleware | type[Middleware])

PHASES = ("before_agent", "before_model", "after_model", "after_agent")
WRAPPERS = ("wrap_model_call", "wrap_tool_call")
_RUN_ORDER = (
    "before_agent",
    "before_model",
    "wrap_model_call",
    "after_model",
    "wrap_tool_call",
    "after_agent",
)
_PAUSING_MARK = "__toolwire_pausing__"


def pausing(middleware: _Marked) -> _Marked:
    """Mark a middleware, or its class, as one whose before- or after-hooks call `interrupt()`.

    A resume runs the paused node again from its start, so each such hook gets a node of its own.
    """
    if not isinstance(middleware, AgentMiddleware | type):
        raise UsageError(
            f"pausing() takes a middleware or its class, not {middleware!r}. "
            "Put @pausing above LangChain's decorator."
        )
    setattr(middleware, _PAUSING_MARK, True)
    return middleware


@dataclass(frozen=True, slots=True, eq=False)
class Hook:
    """One hook of one middleware, in whichever of its two forms were written."""

    middleware: Middleware
    kind: str
    sync: Callable[..., Any] | None
    async_: Callable[..., Any] | None
    declared_jumps: tuple[str, ...]

    @property
    def label(self) -> str:
        return f"{self.middleware.name}.{self.kind}"

    @property
    def approver(self) -> HumanInTheLoopMiddleware[Any, Any, Any] | None:
        """The middleware, if it is a `HumanInTheLoopMiddleware`."""
        return self.middleware if isinstance(self.middleware, HumanInTheLoopMiddleware) else None

    @property
    def pauses(self) -> bool:
        return bool(self.approver or getattr(self.middleware, _PAUSING_MARK, False))

    @property
    def leads_to_model(self) -> bool:
        """Whether this wrapper is innermost, as a cache is, so that its request is the one that is sent."""
        return _depth(self) > 0

    @property
    def pauses_per_call(self) -> bool:
        """Whether this tool wrapper may pause for a single call."""
        return self.pauses and getattr(self.middleware, "interrupt_mode", "per_call") == "per_call"


@dataclass(frozen=True, slots=True)
class Node:
    """The hooks of one phase that share a graph node, in the order in which they run."""

    owner: str
    kind: str
    hooks: tuple[Hook, ...]

    @property
    def name(self) -> str:
        return f"{self.owner}.{self.kind}"


class Plan:
    """A stack of middleware, laid out as graph nodes and two chains of wrappers.

    A node is named `OWNER.KIND`. A lone hook's owner is its middleware, as in LangChain. Hooks that share
    a node have the owner `hooks`, so that a stored thread still resumes after the stack changes.
    `owners` lists the names in the order that makes LangChain run the nodes as planned.
    """

    def __init__(self, middleware: Sequence[Middleware], *, fuse: bool, apart: Collection[str] = ()) -> None:
        self.middleware = _with_defaults(middleware)
        self.hooks = {kind: _hooks_of(self.middleware, kind) for kind in _RUN_ORDER}
        self.hooks["wrap_model_call"] = _safely_nested(self.hooks["wrap_model_call"], middleware)
        # False if the only model wrappers are the defaults, `AnswerInvalidCalls` and `LoopGuard`.
        self.has_listed_model_wrapper = any(
            hook.middleware in middleware for hook in self.hooks["wrap_model_call"]
        )
        self._fuse = fuse
        self._apart = apart

        taken = [each.name for each in self.middleware]
        self.shared_owner = "hooks"
        while any(name.startswith(self.shared_owner) for name in taken):
            self.shared_owner = f"_{self.shared_owner}"
        self._shared_after = self._name_shared_owners()
        self.nodes = [node for kind in PHASES for node in self._nodes_of(kind)]

    @property
    def owners(self) -> Iterator[tuple[str, Middleware | None]]:
        yield self.shared_owner, None
        for middleware in self.middleware:
            yield middleware.name, middleware
            if middleware.name in self._shared_after:
                yield self._shared_after[middleware.name], None

    def describe(self) -> str:
        """The order in which the hooks will run, as text."""
        node_of = {hook: node.name for node in self.nodes for hook in node.hooks}
        lines = []
        for kind, hooks in self.hooks.items():
            if hooks:
                lines.append(kind)
            for depth, hook in enumerate(hooks, start=1):
                if kind in WRAPPERS:
                    lines.append("  " * depth + hook.middleware.name)
                    continue
                jumps = f", can jump to {' or '.join(hook.declared_jumps)}" if hook.declared_jumps else ""
                lines.append(f"  {hook.middleware.name}  (node {node_of[hook]}{jumps})")
        return "\n".join(lines)

    def _stands_alone(self, hook: Hook) -> bool:
        # "model" leads to the first before_model node, and LangChain gives that node no edge to itself.
        restarts_phase = hook.kind == "before_model" and "model" in hook.declared_jumps
        return not self._fuse or hook.pauses or restarts_phase or hook.label in self._apart

    def _name_shared_owners(self) -> dict[str, str]:
        """Name the shared node that follows each hook with a node of its own.

        In `[a, b, approval, c, d]`, `a` and `b` share `hooks`, and `c` and `d` share `hooks_2`.
        """
        splitting = {
            hook.middleware.name for kind in PHASES for hook in self.hooks[kind] if self._stands_alone(hook)
        }
        listed = [each.name for each in self.middleware if each.name in splitting]
        return {name: f"{self.shared_owner}_{number}" for number, name in enumerate(listed, start=2)}

    def _nodes_of(self, kind: str) -> list[Node]:
        """Group one phase's hooks into nodes, in running order. After-hooks run in reverse of the list."""
        step = _direction(kind)
        nodes = []
        shared = self.shared_owner
        for alone, group in groupby(self.hooks[kind][::step], self._stands_alone):
            hooks = tuple(group)
            if alone or len(hooks) == 1:
                nodes += [Node(hook.middleware.name, kind, (hook,)) for hook in hooks]
            else:
                nodes.append(Node(shared, kind, hooks[::step]))
            if alone:
                shared = self._shared_after[hooks[-1].middleware.name]
        return nodes[::step]


def _with_defaults(middleware: Sequence[Middleware]) -> list[Middleware]:
    listed = list(middleware)
    for item in listed:
        if not isinstance(item, AgentMiddleware):
            raise UsageError(
                f"{item!r} is not an AgentMiddleware. Pass an instance of the class, "
                "or put one of LangChain's decorators, such as @before_model, on the function."
            )
    # Outermost, so that every other wrapper sees each request to the model on its own.
    defaults: list[Middleware] = [] if _has(listed, AnswerInvalidCalls) else [default_answerer()]
    # The gateway gets no `LoopGuard` by default: its client runs the loop, and decides when to stop.
    if not _has(listed, LoopGuard) and not any(map(_stands_for_model, listed)):
        defaults.append(default_loop_guard())
    return [*defaults, *listed]


def _has(stack: Sequence[Middleware], kind: type[Middleware]) -> bool:
    return any(isinstance(middleware, kind) or middleware.name == kind.__name__ for middleware in stack)


def _safely_nested(hooks: tuple[Hook, ...], listed: Sequence[Middleware]) -> tuple[Hook, ...]:
    """The model wrappers, outermost first.

    A guard that checks output is added once more as the outermost. In `[fallback, guard]`, the guard would
    otherwise never see an answer that the fallback wrote itself.
    """
    listed_hooks = [hook for hook in hooks if hook.middleware in listed and not _depth(hook)]
    guards = [
        hook
        for hook in listed_hooks[1:]
        if isinstance(hook.middleware, WordGuard) and checks_output(hook.middleware)
    ]
    return (*guards, *sorted(hooks, key=_depth))


def _depth(hook: Hook) -> int:
    """The sort key of a model wrapper: a higher one goes further inside.

    A cache goes inside the other wrappers, so that its key covers every change that they make.
    """
    if _stands_for_model(hook.middleware):
        return 2
    return 1 if isinstance(hook.middleware, ResponseCache) else 0


def _stands_for_model(middleware: Middleware) -> bool:
    """True for a wrapper that asks the model itself, as the gateway's innermost one does."""
    return bool(getattr(middleware, "stands_for_model", False))


def _direction(kind: str) -> int:
    return -1 if kind.startswith("after") else 1


def _hooks_of(stack: Sequence[Middleware], kind: str) -> tuple[Hook, ...]:
    hooks = []
    for middleware in stack[:: _direction(kind)]:
        sync, async_ = _overridden(middleware, kind), _overridden(middleware, f"a{kind}")
        if sync or async_:
            jumps = getattr(sync, "__can_jump_to__", getattr(async_, "__can_jump_to__", ()))
            declared = (jumps,) if isinstance(jumps, str) else tuple(jumps)
            hooks.append(Hook(middleware, kind, sync, async_, declared))
    return tuple(hooks)


def _overridden(middleware: Middleware, method: str) -> Callable[..., Any] | None:
    if getattr(type(middleware), method) is getattr(AgentMiddleware, method):
        return None
    found: Callable[..., Any] = getattr(middleware, method)
    return found
