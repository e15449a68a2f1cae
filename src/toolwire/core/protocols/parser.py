"""`parse_stream`: a stream that the caller already has, as events and one `Reply`."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from toolwire.core.assembly.assembler import Assembler
from toolwire.core.deltas import Delta, TextFormat
from toolwire.core.errors import ToolwireError, UsageError
from toolwire.core.events import Event
from toolwire.core.limits import DEFAULT_LIMITS, Limits
from toolwire.core.protocols.events import MISSHAPEN, AnyDecoder, as_chunks, misshapen
from toolwire.core.reply import Reply, as_reply
from toolwire.core.tools import read_tools
from toolwire.formats import Format
from toolwire.formats.registry import resolve_format


class StreamParser:
    """Reads one reply, chunk by chunk, in any protocol.

    Args:
        tools: Function schemas in any protocol's shape; arguments are typed by them.
        format: The text format that calls and thinking are written in: a name, or what
            `format_for` returned.
        prompt_tail: The end of the prompt, which tells whether the text starts inside thinking.
        leaked: The text is an endpoint's `content`, where a call is the exception: only calls
            of `tools` that are not merely quoted count, and other text stays as it is.
            Without a `format`, the markup of every known family is read.
        limits: Bounds on the reply.
    """

    _attempt = 1

    def __init__(
        self,
        tools: Iterable[Mapping[str, Any]] | None = None,
        format: str | Path | Format | None = None,
        prompt_tail: str = "",
        *,
        leaked: bool = False,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        format = format or ("auto" if leaked else None)
        text_format = TextFormat(resolve_format(format) if format else None, prompt_tail, leaked)
        self._format = text_format.format
        self._tools = {tool.name: tool for tool in read_tools(tools) if tool.is_function}
        self._assembler = Assembler(self._tools, text_format, limits, attempt=self._attempt)
        self._decoder = AnyDecoder()
        self._reply: Reply | None = None
        self._failure: ToolwireError | None = None

    @property
    def reply(self) -> Reply:
        """The whole reply, once `end` has been called."""
        if self._failure:
            raise self._failure
        if self._reply is None:
            raise UsageError("The reply is not whole yet: call end() first.")
        return self._reply

    def feed(self, chunk: Any) -> list[Event]:
        """Take a chunk or event (a dict or an SDK object), or a string; return what is new.

        Raises:
            StreamError: The chunk carries an error or is malformed.
            LimitError: The reply has passed a limit.
        """
        return self._add(self._decoder.decode_any, chunk)

    def end(self, finish_reason: str | None = None) -> list[Event]:
        """End the reply and return the last events. `finish_reason` counts if the chunks gave none."""
        events = self._add(lambda reason: self._decoder.end(finish_reason=reason), finish_reason)
        if self._assembler.reply.calls:
            from toolwire.core.rules.asking import check_calls  # The validator is slow to import.

            check_calls(self._assembler.reply, self._tools, self._format)
        self._reply = as_reply(self._assembler.reply)
        return events

    def _add(self, decode: Callable[[Any], list[Delta]], value: Any) -> list[Event]:
        if self._reply or self._failure:
            raise self._failure or UsageError("This parser has ended; make a new one for each reply.")
        try:
            return cast("list[Event]", self._assembler.add(decode(value)))
        except (ToolwireError, *MISSHAPEN) as error:
            # A parser that has failed stays failed, so that no call outlives the error.
            self._failure = error if isinstance(error, ToolwireError) else misshapen(error)
            raise self._failure from None


class _QuietParser(StreamParser):
    """For a caller that reads no events, so that none of progress has to be made."""

    _attempt = 0


def parse_stream(
    chunks: Iterable[Any],
    tools: Iterable[Mapping[str, Any]] | None = None,
    format: str | Path | Format | None = None,
    prompt_tail: str = "",
    finish_reason: str | None = None,
    *,
    leaked: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> Reply:
    """The reply in `chunks`: events of chat completions, Responses or Messages, or plain strings.

    `finish_reason` is for plain strings, which carry none; left out, it means "stop".
    The other arguments are `StreamParser`'s.
    """
    parser = _QuietParser(tools, format, prompt_tail, leaked=leaked, limits=limits)
    for chunk in as_chunks(chunks):
        parser.feed(chunk)
    parser.end(finish_reason)
    return parser.reply


async def aparse_stream(
    chunks: AsyncIterable[Any],
    tools: Iterable[Mapping[str, Any]] | None = None,
    format: str | Path | Format | None = None,
    prompt_tail: str = "",
    finish_reason: str | None = None,
    *,
    leaked: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> Reply:
    """`parse_stream` for an async stream."""
    parser = _QuietParser(tools, format, prompt_tail, leaked=leaked, limits=limits)
    async for chunk in chunks:
        parser.feed(chunk)
    parser.end(finish_reason)
    return parser.reply
