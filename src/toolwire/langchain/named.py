"""A chat model by LangChain's names for its provider and its settings."""

import os
from typing import Any, cast

from langchain.chat_models import init_chat_model as langchain_model
from langchain_core.language_models import BaseChatModel

from toolwire.client.target import configured_addresses, is_openai, whole_address
from toolwire.core.conversation import Json
from toolwire.core.errors import UsageError
from toolwire.core.providers import PROVIDERS
from toolwire.core.providers.catalog import closed_maker_at
from toolwire.langchain.chat import ChatToolwire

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
    own = _translated(settings, provider)
    return ChatToolwire(**{"model": name, **own, **_place(provider, own)})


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


def _translated(settings: Json, provider: str) -> Json:
    own = {_SETTING_OF.get(k, k): v for k, v in settings.items() if v is not None and k not in _NO_EFFECT}
    if isinstance(own.get("reasoning"), bool | str):  # ChatOllama's word.
        own["thinking"] = own.pop("reasoning")
    in_body = [
        name for name in own if name in _BODY_FIELDS or (name == "thinking" and isinstance(own[name], dict))
    ]
    # To ChatOllama, `format` is JSON mode or a schema. Any other value names one of toolwire's formats.
    if provider == "ollama" and (isinstance(own.get("format"), dict) or own.get("format") in ("json", "")):
        in_body.append("format")
    client = own.pop("client_kwargs", {}) if provider == "ollama" else {}
    if unknown := client.keys() - {"headers", "timeout"}:
        raise UsageError(f"client_kwargs cannot have {unknown.pop()!r}. Pass a client as http_client=.")
    headers = {_HEADER_OF[name]: own.pop(name) for name in _HEADER_OF if name in own}
    headers = {name: ",".join(value) if isinstance(value, list) else value for name, value in headers.items()}
    if headers := headers | client.get("headers", {}):
        own["default_headers"] = headers | own.get("default_headers", {})
    if "timeout" in client:
        own.setdefault("timeout", client["timeout"])
    if body := {name: own.pop(name) for name in in_body} | own.pop("model_kwargs", {}):
        own["extra_body"] = body | own.get("extra_body", {})
    if (responses := own.pop("use_responses_api", None)) is not None or (
        provider == "openai" and "reasoning" in body
    ):
        own["api"] = "chat" if responses is False else "responses"
    return own


def _place(provider: str, settings: Json) -> Json:
    """The provider and the address, as LangChain's own integration would find them."""
    given = settings.get("base_url")
    if provider != "openai":
        address = whole_address(provider, given) if given else configured_addresses().get(provider)
        return {"provider": provider, "base_url": address}
    address = given or configured_addresses().get("openai")
    if not address or is_openai(address):
        return {"provider": provider, "base_url": address}
    # People call any compatible server "openai". The key's variable goes only with the address's variable.
    has_key = given or "api_key" in settings
    return {"base_url": address, **({} if has_key else {"api_key": os.environ.get("OPENAI_API_KEY")})}
