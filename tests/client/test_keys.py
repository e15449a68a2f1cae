import logging
import traceback

import openai
import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ModelAuthenticationError, ModelError
from langchain_core.load import dumps

from tests.support.server import Answer, json_answer
from tests.support.streams import mock_model, text_reply
from toolwire import ChatToolwire, UsageError
from toolwire.testing import record, replay

KEY = "sk-very-secret-0123456789"


def headers_sent(**settings):
    requests = []
    mock_model(text_reply("Hi"), requests=requests, **settings).invoke("Go")
    return requests[0].headers


@pytest.fixture
def openai_account(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nauthorization: Bearer {KEY}")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"api_key": "own"},
        {"provider": "deepseek", "api_key": "own"},
        {"provider": "vllm"},
        {"provider": "openai", "base_url": "https://other.test/v1"},
        {"base_url": "https://api.openai.com.other.test/v1"},
        {"base_url": "http://api.openai.com/v1"},
    ],
)
def test_nothing_of_openais_goes_to_another_address(openai_account, settings):
    headers = headers_sent(**settings)
    assert KEY not in str(headers.raw)
    assert headers.get("authorization") == ("Bearer own" if "api_key" in settings else None)


def test_each_provider_gets_its_own_key(openai_account, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "deep")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "blue")
    assert headers_sent(provider="openai")["openai-organization"] == KEY
    assert headers_sent(provider="openai")["authorization"] == f"Bearer {KEY}"
    assert headers_sent(base_url="https://api.deepseek.com")["authorization"] == "Bearer deep"
    assert headers_sent(base_url="https://x.openai.azure.com/openai/v1")["api-key"] == "blue"


def test_a_missing_or_mangled_key_says_what_to_do(openai_account):
    with pytest.raises(
        ModelAuthenticationError, match=r"^No key for deepseek: set DEEPSEEK_API_KEY, or pass api_key=\.$"
    ):
        headers_sent(provider="deepseek")
    with pytest.raises(ModelAuthenticationError, match="Copy it again") as raised:
        headers_sent(api_key=f"{KEY}\r\nX-Other: 1")
    assert KEY not in str(raised.value)


def test_a_redirect_is_reported_and_not_followed(server):
    server.replies = [Answer([], 307, headers={"location": f"{server.url}/moved"})]
    with pytest.raises(ModelError, match="redirects to"):
        ChatToolwire(model="m", base_url=server.url, max_retries=0).invoke("Go")
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    "settings",
    [
        lambda url: {"base_url": url, "api_key": KEY},
        lambda url: {"base_url": url, "default_headers": {"X-Api-Key": KEY}},
        lambda url: {"base_url": url.replace("//", f"//user:{KEY}@")},
    ],
)
def test_a_key_shows_nowhere(server, caplog, settings):
    caplog.set_level(logging.DEBUG)
    shown = []

    class Tracer(BaseCallbackHandler):
        def on_chat_model_start(self, *args, **kwargs):
            shown.append((args, kwargs))

    model = ChatToolwire(model="m", max_retries=0, callbacks=[Tracer()], **settings(server.url))
    echo = {"error": {"message": f"Incorrect key {KEY}"}}
    server.replies = [text_reply("Hi"), json_answer(echo, 401), [echo], Answer([f"data: {KEY}\n\n".encode()])]
    shown += [repr(model), str(model), dumps(model), model.model_dump(), model.invoke("Go")]
    for _ in range(3):
        with pytest.raises(ModelError, match=r"\[key\]") as raised:
            model.invoke("Go")
        shown += traceback.format_exception(raised.value)
    assert KEY not in str(shown) + caplog.text


def test_a_misspelt_setting_is_named_without_its_value():
    with pytest.raises(ValueError, match="apikey") as raised:
        ChatToolwire(model="m", apikey=KEY)
    assert KEY not in str(raised.value)


def test_chat_openais_variable_for_the_address_is_obeyed(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_BASE", server.url)
    assert server.url in repr(ChatToolwire(model="m", api_key=KEY))


def test_a_key_in_the_body_is_in_no_repr_error_or_recording(server, tmp_path):
    server.respond = lambda body: json_answer({"error": f"bad {body['api_key']}"}, 401)
    client = record(tmp_path / "recorded")
    model = ChatToolwire(model="m", base_url=server.url, extra_body={"api_key": KEY}, http_client=client)
    with pytest.raises(ModelAuthenticationError) as refused:
        model.invoke("Go")
    assert KEY not in f"{model!r} {model.model_dump()} {refused.value} {(tmp_path / 'recorded').read_text()}"


def test_a_key_in_one_calls_headers_is_in_no_error(server):
    server.replies = [json_answer({"error": f"bad {KEY}"}, 401)]
    with pytest.raises(ModelAuthenticationError, match=r"bad \[key\]"):
        ChatToolwire(model="m", base_url=server.url).invoke("Go", extra_headers={"X-Api-Key": KEY})


def test_a_query_tells_endpoints_apart_but_for_its_secrets(server):
    shown = repr(ChatToolwire(model="m", base_url=f"{server.url}?deployment=a&key={KEY}"))
    assert ("deployment=a" in shown) is True
    assert (KEY in shown) is False


def test_an_address_beside_a_client_is_refused_rather_than_ignored(server):
    with pytest.raises(UsageError, match="to that client"):
        ChatToolwire(model="m", client=openai.OpenAI(base_url=server.url, api_key=KEY), base_url=server.url)


@pytest.mark.parametrize(
    "settings",
    [
        lambda url: {"base_url": url, "extra_body": {"gateway": {"api_key": KEY}}},
        lambda url: {"base_url": url, "extra_body": {"fallbacks": [{"password": KEY}]}},
        lambda url: {"base_url": url.replace("//", f"//user:{KEY}@")},
        lambda url: {"base_url": f"{url}?key={KEY}"},
    ],
)
def test_a_key_is_hidden_wherever_it_was_given(server, tmp_path, settings):
    server.replies = [json_answer({"error": f"bad {KEY}"}, 401)]
    model = ChatToolwire(model="m", http_client=record(tmp_path / "file"), **settings(server.url))
    with pytest.raises(ModelAuthenticationError, match=r"bad \[key\]") as refused:
        model.invoke("Go")
    assert KEY not in f"{model!r} {model.model_dump()} {refused.value} {(tmp_path / 'file').read_text()}"


@pytest.mark.parametrize("slash", ["\\/", "\\u002f", "%2F"])
def test_a_key_that_the_server_escapes_is_not_recorded(server, tmp_path, slash):
    server.replies = [Answer([f'{{"error": "bad abcdef{slash}123456"}}'.encode()], 401)]
    client = record(tmp_path / "file")
    with pytest.raises(ModelAuthenticationError):
        ChatToolwire(model="m", base_url=server.url, api_key="abcdef/123456", http_client=client).invoke("Go")
    assert "bad [key]" in (tmp_path / "file").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key": "lm-studio"},
        {"extra_body": {"prompt_cache_key": "lm-studio-chat", "author": "lm-studio-chat"}},
        {"default_headers": {"X-Design": "lm-studio-chat"}},
    ],
)
def test_words_that_are_no_secret_are_recorded_as_they_came(server, tmp_path, settings):
    server.replies = [text_reply("lm-studio-chat")]
    ChatToolwire(model="m", base_url=server.url, http_client=record(tmp_path / "file"), **settings).invoke(
        "Go"
    )
    assert replay(tmp_path / "file").invoke("Go").text == "lm-studio-chat"
