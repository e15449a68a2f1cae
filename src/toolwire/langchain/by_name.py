"""`init_chat_model`: a chat model by LangChain's names for its provider and its settings."""

import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import methodcaller
from typing import Any, Literal, Self, cast, overload

from langchain.chat_models import init_chat_model as langchain_model
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from toolwire.client.target import configured_addresses, is_openai, whole_address
from toolwire.core.conversation import Json
from toolwire.core.errors import UsageError
from toolwire.core.providers import PROVIDERS
from toolwire.core.providers.catalog import closed_maker_at
from toolwire.langchain.chat import ChatToolwire

# Translating LangChain's names for providers and settings into toolwire's.

# The providers that both libraries have: LangChain's name for each, and toolwire's.
_SHARED_PROVIDERS = {
    **{name: name for name in ("openai", "anthropic", "deepseek", "groq", "ollama", "openrouter")},
    "mistralai": "mistral",
    "google_genai": "gemini",
}
# How LangChain tells the provider from a bare name.
_BY_PREFIX = {
    "openai": ("gpt-", "o1", "o3", "o4", "chatgpt"),
    "anthropic": ("claude",),
    "mistralai": ("mistral", "mixtral"),
    "deepseek": ("deepseek",),
}
# These send the requests of LangChain's models along another route, which only those models can take.
_ROUTE_VARIABLES = {
    "openai": ("LANGSMITH_GATEWAY", "OPENAI_PROXY"),
    "anthropic": ("LANGSMITH_GATEWAY", "ANTHROPIC_PROXY"),
    "deepseek": ("LANGSMITH_GATEWAY", "OPENAI_PROXY"),  # ChatDeepSeek is built on ChatOpenAI.
    "groq": ("LANGSMITH_GATEWAY", "GROQ_PROXY"),
    "mistralai": ("LANGSMITH_GATEWAY",),
    "google_genai": ("LANGSMITH_GATEWAY", "GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GEMINI_BASE_URL"),
}
_ROUTE_SETTINGS = frozenset({"openai_proxy", "anthropic_proxy", "groq_proxy", "vertexai"})
_OFF = ("", "0", "false", "no")
_SPELLINGS = {
    "api_key": "openai_api_key anthropic_api_key google_api_key groq_api_key mistral_api_key",
    "base_url": "api_base openai_api_base anthropic_api_url groq_api_base openrouter_api_base endpoint",
    "max_tokens": "max_completion_tokens max_output_tokens max_tokens_to_sample num_predict",
    "stop": "stop_sequences",
    "timeout": "request_timeout default_request_timeout",
}
_SETTING_OF = {other: setting for setting, others in _SPELLINGS.items() for other in others.split()}
_BODY_FIELDS = frozenset(
    {"top_k", "min_p", "logprobs", "top_logprobs", "logit_bias", "service_tier", "store", "user", "reasoning"}
    | {"verbosity", "include", "truncation", "prompt_cache_options", "context_management"}
    | {"num_ctx", "num_gpu", "num_thread", "keep_alive", "repeat_penalty", "repeat_last_n"}
    | {"mirostat", "mirostat_eta", "mirostat_tau", "tfs_z"}
)
_HEADER_OF = {
    "organization": "OpenAI-Organization",
    "openai_organization": "OpenAI-Organization",
    "betas": "anthropic-beta",
}
# toolwire always asks for the usage, and sends one request for one reply.
_NO_EFFECT = ("stream_usage", "validate_model_on_init")
SETTINGS = frozenset(
    {
        "model_provider",
        "model_kwargs",
        "use_responses_api",
        *ChatToolwire.model_fields,
        *_SETTING_OF,
        *_BODY_FIELDS,
        *_HEADER_OF,
    }
)
"""The names that a model of toolwire's takes."""


def named_model(
    model: str | None = None, model_provider: str | None = None, **settings: Any
) -> BaseChatModel:
    if not (model and isinstance(model, str)):
        raise UsageError(f"Name the model, such as 'deepseek:deepseek-flash'. It is {model!r:.100}.")
    given, name = _split_name(model, model_provider)
    provider = _SHARED_PROVIDERS.get(given, given)
    if provider not in PROVIDERS:
        return cast("BaseChatModel", langchain_model(model, model_provider=model_provider, **settings))
    is_closed = closed_maker_at(PROVIDERS[provider], name)
    if given in _SHARED_PROVIDERS and (is_closed or _is_rerouted(given, settings)):
        return cast("BaseChatModel", langchain_model(name, model_provider=given, **settings))
    translated = _translate(settings, provider)
    return ChatToolwire(**{"model": name, **translated, **_place(provider, translated)})


