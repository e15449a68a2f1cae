"""Deltas in; events and one `Reply` out."""

from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from toolwire.arguments import fit_to_schema
from toolwire.errors import StreamError, ToolwireError, UsageError
from toolwire.events import Event
from toolwire.finish import ended_normally, finish_meaning
from toolwire.formats import Format
from toolwire.formats.registry import resolve_format
from toolwire.formats.scanner import TextScanner
from toolwire.limits import DEFAULT_LIMITS, Limits
from toolwire.wire.assembly import CallAssembler
from toolwire.wire.calls import Call, InvalidToolCall, ToolCall, checked
from toolwire.wire.chunks import ReportedError, as_dict, is_bare_error
from toolwire.wire.content import split_parts, text_of
from toolwire.wire.ids import fresh_id
from toolwire.wire.opaque import OpaqueFields, detail_text
from toolwire.wire.reply import Reply
from toolwire.wire.surrogates import join_halves
from toolwire.wire.texts import Texts
from toolwire.wire.tools import as_openai_tools, parameters_by_name
from toolwire.wire.usage import read_usage

REASONING_FIELDS = ("reasoning_content", "reasoning")
LEAKED = "read a call that the server left in the text"
_COMMON_KEYS = frozenset({"role", "content", "tool_calls"})
_READ_KEYS = _COMMON_KEYS | {*REASONING_FIELDS, "function_call", "index", "finish_reason", "usage"}


