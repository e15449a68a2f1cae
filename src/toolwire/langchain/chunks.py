"""A turn as LangChain's chunks. Text streams live; calls enter the stream only once they are whole."""

from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, ToolCall
from langchain_core.messages.tool import ToolCallChunk, tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk, LLMResult

from toolwire.core.arguments.reading import UNRUNNABLE_PREFIX
from toolwire.core.conversation import to_json
from toolwire.core.events import ReasoningDelta, TextDelta
from toolwire.core.history.reading import invalid_calls
from toolwire.langchain.progress import is_in_graph

_BLANK_MESSAGE = AIMessageChunk(content="")
_BLANK_CHUNK = ChatGenerationChunk(message=_BLANK_MESSAGE)
_CONTAINERS = [(name, type(value)) for name, value in _BLANK_MESSAGE if value in ([], {})]


def live_chunk(event: TextDelta | ReasoningDelta) -> ChatGenerationChunk:
    """A copy of a blank chunk: validating a new one costs twice as much, and checks nothing here."""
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
    spoiled = [(call, UNRUNNABLE_PREFIX + (call["args"] or "")) for call in message.invalid_tool_calls]
    calls = [
        tool_call_chunk(id=call["id"], name=call["name"], args=args, index=index)
        for index, (call, args) in enumerate([*written, *spoiled])
    ]
    if is_in_graph():
        chunks = [
            chunk for at, call in enumerate(calls) for chunk in _split(call, message.tool_calls[at : at + 1])
        ]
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


def _split(call: ToolCallChunk, runnable: list[ToolCall]) -> list[AIMessageChunk]:
    """A call as front ends read it from a graph's stream: its name, and then its arguments.

    AG-UI drops arguments that share a chunk with the name. LangChain reads "" as a call without arguments
    and " " as no call, so someone who stops between the two chunks has nothing to run.
    """
    opening: ToolCallChunk = {**call, "args": " "}
    rest = tool_call_chunk(args=call["args"], index=call["index"])
    return [
        _BLANK_MESSAGE.model_copy(update={**_containers(), "tool_call_chunks": [piece], "tool_calls": whole})
        for piece, whole in ((opening, []), (rest, runnable))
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
