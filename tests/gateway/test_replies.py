"""What a client gets, in each pair of protocols."""

import json
import threading

import httpx2
import pytest

from tests.support.gateway import PATHS, SCHEMA, SdkClient, minimal, misbehaving, offering
from tests.support.protocols import APIS, EVENTS, as_sse, document, stream
from tests.support.server import Answer, json_answer
from tests.support.streams import delta, part

BOOK = ("call", "c1", "book", '{"room": "/data/a"}')
BOOKED = [("book", {"room": "/data/a"})]
DONE = [("text", "Done.")]
THINKING = [("thinking", "Let me see.", "SIGNED-1"), ("thinking", "More.", "SIGNED-2")]
pairs = pytest.mark.parametrize(
    "upstream", ["chat", *(pytest.param(api, marks=pytest.mark.sweep) for api in APIS[1:])]
)
both_ways = pytest.mark.parametrize("is_streamed", [True, False])


def post(url, api, **fields):
    return httpx2.post(url + PATHS[api], json=minimal(api, **fields))


@pairs
@both_ways
def test_the_sdks_finish_a_loop_in_front_of_a_server_that_misbehaves(
    gateway, server, api, upstream, is_streamed
):
    server.replies = misbehaving(upstream)
    client = SdkClient(api, gateway(upstream), is_streamed)
    assert [client.ask(), client.ask()] == [("", BOOKED), ("Booked.", [])]
    assert {headers["authorization"] for headers in server.headers} == {"Bearer upstreams-key"}
    assert {body["model"] for body in server.bodies} == {"qwen3"}


@pytest.mark.parametrize("upstream", ["responses", "messages"])
@both_ways
def test_signatures_go_back_unchanged_through_any_client(gateway, server, api, upstream, is_streamed):
    parts = [*THINKING, ("text", "One moment."), BOOK]
    server.replies = [Answer([stream(upstream, parts)]), Answer([stream(upstream, DONE)])]
    client = SdkClient(api, gateway(upstream), is_streamed)
    assert client.ask() == ("One moment.", BOOKED)
    assert client.ask() == ("Done.", [])
    sent = (
        server.bodies[1]["messages"][1]["content"]
        if upstream == "messages"
        else server.bodies[1]["input"][1:]
    )
    assert sent[:2] == document(upstream, parts)["content" if upstream == "messages" else "output"][:2]
    assert ("SIGNED-1" in str(client.history)) == (api == upstream)


@both_ways
def test_a_signature_on_a_call_goes_back_through_any_client(gateway, server, api, is_streamed):
    signed = {"google": {"thought_signature": "SIGNED"}}
    server.replies = [[part(0, *BOOK[1:], extra_content=signed), delta("stop")], EVENTS["chat"](DONE)]
    client = SdkClient(api, gateway(), is_streamed)
    client.ask(), client.ask()
    assert server.bodies[1]["messages"][1]["tool_calls"][0]["extra_content"] == signed


def test_text_streams_live_and_pings_come_while_a_call_is_held_back(gateway, server, api, monkeypatch):
    monkeypatch.setattr("toolwire.gateway.delivery._PING_SECONDS", 0.05)
    events, pinged = EVENTS["chat"]([("text", "Wait"), BOOK]), threading.Event()

    def slowly():
        yield as_sse(events[:-2])
        pinged.wait(10)
        yield as_sse(events[-2:])

    server.replies, before = [Answer(slowly())], ""
    with httpx2.stream(
        "POST", gateway() + PATHS[api], json=minimal(api, stream=True, **offering(api))
    ) as response:
        lines = response.iter_lines()
        for line in lines:
            before += line
            if "Wait" in before and ("ping" in line or "response.in_progress" in line):
                break
        assert "/data" not in before
        pinged.set()
        assert "/data/a" in "".join(lines)


