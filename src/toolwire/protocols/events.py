"""A stream of any protocol, or of plain strings, as deltas. The protocol is known by its events."""

from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from toolwire.conversation import Json
from toolwire.deltas import CallPiece, Delta, TextPiece
from toolwire.errors import StreamError, ToolwireError, UsageError
from toolwire.history.reading import as_plain
from toolwire.protocols import PROTOCOLS
from toolwire.protocols.base import Decoder
from toolwire.protocols.chat import ChatDecoder

MISSHAPEN = (AttributeError, TypeError, KeyError, RecursionError)
"""What reading an event raises when a field has the wrong type."""
_SHAPES = "the shape of chat completions, Responses, Messages or Ollama"
# The openai SDK's `.stream()` helper gives each chunk in an event, and repeats its parts in these.
_REPEATING_EVENTS = ("content.", "refusal.", "tool_calls.function.", "logprobs.")


class AnyDecoder:
    """Decodes one reply. Until an event shows the protocol, errors and metadata are read as chat's."""

    def __init__(self) -> None:
        self.decoder: Decoder = ChatDecoder()
        self._is_known = self._saw_strings = self._saw_calls = False
        self._stranger: Json | None = None

    def decode(self, event: Json) -> list[Delta]:
        try:
            if not self._is_known:
                self._recognise(event)
            return self.decoder.decode(event)
        except MISSHAPEN as error:
            raise misshapen(error) from None

    def decode_any(self, chunk: Any) -> list[Delta]:
        """Also for a string, or an SDK's object."""
        if isinstance(chunk, str):
            self._saw_strings = True
            return [TextPiece(chunk)]
        deltas = self.decode(chunk if type(chunk) is dict else _as_dict(chunk))
        self._saw_calls = self._saw_calls or any(type(delta) is CallPiece for delta in deltas)
        return deltas

    def end(self, *, saw_done: bool = False, finish_reason: str | None = None) -> list[Delta]:
        """The last deltas. `finish_reason` counts if the events gave none."""
        ending = self.decoder.ending
        if self._stranger is not None and not (ending.has_completion or self._saw_strings):
            raise StreamError(
                f"The reply holds no completion: no chunk is in {_SHAPES}. One is: {self._stranger!r:.300}"
            )
        implied = "stop" if self._saw_strings and not self._saw_calls else None
        ending.finish_reason = ending.finish_reason or finish_reason or implied
        try:
            return self.decoder.end(saw_done)
        except MISSHAPEN as error:
            raise misshapen(error) from None

    def _recognise(self, event: Json) -> None:
        if event.get("choices"):
            self._is_known = True
            return
        protocol = next((protocol for protocol in PROTOCOLS.values() if protocol.starts(event)), None)
        if protocol is None:
            self._stranger = event
        elif protocol.decoder is not ChatDecoder:
            self.decoder, self._is_known = protocol.decoder(), True


def misshapen(error: Exception) -> ToolwireError:
    return StreamError(f"A chunk is not in {_SHAPES} ({error!r}).")


def as_chunks(stream: Any) -> Iterable[Any]:
    """A stream's chunks; a reply that was not streamed is a stream of one."""
    if isinstance(stream, (str, Mapping)) or hasattr(stream, "model_dump"):
        return [stream]
    if not isinstance(stream, Iterable):
        hint = " Use aparse_stream for an async stream." if isinstance(stream, AsyncIterable) else ""
        raise UsageError(f"Expected a stream of chunks, not {type(stream).__name__}.{hint}")
    return stream


def _as_dict(chunk: Any) -> Json:
    kind = getattr(chunk, "type", None)
    if kind == "chunk":
        chunk = getattr(chunk, "chunk", chunk)
    elif isinstance(kind, str) and kind.startswith(_REPEATING_EVENTS):
        return {"choices": []}
    plain = as_plain(chunk)
    if not isinstance(plain, dict):
        raise UsageError(
            f"A chunk must be a str, a dict or an SDK chunk object, not {type(chunk).__name__}. "
            "Decode bytes first."
        )
    return plain
