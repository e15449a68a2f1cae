"""A second try is held to a valid call, in the way that its server enforces. A first one never is."""

import json

import jsonschema
import pytest

from tests.support.agents import booking_tool, tool_loop
from tests.support.ollama import Ollama, call, line
from tests.support.protocols import bodies, refusal
from tests.support.streams import TOOLS, call_reply, made, mock_model, text_reply
from toolwire import create_agent

WRONG = call_reply("book", '{"room": "a", "room": "b"}')
MISFIT, LACKING = call_reply("book", {"room": ["a", "b"]}), call_reply("book", {"nights": 2})
RIGHT, BOOKED = call_reply("book", {"room": "a"}), [("book", {"room": "a"})]
AS_JSON = json.dumps({"name": "book", "arguments": {"room": "a"}})


def constraints(requests):
    def of(body):
        found = {
            "choice": body.get("tool_choice"),
            "strict": any(tool.get("function", tool).get("strict") for tool in body.get("tools", ())),
            "schema": body.get("response_format"),
        }
        return "+".join(name for name in found if found[name])

    return [of(body) for body in bodies(requests) if "messages" in body]


def asked(*replies, **settings):
    requests = []
    reply = mock_model(*replies, requests=requests, api_key="k", **settings).bind_tools(TOOLS).invoke("Go")
    return reply, constraints(requests)


@pytest.mark.parametrize(
    ("settings", "constraint"),
    [
        ({"provider": "vllm"}, "choice+strict"),
        ({"provider": "sglang"}, "choice+strict"),
        ({"provider": "llamacpp"}, "choice"),
        ({"provider": "openai"}, "choice+strict"),
        ({"provider": "lmstudio"}, "schema"),
        ({"provider": "vllm", "format": "hermes"}, "schema"),
        ({"provider": "deepseek"}, ""),
        ({"provider": "deepseek", "thinking": False}, "choice"),
    ],
)
def test_each_server_gets_what_it_enforces(settings, constraint):
    settings = {**settings, "api": "chat"}
    replies = [text_reply("{}")] * (settings["provider"] == "llamacpp")  # Its /props.
    reply, sent = asked(*replies, WRONG, RIGHT, **settings)
    assert made(reply) == BOOKED
    assert sent == ["", constraint]


def test_strict_goes_to_a_hosted_provider_only_for_schemas_that_it_takes():
    requests = []
    mock_model(WRONG, RIGHT, requests=requests, provider="openai", api_key="k").bind_tools(TOOLS).invoke("Go")
    tools = [tool["function"] for tool in bodies(requests)[1]["tools"]]
    assert [tool["name"] for tool in tools if tool.get("strict")] == ["cancel", "rooms"]


@pytest.mark.parametrize("build", [create_agent, tool_loop])
@pytest.mark.parametrize("reask", [0, 2])
def test_only_the_try_after_the_invalid_call_is_constrained_whoever_asks(build, reask):
    requests = []
    model = mock_model(WRONG, RIGHT, text_reply("Done."), requests=requests, provider="vllm", reask=reask)
    build(model, [booking_tool([])]).invoke({"messages": ["Go"]})
    assert constraints(requests) == ["", "choice+strict", ""]


@pytest.mark.parametrize(
    "first",
    [MISFIT, LACKING, call_reply("fly", {})],
    ids=["a wrong value", "lacks a value", "wants another tool"],
)
@pytest.mark.parametrize(("provider", "constraint"), [("vllm", "strict"), ("groq", "")])
def test_a_model_is_not_forced_to_make_something_up(first, provider, constraint):
    reply, sent = asked(first, text_reply("Which room?"), provider=provider)
    assert reply.text == "Which room?"
    assert sent == ["", constraint]


def test_a_tools_own_error_brings_no_constraint():
    requests = []
    failed = {"role": "tool", "tool_call_id": "c1", "content": "No such room.", "status": "error"}
    model = mock_model(RIGHT, text_reply("Sorry."), requests=requests, provider="vllm").bind_tools(TOOLS)
    model.invoke(["Go", model.invoke("Go"), failed])
    assert constraints(requests) == ["", ""]


