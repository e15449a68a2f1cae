"""The one table of model families: a model's name gives its text format and its lineage."""

import re
from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True, slots=True)
class Family:
    """Models that write calls alike, and put the same rules on a request.

    Attributes:
        pattern: Searched for in a model's name, in lower case and with "-" for "_".
        format: The name of its text format, if it has one.
        lineage: The keys of `catalog.LINEAGE_RULES` that apply to it, the most general first.
    """

    pattern: str
    format: str | None = None
    lineage: tuple[str, ...] = ()


_NEWER_CLAUDE = ("claude", "claude-4.1", "claude-4.6")
# The first match wins, so a fine-tune comes before its base: Hermes 3 is a Llama, and speaks Hermes.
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
    Family(r"(?<![a-z])grok", "think"),  # Only xAI serves it, so call markup in its text is only shown.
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
# By LangChain's names for the makers.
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
    # The model's own name says more than its owner's or its folder's.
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
