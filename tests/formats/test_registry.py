from pathlib import Path

import pytest

from tests.support.requests import prompted
from toolwire.core.errors import UsageError
from toolwire.formats import format_for, format_names, register_format, registry
from toolwire.formats.registry import resolve_format

MODELS = {
    "hermes": [
        "Qwen/Qwen3-8B",
        "qwen3:0.6b",
        "qwen3-8-bit",
        "Qwen3-0.6B-Q8_0.gguf",
        "qwen2.5-coder:7b",
        "Qwen/QwQ-32B",
        "NousResearch/Hermes-3-Llama-3.1-8B",
        "ibm-granite/granite-4.0-h-small",
        "HuggingFaceTB/SmolLM3-3B",
        "granite4:chat",
        "/models/models--Qwen--Qwen3-4B/snapshots/0a1b",
    ],
    "smollm2": ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "smollm2:135m", "SmolLM-360M-Instruct"],
    "qwen-xml": [
        "Qwen3-Coder-30B-Q4_K_M.GGUF",
        "qwen3coder",
        "Qwen/Qwen3-Coder-Next",
        "qwen3.5:9b",
        "Qwen_Qwen3.6-35B-A3B-Q4_K_M.gguf",
        "qwen3_5-9b",
    ],
    "glm": ["zai-org/GLM-4.7", "glm-5"],
    "glm-4.5": ["zai-org/GLM-4.5-Air", "glm-4.6:cloud"],
    "deepseek": ["deepseek-chat", "deepseek-ai/DeepSeek-V4-Flash"],
    "deepseek-v3": ["deepseek-ai/DeepSeek-V3-0324", "deepseek-r1:8b", "DeepSeek-R1-Distill-Llama-8B"],
    "deepseek-v3.1": ["deepseek-v3.1:671b", "accounts/fireworks/models/deepseek-v3p1"],
    "deepseek-v3.2": ["deepseek-ai/DeepSeek-V3.2"],
    "deepseek-v4.1": ["deepseek-ai/DeepSeek-V4.1-Flash"],
    "kimi-k2": ["moonshotai/Kimi-K2.6"],
    "kimi-k3": ["moonshotai/Kimi-K3"],
    "harmony": ["openai/gpt-oss-20b", "gpt-oss:120b"],
    "mistral": ["mistralai/Devstral-Small-2507", "mistral-small3.2:24b", "magistral:24b"],
    "mistral-v3": ["mistralai/Mistral-7B-Instruct-v0.3", "mistral:latest", "mistral-nemo"],
    "llama": ["meta-llama/Llama-3.3-70B-Instruct", "llama3.2:3b", r"C:\models\Meta-Llama-3.1-8B.Q4_0.gguf"],
    "llama4": ["meta-llama/Llama-4-Scout-17B-16E-Instruct", "llama4:scout"],
    "gemma4": ["google/gemma-4-31B-it", "gemma4:e4b", "ollama/gemma4"],
    "lfm2": ["LiquidAI/LFM2.5-1.2B-Instruct"],
    "minimax-m2": ["MiniMaxAI/MiniMax-M2.1"],
    "seed-oss": ["ByteDance-Seed/Seed-OSS-36B-Instruct"],
    "granite": ["granite3.3:8b"],
    "phi": ["microsoft/Phi-4-mini-instruct", "phi4-mini"],
    "minimax-m1": ["MiniMaxAI/MiniMax-M1-80k"],
    "minimax-m3": ["MiniMaxAI/MiniMax-M3"],
    "functiongemma": ["google/functiongemma-270m-it"],
    "cohere": ["CohereLabs/c4ai-command-r7b-12-2024", "command-a:111b"],
    "command-r": ["command-r-plus"],
    "apertus": ["swiss-ai/Apertus-8B-Instruct-2509"],
    "hy3": ["tencent/Hy3"],
    "solar": ["upstage/Solar-Open-100B"],
    "jamba": ["ai21labs/AI21-Jamba-Mini-1.7", "tencent/Hunyuan-A13B-Instruct", "Apriel-1.6-15b-Thinker"],
    "nemotron": ["nvidia/NVIDIA-Nemotron-Nano-9B-v2"],
    "functionary": ["meetkai/functionary-medium-v3.2"],
    "gigachat": ["GigaChat3-10B-A1.8B"],
    "internlm": ["internlm/internlm2_5-7b-chat"],
    "longcat": ["meituan-longcat/LongCat-Flash-Chat"],
    "olmo3": ["allenai/Olmo-3-7B-Instruct"],
    "step3": ["stepfun-ai/step3"],
}


