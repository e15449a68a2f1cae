"""A model: a source, and the settings that each request to it gets."""

from dataclasses import dataclass, field, replace

from toolwire.client.source import Source, Workaround, remember
from toolwire.core.conversation import Api, Json, Request
from toolwire.core.deltas import TextFormat
from toolwire.core.errors import UsageError
from toolwire.core.history.repair import unsigned
from toolwire.core.limits import DEFAULT_LIMITS, Limits
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.base import for_protocol
from toolwire.core.providers import Provider
from toolwire.core.providers.profiles import profile_of, rules_from
from toolwire.core.providers.thinking import EFFORTS, thinking_fields, with_thinking
from toolwire.formats import Format
from toolwire.formats.catalog import AUTO
from toolwire.formats.registry import as_opened_by, leak_format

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
        own = self.leaked_calls
        leaks = leak_format(name, provider, self.prompt_tail) if own is True else as_opened_by(name, own)
        return TextFormat(leaks, self.prompt_tail, leaked=True)
