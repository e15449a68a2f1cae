"""Takes the progress of calls to whoever listens: `on_progress`, LangGraph's custom stream, and callbacks."""

import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace

from langchain_core.callbacks import BaseCallbackManager, adispatch_custom_event, dispatch_custom_event
from langchain_core.runnables import RunnableConfig, ensure_config
from langgraph.config import get_stream_writer
from langgraph.constants import TAG_NOSTREAM

from toolwire.client.http import wait_for
from toolwire.core.events import CallProgress

EVENT_NAME = "call_progress"
# An event holds all the arguments so far, so one for each delta would make a long call cost quadratic time.
_GROWTH = 1 / 32
_LONGEST_PAUSE_SECONDS = 0.2


def is_in_graph(config: RunnableConfig | None = None) -> bool:
    return "langgraph_node" in (config or ensure_config())["metadata"]


class ProgressReporter:
    """`on_progress` gets every piece. The run's streams get pieces joined, as a call grows long."""

    def __init__(self, on_progress: Callable[[CallProgress], object] | None, *, to_graph: bool) -> None:
        self._on_progress = on_progress
        self._config = ensure_config()
        callbacks = self._config.get("callbacks")
        is_nested = isinstance(callbacks, BaseCallbackManager) and callbacks.parent_run_id
        self._has_callbacks = bool(is_nested and getattr(callbacks, "handlers", None))
        self._write: Callable[[object], None] | None = None
        # `WordGuard` sets this tag, and may yet block what the arguments say.
        if to_graph and is_in_graph(self._config) and TAG_NOSTREAM not in getattr(callbacks, "tags", ()):
            with suppress(KeyError, RuntimeError):
                self._write = get_stream_writer()
        self._latest: CallProgress | None = None
        self._pieces: list[str] = []
        self._held = self._sent = 0
        self._due_at = 0.0

    @property
    def has_listener(self) -> bool:
        return bool(self._on_progress or self._write or self._has_callbacks)

    def report(self, event: CallProgress | None) -> None:
        """None sends what is still held."""
        if inspect.isawaitable(result := self._call_back(event)):
            wait_for(result)
        for due in self._written(event):
            dispatch_custom_event(EVENT_NAME, asdict(due), config=self._config)

    async def areport(self, event: CallProgress | None) -> None:
        if inspect.isawaitable(result := self._call_back(event)):
            await result
        for due in self._written(event):
            await adispatch_custom_event(EVENT_NAME, asdict(due), config=self._config)

    def _call_back(self, event: CallProgress | None) -> object:
        return self._on_progress(event) if self._on_progress and event else None

    def _written(self, event: CallProgress | None) -> list[CallProgress]:
        """Write what is due to the custom stream, and return it if callbacks want it too."""
        due = self._due(event) if self._write or self._has_callbacks else []
        if self._write:
            for each in due:
                self._write({EVENT_NAME: each})
        return due if self._has_callbacks else []

    def _due(self, event: CallProgress | None) -> list[CallProgress]:
        due = []
        if event is None or event.error or (self._latest and self._latest.id != event.id):
            due = self._flush()
        if event is None or event.error:
            return [*due, event] if event else due
        self._latest = event
        self._pieces.append(event.text)
        self._held += len(event.text)
        is_due = self._held >= self._sent * _GROWTH or time.monotonic() >= self._due_at
        return due + self._flush() if is_due else due

    def _flush(self) -> list[CallProgress]:
        if not (self._latest and self._pieces):
            return []
        event = replace(self._latest, text="".join(self._pieces))
        self._pieces, self._held, self._sent = [], 0, len(event.arguments)
        self._due_at = time.monotonic() + _LONGEST_PAUSE_SECONDS
        return [event]
