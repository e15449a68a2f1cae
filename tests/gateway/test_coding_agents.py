"""What Claude Code and Codex need beyond a tool loop."""

import json
import logging

import anthropic
import httpx2
import pytest
from openai.types.responses import Response

from tests.support.gateway import PATHS, SCHEMA, minimal, offering
from tests.support.protocols import EVENTS, as_sse, stream
from tests.support.server import Answer, json_answer
from tests.support.streams import delta, part, text_reply
from toolwire.middleware import WordGuard

DONE = [("text", "Done.")]
LONG = [{"role": "user", "content": "Count the bolts on the shelf. " * 200}]  # 1,400 tokens for GPT-2.


def post(url, api, below="", **fields):
    return httpx2.post(url + PATHS[api] + below, json=minimal(api, **fields))


def events_of(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize("first", [{"reasoning": "Okay"}, {"content": ""}, {"content": "<tool_call>"}])
@pytest.mark.parametrize("middleware", [[], [WordGuard(["x"], output="mask")]])
def test_a_one_token_check_succeeds_at_once(gateway, server, api, first, middleware):
    server.replies = [[delta("length", **first)]]
    cap = {"max_output_tokens" if api == "responses" else "max_tokens": 1}
    assert post(gateway(middleware=middleware), api, **cap, **offering(api)).status_code == 200
    assert len(server.bodies) == 1


def test_tokens_are_estimated_on_the_high_side(gateway, server):
    counted = post(gateway(), "messages", "/count_tokens", messages=LONG).json()
    assert 1400 < counted["input_tokens"] < 2800
    assert server.bodies == []


@pytest.mark.parametrize(
    ("upstream", "provider", "path"),
    [
        ("messages", None, "/v1/messages/count_tokens"),
        ("responses", None, "/v1/responses/input_tokens"),
        ("chat", "vllm", "/v1/messages/count_tokens"),
    ],
)
def test_a_server_that_counts_tokens_is_asked(gateway, server, upstream, provider, path):
    server.replies = [json_answer({"input_tokens": 77}), json_answer({}, 404)]
    url = gateway(upstream, {"provider": provider})
    assert post(url, "messages", "/count_tokens").json() == {"input_tokens": 77}
    assert server.paths == [path]
    assert server.bodies[0].keys().isdisjoint(("max_tokens", "stream", "store"))
    assert post(url, "messages", "/count_tokens").json()["input_tokens"] > 0


def test_counting_sends_nothing_past_middleware(gateway, server):
    post(gateway("messages", middleware=[WordGuard(["x"])]), "messages", "/count_tokens").raise_for_status()
    assert server.bodies == []


@pytest.mark.parametrize(("upstream", "least", "most"), [("messages", 5, 5), ("chat", 1400, 2800)])
def test_the_first_event_has_the_size_of_the_input(gateway, server, upstream, least, most):
    server.replies = [Answer([stream(upstream, DONE)])]
    first = events_of(post(gateway(upstream), "messages", messages=LONG, stream=True))[0]
    assert least <= sum(n for key, n in first["message"]["usage"].items() if "input" in key) <= most


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_an_estimate_stands_in_where_the_server_gives_no_usage(gateway, server, api):
    server.replies = [text_reply("Hi")]
    history = {"input" if api == "responses" else "messages": LONG}
    assert post(gateway(), api, **history).json()["usage"]["input_tokens"] > 1400


LOWER = "input length and `max_tokens` exceed context limit: 20000 + 32000 > 32768"


@pytest.mark.parametrize(
    ("complaint", "said"),
    [
        (
            "maximum context length is 32768 tokens. However, you requested 52000 (20000 in the messages, ",
            LOWER,
        ),
        ("maximum context length is 32768 tokens and your request has 20000 input tokens", LOWER),
        ("maximum context length is 32,768 tokens (15000 of text input, 5000 of tool input, 32000 in", LOWER),
        ("`inputs` tokens + `max_new_tokens` must be <= 32768. Given: 20000 `inputs` tokens and", LOWER),
        (LOWER, LOWER),
        (
            "request (40000 tokens) exceeds the available context size (32768 tokens)",
            "prompt is too long: 40000",
        ),
        (
            "maximum context length is 32768 tokens and your request has 32000 input tokens",
            "prompt is too long",
        ),
        ("context_length_exceeded", "prompt is too long"),
    ],
)
def test_a_full_context_is_worded_so_that_claude_code_compacts_or_lowers_its_cap(
    gateway, server, complaint, said
):
    server.respond = lambda body: json_answer({"error": {"message": complaint}}, 400)
    assert post(gateway(), "messages", max_tokens=32000).json()["error"]["message"].startswith(said)


def test_codex_gets_a_full_context_as_a_failed_response(gateway, server):
    server.replies = [json_answer({"error": "maximum context length"}, 400)]
    last = events_of(post(gateway(), "responses", stream=True))[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_a_tool_that_codex_has_searched_for_can_be_called(gateway, server):
    query = {"type": "object", "properties": {"query": {"type": "string"}}}
    search = {"type": "tool_search", "execution": "client", "description": "Find.", "parameters": query}
    found = {"type": "function", "name": "book", "parameters": SCHEMA, "defer_loading": True}
    calls = [("call", "c1", "tool_search", '{"query": "a"}'), ("call", "c2", "hotel__book", '{"room": "a"}')]
    server.replies, url = [EVENTS["chat"]([call]) for call in calls], gateway()
    [asked] = post(url, "responses", tools=[search]).json()["output"]
    assert asked["arguments"] == {"query": "a"}
    output = {"type": "tool_search_output", "call_id": "c1", "execution": "client"}
    output["tools"] = [{"type": "namespace", "name": "hotel", "tools": [found, found]}]
    [call] = post(url, "responses", tools=[search], input=[*LONG, asked, output]).json()["output"]
    assert call["namespace"] == "hotel"
    assert [tool["function"]["name"] for tool in server.bodies[1]["tools"]] == ["tool_search", "hotel__book"]
    assert "hotel__book" in server.bodies[1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("api", "upstream", "provider", "tool"),
    [
        ("responses", "chat", None, {"type": "web_search"}),
        ("messages", "chat", None, {"type": "web_search_20250305", "name": "web_search"}),
        ("messages", "messages", "vllm", {"type": "web_search_20250305", "name": "web_search"}),
    ],
)
def test_a_server_tool_that_the_server_lacks_is_left_out_and_logged(
    gateway, server, caplog, api, upstream, provider, tool
):
    caplog.set_level(logging.INFO, "toolwire.gateway")
    server.replies = [Answer([stream(upstream, DONE)])]
    tools = [tool, *offering(api)["tools"]]
    url = gateway(upstream, {"provider": provider})
    post(url, api, tools=tools).raise_for_status()
    httpx2.get(f"{url[:-3]}/health")  # The line is logged just after the reply has gone out.
    assert len(server.bodies[0]["tools"]) == 1
    assert f"left_out='{tool['type']}'" in caplog.text


def test_a_second_try_works_beside_a_servers_own_tool(gateway, server):
    calls = [("call", "c1", "book", args) for args in ('{"room": []}', '{"room": "a"}')]
    server.replies = [Answer([stream("responses", [call])]) for call in calls]
    tools = [{"type": "web_search"}, *offering("responses")["tools"]]
    assert post(gateway("responses"), "responses", tools=tools).json()["output"][0]["name"] == "book"


def test_a_reply_with_valid_and_invalid_calls_is_asked_again(gateway, server, api):
    right = part(0, "c1", "book", '{"room": "a"}')
    server.replies = [
        [right, part(1, "c2", "book", args), delta("tool_calls")] for args in ("{}", '{"room": "b"}')
    ]
    assert post(gateway(), api, **offering(api)).text.count('"book"') == (3 if api == "responses" else 2)
    assert ["not run" in turn["content"] for turn in server.bodies[1]["messages"][2:]] == [True, True]


@pytest.mark.parametrize("upstream", ["chat", "messages"])
def test_a_tool_that_a_later_turn_defines_can_be_called(gateway, server, upstream):
    defined = {"type": "tool_definition", "definition": offering("messages")["tools"][0]}
    turns = [*LONG, {"role": "system", "content": [{"type": "tool_addition", "tool": defined}]}]
    server.replies = [Answer([stream(upstream, [("call", "c1", "book", '{"room": "a"}')])])]
    assert post(gateway(upstream), "messages", messages=turns).json()["content"][0]["name"] == "book"
    assert ("tool_addition" in str(server.bodies[0])) == (upstream == "messages")


def test_a_choice_of_a_tool_that_a_later_turn_removes_is_a_400(gateway):
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "book"}}
    fields = {"messages": [*LONG, {"role": "system", "content": [removal]}], **offering("messages")}
    assert (
        post(gateway(), "messages", tool_choice={"type": "tool", "name": "book"}, **fields).status_code == 400
    )


