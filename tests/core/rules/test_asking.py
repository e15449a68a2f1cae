"""One policy for asking again: the model, an agent, a graph's edge and the gateway all follow it."""

import itertools

import pytest
from langchain.agents.middleware import AgentMiddleware
from starlette.testclient import TestClient

from tests.support.agents import booking_tool, tool_loop
from tests.support.gateway import PATHS, minimal
from tests.support.protocols import as_sse, bodies, messages_events, model_speaking
from tests.support.streams import TOOLS, call_reply, delta, mock_model, text_reply
from toolwire import InvalidToolCallsError, create_agent
from toolwire.gateway import create_app

REPLIES = {"cut": call_reply("book", '{"room": "a', "length"), "empty": [delta("stop")]}
BOOK = booking_tool([])


class Passive(AgentMiddleware):
    def after_model(self, state, runtime):
        return None


def through_gateway(model, api="chat", middleware=(), **fields):
    with TestClient(create_app(model, middleware=middleware), base_url="http://localhost/v1") as client:
        return client.post(PATHS[api], json=minimal(api, **fields))


def gateway_answer(model):
    response = through_gateway(model, tools=TOOLS)
    if not response.is_success:
        raise InvalidToolCallsError(response.text)
    return response.json()["choices"][0]["message"]["content"]


def last_text(agent):
    return agent.invoke({"messages": ["Go"]})["messages"][-1].text


# Each way, and the `reask` of its model. With 0, only the loop around the model asks again.
WAYS = {
    "model": (lambda model: model.bind_tools([BOOK]).invoke("Go").text, 2),
    "agent": (lambda model: last_text(create_agent(model, [BOOK])), 2),
    "agent alone": (lambda model: last_text(create_agent(model, [BOOK])), 0),
    "edge": (lambda model: last_text(tool_loop(model, [BOOK])), 2),
    "edge alone": (lambda model: last_text(tool_loop(model, [BOOK])), 0),
    "gateway": (gateway_answer, 2),
}
SCRIPTS = [script for length in (1, 2, 3) for script in itertools.product(REPLIES, repeat=length)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("script", SCRIPTS, ids="-".join)
def test_three_unusable_replies_or_two_empty_ones_end_a_run(way, script):
    run, reask = WAYS[way]
    requests = []
    model = mock_model(*map(REPLIES.get, script), text_reply("Done."), requests=requests, reask=reask)
    spent_at = 2 if script[:2] == ("empty", "empty") else 3
    if len(script) < spent_at:
        assert run(model) == "Done."
    else:
        with pytest.raises(InvalidToolCallsError):
            run(model)
    assert len(requests) == min(spent_at, len(script) + 1)


def paused(text):
    events = messages_events([("text", text)])
    next(event for event in events if event["type"] == "message_delta")["delta"]["stop_reason"] = "pause_turn"
    return as_sse(events)


PAUSED_WAYS = {
    "agent": lambda model: last_text(create_agent(model)),
    "edge": lambda model: last_text(tool_loop(model, [BOOK])),
    "gateway": lambda model: through_gateway(model, "messages").json()["content"],
    "gateway with middleware": lambda model: through_gateway(model, "messages", [Passive()]).json()[
        "content"
    ],
}


@pytest.mark.parametrize("reask", [0, 2])
@pytest.mark.parametrize("way", PAUSED_WAYS)
def test_a_paused_turn_goes_on_eight_times_in_all(way, reask):
    requests = []
    PAUSED_WAYS[way](model_speaking("messages", paused("Wait. "), requests=requests, reask=reask))
    assert len(requests) == 9


@pytest.mark.parametrize("way", PAUSED_WAYS)
def test_a_paused_turn_keeps_its_start(way):
    model = model_speaking("messages", paused("Looked. "), [("text", "Found.")], reask=0)
    shown = PAUSED_WAYS[way](model)
    assert (
        shown if isinstance(shown, str) else "".join(block["text"] for block in shown)
    ) == "Looked. Found."


@pytest.mark.parametrize(("prefill", "reply"), [("  ", [("text", "Yes.")]), ("The sum is 7.", [])])
def test_a_prefill_is_sent_once_with_nothing_added(prefill, reply):
    requests = []
    model_speaking("messages", reply, requests=requests).invoke([("user", "Go"), ("assistant", prefill)])
    [body] = bodies(requests)
    assert [turn["role"] for turn in body["messages"]].count("user") == 1