@both_ways
@pytest.mark.parametrize(
    ("parts", "words", "tries"), [([], "neither text", 2), ([(*BOOK[:3], '{"room": "/da')], "invalid", 3)]
)
def test_spent_tries_give_the_client_an_error(gateway, server, api, is_streamed, parts, words, tries):
    server.respond = lambda body: Answer([stream("chat", parts)])
    response = post(gateway(), api, stream=is_streamed, **offering(api))
    assert response.status_code == 502
    assert response.headers["x-should-retry"] == "false"
    assert len(server.bodies) == tries
    assert words in response.json()["error"]["message"]


def test_an_error_after_the_first_words_is_one_that_the_sdk_raises(gateway, server, api):
    server.replies = [Answer([as_sse([delta(content="Hi")])])]
    with pytest.raises(Exception, match="cut off"):
        SdkClient(api, gateway(), True).ask()
    assert len(server.bodies) == 1


@both_ways
def test_a_status_and_its_delay_pass_through_without_the_servers_key(gateway, server, api, is_streamed):
    busy = json_answer({"error": {"message": "slow down, upstreams-key", "code": "busy"}}, 429)
    busy.headers = {"retry-after": "7"}
    server.replies = [busy, json_answer({"error": "maximum context length"}, 500)]
    url = gateway()
    first, second = (post(url, api, stream=is_streamed) for _ in range(2))
    assert first.status_code == 429
    assert first.headers["retry-after"] == "7"
    assert first.json()["error"]["message"] == "slow down, [key]"
    assert second.status_code == (200 if api == "responses" and is_streamed else 400)
    assert '"code":"context_length_exceeded"' in second.text


@pairs
def test_usage_has_the_last_trys_input_and_unknown_fields_pass(gateway, server, api, upstream):
    server.replies = [Answer([stream(upstream, parts)]) for parts in ([], DONE)]
    usage = post(gateway(upstream), api, min_p=0.1, timeout=3, api_base="elsewhere").json()["usage"]
    assert usage.get("input_tokens", usage.get("prompt_tokens")) == 5
    assert [server.bodies[0].get(name) for name in ("min_p", "timeout", "api_base")] == [0.1, 3, None]


def test_a_truncated_answer_says_so(gateway, server, api):
    server.replies = [Answer([stream("chat", DONE, cut=True)])]
    word = {"chat": '"length"', "responses": '"max_output_tokens"', "messages": '"max_tokens"'}[api]
    assert word in post(gateway(), api).text


def test_a_repeated_call_id_is_replaced(gateway, server, api):
    server.respond = lambda body: EVENTS["chat"]([BOOK])
    client = SdkClient(api, gateway(), False)
    client.ask(), client.ask()
    assert "c1" not in str(client.history[-1])


def test_codexs_custom_and_namespace_tools(gateway, server):
    patch = {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"},
    }
    hotel = {
        "type": "namespace",
        "name": "hotel",
        "tools": [{"type": "function", "name": "book", "parameters": SCHEMA}],
    }
    calls = [
        ("call", "c1", "apply_patch", '{"input": "*** Begin\\n"}'),
        ("call", "c2", "hotel__book", BOOK[3]),
    ]
    server.replies, url = [EVENTS["chat"](calls), EVENTS["chat"](DONE)], gateway()
    asked = [
        {"role": "user", "content": "Go"},
        {"type": "additional_tools", "role": "developer", "tools": [hotel]},
    ]
    lines = post(
        url, "responses", input=asked, tools=[patch], stream=True, store=False, include=["x"]
    ).text.splitlines()
    events = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    custom, function = (event["item"] for event in events if event["type"] == "response.output_item.done")
    assert custom["type"] == "custom_tool_call"
    assert custom["input"] == "*** Begin\n"
    assert function["namespace"] == "hotel"
    assert function["name"] == "book"
    assert events[-1]["type"] == "response.completed"
    assert "start: X" in server.bodies[0]["tools"][0]["function"]["description"]
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"}
        for item in (custom, function)
    ]
    post(url, "responses", input=[*asked, custom, function, *results], tools=[patch])
    replayed = [tuple(call["function"].values()) for call in server.bodies[1]["messages"][1]["tool_calls"]]
    assert replayed == [call[2:] for call in calls]
    assert ("include" in server.bodies[0]) is False