def _split_name(model: str, given: str | None) -> tuple[str, str]:
    """The provider as it was written or implied, or "", and the model's name there."""
    prefix, colon, rest = model.partition(":")
    provider = (given or prefix).replace("-", "_").lower()
    if given:
        return provider, model
    if colon and (provider in PROVIDERS or provider in _SHARED_PROVIDERS):
        return provider, rest
    if colon and prefix.isidentifier():  # Another provider, or a tag of Ollama's, which names none.
        return "", model
    return next((name for name, starts in _BY_PREFIX.items() if model.lower().startswith(starts)), ""), model


def _is_rerouted(provider: str, settings: Json) -> bool:
    has_address = any(_SETTING_OF.get(name, name) == "base_url" and settings[name] for name in settings)
    variables = set(_ROUTE_VARIABLES.get(provider, ()))
    if has_address or _SHARED_PROVIDERS[provider] in configured_addresses():
        variables.discard("LANGSMITH_GATEWAY")  # An address wins over the gateway.
    has_variable = any(os.environ.get(name, "").lower() not in _OFF for name in variables)
    return has_variable or any(settings.get(name) for name in _ROUTE_SETTINGS)


def _translate(settings: Json, provider: str) -> Json:
    translated = {
        _SETTING_OF.get(k, k): v for k, v in settings.items() if v is not None and k not in _NO_EFFECT
    }
    if isinstance(translated.get("reasoning"), bool | str):  # ChatOllama's word.
        translated["thinking"] = translated.pop("reasoning")
    in_body = [
        name
        for name in translated
        if name in _BODY_FIELDS or (name == "thinking" and isinstance(translated[name], dict))
    ]
    # To ChatOllama, `format` is JSON mode or a schema. Any other value names one of toolwire's formats.
    if provider == "ollama" and (
        isinstance(translated.get("format"), dict) or translated.get("format") in ("json", "")
    ):
        in_body.append("format")
    client = translated.pop("client_kwargs", {}) if provider == "ollama" else {}
    if unknown := client.keys() - {"headers", "timeout"}:
        raise UsageError(f"client_kwargs cannot have {unknown.pop()!r}. Pass a client as http_client=.")
    headers = {_HEADER_OF[name]: translated.pop(name) for name in _HEADER_OF if name in translated}
    headers = {name: ",".join(value) if isinstance(value, list) else value for name, value in headers.items()}
    if headers := headers | client.get("headers", {}):
        translated["default_headers"] = headers | translated.get("default_headers", {})
    if "timeout" in client:
        translated.setdefault("timeout", client["timeout"])
    if body := {name: translated.pop(name) for name in in_body} | translated.pop("model_kwargs", {}):
        translated["extra_body"] = body | translated.get("extra_body", {})
    uses_responses = translated.pop("use_responses_api", None)
    if uses_responses is not None:
        translated["api"] = "chat" if uses_responses is False else "responses"
    elif provider == "openai" and "reasoning" in body:  # As in ChatOpenAI, only Responses has that field.
        translated["api"] = "responses"
    return translated


def _place(provider: str, settings: Json) -> Json:
    """The provider and the address, as LangChain's own integration would find them."""
    given = settings.get("base_url")
    if provider != "openai":
        address = whole_address(provider, given) if given else configured_addresses().get(provider)
        return {"provider": provider, "base_url": address}
    address = given or configured_addresses().get("openai")
    if not address or is_openai(address):
        return {"provider": provider, "base_url": address}
    # People call any compatible server "openai". One gets OPENAI_API_KEY only if OPENAI_BASE_URL names it.
    has_key = given or "api_key" in settings
    return {"base_url": address, **({} if has_key else {"api_key": os.environ.get("OPENAI_API_KEY")})}


# `init_chat_model`, and the model that takes its settings from each run's config.

Fields = Literal["any"] | Sequence[str]
_MOST_MODELS = 32


