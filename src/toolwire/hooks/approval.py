"""Runs a call at most once for each approval, by tracking what was approved and which calls have started."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NotRequired, TypeAlias
from uuid import uuid4

from langchain.agents.middleware import AgentState, HumanInTheLoopMiddleware, ToolCallRequest
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.runtime import get_runtime
from langgraph.types import interrupt

from toolwire.hooks.chain import WrapperChain
from toolwire.hooks.checks import Checks, StrictError
from toolwire.hooks.nodes import SAVER_KEY, SCRATCHPAD_KEY, Work, arun_steps, run_steps, saver_call
from toolwire.hooks.pending_state import Writes
from toolwire.hooks.plan import Hook
from toolwire.hooks.run_saver import RunSaver
from toolwire.middleware.messages import last_reply, up_to_reply, with_text_added
from toolwire.middleware.steps import Steps

Approver: TypeAlias = HumanInTheLoopMiddleware[Any, Any, Any]
Action: TypeAlias = dict[str, Any]  # a call's `name` and `args`

EDITS_KEY = "hitl_edited_tool_calls"  # where LangChain keeps a reviewer's edits, by call id
MAY_HAVE_RUN = "This call was approved before and then cut off, so it may have run already."
_REVIEWED_KEY = "toolwire_reviewed"
# The key of `CallLog`'s pending writes. LangGraph ignores them, since they match no channel and no task.
_CALL_LOG_KEY = "toolwire_calls_v1"


class ReviewState(AgentState[Any]):
    toolwire_reviewed: NotRequired[Annotated[dict[str, Any], PrivateStateAttr]]


def action_of(call: Mapping[str, Any]) -> Action:
    return {"name": call["name"], "args": copy.deepcopy(call["args"])}


def review_writes(approver: Approver, state: Mapping[str, Any]) -> Writes:
    """Record the calls as the approver has seen them, so that a later change to them is noticed."""
    reply, _ = last_reply(state["messages"])
    calls = [call for call in reply.tool_calls if call["name"] in approver.interrupt_on] if reply else []
    if reply is None or not calls or approver.interrupt_mode == "per_call":
        return []
    seen = {"reply": reply.id, "calls": _as_decided(calls, state.get(EDITS_KEY) or {})}
    return [(_REVIEWED_KEY, {**state.get(_REVIEWED_KEY, {}), approver.name: seen})]


def reviewed_calls(approver: Approver, state: Mapping[str, Any]) -> dict[str, Action]:
    """The calls of the last reply that the approver has let through."""
    reply, _ = last_reply(state["messages"])
    seen = (state.get(_REVIEWED_KEY) or {}).get(approver.name)
    return dict(seen["calls"]) if reply and seen and seen["reply"] == reply.id else {}


def ask(
    approver: Approver, calls: Sequence[Any], state: Mapping[str, Any]
) -> tuple[dict[str, Action], dict[str, Action], list[ToolMessage]]:
    """Pause for approval through the approver's hook. Return the approved actions, edits and rejections."""
    shown: Any = {**state, "messages": up_to_reply(state["messages"], calls)}
    update = approver.after_model(shown, get_runtime()) or {}
    edits = update.get(EDITS_KEY, {})
    answers = [message for message in update.get("messages", ()) if isinstance(message, ToolMessage)]
    return _as_decided(calls, edits), edits, answers


def covers(approver: Approver, approved: Action | None, call: Mapping[str, Any]) -> bool:
    """Whether the approval of `approved` also holds for `call`.

    A wrapper may add an argument, such as a user's id, unless the rule's `when` looks at the arguments.
    """
    if (rule := approver.interrupt_on.get(call["name"])) is None:
        return True
    if approved is None or approved["name"] != call["name"]:
        return False
    args = call["args"]
    if not rule.get("when"):
        args = {name: value for name, value in args.items() if name in approved["args"]}
    return bool(args == approved["args"])


def warn_may_have_run(pause: GraphInterrupt, tools: set[str]) -> None:
    """Add the warning `MAY_HAVE_RUN` to the pause's approval requests for these tools."""
    for question in (asked.value for asked in pause.args[0] if isinstance(asked.value, dict)):
        for action in question.get("action_requests", [question]):
            if action.get("name") in tools and "args" in action:
                action["description"] = f"{MAY_HAVE_RUN}\n\n{action.get('description', '')}".strip()


