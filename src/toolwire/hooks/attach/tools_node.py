"""Runs a tools node of the user's inside the `wrap_tool_call` hooks, and only for the open calls."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from langchain.agents.middleware import ToolCallRequest, wrap_tool_call
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from toolwire.core.errors import UsageError
from toolwire.hooks.approval import ToolTask, saver_of_task
from toolwire.hooks.attach.routes import SENT
from toolwire.hooks.checks import Checks
from toolwire.hooks.nodes import (
    Work,
    arun_steps,
    goto_targets,
    handled,
    invoked,
    join_output,
    run_steps,
    split_output,
)
from toolwire.hooks.pending_state import PendingState, Writes, join_messages
from toolwire.hooks.plan import Hook
from toolwire.hooks.state_view import StateView, as_messages, fields_of, with_field
from toolwire.middleware.messages import answered_ids, last_reply, open_calls, up_to_reply
from toolwire.middleware.steps import Steps

_Waiting = tuple[ToolCallRequest, Future[Any]]


@dataclass
class _Dispatch:
    """One run of the node's calls. It starts with the state as hooks see it, or with a `Send`'s payload."""

    task: ToolTask
    state: dict[str, Any]
    payload: Any = None
    gathering: "Gathering | None" = None
    pauses: list[GraphInterrupt] = field(default_factory=list)


_dispatch: ContextVar[_Dispatch] = ContextVar("toolwire_dispatch")


class AttachedTools:
    """The user's node is the wrappers' handler.

    An internal `ToolNode` builds each request and runs the calls side by side. It runs a tool itself
    only if a middleware brought that tool. A plain `ToolNode` of the user's gets each call as it comes.
    Any other node gets them together, as it does without hooks, unless the user has written a tool wrapper.
    Such a wrapper may hold one call back until another has its result, as with a lock. Waiting for all
    calls would then never end, so the node gets them one after the other.
    """

    def __init__(
        self,
        name: str,
        node: Any,
        *,
        view: StateView,
        hooks: tuple[Hook, ...],
        checks: Checks,
        middleware_tools: Sequence[BaseTool],
        call_by_call: bool,
    ) -> None:
        self._name = name
        self._node = node
        self._view = view
        self._hooks = hooks
        self._checks = checks
        self._call_by_call = call_by_call
        self._is_tool_node = type(node.runnable) is ToolNode
        self._gathers = not self._is_tool_node and all(map(_is_ready_made, hooks))
        self.tools: Mapping[str, BaseTool] = getattr(node.runnable, "tools_by_name", {})
        self._middleware_tool_names = {tool.name for tool in middleware_tools}
        self._dispatcher = ToolNode(
            [*middleware_tools, *self.tools.values()],
            name=name,
            wrap_tool_call=lambda request, run_here: run_steps(self._wrap(request, run_here)),
            awrap_tool_call=lambda request, run_here: arun_steps(self._wrap(request, run_here)),
        )

    def steps(self, given: Any, config: RunnableConfig) -> Steps[Any]:
        if not isinstance(given, dict) or SENT in given:
            return (yield from self._sent(given[SENT] if isinstance(given, dict) else given, config))
        hook_state = self._view.for_hooks(given)
        reply, following = last_reply(hook_state["messages"])
        calls = open_calls(hook_state["messages"])
        needs_hooks = (
            self._hooks or following or any(call["name"] in self._middleware_tool_names for call in calls)
        )
        may_repeat_sibling = self._is_tool_node and len(calls) > 1 and saver_of_task()
        if not reply or not reply.tool_calls or not (needs_hooks or may_repeat_sibling):
            state = self._view.for_node(self._node.input_schema, given)
            return (yield from invoked(self._node.runnable, state, config))
        if self._call_by_call and len(calls) > 1:
            raise UsageError(
                f"A pause for one call would run the other calls of {self._name!r} again. Lead from the "
                "model node straight to this node, or ask for approval in an after_model hook."
            )
        if not calls:
            return None
        writes, moves = split_output((yield from self._dispatch(calls, hook_state, None, config)))
        return join_output(self._view.stored(join_messages(writes, self._view.channels), given), moves)

    def _sent(self, payload: Any, config: RunnableConfig) -> Steps[Any]:
        """Run the node for the payload of a `Send`."""
        if calls := _calls_in(payload, self._view.key):
            hook_state = self._view.for_hooks((yield from _graph_state(calls[0], config)))
            answered = answered_ids(last_reply(hook_state["messages"])[1])
            if not (calls := [call for call in calls if call["id"] not in answered]):
                return None
            writes, moves = split_output((yield from self._dispatch(calls, hook_state, payload, config)))
            return join_output(self._view.renamed(writes), moves)
        if self._hooks:
            raise UsageError(
                f"A Send to {self._name!r} holds no tool call, so wrap_tool_call hooks cannot run for it. "
                "Put the call, with its name, args and id, into the payload."
            )
        return (yield from invoked(self._node.runnable, payload, config))

    def _dispatch(
        self, calls: Sequence[Any], state: dict[str, Any], payload: Any, config: RunnableConfig
    ) -> Steps[Any]:
        """Run the calls through the wrappers and the node, and return the node's output."""
        dispatch = _Dispatch(ToolTask(self._hooks, self._checks, calls, state), state, payload)
        if self._gathers:
            dispatch.gathering = Gathering([call["id"] for call in calls], self._run_node)
            config = config | {"max_concurrency": len(calls)}  # Each call waits for the others.

        def run(calls: Sequence[Any]) -> Steps[Any]:
            listed = [{**call, "type": "tool_call"} for call in calls]
            given = listed if payload is not None else {"messages": [AIMessage("", tool_calls=listed)]}
            return invoked(self._dispatcher, given, config)

        def run_in_turn() -> Steps[Any]:
            """Each run of the node sees what the earlier ones wrote, so that a counter counts every call."""
            channels = self._view.channels
            pending = PendingState(state, channels, reduced_twice=False)
            messages: Writes = []
            moves: list[Command[Any]] = []
            for call in calls:
                writes, call_moves = split_output((yield from run([call])))
                messages += [write for write in writes if write[0] == "messages"]
                pending.apply(
                    [(key, value) for key, value in writes if key != "messages" and key in channels]
                )
                dispatch.state = dict(pending.state)
                moves += call_moves
            return join_output([*messages, *pending.writes()], moves)

        def run_all() -> Steps[Any]:
            output = yield from (run(calls) if self._is_tool_node or self._gathers else run_in_turn())
            if dispatch.pauses:
                raise dispatch.pauses[0]
            return output

        token = _dispatch.set(dispatch)
        try:
            return (yield from dispatch.task.around(run_all()))
        finally:
            _dispatch.reset(token)

    def _wrap(self, request: ToolCallRequest, run_here: Callable[..., Any]) -> Steps[Any]:
        """The internal `ToolNode`'s wrapper. `run_here` runs the tool there, and not in the user's node."""
        dispatch = _dispatch.get()

        def run(request: ToolCallRequest) -> Steps[Any]:
            if (
                request.tool is not None
                and request.tool.name not in self.tools.keys() - self._middleware_tool_names
            ):
                return (yield from handled(run_here, request))
            if dispatch.gathering:
                return (yield from dispatch.gathering.result_of(request))
            if request.tool is not self.tools.get(request.tool_call["name"]):  # A wrapper chose the tool.
                return (yield from handled(run_here, request))
            return (yield from self._run_node([request]))[request.tool_call["id"] or ""]

        try:
            return (yield from dispatch.task.call(request.override(state=dispatch.state), run))
        except GraphInterrupt as pause:  # It is raised again once the other calls have finished.
            dispatch.pauses.append(pause)
            return []
        finally:
            if dispatch.gathering:
                yield from dispatch.gathering.leave()

    def _run_node(self, requests: list[ToolCallRequest]) -> Steps[dict[str, Any]]:
        """Run the user's node, and return each call's result. Its other updates go with the first result."""
        calls: list[Any] = [request.tool_call for request in requests]
        payload, key = _dispatch.get().payload, self._view.key
        state = self._view.from_hooks(requests[0].state)
        history = state[key]
        if self._is_tool_node:
            sent_state = payload["state"] if isinstance(payload, dict) and "__type" in payload else None
            state = sent_state or self._view.for_node(self._node.input_schema, state)
            given: Any = {"__type": "tool_call_with_context", "tool_call": calls[0], "state": state}
        elif payload is None or (self._call_by_call and isinstance(payload, list)):
            history = up_to_reply(history, calls)
            given = self._view.for_node(self._node.input_schema, state | {key: list(history)})
        else:
            given = _with_only(payload, calls, key)
        output = yield from invoked(self._node.runnable, given, requests[0].runtime.config)
        writes, moves = split_output(output)
        messages, other_writes = self._view.added_by_node(writes, history)
        results: dict[str, list[Any]] = {call["id"]: [] for call in calls}
        owner = calls[0]["id"]
        for message in messages:  # Any other message stays behind the result that it followed.
            if getattr(message, "tool_call_id", None) in results:
                owner = message.tool_call_id
            results[owner].append(message)
        first, *others = results
        return {first: _as_result(results[first], other_writes, moves)} | {
            call: _as_result(results[call], [], []) for call in others
        }


