"""The settings of `ChatToolwire`, and the core model that follows from them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Self, cast

from langchain_core.language_models import BaseChatModel, LangSmithParams, ModelProfile
from pydantic import (
    AliasChoices,
    ConfigDict,
    Field,
    InstanceOf,
    PrivateAttr,
    SecretStr,
    StrictBool,
    ValidationError,
)

from toolwire.client.endpoint import Endpoint
from toolwire.client.faults import hide, secrets_among
from toolwire.client.http import is_sdk
from toolwire.client.model import Model, Source
from toolwire.client.target import configured_addresses, locate
from toolwire.core.conversation import Api, Request
from toolwire.core.errors import UsageError
from toolwire.core.events import CallProgress
from toolwire.core.history.repair import Repair
from toolwire.core.limits import DEFAULT_LIMITS, Limits
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.base import for_protocol
from toolwire.core.providers import PROVIDERS, UNKNOWN, Provider
from toolwire.core.providers.catalog import closed_maker
from toolwire.core.providers.profiles import profile_of
from toolwire.formats import Format
from toolwire.formats.registry import resolve_format

_SAMPLING = (
    "temperature",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
    "max_tokens",
    "seed",
    "stop",
    "reasoning_effort",
    "thinking",
)
_DEFAULT_RETRIES = 2


def _unshown(default: Any = None) -> Any:
    """A field that stays out of dumps, since it is or may hold a secret."""
    return Field(default=default, exclude=True, repr=False)


def _error_text(found: Mapping[str, Any]) -> str:
    name = found["loc"][0] if found["loc"] else "A setting"
    if found["type"] == "extra_forbidden":
        return f"ChatToolwire has no setting {name!r}; a field of the request's body goes in extra_body=."
    return f"{name}: {found['msg']}."


def _masked(options: dict[str, Any]) -> dict[str, Any]:
    """The options with each secret in `extra_body` hashed, so that cache keys still tell models apart."""
    if not (body := options.get("extra_body")):
        return options
    return {**options, "extra_body": hide(body, secrets_among(body.items()), _digest)}


def _digest(secret: str) -> str:
    return f"[key {sha256(secret.encode()).hexdigest()[:12]}]"


class Settings(BaseChatModel):
    model_config = ConfigDict(extra="forbid", populate_by_name=True, hide_input_in_errors=True)

    model: str = Field(default="", validation_alias=AliasChoices("model", "model_name"))
    """The model's name at its server."""
    provider: str | InstanceOf[Provider] | None = None
    """Whose rules requests follow. Left out, it is recognised from `base_url`."""
    api: Api | None = None
    """The protocol. Left out, it follows the provider, the model and the address."""
    base_url: str | None = _unshown()
    """Left out, it is read from the provider's variable, such as OPENAI_BASE_URL, or is its usual one."""
    api_key: SecretStr | None = _unshown()
    """Left out, it is read from the provider's own variable."""
    timeout: float | None = Field(default=None, gt=0)
    """Seconds that may pass while nothing is added to the reply. Left out, it is 600."""
    max_retries: int | None = Field(default=None, ge=0)
    """Further attempts while nothing has been delivered. Left out, it is 2, or that of your `client`."""
    reask: int = Field(default=2, ge=0)
    """How often the model is asked again after an unusable reply. 0 returns the first reply as it is."""
    streaming: bool = True
    """Whether the server is asked for a stream."""
    client: Any = _unshown()
    """Your own client of OpenAI's or Anthropic's SDK. A sync or an async one serves both kinds of call."""
    async_client: Any = _unshown()
    http_client: Any = _unshown()
    """Your own `httpx2.Client` or `httpx2.AsyncClient`; either serves sync and async calls."""
    http_async_client: Any = _unshown()
    default_headers: dict[str, str] | None = _unshown()
    extra_body: dict[str, Any] | None = _unshown()
    """Fields that are added to each request's body as they are."""

    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    max_tokens: int | None = Field(
        default=None, validation_alias=AliasChoices("max_tokens", "max_completion_tokens")
    )
    seed: int | None = None
    stop: list[str] | str | None = Field(
        default=None, validation_alias=AliasChoices("stop", "stop_sequences")
    )
    reasoning_effort: str | None = None
    thinking: StrictBool | str | None = None
    """False, True or an effort such as "low". It is translated to the provider's own setting."""

    format: str | Path | InstanceOf[Format] | None = None
    """Write tools into the prompt, and read calls out of the text, in this format."""
    leaked_calls: bool | str | Path | InstanceOf[Format] = True
    """Read calls and thinking that a server leaves in the text, in the model's format or the one named."""
    prompt_tail: str = ""
    """How the server's prompt ends; "<think>" for a model whose text starts inside thinking."""
    limits: InstanceOf[Limits] = DEFAULT_LIMITS
    on_progress: Callable[[CallProgress], object] | None = _unshown()
    """Called with each piece of a call as it arrives. It is for display only, and may be async."""
    stream_progress: bool = False
    """Whether a graph's custom stream gets the progress of calls, as `{"call_progress": CallProgress}`."""
    on_repair: Callable[[Repair], object] | None = _unshown()
    """Called with each repair that is made to a request on its way out."""
    source: InstanceOf[Source] | None = _unshown()
    """Set by `from_stream`, `from_model` and `local`."""

    _configured: dict[str, str] = PrivateAttr(default_factory=configured_addresses)
    _formats: dict[str | Path, Format] = PrivateAttr(default_factory=dict)
    _built: tuple[dict[str, Any], Model] | None = PrivateAttr(default=None)
    _endpoint: tuple[tuple[Any, ...], Endpoint] | None = PrivateAttr(default=None)

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UsageError(" ".join(map(_error_text, error.errors()))) from None
        if (self.client or self.async_client) and (self.base_url or self.api_key or self.default_headers):
            raise UsageError("With client=, give base_url, api_key and default_headers to that client.")
        if self.streaming:  # LangChain reads an explicit True as "build chunks even with no listener".
            self.model_fields_set.discard("streaming")
        if self.source is None and not self.model:
            raise UsageError("Give ChatToolwire a model=, or use from_stream, from_model or local.")
        self._core().prepare(Request([]))  # Mistakes show here, not at the first request.
        # Tracers read this. `_get_ls_params` goes on saying "toolwire", as each message's `model_provider`
        # does: LangChain trusts a message's usage only if those two agree, and picks its block reader by it.
        if provider := self._traced_provider():
            self.metadata = {"ls_provider": provider, **(self.metadata or {})}

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        """A copy shares the connections and the callbacks, which cannot be copied."""
        clients = (self.client, self.async_client, self.http_client, self.http_async_client)
        shared = (*clients, self._endpoint, self._built, self.source, self.on_progress, self.on_repair)
        memo = {} if memo is None else memo
        memo.update({id(thing): thing for thing in shared})
        return super().__deepcopy__(memo)

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return list(self._identifying_params.items())

    @property
    def model_name(self) -> str:
        """`model`, under the name that code written for ChatOpenAI reads."""
        return self.model

    @property
    def _llm_type(self) -> str:
        return "toolwire"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        text_format = self._core().setup(self.model).text_format
        format = text_format.format
        # Cache entries are stored under these, so a setting that is left out adds nothing,
        # and the format "auto" is written as "think", as in the keys that are already stored.
        name = format and ("think" if format.name == "auto" else format.name)
        optional = {
            "leaked_calls" if text_format.leaked else "format": name,
            "template": format
            and format.prompt.template
            and sha256(format.prompt.template.encode()).hexdigest()[:16],
            "prompt_tail": self.prompt_tail,
            "api": self.api != "chat" and self.api,
        }
        return {
            "model": self.model,
            **self._source().identity(),
            **_masked(self._options()),
            **{name: value for name, value in optional.items() if value},
        }

    def _resolve_model_profile(self) -> ModelProfile | None:
        provider = self._source().provider
        if self.source or provider.self_hosted:
            return None
        profile = dict(profile_of(provider, self.model))
        if self.format:
            profile.pop("structured_output", None)
        return cast("ModelProfile", profile) or None

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        model_stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return super()._get_ls_params(stop or model_stop, **kwargs)

    def _options(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in (*_SAMPLING, "extra_body")}
        return {name: value for name, value in values.items() if value is not None}

    def _retries(self) -> int:
        if self.max_retries is not None:
            return self.max_retries
        if self.source:  # The user's function may well have retries of its own.
            return 0
        return getattr(self.client or self.async_client, "max_retries", _DEFAULT_RETRIES)

    def _core(self) -> Model:
        """The core `Model`. It is rebuilt when a setting has changed, as in a copy."""
        if (built := self._built) is None or built[0] != vars(self):
            built = self._built = dict(vars(self)), self._new_core()
        return built[1]

    def _new_core(self) -> Model:
        options = {**({"model": self.model} if self.model else {}), **self._options()}
        return Model(
            source=self._source(),
            options=options if self.source else {**options, "stream": self.streaming},
            provider=self._rules_for(self.source) if self.source else None,
            profile=dict(self.profile or {}),
            format=self._resolved(self.format) if self.format else None,
            leaked_calls=leaks if isinstance(leaks := self.leaked_calls, bool) else self._resolved(leaks),
            prompt_tail=self.prompt_tail,
            limits=self.limits,
            retries=self._retries(),
            reasks=self.reask,
        )

    def _rules_for(self, source: Source) -> Provider:
        """For a function or a wrapped model, `provider=` sets the shape of the history and the tools."""
        source_provider = source.provider
        given = Provider.named(self.provider) if isinstance(self.provider, str) else self.provider
        provider = for_protocol(given or source_provider, PROTOCOLS[self.api or "chat"])
        return (
            replace(provider, name=source_provider.name, tool_choices=source_provider.tool_choices)
            if given
            else provider
        )

    def _resolved(self, given: str | Path | Format) -> Format:
        """A template's file is read once, also for copies."""
        if isinstance(given, Format):
            return given
        if given not in self._formats:
            self._formats[given] = resolve_format(given)
        return self._formats[given]

    def _source(self) -> Source:
        if self.source:
            return self.source
        sdk = self.client or self.async_client
        user_clients = (self.client, self.async_client) if sdk else (self.http_client, self.http_async_client)
        settings = (
            self.provider,
            self.base_url,
            self.api,
            self.api_key,
            self.default_headers,
            self.timeout,
            user_clients,
        )
        if self._endpoint is None or self._endpoint[0] != settings:  # A copy may have other settings.
            self._endpoint = settings, self._new_endpoint(sdk, [client for client in user_clients if client])
        return self._endpoint[1]

    def _new_endpoint(self, sdk: Any, user_clients: list[Any]) -> Endpoint:
        if sdk is not None and not is_sdk(sdk):
            raise UsageError(
                f"client= takes an SDK's client, such as openai.OpenAI, not {type(sdk).__name__}."
            )
        configured = None if sdk or self.base_url else self._configured_address()
        target = locate(self.provider, str(sdk.base_url) if sdk else self.base_url or configured, self.api)
        if sdk and not self.api:  # Anthropic's SDK speaks only Messages, and OpenAI's everything else.
            is_anthropic = not hasattr(sdk, "chat")
            if is_anthropic != (target.rules(self.model).api == "messages"):
                target = replace(target, api="messages" if is_anthropic else "chat")
        key = self.api_key.get_secret_value() if self.api_key is not None else None
        if key is None and configured and self.provider and target.provider.name == "openai":
            key = os.environ.get("OPENAI_API_KEY")  # It goes with OPENAI_BASE_URL, and to no other proxy.
        return Endpoint(target, key, self.default_headers or {}, user_clients, self.timeout)

    def _configured_address(self) -> str | None:
        """What a variable such as OPENAI_BASE_URL sets. A `Provider` with its own address keeps it."""
        given = self.provider or "openai"
        provider = Provider.named(given) if isinstance(given, str) else given
        is_usual = provider.name in PROVIDERS and PROVIDERS[provider.name].base_url == provider.base_url
        return self._configured.get(provider.name) if is_usual else None

    def _traced_provider(self) -> str | None:
        """Who sets the price, by LangChain's name for them. None for a source that is no server."""
        if self.source:
            return None
        name = self._source().provider.name
        if name == UNKNOWN.name:
            return closed_maker(self.model) or name
        return "google_genai" if name == "gemini" else name


def core_of(model: Settings) -> Model:
    """The core `Model` of a `ChatToolwire`. It is a function, so that it is no public name of that class."""
    return model._core()