class StreamParser:
    """Reads one reply, chunk by chunk.

    Args:
        tools: OpenAI function schemas; arguments are typed by them.
        format: The text format that calls and thinking are written in: a name, or what
            `format_for` returned.
        prompt_tail: The end of the prompt, which tells whether the text starts inside thinking.
        leaked: The text is an endpoint's `content`, where a call is the exception: only calls
            of `tools` that are not merely quoted count, and other text stays as it is.
        limits: Bounds on the reply.
    """

    def __init__(
        self,
        tools: Iterable[Mapping[str, Any]] | None = None,
        format: str | Format | None = None,
        prompt_tail: str = "",
        *,
        leaked: bool = False,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        schemas = as_openai_tools(tools)
        self._tools = parameters_by_name(schemas)
        self._limits = limits
        self._leaked = leaked
        self._scanner = (
            TextScanner(resolve_format(format), schemas or None, prompt_tail, limits, leaked)
            if format
            else None
        )
        self._texts = Texts(self._scanner)
        self._calls = CallAssembler(self._tools, limits)
        self._fields = OpaqueFields()
        self._reply = Reply()
        self._usage: dict[str, Any] = {}
        self._size = 0
        self._saw_deltas = self._saw_strings = self._saw_reply = self._ended = False
        self._failure: ToolwireError | None = None
        self._stranger: Any = None

    @property
    def reply(self) -> Reply:
        """The whole reply, once `end` has been called."""
        if self._failure:
            raise self._failure
        if not self._ended:
            raise UsageError("The reply is not whole yet: call end() first.")
        return self._reply

    def feed(self, chunk: Any) -> list[Event]:
        """Take an OpenAI chunk (a dict or an SDK object) or a string; return what is new.

        Raises:
            StreamError: The chunk carries an error or is malformed.
            LimitError: The reply has passed a limit.
        """
        if self._ended:
            raise self._failure or UsageError("This parser has ended; make a new one for each reply.")
        try:
            if isinstance(chunk, str):
                self._saw_strings = True
                self._size += len(chunk)
                events = self._texts.add_content(chunk)
            else:
                events = self._chunk(chunk if type(chunk) is dict else as_dict(chunk))
            if self._size + self._calls.size > self._limits.reply_chars:
                raise self._limits.passed("reply_chars")
        except (ToolwireError, AttributeError, TypeError, KeyError, RecursionError) as error:
            raise self._fail(error) from error.__cause__
        return events

    def end(self, finish_reason: str | None = None) -> list[Event]:
        """End the reply and return the last events. `finish_reason` counts if the chunks gave none."""
        if self._ended:
            raise self._failure or UsageError("This parser has ended already.")
        try:
            events = self._finish(finish_reason)
        except (ToolwireError, RecursionError) as error:
            raise self._fail(error) from None
        self._ended = True
        return events

    def _fail(self, error: Exception) -> ToolwireError:
        """A parser that has failed stays failed, so that no call outlives the error."""
        if not isinstance(error, ToolwireError):
            error = StreamError(f"A chunk is not in the shape of OpenAI's chat completions ({error}).")
        self._ended, self._failure = True, error
        return error

    def _chunk(self, chunk: dict[str, Any]) -> list[Event]:
        if chunk.get("error"):
            raise ReportedError(chunk["error"])
        if not self._reply.model and chunk.get("model"):
            self._reply.model = join_halves(str(chunk["model"]))
        # Counts are running totals, so later ones replace earlier ones.
        if chunk.get("usage"):
            self._usage = {**chunk["usage"]}
        elif chunk.get("x_groq"):
            self._add_groq(chunk["x_groq"])
        choices = chunk.get("choices")
        if not choices:
            return self._without_choices(chunk)
        events = []
        for choice in choices:
            if choice.get("index") in (0, None, "0", ""):
                events += self._choice(choice)
        return events

    def _add_groq(self, extra: dict[str, Any]) -> None:
        if extra.get("error"):
            raise ReportedError(extra["error"])
        self._usage = {**(extra.get("usage") or self._usage)}

    def _without_choices(self, chunk: dict[str, Any]) -> list[Event]:
        """A chunk of metadata, an error in another shape, or a choice or a delta on its own."""
        if is_bare_error(chunk):
            raise ReportedError(chunk)
        if "additional_kwargs" in chunk:  # Its tool_calls are completed guesses.
            raise UsageError("This is a LangChain message. ChatToolwire.from_stream reads streams of those.")
        if (chunk.get("base_resp") or {}).get("status_code"):  # MiniMax
            raise ReportedError(chunk["base_resp"])
        if isinstance(chunk.get("delta") or chunk.get("message"), dict):
            return self._choice(chunk)
        if not _READ_KEYS.isdisjoint(chunk.keys() - {"index", "usage"}):
            return self._choice({"delta": chunk, "finish_reason": chunk.get("finish_reason")})
        if "choices" not in chunk and "usage" not in chunk:
            self._stranger = chunk
        return []

    def _choice(self, choice: dict[str, Any]) -> list[Event]:
        self._saw_reply = True
        if delta := choice.get("delta"):
            self._saw_deltas = self._saw_deltas or any(delta[key] for key in delta.keys() - {"role"})
            events = self._delta(delta, whole=False)
        elif choice.get("message") and not self._saw_deltas:  # After deltas it only repeats them.
            events = self._delta(choice["message"], whole=True)
        else:
            events = self._delta({"content": choice.get("text")}, whole=False)
        if choice.get("error"):
            raise ReportedError(choice["error"])
        if choice.get("usage"):  # Moonshot
            self._usage = {**choice["usage"]}
        if reason := choice.get("finish_reason"):
            if finish_meaning(reason) == "error":
                raise ReportedError(f"the server stopped with finish_reason {reason!r}")
            if ended_normally(self._reply.finish_reason or "stop"):  # A later "stop" undoes no cut.
                self._reply.finish_reason = join_halves(reason)
        return events

    def _delta(self, delta: dict[str, Any], *, whole: bool) -> list[Event]:
        entries = delta.get("tool_calls")
        if _COMMON_KEYS.issuperset(delta):
            events = []
        else:
            events = self._reasoning_and_fields(delta)
            if not entries and delta.get("function_call"):
                entries = [{"index": 0, "function": delta["function_call"]}]
        if (content := delta.get("content")) is not None:
            if type(content) is int:  # A gateway that decodes a token of digits as JSON.
                content = str(content)
            elif not isinstance(content, str):
                parts, thinking = split_parts(content if isinstance(content, list) else [content])
                events += self._reasoning(thinking, "content")
                content = text_of(parts)
            self._size += len(content)
            events += self._texts.add_content(content)
        if entries:
            if self._reply.finish_reason and ended_normally(self._reply.finish_reason):
                self._reply.finish_reason = None  # It said nothing about calls that come after it.
            for entry in [entries] if isinstance(entries, dict) else entries:
                if progress := self._calls.add(entry, whole=whole):
                    events.append(progress)
        return events

    def _reasoning_and_fields(self, delta: dict[str, Any]) -> list[Event]:
        for key, value in delta.items():
            if key not in _READ_KEYS and value not in (None, "", [], {}):
                self._size += self._fields.add(key, value)
        # Servers that fill several of these put the same text in each.
        for field in REASONING_FIELDS:
            if text := text_of(delta.get(field)):
                return self._reasoning(text, field)
        return self._reasoning(detail_text(delta.get("reasoning_details")), "reasoning_details")

    def _reasoning(self, text: str, field: str) -> list[Event]:
        if text and not self._texts.reasoning:
            self._reply.reasoning_field = field
        self._size += len(text)
        return self._texts.add_reasoning(text)

    def _finish(self, finish_reason: str | None) -> list[Event]:
        if self._stranger and not (self._saw_reply or self._saw_strings):
            raise StreamError(
                f"No chunk was in the shape of OpenAI's chat completions. One was: {self._stranger!r:.300}"
            )
        reply = self._reply
        implied = "stop" if self._saw_strings and not self._calls.drafts else None
        reply.finish_reason = reply.finish_reason or finish_reason or implied
        events = self._texts.end(reply.finish_reason)
        structured = self._calls.finish(reply.finish_reason)
        if structured:
            events += self._texts.give_back_calls(unless_among=structured)
        reply.content, reply.reasoning = "".join(self._texts.content), "".join(self._texts.reasoning)
        reply.usage = read_usage(self._usage)
        reply.provider_fields = self._fields.merged()
        used_ids: set[str] = set()
        for call in structured or self._scanned_calls() or _missing_call(reply):
            if not call.id or call.id in used_ids or not call.id.isprintable():
                call.id = fresh_id()
            used_ids.add(call.id)
            if isinstance(call, InvalidToolCall):
                reply.invalid_tool_calls.append(call)
                continue
            call.args, retyped = fit_to_schema(call.args, self._tools.get(call.name))
            call.repairs += tuple(retyped)
            reply.tool_calls.append(call)
        return events

    def _scanned_calls(self) -> list[Call]:
        leak = (LEAKED,) if self._leaked else ()
        return [
            InvalidToolCall(call.id, call.name, call.raw, call.reason)
            if call.args is None
            else checked(ToolCall(call.id, call.name, call.args, (*leak, *call.repairs)))
            for call in (self._scanner.calls if self._scanner else ())
        ]


def _missing_call(reply: Reply) -> list[Call]:
    """A server whose own parser fails can swallow a call. The run must not end silently on that."""
    if reply.content.strip() or finish_meaning(reply.finish_reason or "") != "tool_call":
        return []
    return [InvalidToolCall("", "", "", "the server announced a call and sent none")]


def parse_stream(
    chunks: Iterable[Any],
    tools: Iterable[Mapping[str, Any]] | None = None,
    format: str | Format | None = None,
    prompt_tail: str = "",
    finish_reason: str | None = None,
    *,
    leaked: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> Reply:
    """The reply in `chunks`: OpenAI chunk dicts, the SDK's chunk objects, or plain strings.

    `finish_reason` is for plain strings, which carry none; left out, it means "stop".
    The other arguments are `StreamParser`'s.
    """
    parser = StreamParser(tools, format, prompt_tail, leaked=leaked, limits=limits)
    for chunk in as_chunks(chunks):
        parser.feed(chunk)
    parser.end(finish_reason)
    return parser.reply


async def aparse_stream(
    chunks: AsyncIterable[Any],
    tools: Iterable[Mapping[str, Any]] | None = None,
    format: str | Format | None = None,
    prompt_tail: str = "",
    finish_reason: str | None = None,
    *,
    leaked: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> Reply:
    """`parse_stream` for an async stream."""
    parser = StreamParser(tools, format, prompt_tail, leaked=leaked, limits=limits)
    async for chunk in chunks:
        parser.feed(chunk)
    parser.end(finish_reason)
    return parser.reply


def as_chunks(stream: Any) -> Iterable[Any]:
    """A stream's chunks; a reply that was not streamed is a stream of one."""
    if isinstance(stream, (str, Mapping)) or hasattr(stream, "model_dump"):
        return [stream]
    if not isinstance(stream, Iterable):
        hint = " Use aparse_stream for an async stream." if isinstance(stream, AsyncIterable) else ""
        raise UsageError(f"Expected a stream of chunks, not {type(stream).__name__}.{hint}")
    return stream
