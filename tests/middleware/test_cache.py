import asyncio
import os
import threading
from datetime import timedelta
from uuid import uuid4

import anthropic
import httpx2
import openai
import pytest
from langchain.agents import create_agent as stock_agent
from langchain.agents.middleware import ModelRequest, dynamic_prompt
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.cache.memory import InMemoryCache
from langgraph.cache.redis import RedisCache
from langgraph.cache.sqlite import SqliteCache
from pydantic import BaseModel
from redis import Redis

from tests.hooks.support import HELLO, attached, broken_reply, echo, hand_built, texts
from tests.support.streams import text_reply
from toolwire import ChatToolwire, UsageError, create_agent
from toolwire.middleware import AnswerInvalidCalls, ResponseCache
from toolwire.middleware.cache import request_key
from toolwire.testing import ScriptedModel, call


class City(BaseModel):
    name: str


@pytest.fixture
def redis():
    with Redis.from_url(os.environ.get("TOOLWIRE_TEST_REDIS_URL") or pytest.skip("no Redis")) as client:
        yield client


@pytest.fixture(params=["memory", "sqlite", "redis"])
def cache(request, tmp_path):
    if request.param == "redis":
        return RedisCache(request.getfixturevalue("redis"), prefix=uuid4().hex)
    return SqliteCache(path=str(tmp_path / "cache.db")) if request.param == "sqlite" else InMemoryCache()


def test_a_hit_skips_the_model_and_has_fresh_ids(build, run, cache):
    done = AIMessage("done", usage_metadata={"input_tokens": 1, "output_tokens": 1, "total_tokens": 2})
    model = ScriptedModel([call("echo", text="x"), done])
    agent = build(model, [echo], middleware=[ResponseCache(cache)])
    runs = [run(agent, HELLO)["messages"] for _ in range(3)]
    assert len(model.requests) == 2
    assert {tuple(message.text for message in messages) for messages in runs} == {("hello", "", "x", "done")}
    assert len({message.id for messages in runs for message in messages}) == 12
    assert len({messages[2].tool_call_id for messages in runs}) == 3
    assert [messages[-1].usage_metadata is None for messages in runs] == [False, True, True]


def test_scopes_share_nothing(build, cache):
    scoped = ResponseCache(cache, scope=lambda request: request.runtime.context["user"])
    agent = build(ScriptedModel(list("12345")), middleware=[scoped])
    users = ["a:b", "a,b", "a:b", None, None, "a,b"]
    assert [texts(agent.invoke(HELLO, context={"user": user}))[-1] for user in users] == list("121342")


def test_an_entry_has_its_lifetime(build, redis):
    prefix = uuid4().hex
    cached = ResponseCache(RedisCache(redis, prefix=prefix), ttl=timedelta(minutes=1.51))
    build(ScriptedModel(["hi"]), middleware=[cached]).invoke(HELLO)
    assert [60 < redis.ttl(key) <= 91 for key in redis.keys(f"{prefix}*")] == [True]


@pytest.mark.parametrize(
    "replies",
    [[AIMessage("cut", response_metadata={"finish_reason": "length"})], [""], [broken_reply(), "then"]],
)
def test_a_flawed_reply_is_not_stored(build, replies):
    agent = build(
        ScriptedModel([*replies, "fresh"]), middleware=[AnswerInvalidCalls(), ResponseCache(InMemoryCache())]
    )
    agent.invoke(HELLO)
    assert texts(agent.invoke(HELLO)) == ["hello", "fresh"]


def test_structured_output_is_replayed(build):
    model = ScriptedModel([call("City", name="Oslo")])
    agent = build(model, middleware=[ResponseCache(InMemoryCache())], response_format=City)
    first, second = agent.invoke(HELLO), agent.invoke(HELLO)
    _, asked, answer = second["messages"]
    assert second["structured_response"] == City(name="Oslo")
    assert answer.tool_call_id == asked.tool_calls[0]["id"] != first["messages"][2].tool_call_id


def test_the_run_goes_on_without_the_cache(build, run, tmp_path, caplog):
    class Down(InMemoryCache):
        def get(self, keys):
            raise ConnectionError

        set = get

    for down in (Down(), RedisCache(Redis(unix_socket_path=str(tmp_path / "none"), retry=None))):
        assert texts(run(build(ScriptedModel(["hi"]), middleware=[ResponseCache(down)]), HELLO))[-1] == "hi"
    assert [message.split(" the response cache: ")[0] for message in caplog.messages] == [
        "Could not read",
        "Could not write to",
    ] * 2