@pytest.mark.parametrize("upstream", ["chat", "messages"])
def test_claude_codes_own_fields_go_only_to_a_server_of_its_protocol(gateway, server, upstream):
    mark = {"cache_control": {"type": "ephemeral"}}
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: 1"},
        {"type": "text", "text": "Rule", **mark},
    ]
    body = minimal(
        "messages",
        system=system,
        thinking={"type": "adaptive"},
        context_management={"edits": []},
        max_tokens=9,
    )
    body["tools"] = [{"name": "book", "input_schema": SCHEMA, **mark}]
    server.replies = [Answer([stream(upstream, DONE)])]
    assert httpx2.post(
        f"{gateway(upstream)}/messages?beta=true", json=body, headers={"anthropic-beta": "b"}
    ).is_success
    sent = str(server.bodies[0]) + str(server.headers[0])
    own = ("cache_control", "adaptive", "context_management", "billing", "anthropic-beta")
    assert [word in sent for word in own] == [upstream == "messages"] * 5
    assert ("Rule" in sent) is True


@pytest.mark.parametrize(
    ("api", "upstream", "fields", "named"),
    [
        ("responses", "responses", {"previous_response_id": "r"}, "previous_response_id"),
        ("responses", "chat", {"input": [{"type": "item_reference", "id": "r"}]}, "input[0]"),
        ("responses", "chat", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "web_search"),
        ("responses", "chat", {"tools": [{"type": "function"}]}, "tools[0]"),
        ("messages", "chat", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash"),
        ("messages", "chat", {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ("chat", "messages", {"seed": 1}, "seed"),
        ("chat", "chat", {"n": 2}, "$.n"),
        ("chat", "chat", {"messages": "Go"}, "messages"),
        ("chat", "chat", {"tool_choice": "book"}, "tool_choice"),
    ],
)
def test_what_is_wrong_or_cannot_be_carried_is_a_400_that_names_it(
    gateway, server, api, upstream, fields, named
):
    response = post(gateway(upstream), api, **fields)
    assert response.status_code == 400
    assert (named in response.json()["error"]["message"]) is True
    assert server.bodies == []


def test_a_streamed_message_keeps_its_phase(gateway, server):
    body = stream("responses", DONE).replace(
        b'"role": "assistant"', b'"role": "assistant", "phase": "commentary"'
    )
    server.replies = [Answer([body])]
    client = SdkClient("responses", gateway("responses"), True)
    client.ask()
    assert client.history[1]["phase"] == "commentary"
    assert client.history[1]["id"] == "msg_0"


def test_a_servers_own_choice_and_result_blocks_pass_between_equal_protocols(gateway, server):
    found = {
        "type": "tool_result",
        "tool_use_id": "c1",
        "content": [{"type": "tool_reference", "tool_name": "a"}],
    }
    turns = [
        {"role": "assistant", "content": document("messages", [BOOK])["content"]},
        {"role": "user", "content": [found]},
    ]
    choice = {"type": "tool", "name": "web_search"}
    server.replies = [Answer([stream("messages", DONE)])]
    post(
        gateway("messages"),
        "messages",
        messages=turns,
        tools=[{**choice, "type": "web_search_1"}],
        tool_choice=choice,
    )
    assert server.bodies[0]["messages"][-1]["content"] == [found]
    assert server.bodies[0]["tool_choice"] == choice


@pytest.mark.parametrize(("provider", "sent"), [("ollama", "low"), ("lmstudio", None)])
def test_a_clients_thinking_is_translated_or_dropped(gateway, server, provider, sent):
    server.replies = [EVENTS["chat"](DONE)]
    assert post(gateway(settings={"provider": provider}), "responses", reasoning={"effort": "low"}).is_success
    assert server.bodies[0].get("reasoning_effort") == sent
