"""What has become of the calls of one graph task. It is stored at once, and not when the task ends."""

import copy
import threading
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.runtime import get_runtime

from toolwire.hooks.nodes import SAVER_KEY, saver_call
from toolwire.hooks.run_saver import RunSaver
from toolwire.middleware.steps import Steps

# No channel has this name and no task these ids, so LangGraph passes over the entries.
_KEY = "toolwire_calls_v1"


@dataclass
class Progress:
    """Calls are known by their ids.

    Attributes:
        started: Calls that needed approval, and have been handed to their tools.
        in_doubt: Those that were cut off after that, and need a new approval.
        finished: The results of calls that ended before the task paused or failed.
        used_answers: How many of the task's answers were given to questions that it will not ask again.
    """

    task: str
    started: list[str] = field(default_factory=list)
    in_doubt: list[str] = field(default_factory=list)
    finished: dict[str, Any] = field(default_factory=dict)
    used_answers: int = 0


class CallLog:
    """Keeps a task's `Progress` among the pending writes of its checkpoint. `subject` names its calls."""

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
        saver, config = self._saver, self._checkpoint
        while saver and config:
            stored = yield from saver_call(saver, "get_tuple", config)
            writes = stored.pending_writes or () if stored else ()
            if entries := [own for _, key, own in writes if key == _KEY and own["subject"] == self._subject]:
                latest = max(entries, key=lambda entry: entry["number"])
                self._count = latest["number"]
                return Progress(**latest["progress"])
            # `update_state` and a replay copy a checkpoint without its writes.
            if not stored or stored.metadata.get("source") not in ("update", "fork"):
                break
            config = stored.parent_config
        return Progress(self.task)

    def write(self, progress: Progress) -> Steps[None]:
        if saver := self._saver:
            with self._mutex:  # Calls start side by side.
                self._count += 1
                copied = {name: copy.copy(value) for name, value in vars(progress).items()}
                entry = {"subject": self._subject, "number": self._count, "progress": copied}
            yield from saver_call(saver, "put_writes", self._checkpoint, [(_KEY, entry)], str(uuid4()))

    def as_owner(self, call_id: str, tool: Steps[Any]) -> Steps[Any]:
        """Run `tool` only if no other run has taken the thread over, since that one could run it too."""
        lease = self._saver.active_lease() if isinstance(self._saver, RunSaver) else None
        return lease.calling(call_id, tool) if lease else tool


def saver_of_task() -> Any:
    return get_config()["configurable"].get(SAVER_KEY)