def _as_decided(calls: Sequence[Any], edits: Mapping[str, Action]) -> dict[str, Action]:
    """The approved action of each call. An edit into another tool needs that tool's own approval."""
    decided = {}
    for call in calls:
        edit = edits.get(call["id"], call)
        decided[call["id"]] = action_of(edit if edit["name"] == call["name"] else call)
    return decided


@dataclass
class Progress:
    """How far a task's calls have come, by call id. The names of these fields are stored in checkpoints.

    Attributes:
        started: Calls that needed approval, and have been handed to their tools.
        in_doubt: Started calls that were cut off after that, and need a new approval.
        finished: The results of calls that ended before the task paused or failed.
        used_answers: How many of the task's answers were given to questions that it will not ask again.
    """

    task: str
    started: list[str] = field(default_factory=list)
    in_doubt: list[str] = field(default_factory=list)
    finished: dict[str, Any] = field(default_factory=dict)
    used_answers: int = 0


class CallLog:
    """Keeps a task's `Progress` among the pending writes of its checkpoint.

    It is stored at once, and not when the task ends. `subject` names the task's reply and calls.
    """

    def __init__(self, subject: str) -> None:
        info = get_runtime().execution_info
        assert info
        self.task = info.task_id
        self._subject = subject
        self._saver = saver_of_task()
        place = {"thread_id": info.thread_id, "checkpoint_ns": info.checkpoint_ns.rpartition("|")[0]}
        self._checkpoint: RunnableConfig = {"configurable": place | {"checkpoint_id": info.checkpoint_id}}
        self._count = 0
        self._mutex = threading.Lock()

    def read(self) -> Steps[Progress]:
        """The latest stored progress, or an empty one."""
        saver, config = self._saver, self._checkpoint
        while saver and config:
            stored = yield from saver_call(saver, "get_tuple", config)
            if not stored:
                break
            writes = stored.pending_writes or ()
            entries = [
                entry
                for _, key, entry in writes
                if key == _CALL_LOG_KEY and entry["subject"] == self._subject
            ]
            if entries:
                latest = max(entries, key=lambda entry: entry["number"])
                self._count = latest["number"]
                return Progress(**latest["progress"])
            # `update_state` and a replay copy a checkpoint without its writes, so look in the original.
            if stored.metadata.get("source") not in ("update", "fork"):
                break
            config = stored.parent_config
        return Progress(self.task)

    def write(self, progress: Progress) -> Steps[None]:
        if saver := self._saver:
            with self._mutex:  # Calls start side by side.
                self._count += 1
                copied = {name: copy.copy(value) for name, value in vars(progress).items()}
                entry = {"subject": self._subject, "number": self._count, "progress": copied}
            yield from saver_call(
                saver, "put_writes", self._checkpoint, [(_CALL_LOG_KEY, entry)], str(uuid4())
            )

    def as_owner(self, call_id: str, tool: Steps[Any]) -> Steps[Any]:
        """Run `tool` only if no other run has taken the thread over, since that one could run it too."""
        lease = self._saver.active_lease() if isinstance(self._saver, RunSaver) else None
        return lease.calling(call_id, tool) if lease else tool


def saver_of_task() -> Any:
    return get_config()["configurable"].get(SAVER_KEY)


