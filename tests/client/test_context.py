"""No prompt is truncated in silence, and Ollama seldom has to reload its model."""

import httpx2
import pytest
from langchain_core.exceptions import ContextOverflowError

from tests.support.ollama import URL, Ollama, line
from tests.support.streams import mock_model, text_reply
from toolwire import ChatToolwire
from toolwire.testing import record, replay

WAYS = {"provider": {"provider": "ollama"}, "api": {"api": "ollama"}, "plain address": {}}
each_way = pytest.mark.parametrize("settings", WAYS.values(), ids=WAYS)


def words(count, word="apple"):
    return f"{word} " * count


@each_way
@pytest.mark.parametrize("word", ["apple", "a"], ids=["as guessed", "denser than guessed"])
@pytest.mark.parametrize("count", [10, 4000, 7000, 30000])
async def test_a_prompt_is_read_whole(settings, count, word):
    assert Ollama().model(**settings).invoke(words(count, word)).text == str(count)
    assert (await Ollama().model(**settings).ainvoke(words(count, word))).text == str(count)


@each_way
def test_a_stream_shows_nothing_of_a_truncated_try(settings):
    assert "".join(chunk.text for chunk in Ollama().model(**settings).stream(words(7000))) == "7000"


@each_way
def test_past_the_models_length_is_an_error(settings):
    server = Ollama(length=12000)
    with pytest.raises(ContextOverflowError):
        server.model(**settings).invoke(words(12001))
    assert server.bodies[-1]["options"]["num_ctx"] == 12000


def test_an_old_release_that_truncates_anyway_is_found_out():
    server = Ollama(length=8192)
    server.obeys_truncate = False
    with pytest.raises(ContextOverflowError, match="read only 8,192"):
        server.model(provider="ollama").invoke(words(12000))


def test_a_growing_conversation_reloads_the_model_twice_at_most():
    server = Ollama()
    model = server.model(provider="ollama")
    for turn in range(1, 21):
        model.invoke(words(350 * turn))
    model.invoke("A short one.")
    assert server.loads == [4096, 8192, 16384]


def test_a_larger_context_that_is_loaded_stays():
    server = Ollama(loaded=20000)
    server.model(provider="ollama").invoke("Hi")
    assert server.loads == [20000]


@pytest.mark.parametrize(
    ("modelfile", "extra_body"),
    [(5000, None), (None, {"options": {"num_ctx": 5000}}), (9000, {"num_ctx": 5000})],
)
def test_a_size_that_is_set_wins(modelfile, extra_body):
    server = Ollama(modelfile=modelfile)
    model = server.model(provider="ollama", extra_body=extra_body, max_tokens=9000)
    assert model.invoke(words(4500)).text == "4500"
    with pytest.raises(ContextOverflowError, match="num_ctx, which is set to 5,000"):
        model.invoke(words(5001))
    assert server.loads == [5000]


def test_a_high_cap_is_not_reserved_whole():
    server = Ollama(loaded=4096)
    model = server.model(provider="ollama", max_tokens=32000)
    assert [model.invoke("Hi").text for _ in range(2)] == ["1", "1"]
    assert max(server.loads) == 8192


@pytest.mark.parametrize("loaded", [None, 2048])
def test_a_larger_default_is_never_lowered(loaded):
    server = Ollama(loaded=loaded, length=262144)
    server.default = 64000
    model = server.model(provider="ollama")
    for count in (9000, 10, 30000):
        assert "".join(chunk.text for chunk in model.stream(words(count))) == str(count)
    assert [body["options"] for body in server.bodies] == [{}] * 3
    model.invoke(words(70000))
    assert server.loads[-2:] == [64000, 128000]


def test_a_size_that_did_not_load_spoils_no_later_request():
    server = Ollama(length=262144)
    server.memory = 16384
    model = server.model(provider="ollama")
    with pytest.raises(ContextOverflowError, match=r"could not load.*num_ctx"):
        model.invoke(words(30000))
    assert model.invoke("Hi").text == "1"
    assert model.invoke(words(15000)).text == "15000"  # Its estimate is above what loads.


def test_a_streamed_reply_that_filled_the_context_has_room_the_next_time():
    model = Ollama(reply_tokens=5000).model(provider="ollama")
    with pytest.raises(ContextOverflowError, match="num_ctx"):
        list(model.stream("Hi"))
    assert list(model.stream("Hi"))


def test_ollamas_mark_counts_only_for_the_model_that_had_it():
    server = Ollama()
    model = server.model()
    model.invoke("Hi")
    model.invoke("Hi", model="other")
    assert server.paths == ["/v1/chat/completions"] * 2


