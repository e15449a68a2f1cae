"""No run ends silently: invalid calls, empty replies and ignored choices, for toolwire's model and others."""

import operator
from functools import reduce

import pytest
from langchain.agents.structured_output import ToolStrategy
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.support.agents import booking_tool, graph_around, tool_loop
from tests.support.protocols import APIS, as_sse, bodies, chat_events, model_speaking, refusal, stream
from tests.support.server import Answer
from tests.support.streams import TOOLS, call_reply, delta, made, mock_client, mock_model, part, text_reply
from toolwire import InvalidToolCallsError, create_agent
from toolwire.testing import ScriptedModel

WHOLE = [("call", "c2", "book", '{"room": "/data/a"}')]
CUT = [("call", "c1", "book", '{"room": "/data')]
DONE = [("text", "Done.")]
EMPTY = [delta(content=""), delta("stop")]
GO = {"messages": ["Go"]}
AGENTS = {"create_agent": create_agent, "route_tools": tool_loop}


@pytest.fixture(params=AGENTS)
def agent_on(request):
    return AGENTS[request.param]


@pytest.mark.parametrize("api", APIS)
def test_reask_gets_past_a_cut_call_and_never_streams_it(api):
    requests, cut = [], stream(api, [("text", "First."), *CUT], cut=True)
    model = model_speaking(api, cut, [("text", "Second."), *WHOLE], requests=requests, reask=2)
    chunks = list(model.bind_tools(TOOLS).stream("Go"))
    message = reduce(operator.add, chunks)
    assert made(message) == [("book", {"room": "/data/a"})]
    assert message.text == "First.\n\nSecond."
    assert [call["id"] for chunk in chunks for call in chunk.tool_call_chunks] == ["c2"]
    assert message.usage_metadata["total_tokens"] == 7
    assert (b"cut off" in requests[1].content) is True


def test_asking_again_is_bounded_and_on_by_default():
    requests = []
    assert model_speaking("chat", CUT, reask=0).invoke("Go").invalid_tool_calls
    with pytest.raises(InvalidToolCallsError, match="3 replies"):
        model_speaking("chat", CUT, requests=requests).invoke("Go")
    assert len(requests) == 3


def test_a_mixed_reply_is_usable():
    message = model_speaking("chat", [*WHOLE, *CUT], DONE, reask=2).invoke("Go")
    assert len(message.tool_calls) == 1
    assert len(message.invalid_tool_calls) == 1


@pytest.mark.sweep
def test_a_deep_agent_and_its_sub_agent_get_past_a_cut_call():
    from deepagents import create_deep_agent  # It takes seconds to load.

    ran, task = [], '{"description": "Book a room.", "subagent_type": "general-purpose"}'
    replies = [
        [("call", "t1", "task", task[:20])],
        [("call", "t2", "task", task)],
        CUT,
        WHOLE,
        [("text", "Booked.")],
        DONE,
    ]
    state = create_deep_agent(model_speaking("chat", *replies, reask=1), [booking_tool(ran)]).invoke(GO)
    assert ran == [("/data/a", 1)]
    assert [message.text for message in state["messages"][-2:]] == ["Booked.", "Done."]


def test_an_empty_reply_is_asked_for_again(agent_on):
    requests = []
    state = agent_on(mock_model(EMPTY, text_reply("Hi"), requests=requests), [booking_tool([])]).invoke(GO)
    assert state["messages"][-1].text == "Hi"
    assert "was empty" in bodies(requests)[1]["messages"][-1]["content"]


@pytest.mark.parametrize("reask", [0, 3])
def test_a_second_empty_reply_ends_the_run_in_an_error(agent_on, reask):
    requests = []
    with pytest.raises(InvalidToolCallsError, match="neither text nor a tool call"):
        agent_on(mock_model(EMPTY, requests=requests, reask=reask), [booking_tool([])]).invoke(GO)
    assert len(requests) == 2


def test_a_doubles_empty_reply_stands(agent_on):
    class Fake(GenericFakeChatModel):
        def bind_tools(self, tools, **kwargs):
            return self

    for model in (ScriptedModel([""]), ScriptedModel([""], reask=2), Fake(messages=iter([AIMessage("")]))):
        assert agent_on(model, [booking_tool([])]).invoke(GO)["messages"][-1].text == ""


UNPARSED = {"message": "Failed to call a function", "code": "tool_use_failed", "failed_generation": "<fun"}


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ([delta("function_call_filter: MALFORMED_FUNCTION_CALL")], "MALFORMED"),
        ([delta(reasoning="Hm."), {"error": UNPARSED}], "Failed to call a function"),
        ([delta(reasoning="Hm."), {"error": {"message": "error parsing tool call: raw='{'"}}], "raw='{'"),
        (refusal("Failed to parse tool call arguments as JSON", 500), "Failed to parse"),
        (
            [delta(reasoning='<tool_call>{"name": "rooms", "arguments": {}}</tool_call>'), delta("stop")],
            "reasoning",
        ),
    ],
)
def test_a_call_that_the_server_dropped_is_an_invalid_call(reply, reason):
    message = mock_model(reply, model="qwen3", reask=0).bind_tools(TOOLS).invoke("Go")
    assert message.tool_calls == []
    assert (reason in message.invalid_tool_calls[0]["error"]) is True


def test_a_call_weighed_in_reasoning_beside_an_answer_stays_text():
    thought = delta(reasoning='<tool_call>{"name": "rooms", "arguments": {}}</tool_call>')
    message = mock_model([thought, *text_reply("None.")], model="qwen3").bind_tools(TOOLS).invoke("Go")
    assert message.text == "None."
    assert message.tool_calls == []
    assert message.invalid_tool_calls == []


