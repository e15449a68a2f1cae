import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, RemoveMessage, message_to_dict
from langgraph.graph import END, MessagesState

from tests.support.agents import booking_tool, graph_around, tool_loop
from tests.support.streams import call_reply, delta, part, text_reply
from toolwire import (
    HistoryError,
    InvalidToolCallsError,
    UsageError,
    add_messages,
    parse_stream,
    route_tools,
    to_openai,
)
from toolwire.testing import ScriptedModel, call

WHOLE = parse_stream(call_reply("book", {"room": "a"}))
CUT = parse_stream(call_reply("book", '{"room": "a', "length"))
TEXT = parse_stream(text_reply("Done."))
ASKED = {"messages": [{"role": "user", "content": "Book."}]}


@pytest.mark.parametrize(("reply", "route"), [(WHOLE, "tools"), (CUT, "tools"), (TEXT, END)])
def test_dicts_and_messages_route_alike(reply, route):
    assert route_tools({"messages": [reply.to_dict()]}) == route_tools([reply.to_message()]) == route


def test_a_state_without_messages_is_named():
    with pytest.raises(UsageError, match="messages_key"):
        route_tools({"history": [TEXT.to_dict()]})


def test_the_model_hears_why_and_tries_again():
    ran, model = (
        [],
        ScriptedModel([CUT.to_dict(), CUT.to_dict(), call("book", room="a"), CUT.to_dict(), "Done."]),
    )
    assert tool_loop(model, [booking_tool(ran)]).invoke(ASKED)["messages"][-1].text == "Done."
    assert "cut off" in model.requests[1].messages[-1]["content"]
    assert ran == [("a", 1)]


def test_the_third_invalid_reply_in_a_row_raises_and_shows_it():
    model = ScriptedModel([CUT.to_dict()] * 4)
    with pytest.raises(InvalidToolCallsError, match=r'"room": "a.*cut off'):
        tool_loop(model, [booking_tool([])]).invoke(ASKED)
    assert len(model.requests) == 3


def test_in_a_mixed_reply_the_whole_call_runs_and_the_other_is_answered():
    mixed = parse_stream([part(0, "1", "book", '{"room": "a"}'), part(1, "2", "book", "{"), delta("length")])
    ran, model = [], ScriptedModel([mixed.to_dict(), "Done."])
    tool_loop(model, [booking_tool(ran)]).invoke(ASKED)
    whole, cut = model.requests[1].messages[-2:]
    assert ran == [("a", 1)]
    assert whole["content"] == "booked a"
    assert ("cut off" in cut["content"]) is True


def state_with(annotation):
    return TypedDict("State", {"messages": annotation})


def hand_written(*replies, convert=lambda reply: reply.to_dict(), whole_list=False):
    waiting = list(replies)
    return lambda state: {"messages": [*(state["messages"] if whole_list else []), convert(waiting.pop(0))]}


@pytest.mark.parametrize("whole_list", [False, True])
def test_toolwires_reducer_makes_dicts_and_whole_lists_work(whole_list):
    ran, node = [], hand_written(CUT, WHOLE, TEXT, whole_list=whole_list)
    state = graph_around(node, [booking_tool(ran)], state_with(Annotated[list, add_messages])).invoke(ASKED)
    assert [message.type for message in state["messages"]] == ["human", "ai", "ai", "tool", "ai"]
    assert ran == [("a", 1)]


def test_an_invalid_call_is_not_lost_in_langgraphs_own_reducer():
    state = graph_around(hand_written(CUT, TEXT), [booking_tool([])], MessagesState).invoke(ASKED)
    assert "cut off" in to_openai(state["messages"])[2]["content"]


def test_a_dict_that_toolnode_cannot_see_names_the_fix():
    graph = graph_around(hand_written(WHOLE), [booking_tool([])], state_with(Annotated[list, operator.add]))
    with (
        pytest.warns(UserWarning, match="toolwire.add_messages"),
        pytest.raises(ValueError, match="No AIMessage"),
    ):
        graph.invoke(ASKED)


def test_a_dict_never_lets_toolnode_run_an_earlier_call_again():
    ran = []
    graph = graph_around(hand_written(WHOLE), [booking_tool(ran)], state_with(Annotated[list, operator.add]))
    with pytest.raises(UsageError, match=r"toolwire\.add_messages"):
        graph.invoke(
            {"messages": [AIMessage("", tool_calls=[{"id": "0", "name": "book", "args": {"room": "z"}}])]}
        )
    assert ran == []


def test_a_history_that_toolnode_replaced_names_the_fix():
    model = ScriptedModel([call("book", room="a"), "Done."])
    nodes = [
        hand_written(WHOLE, TEXT, convert=lambda reply: reply.to_message(), whole_list=True),
        lambda state: {"messages": [*state["messages"], model.invoke(state["messages"])]},
    ]
    for node in nodes:
        with pytest.raises(UsageError, match="no reducer"):
            graph_around(node, [booking_tool([])], state_with(list)).invoke(ASKED)


def test_the_reducer_pairs_a_call_and_a_result_that_have_no_id():
    asked = add_messages([], {"role": "assistant", "tool_calls": [{"function": {"name": "rooms"}}] * 2})
    for text in "ab":
        asked = add_messages(asked, {"role": "tool", "content": text})
    assert [turn["content"] for turn in to_openai(asked)[1:]] == ["a", "b"]


@pytest.mark.parametrize(
    "removal",
    [
        RemoveMessage("1"),
        RemoveMessage("1").model_dump(),
        message_to_dict(RemoveMessage("1")),
        {"role": "remove", "id": "1", "content": ""},
    ],
)
def test_the_reducer_takes_a_removal_as_a_client_of_langgraphs_server_sends_it(removal):
    history = [{"role": "user", "content": text, "id": text} for text in "12"]
    assert [message.id for message in add_messages(history, [removal])] == ["2"]


def test_a_removal_needs_an_id():
    with pytest.raises(HistoryError, match=r"Message 0 .* 'id'"):
        add_messages([], [{"type": "remove", "content": ""}])