async def test_the_cache_is_never_called_on_the_loop(build):
    threads = []

    class Noting(InMemoryCache):
        def get(self, keys):
            threads.append(threading.current_thread())
            return {}

        set = get

    await asyncio.create_task(
        build(ScriptedModel(["hi"]), middleware=[ResponseCache(Noting())]).ainvoke(HELLO)
    )
    assert len(threads) == 2
    assert threading.current_thread() not in threads


def history(call_id="a", text="x", result="y"):
    asked = AIMessage(
        [{"type": "tool_use", "id": call_id, "input": {}}],
        tool_calls=[{"name": "echo", "args": {"id": text}, "id": call_id}],
        additional_kwargs={"toolwire": {"call_fields": {call_id: {"signature": "s"}}}},
        id=uuid4().hex,
    )
    return [HumanMessage("hi", id=uuid4().hex), asked, ToolMessage(result, tool_call_id=call_id)]


def openai_model(**settings):
    return ChatOpenAI(**{"model": "m", "api_key": "k", "base_url": "http://127.0.0.1:1"} | settings)


def key(**changes):
    return request_key(ModelRequest(**{"model": openai_model(), "messages": history()} | changes))


def test_the_key_leaves_out_ids():
    assert key() == key(messages=history(call_id="b")) == key(messages=history(call_id="x"))


def test_the_key_covers_all_that_decides_the_reply():
    def streaming(text):
        return ChatToolwire.from_stream(lambda messages, tools: [text])

    models = [
        *(
            openai_model(model="other"),
            openai_model(temperature=0.5),
            openai_model(base_url="http://127.0.0.1:2"),
        ),
        *(openai_model().bind(seed=1), streaming("a"), streaming("b")),
        *(GenericFakeChatModel(messages=iter("a")), GenericFakeChatModel(messages=iter("b"))),
    ]
    keys = [
        key(),
        *(key(model=model) for model in models),
        key(model_settings={"seed": 1}),
        key(system_message=SystemMessage("be brief")),
        key(tools=[echo]),
        key(tools=[echo.model_copy(update={"description": "other"})]),
        key(tools=[echo], tool_choice="any"),
        key(response_format=City),
        key(messages=history(text="other")),
        key(messages=history(result="other")),
    ]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("kind", [ChatToolwire, ChatOpenAI])
def test_models_that_differ_only_in_their_headers_share_no_reply(kind, server):
    server.replies = [text_reply(text) for text in "123"]
    cached = [ResponseCache(InMemoryCache())]

    def answer(headers):
        model = kind(model="m", base_url=server.url, api_key="k", default_headers=headers, streaming=True)
        return texts(create_agent(model, middleware=cached).invoke(HELLO))[-1]

    tenants = [{"x-tenant": "a"}, {"x-tenant": "b"}, None, {"x-tenant": "a"}, None]
    assert list(map(answer, tenants)) == list("12313")


