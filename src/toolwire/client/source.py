"""What a turn asks of whatever produces a reply."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from toolwire.client.http import in_thread
from toolwire.core.conversation import Api, Json, Request
from toolwire.core.deltas import Delta
from toolwire.core.protocols.chat import encode_messages
from toolwire.core.providers import UNKNOWN, Provider
from toolwire.core.tools import choice_dict, tool_dict
from toolwire.formats import Format

Deltas = Generator[list[Delta], None, None]
AsyncDeltas = AsyncGenerator[list[Delta], None]
_Value = TypeVar("_Value")
_MOST_MODELS = 256


@dataclass(frozen=True, slots=True)
class Workaround:
    """What a server needs beyond its provider's description.

    Attributes:
        api: The protocol to speak in place of the usual one.
        rules: Fields of `Provider` to override.
        format: The server takes no tools, so they go into the prompt in this format.
        drops_signatures: The server does not know the signatures in the history, so they are left out.
        drops_constraint: The server refused this turn's constraint, perhaps only for its schemas.
        rules_once: As `rules`, for this turn only.
        options: Added to this turn's options.
        unstreamed: The kinds of request that it refuses to stream: whether they have tools, and a format.
        efforts: The levels of thinking that the model has, if it has refused one.
        most_media: For each kind of media, how many a request may hold.
        most_in_results: The same for the results in this turn's request.
        expires_at: When all this is forgotten, by `time.monotonic`.
    """

    api: Api | None = None
    rules: Json = field(default_factory=dict)
    format: Format | None = None
    drops_signatures: bool = False
    drops_constraint: bool = False
    rules_once: Json = field(default_factory=dict)
    options: Json = field(default_factory=dict)
    unstreamed: frozenset[tuple[bool, bool]] = frozenset()
    efforts: frozenset[str] | None = None
    most_media: dict[str, int] = field(default_factory=dict)
    most_in_results: dict[str, int] = field(default_factory=dict)
    expires_at: float = math.inf


class Source(ABC):
    """Turns a request into the deltas of one reply, with an `Ending` last.

    Attributes:
        provider: The rules that its requests follow.
        is_server: Its requests go out in one of the protocols.
        writes_tools: It puts tools into the prompt itself, and so yields a `TextFormat` first.
        names_api: The user has chosen its protocol.
        guesses_api: Its protocol was not named, and its server may lack it.
        takes_thinking: It can act on `thinking=`.
        workarounds: For each model, what its server was found to need.
        thinks_in_text: For a model whose template opens the thinking, whether its last reply showed that.
    """

    provider: Provider = replace(UNKNOWN, constraint=None)
    is_server = False
    writes_tools = False
    names_api = True
    guesses_api = False
    takes_thinking = True

    def __init__(self) -> None:
        self.workarounds: dict[str, Workaround] = {}
        self.thinks_in_text: dict[str, bool] = {}

    @abstractmethod
    def identity(self) -> Json:
        """What tells this source from any other in a cache key or a trace. Holds no secret."""

    @abstractmethod
    def stream(self, request: Request, provider: Provider) -> Deltas:
        """The reply to a request that has been fitted to `provider`."""

    def astream(self, request: Request, provider: Provider) -> AsyncDeltas:
        return in_thread(self.stream(request, provider))

    def provider_of(self, model: str) -> Provider:
        """`provider`, unless a reply has shown that another serves this model."""
        return self.provider

    def rules(self, model: str, workaround: Workaround) -> Provider:
        """The provider's rules for one model."""
        return self.provider

    def chat_template(self, model: str) -> str:
        """The model's chat template, if its server has reported one."""
        return ""


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """A request in the dicts of chat completions, for the user's own code."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json | None = None
    options: Json = field(default_factory=dict)

    @classmethod
    def of(cls, request: Request, provider: Provider) -> "ChatRequest":
        messages, tools = encode_messages(request.messages, provider), list(map(tool_dict, request.tools))
        return cls(messages, tools, choice_dict(request.tool_choice), request.options)


def remember(by_model: dict[str, _Value], model: str, value: _Value) -> _Value:
    """Keep `value`. Behind the gateway callers choose the names, so their number is bounded."""
    if len(by_model) >= _MOST_MODELS:
        by_model.clear()
    by_model[model] = value
    return value