def _is_ready_made(hook: Hook) -> bool:
    """Whether this wrapper is LangChain's or toolwire's. None of those makes a call wait for another."""
    modules = {method.__module__ for method in (hook.sync, hook.async_) if method}
    if wrap_tool_call.__module__ in modules:  # a function of the user's under LangChain's decorator
        return False
    return all(name.startswith(("langchain.agents.middleware.", "toolwire.middleware.")) for name in modules)


def _as_result(messages: list[Any], other_writes: Writes, moves: list[Command[Any]]) -> Any:
    """What a handler returns for one call: a `ToolMessage` if that is all, and else commands."""
    if len(messages) == 1 and isinstance(messages[0], ToolMessage) and not other_writes and not moves:
        return messages[0]
    update = join_output([*other_writes, ("messages", messages)] if messages else other_writes)
    commands = update if isinstance(update, list) else [Command(update=update)]
    if targets := goto_targets(moves):
        commands[-1] = Command(update=commands[-1].update, goto=targets)
    commands += [move for move in moves if move.graph]
    return commands[0] if len(commands) == 1 else commands


def _graph_state(call: Any, config: RunnableConfig) -> Steps[dict[str, Any]]:
    """The graph's state, which a `Send` does not carry. A `ToolNode` looks it up for a bare list of calls."""
    states = []

    def note(request: ToolCallRequest, handler: object) -> Any:
        states.append(request.state)
        return []

    reader = ToolNode([], wrap_tool_call=note)
    yield from invoked(reader, [{**call, "type": "tool_call"}], config)
    return dict(states[0])


