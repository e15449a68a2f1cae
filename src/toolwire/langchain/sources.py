"""Sources that may run LangChain's own models: the user's function, and a wrapped text-only model."""

from collections.abc import Iterator
from contextlib import aclosing, closing, contextmanager
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks, add_usage
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import TAG_NOSTREAM

from toolwire.client.function import Function, adecoded, decoded, fingerprint
from toolwire.client.model import AsyncDeltas, ChatRequest, Deltas, Source
from toolwire.core.arguments.reading import still_invalid
from toolwire.core.conversation import Json, Request, Text, Thinking
from toolwire.core.deltas import CallPiece, Delta, Ending, FieldPiece
from toolwire.core.errors import UsageError
from toolwire.core.finish import finish_reason_in
from toolwire.core.history.content import CALL_TYPES, NOTES, layout_of, read_part
from toolwire.core.history.reading import read_message
from toolwire.core.protocols.chat import IN_CONTENT
from toolwire.core.protocols.events import AnyDecoder
from toolwire.core.providers import Provider
from toolwire.langchain.guard import GIVE_FINISH_REASONS
from toolwire.langchain.messages import to_langchain

# The inner model's raw text, markup and all, must not reach the graph's stream or be counted twice.
_UNWATCHED: RunnableConfig = {"callbacks": BaseCallbackManager([]), "tags": [TAG_NOSTREAM]}
# These keys of `additional_kwargs` repeat other fields of a chunk, or are read separately.
_READ_KWARGS = frozenset({"reasoning_content", "tool_calls", "function_call", "parsed"})
_KEPT_METADATA = ("id", "cost", "citations", "logprobs")


class ChunkDecoder(AnyDecoder):
    """Also reads LangChain's messages and chunks."""

    def __init__(self) -> None:
        super().__init__()
        self._signed: list[AIMessageChunk] = []
        self._call_indexes: dict[str, Any] = {}
        self._usage: Any = None
        self._metadata: Json = {}

    def decode_any(self, chunk: Any) -> list[Delta]:
        return super().decode_any(self._as_chat(chunk) if isinstance(chunk, BaseMessage) else chunk)

    def end(self, *, saw_done: bool = False, finish_reason: str | None = None) -> list[Delta]:
        deltas = super().end(saw_done=saw_done, finish_reason=finish_reason)
        ending = self.decoder.ending
        ending.usage = self._usage or ending.usage
        ending.id = str(self._metadata.pop("id", ending.id))
        ending.metadata |= self._metadata
        return [*self._signatures(ending), *deltas] if self._signed else deltas

    def _as_chat(self, chunk: BaseMessage) -> Json:
        blocks = chunk.content if isinstance(chunk.content, list) else [chunk.content]
        parts = [
            read_part(block)
            for block in blocks
            if isinstance(block, str) or block.get("type") not in CALL_TYPES
        ]
        kwargs = {name: value for name, value in chunk.additional_kwargs.items() if name not in _READ_KWARGS}
        if kwargs or isinstance(chunk.content, list):
            content = chunk.content if isinstance(chunk.content, list) else []
            self._signed.append(AIMessageChunk(content=content, additional_kwargs=kwargs))
        if usage := getattr(chunk, "usage_metadata", None):
            self._usage = add_usage(self._usage, usage)
        metadata = chunk.response_metadata
        if metadata.get("model_provider") in GIVE_FINISH_REASONS:
            self.decoder.ending.signals_finish = True
        self._metadata |= {name: metadata[name] for name in _KEPT_METADATA if metadata.get(name)}
        delta = {
            "content": "".join(part.text for part in parts if isinstance(part, Text)),
            "reasoning_content": chunk.additional_kwargs.get("reasoning_content")
            or "".join(part.text for part in parts if isinstance(part, Thinking)),
            "tool_calls": self._calls(chunk),
        }
        choice = {"delta": delta, "finish_reason": finish_reason_in(metadata)}
        return {"model": metadata.get("model_name"), "choices": [choice]}

    def _calls(self, chunk: BaseMessage) -> list[Json]:
        # A chunk's own tool_calls are completed guesses; only its raw fragments are to be trusted.
        calls = getattr(chunk, "tool_call_chunks", None)
        if calls is None:
            invalid = getattr(chunk, "invalid_tool_calls", ())
            whole = [
                *getattr(chunk, "tool_calls", ()),
                *({**c, "args": still_invalid(c["args"] or "")} for c in invalid),
            ]
            calls = [{**call, "index": len(self._call_indexes) + at} for at, call in enumerate(whole)]
        self._call_indexes |= {call["id"]: call.get("index") for call in calls if call["id"]}
        return [
            {"index": c.get("index"), "id": c["id"], "name": c["name"], "arguments": c["args"]} for c in calls
        ]

    def _signatures(self, ending: Ending) -> list[Delta]:
        """The signatures and other fields that the inner model needs back in the next request."""
        summed = add_ai_message_chunks(*self._signed)
        calls = [{"id": call_id, "name": "_", "args": {}} for call_id in self._call_indexes]
        message = read_message({**vars(summed), "type": "ai", "tool_calls": calls})
        extra_fields = {name: value for name, value in summed.additional_kwargs.items() if name != NOTES}
        deltas: list[Delta] = [
            FieldPiece(*field) for field in (extra_fields | message.provider_fields).items() if field[1]
        ]
        for call in message.calls:
            if call.provider_fields:
                deltas.append(CallPiece(self._call_indexes[call.id], "", fields=dict(call.provider_fields)))
        if message.origin:
            ending.origin, ending.reasoning_field = message.origin, IN_CONTENT
            ending.layout = [
                {"type": "call", "index": self._call_indexes[entry["id"]]}
                if entry["type"] == "call"
                else entry
                for entry in layout_of(message.parts)
            ]
        return deltas


