"""A model: a source of replies, and the settings that each request to it gets."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator
from dataclasses import dataclass, field, replace
from typing import TypeVar

from toolwire.client.http import in_thread
from toolwire.core.conversation import Api, Json, Request
from toolwire.core.deltas import Delta, TextFormat
from toolwire.core.errors import UsageError
from toolwire.core.history.repair import unsigned
from toolwire.core.limits import DEFAULT_LIMITS, Limits
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.base import for_protocol
from toolwire.core.protocols.chat import encode_messages
from toolwire.core.providers import UNKNOWN, Provider
from toolwire.core.providers.profiles import profile_of, rules_from
from toolwire.core.providers.thinking import EFFORTS, thinking_fields, with_thinking
from toolwire.core.tools import choice_dict, tool_dict
from toolwire.formats import Format
from toolwire.formats.catalog import AUTO
from toolwire.formats.registry import as_opened_by, leak_format

# The interface between a turn and the source of its replies.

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


# A source together with its settings.

NO_WORKAROUND = Workaround()


@dataclass(frozen=True, slots=True)
class Setup:
    """How a model is asked and read.

    Attributes:
        may_be_alias: Nothing is known by the model's name, and its reply may name a closed model.
    """

    provider: Provider
    text_format: TextFormat
    may_be_alias: bool = False


@dataclass(frozen=True, kw_only=True)
class Model:
    """What `ChatToolwire`, the gateway and the probe each hold. `Turn(model, request)` asks it.

    Attributes:
        options: Those of each request, `model` among them. A request's own win.
        provider: The rules for a source that is no server, in place of its own.
        profile: What the model of that name can do, in the shape of LangChain's `ModelProfile`.
        format: The tools go into the prompt in this format.
        leaked_calls: Whether, or in which format, calls are read out of the text otherwise.
        retries: Further attempts after a fault.
        reasks: New tries after an unusable reply.
    """

    source: Source
    options: Json = field(default_factory=dict)
    provider: Provider | None = None
    profile: Json = field(default_factory=dict)
    format: Format | None = None
    leaked_calls: bool | Format = True
    prompt_tail: str = ""
    limits: Limits = DEFAULT_LIMITS
    retries: int = 0
    reasks: int = 2
    _setups: dict[str, Setup] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def name(self) -> str:
        return str(self.options.get("model", ""))

    def setup(self, name: str) -> Setup:
        """For a model of this source, before anything is learnt from its server."""
        serving = self.source.provider_of(name)  # A reply can change it.
        key = f"{serving.api} {serving.name} {name}"
        if known := self._setups.get(key):
            return known
        provider = self._rules(name, NO_WORKAROUND)
        text_format = self._text_format(name, provider)
        is_guess = self.leaked_calls is True and text_format.leaked and text_format.format == AUTO
        return remember(self._setups, key, Setup(provider, text_format, is_guess))

    def prepare(self, request: Request, workaround: Workaround = NO_WORKAROUND) -> tuple[Request, Setup]:
        """One attempt's request with all its settings, and its setup. A wrong setting is a `UsageError`."""
        name = request.model or self.name
        setup = self.setup(name)
        if not workaround.api and (api := self._api_for(request, setup.provider)):
            workaround = replace(workaround, api=api)
        provider = self._rules(name, workaround) if workaround.api else setup.provider
        handling = request.handling
        if handling.adapt:
            request, adapted = handling.adapt(request, provider if self.source.is_server else None, name)
            provider = adapted or provider
        options = self.options | request.options
        if "extra_body" in self.options and "extra_body" in request.options:
            options["extra_body"] = self.options["extra_body"] | request.options["extra_body"]
        if isinstance(thinking := options.get("thinking"), (bool, str)):
            provider = self._while_thinking(provider, name, thinking)
        if rules := workaround.rules | workaround.rules_once:
            provider = replace(provider, **rules)
        if workaround.drops_constraint:
            provider = replace(provider, constraint=None)
        if handling.cap_is_limit and (cap := self.options.get("max_tokens")):
            provider = replace(provider, most_tokens=min(cap, provider.most_tokens or cap))
        text_format = (
            TextFormat(workaround.format, self.prompt_tail) if workaround.format else setup.text_format
        )
        messages = list(map(unsigned, request.messages)) if workaround.drops_signatures else request.messages
        request = replace(request, messages=messages, options=options, limits=self.limits)
        return request, Setup(provider, text_format, setup.may_be_alias and not workaround.format)

    def _api_for(self, request: Request, provider: Provider) -> Api | None:
        """The protocol that this request needs in place of the usual one, unless the user has named one."""
        if self.source.names_api or not request.handling.may_change_api:
            return None
        if provider.api == "chat" and not all(tool.is_function for tool in request.tools):
            return provider.own_tools_api
        if provider.api == "responses" and not request.tools:  # It was chosen for the sake of tools.
            return "chat" if PROTOCOLS["responses"].uncarried_among(self.options | request.options) else None
        return None

    def _rules(self, name: str, workaround: Workaround) -> Provider:
        provider = self.provider or self.source.rules(name, workaround)
        is_listed = self.source.is_server and not provider.self_hosted
        profile = self.profile if name == self.name else profile_of(provider, name) if is_listed else {}
        rules = rules_from(profile)
        return for_protocol(replace(provider, **rules), PROTOCOLS[provider.api]) if rules else provider

    def _while_thinking(self, provider: Provider, name: str, thinking: bool | str) -> Provider:
        if isinstance(thinking, str) and thinking not in EFFORTS:
            raise UsageError(f"thinking is {thinking!r}; give False, True or one of {', '.join(EFFORTS)}.")
        if not self.source.takes_thinking:
            raise UsageError("thinking= cannot reach a wrapped model. Set it on that model itself.")
        if not self.source.is_server:
            return provider
        thinking_fields(provider, name, thinking)
        return with_thinking(provider, name, thinking)

    def _text_format(self, name: str, provider: Provider) -> TextFormat:
        if self.format:
            return TextFormat(as_opened_by(name, self.format), self.prompt_tail)
        if self.leaked_calls is False:
            return TextFormat(None)
        setting = self.leaked_calls
        leaks = (
            leak_format(name, provider, self.prompt_tail) if setting is True else as_opened_by(name, setting)
        )
        return TextFormat(leaks, self.prompt_tail, leaked=True)