@dataclass(repr=False, eq=False)
class ConfigurableModel(Runnable[LanguageModelInput, Any]):
    """Chooses its model in each run, and repeats on it what was done to this one, such as `bind_tools`."""

    defaults: Json
    fields: frozenset[str]
    prefix: str
    steps: tuple[Callable[[Any], Any], ...] = ()
    # A model remembers what its server refused, so it is kept for the next run.
    built: deque[tuple[Json, BaseChatModel]] = field(default_factory=lambda: deque(maxlen=_MOST_MODELS))

    def __getattr__(self, name: str) -> Any:
        """The default model's attributes, such as `profile`."""
        if name.startswith("__") or not vars(self).get("defaults", {}).get("model"):
            raise AttributeError(f"{name} belongs to a model, and this one is chosen only when it runs.")
        return getattr(self._chosen(None), name)

    def bind_tools(self, *args: Any, **kwargs: Any) -> Self:
        return replace(self, steps=(*self.steps, methodcaller("bind_tools", *args, **kwargs)))

    def with_structured_output(self, *args: Any, **kwargs: Any) -> Self:
        return replace(self, steps=(*self.steps, methodcaller("with_structured_output", *args, **kwargs)))

    def with_config(self, config: RunnableConfig | None = None, **kwargs: Any) -> Self:
        """The model's settings become defaults, so that a key stays out of the config that traces show."""
        given: Any = {**(config or {}), **kwargs}
        loose = {key: given.pop(key) for key in list(given) if key not in RunnableConfig.__annotations__}
        values = loose | given.get("configurable", {})
        settings = self._settings_in({"configurable": values})
        others = {key: value for key, value in values.items() if not self._field(key)}
        step = methodcaller("with_config", {**given, "configurable": others})
        return replace(self, defaults=self.defaults | settings, steps=(*self.steps, step))

    def invoke(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._chosen(config).invoke(input, config, **kwargs)

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        return await self._chosen(config).ainvoke(input, config, **kwargs)

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        return self._chosen(config).stream(input, config, **kwargs)

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        return self._chosen(config).astream(input, config, **kwargs)

    def _field(self, key: str) -> str | None:
        name = key.removeprefix(self.prefix)
        return name if key.startswith(self.prefix) and name in self.fields else None

    def _settings_in(self, config: RunnableConfig) -> Json:
        given = config.get("configurable", {})
        return {name: given[key] for key in given if (name := self._field(key))}

    def _chosen(self, config: RunnableConfig | None) -> Runnable[Any, Any]:
        settings = self.defaults | self._settings_in(ensure_config(config))
        model: Any = next((model for known, model in tuple(self.built) if known == settings), None)
        if model is None:
            model = named_model(**settings)
            self.built.append((settings, model))
        for step in self.steps:
            model = step(model)
        return cast("Runnable[Any, Any]", model)


@overload
def init_chat_model(
    model: str,
    *,
    model_provider: str | None = None,
    configurable_fields: None = None,
    config_prefix: str | None = None,
    **kwargs: Any,
) -> BaseChatModel: ...


@overload
def init_chat_model(
    model: str | None = None,
    *,
    model_provider: str | None = None,
    configurable_fields: Fields | None = None,
    config_prefix: str | None = None,
    **kwargs: Any,
) -> ConfigurableModel: ...


def init_chat_model(
    model: str | None = None,
    *,
    model_provider: str | None = None,
    configurable_fields: Fields | None = None,
    config_prefix: str | None = None,
    **kwargs: Any,
) -> BaseChatModel | ConfigurableModel:
    """LangChain's `init_chat_model`, which gives a `ChatToolwire` for an open model.

    GPT, the o-series, Claude and Gemini get LangChain's own model. So does a provider that toolwire does
    not speak, or that a variable such as `OPENAI_PROXY` or `LANGSMITH_GATEWAY` reroutes.

    Args:
        model: Such as "deepseek:deepseek-flash" or "ollama:qwen3:8b". Left out, each run's config names it.
        model_provider: The provider, if `model` does not start with it.
        configurable_fields: The settings that a run's `configurable` may set. "any" also lets it choose the
            address that gets your key, so use that only for a config that you trust.
        config_prefix: With "writer", a run sets `writer_model`.
        kwargs: Settings, by `ChatToolwire`'s names or by those of LangChain's integrations.
    """
    if model and not configurable_fields:
        return named_model(model, model_provider, **kwargs)
    named = {"model": model, "model_provider": model_provider}
    fields = SETTINGS if configurable_fields == "any" else configurable_fields or named
    prefix = f"{config_prefix.removesuffix('_')}_" if config_prefix else ""
    return ConfigurableModel(
        kwargs | {name: value for name, value in named.items() if value}, frozenset(fields), prefix
    )