def test_an_empty_call_beside_leaked_arguments_does_not_run_on_its_defaults():
    leak = delta(content='<tool_call>{"name": "search", "arguments": {"filter": {"a": 1}}}</tool_call>')
    model = mock_model(
        [leak, *call_reply("search", "{}")], call_reply("search", "{}"), model="qwen3"
    ).bind_tools(TOOLS)
    assert [made(model.invoke("Go")) for _ in range(2)] == [
        [("search", {"filter": {"a": 1}})],
        [("search", {})],
    ]


def test_a_full_context_raises_and_a_length_limit_does_not():
    with pytest.raises(ContextOverflowError):
        mock_model([delta("model_context_window_exceeded")]).invoke("Go")
    assert mock_model([delta("length", content="Hi")]).invoke("Go").text == "Hi"


def test_a_server_that_accepts_a_forced_choice_and_ignores_it_is_asked_again():
    model = mock_model(text_reply("No."), call_reply("rooms", {}), provider="vllm")
    message = reduce(operator.add, model.bind_tools(TOOLS, tool_choice="any").stream("Go"))
    assert message.text == ""
    assert made(message) == [("rooms", {})]
    assert ScriptedModel(["No."]).bind_tools(TOOLS, tool_choice="any").invoke("Go").text == "No."


def other_model(api, server):
    settings = {"model": "m", "api_key": "own", "streaming": True, "max_retries": 0}
    if api == "messages":
        return ChatAnthropic(base_url=server.url[:-3], **settings)
    return ChatOpenAI(base_url=server.url, use_responses_api=api == "responses", **settings)


def summing_loop(model, tools):
    bound = model.bind_tools(tools)
    return graph_around(
        lambda state: {"messages": [reduce(operator.add, bound.stream(state["messages"]))]}, tools
    )


@pytest.mark.parametrize("build", [create_agent, tool_loop, summing_loop])
@pytest.mark.parametrize("api", APIS)
def test_another_models_cut_call_is_refused_and_answered(server, api, build):
    ran = []
    server.replies = [
        Answer([body]) for body in (stream(api, CUT, cut=True), stream(api, WHOLE), stream(api, DONE))
    ]
    state = build(other_model(api, server), [booking_tool(ran)]).invoke(GO)
    assert ran == [("/data/a", 1)]
    assert state["messages"][-1].text == "Done."
    assert "This call was not run" in str(server.bodies[1])


def test_another_models_call_in_a_stream_that_broke_off_is_refused(server):
    ran, broken = [], as_sse(chat_events(CUT)[:-1])
    server.replies = [Answer([body]) for body in (broken, stream("chat", WHOLE), stream("chat", DONE))]
    create_agent(other_model("chat", server), [booking_tool(ran)]).invoke(GO)
    assert ran == [("/data/a", 1)]


def test_another_models_cut_structured_output_is_refused():
    class Booking(BaseModel):
        room: str

    replies = [call_reply("Booking", '{"room": "/da', "length"), call_reply("Booking", {"room": "/data"})]
    replies = [[delta(role="assistant"), *reply] for reply in replies]
    model = ChatOpenAI(
        model="m",
        api_key="own",
        base_url="http://mock.test/v1",
        streaming=True,
        http_client=mock_client(*replies),
    )
    state = create_agent(model, response_format=ToolStrategy(Booking)).invoke(GO)
    assert state["structured_response"] == Booking(room="/data")


def test_a_whole_call_in_a_truncated_reply_of_toolwires_model_runs(agent_on):
    ran = []
    agent_on(
        model_speaking("chat", stream("chat", [*WHOLE, *CUT], cut=True), DONE), [booking_tool(ran)]
    ).invoke(GO)
    assert ran == [("/data/a", 1)]


SEARCH = ("own", {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}})


@pytest.mark.parametrize("reask", [0, 1])
def test_a_paused_server_gets_its_reply_back_and_goes_on(reask):
    requests, paused = (
        [],
        stream("messages", [("text", "Searching."), SEARCH]).replace(b"end_turn", b"pause_turn"),
    )
    model = model_speaking("messages", paused, DONE, requests=requests, reask=reask)
    messages = create_agent(model).invoke(GO)["messages"]
    assert "".join(message.text for message in messages) == "GoSearching.Done."
    model.invoke([*messages, "More"])
    assert [body["messages"][1]["content"][1] for body in bodies(requests)[1:]] == [SEARCH[1]] * 2


def test_a_servers_own_search_is_no_answer():
    assert create_agent(model_speaking("messages", [SEARCH], DONE)).invoke(GO)["messages"][-1].text == "Done."


def test_another_models_earlier_call_is_refused_if_it_may_be_the_cut_one(server):
    ran, opened = [], [part(0, "1", "book", ""), part(1, "2", "book", "")]
    server.replies = [
        [delta(role="assistant"), *opened, part(0, arguments='{"room": "/da'), delta("length")],
        text_reply("No."),
    ]
    create_agent(other_model("chat", server), [booking_tool(ran)]).invoke(GO)
    assert ran == []


def test_cut_arguments_inside_a_wrapper_do_not_run():
    wrapped = {"arguments": '{"nights": 1', "room": "a"}
    assert mock_model(call_reply("book", wrapped), reask=0).bind_tools(TOOLS).invoke("Go").tool_calls == []