@pytest.mark.parametrize("options", [{"cache": {}}, {"cache": InMemoryCache(), "ttl": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError):
        ResponseCache(**options)


def test_a_reply_never_carries_another_agents_name(build, run):
    model, stack = ScriptedModel(["1", "2"]), [ResponseCache(InMemoryCache())]
    replies = [run(build(model, middleware=stack, name=name), HELLO)["messages"][-1] for name in "aba"]
    assert [(reply.name, reply.text) for reply in replies] == [("a", "1"), ("b", "2"), ("a", "1")]


@dynamic_prompt
def account(request):
    return f"The account of {request.runtime.context['user']}."


def answers(agent, run, users=("ada", "bo", "ada")):
    return [texts(run(agent, HELLO, context={"user": user}))[-1] for user in users]


def test_a_cache_listed_first_covers_what_later_wrappers_change(run):
    stack = [ResponseCache(InMemoryCache(), scope="everyone"), account]
    agent = create_agent(ScriptedModel(list("123")), middleware=stack)
    assert answers(agent, run) == list("121")


def test_in_langchains_agent_a_cache_that_is_not_last_caches_nothing(run):
    agent = stock_agent(ScriptedModel(list("123")), middleware=[ResponseCache(InMemoryCache()), account])
    with pytest.warns(UserWarning, match="caches nothing"):
        assert answers(agent, run) == list("123")


@pytest.mark.parametrize("way", ["attach", "own step"])
def test_the_key_covers_the_context_that_the_users_own_code_may_read(run, way):
    model, stack = ScriptedModel(list("123")), [ResponseCache(InMemoryCache())]
    if way == "attach":
        agent = attached(model, middleware=stack)
    else:
        agent = hand_built(lambda request: model.invoke(request.messages), middleware=stack)
    assert answers(agent, run) == list("121")


def with_client(kind, **settings):
    return kind(model="m", base_url="http://127.0.0.1:1", api_key="k", http_client=httpx2.Client(**settings))


def with_sdk(kind=openai.OpenAI, **settings):
    return ChatToolwire(
        model="m", client=kind(**{"base_url": "http://127.0.0.1:1", "api_key": "k"} | settings)
    )


CALLERS = {
    "key": lambda who: ChatToolwire(model="m", base_url="http://127.0.0.1:1", api_key=who),
    "password": lambda who: ChatToolwire(model="m", base_url=f"http://user:{who}@127.0.0.1:1"),
    "key in the address": lambda who: ChatToolwire(model="m", base_url=f"http://127.0.0.1:1?key={who}"),
    "SDK key": lambda who: with_sdk(api_key=who),
    "SDK header": lambda who: with_sdk(default_headers={"x-tenant": who}),
    "SDK query": lambda who: with_sdk(default_query={"tenant": who}),
    "SDK project": lambda who: with_sdk(project=who),
    "SDK's HTTP client": lambda who: with_sdk(http_client=httpx2.Client(headers={"x-tenant": who})),
    "Anthropic's SDK": lambda who: with_sdk(anthropic.Anthropic, api_key=None, auth_token=who),
    "HTTP header": lambda who: with_client(ChatToolwire, headers={"x-tenant": who}),
    "HTTP cookie": lambda who: with_client(ChatToolwire, cookies={"session": who}),
    "HTTP auth": lambda who: with_client(ChatToolwire, auth=("user", who)),
    "ChatOpenAI's key": lambda who: openai_model(api_key=who),
    "ChatOpenAI's HTTP header": lambda who: with_client(ChatOpenAI, headers={"x-tenant": who}),
    "ChatAnthropic's key": lambda who: ChatAnthropic(model="m", api_key=who, base_url="http://127.0.0.1:1"),
}


@pytest.mark.parametrize("by", CALLERS)
def test_the_key_tells_callers_apart(by):
    ada, bo, ada_again = (key(model=CALLERS[by](who)) for who in ("secret-ada", "secret-bo", "secret-ada"))
    assert ada != bo
    assert ada == ada_again


def test_the_key_from_the_environment_counts(monkeypatch):
    keys = set()
    for who in ("ada", "bo"):
        monkeypatch.setenv("DEEPSEEK_API_KEY", who)
        keys.add(key(model=ChatToolwire(model="m", provider="deepseek")))
    assert len(keys) == 2


def test_a_placeholder_is_no_key():
    assert len({key(model=CALLERS["key"](who)) for who in (None, "none", "EMPTY", "ollama")}) == 1


@pytest.mark.parametrize(
    "model",
    [
        lambda: with_sdk(api_key=lambda: "of whoever asks"),
        lambda: with_client(ChatToolwire, auth=lambda request: request),
        lambda: with_client(ChatToolwire, event_hooks={"request": [print]}),
        lambda: openai_model(api_key=lambda: "of whoever asks"),
    ],
)
def test_a_model_whose_credentials_come_from_a_function_has_no_key(model):
    with pytest.raises(TypeError, match="come from a function"):
        key(model=model())


def test_a_function_as_model_shares_replies_between_contexts_only_by_scope(build, run):
    def agent(**options):
        replies = iter("123")
        model = ChatToolwire.from_stream(lambda messages, tools: [next(replies)])
        return build(model, middleware=[ResponseCache(InMemoryCache(), **options)])

    assert answers(agent(), run) == list("121")
    assert answers(agent(scope="everyone"), run) == list("111")
