"""Writes one reply for a client, as events or as one document. No I/O."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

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
GATEWAY_ID_MARK = "_tw"
"""Marks each id that the gateway generates, so that it is not sent to a server when a client returns it."""


def new_id(prefix: str) -> str:
    return f"{prefix}{GATEWAY_ID_MARK}{os.urandom(12).hex()}"


def arguments_for_client(call: ToolCall) -> str:
    """The arguments as JSON text. The standard library's encoder would hold the GIL several times as long."""
    return msgspec.json.format(msgspec.json.encode(call.args, enc_hook=str), indent=0).decode()


class ReplyWriter(ABC):
    """Writes one reply. Each protocol has a subclass, which gives the parts their wire format.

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
        """Return the events that were written since the last call, and clear them."""
        taken, self._pending = b"".join(self._pending), []
        return taken

    def add(self, events: list[Any]) -> bool:
        """Write streamed events, and return whether there was output. Consecutive deltas go out as one."""
        if len(events) == 1 and type(events[0]) is TextDelta:  # As nearly always, with a real model.
            self._text(events[0].text)
            self.has_written = True
            return True
        has_output = False
        for kind, run in groupby(events, type):
            if kind is TextDelta or kind is ReasoningDelta:
                write = self._text if kind is TextDelta else self._thinking
                write("".join(event.text for event in run))
                has_output = True
            elif kind is NativePart:
                for event in run:
                    if event.fields.get("type") == "message_start":
                        self._on_server_start(event.fields)
                    else:
                        self._native(event.fields, is_whole=event.is_whole)
                        has_output = True
        self.has_written |= has_output
        return has_output

    def streams_error(self, error_response: ErrorResponse) -> bool:
        """Whether the client has to get this error as an event of a stream, and not as an HTTP status."""
        return False

    def is_native_reply(self, reply: Message) -> bool:
        """Whether the client's protocol is the one that the reply came in."""
        return (reply.origin.api if reply.origin else "chat") == self.incoming.api

    def finish(self, reply: Message) -> Json:
        """Write the rest, and return the whole reply as a document. Invalid calls are never written."""
        is_native = self.is_native_reply(reply)
        request = self.incoming.request
        if self.incoming.api != "chat" and not (reply.usage or {}).get("input_tokens"):
            # The server reported no usage. Estimate it, since coding agents use it to decide when to compact.
            estimated = {
                "input_tokens": estimate(request.messages, request.tools),
                "output_tokens": estimate([reply]),
            }
            reported = {name: count for name, count in (reply.usage or {}).items() if count}
            reply = replace(reply, usage=estimated | reported)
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
        meaning = finish_meaning(reply.finish_reason)
        if reply.tool_calls:
            meaning = "tool_call"
        elif meaning == "tool_call":  # The server announced calls, but the client gets none.
            meaning = "stop"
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

    def _on_server_start(self, event: Json) -> None:  # noqa: B027
        """Take note of the server's `message_start` event, if it speaks the client's protocol."""

    def _emit(self, event: Json) -> None:
        if self._is_streamed:
            name = b"event: %b\n" % event["type"].encode() if "type" in event else b""
            self._pending.append(b"%bdata: %b\n\n" % (name, encode(event)))

    @abstractmethod
    def ping(self) -> None:
        """Write a keep-alive, so that the client does not time out."""

    @abstractmethod
    def fail(self, error_response: ErrorResponse) -> None:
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
        """Write the last events, and return the whole reply. `meaning` is a result of `finish_meaning`."""


class TokenCounts(NamedTuple):
    """`input` includes the two cache counts, and `output` includes `reasoning`."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    reasoning: int


def token_counts(reply: Message) -> TokenCounts:
    usage = reply.usage or {}
    input_details = usage.get("input_token_details", {})
    return TokenCounts(
        input=usage.get("input_tokens", 0),
        output=usage.get("output_tokens", 0),
        cache_read=input_details.get("cache_read", 0),
        cache_write=input_details.get("cache_creation", 0),
        reasoning=usage.get("output_token_details", {}).get("reasoning", 0),
    )


def openai_usage(reply: Message, is_native: bool, input_key: str, output_key: str) -> Json:
    """The usage for either of OpenAI's protocols. They differ only in two keys, such as "prompt_tokens"."""
    tokens = token_counts(reply)
    counted = {
        input_key: tokens.input,
        output_key: tokens.output,
        "total_tokens": tokens.input + tokens.output,
        f"{input_key}_details": {
            "cached_tokens": tokens.cache_read,
            "cache_write_tokens": tokens.cache_write,
        },
        f"{output_key}_details": {"reasoning_tokens": tokens.reasoning},
    }
    return usage_with(reply, is_native, counted)


def usage_with(reply: Message, is_native: bool, counted: Json) -> Json:
    """Merge toolwire's counts into the server's usage, whose extra fields the client gets too."""
    server_usage = reply.metadata.get("token_usage", {}) if is_native else {}
    merged = {**server_usage, **counted}
    if "cost" in reply.metadata:
        merged["cost"] = reply.metadata["cost"]
    for name, details in counted.items():
        if isinstance(details, dict) and isinstance(server_usage.get(name), dict):
            merged[name] = {**server_usage[name], **details}
    return merged
