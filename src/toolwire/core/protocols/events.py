"""A stream as deltas: bytes to events, and the events of any protocol to deltas."""

import codecs
import re
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from toolwire.core.conversation import Json
from toolwire.core.deltas import CallPiece, Delta, ModelName, TextPiece
from toolwire.core.errors import StreamError, ToolwireError, UsageError
from toolwire.core.history.reading import as_plain
from toolwire.core.limits import Limits
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.base import Decoder
from toolwire.core.protocols.chat import CHAT, ChatDecoder, is_error

# Events out of a body's bytes: server-sent ones, or JSON lines.
#
# `httpx2.EventSource` costs more per delta than all the rest of a turn, since it decodes to text and builds
# an object for each event. Here the bytes go to the JSON decoder as they came.

_CR, _LF = b"\r\n"
_ONE_EVENT = re.compile(rb"data: (.*)\n\n").fullmatch

Event = tuple[bytes, bytes]
"""Its type, empty for the usual one, and its data."""


class EventReader:
    """Follows the HTML standard's event stream format; `id` and `retry` mean nothing to a completion."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._unfinished = bytearray()
        self._after_cr = False
        self._at_start = True
        self._kind = b""
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, piece: bytes) -> list[Event]:
        # The usual piece is one whole event of one line, with nothing left over from the piece before.
        is_clear = not (self._unfinished or self._data or self._kind or self._at_start or self._after_cr)
        if (
            is_clear
            and (one := _ONE_EVENT(piece))
            and _CR not in piece
            and len(piece) <= self._limits.event_bytes
        ):
            return [(b"", one[1])]
        events = []
        for line in self._lines(piece):
            if not line:
                if self._data or self._kind:
                    events.append((self._kind, b"\n".join(self._data)))
                self._kind, self._data, self._size = b"", [], 0
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
                self._size += len(line)
                if self._size > self._limits.event_bytes:
                    break
            elif field == b"event":
                self._kind = value.strip()
        if self._size + len(self._unfinished) > self._limits.event_bytes:
            raise self._limits.passed("event_bytes")
        return events

    def rest(self) -> bytes:
        """What is left when the body ends. The standard discards an unfinished event."""
        return b""

    def _lines(self, piece: bytes) -> list[bytes]:
        """The lines that `piece` completes."""
        if self._after_cr and piece:
            piece, self._after_cr = piece.removeprefix(b"\n"), False
        if not piece:
            return []
        lines = piece.splitlines()  # Unlike that of str, it splits only at CR and LF.
        self._after_cr = piece[-1] == _CR
        rest = b"" if self._after_cr or piece[-1] == _LF else lines.pop()
        if lines and self._unfinished:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        if lines and self._at_start:
            lines[0], self._at_start = lines[0].removeprefix(codecs.BOM_UTF8), False
        if rest:
            self._unfinished += rest
        return lines


class LineReader(EventReader):
    """Each line is one event's data."""

    def feed(self, piece: bytes) -> list[Event]:
        lines = self._lines(piece)
        if max(len(self._unfinished), *map(len, lines), 0) > self._limits.event_bytes:
            raise self._limits.passed("event_bytes")
        return [(b"", line) for line in lines]

    def rest(self) -> bytes:
        """A last line that has no line end."""
        return bytes(self._unfinished)


# A stream of any protocol, or of plain strings, as deltas. The protocol is known by its events.

MISSHAPEN = (AttributeError, TypeError, KeyError, RecursionError)
"""What reading an event raises when a field has the wrong type."""
_SHAPES = "the shape of chat completions, Responses, Messages or Ollama"
_WHAT_TO_YIELD = (
    'Yield your SDK\'s own chunks, plain strings of text, or dicts such as {"content": "Hi"}, '
    '{"reasoning_content": "Hm"} and {"tool_calls": [{"index": 0, "name": "f", "arguments": "{}"}]}.'
)
# The openai SDK's `.stream()` helper gives each chunk in an event, and repeats its parts in these.
_REPEATING_EVENTS = ("content.", "refusal.", "tool_calls.function.", "logprobs.")
# A line of an HTTP body that nobody has parsed: a server-sent event, a chunk's JSON, or a line of Ollama's.
_UNPARSED_EVENT = re.compile(
    r"""\s*(?:(?:event|id)?:.*\s+){0,4}data: ?\{"(?:id|object|created|model|choices|type)": ?["\[\d]"""
    r"""|\{(?=.*"choices": ?\[\{.*"delta": ?\{)|\{"model": ?.*"message": ?\{"role".*"done": ?(?:true|false)"""
)
_SHORTEST_EVENT = 16
_LONGEST_EVENT_START = 1024
# What `{"type": ..., "content": "..."}` stands for in a delta of chat completions.
_FIELD_OF_TYPE = {
    **dict.fromkeys(("content", "text", "token", "answer"), "content"),
    **dict.fromkeys(("reasoning", "thinking", "thought"), "reasoning_content"),
}
# Beside "content" these would be lost, or taken for the provider's own fields.
_UNREAD_KEYS = frozenset(
    {"text", "thinking", "thought", "tool", "tool_call", "toolCalls", "calls", "arguments"}
)
_METADATA_KEYS = frozenset(
    {"id", "object", "created", "model", "usage", "system_fingerprint", "service_tier"}
)


