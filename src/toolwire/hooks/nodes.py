"""What the graph nodes and routers that toolwire adds have in common."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, cast

from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda, ensure_config
from langgraph.channels import Topic
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.errors import ParentCommand
from langgraph.graph import StateGraph
from langgraph.runtime import get_runtime
from langgraph.types import Command, Send
from typing_extensions import TypedDict

from toolwire.core.errors import UsageError
from toolwire.hooks.pending_state import Writes, as_writes
from toolwire.middleware.steps import Steps, adrive, drive

Builder: TypeAlias = StateGraph[Any, Any, Any, Any]
Target: TypeAlias = str | Send
_T = TypeVar("_T")

# A state key for what one node has to tell the next about the route. It is emptied after every step.
ROUTE_KEY = "toolwire_route"
# LangGraph's names for the checkpointer, and for the answers to interrupts, in a task's config.
SAVER_KEY = "__pregel_checkpointer"
SCRATCHPAD_KEY = "__pregel_scratchpad"
_REMEMBERED_STEPS = 4096


class RouteState(TypedDict, total=False):
    toolwire_route: Annotated[list[Any], Topic(dict)]


class Work(NamedTuple):
    """What a `NodeBody` yields: one action, in its sync and its async form."""

    run: Callable[[], Any]
    arun: Callable[[], Awaitable[Any]]


def run_steps(steps: Steps[_T]) -> _T:
    """Run a generator of `Work` synchronously, and return its result."""
    return drive(steps, lambda work: work.run())


def arun_steps(steps: Steps[_T]) -> Awaitable[_T]:
    return adrive(steps, lambda work: work.arun())


def handled(handler: Callable[[Any], Any], request: Any) -> Steps[Any]:
    """Call a wrapper's handler, which is sync in a sync run and async in an async one."""
    return (yield Work(lambda: handler(request), lambda: handler(request)))


def saver_call(saver: BaseCheckpointSaver[Any], method: str, *args: Any, **options: Any) -> Steps[Any]:
    """Call a checkpointer's method, such as `put`. An async run calls `aput`."""
    return (
        yield Work(
            lambda: getattr(saver, method)(*args, **options),
            lambda: getattr(saver, f"a{method}")(*args, **options),
        )
    )


def list_checkpoints(saver: BaseCheckpointSaver[Any], config: RunnableConfig, **options: Any) -> Steps[Any]:
    async def alist() -> list[Any]:
        return [stored async for stored in saver.alist(config, **options)]

    return (yield Work(lambda: list(saver.list(config, **options)), alist))


class NodeBody(RunnableLambda[Any, Any]):
    """A node or a router, written once for sync and async runs. It adds no span to a trace.

    It is a `RunnableLambda` because LangGraph looks for subgraphs in `deps`, and learns which state
    keys a router reads from the annotation of `func`.
    """

    def __init__(
        self,
        name: str,
        steps: Callable[[Any, RunnableConfig], Steps[Any]],
        *,
        around: Runnable[Any, Any] | None = None,
        reads: type[Any] | None = None,
    ) -> None:
        def func(state: Any) -> Any:
            return self.invoke(state)

        func.__annotations__ = {"state": reads} if reads else {}
        super().__init__(func, self.ainvoke, name=name)
        self.deps = [around] if around else []
        self._steps = steps

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return run_steps(self._steps(input, config or ensure_config()))

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await arun_steps(self._steps(input, config or ensure_config()))

    stream = Runnable.stream
    astream = Runnable.astream


def invoked(runnable: Runnable[Any, Any], given: Any, config: RunnableConfig) -> Steps[Any]:
    """Run a node or a router of the graph."""
    try:
        return (yield Work(lambda: runnable.invoke(given, config), lambda: runnable.ainvoke(given, config)))
    except ParentCommand as raised:
        # A subgraph's Command(graph=Command.PARENT) arrives as an exception, addressed to this task.
        (command,) = raised.args
        if command.graph != config["configurable"].get("checkpoint_ns"):
            raise
        return replace(command, graph=None)


def split_output(output: Any) -> tuple[Writes, list[Command[Any]]]:
    """Split a node's output into its state writes and its moves.

    A move is a `Command` with only a `goto`, or one that is addressed to the parent graph.
    """
    writes: Writes = []
    moves: list[Command[Any]] = []
    for item in output_items(output):
        if isinstance(item, Command) and item.graph:
            moves.append(item)
            continue
        if isinstance(item, Command) and item.goto:
            moves.append(Command(goto=item.goto))
        pairs = as_writes(item.update if isinstance(item, Command) else item)
        if pairs is None:
            raise UsageError(f"A node returned {item!r:.200}. Return a dict of state updates, or a Command.")
        writes += pairs
    return writes, moves


def join_output(writes: Writes, moves: Sequence[Command[Any]] = ()) -> Any:
    """The reverse of `split_output`: a plain dict wherever one is enough."""
    update = dict(writes)
    if len(update) == len(writes) and not moves:
        return update or None
    return [*(Command(update={key: value}) for key, value in writes), *moves]


def output_items(output: Any) -> list[Any]:
    """A node's output as a list. A node may return one update, or a list that holds commands."""
    several = isinstance(output, list | tuple) and any(isinstance(item, Command) for item in output)
    return list(output) if several else [output]


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def goto_targets(items: Iterable[Any]) -> list[Target]:
    """Where the commands among `items` lead within this graph."""
    commands = (item for item in items if isinstance(item, Command) and not item.graph)
    return [target for command in commands for target in as_list(command.goto)]


def node_of(target: Target) -> str:
    return target.node if isinstance(target, Send) else target


def typed_dict(name: str, fields: dict[str, Any]) -> type[Any]:
    return cast("type[Any]", cast("Any", TypedDict)(name, fields, total=False))


class OverlapCheck:
    """Refuses two loops that run in the same graph step, if one could act on the other's reply.

    Hooks find "the reply" by looking for the last `AIMessage`. With two loops on one history, a person
    could reject a call in one loop while the other loop runs it.
    """

    _lock = threading.Lock()  # on the class, so that a builder can still be deep-copied

    def __init__(self) -> None:
        self._first_in_step: dict[str, tuple[str, bool]] = {}

    def enter(self, name: str, *, rereads_reply: bool) -> None:
        """Note that `name` runs in the current step, and raise if another loop conflicts with it.

        `rereads_reply` means that its loop looks up the last reply again after the model has written it.
        """
        info = get_runtime().execution_info
        assert info
        with self._lock:
            other, other_rereads = self._first_in_step.setdefault(info.checkpoint_id, (name, rereads_reply))
            if len(self._first_in_step) > _REMEMBERED_STEPS:
                del self._first_in_step[next(iter(self._first_in_step))]
        if other != name and (rereads_reply or other_rereads):
            raise UsageError(
                f"{other!r} and {name!r} run in parallel on one history, so one of them could act on the "
                "other's reply. Run them one after the other, or give each a subgraph with its own history."
            )
