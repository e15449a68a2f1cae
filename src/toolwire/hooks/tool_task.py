"""Runs the calls of one graph task inside their wrappers, so that one approval is one run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolMessage
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import interrupt

from toolwire.hooks.approval import (
    EDITS_KEY,
    Action,
    action_of,
    ask,
    covers,
    reviewed_calls,
    say_may_have_run,
)
from toolwire.hooks.call_log import CallLog, Progress
from toolwire.hooks.chain import WrapperChain
from toolwire.hooks.checks import Checks, StrictError
from toolwire.hooks.nodes import SCRATCHPAD_KEY, Work, arun_steps, run_steps
from toolwire.hooks.plan import Hook
from toolwire.middleware.messages import last_reply, with_text_added
from toolwire.middleware.steps import Steps


class ToolTask:
    """A resume or a crash starts a task again from its beginning.

    - A call that had finished gets its stored result.
    - An approved call that may have started is shown to the approver again.
    - So is a call that the approver has not seen as it now stands, as after a jump or a later edit.
    """

    def __init__(
        self, hooks: tuple[Hook, ...], checks: Checks, calls: Sequence[Any], state: Mapping[str, Any]
    ) -> None:
        self._calls = calls
        self._state = state
        self._approvers = [approver for hook in hooks if (approver := hook.approver)]
        self._chain = WrapperChain(tuple(map(self._noting_approval, hooks)), checks)
        self._approved = {own.name: reviewed_calls(own, state) for own in self._approvers}
        self._edits: dict[str, Action] = dict(state.get(EDITS_KEY) or {})
        self._rejected: dict[str, ToolMessage] = {}
        self._finished: dict[str, Any] = {}
        reply, _ = last_reply(state["messages"])
        self._log = CallLog(ascii([reply and reply.id, *(call["id"] for call in calls)]))
        self._progress = Progress(self._log.task)

    def around(self, body: Steps[Any]) -> Steps[Any]:
        """`body` runs `call` for each of the calls."""
        yield from self._catch_up()
        progress = self._progress
        try:
            self._ask_for_missing_approvals()
            return (yield from body)
        except Exception as error:
            if isinstance(error, GraphInterrupt):
                doubted = [self._edited(call) for call in self._calls if call["id"] in progress.in_doubt]
                say_may_have_run(error, {call["name"] for call in doubted})
            if self._finished:
                progress.finished |= self._finished
                if len(self._calls) > 1:  # The calls share their answers, and a finished one asks no more.
                    progress.used_answers = len(get_config()["configurable"][SCRATCHPAD_KEY].resume)
                yield from self._log.write(progress)
            raise

    def call(self, request: ToolCallRequest, tool: Callable[[ToolCallRequest], Steps[Any]]) -> Steps[Any]:
        if rejection := self._rejected.get(request.tool_call["id"] or ""):
            return rejection
        if self._edits:
            request = request.override(state={**request.state, EDITS_KEY: self._edits})
        wrapped = yield Work(
            lambda: self._chain.run(request, lambda final: run_steps(self._once(final, tool))),
            lambda: self._chain.arun(request, lambda final: arun_steps(self._once(final, tool))),
        )
        return wrapped.answer

    def _catch_up(self) -> Steps[None]:
        progress = self._progress = yield from self._log.read()
        if progress.task != self._log.task:  # The checkpoint is a copy, so its calls are to run anew.
            progress.task, progress.finished, progress.used_answers = self._log.task, {}, 0
        if cut_off := [call for call in progress.started if call not in progress.finished]:
            progress.in_doubt = sorted({*progress.in_doubt, *cut_off})
            progress.started = [call for call in progress.started if call not in cut_off]
            progress.used_answers = _use_up_answers()  # They were given before the warning.
            yield from self._log.write(progress)
        else:
            for _ in range(progress.used_answers):
                interrupt(None)
        for approved in self._approved.values():
            for call in progress.in_doubt:
                approved.pop(call, None)

    def _ask_for_missing_approvals(self) -> None:
        for approver in (own for own in self._approvers if own.interrupt_mode != "per_call"):
            approved = self._approved[approver.name]
            while missing := [
                call
                for call in map(self._edited, self._calls)
                if call["id"] not in self._rejected.keys() | self._progress.finished.keys()
                and not covers(approver, approved.get(call["id"]), call)
            ]:
                seen, edits, answers = ask(approver, missing, self._state)
                approved |= seen
                self._edits |= edits
                for answer in answers:
                    is_in_doubt = answer.tool_call_id in self._progress.in_doubt
                    note = "An earlier try was cut off, and may have had its effect."
                    self._rejected[answer.tool_call_id] = (
                        with_text_added(answer, note) if is_in_doubt else answer
                    )

    def _edited(self, call: Any) -> Any:
        return {**call, **self._edits.get(call["id"], {})}

    def _noting_approval(self, hook: Hook) -> Hook:
        """A per-call approver has approved whatever it hands to its handler."""
        if not hook.approver or hook.approver.interrupt_mode != "per_call":
            return hook

        def noting(method: Any) -> Any:
            def wrap(request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
                def handle(approved: ToolCallRequest) -> Any:
                    call: Any = approved.tool_call
                    self._approved[hook.middleware.name][call["id"]] = action_of(call)
                    return handler(approved)

                return method(request, handle)

            return wrap

        return replace(hook, sync=noting(hook.sync), async_=noting(hook.async_))

    def _once(self, request: ToolCallRequest, tool: Callable[[ToolCallRequest], Steps[Any]]) -> Steps[Any]:
        """The innermost layer, which sees the call as it will run."""
        call: Any = {
            **request.tool_call,
            "name": request.tool.name if request.tool else request.tool_call["name"],
        }
        progress = self._progress
        if call["id"] in progress.finished:
            return progress.finished[call["id"]]
        watchers = [own for own in self._approvers if call["name"] in own.interrupt_on]
        for approver in watchers:
            if not covers(approver, self._approved[approver.name].get(call["id"]), call):
                raise StrictError(
                    f"A wrap_tool_call hook changed a call to {call['name']!r} after {approver.name} had "
                    "seen it, so nobody approved it. Make the change in wrap_model_call, before the approval."
                )
        if watchers and call["id"] not in progress.started:
            progress.started.append(call["id"])
            yield from self._log.write(progress)
        running = self._log.as_owner(call["id"], tool(request)) if watchers else tool(request)
        try:
            result = self._finished[call["id"]] = yield from running
        except GraphBubbleUp:
            if watchers:  # The tool has paused by itself, and goes on under the same approval.
                progress.started.remove(call["id"])
                yield from self._log.write(progress)
            raise
        return result


def _use_up_answers() -> int:
    count = 0
    with suppress(GraphInterrupt):
        while True:
            interrupt(None)
            count += 1
    return count
