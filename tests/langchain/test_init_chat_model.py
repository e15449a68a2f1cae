"""An app that is built on LangChain's `init_chat_model` changes one import."""

import inspect

import pytest
from langchain.chat_models import init_chat_model as langchain_init
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import AzureChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from tests.support.agents import booking_tool
from tests.support.server import json_answer
from tests.support.streams import call_reply, text_reply
from toolwire import ChatToolwire, UsageError, create_agent, init_chat_model


@pytest.fixture
def server(server):
    server.respond = lambda body: text_reply(body["model"])
    return server


def test_the_signature_is_langchains():
    def shape(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert shape(init_chat_model) == shape(langchain_init)


@pytest.mark.parametrize(
    ("name", "given", "provider", "model"),
    [
        ("ollama:qwen3:8b", None, "ollama", "qwen3:8b"),
        ("qwen3:8b", "ollama", "ollama", "qwen3:8b"),
        ("mistralai:mistral-large", None, "mistral", "mistral-large"),
        ("gemma-3-27b-it", "google-genai", "gemini", "gemma-3-27b-it"),
        ("gpt-oss-20b", None, "openai", "gpt-oss-20b"),
        ("ollama:gpt-4", None, "ollama", "gpt-4"),
        ("azure:gpt-5", None, "azure", "gpt-5"),
        ("openrouter:qwen/qwen3:free", None, "openrouter", "qwen/qwen3:free"),
    ],
)
def test_a_provider_that_toolwire_speaks_gets_its_model(name, given, provider, model):
    built = init_chat_model(
        name, model_provider=given, base_url="https://a.test" if "azure" in name else None
    )
    assert type(built) is ChatToolwire
    assert built.provider == provider
    assert built.model == model


@pytest.mark.parametrize(
    "name", ["gpt-4o", "openai:o3", "claude-sonnet-4-5", "google_genai:gemini-2.5-flash"]
)
def test_a_closed_model_gets_langchains_model(name):
    assert type(init_chat_model(name, api_key="k")) is type(langchain_init(name, api_key="k"))


@pytest.mark.parametrize(
    ("variable", "value", "settings", "is_langchains"),
    [
        ("OPENAI_PROXY", "http://proxy.test", {}, True),
        ("OPENAI_PROXY", "http://proxy.test", {"base_url": "http://models.test/v1"}, True),
        ("LANGSMITH_GATEWAY", "http://gateway.test", {}, True),
        ("LANGSMITH_GATEWAY", "false", {}, False),
        ("LANGSMITH_GATEWAY", "true", {"base_url": "http://models.test/v1"}, False),
        ("GROQ_PROXY", "http://proxy.test", {}, False),
    ],
)
def test_no_request_goes_past_a_configured_route(monkeypatch, variable, value, settings, is_langchains):
    monkeypatch.setenv(variable, value)
    built = init_chat_model("openai:Qwen/Qwen3-8B", api_key="k", **settings)
    assert (type(built) is not ChatToolwire) == is_langchains


@pytest.mark.parametrize(("provider", "variable"), [("openai", "OPENAI"), ("groq", "GROQ")])
def test_a_named_provider_goes_to_its_configured_address(server, monkeypatch, provider, variable):
    monkeypatch.setenv(f"{variable}_BASE_URL", server.url)
    monkeypatch.setenv(f"{variable}_API_KEY", "the-key")
    model = ChatToolwire(model="m", provider=provider)
    assert server.url in repr(model)
    assert model.invoke("Hi").text == "m"
    assert server.headers[0]["authorization"] == "Bearer the-key"


def test_another_provider_gets_langchains_model():
    settings = {"azure_endpoint": "https://a.test", "api_version": "1", "api_key": "k"}
    assert type(init_chat_model("azure_openai:gpt-4o", **settings)) is AzureChatOpenAI


@pytest.mark.parametrize(
    ("name", "settings", "fields"),
    [
        (
            "openai:m",
            {"max_completion_tokens": 9, "request_timeout": 3, "stream_usage": True},
            {"max_tokens": 9, "timeout": 3},
        ),
        (
            "openai:m",
            {"model_kwargs": {"a": 1}, "use_responses_api": True},
            {"extra_body": {"a": 1}, "api": "responses"},
        ),
        (
            "ollama:m",
            {"num_ctx": 9000, "reasoning": False},
            {"extra_body": {"num_ctx": 9000}, "thinking": False},
        ),
        (
            "anthropic:m",
            {"thinking": {"type": "adaptive"}},
            {"extra_body": {"thinking": {"type": "adaptive"}}},
        ),
    ],
)
def test_the_integrations_names_for_settings_are_read(name, settings, fields):
    model = init_chat_model(name, **settings)
    assert {name: getattr(model, name) for name in fields} == fields


def test_an_unknown_setting_is_named():
    with pytest.raises(UsageError, match="tiktoken_model_name"):
        init_chat_model("openai:m", tiktoken_model_name="x")


@pytest.mark.parametrize(
    ("provider", "variable", "value", "address"),
    [
        ("ollama", "OLLAMA_HOST", "box", "http://box:11434"),
        ("anthropic", "ANTHROPIC_BASE_URL", "https://proxy.test", "https://proxy.test"),
        ("groq", "GROQ_API_BASE", "https://proxy.test/", "https://proxy.test/openai/v1"),
    ],
)
def test_an_address_from_the_environment_holds(monkeypatch, provider, variable, value, address):
    monkeypatch.setenv(variable, value)
    assert init_chat_model(f"{provider}:m").base_url == address


def test_openais_key_goes_with_its_variables_address_and_to_no_other(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "the-key")
    init_chat_model("openai:m", base_url=server.url).invoke("Hi")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    init_chat_model("openai:m").invoke("Hi")
    assert [headers["authorization"] for headers in server.headers] == [None, "Bearer the-key"]


async def test_each_roles_model_cap_and_key_take_effect(server):
    shared = init_chat_model(configurable_fields=("model", "max_tokens", "api_key"), base_url=server.url)
    writer = shared.with_config({"model": "vllm:big", "max_tokens": 900, "api_key": "one", "tags": ["a"]})
    critic = shared.with_retry().with_config(
        configurable={"model": "vllm:small", "max_tokens": 9, "api_key": "two"}
    )
    assert writer.invoke("Hi").text == "big"
    assert "".join([chunk.text async for chunk in critic.astream("Hi")]) == "small"
    assert [body["max_tokens"] for body in server.bodies] == [900, 9]
    assert [headers["authorization"] for headers in server.headers] == ["Bearer one", "Bearer two"]


def test_a_key_stays_out_of_traces_and_of_the_repr(server):
    seen = []

    class Listener(BaseCallbackHandler):
        def on_chat_model_start(self, *args, **kwargs):
            seen.append(repr([args, kwargs]))

    model = init_chat_model("vllm:m", configurable_fields=["api_key"], base_url=server.url)
    model = model.with_config({"api_key": "top-secret", "callbacks": [Listener()]})
    model.invoke("Hi")
    assert "top-secret" not in seen[0] + repr(model)


def test_only_the_listed_fields_with_the_prefix_are_read(server):
    model = init_chat_model("vllm:m", configurable_fields=["model"], config_prefix="w", base_url=server.url)
    config = {"configurable": {"w_model": "vllm:a", "model": "vllm:b", "w_base_url": "http://no.test"}}
    assert [reply.text for reply in model.batch(["Hi", "Hi"], [config, {}])] == ["a", "m"]


def test_it_runs_in_an_agent_whose_config_holds_other_things(server):
    ran, replies = [], [call_reply("book", {"room": "a"})]
    server.respond = lambda body: replies.pop() if replies else text_reply(body["model"])
    model = init_chat_model("vllm:m", configurable_fields="any", base_url=server.url)
    agent = create_agent(model, [booking_tool(ran)], checkpointer=InMemorySaver())
    state = agent.invoke({"messages": ["Go"]}, {"configurable": {"thread_id": "1", "model": "vllm:other"}})
    assert ran == [("a", 1)]
    assert state["messages"][-1].text == "other"


def test_structured_output_is_set_before_the_model_is_known(server):
    class Room(BaseModel):
        """A room."""

        name: str

    server.respond = lambda body: text_reply('{"name": "a"}')
    chain = init_chat_model(base_url=server.url).with_structured_output(Room)
    assert chain.invoke("Hi", {"configurable": {"model": "vllm:m"}}) == Room(name="a")
    with pytest.raises(UsageError, match="Name the model"):
        chain.invoke("Hi")


def test_an_overflow_has_the_fields_that_apps_read_on_openais_errors(server):
    error = {"message": "Too long.", "type": "invalid_request_error", "code": "context_length_exceeded"}
    server.respond = lambda body: json_answer({"error": error}, 400)
    with pytest.raises(ContextOverflowError) as raised:
        init_chat_model("openai:m", base_url=server.url).invoke("Hi")
    assert raised.value.type == "invalid_request_error"
    assert raised.value.code == "context_length_exceeded"
