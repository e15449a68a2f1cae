"""Ordinary requests that some provider refuses are fitted to it, and all others stay as they are."""

import json
import re

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from starlette.testclient import TestClient

from tests.support.gateway import PATHS, minimal
from tests.support.ollama import Ollama
from tests.support.protocols import bodies, refusal, stream
from tests.support.streams import TOOLS, call_reply, delta, made, mock_model, schema, text_reply
from toolwire.gateway import create_app

HI = text_reply("Hi.")
COUNT = {"title": "Count", "type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
AS_COUNT = {"type": "json_schema", "json_schema": {"name": "Count", "schema": COUNT}}
TRIMMED = [
    SystemMessage("Book."),
    AIMessage("", tool_calls=[{"id": "c1", "name": "rooms", "args": {}}]),
    ToolMessage("12", tool_call_id="c1"),
]


def model_at(provider, model, *replies, **settings):
    """The model, the requests that it made, and the kinds of repair that it reported."""
    requests, repairs = [], []
    settings |= {"provider": provider, "model": model, "api_key": "k", "requests": requests}
    return (
        mock_model(*replies or [HI], on_repair=lambda repair: repairs.append(repair.kind), **settings),
        requests,
        repairs,
    )


def sent(provider, model, history="Go", tools=(), **settings):
    chat, requests, repairs = model_at(provider, model, **settings)
    chat.bind_tools(list(tools)).invoke(history)
    return bodies(requests)[-1], repairs


def relay(model, api, **fields):
    with TestClient(create_app(model), base_url="http://localhost/v1") as client:
        return client.post(PATHS[api], json=minimal(api, **fields)).raise_for_status()


@pytest.mark.parametrize(
    ("api", "name"),
    [("chat", "max_completion_tokens"), ("responses", "max_output_tokens"), ("messages", "max_tokens")],
)
@pytest.mark.parametrize(("asked", "cap"), [(90, 90), (9000, 500)])
def test_a_clients_cap_never_passes_the_operators(api, name, asked, cap):
    model, requests, _ = model_at("vllm", "m", max_tokens=500)
    relay(model, api, **{name: asked})
    assert bodies(requests)[0]["max_tokens"] == cap


def test_a_client_cannot_set_ollamas_own_options():
    server = Ollama()
    relay(
        server.model(provider="ollama", max_tokens=50),
        "chat",
        options={"num_predict": -1},
        num_ctx=10**6,
        truncate=True,
    )
    assert server.bodies[0]["options"] == {"num_predict": 50}
    assert server.bodies[0]["truncate"] is False


def test_a_lowered_cap_takes_the_budget_for_thinking_with_it():
    model, requests, _ = model_at("anthropic", "claude-sonnet-4-5", max_tokens=4000)
    relay(model, "messages", max_tokens=32000, thinking={"type": "enabled", "budget_tokens": 31999})
    assert bodies(requests)[0]["thinking"]["budget_tokens"] == 2000


@pytest.mark.parametrize(
    ("asked", "cap", "repairs"), [(9000, 4096, ["setting"]), (4096, 4096, []), (None, None, [])]
)
def test_a_cap_never_passes_the_models(asked, cap, repairs):
    body, reported = sent("vllm", "m", max_tokens=asked, profile={"max_output_tokens": 4096})
    assert body.get("max_tokens") == cap
    assert reported == repairs


@pytest.mark.parametrize(
    "complaint",
    [
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "max_tokens: 30000 > 8192, which is the maximum allowed for claude-3-5-sonnet-20241022",
    ],
)
def test_a_cap_that_the_server_names_is_remembered(complaint):
    model, requests, _ = model_at("vllm", "m", refusal(complaint), HI, max_tokens=30000)
    model.invoke("Go")
    model.invoke("Go")
    assert [body["max_tokens"] for body in bodies(requests)] == [30000, 8192, 8192]


def test_only_responses_has_a_least_cap():
    assert sent("openai", "gpt-5.6", max_tokens=3)[0]["max_output_tokens"] == 16
    assert sent("openai", "gpt-4o", max_tokens=3)[0]["max_completion_tokens"] == 3


@pytest.mark.parametrize(
    ("provider", "model", "takes_both"),
    [
        ("anthropic", "claude-haiku-4-5-20251001", False),
        ("anthropic", "claude-opus-4-1", False),
        ("openrouter", "anthropic/claude-sonnet-4.6", False),
        ("anthropic", "claude-sonnet-4-20250514", True),
        ("anthropic", "claude-3-5-haiku", True),
        ("vllm", "qwen3", True),
    ],
)
def test_of_samplers_that_exclude_each_other_the_temperature_is_sent(provider, model, takes_both):
    body, repairs = sent(provider, model, temperature=0.2, top_p=0.5)
    assert body["temperature"] == 0.2
    assert ("top_p" in body) == takes_both
    assert repairs == ["setting"] * (not takes_both)


def test_a_provider_that_takes_only_strings_gets_them_in_every_role():
    parts = [
        {"type": "text", "text": "A"},
        {"type": "text", "text": "B", "cache_control": {"type": "ephemeral"}},
    ]
    history = [SystemMessage(parts), HumanMessage(parts), AIMessage(parts), HumanMessage("Go")]
    body, repairs = sent("deepseek", "deepseek-chat", history)
    assert [turn["content"] for turn in body["messages"]] == ["A\nB", "A\nB", "AB", "Go"]
    assert set(repairs) == {"content"}
    assert sent("openai", "gpt-4o", history)[0]["messages"][1]["content"] == parts


@pytest.mark.parametrize(
    ("provider", "model", "history", "roles"),
    [
        ("vllm", "Qwen/Qwen3.6-27B", TRIMMED, "system user assistant tool"),
        ("dashscope", "qwen3.5-plus", TRIMMED[:1], "system user"),
        ("vllm", "Qwen/Qwen3.6-27B", [*TRIMMED, "Go"], "system assistant tool user"),
        ("vllm", "gemma-3-4b", [AIMessage("Hello."), "Go"], "user assistant user"),
        ("vllm", "llama-3.1", TRIMMED, "system assistant tool"),
        ("anthropic", "claude-sonnet-4-6", ["Go", AIMessage("So")], "user assistant user"),
        ("anthropic", "claude-sonnet-4-5", ["Go", AIMessage("So")], "user assistant"),
        ("vllm", "m", ["Go", SystemMessage("Be brief.")], "system user"),
        ("vllm", "m", ["Go", AIMessage("So"), SystemMessage("Be brief."), "Go"], "user assistant user user"),
        (
            "anthropic",
            "claude-opus-5",
            ["Go", AIMessage("So"), "Go", SystemMessage("Be brief.")],
            "user assistant user system",
        ),
        (
            "anthropic",
            "claude-opus-5",
            ["Go", AIMessage("So"), SystemMessage("Be brief."), "Go"],
            "user assistant user",
        ),
    ],
)
def test_a_history_gets_the_turns_that_the_model_needs(provider, model, history, roles):
    assert [turn["role"] for turn in sent(provider, model, history)[0]["messages"]] == roles.split()


def test_illegal_argument_names_go_out_legal_and_come_back_real():
    inner = {"type": "object", "properties": {"$top": {"type": "integer"}}, "required": ["$top"]}
    tool = schema("find", ["a<"], **{"a<": "integer", "a>": inner, "plain": "string"})
    declared = sent("anthropic", "claude-opus-5", tools=[tool])[0]["tools"][0]["input_schema"]
    less, more, plain = declared["properties"]
    [top] = declared["properties"][more]["required"]
    assert all(re.fullmatch(r"[\w.-]+", name) for name in (less, more, top))
    assert declared["required"] == [less]
    assert plain == "plain"

    written = {less: 1, more: {top: 2}}
    model, requests, _ = model_at(
        "anthropic", "claude-opus-5", stream("messages", [("call", "c1", "find", json.dumps(written))])
    )
    reply = model.bind_tools([tool]).invoke("Go")
    assert made(reply) == [("find", {"a<": 1, "a>": {"$top": 2}})]
    model.bind_tools([tool]).invoke(["Go", reply, ToolMessage("ok", tool_call_id="c1")])
    assert bodies(requests)[1]["messages"][1]["content"][0]["input"] == written
    assert sent("openai", "gpt-4o", tools=[tool])[0]["tools"] == [tool]


@pytest.mark.parametrize(
    ("given", "keys"),
    [
        ({"type": "string", "properties": {"a": {}}, "required": ["a"]}, {"type", "description"}),
        ({"properties": {"a": {"type": "string"}}}, {"type", "properties"}),
        ({"type": "object", "required": ["a"]}, {"type", "description"}),
        ({"type": ["object", "null"], "properties": {"a": {"type": "string"}}}, {"anyOf"}),
    ],
)
def test_gemini_gets_properties_and_required_only_where_it_takes_them(given, keys):
    body, _ = sent("gemini", "gemini-2.5-flash", tools=[schema("f", x=given)])
    assert body["tools"][0]["function"]["parameters"]["properties"]["x"].keys() == keys


@pytest.mark.parametrize(
    ("model", "choice"),
    [("claude-opus-5", {"type": "any"}), ("claude-sonnet-4-5", None), ("claude-fable-5-1", None)],
)
def test_adaptive_thinking_keeps_a_forced_choice(model, choice):
    chat, requests, _ = model_at("anthropic", model, call_reply("rooms", {}), thinking=True)
    chat.bind_tools(TOOLS, tool_choice="any").invoke("Go")
    assert bodies(requests)[0].get("tool_choice") == choice


@pytest.mark.parametrize(("provider", "is_sent"), [("sglang", False), ("openai", True)])
def test_a_schema_waits_where_it_would_shut_out_the_tools(provider, is_sent):
    model, requests, _ = model_at(provider, "m", call_reply("rooms", {}))
    assert made(model.bind_tools(TOOLS, response_format=AS_COUNT).invoke("Go")) == [("rooms", {})]
    assert [("response_format" in body) for body in bodies(requests)] == [is_sent]


@pytest.mark.parametrize(("first", "tries"), [("There are 3.", 2), ('{"n": "many"}', 2), ('{"n": 3}', 1)])
def test_the_answer_then_gets_the_schema_unless_it_fits(first, tries):
    model, requests, _ = model_at("vllm", "m", text_reply(first), text_reply('{"n": 3}'), reask=0)
    chunks = model.bind_tools(TOOLS, response_format=AS_COUNT).stream("Go")
    assert "".join(chunk.text for chunk in chunks) == '{"n": 3}'
    assert [body.get("response_format") for body in bodies(requests)] == [None, AS_COUNT][:tries]


def test_a_provider_with_only_a_json_mode_gets_the_schema_in_the_prompt():
    model, requests, _ = model_at("deepseek", "deepseek-chat", text_reply('{"n": 3}'))
    assert model.with_structured_output(COUNT, method="json_schema").invoke("Go") == {"n": 3}
    [body] = bodies(requests)
    assert body["response_format"] == {"type": "json_object"}
    assert ('"required": ["n"]' in body["messages"][0]["content"]) is True


@pytest.mark.parametrize(("reasoning", "text"), [('{"n": 3}', '{"n": 3}'), ('So {"n": 3}', "")])
def test_only_pure_json_is_taken_from_lm_studios_reasoning(reasoning, text):
    model, _, _ = model_at("lmstudio", "m", [delta("stop", reasoning_content=reasoning)], reask=0)
    assert "".join(chunk.text for chunk in model.stream("Go", response_format=AS_COUNT)) == text


@pytest.mark.parametrize(("settings", "key"), [({}, "input"), ({"api": "chat"}, "messages")])
def test_openais_own_tools_go_to_responses_unless_the_protocol_is_named(settings, key):
    assert key in sent("openai", "gpt-4.1", tools=[{"type": "web_search_preview"}], **settings)[0]
    assert "messages" in sent("openai", "gpt-4.1", tools=TOOLS, **settings)[0]


@pytest.mark.parametrize("provider", ["vllm", "gemini", "ollama"])
def test_a_schema_that_is_changed_in_place_goes_out_as_it_is_now(provider):
    city = {"type": "string", "enum": ["Oslo"]}
    parameters = {"type": "object", "properties": {"city": city}, "$comment": "cities", "title": "Go"}
    model, requests, _ = model_at(provider, "m", HI, HI, api="chat")
    bound = model.bind_tools([{"name": "travel.go", "parameters": parameters}])
    bound.invoke("Go")
    city["enum"].append("Rome")
    bound.invoke("Go")
    sent = [
        body["tools"][0]["function"]["parameters"]["properties"]["city"]["enum"] for body in bodies(requests)
    ]
    assert sent == [["Oslo"], ["Oslo", "Rome"]]