def test_instructions_stay_instructions_between_equal_protocols(gateway, server):
    server.replies = [Answer([stream("responses", DONE)])]
    post(gateway("responses"), "responses", instructions="Rule.")
    assert server.bodies[0]["instructions"] == "Rule."
    assert server.bodies[0]["input"] == [{"role": "user", "content": "Go"}]


def test_a_developers_parts_stay_apart_between_equal_protocols(gateway, server):
    parts = [{"type": "input_text", "text": text} for text in ("One.", "Two.")]
    server.replies = [Answer([stream("responses", DONE)])]
    post(gateway("responses"), "responses", input=[{"role": "developer", "content": parts}, *LONG])
    assert server.bodies[0]["input"][0]["content"] == parts


def test_streamed_citations_and_a_replys_own_fields_reach_a_client_of_messages(gateway, server):
    cited = {"type": "web_search_result_location", "url": "u", "cited_text": "c", "encrypted_index": "i"}
    sent = EVENTS["messages"]([("text", "One. "), ("text", "Two.")])
    last_stop = max(at for at, event in enumerate(sent) if event["type"] == "content_block_stop")
    citation = {"type": "citations_delta", "citation": cited}
    sent.insert(last_stop, {"type": "content_block_delta", "index": 1, "delta": citation})
    sent[-2]["context_management"] = {"applied_edits": []}
    server.replies = [Answer([as_sse(sent)])]
    client = anthropic.Anthropic(base_url=gateway("messages"), api_key="none")
    with client.beta.messages.stream(model="m", max_tokens=99, messages=LONG) as reply:
        message = reply.get_final_message()
    assert [len(block.citations or ()) for block in message.content] == [0, 1]
    assert message.context_management.applied_edits == []


def test_a_response_repeats_its_settings_in_a_shape_that_the_sdk_validates(gateway, server):
    server.replies = [Answer([stream("chat", DONE, cut=True)])]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "book"}]}
    tools = [*offering("responses")["tools"], {"type": "function", "name": "other"}]
    streamed = post(gateway(), "responses", stream=True, temperature=0.5, tools=tools, tool_choice=choice)
    response = Response.model_validate(events_of(streamed)[-1]["response"])
    assert response.temperature == 0.5
    assert response.output[0].status == "incomplete"
    assert streamed.text.endswith("data: [DONE]\n\n")
    assert [tool["function"]["name"] for tool in server.bodies[0]["tools"]] == ["book"]
