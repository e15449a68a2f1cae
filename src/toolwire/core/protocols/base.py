"""What a protocol is, and what all of them have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from toolwire.core.arguments.reading import VerbatimCall
from toolwire.core.conversation import Api, Json, Request, ToolCall, to_json
from toolwire.core.deltas import Delta, Ending
from toolwire.core.errors import HistoryError, StreamError
from toolwire.core.providers import Provider

TOKEN_CAPS = ("max_output_tokens", "max_completion_tokens", "max_tokens")


class Decoder(ABC):
    """Turns one reply's events, or its one JSON document, into deltas.

    Attributes:
        ending: What is known of the whole reply so far.
        is_over: The protocol's last event has come.
    """

    def __init__(self) -> None:
        self.ending = Ending(has_completion=False)
        self.is_over = False

    @abstractmethod
    def decode(self, event: Json) -> list[Delta]:
        """Nothing for an event that adds nothing, such as a ping. Raises `ReportedError` for an error."""

    @abstractmethod
    def end(self, saw_done: bool) -> list[Delta]:
        """The last deltas, with `ending` last. `saw_done` is whether `[DONE]` came."""


@dataclass(frozen=True)
class Protocol:
    """One wire protocol.

    Attributes:
        path: Where requests go, below the base URL.
        encode: The body for a request whose history has been repaired.
        starts: Whether an event is one that this protocol's replies can start with.
        uncarried: The settings that it has no field for, such as `seed` in Messages.
        media_kinds: The kinds of media that it has a part for; None for all.
        rules: The fields of a provider that it overrides everywhere.
        headers: Sent with each request.
        key_header: A header of its own for the key.
        is_at_root: `path` starts at the server's root, so a base URL's `/v1` is left out.
        translates_extra_body: `extra_body` is read as settings, in the words of chat completions or its own.
        sizes_context: A request says how large the model's context is to be.
        missing_statuses: What a server answers if it lacks this protocol. Chat completions are tried next.
    """

    api: Api
    path: str
    encode: Callable[[Request, Provider], Json]
    decoder: Callable[[], Decoder]
    starts: Callable[[Json], bool]
    uncarried: tuple[str, ...] = ()
    media_kinds: tuple[str, ...] | None = None
    rules: Callable[[Provider], Json] = lambda _: {}
    headers: Mapping[str, str] = field(default_factory=dict)
    key_header: str | None = None
    is_at_root: bool = False
    translates_extra_body: bool = False
    sizes_context: bool = False
    missing_statuses: tuple[int, ...] = ()

    def uncarried_among(self, options: Json) -> list[str]:
        """The settings that it would lose. A penalty of 0 or an empty `stop` asks for nothing."""
        return [name for name in self.uncarried if options.get(name) or (name == "seed" and name in options)]


def for_protocol(provider: Provider, protocol: Protocol) -> Provider:
    """The provider as it is when it speaks `protocol`."""
    rules = {**protocol.rules(provider), **provider.api_rules.get(protocol.api, {})}
    if carried := protocol.media_kinds:
        read = carried if provider.media_kinds is None else provider.media_kinds
        rules["media_kinds"] = tuple(kind for kind in read if kind in carried)
    return replace(provider, api=protocol.api, **rules) if rules or protocol.api != provider.api else provider


class ReportedError(StreamError):
    """An error that the server put into the stream.

    Attributes:
        body: The server's error object.
    """

    def __init__(self, body: Any) -> None:
        self.body = body
        super().__init__(body)

    def __str__(self) -> str:
        return f"The stream carried an error: {error_text(self.body)}"


def error_text(body: Any) -> str:
    """The message in an error body, on one line, with the details that servers put beside it."""
    if isinstance(body, list) and body:  # Gemini's one error, or Mistral's one for each field.
        return "; ".join(map(error_text, body[:5]))
    if isinstance(body, Mapping):
        for key in ("error", "message", "detail", "msg", "status_msg"):
            if body.get(key):
                return _with_details(error_text(body[key]), body)
    return " ".join(str(body).split())


def _with_details(text: str, error: Mapping[str, Any]) -> str:
    place = ".".join(map(str, error["loc"])) if isinstance(error.get("loc"), list) else error.get("param")
    if isinstance(place, str) and place not in text:
        text = f"{text} ({place})"
    metadata = error.get("metadata")
    if isinstance(metadata, Mapping) and metadata.get("raw"):  # OpenRouter quotes the provider behind it.
        text = f"{text}: {error_text(metadata['raw'])}"
    return text


def arguments_text(call: ToolCall, position: int) -> str:
    if type(call) is VerbatimCall:
        return call.text
    try:
        return to_json(call.args)
    except (TypeError, ValueError, RecursionError) as error:
        raise HistoryError(f"Message {position}: a call's arguments are not JSON ({error}).") from error


def token_cap(options: Json) -> Any:
    """Take the cap on output tokens out of `options`, under any of its names."""
    caps = [options.pop(name, None) for name in TOKEN_CAPS]
    return next((cap for cap in caps if cap is not None), None)


def read_usage(ending: Ending, usage: Mapping[str, Any], uncounted: int = 0) -> None:
    """Put a server's token counts and cost on `ending`. `uncounted` input tokens are added."""
    read = _count(usage, "prompt_tokens", "input_tokens")
    written = _count(usage, "completion_tokens", "output_tokens")
    if isinstance(usage.get("cost"), (int, float)):
        ending.metadata["cost"] = usage["cost"]
    if read is None and written is None:
        return
    ending.metadata["token_usage"] = dict(usage)
    read, written = (read or 0) + uncounted, written or 0
    reasoning = _count(
        usage,
        "completion_tokens_details.reasoning_tokens",
        "output_tokens_details.reasoning_tokens",
        "output_tokens_details.thinking_tokens",
        "reasoning_tokens",
    )
    # Gemini counts thinking only in the total.
    unlisted = (_count(usage, "total_tokens") or 0) - read - written
    if unlisted > 0:
        written, reasoning = written + unlisted, reasoning or unlisted
    ending.usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    cache = {
        "cache_read": _count(
            usage,
            *("prompt_tokens_details.cached_tokens", "input_tokens_details.cached_tokens"),
            *("prompt_cache_hit_tokens", "cached_tokens", "cache_read_input_tokens"),
        ),
        "cache_creation": _count(
            usage,
            *("prompt_tokens_details.cache_write_tokens", "input_tokens_details.cache_write_tokens"),
            *("prompt_tokens_details.cache_creation_input_tokens", "cache_creation_input_tokens"),
        ),
    }
    if cached := {name: count for name, count in cache.items() if count is not None}:
        ending.usage["input_token_details"] = cached
    if reasoning is not None:
        ending.usage["output_token_details"] = {"reasoning": reasoning}


def _count(usage: Mapping[str, Any], *paths: str) -> int | None:
    for path in paths:
        value: Any = usage
        for step in path.split("."):
            value = value.get(step) if isinstance(value, Mapping) else None
        if isinstance(value, int):
            return value
    return None


def as_text(value: Any) -> str:
    """A field that has to be text. Anything else makes the event malformed."""
    if value is None or isinstance(value, str):
        return value or ""
    raise TypeError(f"expected text, not {type(value).__name__}")


def call_id(value: Any) -> str:
    """The id that a server gave a call, or "". Mistral writes a missing one as "null"."""
    text = "" if value is None else str(value).strip()
    return "" if text == "null" else text
