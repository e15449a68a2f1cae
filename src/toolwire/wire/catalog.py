"""The built-in providers. None was tried live; docs/providers.md lists what each rule rests on."""

from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from toolwire.providers.families import family_of
from toolwire.wire.providers import Provider

# Serves a conversation with a server that toolwire knows nothing about.
UNKNOWN = Provider(name="openai-compatible", self_hosted=True, developer_role=True)

_HOSTED = Provider(opaque_fields=(), reasoning_field="reasoning_content", id_rule="short")
# Qwen's newer chat templates refuse a second system message, on any server (vllm#41114).
_LOCAL = replace(_HOSTED, self_hosted=True, system_rule="first", empty_content="", id_rule="any")
_OPENAI = replace(_HOSTED, reasoning_field=None, developer_role=True, token_cap_field="max_completion_tokens")

_CATALOG = (
    replace(_OPENAI, name="openai", base_url="https://api.openai.com/v1", key_variables=("OPENAI_API_KEY",)),
    replace(
        _OPENAI,
        name="azure",
        hosts=(".openai.azure.com", ".services.ai.azure.com", ".cognitiveservices.azure.com"),
        key_variables=("AZURE_OPENAI_API_KEY",),
        key_header="api-key",
        tool_choices=("none", "required"),  # Its DeepSeek models take only strings.
    ),
    replace(
        _HOSTED,
        name="deepseek",
        base_url="https://api.deepseek.com/v1",
        key_variables=("DEEPSEEK_API_KEY",),
        reasoning_filler=" ",  # A turn with calls and without the field is a 400 (its thinking-mode guide).
        tool_choices=("none",),  # Forcing is a 400 while it thinks, which it does by default.
    ),
    replace(
        _HOSTED,
        name="dashscope",
        base_url="https://dashscope.aliyuncs.com/compatible-mode/v1",
        hosts=("dashscope-intl.aliyuncs.com", "dashscope-us.aliyuncs.com"),
        key_variables=("DASHSCOPE_API_KEY",),
        empty_content="",
        system_rule="first",
        tool_choices=("none",),  # Forcing is a 400 while it thinks (cloudwego/eino#994).
    ),
    replace(
        _HOSTED,
        name="moonshot",
        base_url="https://api.moonshot.ai/v1",
        hosts=("api.moonshot.cn",),
        key_variables=("MOONSHOT_API_KEY", "MOONSHOTAI_API_KEY"),
        reasoning_filler=" ",  # As DeepSeek; LiteLLM pads the same way.
        id_rule="kimi",
        tool_choices=("none",),  # "required" only from K3 on; a named choice is a 400 while it thinks.
    ),
    replace(
        _HOSTED,
        name="zhipu",
        base_url="https://api.z.ai/api/paas/v4",
        hosts=("open.bigmodel.cn",),
        key_variables=("ZAI_API_KEY", "ZHIPUAI_API_KEY"),
        ask_for_usage=False,  # Its SDK has no stream_options.
        tool_choices=(),  # Documented as "auto" only.
    ),
    replace(
        _HOSTED,
        name="minimax",
        base_url="https://api.minimax.io/v1",
        hosts=("api.minimaxi.com",),
        key_variables=("MINIMAX_API_KEY",),
        opaque_fields=("reasoning_details",),
        system_rule="first",
        token_cap_field="max_completion_tokens",
        tool_choices=("none",),
    ),
    replace(
        _HOSTED,
        name="gemini",
        base_url="https://generativelanguage.googleapis.com/v1beta/openai",
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        reasoning_field=None,
        opaque_fields=("extra_content",),
        signature_filler="skip_thought_signature_validator",  # Google's value for calls of other models.
    ),
    replace(
        _HOSTED,
        name="mistral",
        base_url="https://api.mistral.ai/v1",
        hosts=("codestral.mistral.ai",),
        key_variables=("MISTRAL_API_KEY",),
        reasoning_field="content",  # Any unknown field is a 422.
        id_rule="nine",
        system_rule="first",  # mistral-common refuses one after an assistant or tool turn.
        user_after_tool=False,  # mistral-common#169
        ask_for_usage=False,  # Its SDK has no stream_options.
    ),
    replace(
        _HOSTED,
        name="openrouter",
        base_url="https://openrouter.ai/api/v1",
        key_variables=("OPENROUTER_API_KEY",),
        reasoning_field="reasoning",
        opaque_fields=("reasoning_details",),  # They hold Gemini's signatures.
    ),
    replace(
        _HOSTED,
        name="groq",
        base_url="https://api.groq.com/openai/v1",
        key_variables=("GROQ_API_KEY",),
        reasoning_field=None,  # reasoning_content is a 400 (janhq/jan#8136), and reasoning has been.
        ask_for_usage=False,  # It comes unasked, in x_groq.
    ),
    replace(
        _LOCAL,
        name="vllm",
        base_url="http://localhost:8000/v1",
        key_variables=("VLLM_API_KEY",),
        reasoning_field="reasoning",  # Some releases drop reasoning_content silently (vllm#38488).
    ),
    replace(_LOCAL, name="sglang", base_url="http://localhost:30000/v1", key_variables=("SGLANG_API_KEY",)),
    replace(
        _LOCAL,
        name="llamacpp",
        base_url="http://127.0.0.1:8080/v1",
        key_variables=("LLAMA_API_KEY",),
        tool_choices=("none", "required"),  # A named choice silently becomes "auto" (llama.cpp#26535).
    ),
    replace(
        _LOCAL,
        name="ollama",
        base_url="http://localhost:11434/v1",
        hosts=("ollama.com",),
        key_variables=("OLLAMA_API_KEY",),
        reasoning_field="reasoning",
        tool_choices=(),  # Its request type has no tool_choice.
    ),
    replace(
        _LOCAL,
        name="lmstudio",
        base_url="http://localhost:1234/v1",
        key_variables=("LM_STUDIO_API_KEY",),
        tool_choices=("none", "required"),  # A named choice is a 400 (lmstudio-bug-tracker#670).
    ),
)
PROVIDERS = {provider.name: provider for provider in _CATALOG}

