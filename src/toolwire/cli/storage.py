"""Reads stored threads and their settings, without their model or their tools."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import PendingWrite
from langgraph.graph import END, START, StateGraph
from langgraph.types import Interrupt

from toolwire.cli.database import LatestCheckpoint, PruningSaver, summarize
from toolwire.cli.options import AgentChoice
from toolwire.core.errors import ToolwireError, UsageError
from toolwire.hooks import LongThreadState
from toolwire.hooks.run_saver import RunSaver

# What a thread of the command line remembers: its system prompt, and which tools need approval.

_KEY = "toolwire_settings_v1"  # in the metadata of each checkpoint
ALIASES = "toolwire_aliases"
"""A key of an MCP tool's metadata, for its plain name and its name with the server's in front.

Which of them it has depends on the other servers, so an approval rule has to match either.
"""


@dataclass(frozen=True)
class ThreadSettings:
    """`rules` maps a tool's name, or a glob, to whether it needs approval. The last match counts."""

    system: str | None = None
    rules: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def stored_in(cls, metadata: Mapping[str, Any]) -> "ThreadSettings":
        return cls(**json.loads(metadata.get(_KEY, "{}")))

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(asdict(self))}

    def changed_by(self, choice: AgentChoice, tools: list[BaseTool]) -> "ThreadSettings":
        """The settings after this command's `--approve`, `--no-approve` and `--system`."""
        for option, patterns in (("--approve", choice.approve), ("--no-approve", choice.no_approve)):
            for pattern in patterns:
                if pattern not in self.rules and not any(_matches(pattern, tool) for tool in tools):
                    known = [tool.name for tool in tools]
                    raise UsageError(f"{option} names {pattern!r}, which is none of the tools {known}.")
        changed = self.with_rules(choice.approve, needed=True).with_rules(choice.no_approve, needed=False)
        return changed if choice.system is None else replace(changed, system=choice.system or None)

    def with_rules(self, patterns: Collection[str], *, needed: bool) -> "ThreadSettings":
        kept = {pattern: rule for pattern, rule in self.rules.items() if pattern not in patterns}
        return replace(self, rules=kept | dict.fromkeys(patterns, needed))

    def needs_approval(self, tool: BaseTool) -> bool:
        return next(
            (needed for pattern, needed in reversed(self.rules.items()) if _matches(pattern, tool)), False
        )


def _matches(pattern: str, tool: BaseTool) -> bool:
    names = (tool.name, *(tool.metadata or {}).get(ALIASES, ()))
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


# Reading and listing threads.


class DamagedThreadError(ToolwireError):
    """A thread's latest checkpoint cannot be read."""


@dataclass
class StoredThread:
    name: str
    updated: str
    messages: list[BaseMessage]
    pauses: list[Interrupt]
    settings: ThreadSettings

    def summary(self) -> dict[str, Any]:
        return {"thread": self.name, **summarize(self.updated, self.messages), "paused": bool(self.pauses)}


async def read_thread(saver: PruningSaver, name: str) -> StoredThread | None:
    if not await saver.has_thread(name):
        return None
    try:
        stored = await saver.aget_tuple({"configurable": {"thread_id": name}})
        if stored is None:
            return None
        whole = stored.checkpoint["channel_values"].get("messages")
        messages = whole if isinstance(whole, list) else await _replayed_messages(saver, stored.config)
        return StoredThread(
            name,
            stored.checkpoint["ts"],
            convert_to_messages(messages),
            _pauses(stored.pending_writes or []),
            settings=ThreadSettings.stored_in(stored.metadata),
        )
    except (ValueError, TypeError, LookupError, AttributeError, NotImplementedError) as error:
        raise DamagedThreadError(
            f"Thread {name!r} is damaged ({type(error).__name__}: {error}). "
            "`toolwire threads NAME --delete` removes it."
        ) from error


async def list_threads(saver: PruningSaver) -> list[dict[str, Any]]:
    """A summary of each thread, the newest first. That of a damaged thread has an `error`."""
    return [await _summary(saver, latest) for latest in await saver.latest_checkpoints()]


async def _summary(saver: PruningSaver, latest: LatestCheckpoint) -> dict[str, Any]:
    empty = {"thread": latest.thread, "updated": None, "messages": 0, "first": "", "paused": False}
    if latest.summary and not latest.has_interrupt:
        with suppress(ValueError, TypeError):
            return empty | dict(json.loads(latest.summary))
    try:
        thread = await read_thread(saver, latest.thread)
    except DamagedThreadError as error:
        return empty | {"error": str(error)}
    return thread.summary() if thread else empty


def _pauses(writes: Sequence[PendingWrite]) -> list[Interrupt]:
    """The interrupts that still wait for an answer."""
    wrote_messages, answered, failed = (
        {task for task, channel, _ in writes if channel == name}
        for name in ("messages", "__resume__", "__error__")
    )
    # A task that failed after it was resumed keeps that decision, so asking again would change nothing.
    finished = wrote_messages | (answered & failed)
    return [
        item
        for task, _, value in writes
        for item in (value if isinstance(value, (list, tuple)) else [value])
        if isinstance(item, Interrupt) and task not in finished
    ]


async def _replayed_messages(saver: PruningSaver, checkpoint: RunnableConfig) -> list[BaseMessage]:
    """Rebuild the messages of a thread that is stored as deltas. Only a graph can replay its writes."""
    builder = StateGraph(LongThreadState).add_edge(START, END)
    reader = builder.compile(RunSaver(saver, None, builder.channels, namespace=""))
    return list((await reader.aget_state(checkpoint)).values.get("messages", ()))