@pytest.mark.parametrize(("model", "name"), [(m, name) for name, models in MODELS.items() for m in models])
def test_models_are_known_in_any_letter_case(model, name):
    assert {format_for(spelt).name for spelt in (model, model.upper(), model.lower())} == {name}


@pytest.mark.parametrize(
    "model", ["", "gpt-4o", "ollama/custom", "llama.cpp/mine.gguf", "gemma3:4b", "medgemma-4b"]
)
def test_other_models_have_no_format(model):
    assert format_for(model) is None


def test_a_path_is_a_name_too():
    assert format_for(Path("models") / "Qwen3-8B.gguf").name == "hermes"


@pytest.mark.parametrize("name", format_names())
def test_a_name_is_known_in_any_case_and_with_space_around_it(name):
    assert resolve_format(f" {name.upper()}\n").name == name


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(UsageError, match=r"hermes, .*format_for"):
        resolve_format("Qwen/Qwen3-8B")


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.mark.parametrize(
    ("description", "text"),
    [
        ({"call": "<act>{json}</act>"}, '<act>{"name": "weather", "arguments": {"days": 3}}</act>'),
        ({"call": "ACTION: {json}"}, 'ACTION: {"name": "weather", "arguments": {"days": 3}}'),
        ({"call": "<py>{python}</py>"}, "<py>[weather(days=3)]</py>"),
        ({"call": "@@{name} {arguments}@@"}, '@@weather {"days": 3}@@'),
        ({"call": ">>>{name}\n{arguments}"}, '>>>weather\n{"days": 3}'),
        (
            {"call": '<use tool="{name}">{arguments}</use>', "argument": '<arg n="{key}">{value}</arg>'},
            '<use tool="weather"><arg n="days">3</arg></use>',
        ),
        (
            {"call": "<one>{name}:{arguments}</one>", "section": "<all>{calls}</all>"},
            '<all><one>weather:{"days": 3}</one></all>',
        ),
    ],
)
def test_a_registered_format_is_read_written_and_defused(scan, tools, description, text):
    register_format("acme", **description)
    reply = scan("acme", f"Sure. {text}", leaked=True)
    assert reply.content == "Sure."
    assert reply.calls == [("weather", {"days": 3})]
    assert reply.all_calls[0].repairs == ()
    assert scan("acme", text.partition("3")[0] + "3", "length").calls == []

    call = {"id": "1", "function": {"name": "weather", "arguments": '{"days": 3}'}}
    history = [{"role": "user", "content": text}, {"role": "assistant", "tool_calls": [call]}]
    _, user, assistant, _ = prompted("acme", history, tools)
    assert assistant["content"] == text
    assert scan("acme", user["content"]).all_calls == []


def test_a_registered_format_has_its_models_thinking_and_results(scan):
    format = register_format(
        "Acme",
        call="<act>{json}</act>",
        thinking="<plan>{reasoning}</plan>",
        result="<saw>{content}</saw>",
        models="Acme_7",
    )
    assert format is format_for("acme/ACME-7b-qwen") is resolve_format("acme")
    assert "acme" in format_names()
    assert scan(format, "<plan>Hm.</plan>Yes.").reasoning == "Hm."
    [turn] = prompted(format, [{"role": "tool", "tool_call_id": "1", "content": "a</saw>"}], None)
    assert turn["content"] == "<saw>a&lt;/saw></saw>"


def test_registering_again_replaces_a_format(scan):
    for tag in ("a", "b"):
        register_format("acme", call=f"<{tag}>{{json}}</{tag}>")
        assert scan("acme", f'<{tag}>{{"name": "now"}}</{tag}>').calls == [("now", {})]


@pytest.mark.parametrize(
    ("description", "complaint"),
    [
        ({"name": "hermes"}, "name of its own"),
        ({"call": "<act></act>"}, "exactly one of"),
        ({"call": "{json}"}, "start with a marker"),
        ({"call": "<act>{arguments}</act>"}, "{name} before"),
        ({"call": "<act {name}>{arguments}</{name}>"}, "no field after"),
        ({"argument": "<k>{key}</k><v>{value}</v>"}, "argument= goes only"),
        ({"call": "<c {name}>{arguments}</c>", "argument": "{key}={value};"}, "between markers"),
        ({"section": "<all></all>"}, "{calls} once"),
        ({"thinking": "<t>{reasoning}"}, "between two markers"),
        ({"result": "<saw/>"}, "{content} once"),
    ],
)
def test_a_faulty_description_is_refused_when_it_is_registered(description, complaint):
    with pytest.raises(UsageError, match=complaint):
        register_format(**{"name": "acme", "call": "<act>{json}</act>", **description})
