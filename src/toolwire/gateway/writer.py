"""Writes one reply for a client, as events or as one document. No I/O."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import groupby
from typing import Any

import msgspec

from toolwire.core.conversation import Json, Message, Opaque, Text, Thinking, ToolCall
from toolwire.core.deltas import NativePart
from toolwire.core.events import ReasoningDelta, TextDelta
from toolwire.core.finish import finish_meaning
from toolwire.core.history.repair import fresh_id
from toolwire.core.history.tokens import estimate
from toolwire.gateway.errors import ErrorResponse
from toolwire.gateway.incoming import Incoming, envelope_of

encode = msgspec.json.Encoder().encode
DONE = b"data: [DONE]\n\n"
UNNAMED = "toolwire"
"""The name of a model that has none, such as the user's own function."""
OWN_ID_MARK = "_tw"
"""In each id that the gateway makes up. A server never sees those again."""


def new_id(prefix: str) -> str:
    return f"{prefix}{OWN_ID_MARK}{os.urandom(12).hex()}"


def arguments_for_client(call: ToolCall) -> str:
    """The arguments as JSON text. The standard library's encoder would hold the GIL several times as long."""
    return msgspec.json.format(msgspec.json.encode(call.args, enc_hook=str), indent=0).decode()


class ReplyWriter(ABC):
    """Each protocol's writer says how its parts look.

    Attributes:
        has_written: Some part of the reply has been written.
    """

    def __init__(self, incoming: Incoming) -> None:
        self.incoming = incoming
        self.model = incoming.request.model or UNNAMED
        self._is_streamed = incoming.request.live
        self._pending: list[bytes] = []
        self._reply: Message | None = None
        self.has_written = False
        self._start()

    def take(self) -> bytes:
        """The events that have been written since the last time."""
        taken, self._pending = b"".join(self._pending), []
        return taken

    def add(self, events: list[Any]) -> bool:
        """Write what arrives live, if anything, and say so. Pieces that came together go out as one."""
        if len(events) == 1 and type(events[0]) is TextDelta:  # As nearly always, with a real model.
            self._text(events[0].text)
            self.has_written = True
            return True
        has_news = False
        for kind, run in groupby(events, type):
            if kind is TextDelta or kind is ReasoningDelta:
                (self._text if kind is TextDelta else self._thinking)("".join(event.text for event in run))
                has_news = True
            for event in run if kind is NativePart else ():
                if event.fields.get("type") == "message_start":
                    self._starts_with(event.fields)
                else:
                    self._native(event.fields, is_whole=event.is_whole)
                    has_news = True
        self.has_written |= has_news
        return has_news

    def streams_error(self, problem: ErrorResponse) -> bool:
        """Whether the client has to get the problem as an event, and not as a status."""
        return False

    def speaks_like(self, reply: Message) -> bool:
        """Whether the client's protocol is the one that the reply came in."""
        return (reply.origin.api if reply.origin else "chat") == self.incoming.api

    def finish(self, reply: Message) -> Json:
        """Write the rest, and return the whole reply as a document. Invalid calls are never written."""
        is_native, request = self.speaks_like(reply), self.incoming.request
        if self.incoming.api != "chat" and not (reply.usage or {}).get("input_tokens"):
            # Coding agents decide by these when to compact.
            guessed = {
                "input_tokens": estimate(request.messages, request.tools),
                "output_tokens": estimate([reply]),
            }
            reply = replace(reply, usage=guessed | {k: v for k, v in (reply.usage or {}).items() if v})
        self._reply = reply
        envelope = None if is_native else envelope_of(reply)
        earlier_ids = {call.id for message in self.incoming.request.messages for call in message.calls}
        self.model = reply.metadata.get("model_name") or self.model
        for part in reply.parts:
            if isinstance(part, ToolCall):
                # Some servers number calls from 0 in each reply, and clients take a known id for a repeat.
                is_repeated = part.id in earlier_ids and not (envelope or reply.provider_fields)
                extra_fields = part.provider_fields if is_native else {}
                self._call(
                    replace(part, id=fresh_id() if is_repeated else part.id, provider_fields=extra_fields)
                )
            elif not self.has_written:
                self._part(part, is_native)
        if envelope:
            self._envelope(envelope)
        meaning = (
            "tool_call"
            if reply.tool_calls
            else finish_meaning(reply.finish_reason).replace("tool_call", "stop")
        )
        return self._end(reply, meaning, is_native)

    def _part(self, part: Any, is_native: bool) -> None:
        if isinstance(part, Text):
            self._text(part.text, part.native if is_native else None)
        elif isinstance(part, Thinking):
            if part.native and is_native:
                self._native(part.native, is_whole=False)
            if part.text:
                self._thinking(part.text)
            if part.native and is_native:
                self._native(part.native, is_whole=True)
        elif isinstance(part, Opaque) and is_native:
            self._native(part.value, is_whole=True)

    def _starts_with(self, event: Json) -> None:  # noqa: B027
        """The server's own first event, in the client's protocol."""

    def _emit(self, event: Json) -> None:
        if self._is_streamed:
            name = b"event: %b\n" % event["type"].encode() if "type" in event else b""
            self._pending.append(b"%bdata: %b\n\n" % (name, encode(event)))

    @abstractmethod
    def ping(self) -> None:
        """Write something that keeps the client waiting."""

    @abstractmethod
    def fail(self, problem: ErrorResponse) -> None:
        """End a stream that has started with an error."""

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _text(self, text: str, native: Json | None = None) -> None: ...

    @abstractmethod
    def _thinking(self, text: str) -> None: ...

    @abstractmethod
    def _native(self, fields: Json, *, is_whole: bool) -> None:
        """A block or item that the server wrote in the client's own protocol."""

    @abstractmethod
    def _call(self, call: ToolCall) -> None: ...

    @abstractmethod
    def _envelope(self, text: str) -> None: ...

    @abstractmethod
    def _end(self, reply: Message, meaning: str, is_native: bool) -> Json:
        """`meaning` is that of the finish reason."""


def counts(reply: Message) -> tuple[int, int, int, int, int]:
    """Tokens: all input, all output, input read from a cache, input written to it, and reasoning."""
    usage = reply.usage or {}
    cache, output = usage.get("input_token_details", {}), usage.get("output_token_details", {})
    totals = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
    return (*totals, cache.get("cache_read", 0), cache.get("cache_creation", 0), output.get("reasoning", 0))


def openai_usage(reply: Message, is_native: bool, read_as: str, written_as: str) -> Json:
    """OpenAI's two protocols differ only in their names for input and output, such as "prompt_tokens"."""
    read, written, cached, cached_now, reasoning = counts(reply)
    counted = {
        read_as: read,
        written_as: written,
        "total_tokens": read + written,
        f"{read_as}_details": {"cached_tokens": cached, "cache_write_tokens": cached_now},
        f"{written_as}_details": {"reasoning_tokens": reasoning},
    }
    return usage_with(reply, is_native, counted)


def usage_with(reply: Message, is_native: bool, counted: Json) -> Json:
    """`counted`, over whatever else the server reported."""
    server_usage = reply.metadata.get("token_usage", {}) if is_native else {}
    merged = {
        **server_usage,
        **counted,
        **({"cost": reply.metadata["cost"]} if "cost" in reply.metadata else {}),
    }
    nested = (
        name
        for name in counted
        if isinstance(counted[name], dict) and isinstance(server_usage.get(name), dict)
    )
    return merged | {name: {**server_usage[name], **counted[name]} for name in nested}