class StreamFunction(Function):
    """A function whose inner LangChain model stays out of the graph's stream, where this one's tokens go."""

    decoder = ChunkDecoder

    def stream(self, request: Request, provider: Provider) -> Deltas:
        config = _unstreamed()
        with closing(super().stream(request, provider)) as arriving:
            while True:
                with _inherited(config):
                    deltas = next(arriving, None)
                if deltas is None:
                    return
                yield deltas

    async def astream(self, request: Request, provider: Provider) -> AsyncDeltas:
        config = _unstreamed()
        async with aclosing(super().astream(request, provider)) as arriving:
            while True:
                with _inherited(config):
                    deltas = await anext(arriving, None)
                if deltas is None:
                    return
                yield deltas


class WrappedModel(Source):
    """A LangChain model that only writes text."""

    takes_thinking = False

    def __init__(self, llm: Runnable[Any, Any]) -> None:
        super().__init__()
        if not isinstance(llm, Runnable):
            raise UsageError(
                f"from_model takes a LangChain model, not {type(llm).__name__}; try from_stream."
            )
        self._llm = llm
        self._token = fingerprint(llm)

    def identity(self) -> Json:
        return {"wrapped": type(self._llm).__name__, "instance": self._token}

    def stream(self, request: Request, provider: Provider) -> Deltas:
        return decoded(self._llm.stream(**_arguments(request, provider)), ChunkDecoder())

    def astream(self, request: Request, provider: Provider) -> AsyncDeltas:
        return adecoded(self._llm.astream(**_arguments(request, provider)), ChunkDecoder())


def _arguments(request: Request, provider: Provider) -> Json:
    settings = {name: value for name, value in request.options.items() if name != "parallel_tool_calls"}
    return {
        "input": to_langchain(ChatRequest.of(request, provider).messages),
        "config": _UNWATCHED,
        **settings,
    }


def _unstreamed() -> RunnableConfig | None:
    config = var_child_runnable_config.get()
    if not (config and isinstance(callbacks := config.get("callbacks"), BaseCallbackManager)):
        return config
    callbacks = callbacks.copy()
    callbacks.add_tags([TAG_NOSTREAM])
    return {**config, "callbacks": callbacks}


@contextmanager
def _inherited(config: RunnableConfig | None) -> Iterator[None]:
    token = var_child_runnable_config.set(config)
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)
