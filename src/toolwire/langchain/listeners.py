"""What listeners see of a turn: chunks, the progress of calls, and each try as a model run of its own."""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, replace
from itertools import zip_longest
from typing import Any, cast

from langchain_core.callbacks import (
    AsyncCallbackManager,
    BaseCallbackManager,
    CallbackManager,
    adispatch_custom_event,
    dispatch_custom_event,
)
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolCall
from langchain_core.messages.tool import ToolCallChunk, tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, LLMResult
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.config import get_stream_writer
from langgraph.constants import TAG_NOSTREAM

from toolwire.client.http import wait_for
from toolwire.core.arguments.reading import UNRUNNABLE_PREFIX
from toolwire.core.conversation import Message, to_json
from toolwire.core.events import CallProgress, ReasoningDelta, TextDelta
from toolwire.core.history.reading import invalid_calls
from toolwire.langchain.messages import to_ai_message

# Takes the progress of calls to whoever listens: `on_progress`, LangGraph's custom stream, and callbacks.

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


# Shows each try of a turn to callbacks as a model run of its own.
#
# The caller's run ends with the last try. An earlier one becomes a run inside it, with that try's raw text
# and tokens, so that tracers and cost meters see every request that was paid for.

# LangChain passes `_stream` neither the run's callbacks nor its id, so they travel in this variable.
_CALL_CONFIG: ContextVar[RunnableConfig | None] = ContextVar("toolwire_call_config", default=None)


@contextmanager
def called_with(config: RunnableConfig) -> Iterator[None]:
    """The config of the model call that starts inside. `invoke` and `generate` each know a part of it."""
    token = _CALL_CONFIG.set({**(_CALL_CONFIG.get() or {}), **config})
    try:
        yield
    finally:
        _CALL_CONFIG.reset(token)


def thread_of_call() -> str:
    """The LangGraph thread that the model call belongs to, or ""."""
    configs = (_CALL_CONFIG.get() or {}, var_child_runnable_config.get() or {})
    places = (config.get(key) or {} for config in configs for key in ("metadata", "configurable"))
    return next((str(place["thread_id"]) for place in cast("Any", places) if "thread_id" in place), "")


class TryReporter:
    """Reports the earlier tries of one model call.

    Each is shown with the call's own messages. What a later try adds to them is in the earlier try's output,
    where a guard such as `WordGuard` checks it.
    """

    def __init__(
        self, model: BaseChatModel, messages: list[BaseMessage], describe: Callable[[], Mapping[str, Any]]
    ) -> None:
        self._model, self._messages, self._describe = model, messages, describe
        self._config = _CALL_CONFIG.get()

    def report(self, reply: Message) -> None:
        for run in self._manager(CallbackManager).on_chat_model_start(**self._start()):
            run.on_llm_end(_result(reply))

    async def areport(self, reply: Message) -> None:
        for run in await self._manager(AsyncCallbackManager).on_chat_model_start(**self._start()):
            await run.on_llm_end(_result(reply))

    def _manager(self, kind: Any) -> Any:
        model, config = self._model, self._config or ensure_config()
        manager = kind.configure(
            config.get("callbacks"),
            model.callbacks,
            model.verbose,
            config.get("tags"),
            [*(model.tags or ()), TAG_NOSTREAM],  # A graph's stream of messages gets only the last try.
            {**(config.get("metadata") or {}), **self._describe()},
            model.metadata,
        )
        manager.parent_run_id = config.get("run_id") or manager.parent_run_id
        return manager

    def _start(self) -> dict[str, Any]:
        name = self._model.get_name()
        return {
            "serialized": {"id": [name], "name": name},
            "messages": [self._messages],
            "invocation_params": {"model": self._describe().get("ls_model_name")},
            "name": f"{name} (earlier try)",
        }


def _result(reply: Message) -> LLMResult:
    return LLMResult(generations=[[ChatGeneration(message=to_ai_message(reply))]])


# A turn as LangChain's chunks. Text streams live; calls enter the stream only once they are whole.

_BLANK_MESSAGE = AIMessageChunk(content="")
_BLANK_CHUNK = ChatGenerationChunk(message=_BLANK_MESSAGE)
_CONTAINERS = [(name, type(value)) for name, value in _BLANK_MESSAGE if value in ([], {})]


def live_chunk(event: TextDelta | ReasoningDelta) -> ChatGenerationChunk:
    """The chunk for a delta, copied from a blank one: validating a new one costs twice as much."""
    fields = _containers()
    if isinstance(event, TextDelta):
        fields["content"] = event.text
    else:
        fields["additional_kwargs"] = {"reasoning_content": event.text}
    message = _BLANK_MESSAGE.model_copy(update=fields)
    return _BLANK_CHUNK.model_copy(update={"message": message, "text": message.content})


def closing_chunks(message: AIMessage) -> list[ChatGenerationChunk]:
    """What a stream has not carried yet. Each field comes once, because chunks are added up."""
    written = [(call, to_json(call["args"])) for call in message.tool_calls]
    unrunnable = [(call, UNRUNNABLE_PREFIX + (call["args"] or "")) for call in message.invalid_tool_calls]
    calls = [
        tool_call_chunk(id=call["id"], name=call["name"], args=args, index=index)
        for index, (call, args) in enumerate([*written, *unrunnable])
    ]
    if is_in_graph():
        pairs = zip_longest(
            calls, message.tool_calls
        )  # The invalid calls come last, and are paired with None.
        chunks = [chunk for call, runnable in pairs for chunk in _split(call, runnable)]
    else:
        chunks = [AIMessageChunk(content="", tool_call_chunks=calls)] if calls else []
    kwargs = {name: value for name, value in message.additional_kwargs.items() if name != "reasoning_content"}
    if isinstance(message.content, list):  # A refusal, whose block comes last.
        chunks.append(AIMessageChunk(content=message.content[-1:]))
    # LangChain's event stream takes calls neither from the last chunk nor from one that has text.
    last = AIMessageChunk(
        content="",
        additional_kwargs=kwargs,
        response_metadata=message.response_metadata,
        usage_metadata=message.usage_metadata,
        chunk_position="last",
    )
    return [ChatGenerationChunk(message=chunk) for chunk in (*chunks, last)]


def _split(call: ToolCallChunk, runnable: ToolCall | None) -> list[AIMessageChunk]:
    """A call as front ends read it from a graph's stream: its name, and then its arguments.

    AG-UI drops arguments that share a chunk with the name. LangChain reads "" as a call without arguments
    and " " as no call, so someone who stops between the two chunks has nothing to run.
    """
    opening: ToolCallChunk = {**call, "args": " "}
    rest = tool_call_chunk(args=call["args"], index=call["index"])
    return [
        _BLANK_MESSAGE.model_copy(update={**_containers(), "tool_call_chunks": [piece], "tool_calls": whole})
        for piece, whole in ((opening, []), (rest, [runnable] if runnable else []))
    ]


def _containers() -> dict[str, Any]:
    return {name: kind() for name, kind in _CONTAINERS}


def restore_invalid_calls(result: LLMResult) -> LLMResult:
    """Give the invalid calls of messages that LangChain summed from chunks their text and reason back."""
    for generations in result.generations:
        for generation in generations:
            message: Any = getattr(generation, "message", None)
            for entry, call in zip(
                getattr(message, "invalid_tool_calls", ()), invalid_calls(message), strict=True
            ):
                entry.update(args=call.raw, error=call.reason)
    return result