# On a self-hosted server the model's chat template adds rules of its own.
_TEMPLATE_RULES: dict[str, dict[str, Any]] = {
    "kimi-k2": {"id_rule": "kimi"},  # Other ids make it return empty turns (kimchi#1066).
    "mistral": {"id_rule": "nine", "system_rule": "first", "user_after_tool": False},  # mlx-lm#1375
    "gemma": {"system_rule": "first", "alternating_roles": True},
    "qwen": {"system_rule": "first"},
    "gpt-oss": {"tool_choices": ("none",)},  # vLLM does not enforce "required" for it.
}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@lru_cache(maxsize=64)
def provider_at(base_url: str) -> Provider:
    """The provider that an address belongs to, or `UNKNOWN`."""
    return next((provider for provider in _CATALOG if is_home(provider, base_url)), UNKNOWN)


def is_home(provider: Provider, base_url: str) -> bool:
    """Whether an address is one of the provider's own."""
    address, usual = urlsplit(base_url), urlsplit(provider.base_url or "")
    host = address.hostname or ""
    if usual.hostname in _LOOPBACK and host in _LOOPBACK:
        return address.port == usual.port
    hosts = (*provider.hosts, usual.hostname) if usual.hostname else provider.hosts
    return any(host.endswith(known) if known.startswith(".") else host == known for known in hosts)


def for_model(provider: Provider, model: str) -> Provider:
    """A built-in, self-hosted provider with the rules of the model's chat template added."""
    if not provider.self_hosted or provider not in (UNKNOWN, *_CATALOG):
        return provider
    rules = next(filter(None, map(_TEMPLATE_RULES.get, family_of(model).lineage)), None)
    return replace(provider, **rules) if rules else provider
