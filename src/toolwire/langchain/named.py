"""A chat model by LangChain's names for its provider and its settings."""

import os
from typing import Any, cast

from langchain.chat_models import init_chat_model as langchain_model
from langchain_core.language_models import BaseChatModel

from toolwire.client.target import ambient_address, is_openai
from toolwire.conversation import Json
from toolwire.errors import UsageError
from toolwire.langchain.chat import ChatToolwire
from toolwire.providers import PROVIDERS

_PROVIDER_NAMES = {"mistralai": "mistral", "google_genai": "gemini"}
# How LangChain tells the provider from a bare name.
_BY_PREFIX = {
    "openai": ("gpt-", "o1", "o3", "o4", "chatgpt"),
    "anthropic": ("claude",),
    "mistral": ("mistral", "mixtral"),
    "deepseek": ("deepseek",),
}
# Where LangChain's integrations look for an address.
_ADDRESS_VARIABLES = {
    "anthropic": ("ANTHROPIC_API_URL", "ANTHROPIC_BASE_URL"),
    "deepseek": ("DEEPSEEK_API_BASE",),
    "groq": ("GROQ_API_BASE", "GROQ_BASE_URL"),
    "mistral": ("MISTRAL_BASE_URL",),
    "ollama": ("OLLAMA_HOST",),
    "openrouter": ("OPENROUTER_API_BASE",),
}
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
    | {"num_ctx", "keep_alive", "repeat_penalty", "repeat_last_n"}
)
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
    }
)
"""The names that a model of toolwire's takes."""


def named_model(
    model: str | None = None, model_provider: str | None = None, **settings: Any
) -> BaseChatModel:
    if not (model and isinstance(model, str)):
        raise UsageError(f"Name the model, such as 'deepseek:deepseek-flash'. It is {model!r:.100}.")
    provider, name = own_provider(model, model_provider)
    if provider is None:
        return cast("BaseChatModel", langchain_model(model, model_provider=model_provider, **settings))
    own = _translated(settings, provider)
    return ChatToolwire(**{"model": name, **own, **_place(provider, own)})


def own_provider(model: str, given: str | None) -> tuple[str | None, str]:
    """The provider, if toolwire speaks it, and the model's name there."""
    prefix, colon, rest = model.partition(":")
    if given:
        return _spoken(given), model
    if colon and (provider := _spoken(prefix)):
        return provider, rest
    if colon and prefix.isalpha():  # Another provider, or a tag of Ollama's, which names none.
        return None, model
    return next(
        (name for name, starts in _BY_PREFIX.items() if model.lower().startswith(starts)), None
    ), model


def _spoken(provider: str) -> str | None:
    name = provider.replace("-", "_").lower()
    return name if name in PROVIDERS else _PROVIDER_NAMES.get(name)


def _translated(settings: Json, provider: str) -> Json:
    own = {_SETTING_OF.get(k, k): v for k, v in settings.items() if v is not None and k not in _NO_EFFECT}
    if isinstance(own.get("reasoning"), bool | str):  # ChatOllama's word.
        own["thinking"] = own.pop("reasoning")
    in_body = [
        name for name in own if name in _BODY_FIELDS or (name == "thinking" and isinstance(own[name], dict))
    ]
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
        address = given or next(filter(None, map(os.environ.get, _ADDRESS_VARIABLES.get(provider, ()))), None)
        return {"provider": provider, "base_url": address and _whole_address(provider, address)}
    address = given or ambient_address()
    if not address or is_openai(address):
        return {"provider": provider, "base_url": address}
    # People call any compatible server "openai". The key's variable goes only with the address's variable.
    has_key = given or "api_key" in settings
    return {"base_url": address, **({} if has_key else {"api_key": os.environ.get("OPENAI_API_KEY")})}


def _whole_address(provider: str, address: str) -> str:
    if provider == "ollama" and "://" not in address:  # "0.0.0.0", or "box:11434".
        return f"http://{address}" + ("" if ":" in address else ":11434")
    lacks_path = provider == "groq" and not address.rstrip("/").endswith("/v1")
    return f"{address.rstrip('/')}/openai/v1" if lacks_path else address