@pytest.mark.parametrize(
    ("host", "url"),
    [
        (":1", "http://127.0.0.1:1"),
        ("[::1]", "http://[::1]:11434"),
        ("::1", "http://[::1]:11434"),
        (' "box.test" ', "http://box.test:11434"),
        ("box.test/ollama", "http://box.test:11434/ollama"),
        ("https://box.test", "https://box.test"),
    ],
)
def test_ollama_host_is_read_as_ollama_reads_it(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    requests = []
    mock_model(*[text_reply("Hi")] * 4, provider="ollama", requests=requests).invoke("Hi")
    assert f"{url}/api/chat" in [str(request.url) for request in requests]


def test_a_reply_that_fills_the_context_is_asked_for_again_in_a_larger_one():
    reply = Ollama(reply_tokens=6000).model(provider="ollama").invoke("Hi")
    assert reply.response_metadata["finish_reason"] == "stop"


def test_a_reply_that_fills_the_largest_context_is_an_error():
    with pytest.raises(ContextOverflowError, match="filled the context of 8,192"):
        Ollama(reply_tokens=9000, length=8192).model(provider="ollama").invoke("Hi")


def test_an_endless_reply_does_not_take_the_largest_context():
    server = Ollama(reply_tokens=10**7, length=2**20)
    with pytest.raises(ContextOverflowError):
        server.model(provider="ollama").invoke("Hi")
    assert server.loads[-1] == 65536


def test_a_reply_that_meets_its_own_cap_stands():
    reply = Ollama(reply_tokens=99).model(provider="ollama", max_tokens=9).invoke("Hi")
    assert reply.response_metadata["finish_reason"] == "length"


def test_a_first_reply_that_surely_fitted_is_kept_and_later_requests_use_the_own_protocol():
    server = Ollama()
    model = server.model()
    model.invoke("Hi")
    model.invoke("Hi")
    assert server.paths == ["/v1/chat/completions", "/api/show", "/api/ps", "/api/chat", "/api/ps"]


def test_another_server_gets_no_extra_request():
    requests = []
    mock_model(text_reply("Hi"), requests=requests).invoke(words(7000))
    assert [request.url.path for request in requests] == ["/v1/chat/completions"]


def test_a_server_that_names_itself_gets_no_key_from_the_environment(monkeypatch):
    monkeypatch.setenv("OLLAMA_API_KEY", "secret-of-the-cloud")
    server, headers = Ollama(), []

    def answer(request):
        headers.append(request.headers.get("authorization"))
        return server.answer(request)

    client = httpx2.Client(transport=httpx2.MockTransport(answer))
    ChatToolwire(model="m", base_url=URL, http_client=client).invoke(words(7000))
    assert set(headers) == {None}


@pytest.mark.parametrize("settings", [{}, {"provider": "ollama"}, {"api": "chat"}])
@pytest.mark.parametrize("word", ["apple", "7", "苹果很好"])
def test_on_v1_alone_a_cut_prompt_is_an_error_and_a_whole_one_is_not(settings, word):
    model = Ollama(only_v1=True).model(**settings)
    assert model.invoke(words(4000, word)).text == "4000"
    with pytest.raises(ContextOverflowError, match="read only 4,046 tokens"):
        model.invoke(words(5000, word))


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/api", "/api/chat"])
@pytest.mark.parametrize("only_v1", [False, True])
def test_any_spelling_of_the_address_works(path, only_v1):
    server = Ollama(only_v1=only_v1 and path != "/api/chat")
    assert server.model(provider="ollama", base_url=f"http://models.test{path}").invoke("Hi").text == "1"


def test_a_recording_of_the_change_of_protocol_replays(tmp_path):
    client = record(tmp_path / "r.jsonl", transport=httpx2.MockTransport(Ollama().answer))
    ChatToolwire(model="m", base_url=URL, http_client=client).invoke(words(7000))
    assert replay(tmp_path / "r.jsonl").invoke(words(7000)).text == "7000"


@pytest.mark.parametrize(
    ("question", "first"),
    [
        ("Write a lot.", line("length", read=96, written=4000, content="The start of")),
        ("A long prompt. " * 4000, line("stop", read=5, content="An answer to half of it.")),
    ],
    ids=["the reply filled the context", "the prompt was truncated"],
)
def test_an_answer_that_is_asked_for_again_in_a_larger_context_comes_once(question, first):
    replies = [first, line("stop", read=20_000, content="The whole answer.")]

    def answer(request):
        if request.url.path != "/api/chat":
            return httpx2.Response(200, json={})
        return httpx2.Response(200, headers={"content-type": "application/x-ndjson"}, json=replies.pop(0))

    client = httpx2.Client(transport=httpx2.MockTransport(answer))
    model = ChatToolwire(model="m", provider="ollama", base_url="http://127.0.0.1:9", http_client=client)
    assert model.invoke(question).text == "The whole answer."