def _is_call(value: object) -> bool:
    return isinstance(value, Mapping) and {"name", "args", "id"} <= value.keys()


def _calls_in(payload: Any, history_key: str) -> list[Any]:
    """The calls in a `Send`: `call`, `[call]`, `{"call": call}`, or a state with a history."""
    if _is_call(payload):
        return [payload]
    if isinstance(payload, list):
        return [item for item in payload if _is_call(item)] or open_calls(payload)
    fields = fields_of(payload)
    calls = [value for value in fields.values() if _is_call(value)]
    return calls or open_calls(as_messages(fields.get(history_key) or []))


def _with_only(payload: Any, calls: list[Any], history_key: str) -> Any:
    """The payload with `calls`, as the wrappers left them, in the place of its own."""
    if _is_call(payload):
        return {**payload, **calls[0]}
    if isinstance(payload, list):
        return calls if any(map(_is_call, payload)) else up_to_reply(payload, calls)
    fields = fields_of(payload)
    if keys := [key for key, value in fields.items() if _is_call(value)]:
        by_id = {call["id"]: call for call in calls}
        for key in keys:
            payload = with_field(payload, key, by_id.get(fields[key]["id"]))
        return payload
    return with_field(payload, history_key, up_to_reply(as_messages(fields[history_key]), calls))


class Gathering:
    """Collects parallel calls, so that the user's node runs once for all of them.

    The batch runs once every call has either reached its handler or ended without reaching it.

    Args:
        run: From the requests of a batch to the result of each, by call id.
    """

    def __init__(
        self, ids: list[str], run: Callable[[list[ToolCallRequest]], Steps[Mapping[str, Any]]]
    ) -> None:
        self._order = {call_id: position for position, call_id in enumerate(ids)}
        self._open = len(ids)
        self._run = run
        self._mutex = threading.Lock()
        self._waiting: list[_Waiting] = []

    def result_of(self, request: ToolCallRequest) -> Steps[Any]:
        """Add a call to the batch, and wait for its result."""
        result: Future[Any] = Future()
        with self._mutex:
            self._waiting.append((request, result))
        yield from self._run_if_ready()
        yield Work(lambda: wait([result]), lambda: _await(result))
        return result.result()

    def leave(self) -> Steps[None]:
        """Note that a call's wrappers have ended, so that the batch does not wait for it."""
        with self._mutex:
            self._open -= 1
        yield from self._run_if_ready()

    def _run_if_ready(self) -> Steps[None]:
        with self._mutex:
            if not self._waiting or len(self._waiting) < self._open:
                return
            batch, self._waiting = self._waiting, []
        batch.sort(key=lambda waiting: self._order.get(waiting[0].tool_call["id"] or "", 0))
        try:
            results = yield from self._run([request for request, _ in batch])
        except BaseException as error:
            for _, result in batch:
                result.set_exception(error)
            if not isinstance(error, Exception):
                raise
        else:
            for request, result in batch:
                result.set_result(results[request.tool_call["id"] or ""])


async def _await(result: Future[Any]) -> None:
    """Wait for a future of another thread. Unlike `asyncio.wrap_future`, this never cancels it."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(done.set)

    result.add_done_callback(wake)
    await done.wait()