class ToolTask:
    """Runs the calls of one graph task. After a resume or a crash, a task starts again from its beginning:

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
        self._approved = {approver.name: reviewed_calls(approver, state) for approver in self._approvers}
        self._edits: dict[str, Action] = dict(state.get(EDITS_KEY) or {})
        self._rejected: dict[str, ToolMessage] = {}
        self._finished: dict[str, Any] = {}
        reply, _ = last_reply(state["messages"])
        self._log = CallLog(ascii([reply and reply.id, *(call["id"] for call in calls)]))
        self._progress = Progress(self._log.task)

    def around(self, body: Steps[Any]) -> Steps[Any]:
        """Run `body`, which runs `call` for each of the calls, after asking for any missing approval."""
        yield from self._load_progress()
        progress = self._progress
        try:
            self._ask_for_missing_approvals()
            return (yield from body)
        except Exception as error:
            if isinstance(error, GraphInterrupt):
                maybe_run = [self._edited(call) for call in self._calls if call["id"] in progress.in_doubt]
                warn_may_have_run(error, {call["name"] for call in maybe_run})
            if self._finished:
                progress.finished |= self._finished
                if len(self._calls) > 1:  # A finished call asks nothing again, so its answers are skipped.
                    progress.used_answers = len(get_config()["configurable"][SCRATCHPAD_KEY].resume)
                yield from self._log.write(progress)
            raise

    def call(self, request: ToolCallRequest, tool: Callable[[ToolCallRequest], Steps[Any]]) -> Steps[Any]:
        """Run one call through the wrappers and then `tool`, unless the approver has rejected it."""
        if rejection := self._rejected.get(request.tool_call["id"] or ""):
            return rejection
        if self._edits:
            request = request.override(state={**request.state, EDITS_KEY: self._edits})
        wrapped = yield Work(
            lambda: self._chain.run(request, lambda final: run_steps(self._run_once(final, tool))),
            lambda: self._chain.arun(request, lambda final: arun_steps(self._run_once(final, tool))),
        )
        return wrapped.answer

    def _load_progress(self) -> Steps[None]:
        """Read what an earlier run of this task did, and withdraw the approval of calls that it cut off."""
        progress = self._progress = yield from self._log.read()
        if progress.task != self._log.task:  # The checkpoint is a copy, so its calls are to run anew.
            progress.task = self._log.task
            progress.finished = {}
            progress.used_answers = 0
        if cut_off := [call for call in progress.started if call not in progress.finished]:
            progress.in_doubt = sorted({*progress.in_doubt, *cut_off})
            progress.started = [call for call in progress.started if call not in cut_off]
            # The stored answers were given before the call was cut off, so they must not approve it again.
            progress.used_answers = _use_up_answers()
            yield from self._log.write(progress)
        else:
            for _ in range(progress.used_answers):  # Each `interrupt` consumes one stored answer.
                interrupt(None)
        for approved in self._approved.values():
            for call in progress.in_doubt:
                approved.pop(call, None)

    def _ask_for_missing_approvals(self) -> None:
        for approver in self._approvers:
            if approver.interrupt_mode == "per_call":  # Its wrapper asks about each call as it comes.
                continue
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
        """Wrap a per-call approver's hook, to record each call that it passes to its handler as approved."""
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

    def _run_once(
        self, request: ToolCallRequest, tool: Callable[[ToolCallRequest], Steps[Any]]
    ) -> Steps[Any]:
        """The innermost handler: check the final call against its approvals, log its start, and run it."""
        call: Any = {
            **request.tool_call,
            "name": request.tool.name if request.tool else request.tool_call["name"],
        }
        progress = self._progress
        if call["id"] in progress.finished:
            return progress.finished[call["id"]]
        approvers = [approver for approver in self._approvers if call["name"] in approver.interrupt_on]
        for approver in approvers:
            if not covers(approver, self._approved[approver.name].get(call["id"]), call):
                raise StrictError(
                    f"A wrap_tool_call hook changed a call to {call['name']!r} after {approver.name} had "
                    "seen it, so nobody approved it. Make the change in wrap_model_call, before the approval."
                )
        if approvers and call["id"] not in progress.started:
            progress.started.append(call["id"])
            yield from self._log.write(progress)
        running = self._log.as_owner(call["id"], tool(request)) if approvers else tool(request)
        try:
            result = self._finished[call["id"]] = yield from running
        except GraphBubbleUp:
            if approvers:  # The tool has paused by itself, and goes on under the same approval.
                progress.started.remove(call["id"])
                yield from self._log.write(progress)
            raise
        return result


def _use_up_answers() -> int:
    """Take every answer that the task has been given, so that its next question really pauses."""
    count = 0
    with suppress(GraphInterrupt):
        while True:
            interrupt(None)
            count += 1
    return count