def on_ollama(first, second, **bound):
    server = Ollama([first, line("stop")], [line(content=second), line("stop")])
    chunks = list(server.model(provider="ollama").bind_tools(TOOLS, **bound).stream("Go"))
    return sum(chunks[1:], chunks[0]), server.bodies


def test_ollama_writes_the_call_as_json_that_no_listener_sees():
    reply, (first, second) = on_ollama(call("book", {"room": [1, 2]}), AS_JSON)
    assert made(reply) == BOOKED
    assert reply.text == ""
    assert "format" not in first
    required = [option["required"] for option in second["format"]["anyOf"]]
    assert required == [*[["name", "arguments"]] * len(TOOLS), ["answer"]]
    assert second["tools"] == first["tools"]


def test_ollama_may_ask_for_a_missing_value():
    reply, (_, second) = on_ollama(call("book", {"nights": 1}), '{"answer": "Which room?"}')
    assert reply.text == "Which room?"
    assert second["format"]["anyOf"][-1]["required"] == ["answer"]


def test_an_ignored_choice_is_then_enforced():
    reply, (first, second) = on_ollama(line(content="No."), AS_JSON, tool_choice="book")
    assert made(reply) == BOOKED
    assert "format" not in first
    assert second["format"]["properties"]["name"] == {"enum": ["book"]}


def test_no_cut_of_the_json_runs_or_is_an_answer():
    for end in range(1, len(AS_JSON)):
        model = mock_model(text_reply(AS_JSON[:end]), provider="lmstudio", reask=0).bind_tools(TOOLS)
        reply = model.invoke(["Go", mock_model(WRONG, reask=0).bind_tools(TOOLS).invoke("Go")])
        assert reply.tool_calls == []
        assert reply.text == ""


@pytest.mark.parametrize(
    "second", [WRONG, refusal("Unknown field."), refusal("tool_choice is not supported")]
)
def test_an_unknown_server_is_tried_once_and_remembered(second):
    requests = []
    model = mock_model(WRONG, second, text_reply(AS_JSON), WRONG, text_reply(AS_JSON), requests=requests)
    for _ in range(2):
        assert made(model.bind_tools(TOOLS).invoke("Go")) == BOOKED
    assert constraints(requests) == ["", "choice+strict", "schema", "", "schema"]


def test_an_unknown_server_that_ignored_a_named_choice_gets_only_that_tool():
    requests = []
    mock_model(text_reply("No."), RIGHT, requests=requests).bind_tools(TOOLS, tool_choice="book").invoke("Go")
    assert [tool["function"]["name"] for tool in bodies(requests)[1]["tools"]] == ["book"]
    assert bodies(requests)[1]["tool_choice"] == "required"


def test_a_refused_constraint_costs_only_the_constraint():
    reply, sent = asked(WRONG, refusal("invalid JSON schema in format", 500), RIGHT, provider="lmstudio")
    assert made(reply) == BOOKED
    assert sent == ["", "schema", ""]


@pytest.mark.parametrize("provider", ["vllm", "lmstudio"])
@pytest.mark.parametrize(
    ("parameters", "args"),
    [
        ({"type": "object"}, {"a": 1}),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, {"a": 1, "b": 2}),
        ({"properties": {"a": {"type": "string", "nullable": True}}}, {"a": None}),
        ({"properties": {"a": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}}, {"a": 1}),
        ({"properties": {"a": {}}, "required": ["b"]}, {"b": 1}),
        ({"properties": {"a": {}}, "patternProperties": {"^x-": {}}}, {"x-a": 1}),
    ],
)
def test_the_schema_of_a_second_try_allows_every_valid_call(provider, parameters, args):
    requests = []
    model = mock_model(call_reply("f", '{"a": '), call_reply("f", args), requests=requests, provider=provider)
    assert made(model.bind_tools([{"name": "f", "parameters": parameters}]).invoke("Go")) == [("f", args)]
    second = bodies(requests)[1]
    if provider == "vllm":
        jsonschema.validate(args, second["tools"][0]["function"]["parameters"])
    else:
        jsonschema.validate(
            {"name": "f", "arguments": args}, second["response_format"]["json_schema"]["schema"]
        )
