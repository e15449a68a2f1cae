"""The built-in model families and providers. docs/providers.md lists what each rule rests on."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from toolwire.core.providers.description import ALL_CHOICES, FUNCTION, PROVIDERS, Provider

# Model families. A model's name selects its text format and the `LINEAGE_RULES` that apply to it.


@dataclass(frozen=True, slots=True)
class Family:
    """Models that write calls alike, and put the same rules on a request.

    Attributes:
        pattern: Searched for in a model's name, in lower case and with "-" for "_".
        format: The name of its text format, if it has one.
        lineage: The keys of `LINEAGE_RULES` that apply to it, the most general first.
    """

    pattern: str
    format: str | None = None
    lineage: tuple[str, ...] = ()


_NEWER_CLAUDE = ("claude", "claude-4.1", "claude-4.6")
# The first match wins, so a fine-tune comes before its base: Hermes 3 is a Llama with its own format.
_FAMILIES = (
    Family(r"hermes|groq.*tool-use|smollm-?3\b|granite-?4(?![.-][2-9]\b)", "hermes"),
    Family(r"smollm", "smollm2"),
    Family(r"xlam", "json"),
    Family(r"bielik|mimo-(vl|7b)|(?<![a-z])reka|ernie|ripple", "hermes"),
    Family(r"functionary.*v3[.-]1\b", "llama"),
    Family(r"functionary", "functionary"),
    Family(r"toolace", "llama4"),
    Family(r"(?<![a-z])hy-?3\b", "hy3"),
    Family(r"apriel|jamba|hunyuan", "jamba"),
    Family(r"nemotron-nano.*v2|nemotron.*v1[.-]5\b", "nemotron"),
    Family(r"firefunction|phi-?4-mini", "phi"),
    Family(r"deepseek-?v4[.p-][1-9]\b", "deepseek-v4.1"),
    Family(r"deepseek.*v3[.p-]2\b", "deepseek-v3.2"),
    Family(r"deepseek.*v3[.p-]1\b", "deepseek-v3.1"),
    Family(r"deepseek.*qwen", "deepseek-v3", ("qwen",)),
    Family(r"deepseek.*(v[23]|r1)", "deepseek-v3"),
    Family(r"deepseek", "deepseek"),
    Family(r"qwen-?2[.p-]?5-?coder", "hermes-or-bare-json", ("qwen",)),
    Family(r"qwen-?[4-9](?![\d.]*b\b|\d)", "qwen-xml", ("qwen", "qwen-3.5")),
    Family(r"qwen-?3-?coder", "qwen-xml", ("qwen",)),
    Family(r"qwen-?3([.p]\d(?![\d.]*b\b)|-[5-9]\b(?!-bit))", "qwen-xml", ("qwen", "qwen-3.5")),
    Family(r"nemotron-?3\b|granite-?4|mimo|lfm-?3\b|step(fun)?-?(3[.p-][5-9]\b|5\b)", "qwen-xml"),
    Family(r"qwen|qwq", "hermes", ("qwen",)),
    Family(r"gpt-?oss", "harmony", ("gpt-oss",)),
    Family(r"kimi-?k3", "kimi-k3", ("kimi-fixed", "kimi-k3", "always-thinks")),
    Family(r"kimi-?k2(-thinking|[.p-][7-9]\b)", "kimi-k2", ("kimi-k2", "kimi-fixed", "always-thinks")),
    Family(r"kimi-?k2[.p-][56]\b", "kimi-k2", ("kimi-k2", "kimi-fixed")),
    Family(r"kimi", "kimi-k2", ("kimi-k2",)),
    Family(r"glm-?4[.p-][56]v?\b", "glm-4.5"),
    Family(r"glm-?5[.p-][3-9]\b", "glm", ("always-thinks",)),
    Family(r"(?<![a-z])(chat)?glm", "glm"),
    Family(
        r"mixtral|mistral(-7b|-nemo|:|$)|(m|min)istral.*-(24\d\d|250[13])\b|mistral-small-?3\.1",
        "mistral-v3",
        ("mistral",),
    ),
    Family(r"magistral", "mistral", ("mistral", "always-thinks")),
    Family(r"(mi|mini|dev|code|math)stral|pixtral", "mistral", ("mistral",)),
    Family(r"(?<![a-z])llama-?4(?![\db])", "llama4"),
    Family(r"(?<![a-z])llama(?![.-]?(cpp|server|file))", "llama"),
    Family(r"function-?gemma", "functiongemma", ("gemma",)),
    Family(r"gemma-?4(?![\db])", "gemma4", ("gemma",)),
    Family(r"gemma", None, ("gemma",)),
    Family(r"lfm-?2", "lfm2"),
    Family(r"minimax-?m1", "minimax-m1"),
    Family(r"minimax-?m2", "minimax-m2"),
    Family(r"minimax-?m3", "minimax-m3"),
    Family(r"seed-?oss", "seed-oss"),
    Family(r"granite-?20b-f", "granite-20b"),
    Family(r"granite-?3", "granite"),
    Family(r"command-?(r7b|a\b)|cohere-?2|^north-", "cohere"),
    Family(r"command-?r\b", "command-r"),
    Family(r"apertus", "apertus"),
    Family(r"k2-horizon", "k2-horizon"),
    Family(r"solar-?open(?!-?2)", "solar"),
    Family(r"(?<![a-z])muse-", "muse"),
    Family(r"inkling", "inkling"),
    Family(r"gigachat-?3", "gigachat"),
    Family(r"(?<![a-z])(laguna|ling-?3|spark-?x?2[.p-]5)", "glm"),
    Family(r"llm-jp-4", "harmony"),
    Family(r"minicpm-?5", "minicpm5"),
    Family(r"internlm", "internlm"),
    Family(r"longcat", "longcat"),
    Family(r"olmo-?3(?!\d)", "olmo3"),
    Family(r"(?<![a-z])step-?3\b", "step3"),
    Family(r"(?<![a-z])dots", "dots"),
    Family(r"zaya", "zaya"),
    # Only xAI serves Grok, and it parses the calls, so call markup in the text is only ever an example.
    Family(r"(?<![a-z])grok", "think"),
    # Closed models, which have no text format.
    Family(r"gpt-6.*astra|gpt-6\.1-sol", None, ("gpt-5.4", "always-thinks")),
    Family(r"gpt-(5\.([4-9]|\d\d)|[6-9]\b)|gpt-5.*-(pro|codex)|^o\d-pro|^codex", None, ("gpt-5.4",)),
    Family(r"^o[134](-|$)|^gpt-5(-mini|-nano|-\d|$)", None, ("always-thinks",)),
    Family(r"gpt-(3\.?5|4)", None, ("gpt-4",)),
    Family(
        r"claude-(haiku|sonnet|opus)-4[.-][15]\b|claude-4[.-][15]\b",
        None,
        ("claude", "claude-budget", "claude-4.1"),
    ),
    Family(r"claude-([23]|(haiku|sonnet|opus)-4(-0\b|[-@]\d{8}|$))", None, ("claude", "claude-budget")),
    Family(r"claude-(fable|mythos)-(5[.-][1-9]\b|[6-9])", None, (*_NEWER_CLAUDE, "claude-unforced")),
    Family(r"claude-opus-[5-9]", None, (*_NEWER_CLAUDE, "claude-opus-5")),
    Family(r"claude", None, _NEWER_CLAUDE),
    Family(r"gemini-2\.5-flash", None, ("gemini",)),
    Family(r"gemini-(2\.5|[3-9])", None, ("gemini", "always-thinks")),
    Family(r"gemini", None, ("gemini",)),
)
_UNKNOWN = Family("")
# The keys are LangChain's names for the makers.
_CLOSED_MODELS = {
    "openai": re.compile(r"(?<![a-z])(chat)?gpt-[3-9]|^o\d(-|$)|^codex"),
    "anthropic": re.compile(r"claude"),
    "google_genai": re.compile(r"gemini"),
}
# An open model may be named after the model that it was trained to imitate: "claude-distill-8b".
_OPEN_MODEL_NAME = re.compile(r"distill|gguf|(?<!flash)[-:][\d.]+b\b")


def plain_name(model: str) -> str:
    return model.lower().replace("_", "-").replace(" ", "-")


@lru_cache(maxsize=256)
def family_of(model: str) -> Family:
    """The family of a hub id, an Ollama tag, a GGUF file or a folder. An unknown one has no rules."""
    # The last part of the path is tried first, since it says more than an owner's or a folder's name.
    for part in reversed(re.split(r"[/\\]", plain_name(model))):
        for family in _FAMILIES:
            if re.search(family.pattern, part):
                return family
    return _UNKNOWN


@lru_cache(maxsize=256)
def closed_maker(model: str) -> str:
    """Who makes this model, if its name is that of GPT, the o-series, Claude or Gemini. Otherwise ""."""
    name = plain_name(model).rpartition("/")[2]
    if family_of(model).format or _OPEN_MODEL_NAME.search(name):
        return ""
    return next((maker for maker, pattern in _CLOSED_MODELS.items() if pattern.search(name)), "")


# The built-in providers.

# The rules for a server that toolwire does not recognise.
UNKNOWN = Provider(
    name="openai-compatible",
    self_hosted=True,
    developer_role=True,
    schema_rules=("object_root",),
    constraint="strict",
)

_KNOWN = Provider(opaque_fields=(), reasoning_field="reasoning_content", media_in_results=False)
_HOSTED = replace(_KNOWN, id_rule="short", strict_names=True, schema_rules=("object_root", "plain_root"))
# Hosts of open models. Their Responses and Messages endpoints put reasoning into the prompt, and check no
# signature.
_OPEN_WEIGHTS = replace(_HOSTED, unsigned_thinking=True, thinking_words="switch")
_LOCAL = replace(
    _KNOWN,
    self_hosted=True,
    # Qwen's newer chat templates refuse a second system message, on any server (vllm#41114).
    system_rule="first",
    empty_content="",
    unsigned_thinking=True,
    schema_rules=("object_root",),  # LM Studio refuses a schema without `properties` (crawl4ai#2207).
    thinking_words="template",
    schema_beside_tools=False,  # The schema's grammar leaves no way to write a call (vllm#39929).
)
_OPENAI = replace(
    _HOSTED,
    reasoning_field=None,
    developer_role=True,
    token_cap_field="max_completion_tokens",
    schema_rules=(*_HOSTED.schema_rules, "plain_patterns", "typed_items"),
    api_rules={"responses": {"media_in_results": True}},
    own_tools_api="responses",
    schema_beside_tools=True,
    constraint="strict",
)

_CATALOG = (
    replace(
        _OPENAI,
        name="openai",
        base_url="https://api.openai.com/v1",
        hosts=(".api.openai.com",),
        address_variables=("OPENAI_API_BASE", "OPENAI_BASE_URL"),
        key_variables=("OPENAI_API_KEY",),
    ),
    replace(
        _HOSTED,
        name="anthropic",
        base_url="https://api.anthropic.com/v1",
        address_variables=("ANTHROPIC_API_URL", "ANTHROPIC_BASE_URL"),
        key_variables=("ANTHROPIC_API_KEY",),
        api="messages",
        api_rules={"messages": {"takes_bearer": False}},  # Bearer is for OAuth tokens there.
        schema_beside_tools=True,
        constraint="strict",
        strict_arguments=True,
        refused_while_thinking=("temperature",),  # While thinking, the temperature has to be 1.
        reasoning_field=None,
    ),
    replace(
        _OPENAI,
        name="azure",
        hosts=(".openai.azure.com", ".services.ai.azure.com", ".cognitiveservices.azure.com"),
        key_variables=("AZURE_OPENAI_API_KEY",),
        key_header="api-key",
        tool_choices=("none", "required"),  # Its DeepSeek models refuse a named choice.
        api_paths={"messages": "/anthropic/v1"},
        refused_while_thinking=("temperature",),
    ),
    replace(
        _OPEN_WEIGHTS,
        name="deepseek",
        base_url="https://api.deepseek.com/v1",
        address_variables=("DEEPSEEK_API_BASE",),
        key_variables=("DEEPSEEK_API_KEY",),
        reasoning_filler=" ",  # With tools, any assistant turn without the field is a 400 (kimi-cli#2141).
        tool_choices=("none",),  # Forcing is a 400 while it thinks, which it does by default.
        choices_unthinking=ALL_CHOICES,
        api_paths={"messages": "/anthropic/v1", "responses": ""},
        text_parts="nowhere",  # A list is a 400 (qwen-code#2320).
        api_rules={"chat": {"takes_schema": False}},  # It has only a JSON mode (presenton#676).
    ),
    replace(
        _OPEN_WEIGHTS,
        name="dashscope",
        profile_id="alibaba",
        base_url="https://dashscope.aliyuncs.com/compatible-mode/v1",
        hosts=(
            "dashscope-intl.aliyuncs.com",
            "dashscope-us.aliyuncs.com",
            ".dashscope.aliyuncs.com",
            ".maas.aliyuncs.com",
        ),
        key_variables=("DASHSCOPE_API_KEY",),
        empty_content="",
        system_rule="first",
        tool_choices=("none",),  # Forcing is a 400 while it thinks (cloudwego/eino#994).
        choices_unthinking=("none", "named"),
        api_paths={"messages": "/apps/anthropic/v1"},
        schema_rules=("no_refs", *_HOSTED.schema_rules),
        thinking_words="enable_thinking",
    ),
    replace(
        _OPEN_WEIGHTS,
        name="moonshot",
        profile_id="moonshotai",
        base_url="https://api.moonshot.ai/v1",
        hosts=("api.moonshot.cn", "api.kimi.com"),
        key_variables=("MOONSHOT_API_KEY", "MOONSHOTAI_API_KEY"),
        reasoning_filler=" ",  # As DeepSeek; LiteLLM pads the same way.
        id_rule="kimi",
        tool_choices=("none",),  # "required" only from K3 on; a named choice is a 400 while it thinks.
        choices_unthinking=("none", "named"),
        api_paths={"messages": "/anthropic/v1"},
        schema_rules=("local_refs", *_HOSTED.schema_rules, "draft_2020", "typed_branches"),  # vercel/ai#18921
    ),
    replace(
        _OPEN_WEIGHTS,
        name="zhipu",
        profile_id="zai",
        base_url="https://api.z.ai/api/paas/v4",
        hosts=("open.bigmodel.cn",),
        key_variables=("ZAI_API_KEY", "ZHIPUAI_API_KEY"),
        ask_for_usage=False,  # Its SDK has no stream_options.
        tool_choices=(),  # Documented as "auto" only.
        user_rule="somewhere",
        api_paths={"messages": "/api/anthropic/v1", "responses": "/api/v1"},
        # Otherwise it forgets earlier reasoning, and is silent while it writes a call (zai-sdk).
        body_fields={"thinking": {"type": "enabled", "clear_thinking": False}, "tool_stream": True},
    ),
    replace(
        _OPEN_WEIGHTS,
        name="minimax",
        base_url="https://api.minimax.io/v1",
        hosts=("api.minimaxi.com", "api.minimax.cn"),
        key_variables=("MINIMAX_API_KEY",),
        opaque_fields=("reasoning_details",),
        system_rule="first",  # MiniMax-M2#51
        token_cap_field="max_completion_tokens",
        tool_choices=("none",),
        api_paths={"messages": "/anthropic/v1"},
        body_fields={"reasoning_split": True},  # Only then does reasoning come in a field that it reads back.
        thinking_words="adaptive",
    ),
    replace(
        _HOSTED,
        name="gemini",
        profile_id="google",
        user_rule="somewhere",
        schema_beside_tools=True,
        base_url="https://generativelanguage.googleapis.com/v1beta/openai",
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        reasoning_field=None,
        opaque_fields=("extra_content",),
        signature_filler="skip_thought_signature_validator",  # Google's value for calls of other models.
        schema_rules=("no_refs", *_HOSTED.schema_rules, "enums", "no_meta", "gemini_keywords"),
    ),
    replace(
        _HOSTED,
        name="mistral",
        base_url="https://api.mistral.ai/v1",
        hosts=("codestral.mistral.ai",),
        address_variables=("MISTRAL_BASE_URL",),
        key_variables=("MISTRAL_API_KEY",),
        reasoning_field="content",  # Any unknown field is a 422.
        id_rule="nine",
        system_rule="first",  # mistral-common refuses a system message after an assistant or tool turn.
        user_after_tool=False,  # mistral-common#169
        ask_for_usage=False,  # Its SDK has no stream_options.
        message_names=False,
        assistant_last=False,  # A 400, unless the turn is marked as a prefix (AiNiee#641).
        renamed_options={"seed": "random_seed"},
        schema_rules=(*_HOSTED.schema_rules, "no_meta"),
        thinking_effort="high",  # It has only "none" and "high".
    ),
    replace(
        _HOSTED,
        name="openrouter",
        base_url="https://openrouter.ai/api/v1",
        address_variables=("OPENROUTER_API_BASE",),
        key_variables=("OPENROUTER_API_KEY",),
        reasoning_field="reasoning",
        opaque_fields=("reasoning_details",),  # They hold Gemini's signatures.
        thinking_words="reasoning",
    ),
    replace(
        _HOSTED,
        name="groq",
        base_url="https://api.groq.com/openai/v1",
        address_variables=("GROQ_API_BASE", "GROQ_BASE_URL"),
        key_variables=("GROQ_API_KEY",),
        # `reasoning_content` is a 400 (janhq/jan#8136), and `reasoning` has been refused too.
        reasoning_field=None,
        ask_for_usage=False,  # Usage always comes, in the field x_groq.
        message_names=False,
        token_cap_field="max_completion_tokens",
        schema_beside_tools=False,
    ),
    replace(
        _LOCAL,
        name="vllm",
        base_url="http://localhost:8000/v1",
        key_variables=("VLLM_API_KEY",),
        reasoning_field="reasoning",  # Some releases drop reasoning_content silently (vllm#38488).
        constraint="strict",
    ),
    replace(
        _LOCAL,
        name="sglang",
        base_url="http://localhost:30000/v1",
        key_variables=("SGLANG_API_KEY",),
        schema_rules=("object_root", "draft_2020"),
        constraint="strict",
    ),
    replace(
        _LOCAL,
        name="llamacpp",
        base_url="http://127.0.0.1:9931/v1",
        former_url="http://127.0.0.1:8080/v1",  # Older builds, and the Docker examples (llama.cpp#26508).
        reply_mark="llama.cpp",
        may_ignore_tools=True,
        key_variables=("LLAMA_API_KEY",),
        tool_choices=("none", "required"),  # A named choice silently becomes "auto" (llama.cpp#26535).
    ),
    replace(
        _LOCAL,
        name="ollama",
        base_url="http://localhost:11434/v1",
        hosts=("ollama.com",),
        address_variables=("OLLAMA_HOST",),
        key_variables=("OLLAMA_API_KEY",),
        api="ollama",
        reply_mark="fp_ollama",
        truncates=True,
        constraint="schema",
        reasoning_field="reasoning",
        tool_choices=(),  # Its request type has no tool_choice.
        # It refuses a malformed keyword, and drops most others.
        schema_rules=("no_refs", "well_formed", *_HOSTED.schema_rules, "enums", "ollama_keywords"),
        thinking_words="effort",
    ),
    replace(
        _LOCAL,
        name="lmstudio",
        base_url="http://localhost:1234/v1",
        key_variables=("LM_STUDIO_API_KEY", "LM_API_TOKEN"),
        tool_choices=("none", "required"),  # A named choice is a 400 (lmstudio-bug-tracker#670).
        thinking_words=None,
        constraint="schema",  # Only one of its engines enforces a forced choice.
        answers_in_reasoning=True,  # lmstudio-bug-tracker#1773
    ),
)
PROVIDERS.update({provider.name: provider for provider in _CATALOG})

# Keys in `LINEAGE_RULES` that stand for a kind of provider, where the others are providers' names.
_ANY_SELF_HOSTED = "a self-hosted server, where the model's chat template sets rules"
_ANY_HOSTED = "any hosted provider"
_MISTRAL_TEMPLATE = {
    "id_rule": "nine",
    "strict_names": True,
    "system_rule": "first",
    "user_after_tool": False,
}
_KIMI_IDS = {"id_rule": "kimi"}  # Other ids make it return empty turns (kimchi#1066).
_NEEDS_USER = {"user_rule": "somewhere"}
_UNFORCED = {"tool_choices": ("none",)}
_RESPONSES = {"api": "responses"}  # It refuses tools with reasoning on chat completions (litellm#34569).
# The `Provider` fields that each entry of `Family.lineage` overrides, by provider name or kind of provider.
LINEAGE_RULES: dict[str, dict[str, dict[str, Any]]] = {
    "kimi-k2": dict.fromkeys((_ANY_SELF_HOSTED, "openrouter", "groq", "dashscope"), _KIMI_IDS),
    "kimi-k3": {"moonshot": {"tool_choices": ("none", "required")}},
    "kimi-fixed": {"moonshot": {"renamed_options": {"temperature": None, "top_p": None}}},
    # mlx-lm#1375
    "mistral": {_ANY_SELF_HOSTED: _MISTRAL_TEMPLATE, "azure": {"token_cap_field": "max_tokens"}},
    "gemma": {_ANY_SELF_HOSTED: {"system_rule": "first", "user_rule": "first", "alternating_roles": True}},
    "qwen": {_ANY_SELF_HOSTED: {"system_rule": "first"}, "groq": {"thinking_effort": "default"}},
    # Its template raises "No user query found" (lmstudio-bug-tracker#1586).
    "qwen-3.5": dict.fromkeys((_ANY_SELF_HOSTED, _ANY_HOSTED), _NEEDS_USER),
    "gpt-oss": {
        # vLLM does not enforce "required" for it, and its template has efforts and no switch.
        _ANY_SELF_HOSTED: {"tool_choices": ("none",), "thinking_words": "effort", "always_thinks": True},
        _ANY_HOSTED: {"always_thinks": True},
    },
    "gpt-5.4": {"openai": _RESPONSES, "azure": _RESPONSES},
    "gpt-4": {"openai": {"thinking_words": None}, "azure": {"thinking_words": None}},
    "claude": {
        _ANY_HOSTED: {"strict_arguments": True},
        "azure": {"api": "messages", "tool_choices": ALL_CHOICES},
    },
    "claude-4.1": {_ANY_HOSTED: {"exclusive_options": ("temperature", "top_p")}},  # ChatterUI#564
    "claude-4.6": {_ANY_HOSTED: {"assistant_last": False}},  # It takes no prefill (CLIProxyAPI#5319).
    "claude-opus-5": {"anthropic": {"system_rule": "after_user"}},
    "claude-unforced": dict.fromkeys((_ANY_HOSTED, "azure"), _UNFORCED),  # celeste-python#393
    "gemini": {"openrouter": {"schema_rules": PROVIDERS["gemini"].schema_rules}},
    "always-thinks": {_ANY_HOSTED: {"always_thinks": True}},
}
_BY_MARK = {provider.reply_mark: provider for provider in _CATALOG if provider.reply_mark}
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
        return address.port in (usual.port, urlsplit(provider.former_url or provider.base_url or "").port)
    hosts = (*provider.hosts, usual.hostname) if usual.hostname else provider.hosts
    return any(host.endswith(known) if known.startswith(".") else host == known for known in hosts)


def for_model(provider: Provider, model: str) -> Provider:
    """A built-in provider with the rules of the model's family added. A customised one is not changed."""
    if provider not in (UNKNOWN, PROVIDERS.get(provider.name)):
        return provider
    kind = _ANY_SELF_HOSTED if provider.self_hosted else _ANY_HOSTED
    rules: dict[str, Any] = {}
    for lineage in family_of(model).lineage:
        overrides = LINEAGE_RULES.get(lineage, {})
        rules |= overrides.get(kind, {}) | overrides.get(provider.name, {})
    # A template cannot add a choice that the server lacks.
    if provider.self_hosted and "tool_choices" in rules:
        rules["tool_choices"] = tuple(
            choice for choice in rules["tool_choices"] if choice in provider.tool_choices
        )
    return replace(provider, **rules) if rules else provider


def closed_maker_at(provider: Provider, model: str) -> str:
    """`closed_maker` for a model at this provider. On vLLM and its like, "gpt-4" is only an alias."""
    serves_aliases = provider.self_hosted and provider.name not in (UNKNOWN.name, FUNCTION)
    return "" if serves_aliases else closed_maker(model)


def provider_behind(mark: object) -> Provider | None:
    """The provider that a reply's `Server` header or fingerprint gives away."""
    return _BY_MARK.get(str(mark))
