import json

import httpx2
import pytest
from langchain_core.exceptions import OutputParserException
from pydantic import BaseModel

from tests.support.streams import TOOLS, call_reply, delta, made, mock_model, text_reply
from toolwire import InvalidToolCallsError, UsageError

CALL = call_reply("book", {"room": "a"})


class Booking(BaseModel):
    room: str


def sent(requests):
    return [json.loads(request.content) for request in requests]


@pytest.mark.parametrize(
    ("provider", "choice", "sent_choice", "tools"),
    [
        ("vllm", "any", "required", 4),
        ("vllm", "book", {"type": "function", "function": {"name": "book"}}, 4),
        ("vllm", "none", "none", 4),
        ("lmstudio", "book", "required", 1),
        ("ollama", "book", None, 1),
        ("ollama", "none", None, 0),
    ],
)
def test_a_choice_goes_out_as_the_provider_takes_it(provider, choice, sent_choice, tools):
    requests = []
    mock_model(CALL, requests=requests, provider=provider, api="chat", reask=0).bind_tools(
        TOOLS, tool_choice=choice
    ).invoke("Go")
    [body] = sent(requests)
    assert body.get("tool_choice") == sent_choice
    assert len(body.get("tools", ())) == tools


def test_a_choice_of_no_bound_tool_is_refused():
    with pytest.raises(UsageError, match="'cancel'"):
        mock_model(CALL).bind_tools(TOOLS, tool_choice="bok")


def test_an_emulated_choice_is_insisted_on_and_the_ignored_text_is_not_streamed():
    requests = []
    model = mock_model(text_reply("No."), CALL, requests=requests, provider="ollama", api="chat")
    chunks = list(model.bind_tools(TOOLS, tool_choice="book").stream("Go"))
    assert "".join(chunk.text for chunk in chunks) == ""
    assert made(chunks[0]) == [("book", {"room": "a"})]
    assert sent(requests)[0]["messages"][0]["content"] == "Your next reply has to be a call to book."


def test_a_model_that_never_obeys_raises():
    with pytest.raises(InvalidToolCallsError, match=r"3 replies.*'No\.'"):
        mock_model(text_reply("No."), provider="ollama", api="chat").bind_tools(
            TOOLS, tool_choice="any"
        ).invoke("Go")


def test_an_unknown_server_that_refuses_a_forced_choice_gets_it_in_words():
    requests = []
    refusal = httpx2.Response(400, json={"error": {"message": "tool_choice is not supported while thinking"}})
    model = mock_model(refusal, call_reply("Booking", {"room": "a"}), requests=requests)
    assert model.with_structured_output(Booking).invoke("Go") == Booking(room="a")
    assert ["tool_choice" in body for body in sent(requests)] == [True, False]


def test_a_text_model_gives_structured_output_and_obeys_none():
    reply = text_reply('<tool_call>{"name": "Booking", "arguments": {"room": "a"}}</tool_call>')
    model = mock_model(reply, format="hermes")
    assert model.with_structured_output(Booking).invoke("Go") == Booking(room="a")
    assert model.bind_tools([Booking], tool_choice="none").invoke("Go").tool_calls == []


@pytest.mark.parametrize(
    ("method", "reply", "reason"),
    [
        ("function_calling", call_reply("Booking", '{"room": "a', "length"), "cut off"),
        ("function_calling", call_reply("Booking", {"other": 1}), "does not fit Booking"),
        ("function_calling", text_reply("No."), "did not call"),
        ("json_schema", text_reply('{"room": "a'), "cut off"),
        ("json_schema", [delta(refusal="Not that."), delta("stop")], "refused: Not that"),
    ],
)
@pytest.mark.parametrize("provider", ["vllm", "ollama"])
def test_structured_output_is_whole_or_an_error(provider, method, reply, reason):
    model = mock_model(reply, provider=provider)
    with pytest.raises(OutputParserException, match=reason):
        model.with_structured_output(Booking, method=method).invoke("Go")
    result = model.with_structured_output(Booking, method=method, include_raw=True).invoke("Go")
    assert result["parsed"] is None
    assert (reason in str(result["parsing_error"])) is True


@pytest.mark.parametrize("choice", ["none", "cancel"])
def test_a_call_that_the_choice_rules_out_is_invalid(choice):
    reply = mock_model(CALL, reask=0).bind_tools(TOOLS, tool_choice=choice).invoke("Go")
    assert reply.tool_calls == []
    assert "may be called now" in reply.invalid_tool_calls[0]["error"]


def test_openais_own_wrapping_of_a_schema_is_sent_whole():
    requests, wrapped = [], {"name": "Room", "strict": True, "schema": TOOLS[0]["function"]["parameters"]}
    model = mock_model(text_reply('{"room": "a"}'), requests=requests)
    assert model.with_structured_output(wrapped, method="json_schema").invoke("Go") == {"room": "a"}
    assert json.loads(requests[0].content)["response_format"]["json_schema"] == wrapped
