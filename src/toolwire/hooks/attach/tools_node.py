"""Runs a tools node of the user's inside the `wrap_tool_call` hooks, and only for the open calls."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from toolwire.errors import UsageError
from toolwire.hooks.attach.routes import SENT
from toolwire.hooks.chain import WrapperChain
from toolwire.hooks.nodes import arun_steps, goto_targets, invoked, join_output, run_steps, split_output
from toolwire.hooks.pending_state import PendingState, join_messages
from toolwire.hooks.state_view import StateView, as_messages, fields_of, with_field
from toolwire.middleware.messages import answered_ids, last_reply, open_calls, up_to_reply
from toolwire.middleware.steps import Steps


class _Task(NamedTuple):
    """What the node was started with: the state as hooks see it, or the payload of a `Send`."""

    state: dict[str, Any] | None = None
    payload: Any = None


_task: ContextVar[_Task] = ContextVar("toolwire_tools_task")


class AttachedTools:
    """The user's node is the wrappers' handler, and is run once for each call.

    A `ToolNode` of our own builds each request and runs the calls side by side. It runs a tool itself
    only if a middleware brought that tool.
    """

    def __init__(
        self,
        name: str,
        node: Any,
        *,
        view: StateView,
        chain: WrapperChain,
        middleware_tools: Sequence[BaseTool],
        call_by_call: bool,
    ) -> None:
        self._name = name
        self._node = node
        self._view = view
        self._chain = chain
        self._call_by_call = call_by_call
        self._is_tool_node = isinstance(node.runnable, ToolNode)
        self.tools: Mapping[str, BaseTool] = node.runnable.tools_by_name if self._is_tool_node else {}
        self._brought = {tool.name for tool in middleware_tools}
        self._dispatcher = ToolNode(
            [*middleware_tools, *self.tools.values()],
            name=name,
            wrap_tool_call=self._wrap,
            awrap_tool_call=self._awrap,
        )

    def steps(self, given: Any, config: RunnableConfig) -> Steps[Any]:
        if not isinstance(given, dict) or SENT in given:
            return (yield from self._sent(given[SENT] if isinstance(given, dict) else given, config))
        seen = self._view.for_hooks(given)
        reply, following = last_reply(seen["messages"])
        calls = open_calls(seen["messages"])
        needs_hooks = self._chain.hooks or following or any(call["name"] in self._brought for call in calls)
        if not reply or not reply.tool_calls or not needs_hooks:
            state = self._view.for_node(self._node.input_schema, given)
            return (yield from invoked(self._node.runnable, state, config))
        if self._call_by_call and len(calls) > 1:
            raise UsageError(
                f"A pause for one call would run the other calls of {self._name!r} again. Lead from the "
                "model node straight to this node, or ask for approval in an after_model hook."
            )
        if self._is_tool_node and calls:
            writes, moves = split_output((yield from self._dispatch(calls, _Task(seen), config)))
            return join_output(self._view.stored(join_messages(writes, self._view.channels), given), moves)

        # A function may count or collect in the state, so each call sees what the earlier ones wrote.
        channels, moves = self._view.channels, []
        pending = PendingState(seen, channels, reduced_twice=False)
        for call in calls:
            writes, more = split_output(
                (yield from self._dispatch([call], _Task(dict(pending.state)), config))
            )
            pending.apply([write for write in writes if write[0] in channels])
            moves += more
        return join_output(self._view.stored(pending.writes(), given), moves)

    def _sent(self, payload: Any, config: RunnableConfig) -> Steps[Any]:
        if calls := _calls_in(payload, self._view.key):
            writes, moves = split_output((yield from self._dispatch(calls, _Task(payload=payload), config)))
            return join_output(self._view.renamed(writes), moves)
        if self._chain.hooks:
            raise UsageError(
                f"A Send to {self._name!r} holds no tool call, so wrap_tool_call hooks cannot run for it. "
                "Put the call, with its name, args and id, into the payload."
            )
        return (yield from invoked(self._node.runnable, payload, config))

    def _dispatch(self, calls: Sequence[Any], task: _Task, config: RunnableConfig) -> Steps[Any]:
        # Given a bare list of calls, ToolNode reads the graph's state, which a Send does not carry.
        listed = [{**call, "type": "tool_call"} for call in calls]
        given = listed if task.state is None else {"messages": [AIMessage("", tool_calls=listed)]}
        token = _task.set(task)
        try:
            return (yield from invoked(self._dispatcher, given, config))
        finally:
            _task.reset(token)

    def _wrap(self, request: ToolCallRequest, run_here: Callable[..., Any]) -> Any:
        def handler(request: ToolCallRequest) -> Any:
            return run_steps(self._run(request)) if self._is_the_nodes(request) else run_here(request)

        opened = self._with_state(request)
        return self._chain.run(opened, handler).answer if opened else []

    async def _awrap(self, request: ToolCallRequest, run_here: Callable[..., Any]) -> Any:
        def handler(request: ToolCallRequest) -> Any:
            return arun_steps(self._run(request)) if self._is_the_nodes(request) else run_here(request)

        opened = self._with_state(request)
        return (await self._chain.arun(opened, handler)).answer if opened else []

    def _with_state(self, request: ToolCallRequest) -> ToolCallRequest | None:
        """The request with the state that hooks expect, or None if a hook has answered the call."""
        state = _task.get().state or self._view.for_hooks(request.state)
        answered = answered_ids(last_reply(state["messages"])[1])
        return None if request.tool_call["id"] in answered else request.override(state=state)

    def _is_the_nodes(self, request: ToolCallRequest) -> bool:
        return request.tool is None or request.tool is self.tools.get(request.tool.name)

    def _run(self, request: ToolCallRequest) -> Steps[Any]:
        call, payload, key = request.tool_call, _task.get().payload, self._view.key
        state = self._view.from_hooks(request.state)
        history = state[key]
        if self._is_tool_node:
            sent_state = payload["state"] if isinstance(payload, dict) and "__type" in payload else None
            state = sent_state or self._view.for_node(self._node.input_schema, state)
            given: Any = {"__type": "tool_call_with_context", "tool_call": call, "state": state}
        elif payload is None or (self._call_by_call and isinstance(payload, list)):
            history = up_to_reply(history, [call])
            given = self._view.for_node(self._node.input_schema, state | {key: list(history)})
        else:
            given = _with_only(payload, call, key)
        writes, moves = split_output((yield from invoked(self._node.runnable, given, request.runtime.config)))
        results, other_writes = self._view.added_by_node(writes, history)
        if len(results) == 1 and isinstance(results[0], ToolMessage) and not other_writes and not moves:
            return results[0]
        update = join_output(other_writes + [("messages", results)] * bool(results))
        commands = update if isinstance(update, list) else [Command(update=update)] * bool(update)
        if targets := goto_targets(moves):
            commands[-1:] = [Command(update=commands[-1].update if commands else None, goto=targets)]
        commands += [move for move in moves if move.graph]
        return commands[0] if len(commands) == 1 else commands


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


def _with_only(payload: Any, call: Any, history_key: str) -> Any:
    """The payload with `call`, as the wrappers left it, in the place of its own calls."""
    if _is_call(payload):
        return {**payload, **call}
    if isinstance(payload, list):
        return [call] if any(map(_is_call, payload)) else up_to_reply(payload, [call])
    fields = fields_of(payload)
    if key := next((key for key, value in fields.items() if _is_call(value)), None):
        return with_field(payload, key, call)
    return with_field(payload, history_key, up_to_reply(as_messages(fields[history_key]), [call]))
