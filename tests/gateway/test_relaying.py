"""What a client wrote reaches a server of its protocol whole, and no other server gets its own fields."""

from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents.middleware import AgentMiddleware, ModelFallbackMiddleware
from starlette.testclient import TestClient

from tests.support.gateway import PATHS, minimal
from tests.support.protocols import bodies, model_speaking, refusal, stream
from tests.support.streams import mock_model
from toolwire.core.conversation import Request
from toolwire.core.history.reading import read_history
from toolwire.core.history.repair import repair_history, unreported
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.base import for_protocol
from toolwire.core.providers import UNKNOWN
from toolwire.gateway import create_app
from toolwire.langchain.messages import from_core

DONE = [("text", "Done.")]
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
USER_PARTS = {
    "messages": [
        {"type": "text", "text": "Read it.", **CACHED},
        {"type": "document", "source": {"type": "url", "url": "https://a.test/r.pdf"}, "title": "R"},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Plain."}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": "QUJD"},
            "citations": {"enabled": True},
        },
        {"type": "image", "source": {"type": "file", "file_id": "file_7"}, **CACHED},
    ],
    "responses": [
        {"type": "input_text", "text": "Read it."},
        {"type": "input_image", "file_id": "file_7", "detail": "high"},
        {"type": "input_file", "file_url": "https://a.test/r.pdf"},
        {"type": "input_file", "file_id": "file_8"},
    ],
    "chat": [
        {"type": "text", "text": "Read it.", **CACHED},
        {"type": "image_url", "image_url": {"url": "https://a.test/p.png", "detail": "low"}},
        {"type": "file", "file": {"file_id": "file_8"}},
        {"type": "input_audio", "input_audio": {"data": "QUJD", "format": "wav"}},
    ],
}
OWN_FIELDS = {
    "messages": {"metadata": {"user_id": "7"}, "thinking": {"type": "enabled", "budget_tokens": 1500}},
    "responses": {"include": ["reasoning.encrypted_content"], "text": {"verbosity": "high"}},
}


class Passive(AgentMiddleware):
    def before_model(self, state, runtime):
        return None


def post(model, api, middleware=(), **fields):
    with TestClient(create_app(model, middleware=middleware), base_url="http://localhost/v1") as client:
        client.post(PATHS[api], json=minimal(api, **fields)).raise_for_status()


@pytest.mark.parametrize("api", USER_PARTS)
def test_middleware_that_changes_nothing_leaves_the_request_as_it_is(api):
    requests, turns = [], [{"role": "user", "content": USER_PARTS[api]}]
    model = model_speaking(api, DONE, requests=requests)
    for middleware in ([], [Passive()]):
        post(model, api, middleware, **{"input" if api == "responses" else "messages": turns})
    plain, hooked = bodies(requests)
    assert hooked == plain


def exchange(marked, is_error, arguments, thought):
    use = {"type": "tool_use", "id": "t1", "name": "book", "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "ok", "is_error": is_error}
    thinking = [{"type": "thinking", "thinking": thought, "signature": "c2ln"}] if thought else []
    return [
        {"role": "assistant", "content": [*thinking, {"type": "text", "text": "Now."}, use]},
        {"role": "user", "content": [result | CACHED if marked else result]},
    ]


WORDS = st.text("ab é\n", max_size=5)
TURNS = st.one_of(
    st.lists(st.sampled_from(list(chain(*USER_PARTS.values()))), min_size=1, max_size=3).map(
        lambda parts: [{"role": "user", "content": parts}]
    ),
    st.builds(
        lambda role, text: [{"role": role, "content": text}],
        st.sampled_from(["user", "assistant", "system"]),
        WORDS,
    ),
    st.builds(exchange, st.booleans(), st.booleans(), st.dictionaries(WORDS, WORDS, max_size=2), WORDS),
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(TURNS, max_size=4), st.sampled_from(["chat", "responses", "messages"]))
def test_a_history_is_sent_the_same_after_a_trip_through_langchain(turns, api):
    provider = for_protocol(UNKNOWN, PROTOCOLS[api])

    def sent(messages):
        try:
            return PROTOCOLS[api].encode(Request(repair_history(messages, provider, unreported)), provider)
        except ValueError as error:  # Such as a sound, which only chat completions carry.
            return type(error)

    history = read_history(chain(*turns))
    assert sent(read_history(list(map(from_core, history)))) == sent(history)


def test_own_fields_stay_behind_when_a_server_lacks_responses():
    requests = []
    model = mock_model(
        refusal("No such path", 404),
        stream("chat", DONE),
        requests=requests,
        model="gpt-5.6",
        provider="openai",
        base_url="http://proxy.test/v1",
    )
    post(model, "responses", **OWN_FIELDS["responses"])
    first, second = bodies(requests)
    assert first.keys() >= OWN_FIELDS["responses"].keys()
    assert second.keys().isdisjoint(OWN_FIELDS["responses"])


@pytest.mark.parametrize("api", OWN_FIELDS)
def test_own_fields_reach_only_the_fallback_of_the_clients_protocol(api):
    first, second = [], []
    fallbacks = (
        model_speaking("chat", refusal("Down", 503), requests=first),
        model_speaking(api, DONE, requests=second),
    )
    post(
        model_speaking(api, refusal("Down", 503)),
        api,
        [ModelFallbackMiddleware(*fallbacks)],
        **OWN_FIELDS[api],
    )
    assert bodies(first)[0].keys().isdisjoint(OWN_FIELDS[api])
    assert bodies(second)[0].keys() >= OWN_FIELDS[api].keys()