class AnyDecoder:
    """Decodes one reply. Until an event shows the protocol, errors and metadata are read as chat's."""

    def __init__(self) -> None:
        self.decoder: Decoder = ChatDecoder()
        self._is_known = self._saw_strings = self._saw_calls = self._has_named_model = False
        self._unknown_event: Json | None = None

    def decode(self, event: Json) -> list[Delta]:
        try:
            if not self._is_known:
                self._recognise(event)
            deltas = self.decoder.decode(event)
        except MISSHAPEN as error:
            raise misshapen(error) from None
        if deltas and not self._has_named_model:
            self._has_named_model = True
            return [ModelName(self.decoder.ending.model), *deltas]
        return deltas

    def decode_any(self, chunk: Any) -> list[Delta]:
        """What the user's own code has yielded: also a string, or an SDK's object."""
        if isinstance(chunk, str):
            if len(chunk) >= _SHORTEST_EVENT and _UNPARSED_EVENT.match(chunk, 0, _LONGEST_EVENT_START):
                raise UsageError(
                    f"The chunk {chunk[:60]!r} is a line of an HTTP body, and would be taken for the answer. "
                    'Yield its JSON, as in json.loads(line.removeprefix("data:")), and skip "[DONE]".'
                )
            self._saw_strings = True
            return [TextPiece(chunk)]
        event = chunk if type(chunk) is dict else _as_dict(chunk)
        if "choices" in event:
            self._note_server_chunk(event)
        elif not self._is_known:
            event = _as_known_shape(event)
        deltas = self.decode(event)
        self._saw_calls = self._saw_calls or any(type(delta) is CallPiece for delta in deltas)
        return deltas

    def end(self, *, saw_done: bool = False, finish_reason: str | None = None) -> list[Delta]:
        """The last deltas. `finish_reason` counts if the events gave none."""
        ending = self.decoder.ending
        if self._unknown_event is not None and not (ending.has_completion or self._saw_strings):
            raise StreamError(
                f"The reply holds no completion: no chunk is in {_SHAPES}. "
                f"One is: {self._unknown_event!r:.300}"
            )
        implied = "stop" if self._saw_strings and not self._saw_calls else None
        ending.finish_reason = ending.finish_reason or finish_reason or implied
        try:
            return self.decoder.end(saw_done)
        except MISSHAPEN as error:
            raise misshapen(error) from None

    def _note_server_chunk(self, chunk: Json) -> None:
        """Require a finish reason from a stream of a server's chunks.

        An SDK raises nothing when its connection closes early, so the reply would look complete.

        The usage, which comes last and with no choice, shows a proper end too.
        """
        if chunk.get("object") == "chat.completion.chunk":
            self.decoder.ending.signals_finish = bool(chunk["choices"] or not chunk.get("usage"))

    def _recognise(self, event: Json) -> None:
        if event.get("choices"):
            self._is_known = True
            return
        protocol = next((protocol for protocol in PROTOCOLS.values() if protocol.starts(event)), None)
        if protocol is None:
            self._unknown_event = event
        elif protocol.decoder is not ChatDecoder:
            self.decoder, self._is_known = protocol.decoder(), True


def _as_known_shape(event: Json) -> Json:
    """A dict that is no chunk of a protocol, as a bare delta. Raises if any of it would be lost."""
    if any(protocol.starts(event) for protocol in PROTOCOLS.values() if protocol.decoder is not ChatDecoder):
        return event
    filled = {key: value for key, value in event.items() if value not in (None, "", [], {})}
    kind = str(filled.get("type", ""))
    if kind in _FIELD_OF_TYPE and len(filled) <= 2:
        words = next((value for key, value in filled.items() if key != "type"), "")
        if isinstance(words, str):
            return {_FIELD_OF_TYPE[kind]: words}
    if is_error(event) or kind == "ping" or "additional_kwargs" in event:
        return event  # The decoder raises a more exact error for these, or skips them.
    is_delta = CHAT.starts(event) and kind in ("", "message") and _UNREAD_KEYS.isdisjoint(filled)
    if is_delta or _METADATA_KEYS.issuperset(filled):
        return event
    raise StreamError(f"The chunk {event!r:.200} is not in {_SHAPES}. {_WHAT_TO_YIELD}")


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
            + _WHAT_TO_YIELD
        )
    return plain
